"""The testbed's models, and the table of what each uses under each task.

Something is used if resampling it, alone or with one other that can be spared, costs a tenth of the
steps. The table lists what a member would use: it is used if the gate passes that member, and
unused if not. So only the gate tells the two kinds apart. The tests check it by search.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import pandas as pd
import torch

from interp.analyses.causal.searches import resampling_costs
from interp.evaluation.scores import item_fields
from interp.model.transformer import Transformer
from interp.runs.storage import load
from interp.seeds import stream
from interp.tasks import Suite, Task
from interp.tasks.paper import NARROWER_FEATURES
from interp.testbed.constructed import written_model
from interp.testbed.gated import Courier, gated_model, places_of
from interp.testbed.wiring import rotate_and_shuffle

LENGTH = 6
_SMALL = Suite(features=NARROWER_FEATURES, n_labels=8)
_DESCENDING = [
    Task(name="last_color_first", keys=("-color",)),
    Task(name="by_texture", keys=("texture", "-shape", "-position")),
]
WRITTEN = {
    "written": _SMALL.replace(tasks=["reverse", "group_shape", "sort_color"]),
    "written with repeats": _SMALL.replace(tasks=["copy", *_DESCENDING], repeats=True),
}
TRAINED = {
    "trained 0": ("testbed-fast-0", "testbed-fast-1"),
    "trained 1": ("testbed-fast-2", "testbed-fast-3"),
}
NAMES = (*WRITTEN, *TRAINED)
SATURATION, REDUNDANCY, UNREAD_FEATURE = "saturation", "redundancy", "unread feature"
# The share of steps that a loss must cost a member: twice what "used" asks, as this is a sample.
_NEEDED, _MEASURED_LISTS = 0.2, 48
_PER_MEMBER = 4  # couriers: a lone one, and then those that share a field
_PART = re.compile(r"L\d+(H\d+|MLP)|embed")


@dataclass(frozen=True)
class Case:
    """Two members behind a gate, as one `model` with a rotated stream and shuffled heads.

    `gate` has the member that serves each task. The first two tasks are scored, one for each
    member. `shuffled` has each part's name after the shuffle.
    """

    name: str
    model: Transformer
    gate: dict[str, int]
    couriers: list[Courier]
    shuffled: dict[str, str]

    def truth(self, track: str) -> pd.DataFrame:
        """A line for each `case`, `task`, `track` and `name`, with `used` and any `trap`."""
        lines = [
            (self.name, task, track, *line)
            for task in list(self.gate)[:2]
            for line in (self._features(task) if track == "features" else self._wiring(task, track))
        ]
        return pd.DataFrame(lines, columns=["case", "task", "track", "name", "used", "trap"])

    def site(self, task: str) -> str:
        """Where features are judged: the keys of the serving member's lone courier."""
        return self.shuffled[f"L0H{_PER_MEMBER * self.gate[task]}"] + ".k"

    def _features(self, task: str) -> Iterator[tuple[str, bool, str]]:
        fetched = self.couriers[_PER_MEMBER * self.gate[task]].field
        for field in item_fields(self.model):
            yield field, field == fetched, "" if field == fetched else UNREAD_FEATURE

    def _wiring(self, task: str, track: str) -> Iterator[tuple[str, bool, str]]:
        for index, member in enumerate(members_of(self.name)):
            for name in _needs(member, track)[task]:
                placed = _renamed(name, places_of(member, index))
                yield _renamed(placed, self.shuffled), self.gate[task] == index, ""
        for place, courier in enumerate(self.couriers):
            head, is_used = self.shuffled[f"L0H{place}"], self.gate[task] == courier.member
            trap = SATURATION if self.couriers.count(courier) == 1 else REDUNDANCY
            edges = [*(f"embed->{head}.{part}" for part in "qkv"), f"{head}->L0MLP"]
            for name in [head] if track == "parts" else edges:
                yield name, is_used, trap if is_used else ""


@lru_cache(maxsize=len(NAMES))
def make_case(name: str, seed: int = 0) -> Case:
    """The seed sets the gate, deals the fields to the couriers, and disguises the model."""
    members, number = members_of(name), NAMES.index(name)
    tasks = stream(seed, "gate", number).permutation(members[0].suite.task_names).tolist()
    gate = {task: place % 2 for place, task in enumerate(tasks)}
    # Over the four cases, each field has each place once.
    fields = np.roll(stream(seed, "couriers").permutation(item_fields(members[0])), number).tolist()
    couriers = []
    for member, (lone, shared) in enumerate([fields[:2], fields[2:]]):
        couriers += [Courier(member, lone), *[Courier(member, shared)] * (_PER_MEMBER - 1)]
    model = gated_model(members, gate, couriers)
    return Case(name, model, gate, couriers, rotate_and_shuffle(model, seed + number * 2**32))


@cache
@torch.no_grad()
def members_of(name: str) -> list[Transformer]:
    if name in TRAINED:
        return [load(run) for run in TRAINED[name]]
    model = written_model(WRITTEN[name], seed=0).float()
    for weight in (model.W_U, model.b_U):  # about as sure as a trained model, and no surer
        weight /= 4
    return [model, model]


@cache
def _needs(member: Transformer, track: str) -> dict[str, list[str]]:
    """By task, the heads that a member needs, or the edges to and from heads."""
    edges_of = defaultdict(list)
    for edge in member.edges:
        # The logits are read behind the gate, so the edges to them and to the last MLP become one.
        name = edge.split("->")[0] if track == "parts" else edge.replace("logits", "L1MLP")
        if "H" in name:
            edges_of[name].append(edge)
    batch = member.suite.sample(_MEASURED_LISTS, LENGTH, purpose="truth")
    costs = resampling_costs(member, batch, edges_of)
    return {task: list(costs.columns[costs.loc[task] >= _NEEDED]) for task in costs.index}


def _renamed(name: str, parts: dict[str, str]) -> str:
    """Of a part, or of the two ends of an edge."""
    return _PART.sub(lambda part: parts.get(part[0], part[0]), name)
