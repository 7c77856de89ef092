"""`train`: resolve the configuration, check the model and the folder, and run the loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from rich import progress as bars
from rich.console import Console

import interp
from interp.errors import InputError
from interp.files import PathLike, as_path, claim
from interp.interventions.source_runs import source_runners
from interp.model.history import PastRun
from interp.runs.folders import RECORD
from interp.runs.records import Record, read_record
from interp.runs.snapshots import Spacing
from interp.runs.storage import check_device, check_storable, history, hooks_so_far
from training.config import (
    Config,
    Source,
    check_tests_are_unseen,
    longest_trained,
    preset,
    stored_config,
    with_new_defaults,
)
from training.config_file import ConfigFile, is_file_name
from training.loop import Run
from training.recipes import RECIPES, Recipe
from training.resuming import (
    Conditions,
    awaits_scoring,
    check_same_hooks,
    check_same_start,
    current_conditions,
    existing_run,
    holds_weights,
    is_finished,
    random_state,
    resumed_conditions,
    set_random_state,
)
from training.start import StartSource, carry_over


def train(
    config: Source | None = None,
    *,
    recipe: str | Recipe | None = None,
    seed: int | None = None,
    steps: int | None = None,
    start_from: StartSource | None = None,
    data: interp.Batch | Sequence[str] | None = None,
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
    """Train a model, or fine-tune one.

    Args:
        config: A preset's name, a `Config` or a TOML file. By default "six-task", or else the
            resumed run's own. With `start_from` it is that model's suite and architecture, under
            the recipe "tune".
        recipe: In place of the configuration's.
        seed: In place of the configuration's.
        steps: In place of the recipe's.
        start_from: A shipped model's name, a run folder or a model, whose weights the run begins
            with. It is left unchanged. Tasks are matched by name, and new ones' embeddings are
            drawn from the seed. Weights that are frozen in it stay so.
        data: Lists of your own, such as `interp.find_failures` gives, to mix with the fresh ones.
            They take the place of the configuration's, and the run's record holds them.
        out: The run folder. Without one, nothing is written or scored.
        resume: Continue the run in `out`, with the threads, frozen weights and random state that
            it had. If it had hooks, on activations or on gradients, pass a `model` with the same.
        device: Where to train. By default where `model` is, or else on the CPU.
        threads: CPU threads. By default torch's.
        snapshot_every: Keep a loadable model every so many steps, or with "log" at ten steps a
            decade. See `interp.over_training`.
        pause_after: Seconds after which to write a checkpoint and raise `Paused`.
        model: Is itself trained in place of a new model, with any hooks and changes that it has.
        progress: Show a bar.
        command: Is recorded as what made the run.

    Returns:
        The trained model, in eval mode.

    Raises:
        InputError: If the configuration, the start or the model do not fit each other, or `out`
            holds something else.
        DivergedError: If the loss stops being finite.
        Paused: After `pause_after` seconds.
    """
    folder = None if out is None else as_path(out)
    if folder is None and (resume or snapshot_every or pause_after is not None):
        raise InputError("Resuming, pausing and snapshots need a run folder. Pass out=.")
    config = resolve_config(config, recipe, seed, steps, folder if resume else None, start_from)
    if data is not None:
        config = config.replace(data=data)
    model_was_given = model is not None
    if model is None:
        is_under_way = bool(resume and folder and holds_weights(folder))
        model = _new_model(config, is_under_way)
    else:
        _check_given_model(config, model)
        for runner in source_runners(model):
            runner.hold()
    _check_can_learn(model)
    if folder:
        check_storable(model)
    conditions = current_conditions(
        config, model, model_was_given, device or model.cfg.device, threads, snapshot_every
    )
    if folder and not (resume and (folder / RECORD).exists()):
        existing_run(folder, config, resume)  # before the lock adds a file to someone's folder

    with ExitStack() as stack:
        record = None
        if folder:
            stack.enter_context(claim(folder))
            record = existing_run(folder, config, resume)
        if folder and record and is_finished(record):
            if not model_was_given:
                return interp.load(folder, device or "cpu")
            return _finished_model(folder, record, conditions, model)
        stored = config.model_dump(mode="json", exclude={"suite", "architecture"})
        if folder and record:
            conditions = resumed_conditions(folder, record, conditions, device is not None)
            stored |= {key: record["training"][key] for key in ("name", "start_from")}
            command, model.history = record["command"], history(record)
            model.made_under = record["made_under"]
            stack.callback(set_random_state, random_state())  # the run has its own
        else:
            check_tests_are_unseen(config, model.history)
            this_run = PastRun.of(model.suite, stored).replace(longest=longest_trained(config))
            model.history += (this_run,)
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
        if folder and progress:
            Console(stderr=True).print("Scoring the model on the test sample.")
        run.score()
    model.made_under = hooks_so_far(model)
    return model.eval()


def _finished_model(
    folder: Path, record: Record, conditions: Conditions, given: interp.Transformer
) -> interp.Transformer:
    """A finished run's model. Under hooks it is the `given` one, as only that has them."""
    check_same_hooks(record, conditions)
    trained = interp.load(folder, conditions["device"], bare_weights=True)
    if not conditions["hooked"]:
        return trained
    if conditions["initial_weights_sha256"] != record["weights_sha256"]:
        check_same_start(folder, record, conditions)
    given.load_state_dict(trained.state_dict())
    given.made_under = trained.made_under
    return given.eval()


