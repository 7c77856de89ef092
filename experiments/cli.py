"""The `sortlens` command. Each command imports what it needs, so that --help never loads torch."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Train small transformers that copy, group and sort, and take them apart.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODEL_HELP = "A shipped model's name, or a run folder."
_RECIPE_HELP = "quick, fast, paper, authors, exact, tune or mend. [default: the preset's]"
Model = Annotated[str, Option(help=_MODEL_HELP)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(help="The seed of every sample.")]
Device = Annotated[str, Option(help="A torch device, such as cpu or cuda.")]
Only = Annotated[list[str] | None, Option(help="Run only this experiment. May be repeated.")]
Runs = Annotated[Path | None, Option(help="A sweep's folder. [default: the shipped runs]")]
StartFrom = Annotated[str | None, Option(help=f"Fine-tune this model. {_MODEL_HELP}")]
Ablate = Annotated[
    list[str] | None, Option(help="Zero a head or an MLP, such as L1H0. May be repeated.")
]
Tasks = Annotated[list[str] | None, Option("--task", help="Only this task. May be repeated.")]


def _example(line: str) -> dict[str, Any]:
    return {"epilog": f"\b\nExample:\n  sortlens {line}"}  # \b stops the line from wrapping


@app.callback()
def before_any_command(
    files: Annotated[
        list[Path] | None,
        Option("--import", help="First run this Python file, to register its tasks."),
    ] = None,
) -> None:
    for file in files or []:
        from interp.report.experiment import import_file

        import_file(file)


@app.command(**_example("train --preset sort --seed 1 --out runs/mine"))
def train(
    preset: Annotated[
        str | None, Option(help="See: sortlens models --presets. [default: six-task]")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file, in place of a preset.")] = None,
    recipe: Annotated[str | None, Option(help=_RECIPE_HELP)] = None,
    seed: Annotated[
        int | None, Option(help="Seeds the weights and the batches. [default: 0]")
    ] = None,
    steps: Annotated[int | None, Option(help="In place of the recipe's steps.")] = None,
    start_from: StartFrom = None,
    out: Annotated[
        Path | None, Option(help="The run folder. [default: runs/NAME-RECIPE-SEED]")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in that folder.")] = False,
    snapshot_every: Annotated[
        str | None,
        Option(metavar="N|log", help="Keep a loadable model every N steps, or ten a decade."),
    ] = None,
    threads: Annotated[
        int | None, Option(help="CPU threads. A resumed run keeps its own. [default: torch's]")
    ] = None,
    device: Annotated[str | None, Option(help="cpu or cuda. [default: cpu]")] = None,
    as_json: Json = False,
) -> None:
    """Train a model into a run folder, and print its test scores."""
    import training
    from experiments import commands
    from experiments.options import parse_spacing
    from interp import InputError
    from interp.files import as_path
    from interp.runs.records import read_record
    from training.api import resolve_config

    if preset and config:
        raise InputError('Pass --preset or --config, not both. A file can say preset = "NAME".')
    out = out and as_path(out)
    settled = resolve_config(
        config or preset, recipe, seed, steps, out if resume else None, start_from
    )
    out = out or Path("runs") / settled.run_name
    training.train(
        settled,
        out=out,
        resume=resume,
        device=device,
        threads=threads,
        snapshot_every=parse_spacing(snapshot_every),
        command=_command(),
    )

    record = read_record(out)
    summary = {"folder": str(out), "seconds": record["seconds"], "metrics": record["metrics"]}
    table = _text(commands.recorded_scores(record["metrics"]), missing="")
    print(json.dumps(summary) if as_json else f"{table}\nThe model is in {out}")


@app.command(**_example("sweep --preset table-s2 --seeds 0-3 --out runs/s2"))
def sweep(
    preset: Annotated[
        list[str] | None, Option(help="A preset, table-s2 or table-s3. May be repeated.")
    ] = None,
    config: Annotated[list[Path] | None, Option(help="A TOML file. May be repeated.")] = None,
    seeds: Annotated[str, Option(help="Such as 0, 0-3 or 1,5.")] = "0-3",
    recipe: Annotated[str | None, Option(help=_RECIPE_HELP)] = None,
    steps: Annotated[int | None, Option(help="In place of the recipe's steps.")] = None,
    start_from: StartFrom = None,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES",
            help="Such as learning_rate=1e-3,3e-3 or 'heads=[1,4],[2,2]'. May be repeated.",
        ),
    ] = None,
    out: Annotated[Path, Option(help="Gets a folder for each run.")] = Path("runs/sweep"),
    processes: Annotated[int | None, Option(help="Runs at once. [default: one a core]")] = None,
    scheduler: Annotated[str | None, Option(help="Run on this Dask scheduler.")] = None,
    weights: Annotated[bool, Option(help="Keep each new run's weights.")] = True,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Train presets x grid x seeds. Run it again to skip finished runs and resume the rest."""
    import training
    from experiments.options import parse_grid, parse_seeds

    outcomes = training.sweep(
        [*(preset or []), *(config or [])],
        parse_seeds(seeds),
        out,
        grid=parse_grid(grid or []),
        recipe=recipe,
        steps=steps,
        start_from=start_from,
        processes=processes,
        scheduler=scheduler,
        keep_weights=weights,
        device=device,
        command=_command(),
    )
    print(_json(outcomes) if as_json else _text(outcomes))
    raise typer.Exit(int((outcomes["status"] == "failed").any()))


