"""Maximum likelihood where some rows are known only to lie beyond their value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, dot, is_traced, readable, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax.families._base import spoil_unless
from expfam_jax.families._base.batching import batch_leaves, trailing, with_leaves
from expfam_jax.families._fitting import FitResult, summary
from expfam_jax.families._fitting.fisher import delta_errors, factor_at, with_verdict
from expfam_jax.families._fitting.moments import Variety
from expfam_jax.optimize._drivers import Traced
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation, by_autodiff
from expfam_jax.optimize._stopping import Stopping


def read_sides(shape: tuple[int, ...], **masks: Any) -> Any:
    """−1 for a row that is censored on the left, 1 on the right, and else 0."""
    read = []
    for name, mask in masks.items():
        mask = np.zeros(shape, bool) if mask is None else as_numbers(name, mask)
        if mask.shape not in (shape, shape[:1]):
            raise ValueError(f"`{name}` must have the shape of `x`, {shape}, but has {mask.shape}.")
        if not is_traced(mask):
            mask = readable(mask)
            require(name, (mask == 0) | (mask == 1), "hold True and False", mask)
        read.append(trailing(mask, len(shape)) != 0)
    left, right = read
    require("left_censored", ~(left & right), "be False where `right_censored` is True")
    return right.astype(np.int8) - left.astype(np.int8)


@compiled
def next_counts(family: Any, start: Any, verdict: Array, x: Array, sides: Array, w: Array) -> Any:
    """Where counts have no fit as exact, as when all are zero, that of the least they can be."""
    other = summary.fit(family, x + (sides > 0), w, w.dtype)[0]
    pairs = zip(batch_leaves(start), batch_leaves(other), strict=True)
    kept = verdict == Status.OK
    return with_leaves(other, (jnp.where(trailing(kept, a.ndim), a, b) for a, b in pairs))


def why_no_maximum(masks: dict[str, Any], fits_shape: bool) -> str:
    if all(mask is None for mask in masks.values()):
        reason = "All values that have weight are equal. Add data that differ."
    else:
        reason = "Too few distinct values are uncensored. Check that True marks the censored rows."
    return reason + " Or give `concentration=`, to fit the scale alone." * fits_shape


@compiled(static_argnames="errors")
def fit(
    start: Any, verdict: Array, x: Array, sides: Array, weights: Array, *, errors: bool
) -> FitResult:
    """From the member that takes every row as exact, and the status of that fit.

    The result lacks a user's family, and unless they are asked for, standard `errors`.
    """
    start = start._cast(weights.dtype)
    origin = jax.lax.stop_gradient(start._arguments()["loc"]) if start._centred_to_fit else 0
    if start._centred_to_fit:
        start, x = start._shifted(-origin), x - origin
    family, shares = start._own_family(), weights / weights.sum()
    given = (jax.lax.stop_gradient(start)._natural(), 1), (verdict != Status.OK, 0)
    solve = functools.partial(_solve, shares=shares, errors=errors)
    eta, status, unit_errors = family._over(solve, *given, *by_member(x, sides))
    # A density that cannot fit one value as exact cannot fit it as censored either.
    hopeless = ~Variety.of(shares, x, 0).varies & (not start._is_discrete())
    status = jnp.where((verdict != Status.OK) & hopeless, verdict, status)
    member = start._from_natural(family, eta)
    if start._centred_to_fit:
        member = member._shifted(origin)
    return result_of(member, status, verdict, unit_errors, weights.sum())


def by_member(x: Array, sides: Array) -> list[tuple[Array, int]]:
    """For `over_batch`: with the rows along the last axis."""
    return [(jnp.moveaxis(jnp.broadcast_to(a, x.shape), 0, -1), 1) for a in (x, sides)]


def result_of(
    member: Any, status: Array, verdict: Array, unit_errors: dict[str, Array], count: Array
) -> FitResult:
    status = jnp.where(verdict == Status.INVALID_INPUT, verdict, status).astype(np.int32)
    spoil = functools.partial(spoil_unless, status == Status.OK)
    errors = {name: spoil(error / jnp.sqrt(count)) for name, error in unit_errors.items()}
    status = with_verdict(status, errors) if errors else status
    return FitResult(member._map(spoil)._attach(None), status, errors, count)


def _solve(
    family: Any, start: Array, unfitted: Array, x: Array, sides: Array, shares: Array, errors: bool
) -> tuple[Array, Array, dict[str, Array]]:
    own = jax.lax.stop_gradient(family._start(start.dtype))
    start = jnp.where(jnp.all(jnp.isfinite(start)), start, own)
    whitener = inverse_factor(jax.hessian(jax.lax.stop_gradient(family)._a)(start))
    eps = jnp.finfo(start.dtype).eps

    def loss(u: Array, family: Any, x: Array, shares: Array) -> Array:
        eta = start + dot(whitener, u)
        inside = family._in_domain(eta)
        member = family._member._from_natural(family, jnp.where(inside, eta, start))
        lower, upper = member._tails().at(x.astype(eta.dtype))
        terms = jnp.where(
            sides == 0, member._log_prob(x, x == x), jnp.where(sides < 0, lower, upper)
        )
        return jnp.where(inside, -jnp.sum(shares * jnp.where(shares > 0, terms, 0)), np.inf)

    fixed = jax.lax.stop_gradient((family, x, shares))

    def evaluate(u: Array, _: bool) -> Evaluation:
        value, grad, hessian = by_autodiff(lambda u: loss(u, *fixed))(u, True)[:3]
        # The loss need not be convex, and this turns a step towards a saddle round.
        curvatures, axes = jnp.linalg.eigh(hessian)
        step = jnp.linalg.norm(dot(grad, axes) / curvatures)
        hessian = dot(axes * abs(curvatures), axes.T)
        return Evaluation(value, grad, hessian, jnp.stack([curvatures[0], step]))

    stopping = Stopping(tolerance=eps**0.75, gradient_noise=1000 * eps, max_steps=100)
    found = minimize(Traced(), evaluate, jnp.zeros_like(start), stopping)
    # Without a maximum the gradient vanishes too, but so does the curvature.
    here = dot(whitener.T, dot(jax.hessian(fixed[0]._a)(start + dot(whitener, found.x)), whitener))
    flat = ~(found.aux[0] > eps**0.6 * jnp.minimum(jnp.linalg.eigvalsh(here)[0], 1))
    # On the way to an edge the Fisher matrix vanishes with it, but Newton's step stays long.
    flat |= unfitted & ~(found.aux[1] < 1e-3 * (1 + jnp.linalg.norm(found.x)))
    observed = jnp.any((shares > 0) & (sides <= 0)) & jnp.any((shares > 0) & (sides >= 0))
    status = jnp.where(flat | ~observed, Status.INFEASIBLE, found.status)
    moving = functools.partial(loss, family=family, x=x, shares=shares)
    u = implicit_root(jax.grad(moving), found.x)

    def arguments(u: Array) -> dict[str, Array]:
        given = family._member._from_natural(family, start + dot(whitener, u))._arguments()
        return {name: value for name, value in given.items() if name not in family._known}

    unit_errors = delta_errors(arguments, u, *factor_at(moving, u)) if errors else {}
    return start + dot(whitener, u), status, unit_errors
