"""Whether the model uses the features that a probe can read."""

import pandas as pd

import interp
from experiments.beyond.models import leading_model
from experiments.findings import draw_summary
from experiments.measurements import measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import percent, points

# The columns of each series' mean, and of its bar's two ends.
_SHOWN = {
    "read before erasure": ["read_before"] * 3,
    "read after it": ["read_after"] * 3,
    "order lost by erasure": ["drop", "low", "high"],
    "order lost for a random target": ["random_drop", "random_low", "random_high"],
}


@interp.experiment
def readable_and_used(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Can a feature be read, and is it used?

    A probe shows that a feature is there, and not that the model needs it. So we erase all linear
    trace of one feature from the input items after the first layer, and check with a fresh probe
    that little is left. The model must copy every feature, whether it sorts by it or not, so
    we score only the order of the answer: its labels, under teacher forcing.

    Erasing a meaningless target does damage too. So a feature counts as used only if the 95%
    interval of its drop lies above the drops of all 19 random targets, each of which shuffles the
    feature's values among the items. Such a target takes a little of every sort key with it, so a
    feature that fails this test may still be needed. Each eraser is fitted on 800 lists of 12
    items, or on more if it leaves a trace, and everything is scored on half as many others.
    """
    if not (chosen := leading_model(runs)):
        return {"finding": NOT_RUN}
    recipe, model = chosen
    table, source = erasures.read_or_measure(model, seed, afresh=full)
    order = table.query("metric == 'label_accuracy'").reset_index(drop=True)
    order["used"] = order["low"] > order["random_high"]
    caption = "A probe's accuracy, where chance is a fifth, and the drop in label accuracy."
    caption += " A random target's bar spans all 19."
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
        f"{percent(order['read_before'].min())} at worst, but erasure harms the answer's order "
        f"more than every random target does for {of_keys['used'].sum()} of the {len(of_keys)} "
        "that are sort keys of their task, and for "
        f"{others['used'].sum()} of the {len(others)} that are not.",
        "costs": f"Erasing a sort key costs {points(of_keys['drop'].min())} to "
        f"{points(of_keys['drop'].max())} of label accuracy, where a random target's mean "
        f"is {points(of_keys['random_drop'].min())} to {points(of_keys['random_drop'].max())}. "
        f"Erasing any other feature costs at most {points(others['drop'].max())}. A fresh probe "
        f"still reads a feature in up to {percent(order['read_after'].max())} of items, "
        f"where chance is {percent(order['chance'].mean())}.",
    }


def _draw(order: pd.DataFrame) -> tuple:
    means = pd.concat(
        order.assign(measure=name, mean=order[mean], low=order[low], high=order[high])
        for name, (mean, low, high) in _SHOWN.items()
    ).assign(metric="share")[["task", "target", "measure", "metric", "mean", "low", "high"]]
    return draw_summary(means, "target", "measure", panel="task", sharey=True, xlabel="")
