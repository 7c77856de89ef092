"""The steps at which a run keeps its weights."""

import math
from typing import Literal

from interp.errors import InputError
from interp.limits import check_whole

# Every so many steps, or at steps that grow by a constant factor.
Spacing = int | Literal["log"]

_PER_DECADE = 10


def check_spacing(spacing: object) -> Spacing | None:
    if spacing is None:
        return None
    if not isinstance(spacing, str):
        return check_whole("snapshot_every", spacing)
    if spacing != "log":
        raise InputError(f"snapshot_every must be a number of steps or 'log', not {spacing!r}.")
    return "log"


def is_snapshot_due(spacing: Spacing | None, step: int, last_step: int) -> bool:
    """It depends on the step alone, so a resumed run keeps the same ones.

    Examples:
        >>> [step for step in range(61) if is_snapshot_due("log", step, 60)]
        [0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 60]
    """
    if spacing is None:
        return False
    if step in (0, last_step):
        return True
    if spacing == "log":
        nearest_power = round(_PER_DECADE * math.log10(step))
        return step == round(10 ** (nearest_power / _PER_DECADE))
    return step % spacing == 0
