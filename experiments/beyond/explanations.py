"""Circuits found by ablating attention, and mean ablation of the first layer's heads."""

import pandas as pd

import interp
from experiments.beyond.models import leading_model
from experiments.findings import draw_summary
from experiments.measurements import RECOMPUTED, measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import percent, pick, plain_means, span

_COLUMNS = {
    ("circuit", "teacher"): "circuit",
    ("even", "teacher"): "even",
    ("scrambled", "teacher"): "scrambled",
    ("random", "teacher"): "random",
    ("circuit", "rollout"): "circuit, rollout",
    ("even", "rollout"): "even, rollout",
}


@interp.experiment
def circuits(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Circuits, and how much their masks give away

    A search zeroes every MLP, and all of each head's attention along a relation, that a task can do
    without. No relation is computed from the true answer. But a relation such as "a later color"
    makes the task's comparison for the head, and under teacher forcing "a later position" is just
    the items still to be copied. So we also let each head attend evenly inside its masks ("even"):
    what that keeps is the masks' work. "Scrambled" keeps the masks and shuffles the queries and
    keys, and "random" is circuits of the same size. The search sees 20 lists of 5 to 50 items, and
    the scores come from 60 others.
    """
    if not (chosen := leading_model(runs)):
        return {"finding": NOT_RUN}
    recipe, model = chosen
    table, source = circuit_search.read_or_measure(model, seed, afresh=full)
    links, scores = (
        table.dropna(subset=name).dropna(axis=1, how="all") for name in ("kept", "mean")
    )
    links = links.fillna({"relation": ""}).astype({"kept": bool, "uses_answer": bool})
    shares = pick(scores, metric="label_accuracy").pivot(
        index="task", columns=["condition", "mode"], values="faithfulness"
    )
    shares = pd.DataFrame({name: shares[key] for key, name in _COLUMNS.items()})
    whole = pick(scores, metric="exact", mode="teacher").pivot(
        index="task", columns="condition", values="mean"
    )
    tasks = model.suite.task_names
    by_task = {task: interp.Circuit([], pick(links, task=task)) for task in tasks}
    sizes = links.groupby("task")["kept"].sum()
    by_condition = {
        "share of label accuracy": shares[["circuit", "even"]],
        "parts": sizes.to_frame("circuit"),
    }
    by_condition["whole answers right"] = whole[["circuit", "even", "model"]]
    drawn = pd.concat(_as_summary(cells.loc[tasks], name) for name, cells in by_condition.items())
    return {
        "finding": f"A circuit of at most {sizes.max()} parts keeps {span(shares['circuit'])} of "
        "the model's teacher-forced label accuracy, but its masks alone keep "
        f"{span(shares['even'])}, "
        f"and it gets {span(whole['circuit'])} of whole answers right where the model gets "
        f"{span(whole['model'])}.",
        "What the circuits keep\nTeacher-forced. Even attention is the masks alone.": draw_summary(
            drawn, "task", "condition", bars=True
        ),
        "Circuits\nA line joins a head to each relation that it keeps.": (
            interp.plot_circuit(by_task),
            links,
        ),
        "Share of the model's label accuracy": shares.map(percent).assign(parts=sizes).loc[tasks],
        "Whole answers": whole.loc[tasks, ["model", "circuit", "even"]].map(percent),
        "The data": {"Scores": scores.reset_index(drop=True)},
        "source": f"This is the first seed of the {recipe} recipe. {source}",
    }


def _as_summary(cells: pd.DataFrame, metric: str) -> pd.DataFrame:
    """For `plot_summary`, from a line per task and a column per condition."""
    lines = cells.rename_axis(index="task", columns="condition").stack().reset_index(name=metric)
    return plain_means(lines, ["task", "condition"], [metric])


@measurement("circuits", shipped("six-task"))
def circuit_search(
    model: interp.Transformer,
    seed: int = 0,
    tasks: list[str] | None = None,
    sequences: int = 80,
    lengths: tuple[int, int] = (5, 50),
    controls: int = 5,
) -> pd.DataFrame:
    """Each task's candidates, which have `kept`, and its scores, which have a `mean`."""
    tables = []
    for task in tasks or model.suite.task_names:
        batch = model.suite.sample(sequences, lengths, seed=seed, task=task)
        circuit = interp.find_circuit(model, batch, controls=controls, seed=seed)
        tables += [circuit.table.assign(task=task), circuit.scores.assign(task=task)]
    return pd.concat(tables, ignore_index=True)


@interp.experiment
def attention_weights(runs: interp.Runs, seed: int) -> dict:
    """What the first layer adds

    The carry needs the second layer to know the task, and each item's own values. If that is all,
    the first layer's attention could be replaced by a constant for each task. We replace its output
    at the input items, or at the output items, by its mean there, on 60 sequences of 15 to 25
    items. A token's embedding is a sum of parts, so this layer's scores are exactly a sum of the
    figure's cells, one for each value of the query with each value of the key.
    """
    if not (chosen := leading_model(runs)):
        return {"finding": NOT_RUN}
    recipe, model = chosen
    lines = {task: _with_constant_first_layer(model, task, seed) for task in model.suite.task_names}
    accuracies = pd.DataFrame(lines).T.rename_axis("task")
    at_inputs = accuracies["constant at the inputs"]
    finding = (
        "If the first layer's attention gives a constant at the answer's items, label accuracy "
        f"stays at {percent(accuracies['constant at the outputs'].min())} or more, but with "
        f"one at the input items it runs from {percent(at_inputs.max())} in {at_inputs.idxmax()} "
        f"to {percent(at_inputs.min())} in {at_inputs.idxmin()}."
    )
    tables = interp.attention_tables(model)
    caption = "The first layer's scores\nThey are read from the weights alone."
    return {
        "finding": finding,
        "With a constant first layer\nUnder teacher forcing.": draw_summary(
            _as_summary(accuracies, "label_accuracy"), "task", "condition", bars=True
        ),
        caption: (interp.plot_attention_tables(tables), tables),
        "source": f"This is the first seed of the {recipe} recipe. {RECOMPUTED}",
    }


def _with_constant_first_layer(model: interp.Transformer, task: str, seed: int) -> dict[str, float]:
    heads = [f"L0H{head}" for head in range(model.architecture.heads[0])]
    reference = model.suite.sample(24, (15, 25), seed=seed, task=task, purpose="reference")
    batch = model.suite.sample(60, (15, 25), seed=seed, task=task)
    accuracies = {"whole model": interp.evaluate(model, batch)["label_accuracy"].mean()}
    for role in ("input", "output"):
        with interp.ablate(model, heads, "mean", role=role, reference=reference):
            scores = interp.evaluate(model, batch)
        accuracies[f"constant at the {role}s"] = scores["label_accuracy"].mean()
    return accuracies
