"""Checksums, and short names for arrays, so that results on different ones are never pooled."""

import hashlib

import numpy as np
import torch
from torch import Tensor


def checksum(*parts: bytes | str | np.ndarray | Tensor) -> str:
    """The SHA-256 of their bytes, one after the other."""
    running = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if isinstance(part, np.ndarray):
            running.update(np.ascontiguousarray(part).data)
        else:
            running.update(part.encode() if isinstance(part, str) else part)
    return running.hexdigest()


def digest(*parts: bytes | str | np.ndarray | Tensor, size: int = 8) -> str:
    """Enough of a `checksum` to tell things apart by name."""
    return checksum(*parts)[:size]
