"""Aligned pairs of batches, for activation patching: equal lengths, and one difference a row."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.seeds import stream
from interp.tasks.batch import Batch, check_are_logits_of, check_compatible
from interp.tasks.held_out import held_out_mask
from interp.tasks.sequences import Sequences
from interp.tasks.vocabulary import NA, Vocabulary

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

Variants = Int[np.ndarray, "sequence item value"]


@dataclass(frozen=True)
class Pairs:
    """Two batches of equal lengths, row by row, for activation patching.

    `suite.pairs` makes them. With the clean prompts as `base` and the corrupted ones as `source`,
    a patch is noising, and the other way round it is denoising. The prompts line up. Where the
    answers differ in length, they are compared up to the shorter one's EOS, and a patch ends there.

    Attributes:
        base: What patching runs.
        source: Where its activations come from. Each batch holds its own true answer.
        change: What differs between them: "task", "label" or a feature.
    """

    base: Batch
    source: Batch
    change: str

    def __post_init__(self) -> None:
        for batch in (self.base, self.source):
            check_compatible(batch, self.base.suite)
        if not np.array_equal(self.base.lengths, self.source.lengths):
            raise InputError("The batches of a pair need equal lengths, row by row.")

    def log_probs(
        self, logits: Float[Tensor, "batch pos d_out"]
    ) -> tuple[Float[Tensor, " batch"], Float[Tensor, " batch"]]:
        """The log-probability of each answer's item, at the first step where the two part.

        Gradients flow through them. The second less the first is the logit difference. Where one
        answer ends and the other goes on, each is that of the whole token: EOS, or an item at all
        and that one.

        Args:
            logits: From `model(pairs.base.tokens)`, usually under a patch.

        Returns:
            `evaluate_pairs`'s `base_log_prob` and `source_log_prob`. They are NaN for a row whose
            answers are the same, so average them with `nanmean`.

        Raises:
            InputError: For logits of another shape.
        """
        check_are_logits_of(self.base, logits)
        vocab = self.base.suite.vocab
        parts, targets = parting_steps(vocab, self.base.tokens, self.source.tokens)
        parts, targets = parts.to(logits.device), targets.to(logits.device)
        log_probs = logits.new_full((2, len(logits)), torch.nan)
        log_probs[:, parts.any(1)] = score_both(vocab, logits[:, :-1][parts], targets)[1]
        return log_probs[0], log_probs[1]


def parting_steps(
    vocab: Vocabulary,
    base: Int[Tensor, "batch pos"],
    source: Int[Tensor, "batch source_pos"],
    at: str = "first",
) -> tuple[Bool[Tensor, "batch pos-1"], Int[Tensor, "2 step"]]:
    """Where the next item or EOS differs, and the base's and the source's next token there.

    `at` is "first", for only the first such position of each row, or "every".
    """
    following = torch.stack([base, F.pad(source, (0, base.shape[1] - source.shape[1]))])[..., 1:]
    is_in_answer = (base[:, :-1] == vocab.eos).cumsum(1) > 0
    differs = is_in_answer & (following >= vocab.eos).all(0) & (following[0] != following[1])
    if at == "first":
        differs &= differs.cumsum(1) == 1
    return differs, following[:, differs]


def score_both(
    vocab: Vocabulary, logits: Float[Tensor, "step d_out"], targets: Int[Tensor, "2 step"]
) -> tuple[Bool[Tensor, "2 step"], Float[Tensor, "2 step"]]:
    """Whether each target is predicted, and its log-probability. The kind counts if it differs."""
    values = vocab.decode(targets)
    counts = values != NA
    counts[..., -1] = values[0, :, -1] != values[1, :, -1]
    is_right = ((vocab.best_values(logits) == values) | ~counts).all(-1)
    log_probs = vocab.log_probs(logits.expand(2, -1, -1), targets).where(counts, 0.0)
    return is_right, log_probs[..., :-1].sum(-1) + log_probs[..., -1]


def make_pairs(batch: Batch, change: str, seed: int, to: int | None) -> Pairs:
    """The pairs of `Suite.pairs`. `to` is the number of the task to change to."""
    rng = stream(seed, "pairs")
    if change == "task":
        source = replace(batch, task=_other_tasks(batch, rng, to))
        _check_nothing_becomes_held_out(batch, source)
        return Pairs(batch, source, change)

    # A sequence gets the same change under each of its tasks.
    used, old = np.unique(batch.sequence), batch.sequences
    edited = old[used]
    if change == "label":
        _move_one_label(batch, edited, rng)
    else:
        _change_one_value(batch, edited, change, rng)
    new = Sequences(old.items.copy(), old.labels.copy(), old.lengths)
    new.items[used], new.labels[used] = edited.items, edited.labels
    return Pairs(batch, replace(batch, sequences=new), change)


def _other_tasks(batch: Batch, rng: np.random.Generator, to: int | None) -> Int[np.ndarray, " row"]:
    n_tasks = len(batch.suite.tasks)
    if n_tasks == 1:
        raise InputError("This suite has one task. Change a feature or a label instead.")
    if to is None:
        return (batch.task + rng.integers(1, n_tasks, len(batch))) % n_tasks
    if (batch.task == to).any():
        name = batch.suite.task_names[to]
        raise InputError(f"Some rows already have task {name!r}. Sample the batch without it.")
    return np.full(len(batch), to)


def _check_nothing_becomes_held_out(base: Batch, source: Batch) -> None:
    """A patch from such a row would measure the unfamiliar item as well as the task."""
    if not base.suite.held_out:
        return
    held_out, items = held_out_mask(base.suite), base.sequences.items[base.sequence]
    is_new = held_out[source.task[:, None], items] & ~held_out[base.task[:, None], items]
    if (is_new & base.sequences.is_real[base.sequence]).any():
        raise InputError(
            "Some rows hold an item that their new task holds out. Sample the batch under every "
            "task with split='shared', and select its rows. To compare the two on purpose, use "
            "interp.Pairs(base, source, 'task')."
        )


def _move_one_label(batch: Batch, edited: Sequences, rng: np.random.Generator) -> None:
    if batch.suite.labels == "none":
        raise InputError("This suite has no labels. Change a feature or the task instead.")
    if batch.suite.labels == "index":
        raise InputError("This suite labels items by position, so a label cannot change alone.")
    is_used = _labels_used(edited, batch.suite.n_labels)
    new = _pick(~is_used, rng, "uses every label. Sample shorter sequences")
    if batch.suite.labels == "shuffled":
        place = rng.integers(edited.lengths)
    else:
        # It replaces the label just below it or just above it, so that they still ascend.
        n_below = (is_used & (np.arange(is_used.shape[1]) < new[:, None])).sum(axis=1)
        place = (n_below - rng.integers(2, size=len(edited))).clip(0, edited.lengths - 1)
    edited.labels[np.arange(len(edited)), place] = new


def _labels_used(sequences: Sequences, n_labels: int) -> Bool[np.ndarray, "sequence label"]:
    is_used = np.zeros((len(sequences), n_labels), dtype=bool)
    rows, places = np.nonzero(sequences.is_real)
    is_used[rows, sequences.labels[rows, places]] = True
    return is_used


def _change_one_value(batch: Batch, edited: Sequences, name: str, rng: np.random.Generator) -> None:
    variants = _variants(batch.suite, edited, name)
    allowed = _is_new(batch.suite, edited, variants) & edited.is_real[..., None]
    if batch.suite.held_out:
        allowed &= ~_becomes_held_out(batch, edited, variants)
    choice = _pick(allowed.reshape(len(edited), -1), rng, f"has no item whose {name} can change")
    item, value = np.divmod(choice, variants.shape[-1])
    rows = np.arange(len(edited))
    edited.items[rows, item] = variants[rows, item, value]


def _variants(suite: "Suite", sequences: Sequences, name: str) -> Variants:
    """Each item, with each value of one feature in place of its own."""
    values = {key: value[..., None] for key, value in suite.feature_values(sequences.items).items()}
    values[name] = np.arange(suite.vocab.field_sizes[name])
    return np.ravel_multi_index(list(values.values()), suite.vocab.feature_sizes)


def _is_new(
    suite: "Suite", sequences: Sequences, variants: Variants
) -> Bool[np.ndarray, "sequence item value"]:
    """Whether a variant differs from its item or, without repeats, from all in its sequence."""
    if suite.repeats:
        return variants != sequences.items[..., None]
    # Each sequence gets numbers of its own, so that no table of the whole pool is needed.
    offsets = np.arange(len(sequences))[:, None] * suite.vocab.n_items
    present = (sequences.items + offsets)[sequences.is_real]
    return ~np.isin(variants + offsets[..., None], present)


def _becomes_held_out(
    batch: Batch, sequences: Sequences, variants: Variants
) -> Bool[np.ndarray, "sequence item value"]:
    """Whether any of a sequence's tasks holds a variant out, and trains on the item itself."""
    becomes_held_out = np.zeros(variants.shape, dtype=bool)
    for task in np.unique(batch.task):
        held_out = held_out_mask(batch.suite)[task]
        has_task = np.isin(np.unique(batch.sequence), batch.sequence[batch.task == task])
        under_task = held_out[variants] & ~held_out[sequences.items][..., None]
        becomes_held_out[has_task] |= under_task[has_task]
    return becomes_held_out


def _pick(
    allowed: Bool[np.ndarray, "sequence option"], rng: np.random.Generator, problem: str
) -> Int[np.ndarray, " sequence"]:
    """One allowed option for each sequence, at random."""
    if not allowed.any(axis=1).all():
        raise InputError(f"Cannot make a pair: a sequence {problem}.")
    return np.where(allowed, rng.random(allowed.shape), -1).argmax(axis=1)
