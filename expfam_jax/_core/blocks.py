"""Reductions over the rows of host data, a cache-sized block at a time."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# Small enough to stay in cache between two products, and for OpenBLAS to leave its threads idle.
_BLOCK_ENTRIES = 400_000
_MAX_BLOCK_ROWS = 65_536
# Passes are bound by memory, which a few threads saturate.
_MAX_THREADS = 8


def block_rows(width: int) -> int:
    """How many rows make a block, at `width` numbers a row."""
    return int(np.clip(_BLOCK_ENTRIES // max(width, 1), 64, _MAX_BLOCK_ROWS))


def reduce_blocks(
    fn: Callable[[slice], T],
    merge: Callable[[T, T], T],
    rows: int,
    width: int,
    *,
    threaded: bool = True,
) -> T:
    """Merge `fn` over consecutive slices of the rows, in a fixed order.

    Overflow raises no warning here, since trial steps overflow as a matter of course. Pass
    `threaded=False` where `fn` is a matrix product, for which BLAS brings its own threads.
    """
    size = block_rows(width)
    blocks = [slice(i, min(i + size, rows)) for i in range(0, rows, size)]
    interrupted = threading.Event()

    def run(share: list[slice]) -> T:
        with np.errstate(all="ignore"):
            total = fn(share[0])
            for block in share[1:]:
                if interrupted.is_set():
                    break
                total = merge(total, fn(block))
        return total

    threads = min(_cores(), _MAX_THREADS, len(blocks) // 3) if threaded else 1
    if threads <= 1:
        return run(blocks)
    cuts = np.linspace(0, len(blocks), threads + 1).astype(int)
    first, *rest = (blocks[cuts[i] : cuts[i + 1]] for i in range(threads))
    with ThreadPoolExecutor(threads - 1) as pool, np.errstate(all="ignore"):
        try:
            pending = [pool.submit(run, share) for share in rest]
            total = run(first)
            for part in pending:
                total = merge(total, part.result())
        finally:
            interrupted.set()
    return total


def _cores() -> int:
    """The cores that this process may use, within the usual OMP_NUM_THREADS limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores or 1, int(limit)) if limit.isdigit() else cores or 1
