"""Records of formats 1 and 2, read as today's. docs/formats.md says what each lacks."""

from typing import Any

from pydantic_core import to_json

from interp.digests import checksum
from interp.network.network import USER_HOOKS

# Those formats left these out while they had these values.
_SUITE = {"repeats": False, "held_out": []}
_ARCHITECTURE = {"norm": "post", "output_projection": False, "label_basis": "one_hot"}
_RECIPE = {
    "length_power": 0.0,
    "clustered_fraction": 0.0,
    "optimizer": "adamw",
    "restart_epochs": False,
    "objective": "standard",
}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    was_hooked = record.get("conditions", {}).get("hooked", False)
    new = {"rules": {}, "made_under": USER_HOOKS if was_hooked else ""} | record
    new["suite"] = _filled(record["suite"], _SUITE)
    new["architecture"] = _filled(record["architecture"], _ARCHITECTURE)
    if "training" in record:
        recipe = _filled(record["training"]["recipe"], _RECIPE)
        del recipe["length_scaling"]  # the architecture has always said so too
        new["training"] = _filled(record["training"], {"start_from": None}) | {"recipe": recipe}
        new["conditions"] = record["conditions"] | {"run_id": _run_id(record)}
    return new


def _filled(stored: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return stored | {key: value for key, value in defaults.items() if key not in stored}


def _run_id(record: dict[str, Any]) -> str:
    """What the run's checkpoint knows it by."""
    training = record["training"]
    settings = {key: training[key] for key in training if key not in ("name", "start_from")}
    start = record["conditions"]["initial_weights_sha256"]
    return checksum(to_json(settings) + to_json(record["suite"]) + start.encode())
