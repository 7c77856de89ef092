"""The one place that decides how a model is run.

`forward` is the truth. A faster route is taken only where it is known to give the same result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int, Integer
from torch import Tensor

from interp.allocator import reuse_freed_memory
from interp.errors import InputError
from interp.model.hook_points import attached_edits, has_user_hooks, reaching
from interp.model.loss import is_scored
from interp.model.passes import Pass, running
from interp.model.running.packed import PACKED_FIELDS, packed_logits, packed_stream
from interp.tasks import Batch, Suite

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

# Teacher-forced logits, for scores or a loss; decoding against a known answer; decoding with none;
# and activations.
Job = Literal["score", "rollout", "generate", "capture"]

# Small enough to stay in the processor's cache, large enough to hide Python's overhead.
TOKENS_PER_PASS = 8_192
# A decoding step computes one position a row, so it pays to take more rows than a full pass does.
TOKENS_PER_DECODING = 32_768
# Drafts settle most rows, so this many leave about enough for one decoding.
TOKENS_PER_DRAFT = 131_072

_PACKED_TOLERANCE = 1e-3
# Where each model last passed the comparison, which costs as much as scoring a small batch.
_AGREED: WeakKeyDictionary["Transformer", tuple[str, torch.dtype]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Route:
    """The shortcuts that a job may take. With none, it calls `model(tokens)` on the whole batch.

    Attributes:
        unpadded: Call the model on rows of one size at a time, and only on their prefix so far.
        chunked: Run the stock layers on chunks of rows, and decode with the key-value cache.
        drafted: Decode with the true answer as a draft, as in speculative decoding.
        packed: Use `packed_logits` for teacher forcing.
    """

    unpadded: bool = False
    chunked: bool = False
    drafted: bool = False
    packed: bool = False

    def chunks(
        self,
        sizes: Integer[np.ndarray, " batch"],
        tokens: int,
        lengths: Integer[np.ndarray, " batch"] | int = 0,
    ) -> Iterator[Int[np.ndarray, " row"]]:
        """The rows that run together, by their `sizes`. A chunk has about `tokens`, sorted.

        Rows of one size can differ in where their prompts end, which `lengths` tells apart.
        """
        shapes = sizes.astype(int) * (np.max(lengths) + 1) + lengths
        if self.chunked:
            reuse_freed_memory()
            order = np.argsort(shapes, kind="stable")
            # The longest go first, so that later chunks fit in memory that is already allocated.
            end = len(order)
            while end > 0:
                n_rows = max(1, tokens // int(sizes[order[end - 1]]))
                start = max(0, end - n_rows)
                yield order[start:end]
                end = start
        elif self.unpadded:
            yield from (np.flatnonzero(shapes == shape) for shape in np.unique(shapes))
        else:
            yield np.arange(len(sizes))

    def split(
        self, batch: Batch, tokens: int = TOKENS_PER_PASS
    ) -> Iterator[tuple[Int[np.ndarray, " row"], Batch]]:
        """`chunks` of a batch, with their row numbers. The whole batch's tokens are never built."""
        for rows in self.chunks(batch.row_sizes, tokens, batch.lengths):
            yield rows, batch[rows]


def choose_route(model: "Transformer", job: Job) -> Route:
    """The fastest route that gives `forward`'s result, for this model as it is just now."""
    model.check_config()
    if has_user_hooks(model):  # they may index rows or positions
        return Route()
    changes = model.changes()
    if any(change.code for change in changes):  # which may read padding, or later positions
        return Route(unpadded=job in ("rollout", "generate"))
    edits = [attached for _, attached in attached_edits(model)]
    may_draft = job != "generate" and not any(edit.is_stepwise for edit in edits)
    may_pack = job in ("score", "rollout") and not (edits or changes) and _packed_agrees(model)
    return Route(chunked=True, drafted=may_draft, packed=may_pack)


def forward_logits(
    model: "Transformer",
    tokens: Int[Tensor, "batch pos"],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Float[Tensor, "batch pos d_out"]:
    """`model(tokens)`, for these `rows` of the caller's batch."""
    with running(Pass(model.suite, tokens, rows)), reaching(model.hook_dict.values()):
        logits = model(tokens)
    expected = (*tokens.shape, model.suite.vocab.n_units)
    if not isinstance(logits, Tensor) or logits.shape != expected:
        given = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"model(tokens) must give logits of shape {expected}, not {given}.")
    return logits


def answer_logits(
    model: "Transformer",
    route: Route,
    tokens: Int[Tensor, "batch pos"],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Float[Tensor, "scored d_out"]:
    """Teacher-forced logits where `is_scored`. For a packed route, sort the rows by size."""
    if route.packed:
        return packed_logits(model, tokens)
    if not route.chunked:
        return forward_logits(model, tokens, rows)[:, :-1][is_scored(model.suite.vocab, tokens)]
    return model.unembed(answer_stream(model, route, tokens, rows))


def answer_stream(
    model: "Transformer",
    route: Route,
    tokens: Int[Tensor, "batch pos"],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Float[Tensor, "scored d_model"]:
    """What the unembedding reads to give `answer_logits`, in a model whose code is stock."""
    if route.packed:
        stream, n_scored = packed_stream(model, tokens)
        return stream[:n_scored]
    stream = model._run(Pass(model.suite, tokens, rows))
    return stream[:, :-1][is_scored(model.suite.vocab, tokens)]


def example_row(suite: Suite) -> Int[Tensor, "1 pos"]:
    """A short row of the right form to try a model on. It needs no task's rule."""
    vocab = suite.vocab
    items = torch.linspace(vocab.first_item, vocab.size - 1, 3, dtype=torch.float64).long().tolist()
    task_token = [1] if suite.task_tokens else []
    prompt = [*task_token, *items, vocab.eos]
    return torch.tensor([prompt + prompt])


@torch.no_grad()
def _packed_agrees(model: "Transformer") -> bool:
    """The packed pass is a second copy of the model, so it has to show that it is the same one.

    This catches what no look at the modules can, such as a patched function of torch's.
    """
    # The comparison would miss an option that matters only once the weights have grown.
    if model.architecture.model_dump(exclude=PACKED_FIELDS, exclude_defaults=True):
        return False
    if not (model.cfg.output_projection or all(block.attn.concatenates for block in model.blocks)):
        return False
    placement = (model.cfg.device, model.cfg.dtype)
    if _AGREED.get(model) == placement:
        return True
    tokens = example_row(model.suite).to(model.cfg.device)
    with torch.autocast(tokens.device.type, enabled=False):
        truth = answer_logits(model, Route(chunked=True), tokens)
        error = (packed_logits(model, tokens) - truth).abs().max()
    agrees = bool(error <= _PACKED_TOLERANCE * truth.abs().max())
    if agrees:
        _AGREED[model] = placement
    return agrees
