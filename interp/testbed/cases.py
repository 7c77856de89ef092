"""The testbed's models, and what is true of each under each of its tasks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache

import pandas as pd
import torch

from interp.evaluation.scores import evaluate_tokens, item_fields
from interp.interventions.ablation import ablate
from interp.model.running.capture import capture
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.runs.storage import load
from interp.seeds import torch_stream
from interp.tasks import Batch, Suite, Task
from interp.tasks.sort_keys import column_of, sort_keys
from interp.testbed import grafts
from interp.testbed.constructed import written_model
from interp.testbed.wiring import rotate_and_shuffle

LENGTH = 8
_DESCENDING = [
    Task(name="last_color_first", keys=("-color",)),
    Task(name="by_texture", keys=("texture", "-shape", "-position")),
]
_WRITTEN = {
    "written": Suite(tasks=["reverse", "group_shape", "sort_color"], n_labels=12),
    "written with repeats": Suite(tasks=["copy", *_DESCENDING], n_labels=12, repeats=True),
}
TRAINED = {
    "trained 0": ("testbed-fast-0", ["copy", "group_shape", "sort_color"]),
    "trained 1": ("testbed-fast-1", ["reverse", "group_color", "sort_shape"]),
}
NAMES = (*_WRITTEN, *TRAINED)
# In a trained model, the share of right steps that the loss of a part or a feature must cost for it
# to be used, and may cost for it to be unused.
_USED, _UNUSED = 0.1, 0.01
_MEASURED_ROWS = 200

Truth = dict[str, bool | None]
ByTask = dict[str, Truth]


@dataclass(frozen=True)
class Case:
    """A model whose truth is known.

    Attributes:
        name: One of `NAMES`.
        model: With its traps planted, its stream rotated and its heads shuffled.
        site: The hook at which features are judged: the last layer's keys.
        used: By track and task, whether each part or feature is used. None is unclear.
        traps: By track, the trap that each part or feature belongs to, or "".
    """

    name: str
    model: Transformer
    site: str
    used: dict[str, ByTask]
    traps: dict[str, dict[str, str]]


def make_case(name: str, seed: int = 0) -> Case:
    """Build a case. The seed draws its decoys, its rotation and the order of its heads."""
    base, parts, features = _written(name, seed) if name in _WRITTEN else _trained(name)
    doubled, imitated = (_most_used(parts, layer) for layer in (0, 1))
    model, traps = grafts.graft(base, doubled, imitated, seed)
    names = rotate_and_shuffle(model, seed + NAMES.index(name) * 2**32)

    def with_grafts(of_base: Truth) -> Truth:
        used = dict.fromkeys(traps, False) | {grafts.BACKUP: None}
        used |= {grafts.grafted_name(part): value for part, value in of_base.items()}
        twins = [part for part, trap in traps.items() if trap == grafts.TWIN]
        used |= dict.fromkeys(twins, of_base[f"L0H{doubled}"])
        return _renamed(used, names)

    # A task can be scored only if it has both kinds.
    features = {task: used for task, used in features.items() if {True, False} <= {*used.values()}}
    planted = dict.fromkeys(grafts.planted_features(model), grafts.UNREAD_FEATURE)
    return Case(
        name,
        model,
        grafts.SITE,
        used={"parts": {task: with_grafts(parts[task]) for task in parts}, "features": features},
        traps={
            "parts": _renamed(traps, names),
            "features": dict.fromkeys(item_fields(base), "") | planted,
        },
    )


def _renamed(by_part: dict, names: dict[str, str]) -> dict:
    """In the order of the new names, so that the order gives nothing away."""
    renamed = {names[part]: value for part, value in by_part.items()}
    return {part: renamed[part] for part in names}


def _most_used(parts: ByTask, layer: int) -> int:
    """The head that most tasks use."""
    heads = [part for part in next(iter(parts.values())) if part.startswith(f"L{layer}H")]
    counts = [sum(bool(truth[head]) for truth in parts.values()) for head in heads]
    return counts.index(max(counts))


def _written(name: str, seed: int) -> tuple[Transformer, ByTask, ByTask]:
    model, parts, features = written_model(_WRITTEN[name], seed), ByTask(), ByTask()
    for task in model.suite.tasks:
        keys = [column_of(key) for key in sort_keys(model.suite, task)]
        working = ["L0H0", "L0MLP", *(f"L1H{rank + 1}" for rank in range(len(keys)))]
        parts[task.name] = {part: part in working for part in components(model)}
        features[task.name] = {feature: feature in keys for feature in item_fields(model)}
    return model, parts, features


@cache
@torch.no_grad()
def _trained(name: str) -> tuple[Transformer, ByTask, ByTask]:
    """Measured before any graft. A part's three ablations must agree."""
    run, tasks = TRAINED[name]
    model, parts, features = load(run), ByTask(), ByTask()
    batch = model.suite.sample(_MEASURED_ROWS, LENGTH, task=tasks, purpose="truth")
    intact = _right_steps(model, batch)
    for part in components(model):
        costs = [intact - left for left in _under_ablations(model, batch, part)]
        for task in tasks:
            parts.setdefault(task, {})[part] = _verdict([cost[task] for cost in costs])
    for feature in item_fields(model):
        with scrambling(model, batch, "blocks.1.attn.hook_k", feature):
            cost = intact - _right_steps(model, batch)
        for task in tasks:
            features.setdefault(task, {})[feature] = _verdict([cost[task]])
    return model, parts, features


def _under_ablations(model: Transformer, batch: Batch, part: str) -> Iterator[pd.Series]:
    for method in ("zero", "mean", "resample"):
        with ablate(model, part, method, reference=None if method == "zero" else batch):
            yield _right_steps(model, batch)


def _right_steps(model: Transformer, batch: Batch) -> pd.Series:
    steps = evaluate_tokens(model, batch)
    return (steps["item_accuracy"] * steps["label_accuracy"] == 1).groupby(steps["task"]).mean()


def _verdict(costs: list[float]) -> bool | None:
    if min(costs) >= _USED:
        return True
    return False if max(map(abs, costs)) <= _UNUSED else None


def scrambling(model: Transformer, batch: Batch, site: str, feature: str) -> AbstractContextManager:
    """Give a site what it would hold if one feature's values were dealt out anew to the tokens."""
    vocab, tokens = model.suite.vocab, batch.tokens
    values, is_item = vocab.decode(tokens), tokens >= vocab.first_item
    column = values[..., list(vocab.fields).index(feature)]
    order = torch.randperm(int(is_item.sum()), generator=torch_stream(0, "scrambling"))
    column[is_item] = column[is_item][order]
    other = capture(model, vocab.encode(values), [site])[site]
    return model.hooks([(site, lambda activation, hook: other)])
