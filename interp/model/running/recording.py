"""Read activations, keeping only those that were asked for."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError
from interp.model.hook_names import layer_of, positions_first
from interp.model.hook_points import never_reached
from interp.model.network import Network, check_batch
from interp.model.passes import Pass
from interp.model.running.chunks import split_batch
from interp.model.running.routes import choose_route, forward_logits
from interp.model.watching import Reader, refusing_edits_of_padding
from interp.tasks import PAD, Batch

Recorded = dict[str, Tensor]


def trace(
    model: Network,
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[str],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Recorded:
    """Copies of what these hooks pass on, after every edit, from one pass. They keep its graph."""
    names, tokens = list(dict.fromkeys(hooks)), tokens.to(model.cfg.device)
    route, recorded = choose_route(model, "record"), Recorded()

    def keep(name: str, point: object, inputs: object, activation: Tensor) -> None:
        if name in recorded:
            raise InputError(
                f"This model's forward pass reaches {name} twice. Choose another site."
            )
        recorded[name] = activation.clone()

    model.refresh_hook_points()
    with ExitStack() as stack:
        if route.calls_forward:
            stack.enter_context(refusing_edits_of_padding(model, tokens))
        for name in model.hook_dict.keys() & names:
            stack.enter_context(model.hook_dict[name].register_forward_hook(Reader(keep, name)))
        if route.calls_forward:
            forward_logits(model, tokens, rows)
        else:
            to_the_end = any(name.startswith("ln_final.") for name in names)
            layers = slice(None if to_the_end else 1 + max(map(layer_of, names)))
            model.run(Pass(model.suite, tokens, rows), layers=layers)
    for name in names:
        if name not in recorded:
            raise never_reached(name)
    return recorded


@torch.no_grad()
def record(
    model: Network,
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[str],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Recorded:
    """`trace` for an analysis: without a graph, and `checked`."""
    return checked(trace(model, tokens, hooks, rows), tokens)


def checked(recorded: Recorded, tokens: Int[Tensor, "batch pos"]) -> Recorded:
    """In float32 or better, and free of NaN."""
    for name, activation in recorded.items():
        _check_finite(name, activation, tokens)
    return {name: widened(activation) for name, activation in recorded.items()}


def record_chunks(
    model: Network, batch: Batch, hooks: Iterable[str], said: Int[Tensor, "batch pos"] | None = None
) -> Iterator[tuple[Int[np.ndarray, " row"], Batch, Recorded]]:
    """Row numbers, those rows, and their activations on the CPU: teacher-forced, or on `said`."""
    check_batch(model, batch)
    names = list(hooks)
    for rows, part in split_batch(choose_route(model, "record"), batch):
        tokens = part.tokens if said is None else said[rows, : part.tokens.shape[1]]
        recorded = record(model, tokens, names, rows)
        yield rows, part, {name: activation.cpu() for name, activation in recorded.items()}


def widened(values: Tensor) -> Tensor:
    """In float32 or better. NumPy has no bfloat16, and sums in it are coarse."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _check_finite(hook: str, activation: Tensor, tokens: Int[Tensor, "batch pos"]) -> None:
    """A mean would leave NaN out, and an argmax would pass it off as an answer."""
    if activation.sum().isfinite():
        return
    values = positions_first(hook, activation)[(tokens != PAD).to(activation.device)]
    is_masked = values.isneginf() & hook.endswith("hook_attn_scores")
    if not (values.isfinite() | is_masked).all():
        raise InputError(f"{hook} holds NaN or infinity. Check the model's weights and hooks.")
