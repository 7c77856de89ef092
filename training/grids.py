"""A grid of settings: every combination of some values, as named configurations."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from interp import limits
from interp.digests import checksum
from interp.errors import InputError, is_collection, unknown
from interp.runs.run_settings import as_cell
from training.config import TABLES, Config

Grid = Mapping[str, Iterable[Any]]
Point = dict[str, Any]

_NOT_IN_A_GRID = {
    "seed": "Pass them as the sweep's seeds.",
    "name": "The sweep names each run after its settings.",
    "data": "Make a configuration for each, with a name of its own.",
    "suite": "List values for its keys, such as n_labels.",
    "architecture": "List values for its keys, such as d_model.",
}
# File systems take 255 bytes a name.
_LONGEST_LABEL = 120


def checked_grid(grid: object) -> dict[str, list[Any]]:
    """Values by short key. "recipe.steps" and {"recipe": {"steps": ...}} both become "steps"."""
    if not isinstance(grid, Mapping):
        raise InputError(
            f"A grid maps keys to lists, as in {{'d_model': [64, 128]}}, not {grid!r}."
        )
    checked: dict[str, list[Any]] = {}
    for path, values in _flattened(grid):
        key = _short_key(path)
        if key in checked:
            raise InputError(f"The grid has {key} twice. Put its values in one list.")
        if not is_collection(values):
            raise InputError(f"In a grid, {key} takes a list of values: [{values!r}].")
        values = limits.listed(f"The values of {key}", values, limits.RUNS)
        checked[key] = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        if not checked[key]:
            raise InputError(f"The grid has no value for {key}. List some, or drop the key.")
    return checked


def points(grid: Mapping[str, list[Any]]) -> Iterator[Point]:
    for values in itertools.product(*grid.values()):
        yield {key: _or_none(key, value) for key, value in zip(grid, values, strict=True)}


def changed(config: Config, point: Point) -> Config:
    """All at once, as two settings may fit each other and not the configuration's own."""
    changes: dict[str, Any] = {}
    for table, kind in TABLES.items():
        fields = {key: value for key, value in point.items() if key in kind.model_fields}
        if not table:
            changes |= fields
        elif fields:
            changes[table] = fields
    return config.replace(**changes)


def cells(config: Config, keys: Iterable[str]) -> dict[str, str | float]:
    """These settings as the run has them, so "1e-3" and 0.001 are one value."""
    suite, architecture = config.built
    settings: dict[str, Any] = {}
    for part in (config, config.recipe, suite, architecture):
        settings |= part.model_dump(mode="json")
    return {key: as_cell(settings[key]) for key in keys}


def label(settings: Mapping[str, str | float]) -> str:
    """Fit for a folder's name, and the same in whatever order the grid has its keys.

    Examples:
        >>> label({"learning_rate": 0.001, "heads": "1, 4"})
        ',heads=1+4,learning_rate=0.001'
    """
    text = "".join(f",{key}={_plain(value)}" for key, value in sorted(settings.items()))
    if len(text.encode()) <= _LONGEST_LABEL:
        return text
    start = text.encode()[:_LONGEST_LABEL].decode(errors="ignore")
    return f"{start}-{checksum(text.encode())[:8]}"


def _plain(value: str | float) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub(r"[^\w.+-]+", "-", text.replace(", ", "+")).strip("-")


def _flattened(grid: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, values in grid.items():
        if isinstance(values, Mapping):
            yield from _flattened(values, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", values


def _short_key(path: str) -> str:
    if path == "recipe.name":
        return "recipe"
    if path == "recipe.length_scaling":  # as files of release 0.1 may have it
        return "length_scaling"
    table, _, key = path.rpartition(".")
    if key in _NOT_IN_A_GRID or key == "seeds":
        remedy = _NOT_IN_A_GRID[key.removesuffix("s")]
        raise InputError(f"A grid cannot have {path}. {remedy}")
    homes = [name for name, kind in TABLES.items() if key in kind.model_fields]
    if not homes:
        known = [name for kind in TABLES.values() for name in kind.model_fields]
        raise unknown("grid key", path, [name for name in known if name not in _NOT_IN_A_GRID])
    if table and table not in homes:
        raise InputError(f"{key} is no key of {table!r}. In a grid, write just {key}.")
    return key


def _or_none(key: str, value: Any) -> Any:
    """TOML and the command line have no None, so "none" switches off what is optional."""
    fields = [kind.model_fields[key] for kind in TABLES.values() if key in kind.model_fields]
    if isinstance(value, str) and value.lower() == "none" and fields[0].default in (None, ()):
        return fields[0].default
    return value
