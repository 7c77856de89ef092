"""From an experiment's results to the parts of its section, each with the files that it needs.

This runs beside the experiment, so that figures are drawn in its process.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from interp.errors import InputError
from interp.files import csv_bytes, with_index_as_columns
from interp.report.claims import Verdict
from interp.report.replication import Replication
from interp.report.sections import Part
from interp.views.figures import style
from interp.views.pages.view import View, render

_LINES_SHOWN = 200
# Text under these names has a place of its own in the section.
_PLACED: dict[str, Any] = {"finding": "finding", "source": "source"}


def make_parts(place: str, results: Mapping[Any, Any]) -> list[Part]:
    """A name's first line names the files, and any other lines are the caption.

    `place` is the experiment's name, and inside a fold also the fold's number.
    """
    parts = []
    for number, (key, result) in enumerate(results.items(), 1):
        name, _, caption = str(key).partition("\n")
        parts.append(_make_part(f"{place}-{number}", name, result))
        parts[-1].caption = caption
    return parts


def _make_part(place: str, name: str, result: Any) -> Part:
    if isinstance(result, str):
        return Part(kind=_PLACED.get(name, "text"), name=name, content=result)
    if isinstance(result, Mapping):
        return Part(kind="fold", name=name, parts=make_parts(place, result))
    if isinstance(result, Real):
        return _table(name, pd.DataFrame({name: [result]}))
    if isinstance(result, pd.DataFrame | pd.Series):
        return _table(name, result)
    if isinstance(result, Verdict):
        return _verdict(name, result)
    if isinstance(result, Figure):
        files = style.render_all(result, ["png", "pdf"])
        return Part(kind="figure", name=name, content=float(result.get_figwidth()), files=files)
    match result:
        case (Figure() as figure, pd.DataFrame() as table):
            part = _make_part(place, name, figure)
            part.files["csv"] = csv_bytes(table)
            return part
    if isinstance(result, View):
        html = render("view_body.html", view=result, id=place)
        content = {"html": html, "id": place, "circuitsvis": result.uses_circuitsvis}
        return Part(kind="html", name=name, content=content, files={"csv": csv_bytes(result.table)})
    raise InputError(
        f"{place.partition('-')[0]} returned a {type(result).__name__} as {name!r}. Return tables, "
        "numbers, matplotlib figures, views, verdicts, text, or a dict of those."
    )


def _verdict(name: str, result: Verdict) -> Part:
    claim, outcomes = result.claim, []
    tables = [_table(f"claim {claim.label} by seed", result.table)]
    if isinstance(result, Replication):
        tables.append(_table(f"claim {claim.label} compared", result.comparison))
        outcomes = result.outcomes
    content = {"summary": result.summary, "outcomes": outcomes, "tests": list(claim.tests)}
    content |= {"reported": str(claim.reported), "statistic": str(claim.statistic)}
    return Part(kind="verdict", name=name, content=content, parts=tables)


def _table(name: str, table: pd.DataFrame | pd.Series) -> Part:
    shown = with_index_as_columns(table)
    lines = shown.head(_LINES_SHOWN).itertuples(index=False)
    content = {
        "columns": list(map(str, shown.columns)),
        "numeric": [pd.api.types.is_numeric_dtype(dtype) for dtype in shown.dtypes],
        "cells": [[_cell(value) for value in line] for line in lines],
        "lines": len(shown),
    }
    return Part(kind="table", name=name, content=content, files={"csv": csv_bytes(table)})


def _cell(value: Any) -> str:
    """Four decimals, unless those would pass a number off as 0 or as 1."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 0.01:
        return f"{value:.3g}"
    return f"{value:.7f}" if 0.9999 < value < 1 else f"{value:z.4f}"
