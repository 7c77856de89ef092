"""Cosine similarity between the items of a sequence that share a feature."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float

from interp.errors import InputError
from interp.evaluation.intervals import UNBOUNDED
from interp.evaluation.provenance import with_provenance
from interp.evaluation.summary import summarize
from interp.model.inputs import check_batch
from interp.model.running.capture import capture_chunks
from interp.model.sites import Site, SiteNames, find_sites, is_attention_map
from interp.model.transformer import Transformer
from interp.tasks import Batch, Roles, Selection, Where


def group_similarity(
    model: Transformer,
    batch: Batch,
    sites: SiteNames | None = None,
    *,
    role: Roles = "input",
    where: Where = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The mean cosine between different items of a sequence that share a feature's value.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run.
        sites: Where to look. By default, the stream before the first layer and after each.
        role: Which items to compare.
        where: Only the items that pass a test of their columns, or are true in booleans.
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

    check_batch(model, batch)
    items, tables = Selection.in_batch(batch, role, where), []
    for rows, part, captured in capture_chunks(model, batch, [site.hook for site in chosen_sites]):
        lines = part.rows.set_axis(rows)
        sharing = _pairs_that_share(part, items.mask(part.layout, rows))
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


def _pairs_that_share(
    part: Batch, is_chosen: Bool[np.ndarray, "batch pos"]
) -> dict[str, Bool[torch.Tensor, "batch pos pos"]]:
    """By feature, the pairs of different items with one value of it. "item" has every pair."""
    # An item's place in the input tells even equal items apart.
    layout = part.layout
    of_outputs = np.roll(layout["next_pos"], 1, axis=1)
    place = torch.from_numpy(np.where(layout.mask("input"), layout["pos"], of_outputs))
    chosen = torch.from_numpy(is_chosen) & (place >= 0)
    pairs = chosen[:, :, None] & chosen[:, None] & (place[:, :, None] != place[:, None])
    sharing = {"item": pairs}
    for name in part.suite.feature_names:
        value = torch.from_numpy(part.layout[name])
        sharing[name] = pairs & (value[:, :, None] == value[:, None])
    return sharing


def _cosines(site: Site, activation: torch.Tensor) -> Float[torch.Tensor, "batch pos pos"]:
    values = activation if site.head is None else activation[:, :, site.head]
    directions = F.normalize(values.flatten(2).float(), dim=-1)
    return directions @ directions.mT
