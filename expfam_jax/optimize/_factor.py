"""Inverting a Hessian that may be badly scaled or singular."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from expfam_jax._core.arrays import HIGHEST


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=HIGHEST)


def inverse_factor(hessian: jax.Array, damping: jax.Array | float = 0.0) -> jax.Array:
    """Return S with SSᵀ = (H + diag(damping))⁻¹, up to a ridge at the level of rounding.

    Keeping the factor, and not the inverse, keeps every direction a descent direction.
    """
    identity = jnp.eye(len(hessian), dtype=hessian.dtype)
    limits = jnp.finfo(hessian.dtype)
    hessian = hessian + identity * damping
    diagonal = jnp.abs(jnp.diagonal(hessian))
    unit = jax.lax.rsqrt(jnp.where(diagonal > limits.tiny, diagonal, 1))
    scaled = hessian * unit[:, None] * unit[None, :]

    # Rounding can leave a singular matrix slightly indefinite: raise the ridge until it is not.
    def failed(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        ridge, lower = carry
        return ~jnp.all(jnp.diagonal(lower) > 0) & (ridge < 1e6)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ridge, _ = carry
        return 30 * ridge, jax.lax.linalg.cholesky(scaled + ridge * identity)

    first = jnp.asarray(4 * limits.eps, hessian.dtype)
    _, lower = jax.lax.while_loop(failed, attempt, (first, jnp.zeros_like(scaled)))
    return unit[:, None] * solve_triangular(lower, identity, lower=True).T