def resolve_config(
    config: Source | None,
    recipe: str | Recipe | None = None,
    seed: int | None = None,
    steps: int | None = None,
    resumed: Path | None = None,
    start_from: StartSource | None = None,
) -> Config:
    is_stored = bool(resumed and not config)
    is_preset = not (isinstance(config, Config) or is_file_name(config) or is_stored)
    config = _base_config(config, resumed, start_from)
    # Naming the recipe that it already has keeps the configuration's changes to that recipe.
    if recipe not in (None, config.recipe.name):
        if isinstance(recipe, str) and not is_preset:
            _check_nothing_is_lost(config, recipe)
        config = with_new_defaults(config, recipe=recipe)
    if seed is not None:
        config = config.replace(seed=seed)
    if steps is not None:
        config = config.replace(recipe={"steps": steps})
    return config


def _base_config(
    source: Source | None, resumed: Path | None, start_from: StartSource | None
) -> Config:
    if is_file_name(source):
        return ConfigFile(source).single(start_from)
    if source is None and resumed:
        if not (resumed / RECORD).is_file():
            raise InputError(f"{resumed} holds no run to resume. Name a preset or a configuration.")
        source = stored_config(read_record(resumed))
    if isinstance(source, Config):
        return source if start_from is None else source.replace(start_from=start_from)
    if start_from is None:
        return preset("six-task" if source is None else str(source))

    # The preset's name would pass the run off as one of the preset's own seeds.
    config = (Config() if source is None else preset(str(source))).replace(start_from=start_from)
    assert config.start_from is not None
    name = f"from-{Path(config.start_from.source).resolve().name}"
    return config.replace(name=name if source is None else f"{source}-{name}")


def _check_nothing_is_lost(config: Config, replacement: str) -> None:
    recipe = config.recipe
    base = dict(config.replace(recipe=recipe.name).recipe) if recipe.name in RECIPES else {}
    if changed := [key for key, value in recipe if (key, value) not in base.items()]:
        raise InputError(
            f"Recipe {replacement!r} would discard this configuration's own {', '.join(changed)}. "
            f'Set name = "{replacement}" in its recipe instead.'
        )


@torch.inference_mode(False)
def _new_model(config: Config, is_under_way: bool) -> interp.Transformer:
    """A run that is under way has its own weights, so it needs no start that is not at hand."""
    model, start = interp.Transformer(*config.built, config.seed), config.start_from
    if start and not start.model and not is_under_way:
        start = config.replace(start_from=start.reread()).start_from  # which checks that it fits
    if start and start.model:
        carry_over(start.model, model)
    return model


def _check_given_model(config: Config, given: interp.Transformer) -> None:
    if config.start_from:
        raise InputError("Pass start_from or model=, not both: each gives the first weights.")
    if config.recipe.objective == "authors":
        raise InputError(
            "The authors' objective draws its own embeddings and has output units of its own, so "
            "it cannot go on from a model of yours. Drop model=, or use the recipe 'paper'."
        )
    if (given.suite, given.architecture) != config.built:
        raise InputError(
            "The model's suite or architecture differs from the configuration's. Build it with "
            "interp.Transformer(*config.built, config.seed)."
        )


def _check_can_learn(model: interp.Transformer) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(
            "Every weight of this model is frozen, so there is nothing to train. "
            "Call requires_grad_(True) on the parts that should learn."
        )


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
    steps_per_line = math.ceil(steps / 10)  # where there is no terminal to redraw the bar in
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
            if shown and not console.is_terminal and step < steps and step % steps_per_line == 0:
                console.print(bar.make_tasks_table(bar.tasks))

        yield report
