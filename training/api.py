"""`train`: settle what was asked for, then run it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from rich import progress as bars
from rich.console import Console

import interp
from interp.errors import InputError
from interp.files import PathLike, as_path, claim
from interp.model.storage import (
    RECORD,
    Record,
    check_device,
    check_storable,
    hooks_so_far,
    read_record,
)
from training.conditions import check_same_interventions, current_conditions, resumed_conditions
from training.config import Config, Source, is_file_name, preset, read_config, stored_config
from training.folder import awaits_scoring, existing_run, is_finished
from training.loop import Run
from training.recipes import RECIPES, Recipe, named_recipe
from training.snapshots import Spacing


def train(
    config: Source | None = None,
    *,
    recipe: str | Recipe | None = None,
    seed: int | None = None,
    steps: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    threads: int | None = None,
    snapshot_every: Spacing | None = None,
    pause_after: float | None = None,
    model: interp.Transformer | None = None,
    progress: bool = True,
    command: str | None = None,
) -> interp.Transformer:
    """Train a preset, a `Config` or a TOML file, and return the model in eval mode.

    `recipe`, `seed` and `steps` replace the configuration's own. With `out` the run is written to
    that folder, and `resume` continues what is there, with the threads, frozen weights and
    interventions that it began with.
    `snapshot_every` is a number of steps, or "log" for ten snapshots a decade.
    After `pause_after` seconds it writes a checkpoint and raises `Paused`.
    `model` is trained in place of a new one, with any hooks and changes that it has.
    `command` is recorded.
    """
    folder = None if out is None else as_path(out)
    if folder is None and (resume or snapshot_every or pause_after is not None):
        raise InputError("Resuming, pausing and snapshots need a run folder. Pass out=.")
    config = resolve_config(config, recipe, seed, steps, folder if resume else None)
    model_was_given, model = model is not None, _model_for(config, model)
    if folder:
        check_storable(model)
    conditions = current_conditions(config, model, device or "cpu", threads, snapshot_every)
    if folder and not (resume and (folder / RECORD).exists()):
        existing_run(folder, config, resume)  # before the lock adds a file to someone's folder

    with ExitStack() as stack:
        record = None
        if folder:
            stack.enter_context(claim(folder))
            record = existing_run(folder, config, resume)
        if folder and record and is_finished(record):
            if model_was_given:
                check_same_interventions(record["conditions"], conditions)
            return interp.load(folder, device or "cpu")
        stored = config.model_dump(mode="json", exclude={"suite", "architecture"})
        if folder and record:
            conditions = resumed_conditions(folder, record, conditions, model, device is not None)
            stored, command = stored | {"name": record["training"]["name"]}, record["command"]
        details: Record = {"training": stored, "conditions": conditions, "command": command}

        stack.enter_context(_threads(conditions["threads"]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for name in conditions["frozen"]:
            model.get_parameter(name).requires_grad_(False)
        run = Run(config, model.to(check_device(conditions["device"])), details, folder)
        if record and awaits_scoring(record):
            run.restore_trained(record)
        else:
            with _progress_bar(config, progress) as report:
                run.train(report, math.inf if pause_after is None else pause_after)
        run.score()
    model.made_under = hooks_so_far(model)
    return model.eval()


def resolve_config(
    config: Source | None,
    recipe: str | Recipe | None = None,
    seed: int | None = None,
    steps: int | None = None,
    resumed: Path | None = None,
) -> Config:
    if is_file_name(config):
        config = read_config(config)
    if config is None and resumed:
        if not (resumed / RECORD).is_file():
            raise InputError(f"{resumed} holds no run to resume. Name a preset or a configuration.")
        config = stored_config(read_record(resumed))
    is_preset = not isinstance(config, Config)
    if not isinstance(config, Config):
        config = preset("six-task" if config is None else str(config))
    # Naming the recipe that it already has keeps the configuration's changes to that recipe.
    if recipe not in (None, config.recipe.name):
        if isinstance(recipe, str) and not is_preset:
            _check_nothing_is_lost(config, recipe)
        config = config.replace(recipe=recipe)
    config = config if seed is None else config.replace(seed=seed)
    return config if steps is None else config.replace(recipe=config.recipe.replace(steps=steps))


def _check_nothing_is_lost(config: Config, replacement: str) -> None:
    own = config.recipe
    base = dict(named_recipe(own.name, config.suite)) if own.name in RECIPES else {}
    if changed := [key for key, value in own if (key, value) not in base.items()]:
        raise InputError(
            f"Recipe {replacement!r} would discard this configuration's own {', '.join(changed)}. "
            f'Set name = "{replacement}" in its recipe instead.'
        )


def _model_for(config: Config, given: interp.Transformer | None) -> interp.Transformer:
    if given is None:
        with torch.inference_mode(False):
            return interp.Transformer(*config.built, config.seed)
    if config.recipe.objective == "authors":
        raise InputError(
            "The authors' objective draws its own embeddings and has output units of its own, so "
            "it cannot go on from a model of yours. Drop model=, or use the recipe 'paper'."
        )
    if (given.suite, given.architecture) != config.built:
        raise InputError(
            "The model's suite or architecture differs from the configuration's, to which a recipe "
            "may add length_scaling. Build it with interp.Transformer(*config.built, config.seed)."
        )
    if not any(weight.requires_grad for weight in given.parameters()):
        raise InputError(
            "Every weight of this model is frozen, so there is nothing to train. "
            "Call requires_grad_(True) on the parts that should learn."
        )
    return given


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _progress_bar(config: Config, shown: bool) -> Iterator[Callable[[int, float], None]]:
    console, steps = Console(stderr=True), config.recipe.steps
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("loss {task.fields[loss]:.3f}"),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(*columns, console=console, disable=not shown, refresh_per_second=2) as bar:
        task = bar.add_task(config.name, total=steps, loss=torch.nan, start=False)

        def report(step: int, loss: float) -> None:
            if not bar.tasks[0].started:  # so that resumed steps do not count toward the speed
                bar.reset(task, completed=step, loss=loss)
            bar.update(task, completed=step, loss=loss)
            if shown and not console.is_terminal and step < steps and step % -(-steps // 10) == 0:
                console.print(bar.make_tasks_table(bar.tasks))

        yield report
