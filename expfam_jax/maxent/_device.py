"""The solver on a device: rounds of whitening and of the `while_loop` driver, all traceable."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from expfam_jax._core.errors import Status
from expfam_jax._core.namespace import dot
from expfam_jax.maxent import _fused, _whiten
from expfam_jax.maxent._dual import ROUND_STEPS, Dual, Link, Tally, floor, next_round, reuse_for
from expfam_jax.maxent._features import Dense, sum_rows
from expfam_jax.maxent._penalty import Bounds, Penalty
from expfam_jax.optimize import newton
from expfam_jax.optimize._loop import Stopping, minimize
from expfam_jax.optimize._search import with_gradient


class Frame(NamedTuple):
    """As on the host, but with static shapes: columns that do not belong are zero."""

    basis: jax.Array
    null: jax.Array
    size: jax.Array
    spread: jax.Array


class Progress(NamedTuple):
    dual: Dual
    scores: jax.Array
    weights: jax.Array
    status: jax.Array
    steps: jax.Array
    renewals: jax.Array
    renewed: jax.Array
    again: jax.Array
    first: Frame


def power_of_two(largest: jax.Array) -> jax.Array:
    """A unit to scale by, which is exact, so that no square leaves the dtype's range."""
    exponent = jnp.minimum(jnp.frexp(largest)[1], jnp.finfo(largest.dtype).maxexp - 2)
    return jnp.ldexp(jnp.ones_like(largest), exponent)


