"""Capture activations for an analysis: like `run_with_cache`, on the fastest route."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError
from interp.model.hook_points import never_reached
from interp.model.inputs import check_batch_to_run
from interp.model.passes import Pass
from interp.model.running.routes import choose_route, forward_logits
from interp.model.sites import layer_of, positions_first
from interp.model.user_hooks import Reader, refusing_edits_of_padding
from interp.tasks import PAD, Batch

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

Captured = dict[str, Tensor]


def capture_with_graph(
    model: "Transformer",
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[str],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Captured:
    """Copies of what these hooks pass on, after every edit, from one pass."""
    names, tokens = list(dict.fromkeys(hooks)), tokens.to(model.cfg.device)
    route, captured = choose_route(model, "capture"), Captured()

    def keep(name: str, point: object, inputs: object, activation: Tensor) -> None:
        if name in captured:
            raise InputError(
                f"This model's forward pass reaches {name} twice. Choose another site."
            )
        captured[name] = activation.clone()

    model._refresh_hook_points()
    with ExitStack() as stack:
        if not route.chunked:
            stack.enter_context(refusing_edits_of_padding(model, tokens))
        for name in model.hook_dict.keys() & names:
            stack.enter_context(model.hook_dict[name].register_forward_hook(Reader(keep, name)))
        if not route.chunked:
            forward_logits(model, tokens, rows)
        else:
            to_the_end = any(name.startswith("ln_final.") for name in names)
            layers = slice(None if to_the_end else 1 + max(map(layer_of, names)))
            model._run(Pass(model.suite, tokens, rows), layers=layers)
    for name in names:
        if name not in captured:
            raise never_reached(name)
    return captured


@torch.no_grad()
def capture(
    model: "Transformer",
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[str],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Captured:
    """Activations for an analysis: without a graph, and `checked`."""
    return checked(capture_with_graph(model, tokens, hooks, rows), tokens)


def checked(captured: Captured, tokens: Int[Tensor, "batch pos"]) -> Captured:
    """In float32 or better, and free of NaN."""
    for name, activation in captured.items():
        _check_finite(name, activation, tokens)
    return {name: widened(activation) for name, activation in captured.items()}


def capture_chunks(
    model: "Transformer",
    batch: Batch,
    hooks: Iterable[str],
    generated: Int[Tensor, "batch pos"] | None = None,
) -> Iterator[tuple[Int[np.ndarray, " row"], Batch, Captured]]:
    """Row numbers, those rows, and their activations on the CPU, on `generated` tokens if given."""
    check_batch_to_run(model, batch)
    names = list(hooks)
    for rows, part in choose_route(model, "capture").split(batch):
        tokens = part.tokens
        if generated is not None:  # where tasks select, a model's own answer may be the longer
            longest = int((generated[rows] != PAD).sum(1).max())
            tokens = generated[rows, : max(longest, tokens.shape[1])]
        captured = capture(model, tokens, names, rows)
        yield rows, part, {name: activation.cpu() for name, activation in captured.items()}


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
