import itertools

import numpy as np
import pandas as pd

import interp
from experiments.paper.seeds import first_seeds, not_run, pick
from interp.lab.runs import RUN_KEYS
from training import preset

# The middle three are the fast recipe with one change or two. See artifacts/configs.
_INGREDIENTS = ["six-task", "crowded", "scaled", "crowded-scaled", "six-task-exact"]
_METRICS = ["item_accuracy", "label_accuracy", "exact"]


@interp.experiment
def exact_answers(runs: interp.Runs, seed: int) -> dict:
    """Beyond the paper: whole answers right

    The exact recipe trains on lengths 1 to 25, with crowded samples and length scaling. Under free
    decoding, an answer is exact if every item, label, task token and EOS is right. The first table
    is recomputed from the weights, on 1,000 fresh sequences a task of lengths 26 to 50 and 200 of
    lengths 1 to 4. The second is read from the recorded runs, and shows what each ingredient adds.
    """
    if not (models := runs.models("six-task-exact")):
        return not_run()
    results: dict[str, object] = {}
    for title, model in first_seeds(models).items():
        tables = []
        for n, (low, high) in ((1_000, (26, 50)), (200, (1, 4))):
            batch = _a_sequence_per_row(model.suite, n, (low, high), seed)
            tables.append(interp.evaluate(model, batch, "free").assign(lengths=f"{low}-{high}"))
        scores = pd.concat([table.assign(task="all") for table in tables] + tables)
        summary = interp.summarize(scores, ["lengths", "task"], "exact", seed=seed)
        results[title] = interp.plot_summary(summary, "task", "lengths")
        results[f"{title}: data"] = summary

    final = pick(runs.metrics, name=_INGREDIENTS, lengths="longer", mode="free", task="all")
    final = final[final["recipe"].isin(["fast", "exact"])].merge(runs.table[[*RUN_KEYS, "steps"]])
    ingredients = final.sort_values("steps", kind="stable")[[*RUN_KEYS, "steps", *_METRICS]]
    return results | {"ingredients, under free decoding": ingredients.reset_index(drop=True)}


@interp.experiment
def long_sequences(runs: interp.Runs, seed: int) -> dict:
    """Beyond the paper: four times the training length

    six-task-long has 100 labels, and is trained on 10 to 25 items. Its accuracy by length is read
    from the recorded run. The rest is recomputed from the weights: free decoding of 100 sequences a
    task of length 100, and where the teacher-forced mistakes on them fall. If attention that is
    spread over too many keys caused those mistakes, sharpening it would remove them, so the last
    table multiplies one layer's scores at a time, in the tasks that have mistakes.
    """
    if not (models := runs.models("six-task-long")):
        return not_run()
    recorded = pick(runs.scores, name="six-task-long", mode="teacher", by="length")
    by_length = recorded.rename(columns={"at": "length"}).melt(
        ["task", "length"], _METRICS, "metric", "mean"
    )
    by_length = by_length.groupby(["task", "length", "metric"], sort=False, as_index=False).mean()
    # One length has too few rows to show mistakes this rare.
    ends = (25 + 15 * np.ceil((by_length["length"] - 25) / 15)).clip(lower=25)
    lines = by_length.groupby(["task", ends, "metric"], sort=False)["mean"].mean().reset_index()
    lines = lines.assign(low=lines["mean"], high=lines["mean"])
    results: dict[str, object] = {
        "teacher-forced accuracy, over the 15 lengths up to each point": interp.plot_summary(
            lines, "length", "task", shade=preset("six-task-long").recipe.lengths
        ),
        "by length: data": by_length,
    }
    for title, model in first_seeds(models).items():
        batch = _a_sequence_per_row(model.suite, 100, (100, 100), seed)
        scores = interp.evaluate(model, batch, "free")
        is_hard = scores.groupby("task")["item_accuracy"].transform("min") < 1
        scores = pd.concat([scores.assign(task="all"), scores])
        results[f"{title}: at length 100"] = interp.summarize(scores, "task", "exact", seed=seed)
        results[f"{title}: mistakes"] = _mistakes(model, batch)
        if is_hard.any():
            results[f"{title}: sharper attention"] = _sharpened(model, batch[is_hard], seed)
    return results


def _a_sequence_per_row(
    suite: interp.Suite, n: int, lengths: tuple[int, int], seed: int
) -> interp.Batch:
    """`n` rows a task, none of which shares its sequence with another."""
    n_tasks = len(suite.tasks)
    batch = suite.sample(n * n_tasks, lengths, seed=seed, even_lengths=True)
    return batch[batch.sequence // n == batch.task]


def _mistakes(model: interp.Transformer, batch: interp.Batch) -> pd.DataFrame:
    """By the kind of step: how many are wrong, and how much layer 1 attends to the right item."""
    steps = interp.attention_to(model, batch, "next_item")
    scores = interp.evaluate_tokens(model, batch)
    steps["wrong"] = (scores[["item_accuracy", "label_accuracy"]] < 1).any(axis=1)
    steps["on_next_item"] = steps.filter(regex=r"^L1H").sum(axis=1)
    following = batch.meta["group"].shift(-1)[batch.meta["step"].notna()].reset_index(drop=True)
    steps["kind_of_step"] = "within a group"
    steps.loc[steps["group"].isna(), "kind_of_step"] = "no groups"
    steps.loc[(following != steps["group"]).fillna(False), "kind_of_step"] = "to a new group"
    steps.loc[steps["step"] == 0, "kind_of_step"] = "first"
    groups = steps.groupby(["kind_of_step", "wrong"])["on_next_item"]
    return groups.agg(steps="count", attention_on_next_item="mean").reset_index()


def _sharpened(model: interp.Transformer, batch: interp.Batch, seed: int) -> pd.DataFrame:
    tables = [interp.evaluate(model, batch).assign(layer="none", factor=1.0)]
    for layer, factor in itertools.product(range(model.cfg.n_layers), (0.8, 1.25)):
        edited = model.copy()
        edited.blocks[layer].attn.W_Q.data *= factor
        tables.append(interp.evaluate(edited, batch).assign(layer=str(layer), factor=factor))
    return interp.summarize(pd.concat(tables), ["layer", "factor"], "exact", seed=seed)
