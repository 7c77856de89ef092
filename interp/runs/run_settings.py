"""A run's settings, flat and comparable, and those that vary among runs as columns."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from interp.digests import checksum, digest
from interp.runs.records import Record

OWN_WEIGHTS = "own weights"
# The tables use these keys' names for something else.
_RENAMED = {key: f"recipe_{key}" for key in ("steps", "lengths", "precision")}


def column_name(key: str) -> str:
    return _RENAMED.get(key, key)


def model_settings(record: Record) -> dict[str, Any]:
    """By column: everything that sets a run apart, but for its name, seed and recipe."""
    training = record["training"]
    settings = record["suite"] | record["architecture"]
    # Of a task that is a function, only the checksum says which function it was.
    rules = record["rules"]
    settings["tasks"] = [task | {"rule": rules.get(task["name"])} for task in settings["tasks"]]
    settings |= {key: training[key] for key in ("longer_lengths", "test_rows", "decoded_rows")}
    settings["data"] = data_name(training["data"])
    start = training["start_from"]
    if record["conditions"]["own_weights"]:
        initial = record["conditions"]["initial_weights_sha256"]
        was_trained = len(record["history"]) > 1
        start = {"source": "own model" if was_trained else OWN_WEIGHTS, "weights_sha256": initial}
    return settings | {"start_from": start, "trained_under": hooks_and_frozen(record) or None}


def data_name(texts: Sequence[str]) -> str:
    lists = [text for text in texts if text.strip()]
    return f"{len(lists)} lists ({digest(json.dumps(lists))})" if lists else "none"


def recipe_settings(record: Record) -> dict[str, Any]:
    recipe = record["training"]["recipe"]
    return {column_name(key): value for key, value in recipe.items() if key != "name"}


def identity(value: Any) -> str:
    """Equal for equal settings. A start is its weights, wherever they were read from."""
    if isinstance(value, dict) and "weights_sha256" in value:
        return value["weights_sha256"]
    return checksum(json.dumps(value, sort_keys=True).encode())


def varying(
    settings: Mapping[tuple[str, str, int], dict[str, Any]], recipe_columns: set[str]
) -> pd.DataFrame:
    """A line per run. A recipe's setting counts only if it varies under one recipe's name."""
    columns = {}
    for name in dict.fromkeys(name for of_run in settings.values() for name in of_run):
        values = [of_run.get(name) for of_run in settings.values()]
        groups = [recipe if name in recipe_columns else "" for _, recipe, _ in settings]
        values_by_group = set(zip(groups, map(identity, values), strict=True))
        if len(values_by_group) > len(set(groups)):
            columns[name] = _distinct_cells(values)
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(settings))


def as_cell(value: Any) -> str | float:
    """A number, a flag or text. Never NA, whose lines `groupby` would drop."""
    if value in (None, [], ()):
        return "none"
    if isinstance(value, list):
        return ", ".join(str(as_cell(part)) for part in value)
    if isinstance(value, dict):
        return value["name"] if "name" in value else value["source"]
    return value


def _distinct_cells(values: list[Any]) -> list[str | float]:
    """Values that would read alike, such as two tasks of one name, get part of a checksum too."""
    identities, cells = [identity(value) for value in values], dict[str, str | float]()
    for key, value in zip(identities, values, strict=True):
        cells.setdefault(key, as_cell(value))
    times_read = Counter(map(str, cells.values()))
    for key, cell in cells.items():
        if times_read[str(cell)] > 1:
            cells[key] = f"{cell} #{key[:8]}"
    return [cells[key] for key in identities]


def hooks_and_frozen(record: Record) -> str:
    """The hooks and frozen weights that a run was trained with, in words, or ""."""
    conditions = record.get("conditions", {})
    changes = [record["made_under"]]
    if conditions.get("hook_sites"):
        changes.append(f"hooks at {', '.join(conditions['hook_sites'])}")
    if conditions.get("gradient_hooks"):
        changes.append(f"gradient hooks on {', '.join(conditions['gradient_hooks'])}")
    if conditions.get("frozen"):
        changes.append(f"frozen {', '.join(conditions['frozen'])}")
    return "; ".join(filter(None, changes))


def training_changes(record: Record, *, count_start: bool = True) -> str:
    """How a run differs from plain training of its seed's weights, in words, or ""."""
    changes = [hooks_and_frozen(record)]
    if record.get("conditions", {}).get("own_weights"):
        changes.append("initial weights from model=")
    if count_start and (start := record.get("training", {}).get("start_from")):
        changes.append(f"initial weights from {start['source']}")
    return "; ".join(filter(None, changes))
