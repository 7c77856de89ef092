"""What a run began with beyond its configuration, and what resuming it must keep."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from interp import Transformer
from interp.digests import checksum
from interp.errors import InputError
from interp.files import holds_files
from interp.limits import THREADS, check_size, check_whole
from interp.model.hook_points import hook_tables, is_hooked
from interp.runs.checkpoints import frozen_in_checkpoint
from interp.runs.fingerprints import (
    has_other_kernels,
    processor,
    sketch,
    sketches_agree,
    weight_bytes,
)
from interp.runs.folders import CHECKPOINT, RECORD
from interp.runs.records import Record, read_record
from interp.runs.run_settings import data_name
from interp.runs.snapshots import Spacing, check_spacing
from interp.runs.storage import check_device
from interp.tasks.rules import check_rules
from training.config import Config, stored_config
from interp.model.user_hooks import USER_HOOKS, without_hook_codes
from training.learner import choose_precision

Conditions = dict[str, Any]


def current_conditions(
    config: Config,
    model: Transformer,
    model_was_given: bool,
    device: str | torch.device,
    threads: int | None,
    snapshot_every: Spacing | None,
) -> Conditions:
    """What else a run's exact weights, or its time, depend on."""
    check_whole("threads", 1 if threads is None else threads)
    check_size("The threads", threads or 1, THREADS, "Use no more than there are cores.")
    modules = [("every module", None), *model.named_modules()]
    initial_weights = checksum(weight_bytes(model))
    return {
        "run_id": checksum((config.model_dump_json() + initial_weights).encode()),
        "device": str(check_device(device)),
        "precision": choose_precision(config.recipe.precision, check_device(device)),
        "dtype": str(model.cfg.dtype),
        "threads": threads or torch.get_num_threads(),
        "processor": processor(),
        "initial_weights_sha256": initial_weights,
        "initial_weights_sketch": sketch(model),
        "own_weights": model_was_given and not _has_seeded_weights(model, config),
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        "hooked": is_hooked(model),
        "intervention": without_hook_codes(model.intervention),
        "hook_sites": [name or "the model" for name, module in modules if any(hook_tables(module))],
        "snapshot_every": check_spacing(snapshot_every),
    }


def resumed_conditions(
    folder: Path, record: Record, now: Conditions, model: Transformer, device_was_given: bool
) -> Conditions:
    """The conditions that a run began with. Only its snapshots and its hardware may change."""
    before = record["conditions"]
    check_same_interventions(before, now)
    check_same_start(folder, record, now)
    conditions = now | before  # format 1 lacks some keys
    if "frozen" not in before:
        conditions["frozen"] = frozen_in_checkpoint(folder, model, unknown=now["frozen"])
    for name in now["frozen"]:
        if name not in conditions["frozen"]:
            raise InputError(f"This run trains {name}, which is now frozen. Unfreeze it to resume.")

    conditions["snapshot_every"] = now["snapshot_every"] or before["snapshot_every"]
    if device_was_given:
        conditions["device"] = now["device"]
    if now["processor"] != before["processor"]:
        conditions["resumed_on"] = sorted({*before.get("resumed_on", []), now["processor"]})
    return conditions


def check_same_interventions(before: Conditions, now: Conditions) -> None:
    if "intervention" not in before and before["hooked"] and now["hooked"]:
        warnings.warn(
            "This run's record does not say which hooks it began with, so they cannot be compared "
            f"with today's: {_interventions(now)}.",
            stacklevel=2,
        )
    elif _interventions(before) != _interventions(now):
        raise InputError(
            f"This run began under {_interventions(before)}, and would go on under "
            f"{_interventions(now)}. Pass model= with the hooks that it had, or choose another "
            "folder."
        )


def _has_seeded_weights(model: Transformer, config: Config) -> bool:
    return weight_bytes(model) == weight_bytes(Transformer(*config.built, config.seed))


def _interventions(conditions: Conditions) -> str:
    if not conditions["hooked"]:
        return "no hooks"
    words, sites = conditions.get("intervention", USER_HOOKS), conditions.get("hook_sites")
    return f"{words} at {', '.join(sites)}" if sites else words


def check_same_start(folder: Path, record: Record, now: Conditions) -> None:
    before = record["conditions"]
    if before.get("dtype", now["dtype"]) != now["dtype"]:
        raise InputError(
            f"This run's weights are {before['dtype']}, not {now['dtype']}. "
            "Pass the model= that it had."
        )
    if before["initial_weights_sha256"] == now["initial_weights_sha256"]:
        return
    if record["training"]["start_from"] and holds_weights(folder):
        return  # the configurations agree on the start, whose weights are no longer needed
    if "initial_weights_sketch" in before:
        if sketches_agree(before["initial_weights_sketch"], now["initial_weights_sketch"]):
            return
    elif has_other_kernels(record):
        # Format 1 cannot tell other kernels from another model. Its checkpoint holds every weight.
        if (folder / CHECKPOINT).exists():
            return
        raise InputError(
            f"The run in {folder} began on another processor or release of torch, and has no "
            "checkpoint. Nothing is lost if you train it again into another folder."
        )
    raise InputError("This run began from other weights. Pass the model= that it had.")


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
