"""The machine's bandwidth and rate of matrix products, and the least time that they leave a job."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Work(NamedTuple):
    """What a job cannot do without."""

    moved: float = 0
    """Bytes read and written."""
    flops: float = 0
    dtype: Any = np.float64

    def floor(self) -> tuple[float, str]:
        """In seconds, and the limit that sets it."""
        speed = bandwidth(self.moved)
        bounds = [(self.moved / speed, f"{self.moved / 1e6:,.0f} MB at {speed / 1e9:,.0f} GB/s")]
        if self.flops:
            rate = product_rate(np.dtype(self.dtype).name)
            text = f"{self.flops / 1e9:,.1f} Gflop at {rate / 1e9:,.0f} Gflop/s"
            bounds.append((self.flops / rate, text))
        return max(bounds)


def one_pass(*arrays: Any) -> Work:
    """Each of these is read or written once."""
    return Work(sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)))


def bandwidth(size: float) -> float:
    """Bytes per second on data of about this size, since small data stay in cache."""
    largest = 29 if jax.default_backend() == "cpu" else 32
    return _bandwidth(min(max(int(math.log2(max(size, 1))), 22), largest))


@functools.cache
def _bandwidth(power: int) -> float:
    """The better of a copy, counting both directions, and of a read."""
    x = jax.random.uniform(jax.random.key(0), (2**power // 2048, 256), np.float32)
    copy = jax.jit(lambda a: a + 1)
    best = 2 * x.nbytes / _seconds(lambda: copy(x))
    if jax.default_backend() == "cpu":
        host, v = np.random.default_rng(0).random((2**power // 400, 50)), np.ones(50)
        best = max(best, host.nbytes / _seconds(lambda: host @ v))
    return best


@functools.cache
def product_rate(dtype: str) -> float:
    """Flops per second at full precision, by the quicker of XLA and NumPy's BLAS."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    with jax.enable_x64(dtype == "float64"):
        a, b = jax.random.normal(jax.random.key(0), (2, side, side), dtype)
        product = jax.jit(functools.partial(jnp.matmul, precision="highest"))
        best = _seconds(lambda: product(a, b))
    if jax.default_backend() == "cpu":
        best = min(best, _seconds(functools.partial(np.matmul, np.asarray(a), np.asarray(b))))
    return 2 * side**3 / best


def _seconds(run: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    # The best of a second's worth, since a shared machine has slow spells.
    first = min(once(), once())
    return min(once() for _ in range(min(max(5, int(1 / first)), 500)))
