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
from expfam_jax._core.padding import can_pad, own_rows, padded
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.families._base import require_key
from expfam_jax.kernels import Kernel, Linear
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.matvec import _matvec, in_blocks
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._permutation.rows import Rows
from expfam_jax.models._shared.checks import repeat_in_float64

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
    k: Any,
    x: Any,
    y: Any,
    *,
    key: Any = None,
    permutations: int = 999,
    progress: ProgressOption = False,
) -> PermutationTest:
    """Whether x and y come from one distribution, by the squared maximum mean discrepancy.

    The estimate is unbiased, so it may be negative. Memory is linear in the points.

    Args:
        k: A kernel, or any symmetric function of two points.
        x: A sample of at least two points, as for `kernels.gram`.
        y: Another.
        key: A random key for the permutations. Without it, only the statistic is computed.
        permutations: How many to draw.
        progress: Report an eager test on stderr, or to a function of the count done and share left.
    """
    kernel, x, y = prepare(k, x, y)
    if y is None or min(len(x), len(y)) < 2:
        raise ValueError("`x` and `y` must each have at least two points.")
    keys, xp = _keys(key, permutations), _numerics(kernel, x, y)
    points = xp.concatenate([xp.asarray(x), xp.asarray(y)])
    if isinstance(kernel, Linear):  # an offset changes nothing but the rounding
        points = points - points[0]
    rows = Rows.of(points, kernel, keys)
    test = functools.partial(_mmd, kernel, padded(points, rows.size), rows, np.int32(len(x)))
    return _run(test, keys, progress)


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
    progress: ProgressOption = False,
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
        progress: Report an eager test on stderr, or to a function of the count done and share left.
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
    keys, xp = _keys(key, permutations), _numerics(first, x, second, y)
    rows, pairs = (
        Rows.of(x, first, second, y, keys),
        ((first, xp.asarray(x)), (second, xp.asarray(y))),
    )
    x, y = (padded(p - p[0] if isinstance(k, Linear) else p, rows.size) for k, p in pairs)
    test = _hsic if rows.size**2 <= _ENTRIES else _hsic_by_strips
    return _run(functools.partial(test, first, x, second, y, rows), keys, progress)


def _numerics(*given: Any) -> Any:
    """NumPy, which compiles nothing, where it can be used."""
    return np if can_pad(given) else jnp


def _keys(key: Any, permutations: int) -> Array:
    count = as_count("permutations", permutations, 1)
    if key is not None:
        require_key(key)
    return _split(key, 0 if key is None else count)


@compiled(static_argnums=1)
def _split(key: Array | None, count: int) -> Array:
    return jax.random.split(jax.random.key(0) if key is None else key, count)


