"""HookedTransformer's helpers for text and single tokens. A suite takes the tokenizer's place."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError, check_choice
from interp.network import inputs
from interp.network.inputs import Input
from interp.network.network import Network, require_stock
from interp.tasks import PAD, text


class TokenHelpers(Network):
    tokenizer = None

    def to_str_tokens(
        self, input: Any, prepend_bos: bool | None = None, padding_side: str | None = None
    ) -> list[str] | list[list[str]]:
        """Name each token.

        Args:
            input: Token ids, text or a `Batch`.
            prepend_bos: Must be false for text, because there is no BOS token.
            padding_side: Must be "right".

        Returns:
            A list of names for one row, and a list of lists for several.
        """
        inputs.check_text_options(input, prepend_bos, padding_side)
        is_single = isinstance(input, int | np.integer) or getattr(input, "ndim", None) == 0
        rows = self.as_tokens(torch.as_tensor(input)[None] if is_single else input)
        names = [text.token_names(self.suite, row.cpu()) for row in rows]
        is_list_of_rows = isinstance(input, list) and not isinstance(input[0], int)
        return names[0] if len(names) == 1 and not is_list_of_rows else names

    def to_string(self, tokens: Any) -> str | list[str]:
        """Write tokens as text, without their padding.

        Args:
            tokens: One id, one row or several rows.

        Returns:
            A text for one token or row, and a list of texts for several rows.
        """
        ids = inputs.check_ids(self.suite, tokens).cpu()
        if ids.ndim == 0:
            return self.to_single_str_token(int(ids))
        rows = [row[row != PAD] for row in inputs.check_rows(self.suite, ids)]
        texts = [", ".join(text.token_names(self.suite, row)) for row in rows]
        return texts[0] if ids.ndim == 1 else texts

    def to_single_token(self, string: str) -> int:
        """Look up one token's id.

        Args:
            string: Its name, such as `"<eos>"` or `"red circle solid #3"`.

        Returns:
            The id.

        Raises:
            InputError: If the text names no token.
        """
        return text.parse_token(self.suite, string)

    def to_single_str_token(self, int_token: int) -> str:
        """Look up one token's name.

        Args:
            int_token: Its id.

        Returns:
            The name.

        Raises:
            InputError: For several ids, or one that the suite does not have.
        """
        ids = inputs.check_ids(self.suite, int_token).flatten().cpu()
        if len(ids) != 1:
            raise InputError(f"Pass one token id, not {len(ids)}. For several, use to_str_tokens.")
        return text.token_names(self.suite, ids)[0]

    def get_token_position(
        self,
        single_token: str | int | Tensor,
        input: Input,
        mode: str = "first",
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> int:
        """Find a token in one row.

        Args:
            single_token: Its name or id.
            input: One row of text or tokens.
            mode: Its "first" or its "last" occurrence.
            prepend_bos: Must be false for text, because there is no BOS token.
            padding_side: Must be "right".

        Returns:
            The position.

        Raises:
            InputError: If there are several rows, or the token is not there.
        """
        check_choice("mode", mode, ["first", "last"])
        inputs.check_text_options(input, prepend_bos, padding_side)
        rows = self.as_tokens(input)
        if len(rows) != 1:
            raise InputError(f"Pass one row of tokens, not {len(rows)}.")
        token = int(self._ids(single_token))
        positions = (rows[0] == token).nonzero().flatten().tolist()
        if not positions:
            raise InputError(f"{self.to_single_str_token(token)!r} is not among these tokens.")
        return positions[0 if mode == "first" else -1]

    def tokens_to_residual_directions(self, tokens: Any) -> Float[Tensor, "*shape d_model"]:
        """The direction in the stream that raises each token's logits.

        Args:
            tokens: Names or ids, of any shape.

        Returns:
            The sum of the unembedding directions of each token's units: [*shape, d_model].

        Raises:
            InputError: If the unembedding's code was changed.
        """
        require_stock(self, "A token's direction", ["unembed"])
        W_U = self.unembed.W_U
        return self.suite.vocab.multi_hot(self._ids(tokens)).to(W_U) @ W_U.T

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
        """Run the embeddings alone, as in HookedTransformer.

        Args:
            input: Token ids, text or a `Batch`.
            prepend_bos: Must be false for text, because there is no BOS token.
            padding_side: Must be "right".
            attention_mask: [batch, pos], with 0 for each token that no query may attend to.
            past_kv_cache: Must be None.

        Returns:
            The stream before layer 0, the tokens, None (no shortformer embedding) and the mask.
        """
        inputs.check_text_options(input, prepend_bos, padding_side)
        tokens = self.as_tokens(input, attention_mask)
        mask = inputs.check_attention_mask(attention_mask, tokens)
        stream = self(tokens, stop_at_layer=0, attention_mask=mask, past_kv_cache=past_kv_cache)
        return stream, tokens, None, mask

    def _ids(self, tokens: Any) -> Int[Tensor, "*shape"]:
        ids = self.to_single_token(tokens) if isinstance(tokens, str) else tokens
        return inputs.check_ids(self.suite, ids).to(self.cfg.device)
