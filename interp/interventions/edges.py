"""Edge patching and path patching: give each receiver a stream of its own.

In that stream, every earlier head and MLP has a blend of its output in this pass and on the source,
by the weight of its edge to the receiver. The model's own code then adds and normalises those
outputs, so the result is exact under post-norm, and under whatever else is being done to the model.
Where the stream is a plain sum and nothing else is on, the changes are just added to each receiver.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.digests import digest
from interp.errors import InputError, check_choice, check_choices, is_collection
from interp.interventions.patching import check_pairs, from_source, patch_note
from interp.interventions.replacing import Values, by_hook, name_of, spread_over
from interp.interventions.source_runs import AllCaptured, SourceRunner, source_runners
from interp.model import copying
from interp.model.hook_points import Edit, attached_edits, editing
from interp.model.passes import Pass
from interp.model.running.routes import choose_route, forward_logits
from interp.model.sites import Site, SiteNames, depth, heads, receivers, senders, with_gap_weights
from interp.model.transformer import Transformer
from interp.tasks import Pairs, Roles, Selection, Where

Weights = Float[Tensor, "#row edge"]

_MOST_EDGES_NAMED = 4


def patch_edges(
    model: Transformer, pairs: Pairs, edges: Any, *, role: Roles = None, where: Where = None
) -> AbstractContextManager[None]:
    """Edge patching, as in ACDC: these edges carry the source's values, and all others the base's.

    Layer norms on the way are recomputed for each receiver. The source, and each receiver's stream,
    are under the other interventions and hooks that are on. An MLP receives at its `hook_pre`.
    One with code of its own may read its input elsewhere, so its whole output is replaced too.

    Args:
        model: The model to patch. Run it on `pairs.base`.
        pairs: From `model.suite.pairs`.
        edges: Names from `model.edges`, such as "L0H0->L1H2.k", where "L1H2" would stand for q, k
            and v. Or a weight for each of `model.edges`, in that order or by name: 0 gives the
            base's value and 1 the source's. Gradients reach a tensor that requires them.
        role: Patch only the senders' positions with this role, or with any of several.
        where: Patch only the senders' tokens that pass a test, or are true in booleans.

    Returns:
        A context manager, within which the patch is on.

    Raises:
        InputError: For an unknown or backward edge, weights of another shape, or if another edge
            patch is on.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> pairs = model.suite.pairs(model.suite.sample(4, length=5), "task")
        >>> with patch_edges(model, pairs, ["L1H1->logits"]):
        ...     float(interp.evaluate_pairs(model, pairs)["source_accuracy"].mean())
        1.0
    """
    patcher = EdgePatcher(model, pairs, Selection.of(model.suite, role, where))
    weights = _as_weights(model, edges)
    if weights.requires_grad:  # they are read at every pass, so they follow an optimizer's steps
        return patcher.patching(weights, lambda: patcher.note(weights))
    return patcher.patching(weights, patcher.note(weights))


def patch_path(
    model: Transformer,
    pairs: Pairs,
    senders: SiteNames,
    receivers: SiteNames,
    *,
    role: Roles = None,
    where: Where = None,
) -> AbstractContextManager[None]:
    """Path patching: `patch_edges`, for every edge from `senders` to `receivers`.

    Args:
        model: The model to patch. Run it on `pairs.base`.
        pairs: From `model.suite.pairs`.
        senders: Heads, MLPs or "embed".
        receivers: Heads, their inputs ("L1H0.k"), MLPs or "logits".
        role: Patch only the senders' positions with this role, or with any of several.
        where: Patch only the senders' tokens that pass a test, or are true in booleans.

    Returns:
        A context manager, within which the patch is on.

    Raises:
        InputError: If a sender comes after every receiver, or another edge patch is on.
    """
    patcher = EdgePatcher(model, pairs, Selection.of(model.suite, role, where))
    paths = find_paths(model, senders, receivers)
    edges = [edge for path in paths.values() for edge in path]
    return patcher.patching(patcher.ones_at(edges), patcher.path_note(edges))


def find_paths(model: Transformer, names: SiteNames | None, to: SiteNames) -> dict[str, list[str]]:
    """Each sender's edges to the receivers `to`. By default, of all senders that have one."""
    sending, receiving = senders(model), receivers(model)
    ends = []
    for name in check_choices("receiver", to, [*receiving, *heads(model)]):
        ends += [name] if name in receiving else [f"{name}.{part}" for part in "qkv"]
    paths = {}
    for name in sending if names is None else check_choices("sender", names, sending):
        later = [end for end in dict.fromkeys(ends) if depth(sending[name]) < depth(receiving[end])]
        if later:
            paths[name] = [f"{name}->{end}" for end in later]
        elif names is not None:
            raise InputError(
                f"No path leads from {name} to {', '.join(ends)}. Choose a later receiver."
            )
    return paths


