"""Saved activations: one safetensors file, whose table is JSON. Loading runs no code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from safetensors import SafetensorError

from interp.analyses.activations.matrices import as_matrix
from interp.digests import checksum
from interp.errors import InputError
from interp.files import PathLike, as_path, read_bytes, write_file
from interp.tasks import Suite

FORMAT = 2
NAMES = ("site", "intervention", "group", "item")

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Contents:
    """A baseline is an array, or the reason why there is none. `names` has the keys `NAMES`."""

    values: np.ndarray
    meta: pd.DataFrame
    groups: pd.Index | None
    baselines: dict[str, Any]
    suite: Suite | None
    names: dict[str, Any]
    measured_on: dict[str, str]
    ties: pd.DataFrame


def write(path: PathLike, contents: Contents) -> Path:
    meta, groups, suite = contents.meta, contents.groups, contents.suite
    arrays = {"values": contents.values}
    arrays |= {name: column.to_numpy() for name, column in contents.ties.items()}
    for name, baseline in contents.baselines.items():
        if not isinstance(baseline, str):
            arrays[f"baseline {name}"] = baseline
    levels = [meta.index.get_level_values(level) for level in range(meta.index.nlevels)]
    record = {
        "format": FORMAT,
        **contents.names,
        "measured_on": contents.measured_on,
        "suite": None if suite is None else suite.model_dump(mode="json"),
        "groups": None if groups is None else _encode(groups.to_series(name="groups")),
        "index": [_encode(pd.Series(level)) for level in levels],
        "index_names": list(meta.index.names),
        "meta": [[name, _encode(column)] for name, column in meta.items()],
        # Each baseline's reason for being left out, or None.
        "baselines": {
            name: baseline if isinstance(baseline, str) else None
            for name, baseline in contents.baselines.items()
        },
    }
    arrays["record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return write_file(path, safetensors.numpy.save(arrays | {"sha256": _checksum(arrays)}))


def read(path: PathLike) -> Contents:
    path = as_path(path)
    content = read_bytes(path)
    try:
        arrays = safetensors.numpy.load(content)
        if not {"record", "sha256"} <= arrays.keys():
            raise ValueError("it was not written by Activations.save")
        if not np.array_equal(arrays.pop("sha256"), _checksum(arrays)):
            raise ValueError("it has changed since it was saved")
        record = json.loads(arrays["record"].tobytes())
        if record["format"] in (1, FORMAT):
            return _contents(record, arrays)
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} is damaged, or holds no activations ({cause}). Copy or save it again."
        ) from None
    raise InputError(
        f"{path} has format {record['format']!r}, and this release reads 1 and {FORMAT}. "
        "Upgrade sortlens."
    )


def _contents(record: dict[str, Any], arrays: Arrays) -> Contents:
    values = as_matrix(arrays["values"])
    levels = [_decode(level) for level in record["index"]]
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
    columns = {name: _decode(column) for name, column in record["meta"]}
    meta = pd.DataFrame({name: column.set_axis(index) for name, column in columns.items()}, index)
    meta.index.names = record["index_names"]

    baselines = {
        name: as_matrix(arrays[f"baseline {name}"]) if reason is None else str(reason)
        for name, reason in record["baselines"].items()
    }
    matrices = [values, *(array for array in baselines.values() if not isinstance(array, str))]
    if any(len(matrix) != len(meta) for matrix in matrices):
        raise ValueError("its arrays and its table differ in length")
    if not all(isinstance(record[name], str | None) for name in NAMES):
        raise ValueError("a name in it is not text")
    return Contents(
        values=values,
        meta=meta,
        groups=None if record["groups"] is None else pd.Index(_decode(record["groups"])),
        baselines=baselines,
        suite=None if record["suite"] is None else Suite(**record["suite"]),
        names={name: record[name] for name in NAMES},
        measured_on=record.get("measured_on", {}),
        ties=pd.DataFrame({name: arrays[name] for name in ("seen", "folds") if name in arrays}),
    )


def _encode(column: pd.Series) -> dict[str, Any]:
    """With its type, which decides whether a probe classifies or regresses it."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = _encode(column.cat.categories.to_series(name=column.name))
        codes = column.cat.codes.tolist()
        return {"categories": categories, "codes": codes, "ordered": column.cat.ordered}
    if isinstance(column.dtype, pd.IntervalDtype):
        ends = [_encode(pd.Series(end)) for end in (column.array.left, column.array.right)]
        return {"ends": ends, "closed": column.array.closed}

    cells = column.astype(object).where(column.notna(), None).tolist()
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    for cell in cells:
        if not isinstance(cell, str | int | float | None):
            raise InputError(
                f"Column {column.name!r} holds a {type(cell).__name__}, which cannot be saved. "
                "Drop it, or turn it into text with astype(str)."
            )
    return {"type": str(column.dtype), "cells": cells}


def _decode(column: dict[str, Any]) -> pd.Series:
    if "categories" in column:
        categories = pd.Index(_decode(column["categories"]))
        return pd.Series(pd.Categorical.from_codes(column["codes"], categories, column["ordered"]))
    if "ends" in column:
        left, right = map(_decode, column["ends"])
        return pd.Series(pd.arrays.IntervalArray.from_arrays(left, right, column["closed"]))
    return pd.Series(column["cells"], dtype=column["type"])


def _checksum(arrays: Arrays) -> np.ndarray:
    parts: list[str | np.ndarray] = []
    for name, array in sorted(arrays.items()):
        parts += [repr((name, array.dtype.name, array.shape)), array]
    return np.frombuffer(bytes.fromhex(checksum(*parts)), np.uint8)
