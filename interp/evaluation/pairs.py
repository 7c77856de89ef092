"""Score one pass against the two answers of a pair, at the items where they differ."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.evaluation.scores import item_fields
from interp.model import Transformer
from interp.network.loss import is_scored

ACCURACIES = ["base_accuracy", "source_accuracy"]
LOG_PROBS = ["base_log_prob", "source_log_prob", "log_prob_diff"]
PAIR_METRICS = ACCURACIES + LOG_PROBS


def pair_scores(
    model: Transformer,
    logits: Float[Tensor, "scored d_out"],
    base: Int[Tensor, "batch pos"],
    source: Int[Tensor, "batch pos"],
) -> dict[str, Float[Tensor, " batch"]]:
    """Each row's means, or NaN if its answers do not differ. The log-probabilities keep a graph."""
    vocab = model.suite.vocab
    fields = slice(len(item_fields(model)))
    scored = is_scored(vocab, base)
    # From here on, a first axis of two holds the base's answer and then the source's.
    targets = torch.stack([base[:, 1:][scored], source[:, 1:][scored]])
    values = vocab.decode(targets)[..., fields]
    differs = (values[0] != values[1]).any(1)
    row_of_token = scored.nonzero()[differs, 0]
    targets, values, logits = targets[:, differs], values[:, differs], logits[differs]

    right = (vocab.best_values(logits)[:, fields] == values).all(-1)
    log_probs = vocab.log_probs(logits.expand(2, -1, -1), targets)[..., fields].sum(-1)
    by_token = torch.cat([right, log_probs, log_probs.diff(dim=0)]).double()
    sums = by_token.new_zeros(len(PAIR_METRICS), len(base)).index_add(1, row_of_token, by_token)
    means = sums / torch.bincount(row_of_token, minlength=len(base))
    return dict(zip(PAIR_METRICS, means, strict=True))
