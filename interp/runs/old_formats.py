"""Migrations: what earlier releases stored, as today's code reads it.

Nothing else knows of the earlier formats. docs/formats.md says what each lacks.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from pydantic_core import to_json, to_jsonable_python
from torch import Tensor

from interp.digests import checksum
from interp.errors import InputError
from interp.model.architecture import Architecture
from interp.model.history import PastRun
from interp.model.transformer import Transformer
from interp.model.user_hooks import USER_HOOKS
from interp.runs.fingerprints import has_other_kernels, weight_bytes
from interp.runs.folders import CHECKPOINT, find_run
from interp.seeds import stream
from interp.settings import Settings
from interp.tasks import Suite

Table = dict[str, Any]

# The defaults of the fields that `training.Recipe` has gained since 0.1. A new field needs a line.
ADDED_TO_RECIPE = {
    "length_power": 0.0,
    "clustered_fraction": 0.0,
    "optimizer": "adamw",
    "restart_epochs": False,
    "objective": "standard",
    "own_rows": 48,
    "own_share": 0.4,
    "changed_fraction": 0.0,
    "search_every": None,
    "search_lengths": [8, 3, 5, 12, 2],
    "search_items": 1_200,
    "search_rounds": 100,
    "excerpt_fraction": 0.0,
    "hard_fraction": 0.0,
}
# A condition that was not recorded is None, and a resumed run takes it from its model.
_UNRECORDED = dict.fromkeys(["dtype", "frozen", "intervention", "hook_sites", "gradient_hooks"])


def with_added_fields(record: Table) -> Table:
    """In any format, a setting that is newer than the record has its default."""
    suite = _with_defaults(record["suite"], Suite)
    parts = {"suite": suite, "architecture": _with_defaults(record["architecture"], Architecture)}
    if "training" in record:
        training = _filled(record["training"], {"start_from": None, "data": []})
        parts["training"] = training | {"recipe": _filled(training["recipe"], ADDED_TO_RECIPE)}
    return record | parts


def upgraded(stored: Table, folder: Path, read_stored: Callable[[Path], Table]) -> Table:
    """A record of format 1, 2 or 3. `read_stored` reads that of the run that it started from."""
    record = _filled(with_added_fields(stored), {"rules": {}, "made_under": ""})
    if "training" in record:
        record["training"]["recipe"].pop("length_scaling", None)  # the architecture says so too
        record["conditions"] = _conditions(record, stored, folder)
        if "made_under" not in stored and record["conditions"]["hooked"]:
            record["made_under"] = record["conditions"]["intervention"] or USER_HOOKS
    if "history" not in record:
        record["history"] = _history(record, read_stored)
    if record["weights_sha256"] and "training" in record:
        record.setdefault("tables_sha256", {})
    return record


def predates_checksums(stored: Table) -> bool:
    return stored["format"] == 1 and "record_sha256" not in stored


def upgraded_progress(progress: Table) -> Table:
    """Earlier checkpoints hold the curve points of their own step, which is measured again."""
    curves = [point for point in progress["curves"] if point["step"] < progress["step"]]
    kept = {key: value for key, value in progress.items() if key != "best_score"}
    return kept | {"curves": curves}


def is_whole_checkpoint(state: dict[str, Tensor], notes: dict[str, str]) -> bool:
    """Format 1's checksum covers the tensors' values alone."""
    return "sha256" in notes and notes["sha256"] == checksum(*(state[key] for key in sorted(state)))


def upgraded_config_file(fields: Table) -> Table:
    """Release 0.1 had `length_scaling` in the recipe, which a file's grid may say too."""
    recipe, architecture = fields.get("recipe"), fields.get("architecture", {})
    if isinstance(recipe, dict) and isinstance(architecture, dict) and "length_scaling" in recipe:
        scaling = recipe.pop("length_scaling")
        fields["architecture"] = {"length_scaling": scaling} | architecture
        if scaling and not fields["architecture"]["length_scaling"]:
            raise InputError("length_scaling is on in the recipe, and off in the architecture.")
    if isinstance(grid := fields.get("grid"), dict):
        if isinstance(grid.get("recipe"), dict) and "length_scaling" in grid["recipe"]:
            grid["architecture.length_scaling"] = grid["recipe"].pop("length_scaling")
        if "recipe.length_scaling" in grid:
            grid["architecture.length_scaling"] = grid.pop("recipe.length_scaling")
    return fields


