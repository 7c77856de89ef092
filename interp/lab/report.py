"""Run experiments, and write their tables, their figures and one page that needs no network."""

import base64
import json
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from numbers import Real
from pathlib import Path
from typing import Any

import joblib
import matplotlib.figure
import pandas as pd

from interp.errors import InputError
from interp.files import (
    PathLike,
    as_path,
    claim,
    holds_files,
    read_bytes,
    with_index_as_columns,
    write_atomically,
    write_csv,
)
from interp.lab.claims import Verdict
from interp.lab.experiment import Experiment
from interp.lab.runs import Runs
from interp.limits import check_whole
from interp.model import Transformer
from interp.model.storage import checksum, library_versions, weight_bytes
from interp.views import AttentionView, html, style
from interp.views.attention import circuitsvis_bundle

MANIFEST = "report.json"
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
    """
    chosen = [experiments] if isinstance(experiments, Experiment) else list(experiments)
    if not chosen or len({each.name for each in chosen}) < len(chosen):
        raise InputError("A report needs one or more experiments, with different names.")
    needs = {name for each in chosen for name in each.needs}
    if model is None and "model" in needs:
        raise InputError("An experiment takes a model. Pass one.")
    model = model if "model" in needs else None
    runs = (runs or Runs()) if "runs" in needs else None
    folder, processes = as_path(out), min(check_whole("processes", processes), len(chosen))
    _earlier_files(folder)  # before the lock adds a file to someone's folder
    with claim(folder), closing(_results(chosen, (model, runs, seed), processes)) as results:
        report = _Report(folder, model, runs, seed)
        try:
            for each in chosen:
                if on_start:
                    on_start(each)
                report.add(each, next(results))
        finally:
            if report.sections:
                report.finish(left_out=[each.name for each in chosen[len(report.sections) :]])
    return folder / "index.html"


def _results(
    experiments: list[Experiment], inputs: tuple, processes: int
) -> Generator[dict[str, Any], None, None]:
    """In order. Nothing starts until the first is asked for."""
    if processes == 1:
        yield from (each.run(*inputs) for each in experiments)
    else:
        pool = joblib.Parallel(processes, return_as="generator", batch_size=1, max_nbytes=None)
        yield from pool(joblib.delayed(each.run)(*inputs) for each in experiments)


class _Report:
    def __init__(
        self, folder: Path, model: Transformer | None, runs: Runs | None, seed: int
    ) -> None:
        self.folder, self.earlier = folder, _earlier_files(folder)
        self.sections: list[dict[str, Any]] = []
        self.files: list[str] = []
        self.verdicts: list[tuple[Verdict, str]] = []
        self.about = {
            "model": model and model.cfg.model_name,
            "weights_sha256": model and checksum(weight_bytes(model)),
            "runs": runs and len(runs.records),
            "recipes": _recipes(runs) if runs else [],
            "unfinished_runs": [path.name for path in runs.unfinished] if runs else [],
            "seed": seed,
            "versions": library_versions(),
        }
        if not self.earlier:  # a folder that cannot be written fails now, before the work
            self._write_manifest()

    def add(self, experiment: Experiment, results: dict[str, Any]) -> None:
        title, *paragraphs = experiment.paragraphs
        parts = [self._write(experiment, str(name), result) for name, result in results.items()]
        section = {"name": experiment.name, "title": title.rstrip("."), "paragraphs": paragraphs}
        self.sections.append(section | {"parts": parts})

    def finish(self, left_out: list[str]) -> None:
        has_heads = any(part["kind"] == "heads" for each in self.sections for part in each["parts"])
        self.verdicts.sort(key=lambda each: each[0].claim.number)
        if self.verdicts:
            write_csv(self.folder / self._new_file("verdicts", "all", "csv"), self._verdict_table())
        page = html.render(
            "report.html",
            about=self.about,
            sections=self.sections,
            left_out=left_out,
            verdicts=self.verdicts,
            bundle=has_heads and circuitsvis_bundle(),
        )
        write_atomically(self.folder / "index.html", page)
        if left_out:
            return
        # An earlier report's leftovers would pass for this one's results.
        for name in set(self.earlier) - set(self.files):
            (self.folder / name).unlink(missing_ok=True)
        self.earlier = []
        self._write_manifest()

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
            file = self._new_file(experiment.name, name, "csv")
            write_csv(self.folder / file, result)
            return {"kind": "table", "name": name, "file": file, "content": _cells(result)}
        if isinstance(result, matplotlib.figure.Figure):
            file, image = self._new_file(experiment.name, name, "png"), style.render(result, "png")
            write_atomically(self.folder / file, image)
            return {
                "kind": "figure",
                "name": name,
                "file": file,
                "content": base64.b64encode(image).decode(),
            }
        if isinstance(result, AttentionView):
            write_csv(self.folder / self._new_file(experiment.name, name, "csv"), result.maps.table)
            return {"kind": "heads", "content": result}
        raise InputError(
            f"{experiment.name} returned a {type(result).__name__} as {name!r}. "
            "Return tables, numbers, matplotlib figures, attention views, verdicts or text."
        )

    def _new_file(self, section: str, name: str, suffix: str) -> str:
        stem = f"{_slug(section)}/{_slug(name)}"
        while f"{stem}.{suffix}" in self.files:
            stem += "_"
        self.files.append(f"{stem}.{suffix}")
        self._write_manifest()
        return self.files[-1]

    def _write_manifest(self) -> None:
        files = sorted({*self.files, *self.earlier})
        write_atomically(
            self.folder / MANIFEST, json.dumps(self.about | {"files": files}, indent=1)
        )


def _recipes(runs: Runs) -> list[str]:
    budgets = runs.table[["recipe", "steps"]].drop_duplicates().sort_values("steps")
    return [f"{recipe} for {steps:,} steps" for recipe, steps in budgets.to_numpy()]


def _earlier_files(folder: Path) -> list[str]:
    if not holds_files(folder):
        return []
    try:
        names = json.loads(read_bytes(folder / MANIFEST))["files"]
        return [name for name in names if re.fullmatch(r"[\w-]+/[\w-]+\.(csv|png)", name)]
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} holds files that are not a report. Choose a new or empty folder."
        ) from None


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name.casefold()).strip("-")[:80] or "result"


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
