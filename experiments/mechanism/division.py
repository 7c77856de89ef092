"""Which heads serve which sort key, and whether ablating them breaks that key's steps alone."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import pandas as pd

import interp
from experiments.mechanism.steps import Steps, last_heads, tasks_with_keys

LENGTHS = (15, 25)
_LEAST_ATTENTION = 1 / 3
# The most that may be left of a key's own steps without its heads, and the least of any other's.
RULES = {"divided": (0.5, 0.5), "clean": (0.1, 0.9)}

HeadsByKey = dict[str, list[str]]


def serving_heads(model: interp.Transformer, steps: Steps) -> HeadsByKey:
    """The last layer's heads by the key that they serve, the most attentive first.

    A head serves the key whose candidates get most of its attention at the steps that this key
    decides, if they get at least a third. A diffuse head can pass, so only ablation shows a need.
    """
    attention = steps.attention(model)
    shares = pd.DataFrame(index=last_heads(model))
    for key in steps.keys:
        on_candidates = (attention * steps.candidates[key][:, None]).sum(-1)
        shares[key] = on_candidates[steps.decided_by(key)].mean(0).nan_to_num().numpy()
    serves = shares.idxmax(axis=1).where(shares.max(axis=1) >= _LEAST_ATTENTION)
    return {
        key: list(shares.loc[serves == key, key].sort_values(ascending=False).index)
        for key in steps.keys
    }


def choosing_steps(
    model: interp.Transformer, task: str, seed: int, lengths: tuple[int, int] = LENGTHS
) -> Steps:
    """The sample on which heads are assigned to keys. Nothing is scored on it."""
    return Steps.sample(model.suite, task, 24, lengths, seed, "choosing heads")


def division_of_labor(
    model: interp.Transformer,
    tasks: Iterable[str] | None = None,
    *,
    n: int = 60,
    lengths: tuple[int, int] = LENGTHS,
    seed: int = 0,
) -> pd.DataFrame:
    """Test a model for the carry: mean-ablate each key's heads, and score each key's steps.

    Args:
        model: Any model. The heads are those of its last layer.
        tasks: By default, every task that has sort keys.
        n: The sequences to score in each task.
        lengths: Their range, cut to what the suite allows. Choose one that the model can do.
        seed: For the sample that assigns the heads, and for the fresh one that is scored.

    Returns:
        A line per `task`, `ablated` key (or "nothing") and `decided_by`: the `heads` ablated, the
        number of `steps`, the share that stay wholly `right`, and the `lengths` used. A key that no
        head serves has no `heads`, so nothing is ablated for it. Pass the table to `verdicts`.

    Raises:
        InputError: For a task that goes by position, in a model without labels.
    """
    tables = []
    for task in tasks_with_keys(model.suite) if tasks is None else tasks:
        choosing = choosing_steps(model, task, seed, lengths)
        steps = Steps.sample(model.suite, task, n, lengths, seed, "division")
        ablations: HeadsByKey = {"nothing": []}
        for key, heads in (ablations | serving_heads(model, choosing)).items():
            with _at_mean(model, heads, choosing.batch):
                by_key = steps.table.assign(right=steps.right(model)).groupby("decided_by")
            scores = by_key["right"].agg(steps="size", right="mean").reindex(steps.keys).dropna()
            names = {"task": task, "ablated": key, "heads": " ".join(heads)}
            tables.append(scores.reset_index().assign(**names))
    columns = ["task", "ablated", "heads", "decided_by", "steps", "right"]
    used = "{} to {}".format(*(min(length, model.suite.max_length) for length in lengths))
    return pd.concat(tables, ignore_index=True)[columns].assign(lengths=used)


def _at_mean(
    model: interp.Transformer, heads: list[str], reference: interp.Batch
) -> AbstractContextManager[None]:
    if not heads:
        return nullcontext()
    return interp.ablate(model, heads, "mean", role="predicting", reference=reference)


def verdicts(division: pd.DataFrame) -> pd.DataFrame:
    """Judge each task in which more than one key decides steps.

    Args:
        division: From `division_of_labor`.

    Returns:
        A line per `task`. `served` is the most that any key keeps of its steps without its own
        heads, and `others` the least that any keeps without another key's. The task is `divided`
        if these are at most and at least 50%, and `clean` at 10% and 90%. `intact` is the least
        that any key has with nothing ablated. `unserved` names the keys that have no head, which
        rule out a division.
    """
    lines = []
    for task, table in division.groupby("task", sort=False):
        ablations = table[table["ablated"].isin(table["decided_by"])]
        is_served = ablations["ablated"] == ablations["decided_by"]
        if is_served.all():
            continue
        served, others = ablations["right"][is_served].max(), ablations["right"][~is_served].min()
        unserved = ablations["ablated"][is_served & (ablations["heads"].fillna("") == "")]
        line = {"task": task, "served": served, "others": others}
        for name, (most, least) in RULES.items():
            line[name] = served <= most and others >= least and unserved.empty
        line["intact"] = table["right"][table["ablated"] == "nothing"].min()
        lines.append(line | {"unserved": ", ".join(unserved)})
    return pd.DataFrame(lines, columns=["task", "served", "others", *RULES, "intact", "unserved"])
