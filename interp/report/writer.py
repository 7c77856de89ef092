"""Run experiments, and write their tables, their figures and pages that need no network."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path

from interp.digests import checksum, digest
from interp.errors import InputError
from interp.files import PathLike, as_path, claim
from interp.limits import check_whole
from interp.model.transformer import Transformer
from interp.report.experiment import Experiment, check_unhooked
from interp.report.folder import open_report, update_report
from interp.report.parts import make_parts
from interp.report.sections import FIRST_PAGE, RUNS, SHIPPED, SWEEP, Part, Provenance, Section
from interp.runs.collection import Runs
from interp.runs.fingerprints import weight_bytes
from interp.runs.folders import SHIPPED_RUNS
from interp.runs.records import library_versions
from interp.workers import worker_pool

Experiments = Experiment | Iterable[Experiment]
# What a worker was first sent. It keeps that, and so reads the runs' tables only once.
_INPUTS: list[tuple] = []


def write_report(
    experiments: Experiments | Mapping[str, Experiments],
    model: Transformer | None,
    out: PathLike,
    *,
    runs: Runs | None = None,
    seed: int = 0,
    full: bool = False,
    processes: int = 1,
    on_start: Callable[[Experiment], None] | None = None,
) -> Path:
    """Run experiments, and write an offline page and a folder of files for each of them.

    If an experiment fails, those that are done are still written, and the page says where it
    stopped. An experiment named `introduction` gives the page its title, and comes first.

    Args:
        experiments: Functions marked with `interp.experiment`, in the page's order. A dict of
            those by title makes a site: a page for each, and a first page with their findings.
        model: For those that take one. Each gets its own copy.
        out: The folder, which holds one subject: this model, or these runs. Of a report that is
            already there, the sections that are not run again stay. A file that you have edited is
            first copied, as to "heads.kept-1.csv".
        runs: For those that take them. By default, the shipped ones.
        seed: For their samples.
        full: For those that take it: whether to run their slow parts too.
        processes: How many run at once, each in a process of its own.
        on_start: Called with each experiment as the report begins to wait for it.

    Returns:
        The path of `index.html`.

    Raises:
        InputError: If `out` holds other files or a report on another subject, if a result is of a
            kind that no page can show, or if the model is under hooks or interventions.
    """
    by_page = experiments if isinstance(experiments, Mapping) else {"": experiments}
    placed = [
        (experiment, str(page))
        for page, listed in by_page.items()
        for experiment in ([listed] if isinstance(listed, Experiment) else listed)
    ]
    chosen = [experiment for experiment, _ in placed]
    if not chosen or len({experiment.name for experiment in chosen}) < len(chosen):
        raise InputError("A report needs one or more experiments, with different names.")
    needs = {name for experiment in chosen for name in experiment.needs}
    if model is None and "model" in needs:
        raise InputError("An experiment takes a model. Pass one.")

    if model is not None and "model" in needs:
        check_unhooked(model)
    runs = (runs or Runs()) if "runs" in needs else None
    folder, made_from = as_path(out), _provenance(model, runs, seed, full)
    processes = min(check_whole("processes", processes), len(chosen))
    open_report(folder, made_from)  # before the lock adds a file to someone's folder

    inputs, ran = (model if "model" in needs else None, runs, seed, full), []
    with claim(folder), closing(_run_in_order(chosen, inputs, processes)) as results:
        earlier = open_report(folder, made_from)
        try:
            for experiment, page in placed:
                if on_start:
                    on_start(experiment)
                title, *paragraphs = experiment.paragraphs
                section = Section(
                    name=experiment.name,
                    title=title.rstrip("."),
                    page="" if experiment.name == "introduction" else page,
                    paragraphs=paragraphs,
                    parts=next(results),
                    made_from=made_from,
                )
                ran.append(section)
        finally:
            if ran:
                update_report(folder, earlier, ran, [left.name for left in chosen[len(ran) :]])
    return folder / FIRST_PAGE


def _run_in_order(
    experiments: list[Experiment], inputs: tuple, processes: int
) -> Generator[list[Part], None, None]:
    """The parts of each experiment's section. Nothing starts until the first is asked for."""
    if processes == 1:
        yield from (_run(inputs, experiment) for experiment in experiments)
        return
    with worker_pool(processes) as pool:
        for future in [pool.submit(_run_in_a_worker, inputs, each) for each in experiments]:
            yield future.result()


def _run(inputs: tuple, experiment: Experiment) -> list[Part]:
    return make_parts(experiment.name, experiment.run(*inputs))


def _run_in_a_worker(inputs: tuple, experiment: Experiment) -> list[Part]:
    _INPUTS[:] = _INPUTS or [inputs]
    return _run(_INPUTS[0], experiment)


def _provenance(model: Transformer | None, runs: Runs | None, seed: int, full: bool) -> Provenance:
    made_from = Provenance(subject=[], seed=seed, full=full, versions=library_versions())
    if model is not None:
        # The weights' checksum shows neither a change to the code, nor every setting.
        name, changes = model.cfg.model_name, "; ".join(map(str, model.changes()))
        settings = digest(changes, model.architecture.model_dump_json(exclude_defaults=True))
        made_from.model = f"{name} ({changes})" if changes else name
        made_from.weights_sha256 = weights = checksum(weight_bytes(model))
        made_from.subject += [f"weights {weights[:12]}", f"settings {settings}"]
    if runs is not None:
        budgets = runs.table[["recipe", "steps"]].drop_duplicates().sort_values("steps")
        made_from.recipes = [f"{name} for {steps:,} steps" for name, steps in budgets.to_numpy()]
        made_from.runs = len(runs.records)
        made_from.unfinished_runs = [path.name for path in runs.unfinished]
        each = [record["weights_sha256"][:12] for record in runs.records.values()]
        is_shipped = runs.folder.resolve() == SHIPPED_RUNS.resolve()
        made_from.subject += [RUNS, SHIPPED] if is_shipped else [RUNS, SWEEP, *each]
    return made_from
