"""Run `pairs.base` with activations from `pairs.source`.

The source is always teacher-forced on its own answer, under the same edits and hooks as the base.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, check_choices, check_type
from interp.interventions.replacing import (
    Values,
    chosen_roles,
    describe,
    replacing,
    spread_over,
    take,
)
from interp.interventions.source_runs import SourceRunner, source_runners
from interp.interventions.subspaces import Subspace
from interp.model.hook_points import Edit, attached_edits, editing, has_user_hooks
from interp.model.inputs import check_batch
from interp.model.passes import Pass
from interp.model.running.capture import Captured
from interp.model.sites import (
    Site,
    SiteNames,
    components,
    find_components,
    find_sites,
    heads,
    is_attention_map,
    positions_first,
)
from interp.model.transformer import Transformer
from interp.model.user_hooks import writing_hooks
from interp.tasks import PAD, Batch, Pairs, Roles

_PATH_EDITS: WeakSet[Edit] = WeakSet()
EMBED = Site("embed", "blocks.0.hook_resid_pre")


def patch(
    model: Transformer, pairs: Pairs, sites: SiteNames, *, role: Roles = None, subspace: Any = None
) -> AbstractContextManager[None]:
    """Put the source's activations in place of the base's.

    The source runs under the other interventions and hooks that are on, but for other patches.
    Gradients reach what those hold, but not the model's weights.

    Args:
        model: The model to patch. Run it on `pairs.base`.
        pairs: From `model.suite.pairs`.
        sites: Heads ("L1H0"), MLPs ("L0MLP"), head inputs ("L1H0.q") or hooks' names.
        role: Patch only the positions with this role, or with any of several.
        subspace: A direction, or a [width, rank] matrix of orthonormal columns. Only that part is
            patched. Gradients reach a subspace that requires them.

    Returns:
        A context manager, within which the patch is on.

    Raises:
        InputError: For an unknown site or role, or if the model is then run on other rows.
    """
    patched, roles = find_sites(model, sites), chosen_roles(model.suite, role)
    check_pairs(model, pairs)
    runner = SourceRunner(model, [site.hook for site in patched], pairs.source)
    values, note = from_source(runner, pairs), patch_note(pairs, patched, roles)
    if subspace is None:
        return editing(model, replacing(patched, roles, values), note, runner, row_specific=True)
    part = Subspace(subspace)
    edits = replacing(patched, roles, part.within(values))
    return editing(model, edits, lambda: f"{note}, in {part.name()}", runner, row_specific=True)


def patch_path(
    model: Transformer,
    pairs: Pairs,
    senders: SiteNames,
    receivers: SiteNames,
    *,
    role: Roles = None,
) -> AbstractContextManager[None]:
    """Patch only what `senders` pass straight to `receivers`, through no other head or MLP.

    Layer norms on the way are recomputed. The change is measured under the other interventions
    and hooks that are on.

    Args:
        model: The model to patch. Run it on `pairs.base`.
        pairs: From `model.suite.pairs`.
        senders: Heads, MLPs or "embed".
        receivers: Heads, their inputs ("L1H0.k"), MLPs or "logits".
        role: Patch only the senders' positions with this role, or with any of several.

    Returns:
        A context manager, within which the patch is on.

    Raises:
        InputError: If a sender comes after every receiver, or another path patch is on.
    """
    roles = chosen_roles(model.suite, role)
    sending, receiving = find_senders(model, senders, receivers), find_receivers(model, receivers)
    check_pairs(model, pairs)
    runner = SourceRunner(model, [site.hook for site in sending], pairs.source)
    sent = replacing(sending, roles, from_source(runner, pairs, raw=True))
    note = patch_note(pairs, sending, roles, receiving)
    return editing(model, path_edits(runner, [sent], receiving), note, runner, row_specific=True)


def path_edits(
    runner: SourceRunner, sent: Sequence[Mapping[str, Edit]], receivers: Sequence[Site]
) -> dict[str, Edit]:
    """Edits that hand `receivers` what the edits in `sent` would pass straight to them."""
    model = runner.model
    everything = find_components(model, components(model))
    outputs = list(dict.fromkeys(site.hook for site in everything))
    # All receivers in one pass share one measurement.
    measured_pass: Pass | None = None
    measured: Captured = {}

    def changes(read: list[str], forward_pass: Pass) -> Captured:
        """How each receiver's input changes when the senders change and all else is frozen."""
        if forward_pass.attention_mask is not None:
            raise InputError("A path patch cannot follow an attention_mask. Use interp.knock_out.")
        if (
            len({other.order for _, other in attached_edits(model) if other.edit in _PATH_EDITS})
            > 1
        ):
            raise InputError("Path patches do not nest. Name all senders and receivers in one.")
        runner.catch_up()
        run = partial(
            runner.run, forward_pass.known_tokens, forward_pass.rows, read, row_specific=True
        )
        # Outputs are frozen as they come, so that the other edits then apply to them once.
        before = run(outputs)
        passed = [site for site in everything if site.hook in before]
        frozen = replacing(passed, None, lambda hook, *_: before[hook])
        after = run([], first=[frozen, *sent])
        return {hook: after[hook] - before[hook] for hook in read}

    def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
        nonlocal measured_pass, measured
        if measured_pass is not forward_pass or hook not in measured:
            # The model's own pass has shown which hooks write only as far as it has come.
            read = [hook] if has_user_hooks(model) else [site.hook for site in receivers]
            measured_pass, measured = forward_pass, changes(read, forward_pass)
        return activation + take(measured[hook], np.arange(len(activation)), forward_pass.positions)

    edits = replacing(receivers, None, values)
    _PATH_EDITS.update(edits.values())
    return edits


