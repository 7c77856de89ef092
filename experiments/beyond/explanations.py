import pandas as pd

import interp
from experiments.beyond.models import first_seeds
from experiments.paper.sections import NOT_RUN, RECOMPUTED
from experiments.presenting import percent

_LEADING_RECIPE = "fast"


@interp.experiment
def circuits(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Circuits that read no answer

    A search zeroes every MLP, and all of each head's attention along a relation, that a task can do
    without. The relations compare a query with a key, and none is computed from the true answer, so
    the circuit can also run on its own outputs (rollout). The search sees 20 sequences, and the
    scores come from 60 others, as a share of the whole model's accuracy: the lower of item and
    label. "Scrambled" keeps a circuit's masks and shuffles its queries and keys. "Random" is
    circuits of the same size. Without --full we search one task, on short sequences.
    """
    if not (chosen := _first_model(runs)):
        return {"finding": NOT_RUN}
    recipe, model = chosen
    tasks, lengths = (model.suite.task_names, (5, 50)) if full else (["sort_shape"], (5, 15))
    by_task = {
        task: interp.find_circuit(
            model,
            model.suite.sample(80, lengths, seed=seed, task=task),
            answer_free=True,
            controls=5,
            seed=seed,
        )
        for task in tasks
    }
    scores = _by_task({task: circuit.scores for task, circuit in by_task.items()})
    lowest = scores.pivot_table("faithfulness", "task", ["condition", "mode"], "min", sort=False)
    shares = pd.DataFrame(
        {
            "teacher-forced": lowest["circuit", "teacher"],
            "rollout": lowest["circuit", "rollout"],
            "random": lowest["random", "teacher"],
            "scrambled": lowest["scrambled", "teacher"],
        }
    )
    sizes = {task: len(circuit.edges) for task, circuit in by_task.items()}
    finding = (
        f"On lengths {lengths[0]} to {lengths[1]} of {'every task' if full else tasks[0]}, a "
        f"circuit of at most {max(sizes.values())} parts keeps at least "
        f"{percent(shares['teacher-forced'].min())} of the model's teacher-forced accuracy, and "
        f"{percent(shares['rollout'].min())} under rollout. Random circuits keep at most "
        f"{percent(shares['random'].max())}. Each is the lower share, of items or of labels."
    )
    return {
        "finding": finding,
        "Circuits\nA line joins a head to each relation that it keeps.": interp.plot_circuit(
            by_task
        ),
        "Share of the model's accuracy": shares.map(percent).assign(parts=sizes).reset_index(),
        "The data": {
            "Scores": scores,
            "Edges": _by_task({task: circuit.table for task, circuit in by_task.items()}),
        },
        "source": f"This is the first seed of the {recipe} recipe. {RECOMPUTED}",
    }


@interp.experiment
def attention_weights(runs: interp.Runs, seed: int) -> dict:
    """What the first layer adds

    The carry needs the second layer to know the task, and each item's own values. If that is all,
    the first layer's attention could be replaced by a constant for each task. We replace its output
    at the input items, or at the output items, by its mean there, on 60 sequences of 15 to 25
    items. A token's embedding is a sum of parts, so this layer's scores are exactly a sum of the
    figure's cells, one for each value of the query with each value of the key.
    """
    if not (chosen := _first_model(runs)):
        return {"finding": NOT_RUN}
    recipe, model = chosen
    lines = {task: _with_constant_first_layer(model, task, seed) for task in model.suite.task_names}
    accuracies = pd.DataFrame(lines).T.rename_axis("task")
    at_inputs = accuracies["constant at the inputs"]
    finding = (
        "If the first layer's attention gives a constant at the answer's items, label accuracy "
        f"stays at {percent(accuracies['constant at the outputs'].min())} or more. With one at the "
        f"input items it runs from {percent(at_inputs.max())} in {at_inputs.idxmax()} to "
        f"{percent(at_inputs.min())} in {at_inputs.idxmin()}."
    )
    tables = interp.attention_tables(model)
    caption = "The first layer's scores\nThey are read from the weights alone."
    return {
        "finding": finding,
        caption: interp.plot_attention_tables(tables),
        "Label accuracy under teacher forcing": accuracies.map(percent).reset_index(),
        "The data": {"The first layer's scores: data": tables},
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


def _first_model(runs: interp.Runs) -> tuple[str, interp.Transformer] | None:
    """The one that the account of the carry begins with."""
    models = first_seeds(runs, "six-task")
    return min(models.items(), key=lambda item: item[0] != _LEADING_RECIPE, default=None)


def _by_task(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["task"]).reset_index("task").reset_index(drop=True)
