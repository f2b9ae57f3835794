"""Gram matrices on the host, so that small eager problems of any size share one compilation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, require
from expfam_jax._core.devices import is_on_host
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._matrices.gram import _gram, prepare
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.kernels._members import reads_members
from expfam_jax.models._shared.gram_rows import TILE, repeated

NOT_FINITE = "The kernel overflows or is undefined there. Rescale the points, or change the kernel."


def is_staged(kernel: Kernel, x: Array, *others: Any) -> bool:
    """Whether the work is traced, if only through an enclosing `jit` or a function's closure."""
    if is_traced(kernel, x, others):
        return True
    return is_traced(_probe(kernel, np.zeros((1, *x.shape[1:]), x.dtype)))


@jax.jit
def _probe(kernel: Kernel, point: Any) -> Array:
    return kernel._diagonal(point)


def host_gram(kernel: Kernel, x: Array) -> np.ndarray:
    """The Gram matrix of concrete points, read-only, checked to be finite and symmetric."""
    matrix = _small(kernel, x, x) if len(x) <= TILE else np.asarray(_gram(kernel, x, None))
    require("K", np.isfinite(matrix), "be finite", matrix, NOT_FINITE)
    if not kernel._symmetric:
        slack = np.finfo(x.dtype).eps ** 0.5 * np.abs(matrix).max()
        cure = "`k` must give k(a, b) = k(b, a)."
        require("K", np.abs(matrix - matrix.T) <= slack, "equal its transpose", matrix, cure)
    return matrix


@on_any_mesh
def expansion(k: Kernel, new: Any, points: Any, coefficients: Any, offset: Any = 0) -> Array:
    """Σⱼ k(new[i], points[j]) · coefficients[j] + offset, for a user's new points."""
    if not reads_members(k, new) and (shape := as_numbers("x", new).shape)[1:] != points.shape[1:]:
        raise ValueError(
            f"`x` must have the columns of the training points, of shape {points.shape}, but has "
            f"shape {shape}. Give one row per point; a single point `p` is `p[None]`."
        )
    kernel, new, points = prepare(k, new, points)
    coefficients = as_float("coefficients", coefficients, new.dtype, advice=None)
    if coefficients.size == 0:
        return jax.device_put(np.zeros((len(new), 0), new.dtype))
    if is_staged(kernel, new, points, coefficients, offset):
        return _matvec(kernel, new, coefficients, points) + offset
    if not all(map(is_on_host, (new, points, coefficients))):
        result = _matvec(kernel, new, coefficients, points) + jnp.asarray(offset, new.dtype)
        require("result", jnp.isfinite(result), "be finite", result, NOT_FINITE)
        return result
    if max(len(new), len(points)) <= TILE:
        with np.errstate(all="ignore"):
            values = _small(kernel, new, points) @ np.asarray(coefficients)
    else:
        values = np.asarray(_matvec(kernel, new, coefficients, points))
    require("result", np.isfinite(values), "be finite", values, NOT_FINITE)
    return jax.device_put(values + np.asarray(offset, values.dtype))


def _small(kernel: Kernel, x: Array, y: Array) -> np.ndarray:
    rows, columns = (repeated(np.asarray(p), TILE) for p in (x, y))
    return np.asarray(_gram(kernel, rows, columns))[: len(x), : len(y)]
