"""From an experiment's results to the parts of its section, each with the files that it needs.

This runs beside the experiment, so that figures are drawn in its process.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import matplotlib.figure
import pandas as pd

from interp.errors import InputError
from interp.files import csv_bytes, with_index_as_columns
from interp.report.claims import Verdict
from interp.report.replication import Replication
from interp.views.figures import style
from interp.views.pages.view import View

_LINES_SHOWN = 200
# Text under these names has a place of its own in the section.
_PLACED = ("finding", "source")


@dataclass
class Part:
    """`files` has the contents by suffix. The report fills in `links`, once it has named them."""

    kind: str
    name: str
    content: Any
    caption: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    parts: list["Part"] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)

    def with_inner_parts(self) -> list["Part"]:
        return [self, *(inner for part in self.parts for inner in part.with_inner_parts())]


def make_parts(experiment: str, results: Mapping[Any, Any]) -> list[Part]:
    """A name's first line names the files, and any other lines are the caption."""
    parts = []
    for key, result in results.items():
        name, _, caption = str(key).partition("\n")
        parts.append(_make_part(experiment, name, result))
        parts[-1].caption = caption
    return parts


def _make_part(experiment: str, name: str, result: Any) -> Part:
    if isinstance(result, str):
        return Part(name if name in _PLACED else "text", name, result)
    if isinstance(result, Mapping):
        return Part("fold", name, None, parts=make_parts(experiment, result))
    if isinstance(result, Real):
        return _table(name, pd.DataFrame({name: [result]}))
    if isinstance(result, pd.DataFrame | pd.Series):
        return _table(name, result)
    if isinstance(result, Verdict):
        tables = [_table(f"claim {result.claim.label} by seed", result.table)]
        if isinstance(result, Replication):
            tables.append(_table(f"claim {result.claim.label} compared", result.comparison))
        return Part("verdict", name, result, parts=tables)
    if isinstance(result, matplotlib.figure.Figure):
        files = style.render_all(result, ["png", "pdf"])
        return Part("figure", name, result.get_figwidth(), files=files)
    if isinstance(result, View):
        return Part("heads", name, result, files={"csv": csv_bytes(result.table)})
    raise InputError(
        f"{experiment} returned a {type(result).__name__} as {name!r}. Return tables, numbers, "
        "matplotlib figures, views, verdicts, text, or a dict of those."
    )


def _table(name: str, table: pd.DataFrame | pd.Series) -> Part:
    shown = with_index_as_columns(table)
    lines = shown.head(_LINES_SHOWN).itertuples(index=False)
    content = {
        "columns": list(shown.columns),
        "numeric": [pd.api.types.is_numeric_dtype(dtype) for dtype in shown.dtypes],
        "cells": [[_cell(value) for value in line] for line in lines],
        "lines": len(shown),
    }
    return Part("table", name, content, files={"csv": csv_bytes(table)})


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    return f"{value:z.4f}" if isinstance(value, float) else str(value)
