"""Fine-tuning: the trained model that a run starts from, and how its weights carry over."""

import os
import warnings
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import PrivateAttr

from interp import Architecture, Suite, Transformer, load
from interp.errors import InputError
from interp.files import PathLike
from interp.model.fingerprints import checksum, weight_bytes
from interp.model.storage import check_storable, is_shipped
from interp.settings import Settings
from interp.tasks.checksums import check_rules

# A shipped model's name, a run folder, or the model itself.
StartSource = PathLike | Transformer


@dataclass(frozen=True)
class StartingModel:
    """A model as plain values, which can go to another process or machine."""

    suite: Suite
    architecture: Architecture
    rules: dict[str, str]
    weights: bytes
    frozen: tuple[str, ...]


class Start(Settings):
    """What a record says of the model that a run starts from. Only `of` gives it the model too."""

    source: str
    weights_sha256: str
    _model: StartingModel | None = PrivateAttr(default=None)

    @classmethod
    def of(cls, source: object) -> Self:
        """Read a model now, so that no later change to it reaches the run."""
        model = _checked_model(source)
        weights = weight_bytes(model)
        frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad)
        start = cls(source=_source_name(source, weights), weights_sha256=checksum(weights))
        start._model = StartingModel(
            model.suite, model.architecture, dict(model.rules), weights, tuple(frozen)
        )
        return start

    @property
    def model(self) -> StartingModel | None:
        return self._model

    def reread(self) -> "Start":
        """From a record: the same start, with its model."""
        remedy = f"Pass start_from= with the model whose checksum is {self.weights_sha256[:12]}..."
        try:
            start = Start.of(self.source)
        except InputError:
            message = f"This run starts from {self.source!r}, which cannot be loaded. {remedy}"
            raise InputError(message) from None
        if start.weights_sha256 != self.weights_sha256:
            raise InputError(f"{self.source!r} has changed since this run was set up. {remedy}")
        return start


def with_inherited(fields: dict[str, Any], start: StartingModel) -> dict[str, Any]:
    """A configuration's fields, with the start's suite and architecture where they are silent."""
    suite, architecture = fields.get("suite", {}), fields.get("architecture", {})
    if isinstance(suite, dict):
        inherited = {key: getattr(start.suite, key) for key in Suite.model_fields}
        suite = inherited | suite
        known = {task.name: task for task in start.suite.tasks}
        tasks = suite["tasks"] if isinstance(suite["tasks"], list | tuple) else [suite["tasks"]]
        suite["tasks"] = [
            known.get(task, task) if isinstance(task, str) else task for task in tasks
        ]
        if len(tasks) > 1 and "task_tokens" not in fields.get("suite", {}):
            suite["task_tokens"] = True
    if isinstance(architecture, dict):
        architecture = dict(start.architecture) | architecture
    elif isinstance(architecture, Architecture) and start.architecture.length_scaling:
        architecture = architecture.replace(length_scaling=True)
    return fields | {"suite": suite, "architecture": architecture}


def check_fits(start: StartingModel, suite: Suite, architecture: Architecture) -> None:
    """Every weight must mean the same in the new model, apart from those of new tasks."""
    remedy = "Give it the same, or leave that out of a TOML file or Config."
    for key, value in architecture:
        had = getattr(start.architecture, key)
        if value != had and not (key == "length_scaling" and value):
            raise InputError(
                f"start_from has {key} = {had!r}, and this configuration {value!r}. {remedy}"
            )
    for key in ("features", "n_labels"):
        if getattr(suite, key) != getattr(start.suite, key):
            raise InputError(f"start_from has other {key} than this configuration. {remedy}")
    known = {task.name: task for task in start.suite.tasks}
    for task in suite.tasks:
        if known.get(task.name, task) != task:
            raise InputError(
                f"Task {task.name!r} has the keys {known[task.name].keys} in start_from, and "
                f"{task.keys} here. Tasks are matched by name, so give the new one another."
            )
    kept_rules = {name: rule for name, rule in start.rules.items() if name in suite.task_names}
    check_rules(start.suite, kept_rules)


@torch.no_grad()
def carry_over(start: StartingModel, model: Transformer) -> None:
    """Copy the start's weights into a new model, which keeps its own for new tasks alone."""
    old_kinds, new_kinds = _kinds(start.suite), _kinds(model.suite)
    shared = [kind for kind in new_kinds if kind in old_kinds]
    weights = model.state_dict()
    for name, old in safetensors.torch.load(start.weights).items():
        new = weights[name]
        if name == "embed.W_task":  # a row for each task and for EOS
            for kind in shared[:-1]:
                new[new_kinds.index(kind)] = old[old_kinds.index(kind)]
        elif name.startswith(("unembed.W_", "unembed.b_")):  # the kinds are the last columns
            new[..., : -len(new_kinds)] = old[..., : -len(old_kinds)]
            for kind in shared:
                place = new_kinds.index(kind) - len(new_kinds)
                new[..., place] = old[..., old_kinds.index(kind) - len(old_kinds)]
        else:
            new.copy_(old)
    for name in start.frozen:
        model.get_parameter(name).requires_grad_(False)


def warn_of_surprises(start: StartingModel, model: Transformer) -> None:
    if model.architecture.length_scaling and not start.architecture.length_scaling:
        warnings.warn(
            "This run turns on length_scaling, which start_from lacks, so at step 0 it is already "
            "another model. To keep it off, set length_scaling = false in the recipe.",
            stacklevel=2,
        )
    if _trains_on_what_is_held_out(model.suite, start.suite):
        warnings.warn(
            f"This run trains on items that start_from held out: {list(start.suite.held_out)}. "
            "To keep them out, give its suite the same held_out.",
            stacklevel=2,
        )
    if _trains_on_what_is_held_out(start.suite, model.suite):
        warnings.warn(
            "start_from was trained on items that this run holds out, so their scores show what "
            "it keeps, and not what it generalises to.",
            stacklevel=2,
        )


def _trains_on_what_is_held_out(trained: Suite, holding: Suite) -> bool:
    """A task that `holding` lacks counts for the items that all of its tasks hold out."""
    seen = dict(zip(trained.task_names, ~trained.held_out_items.items, strict=True))
    held_out = dict(zip(holding.task_names, holding.held_out_items.items, strict=True))
    under_every_task = holding.held_out_items.items.all(axis=0)
    return any((items & held_out.get(task, under_every_task)).any() for task, items in seen.items())


def _kinds(suite: Suite) -> list[str]:
    return [value for field, value in suite.vocab.unit_names if field == "kind"]


def _checked_model(source: object) -> Transformer:
    if isinstance(source, str | os.PathLike):
        return load(source)
    if not isinstance(source, Transformer):
        raise InputError(
            f"start_from is a shipped model's name, a run folder or a model, not {source!r}."
        )
    if source.padding_heads or source.intervention != "none":
        raise InputError(
            "start_from takes a model's weights alone, and this one has hooks or padded heads. "
            "Pass the plain model, or train this one as it is with model=."
        )
    try:
        check_storable(source)
    except InputError:
        raise InputError(
            "start_from takes a model's weights alone, and this one's layers have been changed. "
            "Train it as it is with model=."
        ) from None
    return source


def _source_name(source: object, weights: bytes) -> str:
    if isinstance(source, Transformer):
        return f"model-{checksum(weights)[:8]}"
    is_folder_with_a_shipped_name = not isinstance(source, str) and is_shipped(str(source))
    return f"./{source}" if is_folder_with_a_shipped_name else str(source)
