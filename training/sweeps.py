"""Many runs, each in a process of its own, so that one that dies takes no other with it."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import joblib
import pandas as pd
from rich.console import Console

from interp.errors import InputError, check_type
from interp.files import PathLike, as_path, make_folder
from interp.limits import RUNS, check_whole, listed
from interp.runs.folders import CURVES, RECORD, SCORES, WEIGHTS
from interp.runs.records import read_table
from interp.runs.run_settings import column_name, training_changes
from interp.runs.storage import check_device, load
from interp.tasks import register_task
from interp.workers import worker_pool
from training.api import train
from training.config import Config, Source
from training.grids import Grid, plan
from training.recipes import Recipe
from training.resuming import existing_run, is_finished
from training.start import StartSource

Trainer = Callable[[Config, Path], None]


def sweep(
    configs: Source | Iterable[Source],
    seeds: Iterable[int],
    out: PathLike,
    *,
    grid: Grid | None = None,
    recipe: str | Recipe | None = None,
    steps: int | None = None,
    start_from: StartSource | None = None,
    processes: int | None = None,
    scheduler: str | None = None,
    keep_weights: bool = True,
    device: str = "cpu",
    progress: bool = True,
    command: str | None = None,
) -> pd.DataFrame:
    """Train each configuration, at each point of a grid, with each seed.

    Each run has one thread. Finished runs are skipped and broken ones resumed. In a script, call
    it under `if __name__ == "__main__":`, because each process imports the script.

    Args:
        configs: Presets, `Config`s or TOML files. "table-s2" and "table-s3" stand for several.
        seeds: Such as `range(4)`.
        out: Gets a folder for each run, which `interp.Runs` reads.
        grid: Values to try in every combination, by any key of a configuration or of its tables:
            `{"learning_rate": [1e-3, 3e-3], "heads": [(1, 4), (2, 2)]}`. They join a file's own
            `[grid]`. A run's name gets its values: "six-task,heads=1+4,learning_rate=0.001".
        recipe: In place of each configuration's.
        steps: In place of each recipe's.
        start_from: The model that every run fine-tunes, as in `train`.
        processes: Runs at once. By default one a core, or one in all on a GPU.
        scheduler: The address of a Dask scheduler to run on.
        keep_weights: Without them, a new run keeps only its scores.
        device: Where to train.
        progress: Print a line as each run ends.
        command: Is recorded as what made the runs.

    Returns:
        A line per run: its `name`, `recipe`, `seed`, `folder`, `status` ("trained", "skipped" or
        "failed") and `error`, and a column for each key of the grid.

    Raises:
        InputError: Before any training, if a configuration is wrong at any point of the grid, or
            two would share a folder.
    """
    check_type(seeds, Iterable, "seeds such as range(4) or [0]")
    given = {"recipe": recipe, "steps": steps, "start_from": start_from}
    overrides = {key: value for key, value in given.items() if value is not None}
    runs = plan(configs, listed("The seeds", seeds, RUNS), grid, overrides)
    options = {"device": device, "threads": 1, "progress": False, "command": command}
    lines, console = {}, Console(stderr=True, quiet=not progress, markup=False, soft_wrap=True)

    def train_or_skip(name: str, trainer: Trainer) -> dict[str, Any]:
        config, folder = runs[name].config, as_path(out) / name
        line = {"name": config.name, "recipe": config.recipe.name, "seed": config.seed}
        line |= {"folder": str(folder), "status": "skipped", "error": ""}
        line |= {column_name(key): value for key, value in runs[name].settings.items()}
        try:
            if _holds_finished_run(folder, config):
                if keep_weights and not (folder / WEIGHTS).exists():
                    line["error"] = "It has no weights. For those, train it into another folder."
                return line
            trainer(config, folder)
            if not keep_weights:
                (folder / WEIGHTS).unlink()
        except Exception as error:
            return line | {"status": "failed", "error": str(error) or repr(error)}
        return line | {"status": "trained"}

    with _trainers(processes, scheduler, options) as (trainer, at_once):
        make_folder(as_path(out))
        console.print(f"{len(runs)} runs, {at_once} at once", highlight=False)
        threads = ThreadPoolExecutor(at_once)
        try:
            pending = {threads.submit(train_or_skip, name, trainer): name for name in runs}
            for done in as_completed(pending):
                name = pending[done]
                line = lines[name] = done.result()
                note = f"{len(lines)}/{len(runs)} {name} {line['status']} {line['error']}"
                console.print(note.strip(), highlight=False)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return pd.DataFrame([lines[name] for name in runs])


def _holds_finished_run(folder: Path, config: Config) -> bool:
    """Refuses a folder that holds another run, or a finished one whose files are damaged."""
    record = existing_run(folder, config, resume=(folder / RECORD).exists())
    if record is None:
        return False
    if changes := training_changes(record, count_start=False):
        raise InputError(f"{folder} holds a run with {changes}. Move it elsewhere.")
    if not is_finished(record):
        return False
    for table in (CURVES, SCORES):
        read_table(folder, table, record)
    if (folder / WEIGHTS).exists():
        load(folder)
    return True


@contextmanager
def _trainers(
    processes: int | None, scheduler: str | None, options: dict[str, Any]
) -> Iterator[tuple[Trainer, int]]:
    """What trains one run, and how many can do so at once."""
    processes = None if processes is None else check_whole("processes", processes)
    if scheduler is not None:
        from training import cluster

        with cluster.connect(scheduler) as client, cluster.announcing_waits(client, scheduler):
            yield partial(cluster.train_on, client, options), processes or cluster.RUNS_AT_ONCE
        return
    # Each process would keep a context of its own in the GPU's memory.
    by_default = joblib.cpu_count() if check_device(options["device"]).type == "cpu" else 1
    yield partial(_train_in_a_process, options), processes or by_default


def _train_in_a_process(options: dict[str, Any], config: Config, folder: Path) -> None:
    with worker_pool(1, run_the_script=True) as process:
        process.submit(_train, options, config, folder, _pickled_rules(config)).result()


def _pickled_rules(config: Config) -> dict[str, bytes]:
    """The functions of its tasks, since no process can import a notebook's cell."""
    rules = {}
    for task in (task for task in config.suite.tasks if task.function):
        # A function that holds a lock or an open file can still come from the user's script.
        with suppress(TypeError, pickle.PicklingError):
            rules[task.name] = cloudpickle.dumps(task.function)
    return rules


def _train(options: dict[str, Any], config: Config, folder: Path, rules: dict[str, bytes]) -> None:
    for task in config.suite.tasks:
        if task.name in rules and not task.has_rule:
            register_task(pickle.loads(rules[task.name]), returns=task.returns)
    train(config, out=folder, resume=True, **options)  # the model stays in its process
