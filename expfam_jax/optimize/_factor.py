"""Inverting a Hessian that may be badly scaled or singular."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from expfam_jax._core.namespace import Array, loop, namespace


def inverse_factor(hessian: Array, damping: Array = 0.0) -> Array:
    """Return S with SSᵀ = (H + diag(damping))⁻¹, up to a ridge at the level of rounding.

    Keeping the factor, and not the inverse, keeps every direction a descent direction.
    """
    xp = namespace(hessian)
    identity, limits = xp.eye(len(hessian), dtype=hessian.dtype), xp.finfo(hessian.dtype)
    hessian = hessian + identity * damping
    diagonal = xp.abs(xp.diagonal(hessian))
    unit = 1 / xp.sqrt(xp.where(diagonal > limits.tiny, diagonal, 1))
    # A correlation beyond one comes from a diagonal entry lost in rounding.
    scaled = xp.clip(hessian * unit[:, None] * unit[None, :], -1, 1)

    # Rounding can leave a singular matrix slightly indefinite: raise the ridge until it is not.
    def failed(carry: tuple[Array, Array]) -> Array:
        ridge, factor = carry
        return ~(xp.all(xp.diagonal(factor) > 0) & xp.isfinite(factor.sum())) & (ridge < 1e6)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge, _ = carry
        return 30 * ridge, _inverse_cholesky(scaled + ridge * identity)

    first = xp.asarray(4 * limits.eps, hessian.dtype)
    _, factor = loop(xp, failed, attempt, (first, xp.zeros_like(scaled)))
    return unit[:, None] * factor.T


def _inverse_cholesky(matrix: Array) -> Array:
    """L⁻¹ where LLᵀ = matrix; not finite unless the matrix is positive definite."""
    if namespace(matrix) is np:
        try:  # not SciPy's triangular solve: its BLAS has threads of its own, which fight NumPy's
            return np.linalg.inv(np.linalg.cholesky(matrix).T).T
        except np.linalg.LinAlgError:
            return np.full_like(matrix, np.nan)
    if len(matrix) > 12:
        return _by_lapack(matrix)
    # At this size a call to LAPACK costs several times the work, which shows under vmap.
    return jax.lax.platform_dependent(matrix, cpu=_by_elimination, default=_by_lapack)


def _by_lapack(matrix: jax.Array) -> jax.Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jax.lax.linalg.cholesky(matrix), identity, lower=True)


def _by_elimination(matrix: jax.Array) -> jax.Array:
    """The row operations that reduce the matrix to Lᵀ turn the identity into L⁻¹."""
    k = len(matrix)
    index = jnp.arange(k)

    def eliminate(j: jax.Array, pair: jax.Array) -> jax.Array:
        row = pair[j] * jax.lax.rsqrt(pair[j, j])
        below = jnp.where(index > j, row[:k], 0)
        return jnp.where((index == j)[:, None], row, pair - below[:, None] * row[None, :])

    pair = jnp.concatenate([matrix, jnp.eye(k, dtype=matrix.dtype)], axis=1)
    return jax.lax.fori_loop(0, k, eliminate, pair)[:, k:]
