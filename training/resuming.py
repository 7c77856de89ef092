"""What a run began with beyond its configuration, and what resuming it must keep."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from interp import Transformer
from interp.digests import checksum
from interp.errors import InputError
from interp.files import holds_files
from interp.limits import THREADS, check_size, check_whole
from interp.model.hook_points import hook_tables, is_hooked
from interp.model.user_hooks import USER_HOOKS, without_hook_codes
from interp.runs.fingerprints import has_other_kernels, processor, weight_bytes
from interp.runs.folders import CHECKPOINT, RECORD
from interp.runs.records import Record, read_record
from interp.runs.run_settings import data_name
from interp.runs.snapshots import Spacing, check_spacing
from interp.runs.storage import check_device
from interp.tasks.rules import check_rules
from training.config import Config, stored_config
from training.learner import choose_precision
from training.start import gradient_hooks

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
        "own_weights": model_was_given and not _has_seeded_weights(model, config),
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        "hooked": is_hooked(model),
        "intervention": without_hook_codes(model.intervention),
        "hook_sites": [name or "the model" for name, module in modules if any(hook_tables(module))],
        "gradient_hooks": gradient_hooks(model),
        "snapshot_every": check_spacing(snapshot_every),
    }


def _has_seeded_weights(model: Transformer, config: Config) -> bool:
    return weight_bytes(model) == weight_bytes(Transformer(*config.built, config.seed))


def resumed_conditions(
    folder: Path, record: Record, now: Conditions, device_was_given: bool
) -> Conditions:
    """The conditions that a run began with. Only its snapshots and its hardware may change."""
    check_same_hooks(record, now)
    check_same_start(folder, record, now)
    before = _began_with(record, now)
    for name in now["frozen"]:
        if name not in before["frozen"]:
            raise InputError(f"This run trains {name}, which is now frozen. Unfreeze it to resume.")

    conditions = before | {"snapshot_every": now["snapshot_every"] or before["snapshot_every"]}
    if device_was_given:
        conditions["device"] = now["device"]
    if now["processor"] != before["processor"]:
        conditions["resumed_on"] = sorted({*before.get("resumed_on", []), now["processor"]})
    return conditions


def _began_with(record: Record, now: Conditions) -> Conditions:
    """A record's conditions. Those that it leaves open, as None, are today's."""
    return now | {key: value for key, value in record["conditions"].items() if value is not None}


def check_same_hooks(record: Record, now: Conditions) -> None:
    began_under, is_under = _hooks_in_words(_began_with(record, now)), _hooks_in_words(now)
    if began_under != is_under:
        raise InputError(
            f"This run began under {began_under}, and would go on under {is_under}. "
            "Pass model= with the hooks that it had, or choose another folder."
        )


def _hooks_in_words(conditions: Conditions) -> str:
    hooks = []
    if conditions["hooked"]:
        words, sites = conditions["intervention"], conditions["hook_sites"]
        words = USER_HOOKS if words == "none" else words
        hooks.append(f"{words} at {', '.join(sites)}" if sites else words)
    if conditions["gradient_hooks"]:
        hooks.append(f"gradient hooks on {', '.join(conditions['gradient_hooks'])}")
    return " and ".join(hooks) or "no hooks"


def check_same_start(folder: Path, record: Record, now: Conditions) -> None:
    """The configurations agree already, so only a `model=` can bring other initial weights."""
    before = _began_with(record, now)
    if before["dtype"] != now["dtype"]:
        raise InputError(
            f"This run's weights are {before['dtype']}, not {now['dtype']}. "
            "Pass the model= that it had."
        )
    if before["initial_weights_sha256"] == now["initial_weights_sha256"]:
        return
    if not before["own_weights"] and not now["own_weights"]:
        return
    # Other kernels round a user's own draws otherwise, and the folder holds every weight.
    both_are_own = before["own_weights"] and now["own_weights"]
    if not (both_are_own and has_other_kernels(record) and holds_weights(folder)):
        raise InputError("This run began from other weights. Pass the model= that it had.")


def random_state() -> dict[str, Any]:
    """Of the global generators of torch, NumPy and Python, as values that JSON can hold."""
    kind, words, *position = np.random.get_state()  # noqa: NPY002
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {
        "torch": [state.numpy().tobytes().hex() for state in (torch.get_rng_state(), *on_gpus)],
        "numpy": [kind, np.asarray(words).tolist(), *position],
        "python": random.getstate(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    on_cpu, *on_gpus = (torch.ByteTensor(list(bytes.fromhex(text))) for text in state["torch"])
    torch.set_rng_state(on_cpu)
    torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
    np.random.set_state(tuple(state["numpy"]))  # noqa: NPY002
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(words), next_gaussian))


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
    if difference := next(_differences(_comparable(began_with), _comparable(config)), None):
        key, stored, given = difference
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
