"""Section 3.1: labels in place of positions."""

from collections.abc import Iterator

import pandas as pd

import interp
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import RECORDED, Panel, section
from experiments.paper.study import SeedRuns, Study
from experiments.presenting import accuracy, over_seeds, pick, plain, points, tenths

_RUNS = {"labels": "sort", "sinusoidal": "sort-sinusoidal", "learnable": "sort-learnable"}
_LENGTHS = {"training": "lengths 5 to 25, as in training", "longer": "lengths 26 to 50"}
_WORDS = {
    "sort": "random labels",
    "sort-sinusoidal": "sinusoidal positions",
    "sort-learnable": "learned positions",
}


@claim(
    "1",
    "Labels generalise to longer sequences better than sinusoidal or learned positions.",
    reported="Labels stay near the ceiling, and both kinds of position fall (Fig 2A, Table S2).",
    of="the mean",
    rule=[
        "labels_item - sinusoidal_item >= 0.01",
        "labels_item - learnable_item >= 0.01",
        "labels_label - sinusoidal_label >= 0.01",
        "labels_label - learnable_label >= 0.01",
    ],
    finding="On sequences longer than any in training, a model with labels gets {labels_item} of "
    "item features right, against {sinusoidal_item} with sinusoidal positions and "
    "{learnable_item} with learned ones.",
    shown={
        "labels_item": Shown("Item accuracy with labels", accuracy, "99.60%"),
        "sinusoidal_item": Shown("with sinusoidal positions", accuracy, "57.04%"),
        "learnable_item": Shown("with learned positions", accuracy, "73.15%"),
    },
    effects=[
        Effect(
            "labels' lead over sinusoidal positions",
            "labels_item - sinusoidal_item",
            points,
            0.4256,
        ),
        Effect(
            "labels' lead over learned positions", "labels_item - learnable_item", points, 0.2645
        ),
    ],
)
def labels_generalise(runs: SeedRuns) -> Numbers:
    """Teacher-forced item and label accuracy on sort_shape, at lengths 26 to 50."""
    return {
        f"{encoding}_{measure}": runs.accuracy(name, f"{measure}_accuracy")
        for encoding, name in _RUNS.items()
        for measure in ("item", "label")
    }


@claim(
    "2",
    "Labels are also learned faster.",
    reported="The curve of labels rises first, and stays highest (Fig 2A).",
    of="the mean",
    rule=["labels > sinusoidal", "labels > learnable"],
    finding="Averaged over the course of training, accuracy on the training lengths is {labels} "
    "with labels, {sinusoidal} with sinusoidal positions and {learnable} with learned ones.",
    shown={
        "labels": Shown("Mean height of the learning curve, with labels", tenths, "highest"),
        "sinusoidal": Shown("with sinusoidal positions", tenths, "lower"),
        "learnable": Shown("with learned positions", tenths, "lower"),
    },
    effects=[
        Effect("labels' lead over sinusoidal positions", "labels - sinusoidal", points),
        Effect("labels' lead over learned positions", "labels - learnable", points),
    ],
)
def labels_learn_faster(runs: SeedRuns) -> Numbers:
    """The mean height of the learning curve of item accuracy, on the training lengths."""
    return {
        encoding: runs.curve_height(name, "item_accuracy", "training")
        for encoding, name in _RUNS.items()
    }


@section(labels_generalise, labels_learn_faster, source=RECORDED)
def encodings(study: Study) -> Iterator[Panel]:
    """Labels in place of positions

    A transformer usually knows a token's place from its position, and a long sequence has positions
    that training never showed. Labels avoid that, because short sequences draw them from the whole
    range. Here two-layer models learn sort_shape with labels, or with one of two kinds of position.
    """
    curves = pick(study.curves, name=list(_WORDS))
    curves = curves.assign(encoding=curves["name"].map(_WORDS))
    curves["lengths"] = curves["lengths"].map(_LENGTHS)
    for metric in ("item", "label"):
        summary = over_seeds(curves, ["lengths", "encoding", "step"], [f"{metric}_accuracy"])
        figure = interp.plot_summary(
            summary, "step", "encoding", panel="lengths", sharey=True, xlabel="training step"
        )
        for axis in figure.axes:
            axis.locator_params(axis="x", nbins=4)  # steps have five digits
        caption = (
            f"The {metric} accuracy on a validation sample as training goes on. Claim 1 scores the "
            "checkpoint that was kept, on a test sample, so its numbers are not the curves' ends. "
            "Bands are standard errors over seeds."
        )
        yield Panel(f"Fig 2A, {metric}s", caption, figure, summary)


def order_of_labels(model: interp.Transformer, seed: int) -> Numbers:
    return interp.label_order(model, seed=seed).iloc[0]


@claim(
    "3",
    "Label embeddings are ordered in the six-task model, and not in the model that only sorts.",
    reported="Fourier modes in the six-task model, and no order in the other (Figs 2B, 2C).",
    of="the best model",
    rule=["six_task > chance", "(sort <= chance) | (4 * sort < six_task)"],
    finding="The distance between two labels' embeddings follows their difference with a rank "
    "correlation of {six_task} in the six-task model, and of {sort} in the model that only sorts.",
    shown={
        "six_task": Shown("Rank correlation in the six-task model", plain, "ordered"),
        "sort": Shown("in the model that only sorts", plain, "no order"),
        "chance": Shown("The most that chance gives", plain),
    },
    effects=[Effect("the six-task model's lead in order", "six_task - sort", plain)],
)
def labels_are_ordered(runs: SeedRuns) -> Numbers:
    """The rank correlation of two labels' difference with the distance between their embeddings.

    Chance is its 97.5th percentile with the labels shuffled, in the model where that is higher.
    """
    chances = [runs.number(order_of_labels, name, "chance_high") for name in ("six-task", "sort")]
    return {
        "six_task": runs.measured(order_of_labels, "six-task")["order"],
        "sort": runs.number(order_of_labels, "sort", "order"),
        "chance": pd.Series(chances).max(),
    }


@section(labels_are_ordered)
def label_embeddings(study: Study) -> Iterator[Panel]:
    """Does the model learn the labels' order?

    Nothing tells the model that label 7 comes before label 8. Four of the six tasks need the
    input's order, which only the labels give. sort_shape alone does not.
    """
    titles = {"sort": "sort_shape alone", "six-task": "six tasks"}
    modes = pd.concat(
        interp.label_modes(study.best.model(name), 25).assign(model=title)
        for name, title in titles.items()
        if name in study.best.seeds
    )
    yield Panel(
        "Figs 2B and 2C",
        "The label embeddings' 25 strongest singular vectors. An order shows as smooth waves.",
        interp.plot_label_modes(modes),
        modes.reset_index(drop=True),
    )
