"""Time several things side by side, and profile one."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}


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
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def profile(work: Callable[[], object], rounds: int) -> tuple[float, str]:
    """The floating-point operations of a round's matrix products, and where its time goes.

    Fused attention counts in the time only. torch's FlopCounterMode cannot be used: it attaches
    hooks, which would send our model down the plain path.
    """
    with torch.profiler.profile(with_flops=True, record_shapes=True) as profiler:
        started = time.perf_counter()
        for _ in range(rounds):
            work()
        total = time.perf_counter() - started
    flops = 0.0
    seconds = defaultdict[str, float](float)
    for event in profiler.key_averages(group_by_input_shape=True):
        if event.key in _PRODUCTS:
            flops += event.flops / rounds
            by_vector = any(len(shape) == 3 and shape[1] == 1 for shape in event.input_shapes)
            kind = "matrix-vector products" if by_vector else "matrix products"
        else:
            kind = "fused attention" if "scaled_dot_product" in event.key else "other operators"
        seconds[kind] += event.self_cpu_time_total / 1e6
    seconds["outside torch"] = total - sum(seconds.values())
    shares = [f"{kind} {spent / total:.0%}" for kind, spent in sorted(seconds.items())]
    return flops, ", ".join(shares)
