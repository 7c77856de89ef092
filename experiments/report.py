"""The built-in report, and the progress bar of any report."""

from collections.abc import Callable, Sequence
from pathlib import Path

import joblib
from rich import progress as bars
from rich.console import Console

import interp
from experiments import beyond, mechanism, one_model, paper, variants
from experiments.beyond import ten_times
from experiments.mechanism import forming
from experiments.paper import recorded
from experiments.paper.sections import MEASURED_CLAIMS
from experiments.paper.study import studies
from experiments.variants import carry, tuning
from interp.errors import InputError, check_choices
from interp.runs.storage import training_changes
from training import PRESETS, Config, preset
from training.config import stored_config

# Each holds a gigabyte or two, and with more the longest experiment sets the time anyway.
_MOST_PROCESSES = 4
# What writes each record that the report reads, given a folder for the runs that it trains.
RECORDS: dict[str, Callable[[Path], None]] = {
    "claims": lambda _: recorded.write_record(MEASURED_CLAIMS, studies(interp.Runs())),
    "forming": forming.write_record,
    "carry": carry.write_record,
    "rates": tuning.write_record,
    "ten-times": ten_times.write_record,
}


def built_in(model: str | None, runs: Path | None) -> tuple[interp.Experiment, ...]:
    """The paper and what goes beyond it, or the experiments on one model."""
    if model is not None and runs is not None:
        raise InputError("Pass --model for a report on one model, or --runs for a sweep, not both.")
    if model is not None:
        return one_model.EXPERIMENTS
    return (*paper.EXPERIMENTS, *mechanism.EXPERIMENTS, *variants.EXPERIMENTS, *beyond.EXPERIMENTS)


def run_with_progress(
    experiments: Sequence[interp.Experiment],
    only: Sequence[str],
    model: str | None,
    runs: Path | None,
    out: Path,
    seed: int,
    device: str = "cpu",
    processes: int | None = 1,
    full: bool = False,
) -> Path:
    by_name = {experiment.name: experiment for experiment in experiments}
    chosen = [by_name[name] for name in check_choices("experiment", only or by_name, by_name)]
    loaded = None if model is None else interp.load(model, device)
    checked_runs = None if runs is None else _checked_runs(runs)
    console = Console(stderr=True)
    if processes is None:
        # A task that is a function is registered in this process only.
        processes = 1 if loaded and loaded.rules else min(joblib.cpu_count(), _MOST_PROCESSES)
    columns = (
        bars.SpinnerColumn(),
        "{task.description}",
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    # Leave stdout alone, so that what an experiment prints can be piped.
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=len(chosen))

        def show(experiment: interp.Experiment) -> None:
            done = chosen.index(experiment)
            bar.update(task, description=experiment.name, completed=done)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(chosen)} {experiment.name}", highlight=False)

        return interp.write_report(
            chosen,
            loaded,
            out,
            runs=checked_runs,
            seed=seed,
            full=full,
            processes=processes,
            on_start=show,
        )


def _checked_runs(folder: Path) -> interp.Runs:
    """Experiments find runs by a preset's name, so such a run must be that preset."""
    runs = interp.Runs(folder)
    for key, record in runs.records.items():
        if key[0] in PRESETS:
            if changes := training_changes(record):
                raise InputError(
                    f"{runs.folders[key]} is named {key[0]!r}, but was trained with {changes}. "
                    "Move it to another folder."
                )
            stored = stored_config(record)
            named = preset(key[0])
            same_model = stored.built == named.retyped(recipe=stored.recipe).built
            if not same_model or _lengths(stored) != _lengths(named):
                raise InputError(
                    f"{runs.folders[key]} is named {key[0]!r}, but its model or lengths "
                    "differ from that preset's. "
                    "Move it to another folder."
                )
    return runs


def _lengths(config: Config) -> tuple[int, tuple[int, int] | None]:
    return config.recipe.lengths[1], config.splits.get("longer")
