"""Cross-entropy on the predictions made from the first EOS onward."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.vocabulary import PAD, Vocabulary


def is_scored(vocab: Vocabulary, tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos-1"]:
    """Where the next token belongs to the answer."""
    is_real = tokens != PAD
    has_seen_eos = (tokens[:, :-1] == vocab.eos).cumsum(1) > 0
    return has_seen_eos & is_real[:, :-1] & is_real[:, 1:]


def loss_weights(
    vocab: Vocabulary, tokens: Int[Tensor, "batch pos"], special: float = 1.0
) -> Float[Tensor, "batch pos-1"]:
    """A row's items share a weight of one. Its task token and its EOS each have `special`."""
    scored = is_scored(vocab, tokens)
    if not scored.any(1).all():
        raise InputError("A loss needs an answer after the first EOS. Pass batch.tokens.")
    is_item = scored & (tokens[:, 1:] >= vocab.first_item)
    return torch.where(is_item, 1 / is_item.sum(1, keepdim=True), scored * special) / len(tokens)


def token_losses(
    vocab: Vocabulary, logits: Float[Tensor, "*shape d_out"], targets: Int[Tensor, "*shape"]
) -> Float[Tensor, "*shape"]:
    """The mean cross-entropy of the features, plus that of the label and that of the kind."""
    log_probs = vocab.log_probs(logits, targets)
    return -log_probs[..., :-2].mean(-1) - log_probs[..., -2:].sum(-1)
