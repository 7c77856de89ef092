"""Sizes that are refused before memory is allocated. Each is far above real use."""

from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any

from interp.errors import InputError

ITEM_POOL = 100_000
LABELS = 4_096
THREADS = 1_024
RUNS = 100_000
LAYERS = 64
WIDTH = 8_192
PARAMETERS = 500_000_000
BATCH_TOKENS = 500_000_000
STORED_VALUES = 2_000_000_000


def check_size(what: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise InputError(f"{what} would be {size:,}, and the limit is {limit:,}. {remedy}")


def listed(what: str, values: Iterable[Any], limit: int) -> list[Any]:
    """`list(values)`, without reading more of them than the limit allows."""
    first = list(islice(values, limit + 1))
    if len(first) > limit:
        raise InputError(f"{what} would be over the limit of {limit:,}. Take them in parts.")
    return first


def check_whole(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
