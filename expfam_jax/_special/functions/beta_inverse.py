"""The concentrations a at which digamma(aᵢ) − digamma(Σ a) takes given values.

As in `beta`, the largest component is kept apart from the rest, which run along the first axis.
"""

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.beta import shift, tail, tail_rise
from expfam_jax._special.functions.elementary import is_double, log1p

Pair = tuple[Array, Array]


def from_mean_logs(top: Array, rest: Array) -> Pair:
    """Given E[log x]. NaN unless Σ exp E[log xᵢ] is below one by more than its rounding."""
    floor = -400 if is_double(top) else -50  # the gaps make up for means too small to hold
    raised = jnp.maximum(rest - top, floor)
    odds = jnp.exp(raised)
    total = _total(odds)
    gap = -top - log1p(total)
    gap = jnp.where(gap > 4 * jnp.finfo(top.dtype).eps * abs(top), gap, jnp.nan)
    count = 3 + is_double(top) + (len(rest) > 16)
    return from_jensen_gaps(odds / (1 + total), gap, gap + (raised - (rest - top)), count)


def from_jensen_gaps(means: Array, top_gap: Array, gaps: Array, count: int = 24) -> Pair:
    """Given E[log xᵢ] as log meanᵢ − gapᵢ, where the largest mean is one less the other `means`.

    In this form large concentrations are well determined. NaN if `count` steps do not converge.
    The start is poor, and needs the default, if the top is not also the largest concentration.
    """

    def newton(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, rest = state[:2]
        n, b = shift(a), _total(rest)
        ratios = means * (a + b + n) / (rest + n)
        misses = jnp.log(ratios) - gaps + (tail(a + b, 1) - tail(rest, 1))
        # Taking the top's ratio from the others as they rounded keeps that noise from the scale.
        surplus = jnp.where(rest < n, (rest + n) * ratios - rest, (rest + n) * (ratios - 1) + n)
        top_miss = log1p(-_total(surplus) / (a + n)) - top_gap + tail_rise(a, b, 1)
        top_weight, weights, slack = _inverse_hessian(a, rest)
        common = (top_weight * top_miss + _total(weights * misses)) / slack
        top_step, steps = top_weight / a * (top_miss + common), weights / rest * (misses + common)
        size = jnp.maximum(abs(top_step), jnp.max(abs(steps), axis=0))
        damping = 1 / jnp.maximum(1, size / 0.75)
        # The equations are nearly linear in 1/a, at both ends.
        return a / (1 - damping * top_step), rest / (1 - damping * steps), size

    # Newton's steps converge in the derivatives too, so the start needs none.
    start = _start(*jax.lax.stop_gradient((means, top_gap, gaps)))
    a, rest, size = jax.lax.fori_loop(0, count, newton, (*start, jnp.ones_like(top_gap)))
    spoiled = jnp.where(size < (1e-6 if is_double(size) else 5e-3), 1, jnp.nan)
    return a * spoiled, rest * spoiled


def unit_errors(top: Array, rest: Array) -> Pair:
    """The roots of the diagonal of the inverse of the Hessian of log B."""
    top_weight, weights, slack = _inverse_hessian(top, rest)
    top_error, errors = (jnp.sqrt(w) * jnp.sqrt(1 + w / slack) for w in (top_weight, weights))
    return top_error, errors


def solve_hessian(at: Pair, vector: Pair) -> Pair:
    """The inverse of the Hessian of log B, times a vector."""
    (top_weight, weights, slack), (top, rest) = _inverse_hessian(*at), vector
    common = (top_weight * top + _total(weights * rest)) / slack
    return top_weight * (top + common), weights * (rest + common)


def _inverse_hessian(a: Array, rest: Array) -> tuple[Array, Array, Array]:
    """The inverse is diag(w) + w wᵀ/slack, with w = 1/trigamma and slack = w(Σ a) − Σ w(aᵢ)."""
    n, b = shift(a), _total(rest)

    def weight_and_lag(x: Array) -> Pair:
        """w and x − w, which tends to ½."""
        inverse, extra = 1 / (x + n), tail(x, 2)
        weight = 1 / (inverse + extra)
        return weight, (x * extra - n * inverse) * weight

    (top_weight, top_lag), (weights, lags), (whole, lag) = map(weight_and_lag, (a, rest, a + b))
    fall = b / (a + n) * (1 / (a + b + n)) - tail_rise(a, b, 2)
    few = fall * top_weight * whole - _total(weights)
    return top_weight, weights, jnp.where(b < 1, few, _total(lags) + top_lag - lag)


def _start(means: Array, top_gap: Array, gaps: Array) -> Pair:
    """Iterate on a rough model of the equations, which is right for large and for small a."""
    top_mean = 1 - _total(means)
    below = jnp.maximum(jnp.log(top_mean / means) + (gaps - top_gap), 0)
    odds = jnp.exp(-below)
    gap = top_gap - log1p(_total(means * jnp.expm1(top_gap - gaps)))  # −log Σ exp E[log x]

    def scale(lags: Array, ratio: Array) -> Array:
        """The top a, from gap = (1 + 1/a) Σ lags / Σ a, where a lag is near min(aᵢ, ½)."""
        half = _total(lags) / (2 * gap * ratio)
        return half + jnp.sqrt(half) * jnp.sqrt(half + 2)

    def others(a: Array) -> Array:
        """Roughly where digamma is `below` its value at a."""
        depth = jnp.maximum(below - jnp.log(1 + a), 0)
        return odds * a + (1 - odds) * a / (1 + a * jnp.sqrt(4 * (a / (1 + a)) ** 2 + depth**2))

    a = scale(1 / (2 + below), 1 + _total(odds))
    a /= jnp.maximum(a * (gap - 1), 1)
    for _ in range(2):
        rest = others(a)
        a = scale(rest * jax.lax.rsqrt(1 + 4 * rest * rest), 1 + _total(rest) / a)
    return a, others(a)


def _total(x: Array) -> Array:
    """Over the first axis. Written out, a short sum fuses with Newton's step."""
    return sum(x[1:], start=x[0]) if len(x) <= 16 else jnp.sum(x, axis=0)
