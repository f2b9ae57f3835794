"""The multivariate beta function B(a) = Π Γ(aᵢ) / Γ(Σ aᵢ), and the divergences that it defines.

Components run along the first axis. Most functions take the largest apart from the `rest`, since
its terms nearly cancel those of the total and the two must be subtracted in closed form. Every
argument is moved up by a few whole steps to where Stirling's series holds, so nothing branches.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._special.functions import elementary, gamma
from expfam_jax._special.functions.differences import log1p_gap, product_difference, unit_of
from expfam_jax._special.functions.elementary import is_double, log1p, polynomial, sum_rows
from expfam_jax._special.functions.logistic import quotient
from expfam_jax._special.functions.stirling import BERNOULLI


def log_beta(top: Array, rest: Array) -> Array:
    """log B, whose derivatives of every order keep their relative accuracy."""
    return sum_rows(gamma.lgamma(rest)) - _lgamma_rise(top, sum_rows(rest))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _lgamma_rise(a: Array, b: Array, order: int = 0) -> Array:
    """lgamma(a + b, order) − lgamma(a, order), for positive b however small."""
    n = shift(a)
    low, high = a + n, a + b + n
    if order == 0:
        growth = log1p(b / low)
        products = jnp.log(_scaled_rising(a + b)) - jnp.log(_scaled_rising(a))
        leading = b * (jnp.log(high) - 1) + (a - 0.5) * growth
        return leading + (_series(high) - _series(low)) - products
    if order == 1:
        return log1p(b / low) + tail_rise(a, b, 1)
    leading = (-1) ** order * math.factorial(order - 2) * _power_rise(low, b, order - 1)
    return leading + tail_rise(a, b, order)


@_lgamma_rise.defjvp
def _rise_jvp(
    order: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    slope = tangents[0] * _lgamma_rise(a, b, order + 1) + tangents[1] * gamma.lgamma(
        a + b, order + 1
    )
    return _lgamma_rise(a, b, order), slope


def beta_log_density(a: Array, b: Array, x: Array) -> Array:
    a, b, x = (v[None] for v in jnp.broadcast_arrays(a, b, x))
    y = 1 - x
    lost = jax.lax.stop_gradient((1 - abs(y)) - x)  # abs keeps the compiler from cancelling this
    return dirichlet_log_density([a, b], [x, y], [0.0, lost])


def dirichlet_log_density(
    concentrations: Sequence[Array],
    points: Sequence[Array],
    lost: Sequence[Array | float],
    whole: Array | float = 1.0,
) -> Array:
    """For lists of groups of components, at the shares (points + lost) / whole.

    To first order the value does not change if all points are scaled alike, so neither the rounding
    of their sum nor that of the total concentration matters.
    """
    total, n = _sum(concentrations), shift(concentrations[0])
    high, size = total + n, sum(len(a) for a in concentrations)
    value = _series(high) - (size - 1) * gamma.HALF_LOG_TWO_PI
    scale = high / whole
    for a, x, correction in zip(concentrations, points, lost, strict=True):
        inverse = 1 / (a + n)
        surplus = product_difference(x, scale, a, jnp.ones_like(a)) + correction * scale - n
        excess = surplus * inverse
        near = abs(excess) < 0.5
        close = -(a - 1) * log1p_gap(jnp.where(near, excess, 0)) - (n + 1) * excess
        far = (a - 1) * elementary.log_ratio(x, (a + n) * (whole / high)) - surplus
        value += sum_rows(jnp.where(near, close, far) - _series(a + n))
    return value + _log_factors(concentrations, total)


def dirichlet_entropy(gamma_entropies: Array, total: Array, size: int) -> Array:
    """From the summed entropies of the gamma draws whose shares it is, less that of their sum."""
    return gamma_entropies - gamma.gamma_entropy(total) - (size - 1) * gamma.lgamma(total, 1)


@jax.custom_jvp
def dirichlet_kl(a: Array, rest: Array, c: Array, other_rest: Array) -> Array:
    """KL((a, rest) ‖ (c, other_rest)) for one batch shape. a is the largest of the first."""
    return jnp.maximum(_kl(a, rest, c, other_rest), 0)


@dirichlet_kl.defjvp
def _kl_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    a, rest, c, other_rest = map(jnp.multiply, _kl_slopes(*primals), tangents)
    return dirichlet_kl(*primals), a + c + sum_rows(rest + other_rest)


@jax.custom_jvp
def _kl_slopes(*both: Array) -> tuple[Array, ...]:
    return jax.grad(lambda both: jnp.sum(_kl(*both)))(both)


@_kl_slopes.defjvp
def _kl_curvature(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    """From F(p)(p − q) and μ(q) − μ(p), a far smaller program than the slopes' own derivative."""
    means = jax.grad(lambda a, rest: jnp.sum(log_beta(a, rest)), (0, 1))

    def slopes(a: Array, rest: Array, c: Array, other_rest: Array) -> tuple[Array, ...]:
        ours, pull = jax.jvp(means, (a, rest), (a - c, rest - other_rest))
        return *pull, *map(jnp.subtract, means(c, other_rest), ours)

    return _kl_slopes(*primals), jax.jvp(slopes, primals, tangents)[1]


