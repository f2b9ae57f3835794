"""What a Newton step needs under an L1 penalty."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from expfam_jax.optimize._cg import Diagonal, System, conjugate_gradients
from expfam_jax.optimize._drivers import Traced

_ROUNDS, _SWEEPS = 200, 8


def least_subgradient(x: Any, grad: Any, slopes: Any) -> Any:
    """Of a function with this gradient, plus Σ slopes·|x|."""
    return grad + slopes * (x > 0) - slopes * (x < 0) - (x == 0) * grad.clip(-slopes, slopes)


def proximal_step(
    hessian: jax.Array, shift: jax.Array, grad: jax.Array, slopes: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The d that minimises dᵀHd/2 − gᵀd + Σ slopes·|x − d|, and its length in the metric of H.

    H has `shift` added to its diagonal. Coordinate descent finds the signs of z = x − d, and a
    linear solve then finds the values.
    """
    hessian += jnp.diag(shift)
    goal = 1e-4 * abs(least_subgradient(x, grad, slopes)).max(initial=0)

    def unmet(z: jax.Array, pull: jax.Array) -> jax.Array:
        return abs(least_subgradient(z, pull, slopes)).max(initial=0) > goal

    def with_signs(z: jax.Array, pull: jax.Array) -> tuple[jax.Array, jax.Array]:
        used, least = (z != 0) | (slopes == 0), least_subgradient(z, pull, slopes)
        system = System(-least * used, goal / 10, Diagonal(hessian.diagonal()))
        move = conjugate_gradients(Traced(), lambda v: hessian @ v * used, system).x
        room = jnp.where((slopes > 0) & (z * move < 0), -z / move, jnp.inf)
        share = room.min(initial=1)
        z = jnp.where(room <= share, 0, z + share * move)
        return z, grad + hessian @ (z - x)

    def improve(state: Any) -> Any:
        rounds, z, pull = state
        pull, z = _sweeps(hessian, pull, slopes, z)
        return rounds + 1, *lax.cond(unmet(z, pull), with_signs, lambda *same: same, z, pull)

    z = lax.while_loop(lambda s: (s[0] < _ROUNDS) & unmet(*s[1:]), improve, (0, x, grad))[1]
    return x - z, jnp.sqrt(abs((x - z) @ hessian @ (x - z)))


def bfgs(hessian: jax.Array, move: jax.Array, change: jax.Array) -> jax.Array:
    """The Hessian updated for this `change` of the gradient, unless rounding may have made that."""
    image = hessian @ move
    found, foreseen = move @ change, move @ image
    usable = (abs(move).max() > 1e-11) & (found > 0.1 * foreseen) & (foreseen > 0)
    update = jnp.outer(change, change / found) - jnp.outer(image, image / foreseen)
    return hessian + jnp.where(usable, update, 0)


def _sweeps(
    hessian: jax.Array, grad: jax.Array, slopes: jax.Array, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def coordinate(grad: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
        j, row, slope, old = given
        free = old - grad[j] / row[j]
        new = free - jnp.clip(free, -slope / row[j], slope / row[j])
        return grad + (new - old) * row, new

    def sweep(_: int, state: Any) -> Any:
        return lax.scan(coordinate, state[0], (jnp.arange(len(z)), hessian, slopes, state[1]))

    return lax.fori_loop(0, _SWEEPS, sweep, (grad, z))
