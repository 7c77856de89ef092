"""Replace heads, MLPs, neurons or any site with zero, a mean, or another sequence's."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Int, UInt64
from torch import Tensor

from interp import limits
from interp.digests import digest
from interp.errors import InputError, check_choice
from interp.interventions.replacing import (
    Units,
    Values,
    check_have_widths,
    find_units,
    replacing,
    take,
)
from interp.interventions.source_runs import SourceRunner
from interp.model.hook_points import editing
from interp.model.inputs import check_batch
from interp.model.passes import Pass
from interp.model.running.capture import Captured
from interp.model.running.routes import Route
from interp.model.sites import Site, SiteNames, with_gap_weights
from interp.model.transformer import Transformer
from interp.model.user_hooks import writing_hooks
from interp.seeds import stream
from interp.tasks import Batch, Layout, Roles, Selection, Suite, Where

_MEAN_SEQUENCES, _MEAN_LENGTHS = 100, (5, 25)
_DONORS_PER_LENGTH = 16
_DRAWS_AT_ONCE = 1 << 20


def ablate(
    model: Transformer,
    components: SiteNames,
    method: str = "zero",
    *,
    role: Roles = None,
    where: Where = None,
    units: Units = None,
    reference: Batch | None = None,
    seed: int = 0,
) -> AbstractContextManager[None]:
    """Ablate heads, MLPs or neurons, inside a `with` block.

    Args:
        model: The model to edit.
        components: Heads ("L1H0"), MLPs ("L0MLP"), head inputs ("L1H0.q") or hooks' names.
        method: "zero", "mean" or "resample". "mean" puts in the mean over the tokens of `reference`
            that have `role` and pass a test in `where`. "resample" puts in the activations of
            another sequence of the same length from `reference`, position by position. If that
            answer ends sooner, the position that predicts its EOS stands in for all later ones. The
            reference runs under the other interventions and hooks that are on.
        role: Ablate only at tokens with this role, or with any of a list. By default, at all.
        where: Ablate only the tokens that pass a test, such as `lambda token: token["step"] == 3`,
            or that are true in booleans of the shape of `batch.tokens`.
        units: Ablate only these coordinates of each site, such as neurons of an MLP's `hook_post`.
        reference: For "mean" and "resample". By default, a sample under every task.
        seed: For that sample, and for the choice of the other sequence.

    Returns:
        A context manager. Tables that are made inside it name the ablation.

    Raises:
        InputError: For an unknown site, unit or method, or a reference that does not fit.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> batch = model.suite.sample(4, length=10, task="sort_shape")
        >>> with ablate(model, "L0H0"):
        ...     scores = interp.evaluate(model, batch)
        >>> scores["intervention"][0], bool(scores["exact"].any())
        ('zero ablation of L0H0', False)
    """
    sites = find_units(model, components, units)
    return Ablation(model, sites, method, role, where, reference, seed).of(sites)


class Ablation:
    """One way to ablate any of some sites. They share the reference's activations."""

    def __init__(
        self,
        model: Transformer,
        sites: Sequence[Site],
        method: str = "zero",
        role: Roles = None,
        where: Where = None,
        reference: Batch | None = None,
        seed: int = 0,
    ) -> None:
        check_choice("method", method, ["zero", "mean", "resample"])
        check_have_widths(sites)
        if reference is not None:
            check_batch(model, reference)
        self.model, self.method, self.tokens = model, method, Selection.of(model.suite, role, where)
        self.values: Values = lambda *_: torch.zeros(())
        self.runner, self.origin = None, ""
        if method == "zero":
            if reference is not None:
                raise InputError("Zero ablation takes no reference. Use 'mean' or 'resample'.")
            return

        self.runner = SourceRunner(model, [site.hook for site in with_gap_weights(model, sites)])
        if method == "mean":
            reference = _mean_reference(model.suite, seed) if reference is None else reference
            self.values = _means(self.runner, reference, self.tokens)
            self.origin = f", over {_name(reference)}"
        else:
            drawn = f"{_DONORS_PER_LENGTH} sequences a length under every task"
            self.values = _donated(self.runner, reference, seed)
            self.origin = f", from {drawn if reference is None else _name(reference)}, seed {seed}"

    def of(self, sites: Sequence[Site]) -> AbstractContextManager[None]:
        edits = replacing(with_gap_weights(self.model, sites), self.tokens, self.values)
        ablated = self.tokens.describe(site.label for site in sites)
        note = f"{self.method} ablation of {ablated}{self.origin}"
        return editing(self.model, edits, note, self.runner, tokens=self.tokens)


def _mean_reference(suite: Suite, seed: int) -> Batch:
    low, high = (min(length, suite.max_length) for length in _MEAN_LENGTHS)
    return suite.sample(_MEAN_SEQUENCES, (low, high), seed=seed, purpose="reference")


def _name(reference: Batch) -> str:
    """With a checksum, because the halves of a split or of a pair have one description."""
    sequences = reference.sequences
    codes = sequences.items.astype(np.int32) * reference.suite.n_labels + sequences.labels
    is_real = sequences.is_real[reference.sequence]
    parts = (reference.task, reference.lengths, codes[reference.sequence][is_real])
    return f"{reference} ({digest(*(part.astype(np.int32) for part in parts), size=6)})"


