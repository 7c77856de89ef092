"""Whether the model uses the features that a probe can read."""

import pandas as pd

import interp
from experiments.beyond.models import leading_model
from experiments.measurements import measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import percent, points

# Used: the whole interval of the drop lies this far above that of random erasures.
_MARGIN = 0.02
_SHOWN = {
    "read_before": "read before erasure",
    "read_after": "read after it",
    "drop": "order lost by erasure",
    "random_drop": "order lost by random erasure",
}


@interp.experiment
def readable_and_used(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Can a feature be read, and is it used?

    A probe shows that a feature is there, and not that the model needs it. So we erase all linear
    trace of one feature from the input items after the first layer, and check with a fresh probe
    that it is now near chance. The model must copy every feature, whether it sorts by it or not, so
    we score only the order of the answer: its labels, under teacher forcing.

    A feature counts as used if the 95% interval of its drop lies at least two points above the
    mean drop of three random erasures of the same rank and size. Each eraser is fitted on 800 lists
    of 12 items, or on more if it leaves a trace, and everything is scored on half as many others.
    """
    if not (chosen := leading_model(runs)):
        return {"finding": NOT_RUN}
    recipe, model = chosen
    table, source = erasures.read_or_measure(model, seed, afresh=full)
    order = table.query("metric == 'label_accuracy'").reset_index(drop=True)
    order["used"] = order["low"] > order["random_drop"] + _MARGIN
    caption = "A probe's accuracy, where chance is a fifth, and the drop in label accuracy."
    return {
        **_findings(model.suite, order),
        f"Read, and used\n{caption}": _draw(order),
        "The data": {"Erasures": table.reset_index(drop=True)},
        "source": f"This is the first seed of the {recipe} recipe. {source}",
    }


@measurement("erasure", shipped("six-task"))
def erasures(
    model: interp.Transformer,
    seed: int = 0,
    tasks: list[str] | None = None,
    features: list[str] | None = None,
    sequences: int = 1_200,
    length: int = 12,
    site: str = "blocks.0.hook_resid_post",
) -> pd.DataFrame:
    def effects(task: str, feature: str, n: int) -> pd.DataFrame:
        batch = model.suite.sample(n, length, seed=seed, task=task)
        return interp.erasure_effects(model, batch, site, feature, seed=seed)

    tables = []
    for task in tasks or model.suite.task_names:
        for feature in features or model.suite.feature_names:
            try:
                tables.append(effects(task, feature, sequences))
            except interp.InputError:  # the eraser left a trace
                tables.append(effects(task, feature, 4 * sequences))
    return pd.concat(tables)


def _findings(suite: interp.Suite, order: pd.DataFrame) -> dict[str, str]:
    keys = {task.name: task.keys or () for task in suite.tasks}
    is_key = pd.Series([line.target in keys[line.task] for line in order.itertuples()])
    of_keys, others = order[is_key], order[~is_key]
    return {
        "finding": "A probe reads every feature under every task, with an accuracy of "
        f"{percent(order['read_before'].min())} at worst, but the order of the answer uses "
        f"{of_keys['used'].sum()} of the {len(of_keys)} that are sort keys of their task, and "
        f"{others['used'].sum()} of the {len(others)} that are not.",
        "costs": f"Erasing a sort key costs {points(of_keys['drop'].min())} to "
        f"{points(of_keys['drop'].max())} of label accuracy, where random erasures of its size "
        f"cost {points(of_keys['random_drop'].min())} to {points(of_keys['random_drop'].max())}. "
        f"Erasing any other feature costs at most {points(others['drop'].max())}. A fresh probe "
        f"then reads a feature in at most {percent(order['read_after'].max())} of items.",
    }


def _draw(order: pd.DataFrame) -> object:
    means = order.melt(["task", "target", "low", "high"], list(_SHOWN), "measure", "mean")
    for end in ("low", "high"):
        means[end] = means[end].where(means["measure"] == "drop", means["mean"])
    means = means.assign(measure=means["measure"].map(_SHOWN), metric="share")
    return interp.plot_summary(means, "target", "measure", panel="task", sharey=True, xlabel="")
