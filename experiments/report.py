"""The built-in report, and the progress bar of any report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import joblib
from rich import progress as bars
from rich.console import Console

import interp
from experiments import beyond, mechanism, one_model, paper, variants
from experiments.beyond import testbed
from experiments.beyond.models import leading_model
from experiments.mechanism.picture import draw_carry, measure_carry
from interp.errors import InputError, check_choices
from interp.runs.run_settings import training_changes
from training import PRESETS, Config, preset
from training.config import stored_config, with_new_defaults

# Each holds a gigabyte or two, and with more the longest experiment sets the time anyway.
_MOST_PROCESSES = 4
Pages = Mapping[str, Sequence[interp.Experiment]]


@interp.experiment
def introduction(runs: interp.Runs, seed: int) -> dict:
    """How small transformers copy, group and sort

    Li and McClelland (2023) trained two-layer transformers to rearrange lists of colored shapes,
    and took them apart to see how they do it. We trained such models again, tested the paper's
    claims on them, and went further. Our main model sorts as an odometer counts, with a carry.
    """
    chosen = leading_model(runs)
    if not (measured := chosen and measure_carry(chosen[1], seed)):
        return {}
    caption = "The carry\nEach key's loudest head, in a sort by shape, then color, then texture."
    return {caption: (draw_carry(measured), measured.table)}


def built_in(model: str | None, runs: Path | None) -> Pages:
    """The paper and what goes beyond it, or the experiments on one model."""
    if model is not None and runs is not None:
        raise InputError("Pass --model for a report on one model, or --runs for a sweep, not both.")
    if model is not None:
        return {"": one_model.EXPERIMENTS}
    return {
        "": [introduction],
        **paper.PAGES,
        "The mechanism": (*mechanism.EXPERIMENTS, *beyond.EXPLANATIONS),
        "Lengths and failures": beyond.LENGTHS,
        "Tasks that select": beyond.SELECTING,
        "Variants": variants.EXPERIMENTS,
        "The testbed": [testbed.testbed],
    }


def run_with_progress(
    pages: Pages,
    only: Sequence[str],
    model: str | None,
    runs: Path | None,
    out: Path,
    seed: int,
    device: str = "cpu",
    processes: int | None = 1,
    full: bool = False,
) -> Path:
    by_name = {experiment.name: experiment for page in pages.values() for experiment in page}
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
            chosen if only else pages,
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
            is_fine_tuned = "start_from" in PRESETS[key[0]]
            if changes := training_changes(record, count_start=not is_fine_tuned):
                raise InputError(
                    f"{runs.folders[key]} is named {key[0]!r}, but was trained with {changes}. "
                    "Move it to another folder."
                )
            stored = stored_config(record)
            named = preset(key[0])
            same_model = stored.built == with_new_defaults(named, recipe=stored.recipe).built
            if not same_model or _lengths(stored) != _lengths(named):
                raise InputError(
                    f"{runs.folders[key]} is named {key[0]!r}, but its model or lengths "
                    "differ from that preset's. "
                    "Move it to another folder."
                )
    return runs


def _lengths(config: Config) -> tuple[int, tuple[int, int] | None]:
    return config.recipe.lengths[1], config.splits.get("longer")
