"""The one error that a user's mistake raises, and its wording for a name we don't know."""

import difflib
from collections.abc import Iterable, Sequence

_MOST_LISTED = 12


class InputError(ValueError):
    """A mistake in what was asked for. The message names the value and the remedy."""


def unknown(
    kind: str, value: object, choices: Iterable[object], most: int = _MOST_LISTED
) -> InputError:
    """The error for a name that is not one of `choices`, with the nearest one suggested.

    Examples:
        >>> print(unknown("task", "revers", ["copy", "reverse"]))
        Unknown task 'revers'. Did you mean 'reverse'? Choose from: copy, reverse.
    """
    by_folded = {str(choice).casefold(): str(choice) for choice in choices}
    nearest = difflib.get_close_matches(str(value).casefold(), by_folded, n=1, cutoff=0.5)
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    names = listed(list(by_folded.values()), most) or "none"
    return InputError(f"Unknown {kind} {value!r}.{hint} Choose from: {names}.")


def listed(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    """Names for a message: the first few, and a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def check_choice(kind: str, value: object, choices: Iterable[object]) -> None:
    known = list(choices)
    if value not in known:
        raise unknown(kind, value, known)


def check_choices(kind: str, values: str | Iterable[str], choices: Iterable[str]) -> list[str]:
    """One name or several, as a list without repeats. An empty selection is a mistake."""
    known = list(choices)
    names = list(dict.fromkeys(values)) if is_collection(values) else [values]
    if isinstance(values, set | frozenset):  # whose own order differs from process to process
        names.sort(key=lambda name: known.index(name) if name in known else -1)
    if not names:
        raise InputError(f"No {kind} was selected. Name at least one.")
    for name in names:
        check_choice(kind, name, known)
    return [str(name) for name in names]


def check_type(value: object, kind: type, wanted: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"Pass {wanted}, not a {type(value).__name__}.")


def check_ordered(what: str, values: object) -> None:
    if isinstance(values, set | frozenset):
        raise InputError(f"{what}: a set has no order, and here order matters. Pass a list.")


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)
