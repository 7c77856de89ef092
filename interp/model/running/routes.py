"""The one place that decides how a model is run.

`forward` is the truth. A faster route is taken only where it is known to give the same result.
"""

from enum import Enum, auto
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.model.hook_points import StepwiseEdit, attached_edits, has_user_hooks, reaching
from interp.model.loss import is_scored
from interp.model.network import Network
from interp.model.passes import Pass, running
from interp.model.running.packed import packed_logits, packed_stream
from interp.tasks import Suite

# Teacher-forced logits, for scores or a loss; decoding against a known answer; decoding with none;
# and activations.
Job = Literal["score", "rollout", "generate", "record"]

_PACKED_TOLERANCE = 1e-3
# Where each model last passed the comparison, which costs as much as scoring a small batch.
_AGREED: WeakKeyDictionary[Network, tuple[str, torch.dtype]] = WeakKeyDictionary()


class Route(Enum):
    """From the fastest to the plainest."""

    # As CHUNKED, with `packed_logits` for teacher forcing.
    PACKED = auto()
    # The model's own layers on chunks of rows, with the key-value cache and the answer as a draft.
    CHUNKED = auto()
    # As CHUNKED, with no draft.
    STEPWISE = auto()
    # `model(tokens)` on the growing prefixes of rows of one size.
    PREFIXES = auto()
    # `model(tokens)` on the whole batch, in its order and with its padding.
    WHOLE = auto()

    @property
    def calls_forward(self) -> bool:
        return self in (Route.PREFIXES, Route.WHOLE)


def choose_route(model: Network, job: Job) -> Route:
    """The fastest route that gives `forward`'s result, for this model as it is just now."""
    model.check_config()
    if has_user_hooks(model):  # they may index rows or positions
        return Route.WHOLE
    changes = model.changes()
    if any(change.code for change in changes):  # which may read padding, or later positions
        return Route.PREFIXES if job in ("rollout", "generate") else Route.WHOLE
    edits = [attached.edit for _, attached in attached_edits(model)]
    if job == "generate" or any(isinstance(edit, StepwiseEdit) for edit in edits):
        return Route.STEPWISE
    if job == "record" or edits or changes:
        return Route.CHUNKED
    if not (model.cfg.output_projection or all(block.attn.concatenates for block in model.blocks)):
        return Route.CHUNKED
    return Route.PACKED if _packed_agrees(model) else Route.CHUNKED


def forward_logits(
    model: Network, tokens: Int[Tensor, "batch pos"], rows: Int[np.ndarray, " batch"] | None = None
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
    model: Network,
    route: Route,
    tokens: Int[Tensor, "batch pos"],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Float[Tensor, "scored d_out"]:
    """Teacher-forced logits where `is_scored`. For `Route.PACKED`, sort the rows by size."""
    if route is Route.PACKED:
        return packed_logits(model, tokens)
    if route.calls_forward:
        return forward_logits(model, tokens, rows)[:, :-1][is_scored(model.suite.vocab, tokens)]
    return model.unembed(answer_stream(model, route, tokens, rows))


def answer_stream(
    model: Network,
    route: Route,
    tokens: Int[Tensor, "batch pos"],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Float[Tensor, "scored d_model"]:
    """What the unembedding reads to give `answer_logits`, in a model whose code is stock."""
    if route is Route.PACKED:
        stream, n_scored = packed_stream(model, tokens)
        return stream[:n_scored]
    stream = model.run(Pass(model.suite, tokens, rows))
    return stream[:, :-1][is_scored(model.suite.vocab, tokens)]


def example_row(suite: Suite) -> Int[Tensor, "1 pos"]:
    """A short row of the right form to try a model on. It needs no task's rule."""
    vocab = suite.vocab
    items = torch.linspace(vocab.first_item, vocab.size - 1, 3, dtype=torch.float64).long().tolist()
    prompt = [1] * suite.task_tokens + [*items, vocab.eos]
    return torch.tensor([prompt + prompt])


@torch.no_grad()
def _packed_agrees(model: Network) -> bool:
    """The packed pass is a second copy of the model, so it has to show that it is the same one.

    This catches what no look at the modules can, such as a patched function of torch's.
    """
    conditions = (model.cfg.device, model.cfg.dtype)
    if _AGREED.get(model) == conditions:
        return True
    tokens = example_row(model.suite).to(model.cfg.device)
    with torch.autocast(tokens.device.type, enabled=False):
        truth = answer_logits(model, Route.CHUNKED, tokens)
        error = (packed_logits(model, tokens) - truth).abs().max()
    agrees = bool(error <= _PACKED_TOLERANCE * truth.abs().max())
    if agrees:
        _AGREED[model] = conditions
    return agrees
