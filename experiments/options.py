"""The command line's options that are more than one number or word."""

import json
import re
from collections.abc import Sequence
from typing import Any

from interp.errors import InputError
from interp.limits import RUNS, check_size
from interp.runs.snapshots import Spacing, check_spacing

# In quotes, or whatever stands between commas and brackets.
_GRID_VALUE = re.compile(r""""([^"]*)"|'([^']*)'|([^][,\s](?:[^][,]*[^][,\s])?)""")


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        low, high = parse_range("--seeds", part)
        check_size("The seeds", len(seeds) + high - low + 1, RUNS, "Sweep them in parts.")
        seeds += range(low, high + 1)
    return seeds


def parse_spacing(text: str | None) -> Spacing | None:
    is_number = text is not None and re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", text)
    return check_spacing(int(text) if text and is_number else text)


def parse_range(option: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", text)):
        raise InputError(f"{option} takes a number or a range such as 3-7, not {text!r}.")
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise InputError(f"{option} {text} is an empty range. Write it as {high}-{low}.")
    return low, high


def parse_grid(options: Sequence[str]) -> dict[str, list[Any]]:
    """Values stay text, which each setting reads in its own way.

    Examples:
        >>> parse_grid(["heads=[1,4],[2]", "held_out=none, red circle"])
        {'heads': [['1', '4'], ['2']], 'held_out': ['none', 'red circle']}
    """
    grid: dict[str, list[Any]] = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        if key in grid:
            raise InputError(f"--grid has {key} twice. Put its values together, between commas.")
        quoted = _GRID_VALUE.sub(lambda value: json.dumps(value[value.lastindex or 0]), text)
        try:
            values = json.loads(f"[{quoted}]")
        except json.JSONDecodeError:
            values = []
        if not key or not values:
            raise InputError(
                f"--grid takes a key and its values, as in d_model=64,128 or heads=[1,4],[2,2], "
                f"not {option!r}."
            )
        grid[key] = values
    return grid
