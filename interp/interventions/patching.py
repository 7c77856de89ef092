"""Run `pairs.base` with activations from `pairs.source`.

The source is always teacher-forced on its own answer, by a copy of the model that has no hooks.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, check_choices, check_type
from interp.execution.recording import Recorded, record, trace
from interp.interventions.replacing import (
    Values,
    chosen_roles,
    describe,
    replacing,
    spread_over,
    take,
    unhooked,
)
from interp.interventions.subspaces import Subspace
from interp.model import Transformer
from interp.model.sites import (
    Site,
    SiteNames,
    components,
    find_components,
    find_sites,
    heads,
)
from interp.network.editing import editing
from interp.network.hook_names import is_attention_map, positions_first
from interp.network.network import check_batch
from interp.network.passes import Pass
from interp.network.points import Edit, attached_edits
from interp.tasks import PAD, Pairs, Roles

_PATH_EDITS: WeakSet[Edit] = WeakSet()
EMBED = Site("embed", "blocks.0.hook_resid_pre")


def patch(
    model: Transformer, pairs: Pairs, sites: SiteNames, *, role: Roles = None, subspace: Any = None
) -> AbstractContextManager[None]:
    """Put the source's activations in place of the base's.

    The source is a constant, from a copy of the model without hooks or interventions.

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
    values = from_source(unhooked(model), pairs, patched)
    note = patch_note(pairs, patched, roles)
    if subspace is None:
        return editing(model, replacing(patched, roles, values), note)
    part = Subspace(subspace)
    edits = replacing(patched, roles, part.within(values))
    return editing(model, edits, lambda: f"{note}, in {part.name()}")


def patch_path(
    model: Transformer,
    pairs: Pairs,
    senders: SiteNames,
    receivers: SiteNames,
    *,
    role: Roles = None,
) -> AbstractContextManager[None]:
    """Patch only what `senders` pass straight to `receivers`, through no other head or MLP.

    Layer norms on the way are recomputed. The change is measured under the library's other
    interventions, but without your own hooks.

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
    clean, roles = model.copy().requires_grad_(False), chosen_roles(model.suite, role)
    sending, receiving = find_senders(model, senders, receivers), find_receivers(model, receivers)
    sent = replacing(sending, roles, from_source(unhooked(model), pairs, sending))
    edits = path_edits(model, clean, [sent], receiving)
    return editing(model, edits, patch_note(pairs, sending, roles, receiving))


def path_edits(
    model: Transformer,
    clean: Transformer,
    sent: Sequence[Mapping[str, Edit]],
    receivers: Sequence[Site],
) -> dict[str, Edit]:
    """Edits that hand `receivers` what the edits in `sent` would pass straight to them."""
    everything = find_components(model, components(model))
    read = [site.hook for site in receivers]
    # All receivers in one pass share one measurement.
    measured_pass: Pass | None = None
    measured: Recorded = {}

    def changes(forward_pass: Pass) -> Recorded:
        """How each receiver's input changes when the senders change and all else is frozen."""
        if forward_pass.attention_mask is not None:
            raise InputError("A path patch cannot follow an attention_mask. Use interp.knock_out.")
        attached = attached_edits(model)
        if len({other.turn for _, other in attached if other.edit in _PATH_EDITS}) > 1:
            raise InputError("Path patches do not nest. Name all senders and receivers in one.")
        others = [{hook: other.edit} for hook, other in attached if other.edit not in _PATH_EDITS]

        def run(hooks: list[str], *first: Mapping[str, Edit]) -> Recorded:
            with ExitStack() as stack:
                for edits in (*first, *others):
                    stack.enter_context(editing(clean, edits))
                return trace(clean, forward_pass.known_tokens, hooks, forward_pass.rows)

        before = run([*read, *(site.hook for site in everything)])
        frozen = replacing(everything, None, lambda hook, *_: before[hook])
        after = run(read, frozen, *sent)
        return {hook: after[hook] - before[hook] for hook in read}

    def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
        nonlocal measured_pass, measured
        if measured_pass is not forward_pass:
            measured_pass, measured = forward_pass, changes(forward_pass)
        change = take(measured[hook], np.arange(len(activation)), forward_pass.positions)
        # Added, not put in place, so that a user's hooks upstream still count.
        return activation + change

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


class _Source:
    """The source's activations for the rows last asked for. Decoding asks for those, or fewer."""

    prompts: Int[Tensor, "line pos"]
    recorded: Recorded

    def __init__(self, clean: Transformer, pairs: Pairs, hooks: list[str]) -> None:
        self._clean, self._pairs, self._hooks = clean, pairs, hooks
        self._rows = np.empty(0, dtype=int)

    def lines_of(self, rows: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """Where these rows are in `recorded`, and in the base's `prompts`."""
        if not np.isin(rows, self._rows).all():
            held = np.sort(rows)
            self.recorded = record(self._clean, self._pairs.source[held].tokens, self._hooks)
            self._rows, self.prompts = held, self._pairs.base[held].prompts
        return self._rows.searchsorted(rows)


def from_source(clean: Transformer, pairs: Pairs, sites: Sequence[Site]) -> Values:
    """The source's activations at `sites`, for whichever rows and positions a pass computes."""
    check_pairs(clean, pairs)
    source = _Source(clean, pairs, [site.hook for site in sites])

    def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
        rows = np.arange(len(activation)) if forward_pass.rows is None else forward_pass.rows
        mistake = InputError("While patching, run the model on pairs.base, with its rows in order.")
        if rows.max() >= len(pairs.base):
            raise mistake
        lines = source.lines_of(rows)
        prompts = source.prompts[lines]
        tokens = _resized(forward_pass.known_tokens.cpu(), prompts.shape[1])
        if not torch.equal(tokens.masked_fill(prompts == PAD, PAD), prompts):
            raise mistake
        taken = take(positions_first(hook, source.recorded[hook]), lines, forward_pass.positions)
        if is_attention_map(hook):
            unseen = -torch.inf if "scores" in hook else 0.0
            taken = _resized(taken, activation.shape[-1], fill=unseen)
        # Where generation runs past the source's end, there is nothing to patch in.
        source_sizes = pairs.source.suite.row_size(pairs.source.lengths[rows])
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
