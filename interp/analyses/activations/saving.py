"""Saved activations: one safetensors file, whose table is JSON. Loading runs no code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.numpy
from safetensors import SafetensorError

from interp.analyses.activations.baselines import Baselines, baselines_of
from interp.analyses.activations.mapping import may_mix_groups
from interp.analyses.activations.matrices import as_matrix
from interp.digests import checksum
from interp.errors import InputError
from interp.files import PathLike, as_path, read_bytes, write_file
from interp.tasks import Suite

if TYPE_CHECKING:
    from interp.analyses.activations.core import Activations

FORMAT = 3
_NAMES = ("site", "intervention", "group", "item")

Arrays = dict[str, np.ndarray]


def write(path: PathLike, acts: Activations) -> Path:
    if acts.values.ndim == 3:
        raise InputError("Save the tokens' activations, and call by_row after loading them.")
    meta, groups, suite, stored = acts.meta, acts.groups, acts.suite, baselines_of(acts)
    baselines = {name: stored.get(name) for name in stored.sources}
    arrays = {"values": as_matrix(acts.values), "contexts": acts._contexts}
    for name, baseline in baselines.items():
        if not isinstance(baseline, str):
            arrays[f"baseline {name}"] = baseline
    levels = [meta.index.get_level_values(level) for level in range(meta.index.nlevels)]
    header = {
        "format": FORMAT,
        **{name: getattr(acts, name) for name in _NAMES},
        "mixes_groups": may_mix_groups(acts),
        "measured_on": acts.measured_on,
        "suite": None if suite is None else suite.model_dump(mode="json"),
        "groups": None if groups is None else _encode(groups.to_series(name="groups")),
        "index": [_encode(pd.Series(level)) for level in levels],
        "index_names": list(meta.index.names),
        "meta": [[name, _encode(column)] for name, column in meta.items()],
        # Each baseline's reason for being left out, or None.
        "baselines": {
            name: baseline if isinstance(baseline, str) else None
            for name, baseline in baselines.items()
        },
    }
    arrays["record"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return write_file(path, safetensors.numpy.save(arrays | {"sha256": _checksum(arrays)}))


def read(path: PathLike) -> dict[str, Any]:
    """The fields of the `Activations` in a file."""
    path = as_path(path)
    content = read_bytes(path)
    try:
        arrays = safetensors.numpy.load(content)
        if not {"record", "sha256"} <= arrays.keys():
            raise ValueError("it was not written by Activations.save")
        if not np.array_equal(arrays.pop("sha256"), _checksum(arrays)):
            raise ValueError("it has changed since it was saved")
        header = json.loads(arrays["record"].tobytes())
        if header["format"] in (1, 2):
            header, arrays = _migrated(header, arrays)
        if header["format"] == FORMAT:
            return _fields(header, arrays)
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} is damaged, or holds no activations ({cause}). Copy or save it again."
        ) from None
    raise InputError(
        f"{path} has format {header['format']!r}, and this release reads 1 to {FORMAT}. "
        "Upgrade sortlens."
    )


def _migrated(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Formats 1 and 2, as format 3."""
    # Format 2 has "folds" where `map` was found to mix groups. Where `map` made new lines that
    # were only guessed not to, "seen" numbers their units, and is otherwise a 64-bit hash.
    has_new_lines = "seen" in arrays and arrays["seen"].max() < 2**32
    added = {"format": FORMAT, "mixes_groups": "folds" in arrays or has_new_lines}
    contexts = {"contexts": arrays.get("seen", np.arange(0))}
    return {"measured_on": {}} | header | added, arrays | contexts


def _fields(header: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    values = as_matrix(arrays["values"])
    levels = [_decode(level) for level in header["index"]]
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
    columns = {name: _decode(column) for name, column in header["meta"]}
    meta = pd.DataFrame({name: column.set_axis(index) for name, column in columns.items()}, index)
    meta.index.names = header["index_names"]

    baselines = {
        name: as_matrix(arrays[f"baseline {name}"]) if reason is None else str(reason)
        for name, reason in header["baselines"].items()
    }
    matrices = [values, *(array for array in baselines.values() if not isinstance(array, str))]
    if any(len(matrix) != len(meta) for matrix in matrices):
        raise ValueError("its arrays and its table differ in length")
    if not all(isinstance(header[name], str | None) for name in _NAMES):
        raise ValueError("a name in it is not text")
    return {name: header[name] for name in _NAMES} | {
        "values": values,
        "meta": meta,
        "suite": None if header["suite"] is None else Suite(**header["suite"]),
        "measured_on": header["measured_on"],
        "_groups": None if header["groups"] is None else pd.Index(_decode(header["groups"])),
        "_baselines": Baselines.of(values, baselines),
        "_contexts": arrays["contexts"],
        "_mixes_groups": bool(header["mixes_groups"]),
    }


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