def _run(test: Any, keys: Array, progress: ProgressOption) -> PermutationTest:
    if progress is False or not len(keys):
        return _result(*test(keys))
    size, nulls = max(len(keys) // 16, 64), []
    with Progress("", progress) as line:
        for start in range(0, len(keys), size):
            statistic, null, *rest = jax.block_until_ready(test(keys[start : start + size]))
            nulls.append(null)
            line.count(start + len(null), len(keys), "permutations")
    return _result(statistic, jnp.concatenate(nulls), *rest)


def _result(statistic: Array, null: Array, rounding: Array, imprecise: Array) -> PermutationTest:
    if not is_traced(statistic):
        require("k", np.isfinite(statistic), "give a finite statistic", statistic, "Rescale x.")
        if imprecise:
            repeat_in_float64(statistic.dtype, "The kernel's values hardly vary beyond rounding")
            warn(
                f"The kernel's values hardly vary beyond the rounding of {statistic.dtype}, so the "
                "test may see nothing. Centre the points, shorten the lengthscale or use float64.",
                PrecisionWarning,
            )
    lost = imprecise if is_traced(statistic) else np.False_
    p_value = _p_value(statistic, null, rounding, lost) if len(null) else None
    return PermutationTest(statistic, p_value, null)


@compiled
def _p_value(statistic: Array, null: Array, rounding: Array, lost: Array) -> Array:
    # A permutation that ties with the data must count, however the two were rounded.
    share = (1 + jnp.sum(null >= statistic - rounding, dtype=null.dtype)) / (1 + len(null))
    return nan_unless(jnp.isfinite(statistic) & ~lost, share)


@compiled
def _mmd(kernel: Kernel, points: Array, rows: Rows, n: Array, keys: Array) -> tuple[Array, ...]:
    """The first n of the points are one sample, and the rest are the other."""
    test = functools.partial(_mmd_at_once, kernel, points, rows, n)
    size = max(_LEAST_PERMUTATIONS, _ENTRIES // len(points))
    if len(keys) <= size:
        return test(keys)
    statistic, _, *rest = test(keys[:0])
    batches = in_blocks(jnp.arange(len(keys)), size, "edge")
    null = jax.lax.map(jax.checkpoint(lambda i: test(keys[i])[1]), batches)
    return statistic, null.reshape(-1)[: len(keys)], *rest


def _mmd_at_once(
    kernel: Kernel, points: Array, rows: Rows, n: Array, keys: Array
) -> tuple[Array, ...]:
    """One product gives every permutation's sum. With contrasts c that sum to zero, the statistic
    is cᵀKc less its diagonal, plus terms in the row sums that make each block's sum a mean."""
    first, own, dtype = own_rows(rows.size, n), rows.own[:, None], points.dtype
    n, m = n.astype(dtype), (rows.count - n).astype(dtype)
    groups = jnp.vstack([first, jax.vmap(lambda key: rows.permuted(key, first))(keys)]).T
    contrasts = jnp.where(groups, 1 / n, -1 / m) * own
    products = _matvec(kernel, points, jnp.column_stack([own.astype(dtype), contrasts]), None)
    means, products = products[:, :1] / (n + m), products[:, 1:]
    # Each point's mean kernel value with its own group, less that with itself.
    diagonal = kernel._diagonal(points)
    excess = means + jnp.where(groups, m / (n + m), -n / (n + m)) * products - diagonal[:, None]
    pairs = jnp.where(groups, 1 / (n * (n - 1)), 1 / (m * (m - 1))) * own
    statistics = jnp.sum(contrasts * products + pairs * excess, axis=0)
    size = rows.mean(abs(diagonal)) / jnp.sqrt(jnp.minimum(n, m)) + abs(statistics[0])
    imprecise = _is_imprecise(rows, diagonal, diagonal - means[:, 0])
    return statistics[0], statistics[1:], 8 * jnp.finfo(dtype).eps * size, imprecise


@compiled
def _hsic(k: Kernel, x: Array, k_y: Kernel, y: Array, rows: Rows, keys: Array) -> tuple[Array, ...]:
    def centred(matrix: Array) -> Array:
        matrix -= rows.mean(matrix.T)
        return jnp.where(rows.own & rows.own[:, None], matrix - rows.mean(matrix)[:, None], 0)

    def mean(products: Array) -> Array:
        return jnp.sum(products) / rows.count / rows.count

    a, b = centred(_gram(k, x, None)), centred(_gram(k_y, y, None))

    def permuted(key: Array) -> Array:
        order = rows.permuted(key, jnp.arange(rows.size))
        return mean(a * b[order][:, order])

    rounding = 16 * jnp.finfo(jnp.result_type(a, b)).eps * mean(abs(a * b))
    imprecise = _is_imprecise(rows, k._diagonal(x), jnp.diagonal(a))
    imprecise |= _is_imprecise(rows, k_y._diagonal(y), jnp.diagonal(b))
    return mean(a * b), jax.lax.map(permuted, keys), rounding, imprecise


@compiled
def _hsic_by_strips(
    k: Kernel, x: Array, k_y: Kernel, y: Array, rows: Rows, keys: Array
) -> tuple[Array, ...]:
    """`_hsic`, which computes a few rows of both matrices when it needs them."""
    n = rows.size
    width = max(1 if kernel._lean else points.size // n for kernel, points in ((k, x), (k_y, y)))
    height = max(1, _ENTRIES // (4 * n * width))
    strips = in_blocks(jnp.arange(n), height, "edge"), in_blocks(rows.own, height, "constant")
    x_means, y_means = (
        _matvec(kernel, points, rows.own.astype(points.dtype) / rows.count, None)
        for kernel, points in ((k, x), (k_y, y))
    )

    def centred(kernel: Kernel, points: Array, means: Array, index: Array) -> Array:
        with jax.default_matmul_precision("highest"):  # for a user's products
            block = kernel._block(points[index], points)
        return (block - means) - (means[index] - rows.mean(means))[:, None]

    def moments(order: Array) -> Array:
        """The means of the products, and of their sizes."""
        points, means = y[order], y_means[order]

        @jax.checkpoint
        def strip(part: tuple[Array, Array]) -> Array:
            index, own = part
            terms = centred(k, x, x_means, index) * centred(k_y, points, means, index)
            sums = jnp.stack([rows.mean(terms), rows.mean(abs(terms))])
            return jnp.where(own, sums, 0).sum(axis=1)

        return jax.lax.map(strip, strips).sum(axis=0) / rows.count

    statistic, size = moments(jnp.arange(n))
    null = jax.lax.map(lambda key: moments(rows.permuted(key, jnp.arange(n)))[0], keys)
    first, second = k._diagonal(x), k_y._diagonal(y)
    imprecise = _is_imprecise(rows, first, first - x_means)
    imprecise |= _is_imprecise(rows, second, second - y_means)
    return statistic, null, 16 * jnp.finfo(statistic.dtype).eps * size, imprecise


def _is_imprecise(rows: Rows, diagonal: Array, spreads: Array) -> Array:
    """Whether rounding is some percent of a permutation's statistic.

    `spreads` are the images' squared distances from their mean.
    """
    eps, root = jnp.finfo(diagonal.dtype).eps, jnp.sqrt(rows.count.astype(diagonal.dtype))
    return abs(rows.mean(spreads)) < 80 * eps * root * rows.mean(abs(diagonal))
