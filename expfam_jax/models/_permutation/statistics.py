"""Kernel tests by permutation: MMD for two samples, and HSIC for independence."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import PrecisionWarning, nan_unless, warn
from expfam_jax._core.labels import (
    require_same_rows,
)
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.progress import Progress
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.families._base import require_key
from expfam_jax.kernels import Kernel, Linear
from expfam_jax.kernels._matrices.gram import _gram, prepare
from expfam_jax.kernels._matrices.matvec import _matvec, in_blocks

# The most entries in a table of permutations, a whole Gram matrix or a strip of one.
_ENTRIES = 2**22
# With fewer permutations at a time, the kernel's values would cost more than their products.
_LEAST_PERMUTATIONS = 64


class PermutationTest(Pytree):
    """The result of `mmd` or `hsic`.

    Attributes:
        statistic: The estimate, which is differentiable.
        p_value: The share of the permutations, with the data as one more, that give at least
            that statistic. None if no `key` was given.
        null: The statistic of each permutation.
    """

    statistic: Array
    p_value: Array | None
    null: Array


@computes_as_given
@on_any_mesh
def mmd(
    k: Any, x: Any, y: Any, *, key: Any = None, permutations: int = 999, progress: bool = False
) -> PermutationTest:
    """Whether x and y come from one distribution, by the squared maximum mean discrepancy.

    The estimate is unbiased, so it may be negative. Memory is linear in the points.

    Args:
        k: A kernel, or any symmetric function of two points.
        x: A sample of at least two points, as for `kernels.gram`.
        y: Another.
        key: A random key for the permutations. Without it, only the statistic is computed.
        permutations: How many to draw.
        progress: Report an eager test on stderr.
    """
    kernel, x, y = prepare(k, x, y)
    if y is None or min(len(x), len(y)) < 2:
        raise ValueError("`x` and `y` must each have at least two points.")
    keys = _keys(key, permutations)
    if isinstance(kernel, Linear):  # an offset changes nothing but the rounding
        x, y = x - x[0], y - x[0]
    return _run(functools.partial(_mmd, kernel, x, y), keys, progress)


@computes_as_given
@on_any_mesh
def hsic(
    k: Any,
    x: Any,
    y: Any,
    *,
    k_y: Any = None,
    key: Any = None,
    permutations: int = 999,
    progress: bool = False,
) -> PermutationTest:
    """Whether paired x and y are independent, by the Hilbert–Schmidt independence criterion.

    The estimate is tr(KHLH)/n², for Gram matrices K and L and the centring matrix H.

    Args:
        k: The kernel on x.
        x: At least two points, as for `kernels.gram`.
        y: One point for each of x. Its columns may be different ones.
        k_y: The kernel on y; by default `k`.
        key: A random key for the permutations. Without it, only the statistic is computed.
        permutations: How many to draw. Each takes one pass over both matrices.
        progress: Report an eager test on stderr.
    """
    require_same_rows(x=x, y=y)
    first, x, _ = prepare(k, x)
    try:
        second, y, _ = prepare(k if k_y is None else k_y, y)
    except ValueError as error:
        raise type(error)(str(error).replace("`x`", "`y`").replace(" x[", " y[")) from None
    if len(x) != len(y) or len(x) < 2:
        raise ValueError(
            f"`x` and `y` must have one row for each of at least two pairs, but have {len(x)} and "
            f"{len(y)}."
        )
    x, y = (p - p[0] if isinstance(k, Linear) else p for k, p in ((first, x), (second, y)))
    test = _hsic if len(x) ** 2 <= _ENTRIES else _hsic_by_strips
    return _run(functools.partial(test, first, x, second, y), _keys(key, permutations), progress)


def _keys(key: Any, permutations: int) -> Array:
    count = as_count("permutations", permutations, 1)
    if key is None:
        return jax.random.split(jax.random.key(0), 0)
    require_key(key)
    return jax.random.split(key, count)


def _run(test: Any, keys: Array, progress: bool) -> PermutationTest:
    if not progress or not len(keys):
        return _result(*test(keys))
    size, nulls = max(len(keys) // 16, 64), []
    with Progress("permutations", True) as line:
        for start in range(0, len(keys), size):
            statistic, null, *rest = jax.block_until_ready(test(keys[start : start + size]))
            nulls.append(null)
            line.update(f"{start + len(null):,} of {len(keys):,}")
    return _result(statistic, jnp.concatenate(nulls), *rest)


def _result(statistic: Array, null: Array, rounding: Array, imprecise: Array) -> PermutationTest:
    if not is_traced(statistic):
        require("k", np.isfinite(statistic), "give a finite statistic", statistic, "Rescale x.")
        if imprecise:
            warn(
                f"The kernel's values hardly vary beyond the rounding of {statistic.dtype}, so the "
                "test may see nothing. Centre the points, shorten the lengthscale or use float64.",
                PrecisionWarning,
            )
    # A permutation that ties with the data must count, however the two were rounded.
    share = (1 + jnp.sum(null >= statistic - rounding, dtype=null.dtype)) / (1 + len(null))
    p_value = nan_unless(jnp.isfinite(statistic), share) if len(null) else None
    return PermutationTest(statistic, p_value, null)


@compiled
def _mmd(kernel: Kernel, x: Array, y: Array, keys: Array) -> tuple[Array, ...]:
    size = max(_LEAST_PERMUTATIONS, _ENTRIES // (len(x) + len(y)))
    if len(keys) <= size:
        return _mmd_at_once(kernel, x, y, keys)
    statistic, _, *rest = _mmd_at_once(kernel, x, y, keys[:0])
    batches = in_blocks(jnp.arange(len(keys)), size, "edge")
    null = jax.lax.map(jax.checkpoint(lambda i: _mmd_at_once(kernel, x, y, keys[i])[1]), batches)
    return statistic, null.reshape(-1)[: len(keys)], *rest


def _mmd_at_once(kernel: Kernel, x: Array, y: Array, keys: Array) -> tuple[Array, ...]:
    """One product gives every permutation's sum. With contrasts c that sum to zero, the statistic
    is cᵀKc less its diagonal, plus terms in the row sums that make each block's sum a mean."""
    (n, m), points = (len(x), len(y)), jnp.concatenate([x, y])
    first = jnp.arange(n + m) < n
    groups = jnp.vstack([first, jax.vmap(lambda key: jax.random.permutation(key, first))(keys)]).T
    contrasts = jnp.where(groups, 1 / n, -1 / m).astype(x.dtype)
    columns = jnp.column_stack([jnp.ones(n + m, x.dtype), contrasts])
    products = _matvec(kernel, points, columns, None)
    means, products = products[:, :1] / (n + m), products[:, 1:]
    # Each point's mean kernel value with its own group, less that with itself.
    own = means + jnp.where(groups, m / (n + m), -n / (n + m)).astype(x.dtype) * products
    excess = own - kernel._diagonal(points)[:, None]
    pairs = jnp.where(groups, 1 / (n * (n - 1)), 1 / (m * (m - 1))).astype(x.dtype)
    statistics = jnp.sum(contrasts * products + pairs * excess, axis=0)
    diagonal = kernel._diagonal(points)
    size = jnp.mean(abs(diagonal)) / min(n, m) ** 0.5 + abs(statistics[0])
    imprecise = _is_imprecise(diagonal, jnp.mean(diagonal - means[:, 0]))
    return statistics[0], statistics[1:], 8 * jnp.finfo(x.dtype).eps * size, imprecise


