"""Reductions over the rows of host data, a cache-sized block at a time."""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# Small enough to stay in cache between two products.
_BLOCK_ENTRIES = 400_000
_MAX_BLOCK_ROWS = 65_536
# Data up to this size are in cache as a whole, and are left to BLAS as one block.
_SINGLE_BLOCK_ENTRIES = 1_000_000
# Passes are bound by memory, which a few threads saturate.
_MAX_THREADS = 8

_lock, _limit, _holders = threading.Lock(), ExitStack(), 0
_own = threading.local()


def reduce_blocks(fn: Callable[[slice], T], merge: Callable[[T, T], T], rows: int, width: int) -> T:
    """Merge `fn` over consecutive slices of rows with `width` numbers each, in a fixed order.

    Overflow raises no warning here, since trial steps overflow as a matter of course.
    """
    blocks, interrupted = _blocks(rows, width), threading.Event()

    def run(share: list[slice]) -> T:
        with np.errstate(all="ignore"):
            total = fn(share[0])
            for block in share[1:]:
                if interrupted.is_set():
                    break
                total = merge(total, fn(block))
        return total

    threads = _threads(blocks)
    if threads == 1:
        return run(blocks)
    cuts = [len(blocks) * i // threads for i in range(threads + 1)]
    first, *rest = (blocks[cuts[i] : cuts[i + 1]] for i in range(threads))
    with (
        own_threads(rows, width),
        ThreadPoolExecutor(threads - 1) as pool,
        np.errstate(all="ignore"),
    ):
        try:
            pending = [pool.submit(run, share) for share in rest]
            total = run(first)
            for part in pending:
                total = merge(total, part.result())
        finally:
            interrupted.set()
    return total


@contextmanager
def own_threads(rows: int, width: int) -> Iterator[None]:
    """Hold BLAS to one thread, if passes over such data bring their own.

    Its workers spin for a while after each call, and would take cores from the pass that follows.
    """
    global _holders
    if _threads(_blocks(rows, width)) == 1:
        yield
        return
    with _lock:  # calls may overlap, so the last one out restores the limit
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


def aligned(shape: tuple[int, ...]) -> np.ndarray:
    """An empty float64 array that JAX reads without a copy."""
    spare = np.empty(math.prod(shape) + 8)
    return spare[-spare.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)


def scratch(like: np.ndarray) -> np.ndarray:
    """A matrix of this shape and order, valid until this thread asks for the next.

    Fresh memory for each block would cost more in page faults than the work on it.
    """
    if like.size > 2 * _SINGLE_BLOCK_ENTRIES:
        return np.empty_like(like, np.float64)
    if len(getattr(_own, "buffer", ())) < max(like.size, 1):
        _own.buffer = np.empty(max(like.size, 1))
    order: Any = "F" if like.strides[0] < like.strides[1] else "C"
    return _own.buffer[: like.size].reshape(like.shape, order=order)


def _blocks(rows: int, width: int) -> list[slice]:
    # A power of two, so that blocks which are handed to JAX have few shapes.
    size = 1 << round(math.log2(min(max(_BLOCK_ENTRIES / max(width, 1), 64), _MAX_BLOCK_ROWS)))
    if rows * width <= _SINGLE_BLOCK_ENTRIES:
        size = _MAX_BLOCK_ROWS
    return [slice(i, min(i + size, rows)) for i in range(0, rows, size)]


def _threads(blocks: list[slice]) -> int:
    """Within the cores that this process may use, and the usual OMP_NUM_THREADS limit."""
    if len(blocks) < 4:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    most = int(limit) if limit.isdigit() else _MAX_THREADS
    return max(1, min(cores or 1, most, _MAX_THREADS, len(blocks) // 2))


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
