"""Time several things side by side."""

import statistics
import time
from collections.abc import Callable, Mapping


def medians(
    work: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, float]:
    """Seconds for each. They take turns, so that a slow spell of the machine falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + warm_up):
        for name, function in work.items():
            started = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[warm_up:]) for name, each in seconds.items()}
