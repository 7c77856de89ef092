"""The runs that a sweep stands for: configurations x the points of a grid x seeds."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from interp import Transformer, limits
from interp.digests import checksum
from interp.errors import InputError, check_choice, is_collection, unknown
from interp.limits import RUNS, check_size
from interp.runs.run_settings import as_cell
from training.api import resolve_config
from training.config import TABLES, Config, Source, folder_name
from training.config_file import ConfigFile, is_file_name
from training.presets import PRESETS, TABLE_S2, TABLE_S3

Grid = Mapping[str, Iterable[Any]]
Point = dict[str, Any]

_GROUPS = {"table-s2": list(TABLE_S2), "table-s3": list(TABLE_S3)}
_NOT_IN_A_GRID = {
    "seed": "Pass them as the sweep's seeds.",
    "name": "The sweep names each run after its settings.",
    "data": "Make a configuration for each, with a name of its own.",
    "suite": "List values for its keys, such as n_labels.",
    "architecture": "List values for its keys, such as d_model.",
}
# File systems take 255 bytes a name.
_LONGEST_LABEL = 120


@dataclass(frozen=True)
class PlannedRun:
    config: Config
    # Its values of the grid's keys.
    settings: dict[str, str | float]


def plan(
    configs: Source | Iterable[Source],
    seeds: list[int],
    grid: Grid | None,
    overrides: dict[str, Any],
) -> dict[str, PlannedRun]:
    """Runs by folder name. Seeds go slowest, so that a sweep cut short has some of everything.

    `overrides` has the "recipe", "steps" and "start_from" that every run gets, if any.
    """
    sources = _sources(configs) or ([None] if "start_from" in overrides else [])
    if not sources or not seeds:
        raise InputError("A sweep needs at least one preset or configuration, and one seed.")
    checked = _checked_grid({} if grid is None else grid)
    n_copies = len(sources) * len(seeds)
    variants = [
        variant for source in sources for variant in _variants(source, checked, overrides, n_copies)
    ]
    runs: dict[str, PlannedRun] = {}
    for seed in seeds:
        for variant in variants:
            config, suffix = variant.config.replace(seed=seed), label(variant.settings)
            run = PlannedRun(config.replace(name=config.name + suffix), variant.settings)
            if runs.setdefault(folder_name(config, suffix), run) != run:
                remedy = (
                    "Make their values differ, or sweep them apart." if suffix else "Rename one."
                )
                raise InputError(f"Two configurations are named {run.config.name!r}. {remedy}")
    return runs


def _sources(configs: Source | Iterable[Source]) -> list[Source | None]:
    sources: list[Source | None] = []
    for source in [configs] if isinstance(configs, Source) else configs:
        if isinstance(source, Config) or is_file_name(source):
            sources.append(source)
        else:
            check_choice("preset", source, [*_GROUPS, *PRESETS])
            sources += _GROUPS.get(str(source), [source])
    return sources


def _variants(
    source: Source | None, grid: dict[str, list[Any]], overrides: dict[str, Any], n_copies: int
) -> Iterator[PlannedRun]:
    """A configuration at each point of its file's grid and the sweep's, which has the last word."""
    file = ConfigFile(source) if is_file_name(source) else None
    if file:
        try:
            grid = _checked_grid(file.grid) | grid
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from None
    if shared := sorted(grid.keys() & overrides.keys()):
        raise InputError(
            f"The grid has values for {shared[0]}, so the sweep cannot set it too. Drop one."
        )
    n_points = math.prod(map(len, grid.values()))
    check_size("The sweep's runs", n_points * n_copies, RUNS, "Sweep it in parts.")

    for point in _points(grid):
        try:
            config = _at_point(file or source, point, overrides)
        except InputError as error:
            if not point:
                raise
            place = ", ".join(f"{key} = {_shown(value)}" for key, value in point.items())
            raise InputError(f"At the grid's point {place}: {error}") from None
        yield PlannedRun(config, _cells(config, [key for key in point if key != "recipe"]))


def _at_point(
    source: Source | ConfigFile | None, point: Point, overrides: dict[str, Any]
) -> Config:
    """The recipe and the start come first, because the other settings change what they bring."""
    recipe, start = ((point | overrides).get(key) for key in ("recipe", "start_from"))
    if isinstance(source, ConfigFile):
        source, start = source.base(start), None
    config = resolve_config(source, recipe, steps=overrides.get("steps"), start_from=start)
    changes = {key: value for key, value in point.items() if key not in ("recipe", "start_from")}
    if "start_from" in point:
        if isinstance(source, str):
            config = config.replace(name=source)
        if point["start_from"] is None:
            changes["start_from"] = None
    config = _changed(config, changes)
    if config.start_from and config.start_from.model and config.start_from.model.frozen:
        raise InputError("A sweep trains every weight. Unfreeze start_from, or use training.train.")
    return config


def _shown(value: object) -> str:
    return "a model" if isinstance(value, Transformer) else repr(value)


def _checked_grid(grid: object) -> dict[str, list[Any]]:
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


def _points(grid: Mapping[str, list[Any]]) -> Iterator[Point]:
    for values in itertools.product(*grid.values()):
        yield {key: _or_none(key, value) for key, value in zip(grid, values, strict=True)}


def _changed(config: Config, point: Point) -> Config:
    """All at once, as two settings may fit each other and not the configuration's own."""
    changes: dict[str, Any] = {}
    for table, kind in TABLES.items():
        fields = {key: value for key, value in point.items() if key in kind.model_fields}
        if not table:
            changes |= fields
        elif fields:
            changes[table] = fields
    return config.replace(**changes)


def _cells(config: Config, keys: Iterable[str]) -> dict[str, str | float]:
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
