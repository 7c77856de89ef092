"""Cut a batch into the rows that run together."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int, Integer

from interp.allocator import reuse_freed_memory
from interp.model.running.routes import Route
from interp.tasks import Batch

# Small enough to stay in the processor's cache, large enough to hide Python's overhead.
TOKENS_PER_PASS = 8_192
# A decoding step computes one position a row, so it pays to take more rows than a full pass does.
TOKENS_PER_DECODING = 32_768
# Drafts settle most rows, so this many leave about enough for one decoding.
TOKENS_PER_DRAFT = 131_072


def chunks(
    route: Route, sizes: Integer[np.ndarray, " batch"], tokens: int
) -> Iterator[Int[np.ndarray, " row"]]:
    """Row numbers, by the rows' `sizes` in tokens. A chunk has about `tokens`, sorted by size."""
    if route is Route.WHOLE:
        yield np.arange(len(sizes))
    elif route is Route.PREFIXES:
        yield from (np.flatnonzero(sizes == size) for size in np.unique(sizes))
    else:
        reuse_freed_memory()
        order = np.argsort(sizes, kind="stable")
        # The longest go first, so that later chunks fit in memory that has already been allocated.
        end = len(order)
        while end > 0:
            longest = int(sizes[order[end - 1]])
            n_rows = max(1, tokens // longest)
            start = max(0, end - n_rows)
            yield order[start:end]
            end = start


def split_batch(
    route: Route, batch: Batch, tokens: int = TOKENS_PER_PASS
) -> Iterator[tuple[Int[np.ndarray, " row"], Batch]]:
    """`chunks` of a batch, each with its row numbers. The whole batch's tokens are never built."""
    for rows in chunks(route, batch.suite.vocab.row_size(batch.lengths), tokens):
        yield rows, batch[rows]
