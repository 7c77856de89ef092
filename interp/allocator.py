"""Spare loops of mid-sized tensors a page fault on every page that they touch."""

import torch

# Just under the largest block that glibc lets move its thresholds.
_BLOCK_BYTES = 31 << 20


def reuse_freed_memory() -> None:
    """Allocate a block and free it, untouched.

    glibc hands blocks back to the system unless it has seen one twice as large freed: see
    M_MMAP_THRESHOLD in mallopt(3). Afterwards it keeps up to 62 MB. Elsewhere this does nothing.
    """
    torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
