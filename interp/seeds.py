"""Random streams that leave the global generators alone."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from interp.limits import check_whole


def stream(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """An independent stream per (seed, purpose, index).

    Seed 0 for training and seed 0 for a user's sample therefore share no draws.
    """
    key = (zlib.crc32(purpose.encode()), index)
    return np.random.default_rng(
        np.random.SeedSequence(check_whole("seed", seed, 0), spawn_key=key)
    )


def torch_stream(seed: int, purpose: str) -> torch.Generator:
    return torch.Generator().manual_seed(int(stream(seed, purpose).integers(2**63)))


@contextmanager
def forked_generators(device: str | torch.device, seed: int | None = None) -> Iterator[None]:
    """For a user's code, which may draw from torch's global generators. They are put back after.

    Only those of the CPU and of `device` are touched: to read a GPU's generator is to start it.
    """
    device = torch.device(device)
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        if seed is not None and not is_cpu:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                torch.get_device_module(device).manual_seed(seed)
        yield
