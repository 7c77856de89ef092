"""Baselines: other activations of the same tokens, for a probe's score to be set against."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from interp.analyses.activations.alignment import differing_columns
from interp.analyses.activations.matrices import Matrix
from interp.analyses.activations.reading import Rows, read_sites, untrained_like
from interp.digests import checksum
from interp.errors import InputError
from interp.model.sites import find_sites
from interp.model.transformer import Transformer

if TYPE_CHECKING:
    from interp.analyses.activations.core import Activations

EMBEDDING_SITE = "blocks.0.hook_resid_pre"
FROM_A_MODEL = ("embedding", "untrained")
# A baseline's name becomes a column of a probe's scores, beside these.
SCORE_COLUMNS = frozenset(
    {"task", "target", "accuracy", "r2", "low", "high", "chance", "control", "probe", "left_out"}
    | {"train_task", "train_target", "train_tokens", "test_tokens", "site", "role", "intervention"}
    | {"model", "sample", "mode", "scoring", "estimator"}
)

# An array, a function of the seed that makes one, or the reason why there is none.
Source = np.ndarray | Callable[[int], Any] | str
Transform = Callable[[np.ndarray, pd.DataFrame], tuple[np.ndarray, pd.DataFrame]]


@dataclass(frozen=True, eq=False)
class Baselines:
    """The baselines of the values that have this `fingerprint`, and of no others.

    Most activations are never probed, so a model's baselines are made on first use.
    """

    sources: Mapping[str, Source]
    fingerprint: str
    _made: dict[tuple[str, int], Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, values: np.ndarray, sources: Mapping[str, Source]) -> Baselines:
        return cls(sources, _fingerprint(values))

    def get(self, name: str, seed: int = 0) -> Any:
        """The array, or the reason why there is none."""
        source = self.sources.get(name, "none came with these activations")
        if not callable(source):
            return source
        if (name, seed) not in self._made:
            try:
                self._made[name, seed] = source(seed)
            except InputError as error:
                self._made[name, seed] = str(error)
        return self._made[name, seed]

    def with_seed(self, seed: int) -> Baselines:
        """The arrays of this seed, whichever is asked for later."""
        return Baselines({name: self.get(name, seed) for name in self.sources}, self.fingerprint)

    def changed_by(self, function: Callable[[np.ndarray], np.ndarray]) -> dict[str, Source]:
        """Each through a function that only picks or arranges rows."""
        changed = partial(self._changed, function)
        return {
            name: partial(changed, name) if callable(source) else changed(name, 0)
            for name, source in self.sources.items()
        }

    def _changed(self, function: Callable, name: str, seed: int) -> Any:
        values = self.get(name, seed)
        return values if isinstance(values, str) else function(values)


def model_sources(
    model: Transformer, run: Rows, site: str, meta: pd.DataFrame
) -> dict[str, Source]:
    """For tokens collected at `site`. `model` must be a copy without hooks."""
    places = meta[["row", "pos"]].to_numpy(dtype=int)
    sources: dict[str, Source] = {
        "embedding": partial(_embedding, model, run, places),
        "untrained": partial(_untrained, model, run, site, places),
    }
    if changes := model.changes():
        sources["untrained"] = f"a stock model is not this one untrained, as {changes[0]}"
    return sources


def baselines_of(acts: Activations) -> Baselines:
    """The baselines, unless a change to `values` has made them wrong."""
    if acts._baselines is None:
        return Baselines.of(acts.values, {})
    if acts._baselines.fingerprint == _fingerprint(acts.values):
        return acts._baselines
    reason = "the values are not as collected; change them with acts.map to keep the baselines"
    return Baselines.of(acts.values, dict.fromkeys(acts._baselines.sources, reason))


def transformed(
    baselines: Baselines,
    name: str,
    transform: Transform,
    before: tuple[np.ndarray, pd.DataFrame],
    after: tuple[np.ndarray, pd.DataFrame],
    seed: int,
) -> Source:
    """A baseline through the function that took `before` to `after`, if that can be trusted."""
    if isinstance(baseline := baselines.get(name, seed), str):
        return baseline
    values_before, meta_before = before
    values_after, meta_after = after
    try:
        values, meta = transform(baseline, meta_before)
    except Exception as error:  # a user's function, on an array that may have another width
        return f"map's function fails on it ({type(error).__name__}: {error})"
    if len(meta) != len(meta_after) or differing_columns(meta, meta_after):
        return "map's function gives it other lines; seed any random draw inside the function"
    if np.array_equal(values, values_after) and not np.array_equal(baseline, values_before):
        return "map's function gives the same result whatever values it is passed"
    return values


def _embedding(
    model: Transformer, run: Rows, places: Int[np.ndarray, "token 2"], seed: int
) -> Matrix:
    return _read(model, run, EMBEDDING_SITE, places)


def _untrained(
    model: Transformer, run: Rows, site: str, places: Int[np.ndarray, "token 2"], seed: int
) -> Matrix:
    return _read(untrained_like(model, seed), run, site, places)


def _read(model: Transformer, run: Rows, site: str, places: Int[np.ndarray, "token 2"]) -> Matrix:
    """The site's activations at each (row, pos), in that order."""
    mask = np.zeros(tuple(run.tokens.shape), dtype=bool)
    mask[tuple(places.T)] = True
    (values,) = read_sites(model, run, find_sites(model, site), mask).values()
    line = mask.cumsum().reshape(mask.shape) - 1
    return values[line[tuple(places.T)]]


def _fingerprint(values: np.ndarray) -> str:
    return checksum(str(values.shape), values)
