"""Section 3.4: whether layer 0 draws a group together, and codes every grouping in one way."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from sklearn.linear_model import LogisticRegression

import interp
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import Panel, section
from experiments.paper.study import SeedRuns, Study
from experiments.paper.variance import AFTER, BEFORE, FIRST_KEY
from experiments.presenting import percent, points, signed

_GROUPED_BY = {task: key for task, key in FIRST_KEY.items() if key != "label"}
_SECOND_KEY = {"sort_shape": "color", "sort_color": "shape"}
# The authors' estimator, on the activations as they are. Our default would standardise them.
UNSCALED = LogisticRegression(C=1.0, max_iter=2_000)


def group_cosines(model: interp.Transformer, seed: int) -> pd.DataFrame:
    return interp.group_similarity(model, model.suite.sample(100, 30, seed=seed))


def similarity_rises(runs: SeedRuns) -> Numbers:
    """The rise across layer 0 in the cosine of two input items of a sequence that share a key.

    A task's vector raises every cosine, so first_key is net of the rise for any two items. Each
    number is the lowest among the tasks that have such a key, on 100 sequences of length 30.
    """
    cosines = runs.measured(group_cosines, "six-task")
    cosines = cosines.pivot(index=["task", "shared"], columns="site", values="mean")
    rise = cosines[AFTER] - cosines[BEFORE]
    first = {task: rise[task, key] for task, key in _GROUPED_BY.items()}
    second = {task: rise[task, key] for task, key in _SECOND_KEY.items()}
    return {
        "first_key": min(first[task] - rise[task, "item"] for task in first),
        "first_key_gross": min(first.values()),
        "first_over_second": min(first[task] - second[task] for task in second),
        "second_key": min(second.values()),
    }


first_key_grows_similar = claim(
    "16a",
    "Items that share a task's first sort key grow more similar in the first layer.",
    reported="Their similarity rises, and by more than for the second key (Fig 6D).",
    of="the best model",
    rule=["first_key > 0", "first_over_second > 0"],
    finding="Across the first layer, the cosine of two items that share the first sort key changes "
    "by {first_key_gross} or more.",
    shown={
        "first_key_gross": Shown("Change in cosine, first key, at least", signed, "+0.15 to +0.22"),
        "first_key": Shown("beyond that of any two items", signed),
    },
    effects=[
        Effect("the change", "first_key_gross", signed, 0.15),
        Effect("its lead over the second key's", "first_over_second", signed),
    ],
)(similarity_rises)

second_key_grows_similar = claim(
    "16b",
    "So do items that share the second sort key.",
    reported="Their similarity rises a little (Fig 6D).",
    of="the best model",
    rule=["second_key > 0"],
    finding="For the second key the change is {second_key}, in the sort where it is lower.",
    shown={"second_key": Shown("Change in cosine, second key, at least", signed, "+0.03 to +0.07")},
    effects=[Effect("the change", "second_key", signed, 0.03)],
    remark="The authors' figure keeps about half of the pairs of an item with itself, and ours has "
    "none.",
)(similarity_rises)


@section(first_key_grows_similar, second_key_grows_similar)
def group_similarity(study: Study) -> Iterator[Panel]:
    """Do the items of a group draw together?

    sort_shape goes by shape first and by color second, and sort_color the other way round. If the
    first layer gathers items into groups, those that share such a key should come to point the same
    way.
    """
    cosines = study.best.measured(group_cosines, "six-task")
    caption = "The mean cosine of two input items in our best model, by what they share."
    yield Panel("Fig 6D", caption, interp.plot_group_similarity(cosines), cosines)


def _decode(model: interp.Transformer, seed: int, **options: Any) -> pd.DataFrame:
    tasks = list(_GROUPED_BY)
    batch = model.suite.sample(200, 30, seed=seed)
    acts = interp.collect(model, batch[batch.rows["task"].isin(tasks)], AFTER, role="output")
    tests = [(task, target) for target in ("shape", "color") for task in tasks]
    training = ("group_shape", "shape")
    return interp.cross_decode(acts, training, tests, estimator=UNSCALED, seed=seed, **options)


def transfers(model: interp.Transformer, seed: int) -> pd.DataFrame:
    return _decode(model, seed, baselines=())


@claim(
    "17",
    "A decoder of shape transfers fully to shape in another task, and partly to color.",
    reported="It is above chance on color, but only somewhat effective (Section 3.4).",
    of="the best model",
    rule=["sort_shape_shape >= 0.95", "(group_color_color >= 0.3) & (group_color_color <= 0.9)"],
    finding="A decoder that learns to read shape under group_shape reads shape under sort_shape "
    "{sort_shape_shape} of the time, and color under group_color {group_color_color} of the time, "
    "where chance is 20%.",
    shown={
        "sort_shape_shape": Shown("Shape under sort_shape", percent, "100%"),
        "group_color_color": Shown("Color under group_color", percent, "57%"),
        "sort_shape_color": Shown("Color under sort_shape", percent, "59%"),
        "sort_color_color": Shown("Color under sort_color", percent),
    },
    effects=[
        Effect("shape, over chance", "sort_shape_shape - 0.2", points, 0.8),
        Effect("color, over chance", "group_color_color - 0.2", points, 0.37),
    ],
    remark="The paper's 59% may be meant for sort_color, since sort_shape does not group by color. "
    "The rule reads neither.",
)
def decoder_transfers(runs: SeedRuns) -> Numbers:
    """The accuracy, by task and target, of a decoder trained on shape under group_shape.

    It reads answer items after layer 0, learns on 150 sequences of length 30, and is scored on 50.
    """
    scores = runs.measured(transfers, "six-task").set_index(["task", "target"])["accuracy"]
    tests = [("sort_shape", "shape"), *((task, "color") for task in ["group_color", *_SECOND_KEY])]
    return {f"{task}_{target}": scores[task, target] for task, target in tests}


@section(decoder_transfers)
def cross_decoding(study: Study) -> Iterator[Panel]:
    """Is there one code for "the thing to group by"?

    If the first layer rewrote shape and color into one shared code, a linear decoder that reads the
    shape when the task groups by shape would read the color when it groups by color.

    The baselines train the same decoder on the embeddings, on an untrained model, and on a control
    task, in which each item has a random answer.
    """
    scores = _decode(study.best.model("six-task"), study.seed)
    caption = "That decoder's accuracy in our best model, by task and target, beside baselines."
    yield Panel("Section 3.4", caption, interp.plot_probes(scores), scores)
