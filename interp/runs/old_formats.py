"""Records of formats 1 and 2, read as today's. docs/formats.md says what each lacks."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from torch import Tensor

from interp.digests import checksum
from interp.model.architecture import Architecture
from interp.model.user_hooks import USER_HOOKS
from interp.model.transformer import Transformer
from interp.runs.fingerprints import has_other_kernels, sketch, sketches_agree, weight_bytes
from interp.tasks import Suite

# Those formats left these out while they had these values.
_SUITE = {"repeats": False, "held_out": []}
_ARCHITECTURE = {"norm": "post", "output_projection": False, "label_basis": "one_hot"}
_RECIPE = {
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
}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    was_hooked = record.get("conditions", {}).get("hooked", False)
    new = {"rules": {}, "made_under": USER_HOOKS if was_hooked else ""} | record
    new["suite"] = _filled(record["suite"], _SUITE)
    new["architecture"] = _filled(record["architecture"], _ARCHITECTURE)
    if "training" in record:
        recipe = _filled(record["training"]["recipe"], _RECIPE)
        del recipe["length_scaling"]  # the architecture has always said so too
        new["training"] = _filled(record["training"], {"start_from": None, "data": []}) | {
            "recipe": recipe
        }
        new["conditions"] = record["conditions"] | {"run_id": _run_id(record)}
    return new


def upgraded_progress(progress: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in progress.items() if key != "best_score"}


def is_whole_checkpoint(state: dict[str, Tensor], notes: dict[str, str]) -> bool:
    """Format 1's checksum covers the tensors' values alone."""
    return "sha256" in notes and notes["sha256"] == checksum(*(state[key] for key in sorted(state)))


def began_from_own_weights(record: Mapping[str, Any]) -> bool:
    """Whether a run was given a `model=` with other weights than its seed draws."""
    conditions = record.get("conditions", {})
    if "own_weights" in conditions:
        return conditions["own_weights"]
    # An earlier release did not say. Its command line took no model, and the rest are drawn again.
    if not conditions or (record.get("command") or "").startswith("sortlens "):
        return False
    suite, architecture = Suite(**record["suite"]), Architecture(**record["architecture"])
    seeded = Transformer(suite, architecture, record["training"]["seed"])
    if "initial_weights_sketch" in conditions:
        return not sketches_agree(conditions["initial_weights_sketch"], sketch(seeded))
    differs = conditions["initial_weights_sha256"] != checksum(weight_bytes(seeded))
    return differs and not has_other_kernels(record)


def _filled(stored: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return stored | {key: value for key, value in defaults.items() if key not in stored}


def _run_id(record: dict[str, Any]) -> str:
    """What the run's checkpoint knows it by."""
    training = record["training"]
    settings = {key: training[key] for key in training if key not in ("name", "start_from")}
    start = record["conditions"]["initial_weights_sha256"]
    return checksum(to_json(settings) + to_json(record["suite"]) + start.encode())
