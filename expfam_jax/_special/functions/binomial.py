"""Binomial and multinomial masses and entropies at any count.

A multinomial mass is a product of Poisson masses over that of their total. With
s(x) = log x! − x log x + x, its logarithm is s(n) − Σ s(xᵢ) − Σ deviance(xᵢ, n pᵢ), and nothing in
that is large. An error common to all the means n pᵢ enters it only squared.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.xla import reinterpret
from expfam_jax._special.functions import differences
from expfam_jax._special.functions.elementary import is_double, log1p, polynomial, sum_rows
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI, stirling_remainder
from expfam_jax._special.functions.logistic import count_deviance, largest, quotient, total, x_log_x
from expfam_jax._special.functions.stirling import BERNOULLI

_Sums = tuple[Array, Array, Array]

# The coefficients of 1/x, 1/x³, ... in Stirling's series.
_STIRLING = [a / (b * (2 * n + 1) * (2 * n + 2)) for n, (a, b) in enumerate(BERNOULLI[:7])]


def binomial_log_mass_of_logits(x: Array, n: Array, logits: Array) -> Array:
    y = n - x
    flip = logits > 0
    rare, common = jnp.where(flip, y, x), jnp.where(flip, x, y)
    lost = jnp.where(flip, (n - y) - x, 0)  # from the rare count, where n exceeds the mantissa
    log_odds = jnp.where(flip, -logits, logits)
    odds = jnp.exp(log_odds)
    scale = n / (1 + odds)
    deviance = _deviance_of_logit(rare, scale, log_odds, odds, offset=-lost)
    deviance += _deviance(common, scale, (scale - n) + rare + lost)
    return _binomial_peak(x, n) - deviance


def binomial_log_mass_of_probs(x: Array, n: Array, p: Array) -> Array:
    step = _excess(n, p, x)
    deviance = _deviance(x, n * p, step) + _deviance(n - x, n * (1 - p), -step)
    return _binomial_peak(x, n) - deviance


def multinomial_log_mass_of_logits(x: Array, n: Array, logits: Array) -> Array:
    x, logits = _classes_first(x, logits)
    shifted, lost = differences.exact_difference(
        logits, jax.lax.stop_gradient(jnp.max(logits, axis=0))
    )
    weights = jnp.exp(shifted)
    scale = n / sum_rows(weights)
    offset = scale * weights * jnp.where(weights > 0, lost, 0)
    return log_mass_of_deviances(x, n, _deviance_of_logit(x, scale, shifted, weights, offset))


def multinomial_log_mass_of_probs(x: Array, n: Array, weights: Array) -> Array:
    x, weights = _classes_first(x, weights)
    scale = n / sum_rows(weights)
    return log_mass_of_deviances(x, n, _deviance(x, scale * weights, _excess(scale, weights, x)))


def log_multinomial_coefficient(x: Array, n: Array) -> Array:
    """log(n! / Π xᵢ!), for one vector x."""
    some, rest = x > 0, jnp.sum(jnp.where(largest(x), 0, x))
    share = jnp.where(some, x, 1) / jnp.where(some, n, 1)
    others = jnp.minimum(rest / jnp.maximum(n, 1), 0.5)
    logs = jnp.where(share > 0.5, log1p(-others), jnp.log(share))
    return log_mass_of_deviances(x, n, x * logs)


def binomial_entropy(n: Array, p: Array, q: Array) -> Array:
    rare, common = _cross_entropies(n, jnp.where(p < q, p, q))
    return rare + common


def multinomial_entropy(n: Array, p: Array) -> Array:
    """The sum over classes of −E log Poisson(xᵢ; n pᵢ), less s(n)."""
    n, top = n[..., None], largest(p)
    rest = total(jnp.where(top, 0, p))
    dominant = top & (rest < 0.5)
    rare, common = _cross_entropies(n, jnp.where(dominant, rest, p))
    return jnp.sum(jnp.where(dominant, common, rare - jnp.where(top, excess_log(n), 0)), axis=-1)


def _excess(scale: Array, weight: Array, x: Array) -> Array:
    """scale · weight − x, without rounding the product."""
    return differences.product_difference(scale, weight, x, jnp.ones((), x.dtype))


def _deviance(x: Array, mean: Array, step: Array) -> Array:
    both = (x > 0) & (mean > 0)
    ratio = quotient(jnp.where(both, x, 1), jnp.where(both, mean, 1))
    value = count_deviance(x, step, jnp.log(ratio))
    return jnp.where((x > 0) & ~both, jnp.inf, value)


def _deviance_of_logit(x: Array, scale: Array, logit: Array, weight: Array, offset: Array) -> Array:
    """That of x from the mean scale · exp(logit) + offset, given weight = exp(logit) ≤ 1."""
    some, tiny = x > 0, logit < -40
    step = _excess(scale, weight, x) + (offset + scale * exp_rounding(logit, weight))
    mean = jnp.where(some, scale * jnp.where(tiny, 1, weight), 1)
    log_ratio = jnp.log(quotient(jnp.where(some, x, 1), mean)) - jnp.where(tiny & some, logit, 0)
    possible = log_ratio < jnp.inf
    value = count_deviance(x, step, jnp.where(possible, log_ratio, 0))
    return jnp.where(possible, value, jnp.inf)


def exp_rounding(x: Array, rounded: Array) -> Array:
    """exp(x) − rounded for x ≤ 0, to a tenth of a unit in the last place.

    A count of 1e8 multiplies that rounding into several trials, which float32 would feel.
    """
    x, rounded = jax.lax.stop_gradient((x, rounded))
    integer, info = jnp.int64 if is_double(x) else jnp.int32, jnp.finfo(x.dtype)
    k = jnp.round(jnp.maximum(x, -40) / math.log(2))
    bits = (k.astype(integer) + (info.maxexp - 1)) << info.nmant
    power = reinterpret(bits, x.dtype)
    short = 355 / 512  # so few bits of log 2 that its product with k is exact
    high, low = x - k * short, k * (short - math.log(2))
    lost = ((power - rounded) + power * high) + power * (
        low + differences.expm1_gap(high + low, half=True)
    )
    return jnp.where(x > -40, lost, 0)


def _binomial_peak(x: Array, n: Array) -> Array:
    """s(n) − s(x) − s(n − x)."""
    inside = (x > 0) & (x < n)
    x, y = jnp.where(inside, x, 1), jnp.where(inside, n - x, 1)
    remainders = _remainder(jnp.maximum(n, 1)) - _remainder(x) - _remainder(y)
    return jnp.where(inside, remainders - 0.5 * jnp.log(x * (y / (x + y))) - HALF_LOG_TWO_PI, 0)


def _classes_first(*arrays: Array) -> list[Array]:
    """XLA vectorises along the last axis, which a few classes would not fill."""
    ndim = max(array.ndim for array in arrays)
    return [jnp.moveaxis(jnp.array(array, ndmin=ndim), -1, 0) for array in arrays]


def log_mass_of_deviances(x: Array, n: Array, deviances: Array) -> Array:
    """With the classes first. Where one holds all trials, s(x) and s(n) must cancel exactly."""
    terms = sum_rows(jnp.where(x == n, 0, excess_log(x)) + deviances)
    return jnp.where(jnp.any(x == n, axis=0), 0, excess_log(n)) - terms


def excess_log(x: Array) -> Array:
    """s(x), for a whole number."""
    some = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, HALF_LOG_TWO_PI + 0.5 * jnp.log(some) + _remainder(some), 0)


def _remainder(x: Array) -> Array:
    return stirling_remainder(x, 0, True)


def _cross_entropies(n: Array, p: Array) -> tuple[Array, Array]:
    """G(p) and G(1 − p) − s(n) for p ≤ ½. G(p) is −E log Poisson(x; np) for binomial x."""
    switch, counts, terms = (32, 96, 14) if is_double(p) else (10, 36, 6)
    n, p = jnp.broadcast_arrays(n, p)
    few = n * p < switch
    summed = _by_sum(jnp.maximum(n, 1), jnp.where(few & (n > 0), p, 0), counts)
    n, p = jnp.where(few, 2 * switch, n), jnp.where(few, 0.5, p)
    rare, common = _by_series(n, jnp.stack([p, 1 - p]), terms)
    return jnp.where(few, summed[0], rare), jnp.where(few, summed[1], common - excess_log(n))


def _by_sum(n: Array, p: Array, counts: int) -> tuple[Array, Array]:
    """Both need only E log x! and E Σ log(1 − j/n) over j < x, here summed by Horner's rule."""
    odds, mean = p / (1 - p), n * p

    def add(sums: _Sums, j: Array) -> tuple[_Sums, None]:
        mass, factorial, falling = sums
        ratio = jnp.maximum(n - j, 0) * odds / (j + 1)  # of the masses at j + 1 and j
        factorial = ratio * (factorial + mass * jnp.log(j + 1))
        falling = ratio * (falling + mass * log1p(-jnp.where(j < n, j, 0) / n))
        return (1 + ratio * mass, factorial, falling), None

    start = jnp.ones_like(p), jnp.zeros_like(p), jnp.zeros_like(p)
    mass, factorial, falling = jax.lax.scan(add, start, jnp.arange(counts, dtype=p.dtype)[::-1])[0]
    rare = quotient(factorial, mass) - x_log_x(mean) + mean
    return rare, -quotient(falling, mass) - n * ((1 - p) * log1p(-p) + p)


