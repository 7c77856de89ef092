"""Two conditions' attention on the same tokens, lined up for a comparison."""

from dataclasses import replace

import numpy as np

from interp.analyses.attention.heads import AttentionMaps
from interp.errors import InputError, check_type
from interp.views import words


def aligned_maps(against: AttentionMaps, maps: AttentionMaps) -> AttentionMaps:
    """`against`, with the heads of `maps` and its order of tokens."""
    check_type(against, AttentionMaps, "against= what interp.attention_maps returned")
    _check_same_tokens(against, maps)
    if missing := [head for head in maps.heads if head not in against.heads]:
        raise InputError(
            f"The maps to compare against lack {', '.join(missing)}. Choose heads that both have."
        )
    heads = [against.heads.index(head) for head in maps.heads]
    order = np.argsort(against.positions)[maps.positions]
    patterns = against.patterns[np.ix_(heads, order, order)]
    return replace(maps, patterns=patterns, intervention=against.intervention)


def condition_names(maps: AttentionMaps, against: AttentionMaps) -> tuple[str, str, str]:
    """Each by its intervention, and then their difference."""
    first, second = (words.value("intervention", side.intervention) for side in (maps, against))
    if first == second:  # as of two models
        first, second = f"{first} (first)", f"{second} (second)"
    return first, second, f"difference: {first} \N{MINUS SIGN} {second}"


def _check_same_tokens(against: AttentionMaps, maps: AttentionMaps) -> None:
    given, expected = _tokens_by_position(against), _tokens_by_position(maps)
    if given == expected:
        return
    if len(given) != len(expected):
        cause = f"they have {len(given)} tokens, not {len(expected)}"
    else:
        at = next(index for index in range(len(expected)) if given[index] != expected[index])
        cause = f"position {at} holds {given[at]!r}, not {expected[at]!r}"
    raise InputError(
        f"The maps to compare against are of other tokens: {cause}. Use the same batch and row, "
        "and mode='teacher' if the two answers differ."
    )


def _tokens_by_position(maps: AttentionMaps) -> list[str]:
    return [maps.tokens[index] for index in np.argsort(maps.positions)]
