"""The default map from mean to natural parameters: minimise A(η) − ηᵀμ."""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot, is_traced
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax.families._base import Definition
from expfam_jax.families._base.bregman import curvature
from expfam_jax.optimize._drivers import Traced
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import Minimum, minimize
from expfam_jax.optimize._objective import Evaluation, by_autodiff
from expfam_jax.optimize._stopping import Stopping

# A mean counts as on the boundary if its rounding moves the Fisher matrix by more than this share.
_RESOLVED = 0.4


class _Point(NamedTuple):
    """A's first two derivatives at η, and whether the objective is finite there."""

    eta: Array
    finite: Array
    mean: Any
    fisher: Array


def found(exists: Array) -> Array:
    """The status of a closed-form solution."""
    return jnp.where(exists, Status.OK, Status.INFEASIBLE).astype(jnp.int32)


def require_solved(
    family: Definition, dtype: Any, status: Array, claim: str, reason: str, *, rows: bool = False
) -> None:
    """Raise for the first failure. `claim` has a slot for its position."""
    if is_traced(status) or not np.any(host := np.asarray(status)):
        return
    index = np.unravel_index(np.argmax(host != Status.OK), host.shape)
    position = f"[{':, ' * rows}{', '.join(map(str, index))}]" if index else ""
    claim = claim.format(position)
    if dtype == np.float32:
        reason += " If float32's rounding is the cause, subtract any offset or use float64."
    if host[index] == Status.INFEASIBLE:
        raise InfeasibleError(f"{claim}. {reason} {family._member._domain_cure}".rstrip())
    cure = family._member._domain_cure or (
        "Give the family a `domain`, as A may be finite outside it, or an `init` nearer the answer."
    )
    raise ConvergenceError(
        f"{claim}, as far as the solver could tell ({Status(host[index]).name}). If that is so: "
        f"{reason} If not: {cure}",
        status=host[index],
    )


def solve_for_natural(family: Definition, mu: Array, rounding: Array) -> tuple[Array, Array]:
    """Return η and a status for one vector μ, whose entries are uncertain by `rounding`."""
    fixed, target, rounding = jax.lax.stop_gradient((family, mu, rounding))

    start = fixed._start(mu.dtype)
    side = 0 if "domain" in fixed._functions else _sides_of_poles(fixed, start)

    noise = 32 * rounding  # the gradient of a user's A is itself several roundings off
    eps, exact = jnp.finfo(mu.dtype).eps, by_autodiff(fixed._a)
    stopping = Stopping(tolerance=0.0, checked_elsewhere=True)

    def solve(last: _Point, stage: tuple[Array, Array]) -> tuple[_Point, Minimum[Array]]:
        steps, second = stage
        gain = jnp.where(second, eps**-2, 1)

        def evaluate(eta: Array, _: bool) -> Evaluation:
            a, mean, fisher = exact(eta, True)[:3]
            inside = fixed._in_domain(eta) & jnp.all(side * eta >= 0)
            value = jnp.where(inside, a - jnp.sum(eta * target), jnp.inf)
            point = _Point(eta, jnp.isfinite(value), mean, fisher)
            gradient = jnp.where(~inside | second & (abs(mean - target) <= noise), 0, mean - target)
            value = jnp.where(second & point.finite, gain, value)  # level in the domain
            return Evaluation(value, gain * gradient, gain * fisher, point)

        limits = stopping._replace(gradient_noise=gain * noise, max_steps=steps)
        result = minimize(Traced(), evaluate, last.eta, limits)
        return jax.tree.map(partial(jnp.where, result.aux.finite), result.aux, last), result

    # A may be long to compile, so one loop runs three stages. The first only looks at the start.
    # The solve stops too soon where a mean is tiny, or where A cancels within. So a second one goes
    # by the gradient alone, magnified, and without the entries that are only rounding.
    stages = jnp.array([0, 500, 8]), jnp.array([False, False, True])
    blank = _Point(start, jnp.array(False), jnp.zeros_like(start), jnp.diag(jnp.zeros_like(start)))
    end, results = jax.lax.scan(solve, blank, stages)
    first, result = (jax.tree.map(itemgetter(i), results) for i in range(2))
    residual = end.mean - target
    interior = _is_interior(fixed, end, first.aux, noise + abs(residual))
    # Where A cancels within, its gradient is noisier than the loop can know.
    near = jnp.linalg.norm(dot(residual, result.whitener)) <= eps**0.5
    near &= end.finite & (result.status != Status.INFEASIBLE)
    status = jnp.where((result.status == Status.OK) | near, found(interior), result.status)
    return implicit_root(lambda eta: jax.grad(family._a)(eta) - mu, end.eta), status


def _sides_of_poles(family: Definition, start: Array) -> Array:
    """The sign that each entry of η must keep, or zero.

    A domain is convex, so it lies to one side of a point where A is infinite. Formulas such as
    log Γ are finite again beyond their pole at zero, where a long step could land.
    """
    at_zero = jax.vmap(family._a)(start * (1 - jnp.eye(start.size, dtype=start.dtype)))
    return jnp.where(jnp.isfinite(at_zero), 0, jnp.sign(start))


def _is_interior(family: Definition, end: _Point, start: _Point, uncertainty: Array) -> Array:
    """Whether moving each mean by `uncertainty` leaves the curvature at η about as it is.

    At the boundary the gradient vanishes too, but only because η is on its way to infinity.
    """
    eta, hessians = end.eta, jnp.stack([end.fisher, start.fisher])
    factor = inverse_factor(hessians[0])
    shifts = dot(uncertainty[:, None] * factor, factor.T)
    directions = shifts / jnp.max(abs(shifts), axis=1, keepdims=True)
    here, at_start = jnp.sum(dot(directions, hessians) * directions, axis=-1)
    there = jax.vmap(lambda s, v: curvature(family._a, eta + s, v))(shifts, directions)

    # A redundant statistic gives a direction that is flat everywhere, which is no boundary.
    second_moments = jnp.diagonal(hessians[1]) + start.mean**2
    flat = at_start <= 16 * jnp.finfo(eta.dtype).eps * dot(directions**2, second_moments)
    flat &= not family._member._never_redundant
    stable = (here > 0) & (abs(there - here) <= _RESOLVED * here)
    variances, start_variances = map(jnp.diagonal, hessians)
    exact = (uncertainty == 0) & ((variances > 0) | (start_variances == 0))
    return jnp.all(stable | flat | exact)
