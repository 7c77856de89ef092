"""Repairs: small changes to one head, to see whether they mend one step of one row."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.interventions.replacing import name_of, take
from interp.model.hook_points import Edit, editing
from interp.model.passes import Pass
from interp.model.sites import Site
from interp.model.transformer import Transformer
from interp.tasks import NA, Batch
from interp.tasks.selection import USES_ANSWER

Scores = Float[Tensor, "row key"]


@dataclass(frozen=True, eq=False)
class Step:
    """One prediction under teacher forcing: of the task token, an answer item or EOS."""

    row: int
    number: int
    tokens: Int[Tensor, " key"]  # all that the model has read by then
    is_item: Bool[Tensor, " key"]
    is_task: Bool[Tensor, " key"]
    prompt_size: int
    wanted_token: int
    wanted_key: int  # where that item is in the input, or NA if no item is wanted
    has_labels: bool

    @classmethod
    def of(cls, model: Transformer, batch: Batch, row: int, number: int) -> "Step":
        part = batch[row]
        layout, tokens = part.layout, part.tokens[0]
        pos = step_positions(part)[number]
        read = tokens[: pos + 1]
        return cls(
            row=row,
            number=number,
            tokens=read,
            is_item=read >= batch.suite.vocab.first_item,
            is_task=read < batch.suite.vocab.eos,
            prompt_size=int(batch.suite.vocab.prompt_size(part.lengths[0])),
            wanted_token=int(tokens[pos + 1]),
            wanted_key=int(layout["next_pos"][0, pos]),
            has_labels=model.architecture.has_labels,
        )

    @property
    def pos(self) -> int:
        """The position that makes the prediction."""
        return len(self.tokens) - 1

    def matches_prefix(self, forward_pass: Pass) -> Bool[Tensor, "batch query"]:
        """Where a pass has this step's prompt, and has read no other tokens than this step has."""
        tokens = forward_pass.known_tokens.cpu()[:, : len(self.tokens)]
        vocab = forward_pass.suite.vocab
        is_same = vocab.decode(tokens) == vocab.decode(self.tokens[: tokens.shape[1]])
        if not self.has_labels:  # then a generated item's label is arbitrary, and is never read
            is_same[..., -2] = True
        agreed = is_same.all(-1).cumprod(1).sum(1, keepdim=True)
        return (agreed >= self.prompt_size) & (torch.tensor(forward_pass.positions) < agreed)


def step_positions(row: Batch) -> dict[int, int]:
    """The position that predicts each step: the task token at -1, the items from 0, then EOS."""
    first_item = row.suite.vocab.first_step(int(row.lengths[0]))
    steps = range(-1 if row.suite.task_tokens else 0, int(row.answer_lengths[0]) + 1)
    return {step: first_item + step for step in steps}


def silence(scores: Scores, step: Step) -> Scores:
    """It attends to nothing."""
    return torch.full_like(scores, -torch.inf)


def rest(scores: Scores, step: Step) -> Scores:
    """It attends to no item, only to task tokens and EOS."""
    return scores.masked_fill(step.is_item.to(scores.device), -torch.inf)


def remind(scores: Scores, step: Step) -> Scores:
    """It attends only to the task tokens."""
    return scores.masked_fill(~step.is_task.to(scores.device), -torch.inf)


def sharpen(scores: Scores, step: Step) -> Scores:
    """It attends only to the token that it scored highest."""
    return scores.masked_fill(scores < scores.amax(1, keepdim=True), -torch.inf)


def redirect(scores: Scores, step: Step) -> Scores:
    """The attention that it gave to items all goes to the wanted item."""
    redirected = rest(scores, step)
    redirected[:, step.wanted_key] = scores[:, step.is_item].logsumexp(1)
    return redirected


Rescoring = Callable[[Scores, Step], Scores]
_RESCORINGS: list[Rescoring] = [silence, rest, remind, sharpen, redirect]


@dataclass(frozen=True, eq=False)
class Repair:
    head: str
    name: str
    step: Step
    hook: str
    edit: Edit

    @property
    def uses_answer(self) -> bool:
        return self.name == "redirect"

    def on(self, model: Transformer) -> AbstractContextManager[None]:
        row = f"row {self.step.row} ({name_of(self.step.tokens)})"
        marked = f" ({USES_ANSWER})" if self.uses_answer else ""
        note = f"{self.name}{marked} {self.head} for step {self.step.number} of {row}"
        return editing(model, {self.hook: self.edit}, note, row_specific=True)


def attention_repairs(head: Site, step: Step) -> list[Repair]:
    """Each changes the head's attention scores at the step's position, and nowhere else."""

    def edit(rescoring: Rescoring, scores: Tensor, forward_pass: Pass) -> Tensor:
        applies = step.matches_prefix(forward_pass) & torch.tensor(
            forward_pass.positions == step.pos
        )
        if not applies.any():
            return scores
        rows, queries = applies.nonzero(as_tuple=True)
        index, edited = (rows, head.head, queries, slice(len(step.tokens))), scores.clone()
        edited[index] = rescoring(scores[index], step)
        return edited

    hook = f"blocks.{head.layer}.attn.hook_attn_scores"
    return [
        Repair(head.name, rescoring.__name__, step, hook, partial(edit, rescoring))
        for rescoring in _RESCORINGS
        if rescoring is not remind or step.is_task.any()
        if rescoring is not redirect or step.wanted_key != NA
    ]


def restore_repair(head: Site, step: Step, lost: Float[Tensor, "key d_model"]) -> Repair:
    """Activation patching from the healthy head, at every position up to the step's."""

    def edit(written: Tensor, forward_pass: Pass) -> Tensor:
        added = take(lost[None], np.zeros(len(written), dtype=int), forward_pass.positions)
        applies = step.matches_prefix(forward_pass)[..., None]
        return written + torch.where(applies, added, 0).to(written)

    return Repair(head.name, "restore", step, f"blocks.{head.layer}.hook_attn_out", edit)
