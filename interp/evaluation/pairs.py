"""Score one pass against the two answers of a pair, where they part."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.model.loss import is_scored
from interp.model.transformer import Transformer
from interp.tasks.pairs import parting_steps, score_both

ACCURACIES = ["base_accuracy", "source_accuracy"]
LOG_PROBS = ["base_log_prob", "source_log_prob", "log_prob_diff"]
PAIR_METRICS = ACCURACIES + LOG_PROBS


class DifferingSteps(NamedTuple):
    """The steps at which a pair differs, and their scores in the order of PAIR_METRICS."""

    row: Int[Tensor, " item"]
    step: Int[Tensor, " item"]
    scores: Float[Tensor, "metric item"]


def differing_steps(
    model: Transformer,
    logits: Float[Tensor, "scored d_out"],
    base: Int[Tensor, "batch pos"],
    source: Int[Tensor, "batch source_pos"],
    at: str,
) -> DifferingSteps:
    """`at` is "first", for only the first such step of each row, or "every"."""
    vocab = model.suite.vocab
    scored = is_scored(vocab, base)
    differs, targets = parting_steps(vocab, base, source, at)
    right, log_probs = score_both(vocab, logits[differs[scored]], targets)
    steps_so_far = (scored & (base[:, 1:] >= vocab.eos)).cumsum(1)
    return DifferingSteps(
        row=differs.nonzero()[:, 0],
        step=steps_so_far[differs] - 1,
        scores=torch.cat([right, log_probs, log_probs.diff(dim=0)]).double(),
    )


def pair_scores(
    model: Transformer,
    logits: Float[Tensor, "scored d_out"],
    base: Int[Tensor, "batch pos"],
    source: Int[Tensor, "batch source_pos"],
    at: str,
) -> dict[str, Float[Tensor, " batch"]]:
    """Each row's means, or NaN if its answers do not differ. The log-probabilities keep a graph."""
    steps = differing_steps(model, logits, base, source, at)
    sums = steps.scores.new_zeros(len(PAIR_METRICS), len(base))
    sums = sums.index_add(1, steps.row, steps.scores)
    means = sums / torch.bincount(steps.row, minlength=len(base))
    return dict(zip(PAIR_METRICS, means, strict=True))
