"""HookedTransformer's helpers for text and single tokens. A suite takes the tokenizer's place."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.HookedRootModule import HookedRootModule

from interp.errors import InputError, check_choice
from interp.model import inputs
from interp.model.blueprint import require_unchanged
from interp.model.inputs import Input
from interp.tasks import PAD, text


class TokensMixin(HookedRootModule):
    """Between text, tokens and embeddings."""

    tokenizer = None

    def to_tokens(
        self,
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
        tokens = inputs.parse_texts(self.suite, input)
        return tokens.to(self.cfg.device) if move_to_device else tokens

    def to_str_tokens(
        self, input: Any, prepend_bos: bool | None = None, padding_side: str | None = None
    ) -> list[str] | list[list[str]]:
        """As in HookedTransformer, for ids, text or a `Batch`. Several rows give several lists."""
        inputs.check_text_options(input, prepend_bos, padding_side)
        is_single = isinstance(input, int | np.integer) or getattr(input, "ndim", None) == 0
        rows = inputs.as_tokens(self, torch.as_tensor(input)[None] if is_single else input)
        names = [self.suite.vocab.token_names(row.cpu()) for row in rows]
        is_list_of_rows = isinstance(input, list) and not isinstance(input[0], int)
        return names[0] if len(names) == 1 and not is_list_of_rows else names

    def to_string(self, tokens: Any) -> str | list[str]:
        """As in HookedTransformer, without the padding."""
        ids = inputs.check_ids(self.suite, tokens).cpu()
        if ids.ndim == 0:
            return self.to_single_str_token(int(ids))
        rows = [row[row != PAD] for row in inputs.check_rows(self.suite, ids)]
        texts = [", ".join(self.suite.vocab.token_names(row)) for row in rows]
        return texts[0] if ids.ndim == 1 else texts

    def to_single_token(self, string: str) -> int:
        """As in HookedTransformer, for a name such as "<eos>" or "red circle solid #3"."""
        return text.parse_token(self.suite, string)

    def to_single_str_token(self, int_token: int) -> str:
        """As in HookedTransformer: the name of one token."""
        ids = inputs.check_ids(self.suite, int_token).flatten().cpu()
        if len(ids) != 1:
            raise InputError(f"Pass one token id, not {len(ids)}. For several, use to_str_tokens.")
        return self.suite.vocab.token_names(ids)[0]

    def get_token_position(
        self,
        single_token: str | int | Tensor,
        input: Input,
        mode: str = "first",
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> int:
        """As in HookedTransformer: the first or last place of a token in one row."""
        check_choice("mode", mode, ["first", "last"])
        inputs.check_text_options(input, prepend_bos, padding_side)
        rows = inputs.as_tokens(self, input)
        if len(rows) != 1:
            raise InputError(f"Pass one row of tokens, not {len(rows)}.")
        token = int(inputs.as_ids(self, single_token))
        positions = (rows[0] == token).nonzero().flatten().tolist()
        if not positions:
            raise InputError(f"{self.to_single_str_token(token)!r} is not among these tokens.")
        return positions[0 if mode == "first" else -1]

    def tokens_to_residual_directions(self, tokens: Any) -> Float[Tensor, "*shape d_model"]:
        """As in HookedTransformer, but a token's direction is the sum of its units'."""
        require_unchanged(self, "A token's direction", ["unembed"])
        W_U = self.unembed.W_U
        return self.suite.vocab.multi_hot(inputs.as_ids(self, tokens)).to(W_U) @ W_U.T

    def input_to_embed(
        self,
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
        tokens = inputs.as_tokens(self, input, attention_mask)
        mask = inputs.check_attention_mask(attention_mask, tokens)
        stream = self(tokens, stop_at_layer=0, attention_mask=mask, past_kv_cache=past_kv_cache)
        return stream, tokens, None, mask
