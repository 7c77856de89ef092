"""The teacher-forced answer steps of one task, with the input items that each sort key allows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import interp
from experiments.presenting import wrong_steps
from interp.model.running.capture import capture_chunks
from interp.model.sites import heads
from interp.tasks.relations import find_relations
from interp.tasks.sort_keys import FIRST, sort_keys


@dataclass(frozen=True, eq=False)
class Steps:
    """Tensors have a row for each line of `table`, and a column for each position of the batch."""

    batch: interp.Batch

    @classmethod
    def sample(
        cls, suite: interp.Suite, task: str, n: int, lengths: tuple[int, int], seed: int, use: str
    ) -> "Steps":
        """Samples for different uses share no draws."""
        low, high = (min(length, suite.max_length) for length in lengths)
        return cls(suite.sample(n, (low, high), task=task, seed=seed, purpose=f"{use} {task}"))

    @property
    def task(self) -> interp.Task:
        return self.batch.suite.tasks[self.batch.task[0]]

    @property
    def keys(self) -> list[str]:
        """Coarsest first."""
        return list(sort_keys(self.batch.suite, self.task))

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.batch.deciding_keys()

    def decided_by(self, key: str) -> Bool[Tensor, " step"]:
        return torch.tensor((self.table["decided_by"] == key).to_numpy())

    def of_tokens(self, column: str) -> Int[np.ndarray, " step"]:
        """A column of `meta` at each step's own token, with -1 for NA."""
        return self.batch.layout[column][self.batch.layout.mask("predicting")]

    def where(self, *relations: str) -> Bool[Tensor, "step key"]:
        """Where any of these relations holds."""
        masks = [relation.mask(self.batch.layout) for relation in find_relations(relations)]
        return torch.from_numpy(np.any(masks, axis=0))[self.batch.mask("predicting")]

    @cached_property
    def candidates(self) -> dict[str, Bool[Tensor, "step key"]]:
        """Each key's candidates. At the first step, every input item is one."""
        later = {key: self.where(f"later_{key}") for key in self.keys}
        return later | {FIRST: self.where("first_step")}

    @cached_property
    def resting_places(self) -> Bool[Tensor, "step key"]:
        return self.where("eos", "task_token")

    def of_pattern(
        self, pattern: Float[Tensor, "batch head query key"]
    ) -> Float[Tensor, "step head key"]:
        return pattern.transpose(1, 2)[self.batch.mask("predicting")]

    def attention(self, model: interp.Transformer) -> Float[Tensor, "step head key"]:
        """Of the model's last layer."""
        hook, n_heads = last_hook(model, "pattern"), len(last_heads(model))
        n_rows, size = self.batch.tokens.shape
        pattern = torch.zeros(n_rows, n_heads, size, size)
        for rows, part, captured in capture_chunks(model, self.batch, [hook]):
            width = part.tokens.shape[1]
            pattern[rows, :, :width, :width] = captured[hook][:, :n_heads].float()
        return self.of_pattern(pattern)

    def right(self, model: interp.Transformer) -> Bool[np.ndarray, " step"]:
        """Whether every feature is right under teacher forcing, and the label if there is one."""
        return ~wrong_steps(interp.evaluate_tokens(model, self.batch)).to_numpy()


def tasks_with_keys(suite: interp.Suite) -> list[str]:
    return [task.name for task in suite.tasks if task.keys is not None and not task.selects]


def last_heads(model: interp.Transformer) -> list[str]:
    return [name for name in heads(model) if name.startswith(f"L{model.cfg.n_layers - 1}H")]


def last_hook(model: interp.Transformer, name: str) -> str:
    return f"blocks.{model.cfg.n_layers - 1}.attn.hook_{name}"
