"""Inverting a Hessian that may be badly scaled or singular."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import Array, Scalar, dot

# Up to this size LAPACK gains little, costs several times the work under vmap, and imports SciPy.
_SMALL = 33


def inverse_factor(hessian: Array, damping: Scalar = 0.0) -> jax.Array:
    """Return the upper triangular S with SSᵀ = (H + diag(damping))⁻¹, up to rounding.

    Keeping the factor, and not the inverse, keeps every direction a descent direction.
    """
    identity, limits = jnp.eye(len(hessian), dtype=hessian.dtype), jnp.finfo(hessian.dtype)
    hessian = hessian + identity * damping
    diagonal = abs(jnp.diagonal(hessian))
    unit = 1 / jnp.sqrt(jnp.where(diagonal > limits.tiny, diagonal, 1))
    # A correlation beyond one comes from a diagonal entry lost in rounding.
    scaled = jnp.clip(hessian * unit[:, None] * unit, -1, 1)

    # Rounding can leave a singular matrix slightly indefinite: raise the ridge until it is not.
    def failed(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        ridge, factor = carry
        return ~jnp.all(jnp.isfinite(factor)) & (ridge < 1e6)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ridge, _ = carry
        return 30 * ridge, _inverse_cholesky(scaled + ridge * identity)

    first = jnp.asarray(4 * limits.eps, hessian.dtype)
    _, factor = jax.lax.while_loop(failed, attempt, (first, jnp.full_like(scaled, jnp.nan)))
    return unit[:, None] * factor.T


def _inverse_cholesky(matrix: jax.Array) -> jax.Array:
    """L⁻¹ where LLᵀ = matrix; not finite unless the matrix is positive definite."""
    if not 0 < len(matrix) <= _SMALL:
        return _by_lapack(matrix)
    return jax.lax.platform_dependent(matrix, cpu=_by_elimination, default=_by_lapack)


def _by_lapack(matrix: jax.Array) -> jax.Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.lax.linalg.triangular_solve(
        jax.lax.linalg.cholesky(matrix), identity, left_side=True, lower=True
    )


def _by_elimination(matrix: jax.Array) -> jax.Array:
    """The row operations that reduce the matrix to Lᵀ turn the identity into L⁻¹."""
    k = len(matrix)
    index = jnp.arange(k)

    def eliminate(j: jax.Array, pair: jax.Array) -> jax.Array:
        row = pair[j] * jax.lax.rsqrt(pair[j, j])
        below = jnp.where(index > j, row[:k], 0)
        return jnp.where((index == j)[:, None], row, pair - below[:, None] * row)

    pair = jnp.concatenate([matrix, jnp.eye(k, dtype=matrix.dtype)], axis=1)
    return jax.lax.fori_loop(0, k, eliminate, pair)[:, k:]


def solve_definite(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """matrix⁻¹ vector, which stays finite where the matrix is singular within rounding."""
    factor = inverse_factor(jax.lax.stop_gradient(matrix))

    def refined(times: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
        """The second pass takes out the bias of the factor's ridge."""
        first = dot(factor, dot(vector, factor))
        return first + dot(factor, dot(vector - times(first), factor))

    return jax.lax.custom_linear_solve(lambda v: dot(matrix, v), vector, refined, symmetric=True)
