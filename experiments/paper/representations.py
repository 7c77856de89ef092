import pandas as pd

import interp
from experiments.one_model import cross_decoding as decode_one
from experiments.paper import claims
from experiments.paper.seeds import (
    SEED,
    by_seed,
    figure,
    first_seeds,
    first_titles,
    judge,
    measure,
    not_run,
    over_seeds,
    pick,
    section,
    stacked,
)

_BEFORE, _AFTER = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"
_FIRST_KEY = {"copy": "label", "reverse": "label"} | {
    f"{kind}_{key}": key for kind in ("group", "sort") for key in ("shape", "color")
}
_SECOND_KEY = {"sort_shape": "color", "sort_color": "shape"}


@section
def input_embeddings(runs: interp.Runs) -> dict:
    """The input embeddings (Fig 6B)

    The variance of all 6,250 embeddings of an item with a label, by factor and SVD dimension, and
    the items in the top components. Recomputed from the weights.
    """
    if not (models := runs.models(["sort", "six-task"])):
        return not_run(claims.EMBEDDINGS_FAVOUR_SORT_KEYS)
    embeddings = {key: interp.input_embeddings(model) for key, model in models.items()}
    parts = {
        key: interp.partition_variance(each, permutations=0) for key, each in embeddings.items()
    }
    dimensions = stacked({key: part.dimensions for key, part in parts.items()})
    shares = dimensions.groupby(["name", *SEED, "factor"], as_index=False)["share"].sum()

    factors = ("shape", "color", "texture", "label")
    columns = {
        name: by_seed(pick(shares, factor=name), "share", ["six-task"])["six-task"]
        for name in factors
    }
    top = pick(dimensions, name="sort", dimension=list(range(12)))
    features = pick(top, factor=list(factors[:3]))
    columns["sort_top_features"] = (
        features.groupby(SEED)["share"].sum() / top.groupby(SEED)["share"].sum()
    )

    results: dict[str, object] = {}
    for key, title in first_titles(models).items():
        results |= _pictures(title, parts[key], interp.project(embeddings[key]))
    return results | judge(claims.EMBEDDINGS_FAVOUR_SORT_KEYS, columns, needs="shape")


@section
def layer_0_variance(runs: interp.Runs, seed: int) -> dict:
    """Layer 0's variance (Fig 6C)

    Input and output items of 200 sequences of length 30, with one SVD over all tasks. The figure
    and the claim use the paper's weighting, which credits the variance between tasks to the
    factors; the table also has the centred one, which gives the task a share of its own.
    Recomputed from the weights.
    """
    if not (models := runs.models("six-task")):
        return not_run(claims.LAYER_0_REWEIGHTS)
    titles = first_titles(models)
    results, tables = dict[str, object](), {}
    for key, model in models.items():
        batch = model.suite.sample(200, 30, seed=seed)
        acts = interp.collect_many(model, batch, [_BEFORE, _AFTER], role=["input", "output"])
        ways = [(_BEFORE, "paper"), (_AFTER, "paper"), (_AFTER, "centred")]
        parts = {
            (site, way): interp.partition_by_task(
                acts[site], weighting=way, permutations=3 * (way == "centred"), seed=seed
            )
            for site, way in ways
        }
        shares = {way: part.shares for way, part in parts.items()}
        tables[key] = pd.concat(shares, names=["site", "weighting"]).reset_index(
            ["site", "weighting"]
        )
        if key in titles:
            results |= _pictures(titles[key], parts[_AFTER, "paper"], interp.project(acts[_AFTER]))
    every = stacked(tables)
    columns = pick(every, weighting="paper").groupby(SEED).apply(_reweighting)
    return (
        results
        | {"shares": every}
        | judge(claims.LAYER_0_REWEIGHTS, columns, needs="over_embedding")
    )


def _reweighting(shares: pd.DataFrame) -> pd.Series:
    share = shares.set_index(["site", "factor", "task"])["sequential"].sort_index()
    leads = []
    for task, key in _FIRST_KEY.items():
        own, others = share[_AFTER, key, task], [t for t, k in _FIRST_KEY.items() if k != key]
        leads.append([own - share[_AFTER, key][others].mean(), own - share[_BEFORE, key, task]])
    return pd.DataFrame(leads, columns=["over_other_tasks", "over_embedding"]).min()