def find_edges(model: Transformer, names: Iterable[str]) -> list[str]:
    known, found = set(model.edges), []
    for name in names:
        sender, arrow, receiver = (part.strip() for part in str(name).partition("->"))
        if not arrow:
            check_choice("edge", name, model.edges)
        try:
            found += [name] if name in known else find_paths(model, sender, receiver)[sender]
        except InputError as error:
            raise InputError(f"There is no edge {name!r}. {error}") from None
    return list(dict.fromkeys(found))


def _as_weights(model: Transformer, edges: Any) -> Float[Tensor, " edge"]:
    known = model.edges
    if isinstance(edges, pd.Series) and not pd.api.types.is_string_dtype(edges):
        edges = edges.to_dict()
    if isinstance(edges, Mapping):
        by_name = {edge: edges[name] for name in edges for edge in find_edges(model, [name])}
        edges = torch.stack([torch.as_tensor(by_name.get(edge, 0)).float() for edge in known])
    if not isinstance(edges, Tensor):
        edges = list(edges) if is_collection(edges) else [edges]
        if all(isinstance(edge, str) for edge in edges):
            edges = np.isin(known, find_edges(model, edges))
        elif np.asarray(edges).dtype.kind not in "biuf":
            raise InputError("Pass the names of edges, or a number for each of model.edges.")
    weights = edges if isinstance(edges, Tensor) else torch.tensor(np.asarray(edges))
    if weights.shape != (len(known),) or not weights.isfinite().all():
        raise InputError(
            f"Pass a finite weight for each of the {len(known)} model.edges, not weights of shape "
            f"{tuple(weights.shape)}."
        )
    return weights if weights.requires_grad else weights.float().clone()


class _EdgeRunner(SourceRunner):
    """Its class shows that an edge patch is on."""


