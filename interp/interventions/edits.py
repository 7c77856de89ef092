"""An edit of the user's own that treats each token alike, so chunks and the cache stay on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError
from interp.interventions.replacing import Units, by_hook, example_activations, find_units, name_of
from interp.model.hook_points import Edit, StepwiseEdit, editing
from interp.model.passes import LOOSE_TOKENS, Pass, running
from interp.model.sites import Site, SiteNames, with_gap_weights
from interp.model.transformer import Transformer
from interp.seeds import forked_generators, torch_stream
from interp.tasks import Roles, Selection, Where

Tokens = Float[Tensor, "token *width"]
Function = Callable[[Tensor], Tensor]

_NAMING_TOKENS = 512


def edit(
    model: Transformer,
    sites: SiteNames,
    function: Function,
    *,
    role: Roles = None,
    where: Where = None,
    units: Units = None,
    name: str | None = None,
) -> AbstractContextManager[None]:
    """Pass the activations at `sites` through `function`: to steer, or to splice in a module.

    Unlike a hook, the function must treat each token alike and keep no state. It is not told which
    rows or positions it has, and it is also called on made-up tokens, to check it and to name it.
    In return, batches still run in chunks and with the key-value cache. Gradients flow through it.

    Args:
        model: The model to edit.
        sites: Heads ("L1H0"), MLPs ("L0MLP"), head inputs ("L1H0.q") or hooks' names.
        function: Takes [token, width] and returns that shape. At a whole hook that has a head
            axis, it is [token, head, width]. It may work in place.
        role: Edit only the positions with this role, or with any of several.
        where: Edit only the tokens that pass a test, such as `lambda token: token["step"] == 3`,
            or that are true in booleans of the shape of `batch.tokens`.
        units: Give the function only these coordinates of each site, in ascending order.
        name: What results call the edit. By default, the function's name and a digest of what it
            does, so that two edits are not pooled.

    Returns:
        A context manager, within which the edit is on.

    Raises:
        InputError: For an attention map, which has no fixed width; or if the function changes the
            shape, or lets one token's result depend on the others or on its place.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> with interp.edit(model, "L0H0", lambda x: 0 * x, role="output", name="silence"):
        ...     model.intervention
        'edit L0H0 at output with silence'
    """
    edited_sites, chosen = find_units(model, sites, units), Selection.of(model.suite, role, where)
    if not callable(function):
        raise InputError(f"Pass a function such as lambda x: x + direction, not {function!r}.")
    if with_gap_weights(model, edited_sites) != edited_sites:
        raise InputError(
            "With label gaps a query has two parts, and a function takes one. Edit a site such as "
            "'L1H0.gap' for the gap weights, or pass units= for coordinates of hook_q."
        )
    examples = _example_activations(model, edited_sites)
    is_random = any(_is_random(function, site, example) for site, example in examples.items())
    if not is_random:
        for site, example in examples.items():
            _check_treats_tokens_alike(function, site, example)

    described = chosen.describe(site.label for site in edited_sites)

    def note() -> str:
        called = _name(function, list(examples.values())) if name is None else name
        return f"edit {described} with {called}"

    edits: dict[str, Edit] = {
        hook: partial(_edited, function, at_hook, chosen)
        for hook, at_hook in by_hook(edited_sites).items()
    }
    if is_random:
        edits = {hook: StepwiseEdit(plain) for hook, plain in edits.items()}
    return editing(model, edits, note, tokens=chosen)


def _edited(
    function: Function,
    sites: Sequence[Site],
    chosen: Selection,
    activation: Tensor,
    forward_pass: Pass,
) -> Tensor:
    edited = activation.clone(memory_format=torch.contiguous_format)
    by_token = edited.flatten(0, 1)
    is_chosen = slice(None) if chosen.is_everything else forward_pass.chosen(chosen).flatten()
    for site in sites:
        of_site = by_token if site.head is None else by_token[:, site.head]
        if site.units is not None:
            of_site = of_site.flatten(1)
        tokens = of_site[is_chosen].clone()
        if len(tokens) == 0:
            continue
        units = slice(None) if site.units is None else list(site.units)
        tokens[:, units] = _apply(function, site, tokens[:, units].clone()).to(edited.dtype)
        of_site[is_chosen] = tokens
    return edited


def _apply(function: Function, site: Site, tokens: Tokens) -> Tokens:
    with running(LOOSE_TOKENS):
        result = function(tokens)
    if not isinstance(result, Tensor) or result.shape != tokens.shape:
        given = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"At {site.name} the function was given shape {tuple(tokens.shape)}, and must return "
            f"a tensor of that shape. It returned {given}."
        )
    return result


def _example_activations(model: Transformer, sites: Sequence[Site]) -> dict[Site, Tokens]:
    whole_hooks = {site.hook for site in sites if site.head is None}
    for site in sites:
        if site.head is not None and site.hook in whole_hooks:
            raise InputError(f"{site.name} is part of {site.hook}. Name only one of the two.")
    return {
        site: tokens if site.units is None else tokens.flatten(1)[:, list(site.units)]
        for site, tokens in example_activations(model, sites).items()
    }


@torch.no_grad()
def _is_random(function: Function, site: Site, tokens: Tokens) -> bool:
    with forked_generators(tokens.device):
        first, second = (_apply(function, site, tokens.clone()) for _ in range(2))
    return not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def _check_treats_tokens_alike(function: Function, site: Site, tokens: Tokens) -> None:
    """The inner tokens must come out the same without the outer ones."""
    whole, inner = (_apply(function, site, part.clone()) for part in (tokens, tokens[1:-1]))
    # In a narrow type, a product's rounding depends on how many rows it has.
    rounding = max(1e-4, 4 * torch.finfo(tokens.dtype).eps) * whole.abs().max()
    if (whole[1:-1] - inner).abs().max() > rounding:
        raise InputError(
            "The function must treat each token alike, but its result for one depends on the "
            "others or on its place. Choose positions with role= or where=, or write a hook."
        )


def _name(function: Function, examples: Sequence[Tokens]) -> str:
    """With a digest of what it does to random tokens, of sizes from 0.1 to 30."""
    rng, results = torch_stream(0, "edit names"), []
    sizes = torch.logspace(-1, 1.5, _NAMING_TOKENS)
    with torch.no_grad(), forked_generators(examples[0].device, seed=0), running(LOOSE_TOKENS):
        for example in examples:
            tokens = torch.randn(*example.shape[1:], _NAMING_TOKENS, generator=rng) * sizes
            results.append(function(tokens.movedim(-1, 0).contiguous().to(example)))
    called = getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"{called} ({name_of(*results)})"
