"""The runs that a sweep stands for: configurations x the points of a grid x seeds."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from interp import Transformer
from interp.errors import InputError, check_choice
from interp.limits import RUNS, check_size
from training import grids
from training.api import resolve_config
from training.config import Config, Source
from training.config_file import ConfigFile, is_file_name
from training.presets import PRESETS, TABLE_S2, TABLE_S3

_GROUPS = {"table-s2": list(TABLE_S2), "table-s3": list(TABLE_S3)}


@dataclass(frozen=True)
class PlannedRun:
    config: Config
    # Its values of the grid's keys.
    settings: dict[str, str | float]


def plan(
    configs: Source | Iterable[Source],
    seeds: list[int],
    grid: grids.Grid | None,
    overrides: dict[str, Any],
) -> dict[str, PlannedRun]:
    """Runs by folder name. Seeds go slowest, so that a sweep cut short has some of everything.

    `overrides` has the "recipe", "steps" and "start_from" that every run gets, if any.
    """
    sources = _sources(configs) or ([None] if "start_from" in overrides else [])
    if not sources or not seeds:
        raise InputError("A sweep needs at least one preset or configuration, and one seed.")
    checked = grids.checked_grid({} if grid is None else grid)
    n_copies = len(sources) * len(seeds)
    variants = [
        variant for source in sources for variant in _variants(source, checked, overrides, n_copies)
    ]
    runs: dict[str, PlannedRun] = {}
    for seed in seeds:
        for variant in variants:
            config, label = variant.config.replace(seed=seed), grids.label(variant.settings)
            run = PlannedRun(config.replace(name=config.name + label), variant.settings)
            if runs.setdefault(config.folder_name(label), run) != run:
                remedy = (
                    "Make their values differ, or sweep them apart." if label else "Rename one."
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
            grid = grids.checked_grid(file.grid) | grid
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from None
    for key in grid.keys() & overrides.keys():
        raise InputError(
            f"The grid has values for {key}, so the sweep cannot set it too. Drop one."
        )
    n_points = math.prod(map(len, grid.values()))
    check_size("The sweep's runs", n_points * n_copies, RUNS, "Sweep it in parts.")

    for point in grids.points(grid):
        try:
            config = _at_point(file or source, point, overrides)
        except InputError as error:
            if not point:
                raise
            place = ", ".join(f"{key} = {_shown(value)}" for key, value in point.items())
            raise InputError(f"At the grid's point {place}: {error}") from None
        yield PlannedRun(config, grids.cells(config, [key for key in point if key != "recipe"]))


def _at_point(
    source: Source | ConfigFile | None, point: grids.Point, overrides: dict[str, Any]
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
    config = grids.changed(config, changes)
    if config.start_from and config.start_from.model and config.start_from.model.frozen:
        raise InputError("A sweep trains every weight. Unfreeze start_from, or use training.train.")
    return config


def _shown(value: object) -> str:
    return "a model" if isinstance(value, Transformer) else repr(value)
