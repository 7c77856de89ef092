"""Run `pairs.base` with activations from `pairs.source`.

The source is always teacher-forced on its own answer, under the same edits and hooks as the base.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, check_type
from interp.interventions.replacing import (
    Units,
    Values,
    find_units,
    replacing,
    spread_over,
    take,
)
from interp.interventions.source_runs import SourceRunner, source_runners
from interp.interventions.subspaces import Subspace
from interp.model.hook_points import editing
from interp.model.inputs import check_batch
from interp.model.passes import Pass
from interp.model.running.capture import Captured
from interp.model.sites import (
    SiteNames,
    is_attention_map,
    positions_first,
    with_gap_weights,
)
from interp.model.transformer import Transformer
from interp.model.user_hooks import writing_hooks
from interp.tasks import PAD, Batch, Pairs, Roles, Selection, Where


def patch(
    model: Transformer,
    pairs: Pairs,
    sites: SiteNames,
    *,
    role: Roles = None,
    where: Where = None,
    units: Units = None,
    subspace: Any = None,
) -> AbstractContextManager[None]:
    """Activation patching: put the source's activations in place of the base's.

    The source runs under the other interventions and hooks that are on, but for other patches.
    Gradients reach what those hold, but not the model's weights.

    Args:
        model: The model to patch. Run it on `pairs.base`.
        pairs: From `model.suite.pairs`.
        sites: Heads ("L1H0"), MLPs ("L0MLP"), head inputs ("L1H0.q") or hooks' names.
        role: Patch only the positions with this role, or with any of several.
        where: Patch only base tokens that pass a test, such as `lambda token: token["step"] == 3`,
            or that are true in booleans of the shape of `batch.tokens`.
        units: Patch only these coordinates of each site, such as neurons of an MLP's `hook_post`.
        subspace: A direction, or a [width, rank] matrix of orthonormal columns. Only that part is
            patched. Gradients reach a subspace that requires them.

    Returns:
        A context manager, within which the patch is on.

    Raises:
        InputError: For an unknown site, unit or role, or if the model is then run on other rows.
    """
    if units is not None and subspace is not None:
        raise InputError("Pass units or a subspace, not both.")
    patched, tokens = find_units(model, sites, units), Selection.of(model.suite, role, where)
    if subspace is None:
        patched = with_gap_weights(model, patched)
    check_pairs(model, pairs)
    runner = SourceRunner(model, [site.hook for site in patched], pairs.source)
    values = from_source(runner, pairs)
    note = patch_note(pairs, tokens.describe(site.label for site in patched))
    patching = partial(editing, model, runner=runner, row_specific=True, tokens=tokens)
    if subspace is None:
        return patching(replacing(patched, tokens, values), note)
    part = Subspace(subspace)
    edits = replacing(patched, tokens, part.within(values))
    return patching(edits, lambda: f"{note}, in {part.name()}")


def patch_note(pairs: Pairs, patched: str) -> str:
    """What results call a patch."""
    tasks = pairs.source.rows["task"].unique()
    if pairs.change == "task" and len(tasks) == 1:
        return f"patch {patched} from a source under {tasks[0]}"
    return f"patch {patched} from a source with another {pairs.change}"


def check_pairs(model: Transformer, pairs: Pairs) -> None:
    check_type(pairs, Pairs, "pairs from model.suite.pairs")
    check_batch(model, pairs.base)


def check_is_patched_from(model: Transformer, pairs: Pairs) -> None:
    """Pairs that share a base would otherwise pass for each other."""
    sources = [runner.source for runner in source_runners(model) if runner.source is not None]
    if sources and not any(_starts_with(source, pairs.source) for source in sources):
        raise InputError(
            "These pairs have another source than the patch that is on. Pass the patch's pairs."
        )


def _starts_with(batch: Batch, first: Batch) -> bool:
    ours = batch.sequence[: len(first)], batch.task[: len(first)]
    has_rows = np.array_equal(ours, (first.sequence, first.task))
    return has_rows and batch.sequences.digest == first.sequences.digest


class _Source:
    """The source's activations for the rows last asked for. Decoding asks for those, or fewer."""

    prompts: Int[Tensor, "line pos"]
    captured: Captured

    def __init__(self, capture: Callable[[Tensor], Captured], pairs: Pairs) -> None:
        self._capture, self._pairs = capture, pairs
        self._rows = np.empty(0, dtype=int)

    def lines_of(self, rows: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """Where these rows are in `captured`, and in the base's `prompts`."""
        if not np.isin(rows, self._rows).all():
            held = np.sort(rows)
            self.captured = self._capture(self._pairs.source[held].tokens)
            self._rows, self.prompts = held, self._pairs.base[held].prompts
        return self._rows.searchsorted(rows)


def from_source(runner: SourceRunner, pairs: Pairs) -> Values:
    """The source's activations, for whichever rows and positions a pass computes."""
    source_sizes = pairs.source.row_sizes

    def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
        def make(hooks: list[str]) -> _Source:
            # Hooks see as much of the source as of the base, which may be a growing prefix.
            width = forward_pass.known_tokens.shape[1] if writing_hooks(runner.model) else None
            return _Source(lambda tokens: runner.capture(tokens[:, :width], hooks), pairs)

        source = runner.borrow(hook, forward_pass, make)
        rows = np.arange(len(activation)) if forward_pass.rows is None else forward_pass.rows
        mistake = InputError("While patching, run the model on pairs.base, with its rows in order.")
        if rows.max() >= len(pairs.base):
            raise mistake
        lines = source.lines_of(rows)
        prompts = source.prompts[lines]
        tokens = _resized(forward_pass.known_tokens.cpu(), prompts.shape[1])
        if not torch.equal(tokens.masked_fill(prompts == PAD, PAD), prompts):
            raise mistake
        taken = take(positions_first(hook, source.captured[hook]), lines, forward_pass.positions)
        if is_attention_map(hook):
            unseen = -torch.inf if "scores" in hook else 0.0
            taken = _resized(taken, activation.shape[-1], fill=unseen)
        # Where the base runs past the source's end, there is nothing to patch in.
        beyond = torch.from_numpy(forward_pass.positions >= source_sizes[rows, None])
        return torch.where(spread_over(taken, beyond).to(taken.device), activation, taken)

    return values


def _resized(tensor: Tensor, size: int, fill: float = PAD) -> Tensor:
    return F.pad(tensor, (0, size - tensor.shape[-1]), value=fill)
