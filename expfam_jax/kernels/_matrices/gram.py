"""`gram`, and the checks that every call makes on a kernel and its points."""

from collections.abc import Callable
from typing import Any

import jax

from expfam_jax._core.labels import (
    columns_by_name,
    columns_of,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.kernels._kernel import Kernel, as_kernel
from expfam_jax.kernels._matrices.padded import padded_gram
from expfam_jax.kernels._members import read_members
from expfam_jax.kernels._points import as_point_sets


@computes_as_given
@on_any_mesh
def gram(k: Callable[[jax.Array, jax.Array], Any], x: Any, y: Any = None) -> jax.Array:
    """Return the matrix of k(x[i], y[j]), in the dtype of the points.

    It needs memory for the result and one tile.

    Args:
        k: A kernel, or any function of two points that JAX can trace and that returns a scalar.
        x: Points, of shape (n, d), or (n,) for points that are numbers.
        y: Points with the same columns; by default `x`. The library's kernels then give an
            exactly symmetric matrix. Any other function is evaluated in both orders.

    Raises:
        ValueError: The points are empty, misshapen or not finite, a hyperparameter is outside
            its domain, or `k` returns more than a scalar. If it is traced, a bad point gives NaN
            in its row or column instead, and a bad hyperparameter gives NaN throughout.
        TypeError: The points are not real numbers, or `k` is not a real, traceable function.
        MemoryError: The result is larger than the device's memory.
    """
    kernel, x, y = prepare(k, x, y)
    cure = "`matvec` multiplies by it without forming it."
    require_room("The Gram matrix", (len(x), len(x if y is None else y)), x.dtype, cure)
    return padded_gram(kernel, x, y)


def prepare(k: Any, x: Any, y: Any = None) -> tuple[Kernel, jax.Array, jax.Array | None]:
    """Check a user's kernel and points, and give them one dtype."""
    kernel, x, y = read_members(as_kernel(k), x, y)
    y = columns_by_name("y", y, columns_of(x))
    kernel._check_labels(columns_of(x) or columns_of(y))
    given, (x, y) = {"x": x, "y": y}, as_point_sets(x, y)
    kernel = kernel._prepared(x.shape[1:], x.dtype)
    for name, points in given.items():
        if points is not None:
            kernel._check_cast(name, points, x.dtype)
    return kernel, x, y
