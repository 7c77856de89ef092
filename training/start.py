"""Fine-tuning: the trained model that a run starts from, and how its weights carry over."""

import os
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import PrivateAttr

from interp import Architecture, Suite, Transformer, load
from interp.digests import checksum
from interp.errors import InputError, check_ordered
from interp.files import PathLike
from interp.model.history import History, PastRun
from interp.runs.fingerprints import weight_bytes
from interp.runs.folders import shipped_models
from interp.runs.storage import check_storable
from interp.settings import Settings, given_fields
from interp.tasks.rules import check_rules
from interp.tasks.text import split_off_task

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
    history: tuple[PastRun, ...]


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
            model.suite,
            model.architecture,
            dict(model.rules),
            weights,
            tuple(frozen),
            model.history,
        )
        return start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Start) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(self.weights_sha256)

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
    """A configuration's fields, with the start's suite and architecture where they are silent.

    An object is silent only on what would be lost unnoticed: `held_out` and `length_scaling`.
    """
    suite, architecture = fields.get("suite", {}), fields.get("architecture", {})
    if isinstance(suite, dict):
        suite = _with_inherited_suite(suite, start.suite)
    if isinstance(suite, Suite) and "held_out" not in suite.model_fields_set:
        suite = suite.replace(held_out=_held_out_under(suite, start.suite))
    if isinstance(architecture, dict):
        architecture = dict(start.architecture) | architecture
    elif isinstance(architecture, Architecture):
        scaling = {"length_scaling": start.architecture.length_scaling}
        architecture = scaling | given_fields(architecture)
    return fields | {"suite": suite, "architecture": architecture}


def _with_inherited_suite(given: dict[str, Any], start: Suite) -> Suite:
    fields = {key: getattr(start, key) for key in Suite.model_fields if key != "held_out"} | given
    check_ordered("tasks", fields["tasks"])
    known = {task.name: task for task in start.tasks}
    tasks = fields["tasks"] if isinstance(fields["tasks"], list | tuple) else [fields["tasks"]]
    fields["tasks"] = [known.get(task, task) if isinstance(task, str) else task for task in tasks]
    if len(tasks) > 1 and "task_tokens" not in given:
        fields["task_tokens"] = True
    return Suite(**fields)


def _held_out_under(suite: Suite, start: Suite) -> list[str]:
    """What `start` holds out, less what it holds out only of tasks that `suite` lacks."""
    kept = []
    for description in start.held_out if suite.features == start.features else ():
        task, _ = split_off_task(description, start.features, start.task_names)
        if task is None or start.task_names[task] in suite.task_names:
            kept.append(description)
    return kept


def check_unseen(suite: Suite, history: History) -> None:
    if any(run.showed_what_is_held_out(suite) for run in history):
        raise InputError(
            f"These weights have been trained on items of {list(suite.held_out)}, so those are not "
            "held out. Start from a model that held them out too, or from nothing."
        )


def check_fits(start: StartingModel, suite: Suite, architecture: Architecture) -> None:
    """Every weight must mean the same in the new model, apart from those of new tasks."""
    remedy = "Give it the same, or leave that out of a TOML file or Config."
    for key, value in architecture:
        had = getattr(start.architecture, key)
        if value != had:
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
                f"start_from has {known[task.name]!r}, and this configuration {task!r}. "
                "Tasks are matched by name, so give the new one another."
            )
    kept_rules = {name: rule for name, rule in start.rules.items() if name in suite.task_names}
    check_rules(start.suite, kept_rules)


@torch.no_grad()
def carry_over(start: StartingModel, model: Transformer) -> None:
    """Copy the start's weights into a new model, which keeps its own embeddings of new tasks.

    A new task's logit is the mean of the old kinds', so it changes none of the start's answers.
    """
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
            new[..., -len(new_kinds) :] = old[..., -len(old_kinds) :].mean(-1, keepdim=True)
            for kind in shared:
                place = new_kinds.index(kind) - len(new_kinds)
                new[..., place] = old[..., old_kinds.index(kind) - len(old_kinds)]
        else:
            new.copy_(old)
    for name in start.frozen:
        model.get_parameter(name).requires_grad_(False)
    model.history = start.history


def _kinds(suite: Suite) -> list[str]:
    return [value for field, value in suite.vocab.unit_names if field == "kind"]


def gradient_hooks(model: Transformer) -> list[str]:
    """The weights that have a hook on their gradient, such as a mask from `register_hook`."""
    return [
        name
        for name, weight in model.named_parameters()
        if weight._backward_hooks or weight._post_accumulate_grad_hooks
    ]


def _checked_model(source: object) -> Transformer:
    if isinstance(source, str | os.PathLike):
        return load(source)
    if not isinstance(source, Transformer):
        raise InputError(
            f"start_from is a shipped model's name, a run folder or a model, not {source!r}."
        )
    extra = source.intervention
    if source.padding_heads:
        extra = "padded heads"
    elif gradient_hooks(source):
        extra = "gradient hooks"
    if extra != "none":
        raise InputError(
            f"start_from takes a model's weights alone, and this one has {extra}. "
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
    is_folder_with_a_shipped_name = not isinstance(source, str) and str(source) in shipped_models()
    return f"./{source}" if is_folder_with_a_shipped_name else str(source)
