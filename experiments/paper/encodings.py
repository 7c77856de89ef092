import pandas as pd

import interp
from experiments.paper import claims
from experiments.paper.seeds import (
    by_seed,
    figure,
    first_seeds,
    judge,
    measure,
    not_run,
    over_seeds,
    pick,
    section,
)

_ENCODINGS = ["sort", "sort-sinusoidal", "sort-learnable"]


@section
def encodings(runs: interp.Runs) -> dict:
    """Labels in place of positions (Fig 2A)

    Two-layer models learn sort_shape with random labels, or with positions that are sinusoidal or
    learned. Read from the recorded runs; bands are standard errors over seeds.
    """
    curves = pick(runs.curves, name=_ENCODINGS)
    if curves.empty:
        return not_run(claims.LABELS_GENERALISE, claims.LABELS_LEARN_FASTER)
    final = pick(runs.metrics, lengths="longer", mode="teacher", task="all")

    def lead(metric: str) -> pd.Series:
        scores = by_seed(final, metric, _ENCODINGS)
        return scores["sort"] - scores[_ENCODINGS[1:]].max(axis=1, skipna=False)

    leads = {"item_lead": lead("item_accuracy"), "label_lead": lead("label_accuracy")}
    areas = by_seed(pick(curves, lengths="training"), "item_accuracy", _ENCODINGS).dropna()
    areas.columns = ["labels", "sinusoidal", "learnable"]
    summary = over_seeds(curves, ["lengths", "name", "step"], ["item_accuracy", "label_accuracy"])
    return {
        **figure("Fig 2A", summary, "step", "name", panel=["recipe", "lengths", "metric"]),
        **judge(claims.LABELS_GENERALISE, leads, needs="item_lead"),
        **judge(claims.LABELS_LEARN_FASTER, areas, needs="labels"),
    }


@section
def label_embeddings(runs: interp.Runs, seed: int) -> dict:
    """The order of the labels (Figs 2B, 2C)

    The top singular vectors of the label embeddings. Four of the six tasks need the input's order,
    which only the labels give; sort_shape alone does not. Recomputed from the weights.
    """
    models = runs.models(["sort", "six-task"])
    if not models:
        return not_run(claims.LABELS_ARE_ORDERED)
    modes = {title: interp.label_modes(model) for title, model in first_seeds(models).items()}
    modes = pd.concat(modes, names=["model"]).reset_index("model")
    orders = measure(models, lambda model: interp.label_order(model, seed=seed))
    order = by_seed(orders, "order", ["six-task", "sort"])
    columns = {
        "six_task": order["six-task"],
        "sort": order["sort"],
        "chance": orders.groupby(["recipe", "seed"])["chance_high"].max(),
    }
    return {
        "Figs 2B and 2C": interp.plot_label_modes(modes),
        "Figs 2B and 2C: data": modes.reset_index(drop=True),
        **judge(claims.LABELS_ARE_ORDERED, columns, needs="six_task"),
    }
