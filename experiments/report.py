"""The built-in report, and the progress bar of any report."""

from collections.abc import Sequence
from pathlib import Path

from rich import progress as bars
from rich.console import Console

import interp
from experiments.ablation import ablation
from experiments.accuracy import accuracy
from experiments.attention import attention
from experiments.cross_decoding import cross_decoding
from experiments.variance import variance
from interp.errors import check_choices

BUILT_IN = (accuracy, ablation, attention, variance, cross_decoding)


def run_with_progress(
    experiments: Sequence[interp.Experiment],
    only: Sequence[str],
    model: str,
    out: Path,
    seed: int,
    device: str,
) -> Path:
    by_name = {each.name: each for each in experiments}
    chosen = [by_name[name] for name in check_choices("experiment", only or by_name, by_name)]
    loaded, console = interp.load(model, device), Console(stderr=True)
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

        return interp.write_report(chosen, loaded, out, seed=seed, on_start=show)
