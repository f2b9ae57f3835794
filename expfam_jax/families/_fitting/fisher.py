"""The inverse of a Fisher matrix, for standard errors, and whether rounding has spared it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax.optimize._factor import inverse_factor

# The share by which a standard error may move when η moves by a few roundings.
_STEADY = 3e-3
_FEW = 64


@compiled
def with_verdict(status: Array, errors: dict[str, Array]) -> Array:
    """The status of a fit, which is OK only if its errors are finite."""
    finite = [jnp.isfinite(e).reshape(*status.shape, -1).all(axis=-1) for e in errors.values()]
    lost = (status == Status.OK) & ~jnp.stack(finite).all(axis=0)
    return jnp.where(lost, Status.STALLED, status).astype(status.dtype)


# The search for a ridge cannot be differentiated, and only SSᵀ matters.
_factor = jax.custom_jvp(lambda fisher: inverse_factor(fisher))
_factor.defjvps(lambda change, s, _: -dot(s, dot(s.T, dot(change, s))) / 2)


def factor_at(convex: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """S with SSᵀ the inverse of the Hessian, and whether that is regular."""
    fisher = jax.hessian(convex)(point)
    factor = _factor(fisher)
    return factor, jnp.sum(factor * dot(fisher, factor)) > point.size - 0.02


def delta_errors(
    arguments: Callable[[Array], dict[str, Array]], point: Array, factor: Array, regular: Array
) -> dict[str, Array]:
    """The standard errors of functions of a point whose covariance has this factor."""

    def length(moves: Array) -> Array:
        unit = jax.lax.stop_gradient(jnp.max(abs(moves), axis=0))  # keeps the squares in range
        squares = jnp.sum((moves / jnp.where(unit > 0, unit, 1)) ** 2, axis=0)
        return jnp.where(
            regular & (unit < jnp.inf), unit * jnp.sqrt(squares + (unit == 0)), jnp.inf
        )

    moves = jax.vmap(lambda step: jax.jvp(arguments, (point,), (step,))[1])(factor.T)
    return {name: length(move) for name, move in moves.items()}


def covariance_factor(log_partition: Callable[[Array], Array], eta: Array) -> tuple[Array, Array]:
    """S with SSᵀ the inverse of A's Hessian at η, and whether it can be trusted.

    How much cancels within A is unknown, so the matrix is also taken at points that round
    differently, unless it is a large one in float64.
    """
    at = partial(factor_at, log_partition)
    if eta.dtype == np.float64 and eta.size > _FEW:
        return at(eta)
    shifts = np.outer([0, 3, -4, 7], 1 + np.arange(eta.size) % 3) * jnp.finfo(eta.dtype).eps
    factors, regular = jax.lax.map(at, eta * (1 + shifts).astype(eta.dtype))
    errors = jnp.linalg.norm(jax.lax.stop_gradient(factors), axis=-1)
    return factors[0], regular[0] & jnp.all(abs(errors - errors[0]) <= _STEADY * errors[0])
