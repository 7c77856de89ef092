"""`model.generate`, and how it chooses a token: greedily, or by a draw from each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.HookedRootModule import HookedRootModule

from interp import limits
from interp.errors import InputError, check_choice
from interp.model import inputs
from interp.model.hook_points import attached_edits
from interp.model.inputs import Input, check_batch
from interp.model.running.decoding import Choose, Decoder
from interp.model.running.routes import TOKENS_PER_DECODING, choose_route
from interp.seeds import stream
from interp.tasks import PAD, Batch, Suite

if TYPE_CHECKING:
    from interp.model.transformer import Transformer


class GenerationMixin(HookedRootModule):
    """Autoregressive decoding."""

    def generate(
        self,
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
            max_new_tokens: By default a row may grow by as much as its prompt takes.
            stop_at_eos: End a row when it emits EOS.
            eos_token_id: One or more tokens that end a row, in place of EOS.
            do_sample: Draw each field of a token (each feature, its label and its kind) from that
                field's softmax. On by default if `top_k`, `top_p` or a `temperature` is given.
            top_k: Draw from the likeliest `top_k` values of each field.
            top_p: Draw from the fewest of those values that hold this much probability.
            temperature: Divides the logits before a draw. 0 is greedy.
            freq_penalty: Must be 0, because a right answer repeats tokens of its prompt.
            seed: Decides the draws. By default it is drawn from torch's global generator.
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
            raise InputError(
                "freq_penalty does not apply: a right answer repeats tokens of its prompt."
            )
        sampling = _sampling(do_sample, seed, temperature, top_k, top_p)
        stops = _stops(self, stop_at_eos, eos_token_id)
        prompts = _prompts(self, input)
        ends = _ends(self, prompts, max_new_tokens)
        for _, attached in attached_edits(self):
            if attached.tokens is not None:
                attached.tokens.check_generation(len(prompts), int(ends.max()))
        route = choose_route(self, "generate")
        _check_size(self, not (route.chunked and use_past_kv_cache), ends)

        tokens = F.pad(prompts, (0, int(ends.max()) - prompts.shape[1]))
        decoder = Decoder(self, route, stops, use_past_kv_cache, padded)
        for rows in route.chunks(ends.cpu().numpy(), TOKENS_PER_DECODING):
            choose = sampling.for_rows(self.suite, rows) if sampling else greedy(self.suite)
            part = tokens[rows, : int(ends[rows].max())]
            decoder.fill(part, ends[rows], rows, choose)
            tokens[rows, : part.shape[1]] = part

        if return_type == "tokens" or (return_type == "input" and not inputs.is_text(input)):
            return tokens
        return self.to_string(tokens[0] if isinstance(input, str) else tokens)


def greedy(suite: Suite) -> Choose:
    return lambda logits, at: suite.best_tokens(logits)


@dataclass(frozen=True)
class Sampling:
    """Each field has its own softmax, so `top_k` and `top_p` apply within each."""

    seed: int
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < np.inf):
            raise InputError(f"Sampling needs a temperature above 0, not {self.temperature!r}.")
        if self.top_k is not None:
            limits.check_whole("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def for_rows(self, suite: Suite, rows: Int[np.ndarray, " batch"]) -> Choose:
        """Each row has a random stream of its own, so chunks change nothing."""
        streams = [stream(self.seed, "generate", int(row)) for row in rows]

        def choose(logits: Float[Tensor, "batch d_out"], at: Tensor) -> Int[Tensor, " batch"]:
            fields = suite.split_logits(logits).values()
            allowed = torch.cat([self._truncated(field) for field in fields], dim=-1)
            # The argmax of logits with Gumbel noise is a draw from their softmax.
            noise = np.stack([rng.gumbel(0, self.temperature, logits.shape[1]) for rng in streams])
            return suite.best_tokens(allowed + torch.from_numpy(noise).to(logits))

        return choose

    def _truncated(self, logits: Float[Tensor, "batch value"]) -> Float[Tensor, "batch value"]:
        """`top_p` is measured among the values that `top_k` leaves."""
        ranked, order = logits.sort(dim=-1, descending=True, stable=True)
        if self.top_k is not None:
            ranked[:, self.top_k :] = -torch.inf
        if self.top_p is not None:
            probabilities = (ranked / self.temperature).softmax(-1)
            ranked[probabilities.cumsum(-1) - probabilities >= self.top_p] = -torch.inf
        return ranked.gather(-1, order.argsort(-1))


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
    if seed is None:  # as in HookedTransformer, torch.manual_seed then decides
        seed = int(torch.randint(2**62, (), device="cpu"))
    return Sampling(seed, 1.0 if temperature is None else temperature, top_k, top_p)


def _stops(
    model: "Transformer", stop_at_eos: bool, eos_token_id: int | Sequence[int] | None
) -> list[int]:
    ids = model.suite.vocab.eos if eos_token_id is None else eos_token_id
    return inputs.check_ids(model.suite, ids).flatten().tolist() if stop_at_eos else []


def _prompts(model: "Transformer", input: Input) -> Int[Tensor, "batch pos"]:
    if isinstance(input, Batch):
        check_batch(model, input)
        model.suite.vocab.check_batch_size(len(input), int(input.lengths.max()))
        input = input.prompts
    prompts = inputs.as_tokens(model, input)
    if (prompts[:, 0] == PAD).any():
        raise InputError("Generation needs a token in every row.")
    return prompts


def _ends(
    model: "Transformer", prompts: Int[Tensor, "batch pos"], max_new_tokens: int | None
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


def _check_size(model: "Transformer", has_whole_passes: bool, ends: Int[Tensor, " batch"]) -> None:
    """Each position keeps its keys, values and logits, and a whole pass its attention too."""
    cfg, longest = model.cfg, int(ends.max())
    width = 2 * cfg.n_layers * cfg.d_model + cfg.d_vocab_out
    size = longest * width
    if has_whole_passes:
        size = len(ends) * longest * (width + cfg.n_heads * longest)
    size = max(size, len(ends) * longest * cfg.d_model)
    limits.check_size("The generated activations", size, limits.STORED_VALUES, "Generate fewer.")
