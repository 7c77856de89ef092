"""A run folder while it is being written: its lock, its checkpoint and its snapshots."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.files import holds_files
from interp.runs.checkpoints import CHECKPOINT
from interp.runs.run_settings import data_name
from interp.runs.storage import RECORD, Record, read_record
from interp.tasks.definition import check_rules
from training.config import Config, stored_config


def is_finished(record: Record) -> bool:
    return "metrics" in record


def awaits_scoring(record: Record) -> bool:
    """Whether the trained weights are written, but not yet their test scores."""
    return record["weights_sha256"] is not None and not is_finished(record)


def holds_weights(folder: Path) -> bool:
    """Whether a run there can go on without the weights that it began from."""
    if not (folder / RECORD).exists():
        return False
    return (folder / CHECKPOINT).exists() or read_record(folder)["weights_sha256"] is not None


def existing_run(folder: Path, config: Config, resume: bool) -> Record | None:
    """The record of the run to continue, or None for a new run. Nothing else is written over."""
    if not holds_files(folder):
        return None
    if not (folder / RECORD).exists():
        raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
    if not resume:
        raise InputError(
            f"{folder} already holds a run. Resume it (--resume), or choose another folder."
        )
    record = read_record(folder)
    if "step" in record and "seconds" not in record:
        raise InputError(f"{folder} is a snapshot. Resume the run's own folder, two levels up.")
    began_with = stored_config(record)
    if awaits_scoring(record):  # a test sample that proved too large must not strand the run
        began_with = began_with.replace(
            test_rows=config.test_rows, decoded_rows=config.decoded_rows
        )
    for key, stored, given in _differences(_comparable(began_with), _comparable(config)):
        raise InputError(
            f"{folder} holds another run: its {key} is {stored!r}, not {given!r}. "
            "Choose another folder, or resume that run with the folder alone."
        )
    check_rules(config.suite, record["rules"])
    return record


def _comparable(config: Config) -> dict[str, Any]:
    built = config.replace(suite=config.built[0])
    # A start is known by its weights, so its folder may move.
    start = config.start_from and f"the weights {config.start_from.weights_sha256[:12]}"
    return built.model_dump(mode="json", exclude={"name"}) | {
        "start_from": start,
        "data": data_name(config.data),
    }


def _differences(stored: Any, given: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in stored:
            yield from _differences(stored[name], given[name], f"{key}.{name}".lstrip("."))
    elif stored != given:
        yield key, stored, given
