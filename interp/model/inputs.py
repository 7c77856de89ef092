"""Check what a caller gives the model, and turn it into tokens."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.errors import InputError, check_type
from interp.model.blueprint import require_unchanged
from interp.model.hook_points import attached_edits
from interp.model.passes import Pass, current_pass
from interp.model.sites import check_is_ours
from interp.tasks import PAD, Batch, Suite, text
from interp.tasks.batch import check_compatible
from interp.tasks.rules import check_rules
from interp.tasks.sequences import read_each

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

Lists = Batch | str | Sequence[str]
Input = Tensor | np.ndarray | Lists


def check_model(model: "Transformer") -> None:
    check_is_ours(model)
    check_rules(model.suite, model.rules)


def check_batch(model: "Transformer", batch: Batch) -> None:
    check_model(model)
    check_type(batch, Batch, "a batch from model.suite.sample")
    check_compatible(batch, model.suite)


def check_batch_to_run(model: "Transformer", batch: Batch) -> None:
    """For a batch whose rows are about to be numbered, and run in chunks."""
    check_batch(model, batch)
    for _, attached in attached_edits(model):
        if attached.tokens is not None:
            attached.tokens.check_batch(batch)


def is_text(input: object) -> bool:
    if isinstance(input, Sequence) and not isinstance(input, str):
        return all(isinstance(row, str) for row in input)
    return isinstance(input, str)


def as_batch(model: "Transformer", batch: Any, one_each: bool = False) -> Batch:
    """A checked batch. A text that names no task goes under all, which `one_each` refuses."""
    check_model(model)
    if is_text(batch):
        texts = [batch] if isinstance(batch, str) else batch
        if one_each:
            read_each(partial(text.parse_prompt, model.suite), texts)
        return model.suite.parse(texts)
    check_batch(model, batch)
    return batch


def parse_texts(suite: Suite, input: str | Sequence[str]) -> Int[Tensor, "batch pos"]:
    texts = [input] if isinstance(input, str) else list(input)
    if not texts or not is_text(texts):
        raise InputError("Pass a tensor of token ids, or text.")
    rows = read_each(partial(text.parse_tokens, suite), texts)
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def check_ids(suite: Suite, ids: Any) -> Int[Tensor, "*shape"]:
    """Token ids of any shape, from a tensor, an array, a list or a number."""
    try:
        tokens = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        kind = type(ids).__name__
        raise InputError(f"Pass a tensor of token ids, or text, not this {kind}.") from None
    suite.vocab.check(tokens)
    return tokens.long()


def as_ids(model: "Transformer", tokens: Any) -> Int[Tensor, "*shape"]:
    """From ids, or from one token's name."""
    ids = model.to_single_token(tokens) if isinstance(tokens, str) else tokens
    return check_ids(model.suite, ids).to(model.cfg.device)


def check_rows(suite: Suite, ids: Any) -> Int[Tensor, "batch pos"]:
    tokens = check_ids(suite, ids)
    if tokens.ndim not in (1, 2):
        raise InputError(f"Tokens are [batch, pos], not of shape {tuple(tokens.shape)}.")
    return tokens if tokens.ndim == 2 else tokens[None]


def check_padding(
    tokens: Int[Tensor, "batch pos"], attention_mask: Bool[Tensor, "batch pos"] | None
) -> None:
    """Padding that a real token could attend to would pass for a token."""
    is_real = tokens != PAD
    visible_padding = ~is_real if attention_mask is None else ~is_real & attention_mask
    if (is_real & (visible_padding.cumsum(1) > 0)).any():
        raise InputError(
            "A real token follows padding (id 0). Pad on the right. Only a plain call of the model "
            "takes other padding, with an attention_mask that hides it."
        )


def check_attention_mask(mask: Any, like: Tensor) -> Bool[Tensor, "batch pos"] | None:
    """`like` is the tokens or the stream that the mask goes with."""
    if mask is None:
        return None
    mask = torch.atleast_2d(torch.as_tensor(mask, device=like.device))
    if mask.shape != like.shape[:2] or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            f"attention_mask needs a 0 or a 1 for each token, so shape {tuple(like.shape[:2])}. "
            f"It has shape {tuple(mask.shape)}, and values from {mask.min()} to {mask.max()}."
        )
    return mask.bool()


def check_text_options(input: object, prepend_bos: bool | None, padding_side: str | None) -> None:
    """As in HookedTransformer, these say how text is read. Tokens are taken as they are."""
    if prepend_bos and is_text(input):
        raise InputError("There is no BOS token to prepend. Leave prepend_bos false.")
    if padding_side not in (None, "right"):
        raise InputError(
            "Rows are padded on the right, where roles expect it. To run tokens that you have "
            "padded on the left, pass attention_mask to the model."
        )


def as_tokens(
    model: "Transformer", input: Input, attention_mask: Any = None
) -> Int[Tensor, "batch pos"]:
    """Whatever the model accepts, as checked tokens on its device."""
    if isinstance(input, Batch):
        check_batch(model, input)
        input = input.tokens
    ids = model.to_tokens(input) if is_text(input) else input
    tokens = check_rows(model.suite, ids).to(model.cfg.device)
    check_padding(tokens, check_attention_mask(attention_mask, tokens))
    return tokens


def pass_over_tokens(model: "Transformer", input: Input, attention_mask: Any) -> Pass:
    tokens, outer = as_tokens(model, input, attention_mask), current_pass()
    # The library says in this way which rows it has given to a forward of the user's.
    rows = outer.rows if outer.tokens is input else None
    return Pass(model.suite, tokens, rows, attention_mask=_mask(model, attention_mask, tokens))


def pass_over_stream(
    model: "Transformer", stream: Any, tokens: Tensor | None, attention_mask: Any
) -> tuple[Float[Tensor, "batch pos d_model"], Pass]:
    if not (isinstance(stream, Tensor) and stream.shape[2:] == (model.cfg.d_model,)):
        raise InputError("With start_at_layer, pass the residual stream: [batch, pos, d_model].")
    tokens = None if tokens is None else as_tokens(model, tokens, attention_mask)
    if tokens is not None and tokens.shape != stream.shape[:2]:
        raise InputError(
            f"Tokens of shape {tuple(tokens.shape)} do not go with a stream of shape "
            f"{tuple(stream.shape)}. Pass the tokens that it came from."
        )
    mask = _mask(model, attention_mask, stream)
    # A copy, so that a hook's edit in place does not reach the caller's tensor.
    return stream.clone(), Pass(model.suite, tokens, attention_mask=mask)


def _mask(
    model: "Transformer", attention_mask: Any, like: Tensor
) -> Bool[Tensor, "batch pos"] | None:
    if attention_mask is not None:
        require_unchanged(model, "attention_mask", ["attn"])
    return check_attention_mask(attention_mask, like)


def without_hidden(
    tokens: Int[Tensor, "batch pos"], attention_mask: Bool[Tensor, "batch pos"] | None
) -> Int[Tensor, "batch pos"]:
    return tokens if attention_mask is None else tokens.masked_fill(~attention_mask, PAD)