def whiten(
    centred: jax.Array,
    centre: jax.Array,
    weights: jax.Array,
    bounds: Bounds | None = None,
    *,
    about_mean: bool = True,
) -> Frame:
    """Whiten features, given less their `centre`, under `weights` that sum to one."""
    block = Dense(centred)
    mean = block.rmatvec(weights) * about_mean
    spread = jnp.sqrt(sum_rows(weights, (centred - mean) ** 2))
    size = jnp.hypot(mean + centre, spread)
    size = jnp.where(size > 0, size, 1)
    # Subtracting the centre rounds too, which counts where the targets are far from the rows.
    extra = rounding = _whiten.noise(jnp.maximum(size, jnp.abs(mean)), spread)
    if bounds is not None:
        loose = (bounds.lower < bounds.upper) * _whiten.scale(size, spread)
        extra = jnp.hypot(rounding, jnp.hypot(loose, bounds.standard_error))

    def sharpen(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        basis, _, count = carry
        projected = Dense(block.project(mean, basis))
        drift = projected.rmatvec(weights) * about_mean
        covariance = projected.gram(weights) - jnp.outer(drift, drift)
        return *_whiten.sharpen(basis, covariance, extra), count + 1

    basis, *_ = jax.lax.while_loop(
        lambda carry: ~carry[1] & (carry[2] < _whiten.MAX_ROUNDS),
        sharpen,
        (jnp.diag(1 / jnp.hypot(spread, extra)), jnp.zeros((), bool), jnp.zeros((), jnp.int32)),
    )
    basis, real = _whiten.signal(basis, rounding)
    return Frame(basis * real, basis * ~real, size, spread)


def run(
    centred: jax.Array,
    centre: jax.Array,
    log_prior: jax.Array,
    bounds: Bounds | None,
    link: Link,
    optimizer: optax.GradientTransformation | None,
    tolerance: jax.Array,
    max_steps: jax.Array,
) -> Progress:
    """Solve for features of order one, given less the `centre` and as zero in excluded rows.

    `bounds` is None for plain equalities, whose targets are the centre.
    """
    allowed = log_prior > -jnp.inf
    least = jnp.min(jnp.where(allowed, log_prior, 0))
    low, high = Dense(centred).extent()
    chosen = optimizer or newton(reuse=reuse_for(*centred.shape))

    def one_round(state: Progress) -> Progress:
        frame = whiten(centred, centre, state.weights / state.weights.sum(), bounds)
        opening = state.steps == 0
        first = jax.tree.map(lambda a, b: jnp.where(opening, a, b), frame, state.first)
        dual = state.dual._replace(basis=frame.basis)
        if bounds is not None:
            fresh = Penalty.start(bounds, centre, _whiten.scale(frame.size, frame.spread))
            dual = dual._replace(
                penalty=jax.tree.map(lambda a, b: jnp.where(opening, a, b), fresh, dual.penalty)
            )
        fused = not link.intercepts and _fused.applies(centred)
        # The fused pass reads whole columns.
        columns = dot(frame.basis.T, centred.T) if fused else None
        block = Dense(dot(centred, frame.basis) if columns is None else columns.T)

        def scores(x: jax.Array) -> jax.Array:
            shift, theta = dual.split(x)
            return state.scores + block.matvec(theta) + shift

        def tally(x: jax.Array) -> Tally:
            weights, peak, potential = link.weigh(scores(x), log_prior)
            return Tally(
                peak, weights.sum(), jnp.asarray(potential, x.dtype), block.rmatvec(weights)
            )

        def evaluate(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            if not fused:
                return dual.value_and_grad(x, tally(x))
            at_once = functools.partial(_fused.tally, columns, state.scores + log_prior)
            return dual.value_and_grad(
                x, jax.lax.platform_dependent(x, cuda=at_once, default=tally)
            )

        def hessian(x: jax.Array) -> jax.Array:
            weights = link.free(scores(x), link.weigh(scores(x), log_prior)[0])
            moments = weights.sum(), block.rmatvec(weights), block.gram(weights)
            return dual.hessian(x, evaluate(x)[1], *moments)

        origin = jnp.zeros(dual.size, centred.dtype)
        noise = dot(_whiten.leeway(frame.size), jnp.abs(dual.padded_basis()))
        tilt = state.renewed * jnp.clip(evaluate(origin)[1], -noise, noise)

        def tilted(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            value, grad = evaluate(x)
            return value - dot(tilt, x), grad - tilt

        left = max_steps - state.steps
        stopping = Stopping(
            tolerance=tolerance,
            gradient_tolerance=tolerance,
            gradient_noise=noise,
            floor=floor(least, dual.penalty, low, high),
            max_steps=left if optimizer else jnp.minimum(left, ROUND_STEPS),
        )
        result = minimize(with_gradient(tilted), origin, stopping, chosen, hessian)
        status, steps, reached = result.status, state.steps + result.steps, scores(result.x)
        weights = link.weigh(reached, log_prior)[0]
        dual, moving = dual.moved(result.x), jnp.zeros((), bool)
        if dual.penalty is not None:
            following, force = dual.penalty.advance(dual.multipliers)
            moving = (status == Status.OK) & (force > _whiten.attainable(tolerance))
            dual = dual._replace(
                penalty=jax.tree.map(lambda a, b: jnp.where(moving, a, b), following, dual.penalty)
            )
        renewed, again = next_round(
            status, moving, _whiten.distorted(result.whitener), state.renewals
        )
        again &= (steps < max_steps) & jnp.isfinite(weights.sum()) & (result.steps > 0)
        status = jnp.where(moving, Status.MAX_STEPS, status).astype(jnp.int32)
        renewals = state.renewals + renewed
        return Progress(dual, reached, weights, status, steps, renewals, renewed, again, first)

    zero, zeros, square = jnp.zeros((), jnp.int32), jnp.zeros_like(centre), jnp.diag(0 * centre)
    penalty = None if bounds is None else Penalty.start(bounds, centre, zeros)
    dual = Dual(link, penalty, square, zeros, zeros.sum())
    # Rank belongs to the rows and not to the prior, so the first whitening is unweighted.
    start = Progress(
        dual, jnp.zeros_like(log_prior), allowed.astype(centred.dtype), zero, zero, zero,
        zero > 0, zero == 0, Frame(square, square, zeros, zeros),
    )  # fmt: skip
    end = jax.lax.while_loop(lambda state: state.again, one_round, start)
    return end._replace(status=_verdict(end, centred, tolerance))


def _verdict(end: Progress, centred: jax.Array, tolerance: jax.Array) -> jax.Array:
    """The solve never looks along the null directions, so check the raw moments too."""
    first, penalty = end.first, end.dual.penalty
    aim = 0 if penalty is None else penalty.aim(end.dual.multipliers)
    miss = aim - sum_rows(end.weights, centred) / end.weights.sum()
    spread = jnp.hypot(first.spread, 0 if penalty is None else penalty.bounds.standard_error)
    met = jnp.all(jnp.abs(miss) <= _whiten.slack(first.size, spread, tolerance))
    torn = jnp.abs(dot(miss, first.null)) > dot(_whiten.leeway(first.size), jnp.abs(first.null))
    failure = jnp.where(torn.any(), Status.INFEASIBLE, Status.STALLED)
    return jnp.where((end.status == Status.OK) & ~met, failure, end.status).astype(jnp.int32)
