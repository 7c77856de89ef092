import pandas as pd

import interp
from experiments.one_model import ablation, attention
from experiments.paper import claims
from experiments.paper.seeds import (
    SEED,
    first_seeds,
    judge,
    measure,
    not_run,
    pick,
    section,
    stacked,
)
from training.presets import TABLE_S3

_RELATED = [("copy", "reverse"), ("group_shape", "group_color"), ("sort_shape", "sort_color")]
_SAME_KEY = [("copy", "reverse"), ("group_shape", "sort_shape"), ("group_color", "sort_color")]
_GROUPING = ["group_shape", "group_color", "sort_shape", "sort_color"]


@section
def head_ablation(runs: interp.Runs, seed: int) -> dict:
    """Each head's ablation (Figs 5A, S3)

    The drop in accuracy when one head is zeroed, on 50 longer sequences a task. Teacher forcing
    corrects each mistake before the next step, so a head that matters at only a few steps shows its
    worth under rollout. The claims are judged on [1,4]. Recomputed from the weights.
    """
    models = runs.models(TABLE_S3)
    own = {key: model for key, model in models.items() if key[0] == "six-task"}
    if not own:
        return not_run(claims.HEADS_ARE_SHARED, claims.ONE_HEAD_SHIFTS_GROUP)
    found = {key: ablation(model, seed) for key, model in models.items()}
    drops = stacked({key: each["drops"] for key, each in found.items()})
    scores = measure(
        own,
        lambda model: interp.score_heads(
            model, model.suite.sample(50, 30, seed=seed, task=_GROUPING), "next_group_first"
        ),
    )
    seeds = pick(drops, name="six-task").groupby(SEED)
    sharing = seeds.apply(_sharing)
    shifting = seeds.apply(
        lambda each: _shifting(each, pick(scores, recipe=each.name[0], seed=each.name[1]))
    )
    return {
        **{title: each["drop in accuracy"] for title, each in first_seeds(found).items()},
        "drops": drops,
        **judge(claims.HEADS_ARE_SHARED, sharing, needs="task_gap"),
        **judge(claims.ONE_HEAD_SHIFTS_GROUP, shifting, needs="attention"),
    }


def _sharing(drops: pd.DataFrame) -> pd.Series:
    table = pick(drops, mode="teacher").pivot(index=["task", "component"], columns="metric")["mean"]
    items = table["item_accuracy"]
    gap = sum((items[a] - items[b]).abs().sum() for a, b in _RELATED) / items.abs().sum()
    return pd.Series(
        {"task_gap": gap, "item_label_correlation": items.corr(table["label_accuracy"])}
    )


def _shifting(drops: pd.DataFrame, scores: pd.DataFrame) -> pd.Series:
    by_head = scores.groupby("head")["mean"].mean()
    own = pick(drops, component=by_head.idxmax(), task=_GROUPING, metric="item_accuracy")
    by_mode = own.groupby("mode", observed=True)["mean"].mean()
    return pd.Series({"attention": by_head.max()} | by_mode.add_suffix("_drop").to_dict())


@section
def task_embeddings(runs: interp.Runs) -> dict:
    """Task embeddings (Fig 5B)

    The cosine between each two tasks' embeddings, averaged over the seeds of [1,4]. Recomputed from
    the weights.
    """
    if not (models := runs.models("six-task")):
        return not_run(claims.RELATED_TASKS_ARE_SIMILAR)
    cosines = measure(models, interp.task_similarity)
    pairs = cosines[cosines["task"] < cosines["other"]]
    related = pd.MultiIndex.from_frame(pairs[["task", "other"]]).isin(_SAME_KEY)
    columns = {
        name: pairs[chosen].groupby(SEED)["cosine"].mean()
        for name, chosen in {"related": related, "others": ~related}.items()
    }
    means = cosines.groupby(["recipe", "task", "other"], sort=False)["cosine"].mean().reset_index()
    return {
        **{
            f"Fig 5B, {recipe} recipe": interp.plot_task_similarity(each)
            for recipe, each in means.groupby("recipe")
        },
        "Fig 5B: data": cosines,
        **judge(claims.RELATED_TASKS_ARE_SIMILAR, columns, needs="related"),
    }


@section
def six_task_attention(runs: interp.Runs, seed: int) -> dict:
    """What the six-task model attends to (Figs 5C, S4)

    Each head's attention on each relation, from the positions that predict an answer item, over 100
    sequences of length 30. Then come one sequence's maps under every task, with the input in answer
    order, and a shorter sequence in circuitsvis. Recomputed from the weights.
    """
    if not (models := runs.models("six-task")):
        return not_run(claims.TASK_THEN_ITEM)
    found = {key: attention(model, seed) for key, model in models.items()}
    scores = stacked({key: each["scores"] for key, each in found.items()})
    in_layer_0 = scores["head"].str.startswith("L0")
    following = pick(scores[~in_layer_0], relation="next_item").groupby([*SEED, "task"])["mean"]
    columns = {
        "task_token": pick(scores[in_layer_0], relation="task_token").groupby(SEED)["mean"].mean(),
        "next_item": following.sum().groupby(SEED).min(),
    }
    results: dict[str, object] = {"scores": scores}
    for title, each in first_seeds(found).items():
        shown = {name: part for name, part in each.items() if name != "scores"}
        results |= {f"{title}: {name}": part for name, part in shown.items()}
    return results | judge(claims.TASK_THEN_ITEM, columns, needs="task_token")
