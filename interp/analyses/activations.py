"""Activations as a matrix, with a line of `batch.meta` for each of its rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from interp import limits
from interp.errors import InputError, check_choice, check_choices, check_type
from interp.execution.recording import record, record_chunks
from interp.model import Transformer
from interp.model.sites import Site, SiteNames, find_sites
from interp.network.hook_names import is_attention_map
from interp.network.network import check_batch, require_stock
from interp.tasks import Batch, Roles, Suite


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """`model` is a copy without hooks, from which probes take their baselines."""

    values: Float[np.ndarray, "token unit"]
    meta: pd.DataFrame
    site: str
    model: Transformer = field(kw_only=True)
    batch: Batch | None = field(kw_only=True)
    intervention: str = field(default="none", kw_only=True)

    def __post_init__(self) -> None:
        if len(self.values) != len(self.meta):
            raise InputError(
                f"There are {len(self.values)} activations and {len(self.meta)} lines of meta."
            )

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Activations({self.site}, {self.values.shape}, intervention: {self.intervention})"

    def __getitem__(self, mask: Any) -> Activations:
        """The rows where a condition on `meta` holds. NA is false, and a Series goes by index."""
        chosen = pd.Series(mask).sort_index().fillna(False).to_numpy()
        if chosen.shape != (len(self),) or chosen.dtype != bool or not chosen.any():
            raise InputError("Select with one boolean per row of meta, at least one of them true.")
        return replace(
            self, values=self.values[chosen], meta=self.meta[chosen].reset_index(drop=True)
        )

    def where(self, **columns: Any) -> Activations:
        """The rows with these values, as in `acts.where(task="copy", shape=[0, 1])`."""
        mask = np.ones(len(self), dtype=bool)
        for name, wanted in columns.items():
            check_choice("column", name, self.meta.columns)
            values = list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]
            for value in values:
                check_choice(name, value, self.meta[name].dropna().unique())
            mask &= self.meta[name].isin(values).to_numpy(dtype=bool)
        return self[mask]

    @property
    def suite(self) -> Suite:
        return self.model.suite

    @property
    def units(self) -> Int[np.ndarray, " token"]:
        """A number for each (sequence, item). Its rows in all roles and tasks go together."""
        if "sequence" not in self.meta:
            return np.arange(len(self))
        return self.meta.groupby(["sequence", "item"], dropna=False).ngroup().to_numpy()


def collect(model: Transformer, batch: Batch, site: str, role: Roles = None) -> Activations:
    """A hook's or a component's activations at each real token with `role`, teacher-forced.

    A hook with a head axis gives its heads side by side. "L1H2" gives that head's `hook_z`.
    """
    if not isinstance(site, str):
        raise InputError(
            f"collect takes one site's name, not {site!r}. For several, use collect_many."
        )
    return collect_many(model, batch, site, role)[site]


def collect_many(
    model: Transformer, batch: Batch, sites: SiteNames, role: Roles = None
) -> dict[str, Activations]:
    """`collect` for several sites, from one pass."""
    check_batch(model, batch)
    found, clean = find_sites(model, sites), model.copy()
    for site in found:
        if is_attention_map(site.hook):
            raise InputError(f"{site.name} has no fixed width. Use score_heads or attention_maps.")
    mask = batch.mask(role).numpy()
    if not mask.any():
        raise InputError(f"No token in this batch has role {role!r}. Choose another role.")

    example = record(clean, batch.tokens[:1], [site.hook for site in found])
    widths = {site: _flat(site, example[site.hook][0]).shape[1] for site in found}
    size = int(mask.sum()) * sum(widths.values())
    limits.check_size("The values collected", size, limits.STORED_VALUES, "Use a smaller batch.")
    values = {site: np.empty((mask.sum(), width), np.float32) for site, width in widths.items()}

    line = mask.cumsum().reshape(mask.shape) - 1
    for rows, part, recorded in record_chunks(model, batch, [site.hook for site in found]):
        chosen = mask[rows, : part.tokens.shape[1]]
        for site in found:
            taken = _flat(site, recorded[site.hook][torch.from_numpy(chosen)])
            values[site][line[rows][mask[rows]]] = taken.float().numpy()

    meta = batch.meta[mask[batch.mask().numpy()]].reset_index(drop=True)
    origin: dict[str, Any] = {"model": clean, "batch": batch, "intervention": model.intervention}
    return {
        site.name: Activations(values[site], meta.copy(), site.name, **origin) for site in found
    }


def input_embeddings(model: Transformer) -> Activations:
    """The embedding of every (item, label) pair, from the weights: 6,250 in the paper's suite."""
    require_stock(model, "input_embeddings", ["embed", "pos_embed"])
    vocab, clean = model.suite.vocab, model.copy().cpu()
    size = vocab.size * (model.cfg.d_model + vocab.n_units)
    limits.check_size("The embeddings", size, limits.STORED_VALUES, "Collect a sample instead.")
    tokens = torch.arange(vocab.first_item, vocab.size)
    values = vocab.multi_hot(tokens) @ clean.unit_embeddings.detach().float()
    meta = pd.DataFrame(vocab.decode(tokens).numpy(), columns=list(vocab.fields)).drop(
        columns="kind"
    )
    meta["item"] = np.arange(len(tokens)) // vocab.n_labels
    return Activations(values.numpy(), meta, "input embeddings", model=clean, batch=None)


def check_collected(acts: Activations) -> None:
    check_type(acts, Activations, "the whole result of interp.collect")


def check_values(values: np.ndarray) -> None:
    """Refuse activations that no analysis can say anything about."""
    if values.ndim != 2 or len(values) < 2 or values.shape[1] < 1:
        raise InputError(f"Expected activations of shape [tokens, units], not {values.shape}.")
    highest, lowest = values.max(axis=0), values.min(axis=0)
    if not (np.isfinite(highest).all() and np.isfinite(lowest).all()):
        raise InputError("The activations hold NaN or infinity. Check the model and its hooks.")
    # Rounding makes a constant differ in its last bits from one chunk to the next.
    if (highest - lowest <= 1e-6 * np.maximum(abs(highest), abs(lowest)).max()).all():
        raise InputError("The activations are constant. Choose a site or role where they vary.")


def columns_of(meta: pd.DataFrame, names: SiteNames) -> pd.DataFrame:
    return meta[check_choices("column", names, meta.columns)]


def _flat(site: Site, by_token: torch.Tensor) -> Float[torch.Tensor, "token unit"]:
    return (by_token if site.head is None else by_token[:, site.head]).flatten(1)
