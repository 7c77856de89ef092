"""Many runs, each in a process of its own, so that one that dies takes no other with it."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from rich.console import Console

from interp.errors import InputError, check_choice, check_type
from interp.files import PathLike, as_path, make_folder
from interp.limits import check_whole
from interp.model.storage import (
    CURVES,
    RECORD,
    SCORES,
    WEIGHTS,
    check_device,
    load,
    read_table,
    training_changes,
)
from training.api import resolve_config, train
from training.config import Config, Source, is_file_name
from training.folder import existing_run, is_finished
from training.presets import PRESETS, TABLE_S2, TABLE_S3
from training.recipes import Recipe

Trainer = Callable[[Config, Path], None]
_GROUPS = {"table-s2": list(TABLE_S2), "table-s3": list(TABLE_S3)}


def sweep(
    configs: Source | Iterable[Source],
    seeds: Iterable[int],
    out: PathLike,
    *,
    recipe: str | Recipe | None = None,
    steps: int | None = None,
    processes: int | None = None,
    scheduler: str | None = None,
    keep_weights: bool = True,
    device: str = "cpu",
    progress: bool = True,
    command: str | None = None,
) -> pd.DataFrame:
    """Train each preset, `Config` or TOML file with each seed, on one thread, under `out`.

    Finished runs are skipped and broken ones resumed. The result has a line per run, whose
    `status` is "trained", "skipped" or "failed". In a script, call it under
    `if __name__ == "__main__":`, because each process imports the script.
    """
    check_type(seeds, Iterable, "seeds such as range(4) or [0]")
    runs = _plan(configs, list(seeds), recipe, steps)
    options = {"device": device, "threads": 1, "progress": False, "command": command}
    lines, console = {}, Console(stderr=True, quiet=not progress, markup=False, soft_wrap=True)

    def settle(name: str, trainer: Trainer) -> dict[str, Any]:
        config, folder = runs[name], as_path(out) / name
        line = {"name": config.name, "recipe": config.recipe.name, "seed": config.seed}
        line |= {"folder": str(folder), "status": "skipped", "error": ""}
        try:
            record = existing_run(folder, config, resume=(folder / RECORD).exists())
            if record and (changes := training_changes(record)):
                raise InputError(f"{folder} holds a run with {changes}. Move it elsewhere.")
            if record and is_finished(record):
                for table in (CURVES, SCORES):
                    read_table(folder, table, record)  # fails if it is damaged
                if (folder / WEIGHTS).exists():
                    load(folder)  # fails if they are damaged
                elif keep_weights:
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
            pending = {threads.submit(settle, name, trainer): name for name in runs}
            for done in as_completed(pending):
                line = lines[pending[done]] = done.result()
                note = f"{len(lines)}/{len(runs)} {pending[done]} {line['status']} {line['error']}"
                console.print(note.strip(), highlight=False)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return pd.DataFrame([lines[name] for name in runs])


def _plan(
    configs: Source | Iterable[Source],
    seeds: list[int],
    recipe: str | Recipe | None,
    steps: int | None,
) -> dict[str, Config]:
    """Runs by folder name. Seeds go slowest, so that a sweep cut short has some of everything."""
    chosen: list[Source] = []
    for each in [configs] if isinstance(configs, Source) else configs:
        if isinstance(each, Config) or is_file_name(each):
            chosen.append(each)
        else:
            check_choice("preset", each, [*_GROUPS, *PRESETS])
            chosen += _GROUPS.get(str(each), [each])
    if not chosen or not seeds:
        raise InputError("A sweep needs at least one preset or configuration, and one seed.")
    runs: dict[str, Config] = {}
    for config in (resolve_config(each, recipe, seed, steps) for seed in seeds for each in chosen):
        if runs.setdefault(config.run_name, config) != config:
            raise InputError(f"Two configurations are named {config.name!r}. Rename one.")
    return runs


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
    check_device(options["device"])
    yield partial(_train_in_a_process, options), processes or joblib.cpu_count()


def _train_in_a_process(options: dict[str, Any], config: Config, folder: Path) -> None:
    # A fork server imports torch once for all runs.
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(["interp"])
    with ProcessPoolExecutor(1, context, _end_with_the_sweep) as process:
        process.submit(_train, options, config, folder).result()


def _end_with_the_sweep() -> None:
    """If the sweep is killed, its runs must not live on and hold their folders."""

    def watch(sweep: Any) -> None:
        sweep.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _train(options: dict[str, Any], config: Config, folder: Path) -> None:
    train(config, out=folder, resume=True, **options)
