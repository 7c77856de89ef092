import numpy as np
import pandas as pd

import interp
from experiments.paper import claims
from experiments.paper.seeds import (
    SEED,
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
from interp.tasks.relations import rest_of_group

_NAMES = ["sort", "group", "sort-1", "sort-2"]
_MOST_LEFT = 7

# Without the next item, so that attention to it alone does not count twice.
_LATER_IN_GROUP = interp.Relation(
    "later_in_group",
    lambda query, key: rest_of_group.test(query, key) & (key["rank"] > query["step"]),
)


@section
def single_task_attention(runs: interp.Runs, seed: int) -> dict:
    """How single-task models sort (Figs 4B, S2)

    One sequence of length 40, with its input in answer order, so that attention to the next item
    is a diagonal. Lines mark the shape groups. The claim is scored on 100 longer sequences.
    Recomputed from the weights.
    """
    if not (models := runs.models(_NAMES)):
        return not_run(claims.GROUP_THEN_ITEM)

    def best_heads(model: interp.Transformer) -> pd.DataFrame:
        batch = model.suite.sample(100, (26, 50), seed=seed)
        scores = interp.score_heads(model, batch, [_LATER_IN_GROUP, "next_item"], seed=seed)
        layer = scores["head"].str.extract(r"L(\d+)")[0].astype(int)
        rest = pick(scores[layer == 0], relation="later_in_group")
        following = pick(scores[layer == layer.max()], relation="next_item")
        return pd.DataFrame(
            [{"rest": (rest["mean"] / rest["uniform"]).max(), "next": following["mean"].max()}]
        )

    best, results = measure(models, best_heads), dict[str, object]()
    for title, model in first_seeds(models).items():
        maps = interp.attention_maps(model, model.suite.sample(1, 40, seed=seed))
        results |= {
            title: interp.plot_attention(maps),
            f"{title}: data": maps.table.query("attention >= 0.001"),
        }
    columns = {
        f"{name.replace('-', '_')}_{stage}": by_seed(best, stage, _NAMES)[name]
        for name in _NAMES
        for stage in ("rest", "next")
    }
    return results | judge(claims.GROUP_THEN_ITEM, columns, needs="sort_rest")


@section
def eos_attention(runs: interp.Runs, seed: int) -> dict:
    """Attention to EOS within a group (Fig 4C)

    Layer 0 of the sort model on 1,000 longer sequences, by how many items of the current shape are
    still to come. Recomputed from the weights; bands are standard errors over seeds.
    """
    if not (models := runs.models("sort")):
        return not_run(claims.EOS_ATTENTION_RISES)
    attention = measure(models, lambda model: _attention_to_eos(model, seed))
    by_left = attention.groupby([*SEED, "items_left"])["attention"].mean().unstack()
    left = pd.Series(by_left.columns, by_left.columns)
    columns = {
        "correlation": by_left.corrwith(left, axis=1, method="spearman"),
        "rise": by_left[0] - by_left[_MOST_LEFT],
    }
    summary = over_seeds(attention, ["shape", "items_left"], ["attention"])
    return {
        **figure("Fig 4C", summary, "items_left", "shape", panel=["recipe", "metric"]),
        **judge(claims.EOS_ATTENTION_RISES, columns, needs="rise"),
    }


def _attention_to_eos(model: interp.Transformer, seed: int) -> pd.DataFrame:
    batch = model.suite.sample(1_000, (26, 50), seed=seed)
    meta = interp.attention_to(model, batch, "eos", role="output")
    meta["items_left"] = meta.groupby(["row", "shape"]).cumcount(ascending=False)
    near_the_end = meta[meta["items_left"] <= _MOST_LEFT]
    means = (
        near_the_end.groupby(["shape", "items_left"])["L0H0"].mean().reset_index(name="attention")
    )
    return means.assign(shape=np.take(model.suite.features[0].values, means["shape"].astype(int)))
