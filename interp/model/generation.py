"""`model.generate`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from interp import limits
from interp.errors import InputError, check_choice
from interp.execution.chunks import TOKENS_PER_DECODING, chunks
from interp.execution.decoding import Decoder
from interp.execution.routes import Route, choose_route
from interp.execution.sampling import Sampling, greedy
from interp.model.token_helpers import TokenHelpers
from interp.network import inputs
from interp.network.inputs import Input
from interp.network.network import check_batch
from interp.tasks import PAD, Batch


def generate(
    model: TokenHelpers,
    input: Input,
    max_new_tokens: int | None = None,
    *,
    stop_at_eos: bool = True,
    eos_token_id: int | Sequence[int] | None = None,
    do_sample: bool = False,
    top_k: int | None = None,
    top_p: float | None = None,
    temperature: float = 1.0,
    freq_penalty: float = 0.0,
    seed: int | None = None,
    use_past_kv_cache: bool = True,
    padded: bool = True,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    return_type: str = "input",
    verbose: bool = False,
) -> Any:
    """Continue each prompt, greedily unless `do_sample`.

    Args:
        input: Token ids padded on the right, text, or a `Batch`, which stands for its prompts.
        max_new_tokens: By default a row may grow by as much as a right answer takes.
        stop_at_eos: End a row when it emits EOS.
        eos_token_id: One or more tokens that end a row, in place of EOS.
        do_sample: Draw each field of a token (each feature, its label and its kind) from that
            field's softmax.
        top_k: Draw from the likeliest `top_k` values of each field.
        top_p: Draw from the fewest of those values that hold this much probability.
        temperature: Divides the logits before a draw.
        freq_penalty: Must be 0, because a right answer repeats every token of its prompt.
        seed: Decides the draws. Without one they are those of seed 0, with a warning.
        use_past_kv_cache: Use the key-value cache where it cannot change the result.
        padded: What your hooks see: the final shape, with padding where nothing is generated yet,
            or else the growing prefix, as in HookedTransformer.
        prepend_bos: Must be false for text, because there is no BOS token.
        padding_side: Must be "right".
        return_type: "tokens", "str", or "input" for text from text and tokens from the rest.
        verbose: Accepted for HookedTransformer's sake. There is no progress bar.

    Returns:
        The prompts with what follows them: [batch, pos] padded on the right, or text.

    Raises:
        InputError: For a bad argument, for logits that hold NaN, or for `padded=False` with hooks
            and prompts of several sizes.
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
    if route is Route.WHOLE and not padded and ends.min() != ends.max():
        raise InputError(
            "With padded=False every prompt needs the same size, or position -1 would be padding "
            "in the shorter ones. Generate from the prompts of each size in turn."
        )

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
    do_sample: bool, seed: int | None, temperature: float, top_k: int | None, top_p: float | None
) -> Sampling | None:
    if do_sample:
        sampling = Sampling(0 if seed is None else seed, temperature, top_k, top_p)
        if seed is None:
            message = "Without seed=, every call draws the same sample. Pass a new seed for each."
            warnings.warn(message, stacklevel=3)
        return sampling
    if temperature not in (0, 1) or top_k is not None or top_p is not None:
        message = "generate is greedy, so temperature, top_k and top_p need do_sample=True."
        warnings.warn(message, stacklevel=3)
    return None


def _stops(
    model: TokenHelpers, stop_at_eos: bool, eos_token_id: int | Sequence[int] | None
) -> list[int]:
    ids = model.suite.vocab.eos if eos_token_id is None else eos_token_id
    return inputs.check_ids(model.suite, ids).flatten().tolist() if stop_at_eos else []


def _prompts(model: TokenHelpers, input: Input) -> Int[Tensor, "batch pos"]:
    if isinstance(input, Batch):
        check_batch(model, input)
        input = input.prompts
    prompts = model.as_tokens(input)
    if (prompts[:, 0] == PAD).any():
        raise InputError("Generation needs a token in every row.")
    return prompts


def _ends(
    model: TokenHelpers, prompts: Int[Tensor, "batch pos"], max_new_tokens: int | None
) -> Int[Tensor, " batch"]:
    """The size to which each row may grow."""
    sizes = torch.count_nonzero(prompts != PAD, dim=1)
    if max_new_tokens is None:
        ends = sizes + model.suite.answer_size(sizes)
    else:
        ends = sizes + limits.check_whole("max_new_tokens", max_new_tokens)
    size = len(prompts) * int(ends.max()) * model.cfg.d_model
    limits.check_size("The generated activations", size, limits.STORED_VALUES, "Generate fewer.")
    return ends
