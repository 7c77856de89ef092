"""The paper's model, with the surface of TransformerLens's HookedTransformer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from interp import limits
from interp.errors import InputError, check_choice
from interp.model import generation, uniform
from interp.model.architecture import Architecture, make_config
from interp.model.embedding import Embed, PosEmbed, Unembed
from interp.model.hookable import Hookable
from interp.model.layers import Block
from interp.model.loss import loss_weights, token_losses
from interp.model.passes import Pass, check_batch, has_foreign_hooks
from interp.seeds import torch_stream
from interp.tasks import PAD, Batch, Suite, text
from interp.tasks.checksums import rule_checksums

Input = Tensor | Batch | str | Sequence[str]


class Transformer(Hookable):
    """An untrained model. `interp.load` and `training.train` return trained ones.

    >>> model = Transformer(Suite(), Architecture(heads=[1, 4]), seed=0)
    >>> logits, cache = model.run_with_cache(model.suite.sample(1, length=5).tokens)
    >>> cache["pattern", 1].shape
    torch.Size([6, 4, 14, 14])
    """

    def __init__(
        self, suite: Suite | None = None, architecture: Architecture | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.architecture = architecture = architecture or Architecture()
        self.suite = architecture.fit(suite or Suite())
        self.cfg = cfg = make_config(self.suite, architecture)
        self.padding_heads: list[str] = []
        self.notes: list[str] = []
        self.current_pass = Pass(self.suite, None)

        vocab, rng = self.suite.vocab, torch_stream(seed, "weights")
        size = 2 * vocab.n_units * cfg.d_model
        limits.check_size("The embeddings", size, limits.PARAMETERS, "Use a narrower model.")
        self.embed = Embed(vocab, cfg.d_model, rng)
        self.hook_embed = HookPoint()
        self.pos_embed = PosEmbed(vocab, cfg.d_model, rng, architecture.encoding == "sinusoidal")
        self.hook_pos_embed = HookPoint()
        blocks = [Block(cfg, n_heads, architecture.length_scaling, rng) for n_heads in cfg.heads]
        self.blocks: Any = nn.ModuleList(blocks)
        self.unembed = Unembed(vocab, cfg.d_model, rng)
        self.setup()

    def forward(
        self,
        input: Input,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        *,
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
        tokens: Int[Tensor, "batch pos"] | None = None,
    ) -> Any:
        """Logits, "loss", "both" or None. With `stop_at_layer`, the stream before that layer.

        With `start_at_layer`, `input` is the stream, and a loss or a role needs `tokens`.
        """
        check_choice("return_type", return_type, ["logits", "loss", "both", None])
        for layer in (start_at_layer, stop_at_layer):
            check_choice("layer", layer, [None, *range(-self.cfg.n_layers, self.cfg.n_layers + 1)])
        if start_at_layer is None:
            resid, this = None, Pass(self.suite, self.as_tokens(input))
        elif isinstance(input, Tensor) and input.shape[2:] == (self.cfg.d_model,):
            tokens = None if tokens is None else self.as_tokens(tokens)
            if tokens is not None and tokens.shape != input.shape[:2]:
                raise InputError(
                    f"Tokens of shape {tuple(tokens.shape)} do not go with a stream of shape "
                    f"{tuple(input.shape)}. Pass the tokens that it came from."
                )
            # A copy, so that a hook's edit in place does not reach the caller's tensor.
            resid, this = input.clone(), Pass(self.suite, tokens)
        else:
            raise InputError(
                "With start_at_layer, pass the residual stream: [batch, pos, d_model]."
            )

        resid = self.run(this, resid, slice(start_at_layer, stop_at_layer))
        if stop_at_layer is not None:
            return resid
        if return_type is None:
            return None
        logits = self.unembed(resid)
        if return_type == "logits":
            return logits
        loss = self.loss_fn(logits, this.known_tokens, loss_per_token)
        return loss if return_type == "loss" else (logits, loss)

    def run(
        self,
        this: Pass,
        resid: Float[Tensor, "batch pos d_model"] | None = None,
        layers: slice = slice(None),
    ) -> Float[Tensor, "batch pos d_model"]:
        """The stream after `layers`, for tokens that have been checked."""
        outer, self.current_pass = self.current_pass, this
        try:
            if resid is None:
                tokens = this.known_tokens
                tokens = tokens if this.memory is None else tokens.gather(1, this.memory.positions)
                units = self.suite.vocab.multi_hot(tokens).to(self.cfg.dtype)
                resid = self.hook_embed(units @ self.embed.by_unit())
                resid = resid + self.hook_pos_embed(units @ self.pos_embed.by_unit())
            for block in list(self.blocks)[layers]:
                resid = block(resid, this.memory)
            return resid
        finally:
            self.current_pass = outer

    def loss_fn(
        self,
        logits: Float[Tensor, "batch pos d_out"],
        tokens: Int[Tensor, "batch pos"],
        per_token: bool = False,
    ) -> Tensor:
        """The training loss, or each prediction's cross-entropy (0 where none is scored)."""
        tokens = tokens.to(logits.device)
        weights = loss_weights(self.suite.vocab, tokens)
        losses = token_losses(self.suite.vocab, logits[:, :-1], tokens[:, 1:])
        return losses * (weights > 0) if per_token else (losses * weights).sum()

    generate = generation.generate
    with_uniform_heads = uniform.with_uniform_heads

    def copy(self) -> Self:
        """A model with its own copy of these weights, and no hooks or interventions."""
        twin = type(self)(self.suite, self.architecture)
        if self.padding_heads:
            uniform.pad_heads(twin)
        twin.to(self.W_U).load_state_dict(self.state_dict())
        for block, original in zip(twin.blocks, self.blocks, strict=True):
            block.attn.W_O.copy_(original.attn.W_O)
        twin.cfg.__dict__.update(vars(self.cfg))
        twin.rules = self.rules
        return twin.train(self.training)

    @cached_property
    def rules(self) -> dict[str, str]:
        """A checksum for each task that is a function, as it was when this model first met it."""
        return rule_checksums(self.suite)

    def as_tokens(self, input: Input) -> Int[Tensor, "batch pos"]:
        """Whatever the model accepts, as checked tokens on its device."""
        if isinstance(input, Batch):
            check_batch(self, input)
            input = input.tokens
        tokens = input if isinstance(input, Tensor) else self.to_tokens(input)
        self.suite.vocab.check(tokens)
        if tokens.ndim not in (1, 2):
            raise InputError(f"Tokens are [batch, pos], not of shape {tuple(tokens.shape)}.")
        tokens = torch.atleast_2d(tokens).to(self.cfg.device, torch.long)
        if ((tokens[:, :-1] == PAD) & (tokens[:, 1:] != PAD)).any():
            raise InputError("A real token follows padding (id 0). Pad on the right only.")
        return tokens

    def to_tokens(
        self, input: str | Sequence[str], prepend_bos: bool | None = None, truncate: bool = True
    ) -> Int[Tensor, "batch pos"]:
        """The prompt for text such as "copy: red circle solid, blue square dotted".

        Text that holds <eos> is read token by token, in the form that `to_string` writes.
        """
        texts = [input] if isinstance(input, str) else list(input)
        if prepend_bos or not texts or not all(isinstance(each, str) for each in texts):
            raise InputError("Pass a tensor of token ids, or text. There is no BOS token.")
        rows = [text.parse_tokens(self.suite, each) for each in texts]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.cfg.device)

    def to_str_tokens(self, input: Input) -> list[str] | list[list[str]]:
        """Readable tokens: a list for one row, and a list of lists for several."""
        names = [text.token_names(self.suite, row.cpu()) for row in self.as_tokens(input)]
        return names[0] if len(names) == 1 and not isinstance(input, list) else names

    def to_string(self, tokens: Tensor) -> str | list[str]:
        rows = [row[row != PAD].cpu() for row in self.as_tokens(tokens)]
        texts = [", ".join(text.token_names(self.suite, row)) for row in rows]
        return texts[0] if tokens.ndim == 1 else texts

    def tokens_to_residual_directions(self, tokens: Any) -> Float[Tensor, "*shape d_model"]:
        """The sum of the unembedding directions of each token's units."""
        ids = text.parse_token(self.suite, tokens) if isinstance(tokens, str) else tokens
        ids = torch.as_tensor(ids, device=self.cfg.device)
        self.suite.vocab.check(ids)
        return self.suite.vocab.multi_hot(ids).to(self.W_U) @ self.W_U.T

    def all_head_labels(self) -> list[str]:
        counts = [block.attn.n_heads for block in self.blocks]
        return [f"L{layer}H{head}" for layer, count in enumerate(counts) for head in range(count)]

    @property
    def intervention(self) -> str:
        """What is being done to this model just now, in words."""
        return "; ".join(self.notes + ["your own hooks"] * has_foreign_hooks(self)) or "none"

    @property
    def unit_embeddings(self) -> Float[Tensor, "unit d_model"]:
        """A token's embedding is the sum of its units' rows. See `suite.vocab.unit_names`."""
        return self.embed.by_unit() + self.pos_embed.by_unit()

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        """`hook_embed` for every token id. It is built when asked for: edit `embed` instead."""
        size = self.cfg.d_vocab * (self.cfg.d_model + self.cfg.d_vocab_out)
        limits.check_size("W_E", size, limits.STORED_VALUES, "Use model.unit_embeddings.")
        ids = torch.arange(self.cfg.d_vocab, device=self.cfg.device)
        return self.suite.vocab.multi_hot(ids).to(self.W_U) @ self.embed.by_unit()

    @property
    def W_pos(self) -> Float[Tensor, "label d_model"]:
        """`hook_pos_embed` for every label."""
        return self.pos_embed.W_pos + self.pos_embed.b_pos

    # Stacked over layers, as copies. Smaller heads and missing ones are padded with zeros.
    W_Q = property(lambda self: self._stack("attn.W_Q"))
    W_K = property(lambda self: self._stack("attn.W_K"))
    W_V = property(lambda self: self._stack("attn.W_V"))
    W_O = property(lambda self: self._stack("attn.W_O"))
    W_in = property(lambda self: self._stack("mlp.W_in"))
    b_in = property(lambda self: self._stack("mlp.b_in"))
    W_out = property(lambda self: self._stack("mlp.W_out"))
    b_out = property(lambda self: self._stack("mlp.b_out"))
    QK = property(lambda self: FactoredMatrix(self.W_Q, self.W_K.mT))
    OV = property(lambda self: FactoredMatrix(self.W_V, self.W_O))
    W_U = property(lambda self: self.unembed.W_U)
    b_U = property(lambda self: self.unembed.b_U)

    def _stack(self, path: str) -> Tensor:
        part, name = path.split(".")
        weights = [getattr(getattr(block, part), name) for block in self.blocks]
        shape = [max(sizes) for sizes in zip(*(each.shape for each in weights), strict=True)]
        return torch.stack([uniform.pad_to(each, shape) for each in weights])

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        """Every `.to` and `.cuda` comes through here, so `cfg` stays true."""
        super()._apply(fn, recurse)
        self.cfg.device, self.cfg.dtype = str(self.W_U.device), self.W_U.dtype
        return self
