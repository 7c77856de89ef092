"""Zero attention weights by the relation between query and key. The rest are not renormalised.

A mask that is computed from the true answer tells the model about that answer, and renormalising
would hand it over whole. During decoding, such a mask follows the true answer at the current
step, whatever the model has generated so far.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from interp.digests import digest
from interp.model.hook_points import Edit, StepwiseEdit, editing
from interp.model.passes import Pass
from interp.model.sites import Site, SiteNames, find_heads
from interp.model.transformer import Transformer
from interp.tasks import Relation, Roles, Selection, Where
from interp.tasks.relations import Relations, check_can_hold, find_relations, is_built_in
from interp.tasks.selection import USES_ANSWER


def knock_out(
    model: Transformer,
    heads: SiteNames,
    relations: Relations,
    *,
    role: Roles = None,
    where: Where = None,
) -> AbstractContextManager[None]:
    """Zero heads' attention where any of some relations holds, inside a `with` block.

    The rest of the attention is not renormalised.

    Args:
        model: The model to edit.
        heads: Names such as "L1H0".
        relations: Relations, or their names.
        role: Edit only queries with this role, or with any of a list. By default, all.
        where: Edit only the queries that pass a test, such as `lambda token: token["step"] == 3`,
            or that are true in booleans of the shape of `batch.tokens`.

    Returns:
        A context manager.

    Raises:
        InputError: For an unknown head, or a built-in relation that can hold nowhere.
    """
    return _masking(model, heads, relations, Selection.of(model.suite, role, where), keep=False)


def keep_only(
    model: Transformer,
    heads: SiteNames,
    relations: Relations,
    *,
    role: Roles = None,
    where: Where = None,
) -> AbstractContextManager[None]:
    """Zero heads' attention where none of some relations holds, inside a `with` block.

    The rest of the attention is not renormalised.

    Args:
        model: The model to edit.
        heads: Names such as "L1H0".
        relations: Relations, or their names.
        role: Edit only queries with this role, or with any of a list. By default, all.
        where: Edit only the queries that pass a test, such as `lambda token: token["step"] == 3`,
            or that are true in booleans of the shape of `batch.tokens`.

    Returns:
        A context manager.

    Raises:
        InputError: For an unknown head, or a built-in relation that can hold nowhere.
    """
    return _masking(model, heads, relations, Selection.of(model.suite, role, where), keep=True)


def keep_links(
    model: Transformer, relations: Mapping[str, Sequence[Relation]], even: bool = False
) -> AbstractContextManager[None]:
    """`keep_only`, with each head's own relations. A head that has none is silenced.

    With `even`, a head attends evenly to what is left, so the masks do all of the choosing.
    """
    by_site = {site: relations[site.name] for site in find_heads(model, relations)}
    used = [relation for of_head in relations.values() for relation in of_head]
    uses_answer = any(relation.uses_answer(model.suite) for relation in used)
    marked = f" ({USES_ANSWER})" if uses_answer else ""
    # Circuits of one size must not share a name, or their scores would be pooled.
    links = sorted((head, sorted(link.name for link in relations[head])) for head in relations)
    name = digest(repr(links), size=6)
    evenly = ", evenly" if even else ""
    note = f"keep only a circuit of {len(used)} links ({name}){evenly}{marked}"
    return editing(model, _edits(by_site, None, keep=True, even=even), note)


def _masking(
    model: Transformer, heads: SiteNames, relations: Relations, queries: Selection, keep: bool
) -> AbstractContextManager[None]:
    sites = find_heads(model, heads)
    chosen = find_relations(relations)
    check_can_hold(chosen, model.suite, queries.roles)
    names = [
        f"{relation.name} ({USES_ANSWER})" if relation.uses_answer(model.suite) else relation.name
        for relation in chosen
    ]
    verb = "keep only" if keep else "knock out"
    note = f"{verb} {', '.join(names)} in {queries.describe(site.name for site in sites)}"
    return editing(model, _edits(dict.fromkeys(sites, chosen), queries, keep), note, tokens=queries)


def _edits(
    relations: Mapping[Site, Sequence[Relation]],
    queries: Selection | None,
    keep: bool,
    even: bool = False,
) -> dict[str, Edit]:
    def edit(layer: int, pattern: Tensor, forward_pass: Pass) -> Tensor:
        removed = torch.zeros_like(pattern, dtype=torch.bool)
        for site in (site for site in relations if site.layer == layer):
            holds = torch.zeros_like(removed[:, 0])
            for relation in relations[site]:
                holds |= forward_pass.relates(relation)
            removed[:, site.head] = ~holds if keep else holds
        if queries is not None and not queries.is_everything:
            removed &= forward_pass.chosen(queries)[:, None, :, None]
        if even:
            return (~removed / (~removed).sum(-1, keepdim=True).clamp(min=1)).to(pattern)
        return pattern.masked_fill(removed, 0.0)

    layers = {site.layer for site in relations}
    edits: dict[str, Edit] = {
        f"blocks.{layer}.attn.hook_pattern": partial(edit, layer) for layer in layers
    }
    # A user's relation is given every key, so under teacher forcing it could read later ones.
    if all(is_built_in(relation) for of_head in relations.values() for relation in of_head):
        return edits
    return {hook: StepwiseEdit(edit) for hook, edit in edits.items()}
