"""Score one pass against the two answers of a pair, where they part."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.evaluation.scores import item_fields
from interp.model.loss import is_scored
from interp.model.transformer import Transformer
from interp.tasks.pairs import parting_steps

ACCURACIES = ["base_accuracy", "source_accuracy"]
LOG_PROBS = ["base_log_prob", "source_log_prob", "log_prob_diff"]
PAIR_METRICS = ACCURACIES + LOG_PROBS


class DifferingSteps(NamedTuple):
    """The answer items at which a pair differs, and their scores in the order of PAIR_METRICS."""

    row: Int[Tensor, " item"]
    step: Int[Tensor, " item"]
    scores: Float[Tensor, "metric item"]


def differing_steps(
    model: Transformer,
    logits: Float[Tensor, "scored d_out"],
    base: Int[Tensor, "batch pos"],
    source: Int[Tensor, "batch pos"],
    at: str,
) -> DifferingSteps:
    """`at` is "first", for only the first such item of each row, or "every"."""
    vocab = model.suite.vocab
    fields = slice(len(item_fields(model)))
    scored = is_scored(vocab, base)
    differs = parting_steps(vocab, base, source, at)[scored]
    # From here on, a first axis of two holds the base's answer and then the source's.
    targets = torch.stack([base[:, 1:][scored], source[:, 1:][scored]])[:, differs]
    values, logits = vocab.decode(targets)[..., fields], logits[differs]

    right = (vocab.best_values(logits)[:, fields] == values).all(-1)
    log_probs = vocab.log_probs(logits.expand(2, -1, -1), targets)[..., fields].sum(-1)
    items_so_far = (scored & (base[:, 1:] >= vocab.first_item)).cumsum(1)
    return DifferingSteps(
        row=scored.nonzero()[differs, 0],
        step=items_so_far[scored][differs] - 1,
        scores=torch.cat([right, log_probs, log_probs.diff(dim=0)]).double(),
    )


def pair_scores(
    model: Transformer,
    logits: Float[Tensor, "scored d_out"],
    base: Int[Tensor, "batch pos"],
    source: Int[Tensor, "batch pos"],
    at: str,
) -> dict[str, Float[Tensor, " batch"]]:
    """Each row's means, or NaN if its answers do not differ. The log-probabilities keep a graph."""
    steps = differing_steps(model, logits, base, source, at)
    sums = steps.scores.new_zeros(len(PAIR_METRICS), len(base))
    sums = sums.index_add(1, steps.row, steps.scores)
    means = sums / torch.bincount(steps.row, minlength=len(base))
    return dict(zip(PAIR_METRICS, means, strict=True))