@compiled
def _kl(a: Array, rest: Array, c: Array, other_rest: Array) -> Array:
    n = shift(a)
    b, other_b, e = (sum_rows(v) for v in (rest, other_rest, other_rest - rest))
    s, t, d = a + b, c + other_b, c - a
    # These vanish for equal means, where large concentrations would magnify their rounding.
    # Each factor is scaled, as the products may be out of range where their ratios are not.
    unit, units = unit_of(jnp.maximum(a, c)), unit_of(jnp.maximum(rest, other_rest))
    crosses = product_difference(other_rest * units, a * unit, rest * units, c * unit)
    least = jnp.min(units, axis=0)
    cross = sum_rows(crosses * (least / units))

    # Step j of the shift adds log((a + j)/(s + j)), whose divergence is log(1 + w) − w − uw.
    us = [quotient(d, a + j) for j in range(n + 1)]
    inverses = [[quotient(jnp.ones_like(v), v + j) for v in (s, c)] for j in range(n + 1)]
    ws = [(cross * (p / least)) * (q / unit) + j * (e * p) * q for j, (p, q) in enumerate(inverses)]
    ratios = [((a + j) * p) * ((t + j) * q) for j, (p, q) in enumerate(inverses)]
    u, w, ratio = us.pop(), ws.pop(), ratios.pop()
    log_last, back = jnp.log(ratio), 1 / ratio
    log_product = jnp.log(functools.reduce(jnp.multiply, [r * back for r in ratios])) + n * log_last
    near = abs(log_product) < 0.4
    far = sum(((e - b * uj) * p for uj, (p, _) in zip(us, inverses, strict=False)), -log_product)
    growth = close = jnp.zeros_like(far)
    for uj, wj in zip(us, ws, strict=True):
        wj = jnp.where(near, wj, 0)
        close, growth = close + (uj - growth) * wj, growth + (wj + growth * wj)
    steps = jnp.where(near, close + log1p_gap(growth), far)

    # What Stirling's formula leaves is a divergence between the shifted means, and small terms.
    slight = abs(w) < 0.5
    small_w = jnp.where(slight, w, 0)
    gap = jnp.where(slight, log1p_gap(small_w), w - log_last)
    half_step = jnp.where(slight, gap + u * small_w, (e - b * u) * inverses[n][0] - log_last) / 2
    shares = quotient(rest, other_rest) * ((t + n) * inverses[n][0])
    relative = quotient(crosses, (a + n) * unit) + quotient(n * (other_rest - rest) * units, a + n)
    relative = -quotient(relative, other_rest * units)
    matched = slight & (abs(shares - 1) < 0.49)
    excess = jnp.where(matched, relative, 0) * (1 + small_w) + small_w
    gaps = jnp.where(matched, log1p_gap(excess), shares - 1 - jnp.log(shares))
    others = sum_rows(other_rest * gaps + gamma.stirling_divergence(other_rest, rest))
    small = _series_divergence(c + n, a + n, d) - _series_divergence(t + n, s + n, d + e)
    return others + (c + n) * gap - (steps + half_step) + small


def shift(x: Array) -> int:
    return 8 if is_double(x) else 4


