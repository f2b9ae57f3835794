"""Derivatives of the fitted table, from the margins that it meets and not from the loops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from expfam_jax._core.errors import Status, nan_unless
from expfam_jax.maxent._table.margins import Margins, joined, spread, sums_of
from expfam_jax.optimize._cg import Diagonal, System, conjugate_gradients
from expfam_jax.optimize._drivers import Traced

Function = Callable[[Any], jax.Array]


@jax.custom_jvp
def as_function_of(seed: jax.Array, margins: Margins, table: jax.Array) -> jax.Array:
    """Return `table`, which was fitted to the others, differentiable in them to any order."""
    return table


@as_function_of.defjvp
def _change(given: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    """The multipliers move so as to make up what the seed's change leaves of the margins'."""
    (seed, margins, fitted), table = given, as_function_of(*given)
    sums = jax.lax.stop_gradient(joined(margins))
    unit = jnp.where(sums > 0, jax.lax.rsqrt(sums), 0)

    def hessian(table: jax.Array) -> Function:
        """Scaled to a diagonal of ones."""
        return lambda v: unit * sums_of(table * spread(unit * v, margins), margins)

    def project(_: Function, v: jax.Array) -> jax.Array:
        """Onto the Hessian's range, which holds the changes that leave the margins in agreement."""
        return _solve(hessian(fitted), hessian(fitted)(v), v)

    wanted = jax.lax.custom_linear_solve(
        lambda v: v, unit * joined(changes[1]), project, symmetric=True
    )
    direct = table / jnp.where(seed > 0, seed, 1) * changes[0]
    left = wanted - unit * sums_of(direct, margins)
    move = jax.lax.custom_linear_solve(
        hessian(table), left, lambda times, v: _solve(times, v, v), symmetric=True
    )
    return table, direct + table * spread(unit * move, margins)


def _solve(times: Function, rhs: jax.Array, like: jax.Array) -> jax.Array:
    """To the rounding of `like`. The shift lets it end where rounding has left the range."""
    eps, size = jnp.finfo(rhs.dtype).eps, abs(like).max()
    size = jnp.where(size > 0, size, 1)
    target = 64 * eps * jnp.linalg.norm(like / size)
    system = System(rhs / size, target, Diagonal(1.0), 4 * eps, max_steps=500 + 10 * len(rhs))
    found = conjugate_gradients(Traced(), times, system)
    return nan_unless(found.status == Status.OK, size * found.x)
