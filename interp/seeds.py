"""Random streams that leave the global generators alone."""

import zlib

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