@compiled
def _hsic(k: Kernel, x: Array, k_y: Kernel, y: Array, keys: Array) -> tuple[Array, ...]:
    def centred(matrix: Array) -> Array:
        matrix -= matrix.mean(axis=0)
        return matrix - matrix.mean(axis=1, keepdims=True)

    a, b = centred(_gram(k, x, None)), centred(_gram(k_y, y, None))

    def permuted(key: Array) -> Array:
        order = jax.random.permutation(key, len(x))
        return jnp.mean(a * b[order][:, order])

    rounding = 16 * jnp.finfo(jnp.result_type(a, b)).eps * jnp.mean(abs(a * b))
    imprecise = _is_imprecise(k._diagonal(x), jnp.trace(a) / len(x))
    imprecise |= _is_imprecise(k_y._diagonal(y), jnp.trace(b) / len(x))
    return jnp.mean(a * b), jax.lax.map(permuted, keys), rounding, imprecise


@compiled
def _hsic_by_strips(k: Kernel, x: Array, k_y: Kernel, y: Array, keys: Array) -> tuple[Array, ...]:
    """`_hsic`, which computes a few rows of both matrices when it needs them."""
    n = len(x)
    width = max(1 if kernel._lean else points.size // n for kernel, points in ((k, x), (k_y, y)))
    height = max(1, _ENTRIES // (4 * n * width))
    strips = (
        in_blocks(jnp.arange(n), height, "edge"),
        in_blocks(jnp.ones(n, bool), height, "constant"),
    )
    x_means, y_means = (
        _matvec(kernel, points, jnp.full(n, 1 / n, points.dtype), None)
        for kernel, points in ((k, x), (k_y, y))
    )

    def centred(kernel: Kernel, points: Array, means: Array, rows: Array) -> Array:
        with jax.default_matmul_precision("highest"):  # for a user's products
            block = kernel._block(points[rows], points)
        return (block - means) - (means[rows] - means.mean())[:, None]

    def moments(order: Array) -> Array:
        """The means of the products, and of their sizes."""
        points, means = y[order], y_means[order]

        @jax.checkpoint
        def strip(part: tuple[Array, Array]) -> Array:
            rows, own = part
            terms = centred(k, x, x_means, rows) * centred(k_y, points, means, rows)
            sums = jnp.stack([terms.mean(axis=1), abs(terms).mean(axis=1)])
            return jnp.where(own, sums, 0).sum(axis=1)

        return jax.lax.map(strip, strips).sum(axis=0) / n

    statistic, size = moments(jnp.arange(n))
    null = jax.lax.map(lambda key: moments(jax.random.permutation(key, n))[0], keys)
    first, second = k._diagonal(x), k_y._diagonal(y)
    imprecise = _is_imprecise(first, jnp.mean(first - x_means))
    imprecise |= _is_imprecise(second, jnp.mean(second - y_means))
    return statistic, null, 16 * jnp.finfo(statistic.dtype).eps * size, imprecise


def _is_imprecise(diagonal: Array, variance: Array) -> Array:
    """Whether rounding is some percent of a permutation's statistic, given the images' variance."""
    eps = jnp.finfo(diagonal.dtype).eps
    return abs(variance) < 80 * eps * len(diagonal) ** 0.5 * jnp.mean(abs(diagonal))
