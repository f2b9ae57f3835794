"""Solving kernel ridge regression by a factorisation of the whole Gram matrix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._ridge.system import Solved, System, TooFewDigits
from expfam_jax.models._shared.gram_rows import checked_gram

Groups = tuple[tuple[int, ...], ...]


def by_cholesky(system: System, eager: bool) -> Solved:
    """If this fails when `eager` and in float64, the coefficients are those of least squares."""
    groups = _groups(system.alpha, system.y.size // len(system.y))
    if not eager:
        return _compiled(system, _gram(system.kernel, system.x, None), groups)
    gram = checked_gram(system.kernel, system.x)
    factorise: Callable[..., Solved] = _compiled
    if isinstance(gram, np.ndarray):  # XLA would hold a third matrix, and compile for each size
        system, factorise = jax.tree.map(np.asarray, system), _factorise
    with np.errstate(all="ignore"):
        coefficients, status, steps, _ = factorise(system, gram, groups)
        if status != Status.OK and gram.dtype == np.float32:
            raise TooFewDigits
        if status != Status.OK:
            coefficients = system.coefficients(_solve(system, gram, groups, _least_squares))
    return jax.device_put((coefficients, status, steps, np.zeros(system.y.shape[1:], gram.dtype)))


def _groups(alpha: Array, outputs: int) -> Groups:
    """The outputs that share each penalty, repeated up to one length."""
    penalties = np.broadcast_to(np.arange(alpha.size) if is_traced(alpha) else alpha, outputs)
    _, labels, counts = np.unique(penalties, return_inverse=True, return_counts=True)
    groups = (np.flatnonzero(labels == label) for label in range(len(counts)))
    return tuple(tuple(np.resize(group, counts.max()).tolist()) for group in groups)


def _factorise(system: System, gram: Array, groups: Groups) -> Solved:
    z, scale = _solve(system, gram, groups, _cholesky), system.scale
    return system.judge(z, scale * (gram @ (scale * z)) + system.alpha * z, Status.OK, 0)


@compiled(static_argnums=2)
def _compiled(system: System, gram: Array, groups: Groups) -> Solved:
    with jax.default_matmul_precision("highest"):
        coefficients, status, steps, error = _factorise(system, gram, groups)
    return coefficients, status, steps, jnp.zeros_like(error)


def _solve(system: System, gram: Array, groups: Groups, method: Callable[..., Any]) -> Array:
    xp, b, scale = system.xp, system.b, system.scale
    penalties = xp.broadcast_to(system.alpha, b.shape[1:])

    def one(group: Any) -> Any:
        matrix = gram * scale
        matrix *= scale.T
        # A point of weight zero is left out, even with no penalty.
        size = abs(matrix.diagonal()).max()
        shift = xp.where(system.weights > 0, penalties[group[0]], xp.where(size > 0, size, 1))
        if xp is np:
            matrix[np.diag_indices(len(b))] += shift
        else:
            matrix += jnp.diag(shift)
        return method(matrix.T, b[:, group], xp)  # LAPACK's order, which saves a copy

    table = np.array(groups)
    parts = [one(group) for group in table] if xp is np or len(table) == 1 else lax.map(one, table)
    return xp.hstack(parts)[:, np.unique(table, return_index=True)[1]]


def _cholesky(matrix: Any, b: Any, xp: Any) -> Any:
    import scipy.linalg  # late, since it is slow to import

    linalg = scipy.linalg if xp is np else jax.scipy.linalg
    try:
        factor = linalg.cho_factor(matrix, True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:  # where JAX gives NaN
        return b * np.nan
    return linalg.cho_solve(factor, b, check_finite=False)


def _least_squares(matrix: Any, b: Any, xp: Any) -> Any:
    return xp.linalg.lstsq(matrix, b, 8 * np.finfo(b.dtype).eps)[0]