def _means(runner: SourceRunner, reference: Batch, tokens: Selection) -> Values:
    """Booleans belong to the model's own rows, so they do not narrow the reference."""
    if not reference.mask(tokens.roles, tokens.test).any():
        raise InputError("No token of the reference passes where=. Pass one that has such tokens.")

    def measure(hooks: list[str]) -> Captured:
        sums, count = dict.fromkeys(hooks, torch.zeros(())), 0
        for _, part, captured in runner.capture_chunks(reference, hooks):
            mask = part.mask(tokens.roles, tokens.test)
            sums = {hook: sums[hook] + captured[hook][mask].double().sum(0) for hook in hooks}
            count += int(mask.sum())
        return {hook: sums[hook] / count for hook in hooks}

    return lambda hook, _, forward_pass: runner.borrow(hook, forward_pass, measure)[hook]


def _donated(runner: SourceRunner, reference: Batch | None, seed: int) -> Values:
    """A row's donor follows from its prompt and the seed, whatever the chunk or row order."""

    def donors(hooks: list[str], length: int) -> "_Donors":
        if reference is None:
            batch = runner.model.suite.sample(
                _DONORS_PER_LENGTH, length, seed=seed, purpose=f"donors {length}"
            )
        elif (reference.lengths == length).any():
            batch = reference[reference.lengths == length]
        else:
            raise InputError(f"The reference has no sequence of length {length}. Add one.")
        return _Donors(runner, batch, hooks, seed)

    def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
        donated, layout = torch.empty_like(activation), forward_pass.layout
        fingerprints = _fingerprints(layout, seed)
        pools = runner.borrow(hook, forward_pass, lambda hooks: cache(partial(donors, hooks)))
        for length in np.unique(layout.lengths):
            (rows,) = np.nonzero(layout.lengths == length)
            pool = pools(int(length))
            chosen = pool.choose(fingerprints[rows], layout.tasks[rows])
            pool.capture(chosen)
            positions = np.minimum(forward_pass.positions[rows], pool.last[chosen, None])
            donated[rows] = take(pool.captured[hook], chosen, positions).to(donated)
        return donated

    return values


class _Donors:
    """Rows of one length. Each is run only once it is chosen, so a large reference costs little."""

    def __init__(self, runner: SourceRunner, batch: Batch, hooks: list[str], seed: int) -> None:
        self.runner, self.batch, self.hooks = runner, batch, hooks
        self.captured: Captured = {}
        self.width = batch.suite.vocab.row_size(int(batch.lengths[0]))
        # Nothing is ever predicted from a final EOS, so it cannot stand in for a step.
        self.last = batch.row_sizes - (2 if batch.suite.selects else 1)
        self.is_captured = np.zeros(len(batch), dtype=bool)
        self.fingerprints = np.empty(len(batch), dtype=np.uint64)
        for rows, part in Route(chunked=True).split(batch):
            self.fingerprints[rows] = _fingerprints(part.layout, seed)

    def choose(
        self, fingerprints: UInt64[np.ndarray, " row"], tasks: Int[np.ndarray, " row"]
    ) -> Int[np.ndarray, " row"]:
        """For each row, a donor with another sequence."""
        keys = _mix(fingerprints + tasks.astype(np.uint64))
        candidates = np.arange(len(self.batch), dtype=np.uint64)
        chosen = np.empty(len(keys), dtype=int)
        block = max(1, _DRAWS_AT_ONCE // len(candidates))
        for start in range(0, len(keys), block):
            rows = slice(start, start + block)
            is_other = fingerprints[rows, None] != self.fingerprints
            if not is_other.any(axis=1).all():
                length = self.batch.lengths[0]
                raise InputError(f"The reference needs a second sequence of length {length}.")
            draws = _mix(keys[rows, None] + candidates)
            chosen[rows] = np.where(is_other, draws, 0).argmax(axis=1)
        return chosen

    def capture(self, chosen: Int[np.ndarray, " row"]) -> None:
        missing = np.unique(chosen[~self.is_captured[chosen]])
        if len(missing) == 0:
            return
        if writing_hooks(self.runner.model):  # which may count on the rows' order
            missing = np.arange(len(self.batch))
        for rows, _, captured in self.runner.capture_chunks(self.batch[missing], self.hooks):
            self.captured = self.captured or self._room_for(captured)
            for hook, activation in captured.items():
                self.captured[hook][missing[rows], : activation.shape[1]] = activation
        self.is_captured[missing] = True

    def _room_for(self, example: Captured) -> Captured:
        """Empty tensors, of which only the rows that are written take up memory."""
        shape = (len(self.batch), self.width)
        size = math.prod(shape) * sum(activation[0, 0].numel() for activation in example.values())
        remedy = "Use a smaller reference."
        limits.check_size("The reference's activations", size, limits.STORED_VALUES, remedy)
        with torch.inference_mode(False):  # a later pass may be outside it
            return {
                hook: torch.empty(*shape, *activation.shape[2:], dtype=activation.dtype)
                for hook, activation in example.items()
            }


def _fingerprints(layout: Layout, seed: int) -> UInt64[np.ndarray, " batch"]:
    """A hash of each row's input items and labels."""
    n_positions = layout["pos"].shape[1]
    weights = stream(seed, "fingerprint").integers(2**63, size=n_positions, dtype=np.uint64)
    codes = 1 + layout["item"] * layout.suite.n_labels + layout["label"]
    input_codes = np.where(layout.mask("input"), codes, 0).astype(np.uint64)
    return (input_codes * weights).sum(axis=1)


def _mix(x: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """Scramble integers, with the constants of SplitMix64."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
