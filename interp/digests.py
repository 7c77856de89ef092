"""Checksums, and short names for arrays, so that results on different ones are never pooled."""

import hashlib

import numpy as np
import torch
from torch import Tensor


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest(*arrays: np.ndarray | Tensor | str, size: int = 8) -> str:
    """Of their bytes, one after the other."""
    running = hashlib.sha256()
    for array in arrays:
        if isinstance(array, Tensor):
            array = array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        running.update(
            array.encode() if isinstance(array, str) else np.ascontiguousarray(array).data
        )
    return running.hexdigest()[:size]
