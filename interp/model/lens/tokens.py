"""HookedTransformer's helpers for text and single tokens. A suite takes the tokenizer's place."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError, check_choice
from interp.model import inputs
from interp.model.inputs import Input
from interp.model.network import Network, require_unchanged
from interp.tasks import PAD, text


def to_tokens(
    model: Network,
    input: Any,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    move_to_device: bool = True,
    truncate: bool = True,
) -> Int[Tensor, "batch pos"]:
    """As in HookedTransformer, for a prompt such as "copy: red circle solid, blue star dotted".

    Text that holds `<eos>` is read token by token, in the form that `to_string` writes. Nothing
    is truncated, because no position is too late for this model.
    """
    inputs.check_text_options(input, prepend_bos, padding_side)
    tokens = inputs.parse_texts(model.suite, input)
    return tokens.to(model.cfg.device) if move_to_device else tokens


def to_str_tokens(
    model: Network, input: Any, prepend_bos: bool | None = None, padding_side: str | None = None
) -> list[str] | list[list[str]]:
    """As in HookedTransformer, for ids, text or a `Batch`. Several rows give several lists."""
    inputs.check_text_options(input, prepend_bos, padding_side)
    is_single = isinstance(input, int | np.integer) or getattr(input, "ndim", None) == 0
    rows = model.as_tokens(torch.as_tensor(input)[None] if is_single else input)
    names = [model.suite.vocab.token_names(row.cpu()) for row in rows]
    is_list_of_rows = isinstance(input, list) and not isinstance(input[0], int)
    return names[0] if len(names) == 1 and not is_list_of_rows else names


def to_string(model: Network, tokens: Any) -> str | list[str]:
    """As in HookedTransformer, without the padding."""
    ids = inputs.check_ids(model.suite, tokens).cpu()
    if ids.ndim == 0:
        return model.to_single_str_token(int(ids))
    rows = [row[row != PAD] for row in inputs.check_rows(model.suite, ids)]
    texts = [", ".join(model.suite.vocab.token_names(row)) for row in rows]
    return texts[0] if ids.ndim == 1 else texts


def to_single_token(model: Network, string: str) -> int:
    """As in HookedTransformer, for a name such as "<eos>" or "red circle solid #3"."""
    return text.parse_token(model.suite, string)


def to_single_str_token(model: Network, int_token: int) -> str:
    """As in HookedTransformer: the name of one token."""
    ids = inputs.check_ids(model.suite, int_token).flatten().cpu()
    if len(ids) != 1:
        raise InputError(f"Pass one token id, not {len(ids)}. For several, use to_str_tokens.")
    return model.suite.vocab.token_names(ids)[0]


def get_token_position(
    model: Network,
    single_token: str | int | Tensor,
    input: Input,
    mode: str = "first",
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
) -> int:
    """As in HookedTransformer: the first or last place of a token in one row."""
    check_choice("mode", mode, ["first", "last"])
    inputs.check_text_options(input, prepend_bos, padding_side)
    rows = model.as_tokens(input)
    if len(rows) != 1:
        raise InputError(f"Pass one row of tokens, not {len(rows)}.")
    token = int(_ids(model, single_token))
    positions = (rows[0] == token).nonzero().flatten().tolist()
    if not positions:
        raise InputError(f"{model.to_single_str_token(token)!r} is not among these tokens.")
    return positions[0 if mode == "first" else -1]


def tokens_to_residual_directions(model: Network, tokens: Any) -> Float[Tensor, "*shape d_model"]:
    """As in HookedTransformer, but a token's direction is the sum of its units'."""
    require_unchanged(model, "A token's direction", ["unembed"])
    W_U = model.unembed.W_U
    return model.suite.vocab.multi_hot(_ids(model, tokens)).to(W_U) @ W_U.T


def input_to_embed(
    model: Network,
    input: Input,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    attention_mask: Tensor | None = None,
    past_kv_cache: None = None,
) -> tuple[
    Float[Tensor, "batch pos d_model"],
    Int[Tensor, "batch pos"],
    None,
    Bool[Tensor, "batch pos"] | None,
]:
    """As in HookedTransformer: the stream before layer 0, the tokens, None and the mask."""
    inputs.check_text_options(input, prepend_bos, padding_side)
    tokens = model.as_tokens(input, attention_mask)
    mask = inputs.check_attention_mask(attention_mask, tokens)
    stream = model(tokens, stop_at_layer=0, attention_mask=mask, past_kv_cache=past_kv_cache)
    return stream, tokens, None, mask


def _ids(model: Network, tokens: Any) -> Int[Tensor, "*shape"]:
    ids = model.to_single_token(tokens) if isinstance(tokens, str) else tokens
    return inputs.check_ids(model.suite, ids).to(model.cfg.device)