class EdgePatcher:
    """Patches of any edges, from one source. They share its activations, so a sweep is cheap."""

    def __init__(self, model: Transformer, pairs: Pairs, tokens: Selection) -> None:
        check_pairs(model, pairs)
        self.model, self.pairs, self.tokens = model, pairs, tokens
        self.edges = {edge: place for place, edge in enumerate(model.edges)}
        self.senders = senders(model)
        hooks = [site.hook for site in self.senders.values()]
        self.runner = _EdgeRunner(model, hooks, pairs.source)
        self.source = from_source(self.runner, pairs)
        # In the pass that is running, by hook: the senders' outputs, and the way to the source's.
        self._pass: Pass | None = None
        self._outputs: dict[str, Tensor] = {}
        self._changes: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}  # in the stream of the receiver that is being computed
        self._is_linear = False
        self._copy: tuple[int, Transformer] | None = None

    def ones_at(self, edges: Iterable[str]) -> Float[Tensor, " edge"]:
        weights = torch.zeros(len(self.edges))
        weights[[self.edges[edge] for edge in edges]] = 1.0
        return weights

    def note(self, weights: Float[Tensor, " edge"]) -> str:
        names = [edge for edge, weight in zip(self.edges, weights.tolist(), strict=True) if weight]
        if not ((weights == 0) | (weights == 1)).all():
            names = [f"edges by weight ({name_of(weights)})"]
        elif not 0 < len(names) <= _MOST_EDGES_NAMED:
            names = [f"{len(names)} edges ({digest(*names, size=6)})"]
        return patch_note(self.pairs, self.tokens.describe(names))

    def path_note(self, edges: Sequence[str]) -> str:
        starts, ends = zip(*(edge.split("->") for edge in edges), strict=True)
        path = f"the path from {self.tokens.describe(starts)} to {', '.join(dict.fromkeys(ends))}"
        return patch_note(self.pairs, path)

    def patching(
        self,
        weights: Tensor,
        note: str | Callable[[], str] = "",
        change: Values | None = None,
        edges: Iterable[str] | None = None,
    ) -> editing:
        """`weights` may have a row for each row of the pass.

        `change` is what a weight of 1 adds to a sender's output: by default, the way to the source.
        Only `edges` may have a weight: by default those that do, or all if they take gradients.
        """
        if edges is None:
            is_live = (weights.ne(0) | weights.requires_grad).tolist()
            edges = [edge for edge, place in self.edges.items() if is_live[place]]
        halves = [edge.split("->") for edge in edges]
        starts, ends = {start for start, _ in halves}, {end for _, end in halves}
        receiving = [site for site in receivers(self.model).values() if site.name in ends]
        last = max(map(depth, receiving), default=0)
        sending = [site for site in self.senders.values() if depth(site) < last]
        edits = self._sending(sending, starts or ["embed"], change or self._to_source)
        for hook, sites in by_hook(with_gap_weights(self.model, receiving)).items():
            edits[hook] = partial(self._receive, weights, sites)
        for site in _with_own_code(self.model, receiving):
            output = replace(site, hook=self.senders[site.name].hook)
            receive = partial(self._receive, weights, [output])
            edits[output.hook] = partial(_in_order, receive, edits.get(output.hook))
            if not hasattr(self.model.blocks[site.layer].mlp, "hook_pre"):
                del edits[site.hook]
        return editing(self.model, edits, note, self.runner, row_specific=True, tokens=self.tokens)

    def noting(self) -> editing:
        """Patch nothing, but note every sender, so that a pass can go on under any `patching`."""
        edits = self._sending(list(self.senders.values()), self.senders, self._to_source)
        return editing(self.model, edits, "", self.runner, row_specific=True, tokens=self.tokens)

    def _sending(self, sites: list[Site], moved: Iterable[str], change: Values) -> dict[str, Edit]:
        """Only the senders that are `moved` need their `change`, which costs most."""
        changes = {self.senders[name].hook: change for name in moved}
        return {hook: partial(self._send, changes.get(hook), hook) for hook in by_hook(sites)}

    def _to_source(self, hook: str, output: Tensor, forward_pass: Pass) -> Tensor:
        return self.source(hook, output, forward_pass).to(output) - output

    def _send(self, change: Values | None, hook: str, output: Tensor, forward_pass: Pass) -> Tensor:
        """Note a sender's output, and leave it as it is."""
        if hook == self.senders["embed"].hook:
            if len({r for r in source_runners(self.model) if isinstance(r, _EdgeRunner)}) > 1:
                raise InputError("Edge and path patches do not nest. List all in one patch_edges.")
            self._pass, self._outputs, self._changes = forward_pass, {}, {}
            self._is_linear = self._receivers_are_linear()
        self._outputs[hook] = output.clone()
        if change is None:
            return output
        self._changes[hook] = change(hook, output, forward_pass).to(output)
        if not self.tokens.is_everything:
            self._changes[hook] *= spread_over(output, forward_pass.chosen(self.tokens))
        return output

    def _receive(
        self, weights: Tensor, sites: Sequence[Site], activation: Tensor, forward_pass: Pass
    ) -> Tensor:
        if self._pass is not forward_pass:
            raise InputError("An edge patch needs the whole pass. Drop start_at_layer.")
        if self._is_linear:
            return self._with_changes_added(torch.atleast_2d(weights), sites, activation)
        received = activation.clone()
        for site in sites:
            index = (...,) if site.head is None else (slice(None), slice(None), site.head)
            received[index] = self._own_stream(site, torch.atleast_2d(weights), forward_pass)[index]
        return received

    def _receivers_are_linear(self) -> bool:
        """Whether nothing but a sum and one matrix lies between any sender and receiver."""
        model = self.model
        if model.cfg.norm != "none" or model.cfg.label_gaps:
            return False
        is_alone = all(edit.runner is self.runner for _, edit in attached_edits(model))
        return is_alone and choose_route(model, "capture").chunked

    def _with_changes_added(
        self, weights: Weights, receiving: Sequence[Site], activation: Tensor
    ) -> Tensor:
        """What `_own_stream` gives, for all of a hook's receivers at once, and without a pass."""
        blocks, first = self.model.blocks, receiving[0]
        earlier = [site for site in self.senders.values() if depth(site) < depth(first)]
        moved = activation.new_zeros(())
        for hook, sites in by_hook([s for s in earlier if s.hook in self._changes]).items():
            places = [[self.edges[f"{a.name}->{b.name}"] for a in sites] for b in receiving]
            shares, change = weights[:, torch.tensor(places)].to(activation), self._changes[hook]
            if sites[0].head is None:
                moved = moved + shares[:, None] * change[:, :, None]
            else:
                by_head = blocks[sites[0].layer].attn.results(change)[:, :, : len(sites)]
                moved = moved + shares[:, None] @ by_head
        if first.name == "logits":
            return activation + moved[:, :, 0]
        if first.head is None:
            return activation + moved[:, :, 0] @ blocks[first.layer].mlp.W_in
        index = torch.tensor([site.head for site in receiving], device=activation.device)
        reads = getattr(blocks[first.layer].attn, f"W_{first.hook[-1].upper()}")[index]
        return activation.index_add(2, index, torch.einsum("bphm,hmd->bphd", moved, reads))

    def _own_stream(self, receiver: Site, weights: Weights, forward_pass: Pass) -> Tensor:
        """What reaches a receiver's hook, when each earlier sender's output is held at a blend."""
        earlier = [site for site in self.senders.values() if depth(site) < depth(receiver)]
        self._held = {
            hook: self._blend(sites, receiver, weights) for hook, sites in by_hook(earlier).items()
        }
        held = {hook: partial(_constant, blend) for hook, blend in self._held.items()}
        copy = self._replica()
        capturing = self.runner.capturing(copy, [receiver.hook], row_specific=True, own=held)
        with capturing as captured, suppress(AllCaptured):
            if forward_pass.kv_cache is None:
                forward_logits(copy, forward_pass.known_tokens, forward_pass.rows)
            else:
                copy._run(forward_pass)
        return captured[receiver.hook]

    def _blend(self, sites: Sequence[Site], receiver: Site, weights: Weights) -> Tensor:
        """The output of the senders at one hook, as this receiver gets it."""
        output, change = self._outputs[sites[0].hook], self._changes.get(sites[0].hook)
        if change is None:
            return output.clone()  # a later hook may work in place
        shares = weights[:, [self.edges[f"{site.name}->{receiver.name}"] for site in sites]]
        if sites[0].head is not None:  # the heads that only pad a layer come last
            shares = F.pad(shares, (0, output.shape[2] - len(sites)))[:, :, None]
        return torch.addcmul(output, shares[:, None].to(change), change)

    def _replica(self) -> Transformer:
        """The model without its hooks, which would capture each receiver's stream as their own."""
        if self._copy is None or self._copy[0] != self.runner.copies_made:
            with torch.inference_mode(False):
                copy = copying.copy(self.model, share_weights=True)
            if not any(change.code for change in copy.changes()):
                self._skip_what_is_held(copy)
            self._copy = self.runner.copies_made, copy
        return self._copy[1]

    def _skip_what_is_held(self, copy: Transformer) -> None:
        """In stock code, a head or an MLP whose output is about to be replaced need not run."""

        def output(hook: str, compute: Callable, *inputs: Any) -> Tensor:
            return self._outputs[hook].clone() if hook in self._held else compute(*inputs)

        for layer, block in enumerate(copy.blocks):
            block.attn.attend = partial(output, f"blocks.{layer}.attn.hook_z", block.attn.attend)
            if not copy.cfg.attn_only:
                block.mlp.forward = partial(
                    output, f"blocks.{layer}.hook_mlp_out", block.mlp.forward
                )


def _with_own_code(model: Transformer, sites: Sequence[Site]) -> list[Site]:
    """The MLPs among `sites` that the user has changed, such as with a gate or a skip."""
    mlps = [site for site in sites if site.name.endswith("MLP")]
    changed = {change.part for change in model.changes() if change.code} if mlps else set()
    return [site for site in mlps if f"blocks.{site.layer}.mlp" in changed]


def _in_order(first: Edit, second: Edit | None, activation: Tensor, forward_pass: Pass) -> Tensor:
    edited = first(activation, forward_pass)
    return edited if second is None else second(edited, forward_pass)


def _constant(value: Tensor, activation: Tensor, forward_pass: Pass) -> Tensor:
    return value
