"""Two ways to move the origin of feature space: to the mean of φ, or to the image of a point."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, on_host, require_finite
from expfam_jax._core.casts import narrowed_by, require_resolved
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.labels import (
    columns_of,
    labels_of,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import can_pad, own_rows, padded, placed_as
from expfam_jax._core.rounding import computes_as_given, fits_as_given
from expfam_jax.kernels._catalogue.dot_product import Linear
from expfam_jax.kernels._kernel import Kernel, Unary, as_kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.kernels._matrices.padded import WHOLE, corner, pair_sizes
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.kernels._points import as_point_sets, keeps_points


@computes_as_given
def gram_centred_on_feature_mean(k: Callable[[Array, Array], Any], x: Any, y: Any = None) -> Array:
    """The matrix of (φ(a) − μ)ᵀ(φ(b) − μ), where μ is the mean of φ over the points `x`.

    This is the centring of kernel PCA and of scikit-learn's `KernelCenterer`.

    Args:
        k: A kernel, or any function of two points.
        x: The n points that define μ. They are the columns, b.
        y: New points for the rows, a, so that the result has shape (len(y), n); by default `x`.

    Raises:
        ValueError, TypeError, MemoryError: As for `gram`.
    """
    kernel, x, y = prepare(k, x, y)
    shape, cure = (len(x if y is None else y), len(x)), "Centre the vectors of `matvec` instead."
    require_room("The centred Gram matrix", shape, x.dtype, cure, copies=2)
    count = np.int32(len(x))
    if not can_pad(kernel, x, y) or math.prod(shape) > WHOLE:
        return _centred_gram(kernel, x, y, count)
    height, width = pair_sizes(*shape)
    matrix = _centred_gram(kernel, padded(x, width), y if y is None else padded(y, height), count)
    return jax.device_put(placed_as(matrix, corner(matrix, *shape)))


@compiled
def _centred_gram(kernel: Kernel, x: Array, y: Array | None, count: Array) -> Array:
    """About the first `count` points of x."""
    own = own_rows(len(x), count)

    def mean(values: Array) -> Array:
        return jnp.sum(values, axis=-1, where=own) / count

    if isinstance(kernel, Linear):  # moving the points first cancels no digits
        origin = jax.lax.stop_gradient(mean(x.T))
        x, y = x - origin, None if y is None else y - origin
    if y is None:
        matrix = _gram(kernel, x, None)
        rows = mean(matrix)
        columns = rows if kernel._symmetric else mean(matrix.T)
    else:
        matrix, share = _gram(kernel, y, x), own.astype(x.dtype) / count
        rows, times = mean(matrix), functools.partial(_matvec, kernel, x, y=None)
        columns = (
            times(share) if kernel._symmetric else jax.linear_transpose(times, share)(share)[0]
        )
    return matrix - (rows[:, None] + columns) + mean(columns)


class PointCentred(Unary):
    """(φ(x) − φ(point))ᵀ(φ(y) − φ(point))."""

    point: Any

    def _pair(self, x: Array, y: Array) -> Array:
        k, p = self.kernel._pair, self.point.reshape(x.shape)
        if isinstance(self.kernel, Linear):  # moving the points first cancels no digits
            return k(x - p, y - p)
        return (k(x, y) + k(p, p)) - (k(x, p) + k(p, y))

    def _block(self, x: Array, y: Array) -> Array:
        k, p = self.kernel._block, self.point.reshape(1, *x.shape[1:])
        if isinstance(self.kernel, Linear):
            return k(x - p, y - p)
        return (k(x, y) + self.kernel._diagonal(p)) - (k(x, p) + k(p, y))

    def _diagonal(self, x: Array) -> Array:
        return jax.vmap(self._pair)(x, x)

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        point = as_float("point", self.point, dtype, advice=None)
        if (features := math.prod(shape)) != point.size:
            raise ValueError(
                f"`point` has {point.size} features, but the points have {features}. "
                "Centre on a point with the same columns."
            )
        require_finite("point", point)
        prepared = super()._prepared(shape, dtype)._replace(point=point)
        prepared.kernel._check_cast("point", on_host(lambda p: p[None], self.point), dtype)
        return prepared

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        super()._check_cast(name, points, dtype)
        exact = narrowed_by(name, points, dtype)
        if exact is not None and isinstance(self.kernel, Linear) and not is_traced(self.point):
            rows = exact.reshape(len(exact), -1)
            distance = abs(rows - np.ravel(self.point)).max()
            require_resolved(name, rows, dtype, "its distance from the centre", distance)

    def _is_held(self) -> bool:
        return keeps_points(np.asarray(self.point)[None], self.kernel)

    def _in_domain(self) -> Array:
        return self.kernel._in_domain() & jnp.isfinite(self.point).all()


@fits_as_given
def kernel_centred_on_point(
    k: Callable[[Array, Array], Any], x: Any = None, *, point: Any = None
) -> Kernel:
    """The kernel (φ(a) − φ(p))ᵀ(φ(b) − φ(p)) = k(a, b) − k(a, p) − k(p, b) + k(p, p).

    The image of the mean is not the mean of the images, unless φ is linear. For that, see
    `gram_centred_on_feature_mean`.

    Args:
        k: A kernel, or any function of two points.
        x: Points whose mean is p.
        point: p itself, in place of `x`. Either way it is a leaf of the result, `.point`.

    Raises:
        ValueError: Both or neither of `x` and `point` are given, or one is misshapen or not finite.
    """
    if (x is None) == (point is None):
        raise ValueError("Give either `x`, to centre on its mean, or `point`, but not both.")
    labels = labels_of(point) if x is None else columns_of(x)
    held = True
    if point is None:
        points = as_point_sets(x, None)[0]
        held = is_traced(points) or keeps_points(points)
        # NumPy sums in a tree only along the last axis in memory.
        point = on_host(lambda a: a[0] + (a - a[0]).T.copy().mean(axis=-1), points)
    point = as_numbers("point", point)
    if point.ndim > 1 or not point.size:
        raise ValueError(
            f"`point` must be a number or a vector, but has shape {point.shape}. To centre on the "
            "mean of several points, pass them as `x`."
        )
    require_finite("point", point)
    point = (
        as_float("point", point, advice=None) if isinstance(point, Array) else point.astype(float)
    )
    return PointCentred(as_kernel(k), point)._replace(_labels=labels, _unheld=not held)
