"""The default map from mean to natural parameters: minimise A(η) − ηᵀμ."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.errors import Status
from expfam_jax.families._bregman import curvature
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import Stopping, minimize

if TYPE_CHECKING:
    from expfam_jax.families._family import Family

# A mean counts as on the boundary if its rounding moves the Fisher matrix by more than this share.
_RESOLVED = 0.1


def found(exists: Array) -> Array:
    """The status of a closed-form solution."""
    return jnp.where(exists, Status.OK, Status.INFEASIBLE).astype(jnp.int32)


def solve_for_natural(family: "Family", mu: Array, rounding: Array) -> tuple[Array, Array]:
    """Return η and a status for one vector μ, whose entries are uncertain by `rounding`."""
    fixed, target, rounding = jax.lax.stop_gradient((family, mu, rounding))

    def dual(eta: Array) -> Array:
        value = fixed._a(eta) - jnp.sum(eta * target)
        return jnp.where(fixed._in_domain(eta), value, jnp.inf)

    stopping = Stopping(
        tolerance=1e-12, step_tolerance=1e-2, gradient_noise=rounding, max_steps=500
    )
    result = minimize(dual, fixed._start(mu.dtype), stopping)

    # At the boundary the gradient also vanishes, but only because η is on its way to infinity.
    doubt = rounding + abs(jax.grad(dual)(result.x))

    def is_resolved(shift: Array) -> Array:
        here, there = (curvature(fixed._a, eta, shift) for eta in (result.x, result.x + shift))
        return abs(there - here) <= _RESOLVED * abs(here) + jnp.finfo(mu.dtype).tiny

    resolved = jnp.all(jax.vmap(is_resolved)(doubt[:, None] * result.inverse_hessian))
    status = jnp.where(result.status == Status.OK, found(resolved), result.status)
    return implicit_root(lambda eta: jax.grad(family._a)(eta) - mu, result.x), status
