"""The shape of embeddings and activations: modes, similarities and projections."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import cosine_similarity

from interp.analyses.activations.alignment import differing_columns
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.matrices import centred, check_values
from interp.analyses.activations.tables import columns_of, with_origin
from interp.errors import InputError, check_choice
from interp.evaluation.intervals import UNBOUNDED
from interp.evaluation.provenance import with_provenance
from interp.evaluation.summary import summarize
from interp.limits import check_whole
from interp.model.running.capture import capture_chunks
from interp.model.sites import Site, SiteNames, find_sites, is_attention_map
from interp.model.transformer import Transformer
from interp.seeds import stream
from interp.tasks import Batch, Roles


def label_modes(model: Transformer, n: int = 10) -> pd.DataFrame:
    """The strongest patterns in the label embeddings. Ordered labels give smooth waves.

    Args:
        model: A model that embeds labels.
        n: How many patterns.

    Returns:
        A line per `label` and `mode`. `value` is the centred embeddings' left singular vector,
        scaled by its singular value, and `variance_share` is the mode's share of the variance.

    Raises:
        InputError: If the embeddings are constant, or hold NaN.
    """
    scores, shares = _principal_scores(_finite(model.W_pos), n)
    table = pd.DataFrame(scores).rename_axis(index="label", columns="mode")
    table = table.melt(value_name="value", ignore_index=False).reset_index()
    table["variance_share"] = shares[table["mode"].to_numpy(dtype=int)]
    return with_provenance(table, model)


def label_order(model: Transformer, *, permutations: int = 200, seed: int = 0) -> pd.DataFrame:
    """How ordered the label embeddings are.

    Args:
        model: A model that embeds labels.
        permutations: How often to shuffle the labels, for the range of chance.
        seed: For the shuffles.

    Returns:
        One line. `order` is the rank correlation, over pairs of labels, of their difference with
        the distance between their embeddings: 1 if they lie on a line. With the labels shuffled,
        95% of values fall from `chance_low` to `chance_high`.

    Raises:
        InputError: For fewer than three labels, or embeddings that hold NaN.
    """
    embeddings = _finite(model.W_pos)
    if len(embeddings) < 3:
        raise InputError("An order needs at least three labels.")
    distances = squareform(stats.rankdata(pdist(embeddings)))
    gaps = stats.rankdata(pdist(np.arange(len(embeddings))[:, None]))

    def correlation(order: np.ndarray) -> float:
        return np.corrcoef(gaps, squareform(distances[np.ix_(order, order)]))[0, 1]

    rng = stream(seed, "label order")
    labels = np.arange(len(embeddings))
    count = check_whole("permutations", permutations)
    by_chance = [correlation(rng.permutation(labels)) for _ in range(count)]
    low, high = np.quantile(by_chance, [0.025, 0.975])
    line = {"order": correlation(labels), "chance_low": low, "chance_high": high}
    return with_provenance(pd.DataFrame([line]), model)


def task_similarity(model: Transformer) -> pd.DataFrame:
    """Compare the embeddings of the task tokens.

    Args:
        model: A model of two tasks or more.

    Returns:
        The `cosine` between each `task` and each `other`, a line each.

    Raises:
        InputError: If the model has one task, or its embeddings hold NaN.
    """
    names = model.suite.task_names
    if len(names) < 2:
        raise InputError("This model has one task, so there are no task embeddings to compare.")
    task_tokens = torch.arange(1, model.suite.vocab.eos, device=model.cfg.device)
    embeddings = _finite(model.embed.forward(task_tokens))
    pairs = pd.MultiIndex.from_product([names, names], names=["task", "other"])
    table = pd.DataFrame({"cosine": cosine_similarity(embeddings).ravel()}, pairs).reset_index()
    return with_provenance(table, model)


def group_similarity(
    model: Transformer,
    batch: Batch,
    sites: SiteNames | None = None,
    *,
    role: Roles = "input",
    seed: int = 0,
) -> pd.DataFrame:
    """The mean cosine between different items of a sequence that share a feature's value.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run.
        sites: Where to look. By default, the stream before the first layer and after each.
        role: Which items to compare.
        seed: For the intervals.

    Returns:
        The columns of `summarize`, with a line per `task`, `site` and `shared` feature. The feature
        "item" stands for any two items, as a baseline.

    Raises:
        InputError: For an attention map, or if no sequence has two items with that role.
    """
    if sites is None:
        after_layers = [f"blocks.{layer}.hook_resid_post" for layer in range(len(model.blocks))]
        sites = ["blocks.0.hook_resid_pre", *after_layers]
    chosen_sites = find_sites(model, sites)
    if any(is_attention_map(site.hook) for site in chosen_sites):
        raise InputError("An attention map has no direction per token. Choose another site.")

    tables = []
    for rows, part, captured in capture_chunks(model, batch, [site.hook for site in chosen_sites]):
        lines = part.rows.set_axis(rows)
        sharing = _pairs_that_share(part, role)
        for site in chosen_sites:
            cosines = _cosines(site, captured[site.hook])
            for name, mask in sharing.items():
                mean = (cosines * mask).sum((1, 2)) / mask.sum((1, 2))
                tables.append(lines.assign(site=site.name, shared=name, cosine=mean.numpy()))
    table = pd.concat(tables).sort_index(kind="stable")
    if table["cosine"].isna().all():
        raise InputError(f"No sequence has two items with role {role!r}. Choose another role.")
    table = with_provenance(table, model, batch)
    keys = ["task", "site", "shared"]
    return summarize(table, keys, bounds={"cosine": UNBOUNDED}, seed=seed)


def project(
    acts: Activations, n: int = 3, *, target: str = "current", by: str | Iterable[str] | None = None
) -> pd.DataFrame:
    """Principal components of the mean activation per item and task.

    Args:
        acts: The activations to average.
        n: How many components.
        target: With "next", a token counts as the item that it predicts, and not as its own.
        by: Columns of `meta` to average by, in place of the item. They then are the features.

    Returns:
        A line per mean: its task, its features by name, and `pc1`, `pc2` and so on. `pc1_share` is
        the first component's share of the means' variance.

    Raises:
        InputError: If `by` is needed and missing, or comes with `target="next"`.
    """
    check_collected(acts)
    if target not in ("current", "next"):
        raise InputError(f"The target is 'current' or 'next', not {target!r}.")
    if by is not None and target == "next":
        raise InputError("Choose the points with by= or with target=, and not with both.")

    suite = acts.suite if by is None else None
    if suite is not None:
        names = columns_of(acts.meta, "item" if target == "current" else "next_item")
        names = names.set_axis(["item"], axis=1)
    else:
        names = columns_of(acts.meta, _item_columns(acts, target) if by is None else by)
    means = _mean_activations(acts, names)
    scores, shares = _principal_scores(means.to_numpy(dtype=float), n)

    table = means.index.to_frame(index=False)
    if suite is None:
        table = table.astype({name: "category" for name in names if name != "task"})
    else:
        codes = suite.feature_values(table["item"].to_numpy(dtype=int))
        for feature in suite.features:
            table[feature.name] = pd.Categorical.from_codes(codes[feature.name], feature.values)
    for index, share in enumerate(shares):
        table[f"pc{index + 1}"] = scores[:, index]
        table[f"pc{index + 1}_share"] = share
    return with_origin(table, acts)


def _pairs_that_share(part: Batch, role: Roles) -> dict[str, Bool[torch.Tensor, "batch pos pos"]]:
    """By feature, the pairs of different items with one value of it. "item" has every pair."""
    rank = torch.from_numpy(part.layout["rank"])  # which tells even equal items apart
    chosen = part.mask(role) & (rank >= 0)
    pairs = chosen[:, :, None] & chosen[:, None] & (rank[:, :, None] != rank[:, None])
    sharing = {"item": pairs}
    for name in part.suite.feature_names:
        value = torch.from_numpy(part.layout[name])
        sharing[name] = pairs & (value[:, :, None] == value[:, None])
    return sharing


def _cosines(site: Site, activation: torch.Tensor) -> Float[torch.Tensor, "batch pos pos"]:
    values = activation if site.head is None else activation[:, :, site.head]
    directions = F.normalize(values.flatten(2).float(), dim=-1)
    return directions @ directions.mT


def _mean_activations(acts: Activations, by: pd.DataFrame) -> pd.DataFrame:
    """A line for each task, if there are tasks, and each combination of the columns of `by`."""
    keys = [acts.meta["task"]] if "task" in acts.meta and "task" not in by else []
    keys += [by[name] for name in by]
    values = pd.DataFrame(acts.values, acts.meta.index)
    return values.groupby(keys, sort=False, observed=True).mean(skipna=False)


def _item_columns(acts: Activations, target: str) -> list[str]:
    """Without a suite, the features are the columns that have one value for each item."""
    if target == "next" or acts.item not in acts.meta:
        raise InputError("Say which columns make a point with by=, as in by=['color', 'shape'].")
    plain = acts.meta.select_dtypes(exclude="float").drop(columns="task", errors="ignore")
    items = acts.meta[acts.item]
    features = [
        name
        for name, column in plain.items()
        if 1 < column.nunique() < items.nunique()
        and column.groupby(items, observed=True).nunique().eq(1).all()
        and column.notna().all()
    ]
    return [*features, str(acts.item)]


def _finite(embeddings: Float[torch.Tensor, "row d_model"]) -> Float[np.ndarray, "row d_model"]:
    if not embeddings.isfinite().all():
        raise InputError("The embeddings hold NaN or infinity. Check the model's weights.")
    return embeddings.detach().cpu().double().numpy()


def _principal_scores(
    values: Float[np.ndarray, "row width"], n: int
) -> tuple[Float[np.ndarray, "row component"], Float[np.ndarray, " component"]]:
    check_values(values)
    pca = PCA(min(check_whole("n", n), *values.shape), svd_solver="full")
    return pca.fit_transform(values), pca.explained_variance_ratio_


def compare_representations(
    acts: Activations,
    other_acts: Activations,
    method: str = "cka",
    *,
    on: str | Iterable[str] | None = None,
    max_rows: int = 2_000,
    seed: int = 0,
) -> float:
    """The similarity of two sets of activations, which may differ in width. 1 is the most.

    Args:
        acts: One set, from any model.
        other_acts: Another, of the same tokens.
        method: "cka" is linear centred kernel alignment (Kornblith et al., 2019). It ignores
            rotation and overall scale, and is well above 0 for noise unless the rows far outnumber
            the dimensions. "rsa" is Spearman's correlation, over pairs of rows, of the two sets'
            correlation distances (Kriegeskorte et al., 2008).
        on: The columns that identify a row in both tables. By default rows are matched by `row` and
            `pos`, or else by index, and must then agree in every column that both tables have.
        max_rows: "rsa" compares every pair of rows, so it draws this many if there are more.
        seed: The seed of that draw.

    Returns:
        The similarity.

    Raises:
        InputError: If the two are not of the same tokens, or one is constant.
    """
    check_choice("method", method, ["cka", "rsa"])
    check_whole("max_rows", max_rows, least=3)
    for given in (acts, other_acts):
        check_collected(given)
        check_values(given.values)
    if len(acts) < 3:
        raise InputError("Any two rows look alike in every representation. Collect more.")
    first = acts.values
    second = other_acts.values[_matching_rows(acts.meta, other_acts.meta, on)]
    if method == "cka":
        return _linear_cka(centred(first), centred(second))

    rows = stream(seed, "rsa").permutation(len(first))[:max_rows]
    distances = [_correlation_distances(values[rows]) for values in (first, second)]
    return float(stats.spearmanr(*distances).statistic)


def _matching_rows(
    meta: pd.DataFrame, other: pd.DataFrame, on: str | Iterable[str] | None
) -> Int[np.ndarray, " token"]:
    """For each line of `meta`, the place of the same token in `other`."""
    tables = (meta, other)
    if on is not None:
        on = [on] if isinstance(on, str) else list(on)
        keys = [pd.MultiIndex.from_frame(columns_of(table, on)) for table in tables]
    elif all(_has_places(table) for table in tables):
        keys = [pd.MultiIndex.from_frame(table[["row", "pos"]]) for table in tables]
    else:
        keys = [table.index for table in tables]
    if not all(key.is_unique for key in keys):
        raise InputError("Several rows have one key. Name columns that identify a row with on=.")
    rows = keys[1].get_indexer(keys[0])
    if len(meta) != len(other) or (rows < 0).any():
        raise InputError(
            f"These are not the same tokens: of {len(meta)} and {len(other)} rows, "
            f"{(rows >= 0).sum()} match. Collect both from one batch, with the same role."
        )
    if on is None and (differing := differing_columns(meta, other.iloc[rows])):
        raise InputError(
            f"These are not the same tokens: their {differing[0]!r} differs. Collect both from one "
            "batch, or name the columns that identify a row with on=."
        )
    return rows


def _has_places(meta: pd.DataFrame) -> bool:
    return {"row", "pos"} <= set(meta.columns) and not meta.duplicated(["row", "pos"]).any()


def _linear_cka(
    first: Float[np.ndarray, "token first"], second: Float[np.ndarray, "token second"]
) -> float:
    if len(first) < max(first.shape[1], second.shape[1]):  # the same value, from smaller matrices
        kernels = first @ first.T, second @ second.T
        shared = (kernels[0] * kernels[1]).sum()
    else:
        kernels = first.T @ first, second.T @ second
        shared = np.linalg.norm(first.T @ second) ** 2
    return float(shared / np.linalg.norm(kernels[0]) / np.linalg.norm(kernels[1]))


def _correlation_distances(values: Float[np.ndarray, "token width"]) -> Float[np.ndarray, " pair"]:
    if not np.ptp(values, axis=1).all():
        raise InputError(
            "A row is the same in every dimension, so it has no correlation. Use 'cka'."
        )
    # Rounded, so that repeated rows tie, and are not ranked by their last bits.
    distances = (1 - np.corrcoef(values)[np.triu_indices(len(values), k=1)]).round(12)
    if not np.ptp(distances):
        raise InputError("All rows are equally far apart, so there is no order. Use 'cka'.")
    return distances