def _filled(stored: Table, defaults: Table) -> Table:
    return stored | {key: value for key, value in defaults.items() if key not in stored}


def _with_defaults(stored: Table, kind: type[Settings]) -> Table:
    return stored | {
        name: to_jsonable_python(field.get_default(call_default_factory=True))
        for name, field in kind.model_fields.items()
        if name not in stored and not field.is_required()
    }


def _conditions(record: Table, stored: Table, folder: Path) -> Table:
    conditions = _filled(stored["conditions"], _UNRECORDED)
    conditions.pop("initial_weights_sketch", None)
    if note := conditions["intervention"]:
        conditions["intervention"] = re.sub(r"(a circuit of \d+) edges", r"\1 links", note)
    if "run_id" not in conditions:
        conditions["run_id"] = _run_id(stored)
    if "own_weights" not in conditions:
        conditions["own_weights"] = _began_from_own_weights(record)
    if conditions["frozen"] is None:
        conditions["frozen"] = _never_updated(record, folder)
    return conditions


def _run_id(stored: Table) -> str:
    """What the run's checkpoint knows it by."""
    training = stored["training"]
    settings = {key: training[key] for key in training if key not in ("name", "start_from")}
    start = stored["conditions"]["initial_weights_sha256"]
    return checksum(to_json(settings) + to_json(stored["suite"]) + start.encode())


def _seeded_model(record: Table) -> Transformer:
    suite, architecture = Suite(**record["suite"]), Architecture(**record["architecture"])
    return Transformer(suite, architecture, record["training"]["seed"])


def _began_from_own_weights(record: Table) -> bool:
    """The command line took no model. For any other run, the seed's weights are drawn again."""
    if (record["command"] or "").startswith("sortlens "):
        return False
    conditions, seeded = record["conditions"], _seeded_model(record)
    if "initial_weights_sketch" in conditions:
        return not np.allclose(conditions["initial_weights_sketch"], _sketch(seeded), 0, 1e-5)
    differs = conditions["initial_weights_sha256"] != checksum(weight_bytes(seeded))
    return differs and not has_other_kernels(record)


def _sketch(model: Transformer) -> np.ndarray:
    """Format 2's random projections of the weights, which survive a processor's rounding."""
    rng, totals = stream(0, "sketch"), np.zeros(4)
    for _, weight in sorted(model.state_dict().items()):
        values = weight.float().cpu().numpy().ravel()
        for index in range(len(totals)):
            projection = (values * (rng.random(len(values), np.float32) - 0.5)).sum(dtype=float)
            totals[index] += projection / np.sqrt(len(values))
    return totals


def _never_updated(record: Table, folder: Path) -> list[str] | None:
    """The weights that have no optimizer state in the checkpoint, if it has had a step."""
    try:
        state = safetensors.torch.load_file(folder / CHECKPOINT)
    except (safetensors.SafetensorError, OSError):
        return None  # resuming reports a damaged one
    updated = {key.split("/")[1] for key in state if key.startswith("optimizer/")}
    if not updated:
        return None
    return [name for name, _ in _seeded_model(record).named_parameters() if name not in updated]


def _history(record: Table, read_stored: Callable[[Path], Table]) -> list[Table]:
    """Where the start's folder is gone, the weights may have seen any item and any length."""
    suite, training = Suite(**record["suite"]), record.get("training")
    last = PastRun.of(suite, training).model_dump(mode="json")
    start = training and training["start_from"]
    if not start:
        return [last]
    with suppress(InputError):
        folder = find_run(start["source"])
        earlier = read_stored(folder)
        if earlier.get("weights_sha256") == start["weights_sha256"] != record["weights_sha256"]:
            return [*upgraded(earlier, folder, read_stored)["history"], last]
    return [PastRun.of(suite.replace(held_out=()), None).model_dump(mode="json"), last]
