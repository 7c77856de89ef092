"""Run experiments, and write their tables, their figures and one page that needs no network."""

import base64
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from interp.errors import InputError
from interp.files import PathLike, as_path, claim, csv_bytes
from interp.lab.claims import Verdict
from interp.lab.experiment import Experiment, check_unhooked
from interp.lab.parts import Part
from interp.lab.replication import VERDICTS
from interp.lab.report_folder import PAGE, ReportFolder, earlier_files
from interp.lab.runs import Runs
from interp.lab.workers import run_in_order
from interp.limits import check_whole
from interp.model import Transformer
from interp.model.storage import checksum, library_versions, weight_bytes
from interp.views import html
from interp.views.pages import circuitsvis_bundle

_VERDICT_ORDER = (*VERDICTS, "holds", "holds in part", "holds in some seeds", "does not hold")


def write_report(
    experiments: Experiment | Iterable[Experiment],
    model: Transformer | None,
    out: PathLike,
    *,
    runs: Runs | None = None,
    seed: int = 0,
    full: bool = False,
    processes: int = 1,
    on_start: Callable[[Experiment], None] | None = None,
) -> Path:
    """Run experiments, and write one offline page and a folder of files for each of them.

    If an experiment fails, those that are done are still written, and the page says where it
    stopped. An experiment named `introduction` gives the page its title, and precedes the verdicts.

    Args:
        experiments: Functions marked with `interp.experiment`, in the page's order.
        model: For those that take one. Each gets its own copy.
        out: The folder. A report that is already there is replaced.
        runs: For those that take them. By default, the shipped ones.
        seed: For their samples.
        full: For those that take it: whether to run their slow parts too.
        processes: How many run at once, each in a process of its own.
        on_start: Called with each experiment as the report begins to wait for it.

    Returns:
        The path of `index.html`.

    Raises:
        InputError: If `out` holds other files, if a result is of a kind that no page can show, or
            if the model is under hooks or interventions. Intervene inside the experiment.
    """
    chosen = [experiments] if isinstance(experiments, Experiment) else list(experiments)
    if not chosen or len({experiment.name for experiment in chosen}) < len(chosen):
        raise InputError("A report needs one or more experiments, with different names.")
    needs = {name for experiment in chosen for name in experiment.needs}
    if model is None and "model" in needs:
        raise InputError("An experiment takes a model. Pass one.")

    model = model if "model" in needs else None
    if model is not None:
        check_unhooked(model)
    runs = (runs or Runs()) if "runs" in needs else None
    folder = as_path(out)
    processes = min(check_whole("processes", processes), len(chosen))
    earlier_files(folder)  # before the lock adds a file to someone's folder

    inputs = (model, runs, seed, full)
    with claim(folder), closing(run_in_order(chosen, inputs, processes)) as sections:
        report = _Report(folder, *inputs)
        try:
            for experiment in chosen:
                if on_start:
                    on_start(experiment)
                report.add(experiment, next(sections))
        finally:
            if report.sections:
                report.finish([experiment.name for experiment in chosen[len(report.sections) :]])
    return folder / PAGE


@dataclass
class _Section:
    name: str
    title: str
    paragraphs: list[str]
    parts: list[Part]

    @property
    def every_part(self) -> list[Part]:
        """Those that are folded away too."""
        return [inner for part in self.parts for inner in part.with_inner_parts()]

    @property
    def verdicts(self) -> list[Verdict]:
        return [part.content for part in self.every_part if isinstance(part.content, Verdict)]


class _Report:
    def __init__(
        self, folder: Path, model: Transformer | None, runs: Runs | None, seed: int, full: bool
    ) -> None:
        self.sections: list[_Section] = []
        self.about = {
            "model": model and _name(model),
            "weights_sha256": model and checksum(weight_bytes(model)),
            "runs": runs and len(runs.records),
            "recipes": _recipes(runs) if runs else [],
            "unfinished_runs": [path.name for path in runs.unfinished] if runs else [],
            "seed": seed,
            "full": full,
            "versions": library_versions(),
        }
        self.folder = ReportFolder(folder, self.about)

    def add(self, experiment: Experiment, parts: list[Part]) -> None:
        title, *paragraphs = experiment.paragraphs
        section = _Section(experiment.name, title.rstrip("."), paragraphs, parts)
        for part in section.every_part:
            for suffix, content in part.files.items():
                part.links[suffix] = self.folder.add(section.name, part.name, suffix, content)
        self.sections.append(section)

    def finish(self, left_out: list[str]) -> None:
        verdicts = [verdict for section in self.sections for verdict in section.verdicts]
        verdicts.sort(key=lambda verdict: (verdict.claim.number, verdict.claim.part))
        links = {}
        if verdicts:
            table = pd.DataFrame(verdict.summary for verdict in verdicts)
            links["verdicts"] = self.folder.add("verdicts", "all", "csv", csv_bytes(table))
        counts = Counter(verdict.verdict for verdict in verdicts)
        kinds = {part.kind for section in self.sections for part in section.every_part}
        page = html.render(
            "report.html",
            about=self.about,
            sections=self.sections,
            left_out=left_out,
            verdicts=verdicts,
            counts={name: counts[name] for name in (*_VERDICT_ORDER, *counts) if counts[name]},
            links=links,
            bundle="heads" in kinds and circuitsvis_bundle(),
            base64=lambda content: base64.b64encode(content).decode(),
        )
        self.folder.publish(page, is_complete=not left_out)


def _name(model: Transformer) -> str:
    """The weights' checksum does not show a change to the code, so the name does."""
    changes = "; ".join(map(str, model.changes()))
    return f"{model.cfg.model_name} ({changes})" if changes else model.cfg.model_name


def _recipes(runs: Runs) -> list[str]:
    budgets = runs.table[["recipe", "steps"]].drop_duplicates().sort_values("steps")
    return [f"{recipe} for {steps:,} steps" for recipe, steps in budgets.to_numpy()]