def patch_note(
    pairs: Pairs,
    sites: Sequence[Site],
    roles: Sequence[str] | None,
    receivers: Sequence[Site] = (),
) -> str:
    """What results call a patch of `sites`, or of their paths to `receivers`."""
    patched = describe((site.name for site in sites), roles)
    if receivers:
        targets = ", ".join(dict.fromkeys(site.name for site in receivers))
        patched = f"the path from {patched} to {targets}"
    return f"patch {patched} {_origin(pairs)}"


def find_senders(model: Transformer, senders: SiteNames | None, receivers: SiteNames) -> list[Site]:
    """The senders named, or all that come before a receiver."""
    last = max(find_receivers(model, receivers), key=_depth)
    known = {site.name: site for site in [EMBED, *find_components(model, components(model))]}
    if senders is None:
        return [site for site in known.values() if _depth(site) < _depth(last)]
    named = [known[name] for name in check_choices("sender", senders, known)]
    for site in named:
        if _depth(site) >= _depth(last):
            raise InputError(
                f"No path leads from {site.name} to {last.name}. Choose a later receiver."
            )
    return named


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


def from_source(runner: SourceRunner, pairs: Pairs, raw: bool = False) -> Values:
    """The source's activations, for whichever rows and positions a pass computes."""

    def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
        def make(hooks: list[str]) -> _Source:
            # Hooks see as much of the source as of the base, which may be a growing prefix.
            width = forward_pass.known_tokens.shape[1] if writing_hooks(runner.model) else None
            return _Source(lambda tokens: runner.capture(tokens[:, :width], hooks, raw), pairs)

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
        # Where generation runs past the source's end, there is nothing to patch in.
        source_sizes = pairs.source.suite.vocab.row_size(pairs.source.lengths[rows])
        beyond = torch.from_numpy(forward_pass.positions >= source_sizes[:, None])
        return torch.where(spread_over(taken, beyond).to(taken.device), activation, taken)

    return values


def find_receivers(model: Transformer, receivers: SiteNames) -> list[Site]:
    last = len(model.blocks) - 1
    # Under pre-norm the final norm comes after this hook, so it too is recomputed.
    known = {"logits": [Site("logits", f"blocks.{last}.hook_resid_post")]}
    for site in find_components(model, components(model)):
        if site.head is None:
            known[site.name] = [Site(site.name, f"blocks.{site.layer}.mlp.hook_pre")]
    for head in heads(model):
        known[head] = find_sites(model, [f"{head}.{part}" for part in "qkv"])
        known |= {site.name: [site] for site in known[head]}
    return [site for name in check_choices("receiver", receivers, known) for site in known[name]]


def _depth(site: Site) -> int:
    """Three steps a layer: heads, the MLP, the stream after them."""
    if site is EMBED:
        return -1
    if site.name == "logits":
        return 3 * site.layer + 2
    return 3 * site.layer + (1 if "mlp" in site.hook else 0)


def _resized(tensor: Tensor, size: int, fill: float = PAD) -> Tensor:
    return F.pad(tensor, (0, size - tensor.shape[-1]), value=fill)


def _origin(pairs: Pairs) -> str:
    tasks = pairs.source.rows["task"].unique()
    if pairs.change == "task" and len(tasks) == 1:
        return f"from a source under {tasks[0]}"
    return f"from a source with another {pairs.change}"
