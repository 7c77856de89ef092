"""Run experiments, and write their tables, their figures and one page that needs no network."""

import base64
from collections.abc import Callable, Iterable
from contextlib import closing
from numbers import Real
from pathlib import Path
from typing import Any

import matplotlib.figure
import pandas as pd

from interp.errors import InputError
from interp.files import PathLike, as_path, claim, csv_bytes, with_index_as_columns
from interp.lab.claims import Verdict
from interp.lab.experiment import Experiment, check_unhooked
from interp.lab.report_folder import PAGE, ReportFolder, earlier_files
from interp.lab.runs import Runs
from interp.lab.workers import run_in_order
from interp.limits import check_whole
from interp.model import Transformer
from interp.model.storage import checksum, library_versions, weight_bytes
from interp.views import AttentionView, html, style
from interp.views.attention import circuitsvis_bundle

_LINES_SHOWN = 200


def write_report(
    experiments: Experiment | Iterable[Experiment],
    model: Transformer | None,
    out: PathLike,
    *,
    runs: Runs | None = None,
    seed: int = 0,
    processes: int = 1,
    on_start: Callable[[Experiment], None] | None = None,
) -> Path:
    """Write `out/index.html`, and a folder of files per experiment. Returns the page's path.

    `runs` defaults to the shipped ones. A report that is already in `out` is replaced. If an
    experiment fails, those that are done are still written, and the page says where it stopped.
    With more `processes`, that many experiments run at once, each in a process of its own.
    A model under hooks or interventions is refused: intervene inside the experiment.
    """
    chosen = [experiments] if isinstance(experiments, Experiment) else list(experiments)
    if not chosen or len({each.name for each in chosen}) < len(chosen):
        raise InputError("A report needs one or more experiments, with different names.")
    needs = {name for each in chosen for name in each.needs}
    if model is None and "model" in needs:
        raise InputError("An experiment takes a model. Pass one.")
    model = model if "model" in needs else None
    if model is not None:
        check_unhooked(model)
    runs = (runs or Runs()) if "runs" in needs else None
    folder, processes = as_path(out), min(check_whole("processes", processes), len(chosen))
    earlier_files(folder)  # before the lock adds a file to someone's folder
    with claim(folder), closing(run_in_order(chosen, (model, runs, seed), processes)) as results:
        report = _Report(folder, model, runs, seed)
        try:
            for each in chosen:
                if on_start:
                    on_start(each)
                report.add(each, next(results))
        finally:
            if report.sections:
                report.finish(left_out=[each.name for each in chosen[len(report.sections) :]])
    return folder / PAGE


class _Report:
    def __init__(
        self, folder: Path, model: Transformer | None, runs: Runs | None, seed: int
    ) -> None:
        self.sections: list[dict[str, Any]] = []
        self.verdicts: list[tuple[Verdict, str]] = []
        self.about = {
            "model": model and _name(model),
            "weights_sha256": model and checksum(weight_bytes(model)),
            "runs": runs and len(runs.records),
            "recipes": _recipes(runs) if runs else [],
            "unfinished_runs": [path.name for path in runs.unfinished] if runs else [],
            "seed": seed,
            "versions": library_versions(),
        }
        self.folder = ReportFolder(folder, self.about)

    def add(self, experiment: Experiment, results: dict[str, Any]) -> None:
        title, *paragraphs = experiment.paragraphs
        parts = [self._write(experiment, str(name), result) for name, result in results.items()]
        section = {"name": experiment.name, "title": title.rstrip("."), "paragraphs": paragraphs}
        self.sections.append(section | {"parts": parts})

    def finish(self, left_out: list[str]) -> None:
        has_heads = any(part["kind"] == "heads" for each in self.sections for part in each["parts"])
        self.verdicts.sort(key=lambda each: each[0].claim.number)
        if self.verdicts:
            self.folder.add("verdicts", "all", "csv", csv_bytes(self._verdict_table()))
        page = html.render(
            "report.html",
            about=self.about,
            sections=self.sections,
            left_out=left_out,
            verdicts=self.verdicts,
            bundle=has_heads and circuitsvis_bundle(),
        )
        self.folder.publish(page, is_complete=not left_out)

    def _verdict_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"claim": each.claim.number, "statement": each.claim.statement}
            | {"verdict": each.verdict, "basis": each.basis}
            for each, _ in self.verdicts
        )

    def _write(self, experiment: Experiment, name: str, result: Any) -> dict[str, Any]:
        if isinstance(result, str):
            return {"kind": "text", "content": result}
        if isinstance(result, Real):
            result = pd.DataFrame({name: [result]})
        if isinstance(result, Verdict):
            self.verdicts.append((result, experiment.name))
            table = self._write(experiment, f"claim {result.claim.number} by seed", result.table)
            return table | {"kind": "verdict", "verdict": result}
        if isinstance(result, pd.DataFrame | pd.Series):
            file = self.folder.add(experiment.name, name, "csv", csv_bytes(result))
            return {"kind": "table", "name": name, "file": file, "content": _cells(result)}
        if isinstance(result, matplotlib.figure.Figure):
            image = style.render(result, "png")
            file = self.folder.add(experiment.name, name, "png", image)
            return {
                "kind": "figure",
                "name": name,
                "file": file,
                "content": base64.b64encode(image).decode(),
            }
        if isinstance(result, AttentionView):
            self.folder.add(experiment.name, name, "csv", csv_bytes(result.maps.table))
            return {"kind": "heads", "content": result}
        raise InputError(
            f"{experiment.name} returned a {type(result).__name__} as {name!r}. "
            "Return tables, numbers, matplotlib figures, attention views, verdicts or text."
        )


def _name(model: Transformer) -> str:
    """The weights' checksum does not show a change to the code, so the name does."""
    changes = "; ".join(map(str, model.changes()))
    return f"{model.cfg.model_name} ({changes})" if changes else model.cfg.model_name


def _recipes(runs: Runs) -> list[str]:
    budgets = runs.table[["recipe", "steps"]].drop_duplicates().sort_values("steps")
    return [f"{recipe} for {steps:,} steps" for recipe, steps in budgets.to_numpy()]


def _cells(table: pd.DataFrame | pd.Series) -> dict[str, Any]:
    def text(value: Any) -> str:
        if value is None or value is pd.NA or (isinstance(value, float) and value != value):
            return ""
        return f"{value:z.4f}" if isinstance(value, float) else str(value)

    table = with_index_as_columns(table)
    return {
        "columns": list(table.columns),
        "numeric": [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes],
        "cells": [
            list(map(text, line)) for line in table.head(_LINES_SHOWN).itertuples(index=False)
        ],
        "lines": len(table),
    }
