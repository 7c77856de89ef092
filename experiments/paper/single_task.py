"""Section 3.3, first part: how a model that learns one task attends."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import interp
from experiments.findings import draw_attention
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import Panel, section
from experiments.paper.study import SeedRuns, Study
from experiments.presenting import over_seeds, percent, pick, plain, points, times
from interp.tasks.relations import rest_of_group

_PICTURES = {
    "sort": ("Fig 4B", "sort_shape with two layers"),
    "sort-1": ("Fig S2A", "sort_shape with one layer and one head"),
    "sort-2": ("Fig S2B", "sort_shape with one layer and two heads"),
    "group": ("Fig S2C", "group_shape with two layers"),
}
_MOST_LEFT = 7

# Without the next item, so that attention to it alone does not count twice.
_LATER_IN_GROUP = interp.Relation(
    "later_in_group",
    lambda query, key: rest_of_group.test(query, key) & (key["rank"] > query["step"]),
)


def best_heads(model: interp.Transformer, seed: int) -> Numbers:
    batch = model.suite.sample(100, (26, 50), seed=seed)
    scores = interp.score_heads(model, batch, [_LATER_IN_GROUP, "next_item"], seed=seed)
    in_first_layer = scores["head"].str.startswith("L0H")
    in_last_layer = scores["head"].str.startswith(f"L{model.cfg.n_layers - 1}H")
    rest = pick(scores[in_first_layer], relation="later_in_group")
    following = pick(scores[in_last_layer], relation="next_item")
    return {"rest": (rest["mean"] / rest["uniform"]).max(), "next": following["mean"].max()}


@claim(
    "7",
    "With two layers, the first attends to the rest of the group and the second to the next item.",
    reported="So across the seeds of sort_shape and in group_shape, and not with one layer (Figs "
    "4B, S2).",
    of="every seed",
    rule=[
        "(sort_rest >= 3) & (sort_next >= 0.5)",
        "(group_rest >= 3) & (group_next >= 0.5)",
        "(sort_1_rest < 3) | (sort_1_next < 0.5)",
        "(sort_2_rest < 3) | (sort_2_next < 0.5)",
    ],
    finding="In sort_shape, the first layer gives the items of the current shape that are still to "
    "come {sort_rest} their even share of attention, and the second layer puts {sort_next} of its "
    "attention on the next item.",
    shown={
        "sort_rest": Shown("sort_shape: layer 0 on the rest of the group", times, "spread there"),
        "sort_next": Shown("layer 1 on the next item", percent, "almost all"),
        "group_rest": Shown("group_shape: layer 0 on the rest of the group", times, "similar"),
        "group_next": Shown("layer 1 on the next item", percent, "similar"),
        "sort_1_next": Shown("One layer, one head: on the next item", percent, "inconsistent"),
        "sort_2_next": Shown("One layer, two heads: on the next item", percent, "inconsistent"),
    },
    effects=[
        Effect("attention on the group, beyond even", "sort_rest - 1", times),
        Effect("two layers' lead on the next item", "sort_next - sort_1_next", points),
    ],
)
def group_then_item(runs: SeedRuns) -> Numbers:
    """On 100 sequences of lengths 26 to 50.

    "rest" is the best first-layer head's attention to the current group's items that come after the
    next item, as a multiple of even attention. "next" is the best last-layer head's attention to
    the next item.
    """
    return {
        f"{name.replace('-', '_')}_{stage}": runs.number(best_heads, name, stage)
        for name in _PICTURES
        for stage in ("rest", "next")
    }


@section(group_then_item)
def single_task_attention(study: Study) -> Iterator[Panel]:
    """How a single-task model sorts

    At each step, the model has to find the next item of the answer among the input items. The maps
    show the input in the answer's order, so that attention to the next item is a diagonal.
    """
    for name, (panel, subject) in _PICTURES.items():
        if name in study.best.seeds:
            model = study.best.model(name)
            maps = interp.attention_maps(model, model.suite.sample(1, 40, seed=study.seed))
            caption = f"Our best model of {subject}, on 40 items. Lines mark the shape groups."
            yield Panel(panel, caption, *draw_attention(maps))


def attention_to_eos(model: interp.Transformer, seed: int) -> pd.DataFrame:
    """Layer 0's mean `attention`, by `shape` and by the `items_left` of that shape."""
    batch = model.suite.sample(1_000, (26, 50), seed=seed)
    steps = interp.attention_to(model, batch, "eos", role="output")
    steps["items_left"] = steps.groupby(["row", "shape"]).cumcount(ascending=False)
    near_the_end = steps[steps["items_left"] <= _MOST_LEFT]
    means = near_the_end.groupby(["shape", "items_left"])["L0H0"].mean()
    table = means.reset_index(name="attention")
    return table.assign(shape=np.take(model.suite.features[0].values, table["shape"].astype(int)))


@claim(
    "8",
    "Attention to the end of the input rises through each group.",
    reported="It rises toward the end of every shape group (Fig 4C).",
    of="the mean",
    rule=["correlation <= -0.8", "rise >= 0.05"],
    finding="Over the last eight items of a shape group, the first layer's attention to the "
    "end-of-input token goes from {start} to {end}.",
    shown={
        "start": Shown("Attention to EOS with seven items of the group left", percent, "low"),
        "end": Shown("with none left", percent, "higher"),
        "correlation": Shown("Rank correlation with the items left", plain, "negative"),
    },
    effects=[Effect("the rise", "rise", points)],
)
def eos_attention_rises(runs: SeedRuns) -> Numbers:
    """Layer 0's mean attention to the first EOS in sort_shape, by the group's items still to come.

    It is measured on 1,000 sequences of lengths 26 to 50, with 0 to 7 items left.
    """
    attention = runs.measured(attention_to_eos, "sort").groupby("items_left")["attention"].mean()
    start, end = attention[_MOST_LEFT], attention[0]
    correlation = attention.corr(attention.index.to_series(), method="spearman")
    return {"correlation": correlation, "rise": end - start, "start": start, "end": end}


@section(eos_attention_rises)
def eos_attention(study: Study) -> Iterator[Panel]:
    """What happens at the end of a group

    As the answer works through the items of one shape, fewer of them are left to attend to. The
    spare attention has to go somewhere.
    """
    attention = study.measured_by_seed(attention_to_eos, "sort")
    attention["place"] = -attention["items_left"]
    summary = over_seeds(attention, ["shape", "place"], ["attention"])
    yield Panel(
        "Fig 4C",
        "Layer 0's attention to the first EOS, up to the last item of each shape, which is at 0. "
        "Bands are standard errors over seeds.",
        interp.plot_summary(
            summary,
            "place",
            "shape",
            xlabel="place in the group, counted back from its end",
            ylabel="attention to EOS",
        ),
        summary,
    )
