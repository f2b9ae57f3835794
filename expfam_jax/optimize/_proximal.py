"""What a Newton step needs under an L1 penalty."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.optimize._drivers import Eager

_ROUNDS, _SWEEPS = 200, 8


def least_subgradient(x: np.ndarray, grad: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Of a function with this gradient, plus Σ slopes·|x|."""
    return np.where(x != 0, grad + slopes * np.sign(x), grad - grad.clip(-slopes, slopes))


def minimize_quadratic(
    hessian: np.ndarray, grad: np.ndarray, slopes: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """The z that minimises gᵀ(z − x) + (z − x)ᵀH(z − x)/2 + Σ slopes·|z|.

    Coordinate descent finds the signs, and a linear solve then finds the values.
    """
    z, goal = x, 1e-4 * abs(least_subgradient(x, grad, slopes)).max(initial=0)
    for _ in range(_ROUNDS * (goal > 0)):
        z = np.array(Eager().run(_sweeps, hessian, grad + hessian @ (z - x), slopes, z))
        least = least_subgradient(z, grad + hessian @ (z - x), slopes)
        if not abs(least).max() > goal:
            break
        used = np.flatnonzero((z != 0) | (slopes == 0))
        move = -np.linalg.solve(hessian[np.ix_(used, used)], least[used])
        crossing = (slopes[used] > 0) & (z[used] * move < 0)
        room = np.where(crossing, -z[used] / np.where(crossing, move, 1), np.inf)
        share = min(room.min(initial=1), 1)
        z[used] = np.where(room <= share, 0, z[used] + share * move)
        if not abs(least_subgradient(z, grad + hessian @ (z - x), slopes)).max() > goal:
            break
    return z


def _sweeps(hessian: Array, grad: Array, slopes: Array, z: Array) -> Array:
    def coordinate(grad: Array, given: Any) -> tuple[Array, Array]:
        j, row, slope, old = given
        free = old - grad[j] / row[j]
        new = free - jnp.clip(free, -slope / row[j], slope / row[j])
        return grad + (new - old) * row, new

    def sweep(_: int, state: Any) -> Any:
        return lax.scan(coordinate, state[0], (jnp.arange(len(z)), hessian, slopes, state[1]))

    return lax.fori_loop(0, _SWEEPS, sweep, (grad, z))[1]
