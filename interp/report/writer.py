"""Run experiments, and write their tables, their figures and one page that needs no network."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from html import unescape
from pathlib import Path
from typing import Any

import pandas as pd

from interp.digests import checksum
from interp.errors import InputError
from interp.files import PathLike, as_path, claim, csv_bytes
from interp.limits import check_whole
from interp.model.fingerprints import weight_bytes
from interp.model.transformer import Transformer
from interp.report.claims import Verdict
from interp.report.experiment import Experiment, check_unhooked
from interp.report.folder import PAGE, ReportFolder, read_manifest
from interp.report.parts import Part, make_parts
from interp.report.replication import VERDICTS
from interp.runs.collection import Runs
from interp.runs.storage import library_versions
from interp.views.pages import view
from interp.views.pages.view import circuitsvis_bundle
from interp.workers import worker_pool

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
        out: The folder. Of a report that is already there, the sections that are not run again
            stay. A file that you have edited is first copied, as to "heads.kept-1.csv".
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
    read_manifest(folder)  # before the lock adds a file to someone's folder

    inputs, sections = (model, runs, seed, full), []
    with claim(folder), closing(_run_in_order(chosen, inputs, processes)) as results:
        about = _about(*inputs)
        try:
            for experiment in chosen:
                if on_start:
                    on_start(experiment)
                title, *paragraphs = experiment.paragraphs
                parts = next(results)
                sections.append(_Section(experiment.name, title.rstrip("."), paragraphs, parts))
        finally:
            if sections:
                left_out = [experiment.name for experiment in chosen[len(sections) :]]
                _publish(folder, sections, left_out, about)
    return folder / PAGE


def _run_in_order(
    experiments: list[Experiment], inputs: tuple, processes: int
) -> Generator[list[Part], None, None]:
    """The parts of each experiment's section. Nothing starts until the first is asked for."""
    run = partial(_run, inputs)
    if processes == 1:
        yield from map(run, experiments)
        return
    with worker_pool(processes) as pool:
        for future in [pool.submit(run, experiment) for experiment in experiments]:
            yield future.result()


def _run(inputs: tuple, experiment: Experiment) -> list[Part]:
    return make_parts(experiment.name, experiment.run(*inputs))


@dataclass
class _Section:
    """One that is `kept` from an earlier report is only its HTML."""

    name: str
    title: str
    paragraphs: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    kept: str = ""

    @property
    def every_part(self) -> list[Part]:
        """Those that are folded away too."""
        return [inner for part in self.parts for inner in part.with_inner_parts()]

    @property
    def verdicts(self) -> list[Verdict]:
        return [part.content for part in self.every_part if isinstance(part.content, Verdict)]


def _publish(path: Path, ran: list[_Section], left_out: list[str], about: dict[str, Any]) -> None:
    folder = ReportFolder(path, [section.name for section in ran])
    parts = [(section.name, part) for section in ran for part in section.every_part]
    for section_name, part in parts:
        for suffix, content in part.files.items():
            part.links[suffix] = folder.add(section_name, part.name, suffix, content)

    verdicts = {verdict.claim.label: verdict for section in ran for verdict in section.verdicts}
    lines: list[dict[str, Any]] = [*folder.kept_verdicts()]
    lines += [verdict.summary for section in ran for verdict in section.verdicts]
    lines.sort(key=lambda line: (len(re.sub(r"\D", "", line["claim"])), line["claim"]))
    link = folder.add("verdicts", "all", "csv", csv_bytes(pd.DataFrame(lines))) if lines else ""
    counts = Counter(line["verdict"] for line in lines)

    has_views = any(part.kind == "heads" for _, part in parts)
    has_views |= any('class="view"' in kept for kept in folder.kept.values())
    page = view.render(
        "report.html",
        about=about,
        earlier=folder.earlier,
        sections=_with_kept(ran, folder),
        left_out=left_out,
        verdicts=verdicts,
        verdict_lines=lines,
        verdicts_link=link,
        counts={name: counts[name] for name in (*_VERDICT_ORDER, *counts) if counts[name]},
        bundle=has_views and circuitsvis_bundle(),
        base64=lambda content: base64.b64encode(content).decode(),
    )
    folder.publish(page, about)


def _with_kept(ran: list[_Section], folder: ReportFolder) -> list[_Section]:
    """A section that is run again takes its old place among the kept ones."""
    sections = {section.name: section for section in ran}
    for name, kept in folder.kept.items():
        # An introduction's title is the page's.
        titled = folder.earlier_page if name == "introduction" else kept
        title = re.search(r"<h[12]>(.*?)</h[12]>", titled)
        sections[name] = _Section(name, unescape(title[1]) if title else name, kept=kept)
    order = [*folder.earlier_sections, *sections] if folder.kept else sections
    return [sections[name] for name in dict.fromkeys(order)]


def _about(model: Transformer | None, runs: Runs | None, seed: int, full: bool) -> dict[str, Any]:
    return {
        "model": model and _name(model),
        "weights_sha256": model and checksum(weight_bytes(model)),
        "runs": runs and len(runs.records),
        "recipes": _recipes(runs) if runs else [],
        "unfinished_runs": [path.name for path in runs.unfinished] if runs else [],
        "seed": seed,
        "full": full,
        "versions": library_versions(),
    }


def _name(model: Transformer) -> str:
    """The weights' checksum does not show a change to the code, so the name does."""
    changes = "; ".join(map(str, model.changes()))
    return f"{model.cfg.model_name} ({changes})" if changes else model.cfg.model_name


def _recipes(runs: Runs) -> list[str]:
    budgets = runs.table[["recipe", "steps"]].drop_duplicates().sort_values("steps")
    return [f"{recipe} for {steps:,} steps" for recipe, steps in budgets.to_numpy()]