def _by_series(n: Array, p: Array, terms: int) -> Array:
    inverse = 1 / (n * p)

    def add(value: Array, row: Array) -> tuple[Array, None]:
        return value * inverse + polynomial(list(row), p), None

    table = jnp.asarray(_series_table(terms)[::-1], p.dtype)
    return HALF_LOG_TWO_PI + 0.5 * jnp.log(n * p) + jax.lax.scan(add, jnp.zeros_like(p), table)[0]


@functools.cache
def _series_table(terms: int) -> np.ndarray:
    """Entry (k, b) multiplies pᵇ/μᵏ in G − ½ log 2πμ, where μ = np.

    It comes from the Taylor series of Stirling's formula about μ, and the central moments of x.
    """
    size = 2 * terms + 3
    table = np.zeros((terms + 1, size))
    degree = np.add.outer(np.arange(size), np.arange(size))
    before, moment = np.zeros((2, size, size))  # entry (a, b) multiplies μᵃ pᵇ
    moment[0, 0] = 1
    for j in range(size):
        # The j-th Taylor coefficient is (−1)ʲ Σ taylor[s] / μ^(s + j).
        taylor = {2 * r + 1: c * math.comb(2 * r + j, j) for r, c in enumerate(_STIRLING)}
        taylor |= {-1: 1 / (j * (j - 1)), 0: -0.5 / j} if j > 1 else {}
        for s, coefficient in taylor.items():
            for a in range(max(s + j - terms, 0), j // 2 + 1):
                table[s + j - a] += (-1) ** j * coefficient * moment[a]
        # The next moment is (1 − p)(j μ m₍ⱼ₋₁₎ + p dmⱼ/dp).
        inner = j * np.roll(before, 1, axis=0) + degree * moment
        before, moment = moment, inner - np.roll(inner, 1, axis=1)
    return table[:, : terms + 2]