def _series(y: Array) -> Array:
    """What log Γ(y) exceeds Stirling's formula by, for a shifted y."""
    inverse = 1 / y
    return inverse * polynomial(_coefficients(y, 0), inverse * inverse)


def _scaled_rising(x: Array) -> Array:
    """x (x + 1) … (x + n − 1) / (x + n)ⁿ, which cannot overflow."""
    return _rising(x)[0]


def tail(x: Array, order: int) -> Array:
    """digamma(x) − log(x + n) for order 1, and trigamma(x) − 1/(x + n) for order 2."""
    n = shift(x)
    inverse = 1 / (x + n)
    far = inverse ** (order + 1) * polynomial(_coefficients(x, order), inverse * inverse)
    product, slope, bend = _rising(x)
    reciprocal = 1 / product
    harmonic = slope * reciprocal
    if order == 1:
        return far - (0.5 + harmonic) * inverse
    return far + (0.5 + harmonic * harmonic - 2 * bend * reciprocal) * inverse * inverse


def tail_rise(a: Array, b: Array, order: int) -> Array:
    """tail(a + b, order) − tail(a, order), for any order from 1."""
    n = shift(a)
    steps = sum(_power_rise(a + j, b, order) for j in range(n)) + _power_rise(a + n, b, order) / 2
    p, q = 1 / (a + n), 1 / (a + n + b)
    value = slope = jnp.zeros_like(q)
    for coefficient in reversed(_coefficients(a, order)):  # Horner, with a divided difference
        value, slope = value * (p * p) + coefficient, slope * (q * q) + value
    far = value * _power_rise(a + n, b, order + 1) + slope * q ** (order + 1) * (p + q) * -b * p * q
    return (-1) ** order * math.factorial(order - 1) * steps + far


def _sum(groups: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, [sum_rows(group) for group in groups])


def _log_factors(concentrations: Sequence[Array], total: Array) -> Array:
    """The logarithms that the density and the entropy share."""
    n, size = shift(total), sum(len(a) for a in concentrations)
    factors = [_scaled_rising(a) * jnp.sqrt((total + n) * (1 / (a + n))) for a in concentrations]
    if size == 2:  # one logarithm in place of four
        first, second = (row for factor in factors for row in factor)
        return jnp.log(first * (second * (jnp.sqrt(total + n) / _scaled_rising(total))))
    logs = _sum([jnp.log(factor) for factor in factors])
    return logs + (size - 1) / 2 * jnp.log(total + n) - jnp.log(_scaled_rising(total))


def _coefficients(like: Array, order: int) -> list[float]:
    return [
        (-1) ** order * top * math.factorial(2 * k + order) / (bottom * math.factorial(2 * k + 2))
        for k, (top, bottom) in enumerate(BERNOULLI[: 8 if is_double(like) else 5])
    ]


def _rising(x: Array) -> tuple[Array, Array, Array]:
    """The first three coefficients in z of Π (z + (x + j)/(x + n))."""
    n = shift(x)
    inverse = 1 / (x + n)
    first, second = x * inverse, (x + 1) * inverse
    product, slope, bend = first * second, first + second, jnp.ones_like(x)
    for j in range(2, n):
        factor = (x + j) * inverse
        product, slope, bend = product * factor, slope * factor + product, bend * factor + slope
    return product, slope, bend


def _power_rise(a: Array, b: Array, power: int) -> Array:
    """(a + b)^−power − a^−power."""
    p, q = 1 / a, 1 / (a + b)
    return -(b * q) * p * sum(p**k * q ** (power - 1 - k) for k in range(power))


def _series_divergence(x: Array, y: Array, step: Array) -> Array:
    """The Bregman divergence of `_series` at x from y, given x − y, by divided differences."""
    p, q = 1 / y, 1 / x
    value = slope = bend = jnp.zeros_like(q)
    for coefficient in reversed(_coefficients(x, 0)):
        bend, slope = bend * (q * q) + slope, slope * (p * p) + value
        value = value * (p * p) + coefficient
    curved = slope * (q + 2 * p) + q * bend * (p + q) ** 2
    return (step * p) * (step * q) * p * (q * curved + value + 2 * p * p * slope)