@section
def group_similarity(runs: interp.Runs, seed: int) -> dict:
    """Similarity within a group (Fig 6D)

    The mean cosine between input items of a sequence that share a feature, in 100 sequences of
    length 30. "item" stands for any two items. Recomputed from the weights; bars are standard
    errors over seeds.
    """
    if not (models := runs.models("six-task")):
        return not_run(claims.GROUPS_GROW_SIMILAR)
    cosines = measure(
        models, lambda model: interp.group_similarity(model, model.suite.sample(100, 30, seed=seed))
    ).rename(columns={"mean": "cosine"})
    results: dict[str, object] = {}
    for recipe, summary in over_seeds(cosines, ["task", "site", "shared"], ["cosine"]).groupby(
        "recipe"
    ):
        results |= figure(f"Fig 6D, {recipe} recipe", summary, "site", "shared", panel="task")
    return results | judge(
        claims.GROUPS_GROW_SIMILAR, cosines.groupby(SEED).apply(_rises), needs="first_key"
    )


def _rises(cosines: pd.DataFrame) -> pd.Series:
    cosine = cosines.pivot(index=["task", "shared"], columns="site", values="cosine")
    rise = cosine[_AFTER] - cosine[_BEFORE]
    first = {task: rise[task, key] for task, key in _FIRST_KEY.items() if key != "label"}
    second = {task: rise[task, key] for task, key in _SECOND_KEY.items()}
    return pd.Series(
        {
            "first_key": min(first[task] - rise[task, "item"] for task in first),
            "first_over_second": min(first[task] - second[task] for task in second),
            "second_key_raw": min(second.values()),
        }
    )


@section
def cross_decoding(runs: interp.Runs, seed: int) -> dict:
    """Cross-decoding (Section 3.4)

    A logistic regression learns to read shape from layer 0's output items under group_shape, on 150
    sequences of length 30. On 50 others it is scored on shape and on color under each task that
    groups, beside its baselines. Recomputed from the weights.
    """
    if not (models := runs.models("six-task")):
        return not_run(claims.DECODER_TRANSFERS)
    found = {key: decode_one(model, seed)["scores"] for key, model in models.items()}
    scores = stacked(found)
    tests = [("sort_shape", "shape")] + [(task, "color") for task in ("group_color", *_SECOND_KEY)]
    columns = {
        f"{task}_{target}": pick(scores, task=task, target=target).set_index(SEED)["accuracy"]
        for task, target in tests
    }
    return {
        **{title: interp.plot_probes(each) for title, each in first_seeds(found).items()},
        "scores": scores,
        **judge(claims.DECODER_TRANSFERS, columns, needs="sort_shape_shape"),
    }


@section
def last_layer(runs: interp.Runs, seed: int) -> dict:
    """The last layer, on two-item sequences (Fig S5)

    Layer 1 at the first output item of 2,000 two-item sequences, partitioned by the item that it
    holds and by the one that it predicts. Recomputed from the weights.
    """
    if not (models := runs.models("six-task")):
        return not_run(claims.NEXT_ITEM_DOMINATES, claims.TWO_ITEMS_ARE_HARDER)
    titles = first_titles(models)
    results, lines = dict[str, object](), {}
    for key, model in models.items():
        batch = model.suite.sample(2_000, 2, seed=seed)
        acts = interp.collect(model, batch, "blocks.1.hook_resid_post", role="output").where(step=1)
        parts = interp.partition_current_and_next(acts, weighting="paper", permutations=0)
        explained = {view: 1 - part.total["residual"] for view, part in parts.items()}
        accuracy = interp.evaluate(model, batch).groupby("task")["item_accuracy"].mean()
        lines[key] = pd.DataFrame(explained).assign(item_accuracy=accuracy).reset_index()
        if key in titles:
            results |= _pictures(
                f"{titles[key]}, as the next item",
                parts["next"],
                interp.project(acts, target="next"),
            )
            results |= _pictures(f"{titles[key]}, as the current item", parts["current"])
    table = stacked(lines)
    shares = table.groupby(SEED)[["next", "current"]].mean()
    shares["least_lead"] = (
        table.assign(lead=table["next"] - table["current"]).groupby(SEED)["lead"].min()
    )
    by_order = table["task"].isin(["copy", "reverse"])
    accuracies = {
        name: table[chosen].groupby(SEED)["item_accuracy"].mean()
        for name, chosen in {"copy_and_reverse": by_order, "group_and_sort": ~by_order}.items()
    }
    return {
        **results,
        "by task": table,
        **judge(claims.NEXT_ITEM_DOMINATES, shares, needs="next"),
        **judge(claims.TWO_ITEMS_ARE_HARDER, accuracies, needs="group_and_sort"),
    }


def _pictures(title: str, partition: interp.Partition, items: pd.DataFrame | None = None) -> dict:
    results = {
        f"{title}: variance": interp.plot_partition(partition),
        f"{title}: variance data": partition.dimensions,
    }
    if items is not None:
        results |= {f"{title}: items": interp.plot_projection(items), f"{title}: item data": items}
    return results
