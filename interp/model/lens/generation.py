"""`model.generate`."""

import secrets
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from interp import limits
from interp.errors import InputError, check_choice
from interp.model import inputs
from interp.model.inputs import Input
from interp.model.network import Network, check_batch
from interp.model.running.chunks import TOKENS_PER_DECODING, chunks
from interp.model.running.decoding import Decoder
from interp.model.running.routes import choose_route
from interp.model.running.sampling import Sampling, greedy
from interp.tasks import PAD, Batch


def generate(
    model: Network,
    input: Input,
    max_new_tokens: int | None = None,
    *,
    stop_at_eos: bool = True,
    eos_token_id: int | Sequence[int] | None = None,
    do_sample: bool | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    temperature: float | None = None,
    freq_penalty: float = 0.0,
    seed: int | None = None,
    use_past_kv_cache: bool = True,
    padded: bool = False,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    return_type: str = "input",
    verbose: bool = False,
) -> Any:
    """Continue each prompt, greedily unless you ask for a draw.

    Args:
        input: Token ids padded on the right, text, or a `Batch`, which stands for its prompts.
        max_new_tokens: By default a row may grow by as much as a right answer takes.
        stop_at_eos: End a row when it emits EOS.
        eos_token_id: One or more tokens that end a row, in place of EOS.
        do_sample: Draw each field of a token (each feature, its label and its kind) from that
            field's softmax. By default, it is on if `top_k`, `top_p` or a `temperature` is given.
        top_k: Draw from the likeliest `top_k` values of each field.
        top_p: Draw from the fewest of those values that hold this much probability.
        temperature: Divides the logits before a draw. 0 is greedy.
        freq_penalty: Must be 0, because a right answer repeats every token of its prompt.
        seed: Decides the draws. Without one, each call draws afresh.
        use_past_kv_cache: Use the key-value cache where it cannot change the result.
        padded: Show your hooks the final shape, with padding where nothing is generated yet. By
            default they see the growing prefix, as in HookedTransformer.
        prepend_bos: Must be false for text, because there is no BOS token.
        padding_side: Must be "right".
        return_type: "tokens", "str", or "input" for text from text and tokens from the rest.
        verbose: Accepted for HookedTransformer's sake. There is no progress bar.

    Returns:
        The prompts with what follows them: [batch, pos] padded on the right, or text.

    Raises:
        InputError: For a bad argument, for logits that hold NaN, or for a hook that changes
            only a row's padding, as one on position -1 does in a shorter prompt.
    """
    inputs.check_text_options(input, prepend_bos, padding_side)
    check_choice("return_type", return_type, ["input", "tokens", "str"])
    if freq_penalty:
        raise InputError("freq_penalty does not apply: a right answer repeats its whole prompt.")
    sampling = _sampling(do_sample, seed, temperature, top_k, top_p)
    stops = _stops(model, stop_at_eos, eos_token_id)
    prompts = _prompts(model, input)
    ends = _ends(model, prompts, max_new_tokens)
    route = choose_route(model, "generate")
    _check_size(model, route.calls_forward or not use_past_kv_cache, ends)

    tokens = F.pad(prompts, (0, int(ends.max()) - prompts.shape[1]))
    decoder = Decoder(model, route, stops, use_past_kv_cache, padded)
    for rows in chunks(route, ends.cpu().numpy(), TOKENS_PER_DECODING):
        choose = sampling.for_rows(model.suite, rows) if sampling else greedy(model.suite)
        part = tokens[rows, : int(ends[rows].max())]
        decoder.fill(part, ends[rows], rows, choose)
        tokens[rows, : part.shape[1]] = part

    if return_type == "tokens" or (return_type == "input" and not inputs.is_text(input)):
        return tokens
    return model.to_string(tokens[0] if isinstance(input, str) else tokens)


def _sampling(
    do_sample: bool | None,
    seed: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
) -> Sampling | None:
    truncates = top_k is not None or top_p is not None
    if do_sample is None:
        do_sample = truncates or temperature is not None
    if temperature == 0 or not (do_sample or truncates or temperature not in (None, 1)):
        return None
    if not do_sample:
        raise InputError("With do_sample=False, temperature, top_k and top_p do nothing. Drop one.")
    seed = secrets.randbits(64) if seed is None else seed
    return Sampling(seed, 1.0 if temperature is None else temperature, top_k, top_p)


def _stops(
    model: Network, stop_at_eos: bool, eos_token_id: int | Sequence[int] | None
) -> list[int]:
    ids = model.suite.vocab.eos if eos_token_id is None else eos_token_id
    return inputs.check_ids(model.suite, ids).flatten().tolist() if stop_at_eos else []


def _prompts(model: Network, input: Input) -> Int[Tensor, "batch pos"]:
    if isinstance(input, Batch):
        check_batch(model, input)
        model.suite.vocab.check_batch_size(len(input), int(input.lengths.max()))
        input = input.prompts
    prompts = model.as_tokens(input)
    if (prompts[:, 0] == PAD).any():
        raise InputError("Generation needs a token in every row.")
    return prompts


def _ends(
    model: Network, prompts: Int[Tensor, "batch pos"], max_new_tokens: int | None
) -> Int[Tensor, " batch"]:
    """The size to which each row may grow."""
    sizes = torch.count_nonzero(prompts != PAD, dim=1)
    if max_new_tokens is None:
        return sizes + model.suite.vocab.answer_size(sizes)
    count = limits.check_whole("max_new_tokens", max_new_tokens)
    limits.check_size(
        "The new tokens", len(prompts) * count, limits.BATCH_TOKENS, "Generate fewer."
    )
    return sizes + count


def _check_size(model: Network, has_whole_passes: bool, ends: Int[Tensor, " batch"]) -> None:
    """Each position keeps its keys, values and logits, and a whole pass its attention too."""
    cfg, longest = model.cfg, int(ends.max())
    width = 2 * cfg.n_layers * cfg.d_model + cfg.d_vocab_out
    size = longest * width
    if has_whole_passes:
        size = len(ends) * longest * (width + cfg.n_heads * longest)
    size = max(size, len(ends) * longest * cfg.d_model)
    limits.check_size("The generated activations", size, limits.STORED_VALUES, "Generate fewer.")
