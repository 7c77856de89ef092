"""Decoding, a position at a time, with a key-value cache where hooks allow one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp import limits
from interp.errors import InputError
from interp.model.passes import Memory, Pass, chunks, has_foreign_hooks
from interp.seeds import stream
from interp.tasks import PAD, Batch

if TYPE_CHECKING:
    from interp.model.transformer import Input, Transformer

# A decoding step computes one position a row, so it pays to take more rows than a full pass does.
TOKENS_PER_CHUNK = 32_768

Noise = Callable[[], Float[Tensor, "batch d_out"]]


def generate(
    model: Transformer,
    input: Input,
    max_new_tokens: int | None = None,
    *,
    stop_at_eos: bool = True,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int = 0,
    use_past_kv_cache: bool = True,
    verbose: bool = False,
) -> Any:
    """Continue each prompt, greedily unless `do_sample`. Text gives text, and the rest tokens.

    Rows are padded on the right, coming in and going out. A batch stands for its prompts.
    By default a row may grow by its own size, which is what a right answer takes.
    """
    prompts = model.as_tokens(input)
    if isinstance(input, Batch):
        prompts = model.as_tokens(input.prompts)
    sizes = (prompts != PAD).sum(1)
    if not sizes.all() or (do_sample and not temperature > 0):
        raise InputError("Generation needs a token in every row, and a temperature above 0.")
    budget = (
        sizes if max_new_tokens is None else limits.check_whole("max_new_tokens", max_new_tokens)
    )
    ends = sizes + budget
    width = int(ends.max())
    size = len(prompts) * width * model.cfg.d_model
    limits.check_size("The generated activations", size, limits.STORED_VALUES, "Generate fewer.")

    tokens = F.pad(prompts, (0, width - prompts.shape[1]))
    for rows in chunks(model, ends.cpu().numpy(), TOKENS_PER_CHUNK):
        noise = _gumbel(model, rows, seed, temperature) if do_sample else None
        part = tokens[rows, : int(ends[rows].max())]
        decode(model, part, ends[rows], rows, None, noise, stop_at_eos, use_past_kv_cache)
        tokens[rows, : part.shape[1]] = part
    if isinstance(input, Tensor | Batch):
        return tokens
    return model.to_string(tokens[0] if isinstance(input, str) else tokens)


@torch.no_grad()
def decode(
    model: Transformer,
    tokens: Int[Tensor, "batch pos"],
    ends: Int[Tensor, " batch"],
    rows: Int[np.ndarray, " batch"],
    kinds: Int[Tensor, "batch pos"] | None = None,
    noise: Noise | None = None,
    stop_at_eos: bool = True,
    cached: bool = True,
) -> Float[Tensor, "batch pos d_out"]:
    """Fill the padding of `tokens` in place, up to `ends`, and return the logits that chose it.

    `kinds` forces the kind of token at each position. Logits are NaN where nothing was chosen.
    """
    vocab, every = model.suite.vocab, torch.arange(len(tokens), device=tokens.device)
    history = model.W_U.new_full((*tokens.shape, vocab.n_units), torch.nan)
    at = (tokens != PAD).sum(1) - 1
    active = at + 1 < ends
    memory = Memory(tokens.shape[1]) if cached and not has_foreign_hooks(model) else None
    if memory:
        memory.positions = torch.arange(int(at.max()) + 1).to(at).expand(len(tokens), -1)
    current = partial(Pass, model.suite, tokens, rows, memory)

    while active.any():
        resid = model.run(current())
        logits = model.unembed(resid[:, 0] if resid.shape[1] == 1 else resid[every, at])
        values = vocab.best_values(logits if noise is None else logits + noise())
        if kinds is not None:
            values[:, -1] = kinds[every, (at + 1).clamp(max=tokens.shape[1] - 1)]
        chosen = vocab.encode(values)

        history[active, at[active]] = check_logits(logits[active])
        at = at + active
        tokens[active, at[active]] = chosen[active]
        active &= (at + 1 < ends) & ~((chosen == vocab.eos) & stop_at_eos)
        if memory:
            memory.positions = at[:, None]
    return history


def check_logits(logits: Float[Tensor, "*shape d_out"]) -> Float[Tensor, "*shape d_out"]:
    """An argmax over NaN would pass for an answer."""
    if logits.isnan().any():
        raise InputError("The model's logits hold NaN. Check its weights, and the hooks on it.")
    return logits


def _gumbel(
    model: Transformer, rows: Int[np.ndarray, " batch"], seed: int, temperature: float
) -> Noise:
    """Noise whose argmax samples. Each row has its own stream, so chunks change nothing."""
    streams = [stream(seed, "generate", int(row)) for row in rows]

    def draw() -> Float[Tensor, "batch d_out"]:
        noise = np.stack([rng.gumbel(0, temperature, model.cfg.d_vocab_out) for rng in streams])
        return torch.from_numpy(noise).to(model.W_U)

    return draw
