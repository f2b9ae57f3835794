"""RBF Gram matrices and matrix-free products, on standard normal points with γ = 1/d."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.family_members import in_each_precision
from benchmarks.limits import Work
from benchmarks.race import Race, in_fresh_process, peak_memory, race
from expfam_jax import kernels

_GRAM_TARGETS = {"float32": {3: 3, 64: 2, 784: 1.7}, "float64": {3: 2, 64: 1.7, 784: 1.2}}
_CHECKED_ROWS = 64


def races(scale: float) -> Iterator[Race]:
    yield from in_each_precision(
        lambda dtype: (_gram(int(4096 * scale), d, dtype) for d in _GRAM_TARGETS[dtype])
    )
    with jax.enable_x64(False):
        yield _matvec(int(20_000 * scale), 3, 8)
        last = _matvec(int(20_000 * scale), 32, 6)
    peak = in_fresh_process(_matvec_memory, int(100_000 * scale))
    last.notes.append(
        f"A process that multiplies {int(1e5 * scale):,} points peaks at {peak / 1e6:.0f} MB"
    )
    yield last


def _problem(n: int, d: int, dtype: str) -> tuple[np.ndarray, kernels.RBF, np.ndarray]:
    """Points, the kernel, and the first rows of the exact matrix."""
    x = np.random.default_rng(0).standard_normal((n, d)).astype(dtype)
    return x, kernels.RBF((d / 2) ** 0.5), np.exp(-cdist(x[:_CHECKED_ROWS], x, "sqeuclidean") / d)


def _judge(exact: np.ndarray, dtype: str, answer: Any, _: Any) -> tuple[float, str]:
    error = abs(np.asarray(answer)[:_CHECKED_ROWS] - exact).max() / abs(exact).max()
    return error, "" if error < (1e-5 if dtype == "float32" else 1e-12) else "is inexact"


def _gram(n: int, d: int, dtype: str) -> Race:
    import tinygp

    x, k, exact = _problem(n, d, dtype)
    theirs = jax.jit(lambda x: tinygp.kernels.ExpSquared(float(k.lengthscale))(x, x))
    return race(
        f"RBF Gram matrix: {n:,} points in {d} dimensions, {dtype}",
        {"gram": lambda: kernels.gram(k, x)},
        {"scikit-learn": lambda: rbf_kernel(x, gamma=1 / d)},
        functools.partial(_judge, exact, dtype),
        target=_GRAM_TARGETS[dtype][d],
        rounds=7,
        work=Work(n * n * x.itemsize, n * n * d, dtype),  # half of the pairs
        # Its differences may be stored whole: 53 GB at d = 784.
        beside={"tinygp": lambda: theirs(x)} if d <= 64 else {},
    )


def _keops(x: np.ndarray, v: np.ndarray) -> np.ndarray:
    from pykeops.numpy import LazyTensor

    squared = LazyTensor(x[:, None]).sqdist(LazyTensor(x[None]))
    return ((-squared / x.shape[1]).exp() @ v[:, None])[:, 0]


def _in_blocks(x: np.ndarray, v: np.ndarray) -> np.ndarray:
    blocks = np.array_split(x, max(1, len(x) // 256))
    return np.concatenate([rbf_kernel(block, x, gamma=1 / x.shape[1]) @ v for block in blocks])


def _matvec(n: int, d: int, target: float) -> Race:
    x, k, exact = _problem(n, d, "float32")
    v = np.random.default_rng(1).standard_normal(n).astype(np.float32)
    peers: dict[str, Callable[[], Any]] = {
        "KeOps": lambda: _keops(x, v),
        "scikit-learn in blocks": lambda: _in_blocks(x, v),
    }
    return race(
        f"RBF matrix times a vector: {n:,} points in {d} dimensions, float32",
        {"matvec": lambda: kernels.matvec(k, x, v)},
        peers,
        functools.partial(_judge, exact @ v, "float32"),
        target=target,
        rounds=3,
        work=Work(x.nbytes, n * n * (d + 2), x.dtype),
    )


def _matvec_memory(n: int) -> int:
    x = np.random.default_rng(0).standard_normal((n, 3)).astype(np.float32)
    kernels.matvec(kernels.RBF(), x, x[:, 0]).block_until_ready()
    return peak_memory()
