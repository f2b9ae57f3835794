"""The prediction of every kernel model: a weighted sum of kernels at its stored points."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_on_host
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.matvec import _matvec, padded_matvec
from expfam_jax.kernels._matrices.padded import by_tiles
from expfam_jax.kernels._members import reads_members
from expfam_jax.models._shared import gram_rows

# Beyond so many outputs, a product on the host takes longer than the kernel's values.
_OUTPUTS = 10


def is_staged(kernel: Kernel, x: Array, *others: Any) -> bool:
    """Whether the work is traced, if only through an enclosing `jit` or a function's closure."""
    if is_traced(kernel, x, others):
        return True
    return is_traced(_probe(kernel, np.zeros((1, *x.shape[1:]), x.dtype)))


@compiled
def _probe(kernel: Kernel, point: Any) -> Array:
    return kernel._diagonal(point)


def expansion(
    k: Kernel, new: Any, points: Any, coefficients: Any, offset: Any = 0, *, sparse: bool = False
) -> Any:
    """Σⱼ k(new[i], points[j]) · coefficients[j] + offset; in NumPy if all lie on the host.

    The number of points of a `sparse` model differs widely from fit to fit, so all of up to a few
    thousand share one program.
    """
    require_columns(k, new, points)
    kernel, new, points = prepare(k, new, points)
    (n, m), dtype = (len(new), len(points)), new.dtype
    if coefficients.size == 0:
        return np.zeros((n, 0), dtype)
    arrays = new, points, coefficients, offset
    # A sparse model cannot have been fitted under a trace, so its function captures no tracer.
    staged = is_traced(kernel, arrays) if sparse else is_staged(kernel, *arrays)
    if staged or not all(map(is_on_host, arrays)):
        result = _matvec(kernel, new, jnp.asarray(coefficients, dtype), points)
        require("result", jnp.isfinite(result), "be finite", result, gram_rows.NOT_FINITE)
        return result + jnp.asarray(offset, dtype)
    new, vectors = np.asarray(new), np.asarray(coefficients, dtype)
    with jax.core.eval_context():  # concrete arguments may be constants of a traced function
        few = vectors.size <= _OUTPUTS * m
        if max(n, m) <= (gram_rows.TILED if sparse and few else gram_rows.TILE):
            matrix = by_tiles(kernel, new, points, (gram_rows.TILE,) * 2, mirror=False)
            values = np.einsum("ij,j...->i...", matrix, vectors)
        else:
            values = np.asarray(padded_matvec(kernel, new, vectors, points))[:n]
    if not np.isnan(vectors).any():  # a fit that failed gives NaN
        require("result", np.isfinite(values), "be finite", values, gram_rows.NOT_FINITE)
    return values + np.asarray(offset, dtype)


def require_columns(k: Kernel, new: Any, points: Any, name: str = "x") -> None:
    if not reads_members(k, new) and (shape := as_numbers(name, new).shape)[1:] != points.shape[1:]:
        raise ValueError(
            f"`{name}` must have the columns of the training points, of shape {points.shape}, but "
            f"has shape {shape}. Give one row per point; a single point `p` is `p[None]`."
        )


def labels_at(classes: Any, index: Any, scores: Any) -> Array:
    """Where traced scores are NaN, the least integer, which is never a class."""
    if isinstance(index, np.ndarray) and not is_traced(classes):
        return jax.device_put(np.asarray(classes)[index])
    known = ~jnp.isnan(scores).reshape(len(index), -1).any(axis=1)
    return jnp.where(known, jnp.asarray(classes)[index], np.int32(-(2**31)))
