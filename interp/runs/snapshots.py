"""Snapshots: the steps at which a run keeps its weights, and a measurement repeated on each."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from interp.errors import InputError
from interp.files import PathLike, with_index_as_columns
from interp.limits import check_whole
from interp.model.transformer import Transformer
from interp.runs.folders import RECORD, SNAPSHOTS, find_run
from interp.runs.records import read_record
from interp.runs.storage import load

# Every so many steps, or at steps that grow by a constant factor.
Spacing = int | Literal["log"]

_PER_DECADE = 10


def over_training(
    run: PathLike,
    measure: Callable[[Transformer], pd.DataFrame | pd.Series | Mapping[str, Any]],
    *,
    device: str | torch.device = "cpu",
    bare_weights: bool = False,
) -> pd.DataFrame:
    """Measure every snapshot (saved checkpoint) of a run, to study its training dynamics.

    Draw the batch outside `measure`, so that every snapshot gets the same one:

        batch = interp.load("runs/mine").suite.sample(100, length=20)
        table = interp.over_training("runs/mine", lambda model: interp.evaluate(model, batch))

    Args:
        run: The folder of a run that was trained with `snapshot_every`. It may be unfinished.
        measure: Gets each snapshot's model, and returns a table. A dict of numbers, or a Series
            without a name, counts as a table of one line.
        device: Where the models are loaded, one at a time.
        bare_weights: As for `load`. Put the run's hooks on again inside `measure`.

    Returns:
        The tables, one below the other in the order of training. The first column is `step`, the
        number of updates that the snapshot has had. An index of names becomes columns.

    Raises:
        InputError: If the run has no snapshots, or one is damaged or from another run; or if
            `measure` returns no table, or one that has a column `step` already.
    """
    if not callable(measure):
        raise InputError(f"Pass a function of the model as measure, not {type(measure).__name__}.")
    tables = []
    for step, snapshot in _snapshots(find_run(run)).items():
        model = load(snapshot, device, bare_weights=bare_weights)
        try:
            table = _as_table(measure(model))
        except Exception as error:
            error.add_note(f"While measuring the snapshot of step {step}.")
            raise
        table.insert(0, "step", step)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _snapshots(folder: Path) -> dict[int, Path]:
    """Folders by step. One whose writing was interrupted has no record yet, and is left out."""
    run, by_step = read_record(folder), {}
    for path in (folder / SNAPSHOTS).glob(f"step-*/{RECORD}"):
        snapshot = read_record(path.parent)
        if "step" not in snapshot or _identity(snapshot) != _identity(run):
            raise InputError(f"{path.parent} is a snapshot of another run. Move it elsewhere.")
        by_step[snapshot["step"]] = path.parent
    if not by_step:
        raise InputError(
            f"{folder} has no snapshots. Pass the folder of a run that was trained with "
            "snapshot_every=100 or snapshot_every='log'."
        )
    return dict(sorted(by_step.items()))


def _identity(record: Mapping[str, Any]) -> list[object]:
    training = record.get("training", {})
    start = record.get("conditions", {}).get("initial_weights_sha256")
    return [start, training.get("seed"), training.get("recipe")]


def _as_table(measurement: object) -> pd.DataFrame:
    is_one_line = isinstance(measurement, pd.Series) and measurement.name is None
    if is_one_line or isinstance(measurement, Mapping):
        measurement = pd.DataFrame([measurement])
    if not isinstance(measurement, pd.DataFrame | pd.Series):
        raise InputError(
            f"measure must return a table or a dict of numbers, not {type(measurement).__name__}."
        )
    table = with_index_as_columns(measurement)
    if "step" in table:
        raise InputError(
            "The table that measure returns has a column 'step', which the training step needs. "
            "Rename it there: table.rename(columns={'step': 'answer_step'})."
        )
    return table


def check_spacing(spacing: object) -> Spacing | None:
    if spacing is None:
        return None
    if not isinstance(spacing, str):
        return check_whole("snapshot_every", spacing)
    if spacing != "log":
        raise InputError(f"snapshot_every must be a number of steps or 'log', not {spacing!r}.")
    return "log"


def is_snapshot_due(spacing: Spacing | None, step: int, last_step: int) -> bool:
    """It depends on the step alone, so a resumed run keeps the same ones.

    Examples:
        >>> [step for step in range(61) if is_snapshot_due("log", step, 60)]
        [0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 60]
    """
    if spacing is None:
        return False
    if step in (0, last_step):
        return True
    if spacing == "log":
        nearest_power = round(_PER_DECADE * math.log10(step))
        return step == round(10 ** (nearest_power / _PER_DECADE))
    return step % spacing == 0