@app.command(**_example("evaluate six-task --mode free --length 40-50 --json"))
def evaluate(
    name: Annotated[str | None, Argument(help="The same as --model.")] = None,
    model: Annotated[str | None, Option(help=_MODEL_HELP)] = None,
    mode: Annotated[
        list[str] | None,
        Option(help="teacher, rollout or free. May be repeated. [default: teacher]"),
    ] = None,
    length: Annotated[
        str | None, Option(help="A length or a range. [default: longer than in training]")
    ] = None,
    sequences: Annotated[int, Option(help="How many, each under every task.")] = 500,
    task: Tasks = None,
    by: Annotated[str, Option(help="task, length or step (the place in the answer).")] = "task",
    held_out: Annotated[
        bool,
        Option(
            "--held-out", help="Sequences with a held-out item, by default of training lengths."
        ),
    ] = False,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Score a model on fresh sequences. JSON also has the 95% intervals."""
    from experiments import commands
    from interp import InputError

    if not (chosen := name or model) or (name and model):
        raise InputError("Name one model, as in: sortlens evaluate six-task")
    split = "held_out" if held_out else "seen"
    summary = commands.evaluate(
        chosen, mode or ["teacher"], length, sequences, task, by, seed, device, split
    )
    means = summary.pivot_table("mean", ["lengths", "mode", by], "metric", sort=False).reset_index()
    print(_json(summary) if as_json else _text(means) + commands.empty_answers(summary))


@app.command(**_example('predict "red circle solid, blue square dotted" --task reverse'))
def predict(
    sequence: Annotated[str, Argument(help="Items between commas, in any case and word order.")],
    model: Model = "six-task",
    task: Tasks = None,
    ablate: Ablate = None,
    view: Annotated[
        Path | None, Option(metavar="FILE", help="Save every head's attention there, as a page.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a model's answer to a typed sequence, beside the right one."""
    import interp
    from experiments import commands

    loaded = interp.load(model)
    batch = loaded.suite.parse(sequence, task=task)
    if view and len(batch) > 1:
        raise interp.InputError("--view shows one task. Choose it with --task.")
    with commands.ablating(loaded, ablate):
        answers = commands.predict(loaded, batch)
        if view:
            interp.view_attention(loaded, batch, mode="free").save(view)
    if as_json:
        print(_json(answers))
        return
    for name, lines in answers.fillna("").groupby("task", sort=False):
        marks = lines["right"].map({True: "", False: "wrong"})
        marked = lines[["model", "true"]].assign(**{"": marks})
        print(f"{name}: {'right' if lines['right'].all() else 'wrong'}\n{_text(marked)}\n")


@app.command(**_example("failures six-task-exact --task reverse"))
def failures(
    model: Annotated[str, Argument(help=_MODEL_HELP)],
    length: Annotated[
        str | None, Option(help="Of the lists that it begins with, or a range. [default: 8]")
    ] = None,
    task: Tasks = None,
    climbs: Annotated[int, Option(help="How many lists to begin with.")] = 120,
    rounds: Annotated[int, Option(help="How many changes to try on each.")] = 150,
    ablate: Ablate = None,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Search for the smallest lists that a model gets wrong. Each line is fit for predict."""
    import interp
    from experiments.commands import ablating
    from experiments.options import parse_range

    loaded, lengths = (
        interp.load(model, device),
        parse_range("--length", length) if length else None,
    )
    with ablating(loaded, ablate):
        found = interp.find_failures(loaded, lengths, task, seed, climbs=climbs, rounds=rounds)
    if as_json:
        print(json.dumps({"climbs": found.climbs, "broken": found.broken, "lists": found.texts}))
        return
    sys.stdout.writelines(f"{text}\n" for text in found.texts)
    print(f"{found.broken} of {found.climbs} climbs ended in a wrong answer.", file=sys.stderr)


@app.command(**_example("explore --model six-task-exact"))
def explore(
    context: typer.Context,
    model: Model = "six-task",
    port: Annotated[int | None, Option(min=1, max=65_535, help="[default: a free one]")] = None,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
) -> None:
    """Type a list, switch heads off, and watch the answer change, on a page on this machine."""
    from experiments.explore import serve

    serve(model, port, browser, list(map(Path, context.find_root().params["files"] or ())))


@app.command(**_example("models --json"))
def models(
    presets: Annotated[bool, Option("--presets", help="List what can be trained instead.")] = False,
    as_json: Json = False,
) -> None:
    """List the shipped models, with their teacher-forced scores on longer sequences."""
    import interp
    from experiments import commands

    table = commands.presets() if presets else interp.list_models().reset_index()
    print(_json(table) if as_json else _text(table))


@app.command(**_example("run my_probe.py --model six-task"))
def run(
    file: Annotated[Path, Argument(help="A file with @interp.experiment functions.")],
    model: Model = "six-task",
    out: Annotated[
        Path | None, Option(help="Updates a report there. [default: reports/FILE-MODEL]")
    ] = None,
    runs: Runs = None,
    only: Only = None,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Run your own experiments, and write their tables, figures and page."""
    import interp
    from experiments.report import run_with_progress

    folder = out or Path("reports", f"{file.stem}-{Path(model).resolve().name}")
    experiments = {"": interp.find_experiments(file)}
    print(run_with_progress(experiments, only or [], model, runs, folder, seed, device))


@app.command(**_example("report --only head_ablation --out reports/ablation"))
def report(
    out: Annotated[
        Path | None,
        Option(help="Updates a report there. [default: reports/main, /MODEL or /other]"),
    ] = None,
    model: Annotated[str | None, Option(help="Report on this one model instead.")] = None,
    runs: Runs = None,
    only: Only = None,
    seed: Seed = 0,
    processes: Annotated[
        int | None, Option(help="Experiments at once. [default: one a core, up to 4]")
    ] = None,
    full: Annotated[
        bool, Option("--full", help="Also run the slow parts, and use larger samples.")
    ] = False,
) -> None:
    """Test the paper's claims, and write them with their figures as an offline site."""
    from experiments.report import built_in, run_with_progress

    if model:
        name = Path(model).resolve().name
    elif runs or only:
        name = "other"
    else:
        name = "main"
    out = out or Path("reports", name)
    experiments = built_in(model, runs)
    summary = run_with_progress(
        experiments, only or [], model, runs, out, seed, processes=processes, full=full
    )
    print(summary)


@app.command(**_example("measure forming --out runs/forming"))
def measure(
    name: Annotated[
        str,
        Argument(
            help="claims, division, mistakes, circuits, erasure, steering, testbed, stress, "
            "or ten-times, which take minutes. Or one that trains: forming, carry "
            "or rates."
        ),
    ],
    out: Annotated[
        Path | None, Option(help="For its runs. Finished ones are kept. [default: runs/NAME]")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(help="Measure only this subject, such as a model, and keep the others' lines."),
    ] = None,
) -> None:
    """Make one of the report's slow measurements again, in artifacts/measurements."""
    import experiments.report  # noqa: F401  # its sections define the measurements
    from experiments.measurements import MEASUREMENTS
    from interp.errors import check_choice

    check_choice("measurement", name, MEASUREMENTS)
    MEASUREMENTS[name].update(out or Path("runs", name), only or [])


def main() -> None:
    """A user's mistake gets one line and exit code 2. Anything else keeps its traceback."""
    try:
        status = app(sys.argv[1:] or ["--help"], "sortlens", standalone_mode=False)
    except Exception as error:
        # Typer's own usage errors, whichever package this release of it takes them from.
        if hasattr(error, "format_message"):
            message = f"{error.format_message().rstrip('.')}. See --help.".replace("?.", "?")
        elif (errors := sys.modules.get("interp.errors")) and isinstance(error, errors.InputError):
            message = str(error)
        else:
            raise
        print(f"sortlens: {' '.join(message.splitlines())}", file=sys.stderr)
        status = 2
    sys.exit(status)


def _command() -> str:
    return shlex.join(["sortlens", *sys.argv[1:]])


def _text(table: Any, missing: str = "NaN") -> str:
    return table.to_string(index=False, float_format="{:.4f}".format, na_rep=missing)


def _json(table: Any) -> str:
    return table.to_json(orient="records", force_ascii=False)
