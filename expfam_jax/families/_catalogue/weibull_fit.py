"""The Weibull fits that no summary determines: of the shape, and to censored rows.

With z = log(x/centre), a row's log hazard is t = kz − a. The log-likelihood is concave in (a, k),
and no power of x is formed, so the size of the data does not matter.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._special import log_ratio, scaled_exp
from expfam_jax.families._base.batching import over_batch
from expfam_jax.families._fitting import FitResult
from expfam_jax.families._fitting.fisher import delta_errors, factor_at
from expfam_jax.families._scalar import censored, formulas
from expfam_jax.optimize._drivers import Traced
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import by_autodiff
from expfam_jax.optimize._stopping import Stopping

# Beyond this log hazard, failure is certain to within rounding.
_CERTAIN = 20.0


@compiled(static_argnames=("errors", "free"))
def fit(
    start: Any, verdict: Array, x: Array, sides: Array, weights: Array, *, errors: bool, free: bool
) -> FitResult:
    """As `censored.fit`. If the shape is not `free`, it is that of `start`."""
    shares = weights / jax.lax.stop_gradient(weights.max())
    solve = functools.partial(_solve, shares=shares / shares.sum(), errors=errors, free=free)
    shape = start._cast(weights.dtype).concentration
    arguments, status, unit_errors = over_batch(solve, (shape, 0), *censored.by_member(x, sides))
    member = start._replace(**{"concentration": shape} | arguments)
    status = jnp.where((status == Status.OK) & ~member._valid(), Status.STALLED, status)
    return censored.result_of(member, status, verdict, unit_errors, weights.sum())


def _solve(
    shape: Array, x: Array, sides: Array, *, shares: Array, errors: bool, free: bool
) -> tuple[dict[str, Array], Array, dict[str, Array]]:
    stop, eps = jax.lax.stop_gradient, jnp.finfo(x.dtype).eps
    # The information goes with the rarer side, and so must the tolerance.
    failed, lasted = (jnp.sum(stop(shares) * side) for side in (sides <= 0, sides >= 0))
    rarer = jnp.minimum(failed, lasted)
    centre = _centre(stop(x), sides, stop(shares))
    z = log_ratio(x, centre)
    exists = (rarer > 0) & (_bounds_shape(stop(x), stop(z), sides, stop(shares)) if free else True)
    unit = _spread(stop(z), stop(shares)) if free else 1 / shape
    given = z / unit, shares / rarer

    def slope(u: Array) -> Array:
        return u[1] if free else jnp.ones_like(u[0])

    def loss(u: Array, z: Array, shares: Array) -> Array:
        t = slope(u) * z - u[0]
        t = jnp.where((sides < 0) | (shares == 0), jnp.minimum(t, _CERTAIN), t)
        lower, upper = formulas.by_log_hazard(lambda t: t, lambda t: t).inner(t)
        terms = jnp.where(sides < 0, lower, upper + jnp.where(sides == 0, jnp.log(slope(u)) + t, 0))
        return jnp.where(slope(u) > 0, -jnp.sum(shares * terms), jnp.inf)

    def arguments(u: Array) -> dict[str, Array]:
        scale = {"scale": scaled_exp(centre, unit * u[0] / slope(u))}
        return scale | {"concentration": slope(u) / unit} if free else scale

    # Without censoring on the left, this a is the best one for a slope of one.
    fixed = stop(given)
    a = jax.nn.logsumexp(fixed[0], b=stop(shares)) - jnp.log(failed)
    start = jnp.stack([a, jnp.ones_like(a)][: 1 + free])
    stopping = Stopping(eps**0.875, gradient_noise=100 * eps, max_steps=jnp.where(exists, 200, 0))
    found = minimize(Traced(), by_autodiff(lambda u: loss(u, *fixed)), start, stopping)
    u = implicit_root(lambda u: jax.grad(loss)(u, *given), found.x)
    status = jnp.where(exists, found.status, Status.INFEASIBLE)
    if not errors:
        return arguments(u), status, {}
    factor, regular = factor_at(lambda u: loss(u, *given), u)
    return arguments(u), status, delta_errors(arguments, u, factor / jnp.sqrt(rarer), regular)


def _centre(x: Array, sides: Array, shares: Array) -> Array:
    """The geometric mean of the exact rows if there are any, since t is small near those."""
    exact = shares * (sides == 0)
    shares = jnp.where(exact.any(), exact, shares)
    return jnp.exp(jnp.sum(shares * jnp.log(x)) / shares.sum())


def _spread(z: Array, shares: Array) -> Array:
    """A unit for z in which no row's hazard starts out huge."""
    top = jnp.max(z, where=shares > 0, initial=0)
    return jnp.maximum(jnp.sqrt(jnp.sum(shares * z * z)), top / 4)


def _bounds_shape(x: Array, z: Array, sides: Array, shares: Array) -> Array:
    """Whether the likelihood falls as k goes to infinity, and as it goes to zero."""
    counted = shares > 0
    # Otherwise, one point would explain every row.
    reached = jnp.max(x, where=counted & (sides >= 0), initial=0)
    overlap = reached > jnp.min(x, where=counted & (sides <= 0), initial=jnp.inf)
    # With no exact row, failures must be the commoner at later times.
    left, right = (jnp.sum(w * z) / w.sum() for w in (shares * (sides < 0), shares * (sides > 0)))
    return overlap & (jnp.any(counted & (sides == 0)) | (left > right))
