"""The log-gamma function of a positive argument, and what is left of it after Stirling's terms.

Every derivative has its own formula, so that autodiff never differentiates a cancellation.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._special.functions import elementary
from expfam_jax._special.functions.differences import deviance, itakura_saito, product_difference
from expfam_jax._special.functions.elementary import Ratio, is_double, log1p, log_ratio
from expfam_jax._special.functions.stirling import remainder_divergence, remainder_from_one

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@compiled(static_argnums=1)
def lgamma(x: Array, order: int = 0) -> Array:
    """log Γ(x) or a derivative of it: order 1 is digamma, and 2 trigamma."""
    y = jnp.where(x < 1, x + 1, x)
    step = jnp.where(x < 1, _log_derivative(x, order), 0)
    return _stirling(y, order) + remainder_from_one(y, order) - step


@lgamma.defjvp
def _lgamma_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return lgamma(*primals, order), tangents[0] * lgamma(*primals, order + 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
@compiled(static_argnums=(1, 2))
def stirling_remainder(x: Array, order: int = 0, from_one: bool = False) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π, or a derivative of it.

    `from_one` promises that x ≥ 1, as a count is, and saves a logarithm.
    """
    if from_one:
        return remainder_from_one(x, order)
    raised = remainder_from_one(jnp.where(x < 1, x + 1, x), order)
    return raised + jnp.where(x < 1, _drop(x, order), 0)


@stirling_remainder.defjvp
def _remainder_jvp(
    order: int, from_one: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    slope = stirling_remainder(*primals, order + 1, from_one)
    return stirling_remainder(*primals, order, from_one), tangents[0] * slope


def log_minus_digamma(x: Array) -> Array:
    return 0.5 / x - stirling_remainder(x, 1)


def gamma_entropy(a: Array, b: Array | float = 1.0) -> Array:
    """At shape a and rate b."""
    shape_part = stirling_remainder(a) + (a - 1) * log_minus_digamma(a)
    return HALF_LOG_TWO_PI + log_ratio(jnp.sqrt(a), b) + shape_part


@jax.custom_jvp
@compiled
def inverse_log_minus_digamma(gap: Array) -> Array:
    """The x with log x − digamma(x) = gap, for gap > 0."""
    # A start within 2%, written without a subtraction on either side of gap = 3.
    root = jnp.where(gap < 1e9, jnp.sqrt(elementary.polynomial([9, 18, 1], gap)), gap + 9)
    x = jnp.where(gap < 3, root + 3 - gap, 2) / jnp.where(gap < 3, 12 * gap, root + gap - 3)
    for _ in range(3 if is_double(gap) else 2):  # Newton in 1/x, where it is nearly linear
        x /= 1 - x * (log_minus_digamma(x) - gap) / _slope_in_reciprocal(x)
    return x


inverse_log_minus_digamma.defjvps(lambda t, x, _: -t * x * (x / _slope_in_reciprocal(x)))


def stirling_divergence(x: Array, y: Array, step: Array | None = None) -> Array:
    """The Bregman divergence G(x) − G(y) − G′(y)(x − y) of G(x) = log Γ(x) − x log x + x.

    `step` is x − y, if known better.
    """
    step = x - y if step is None else step
    # Up to a linear term, G(x) = R(x + 1) − log x − ½ log(x + 1) + (x + 1) log(x + 1) − x log x.
    above, share = y + 1, 1 / (y + 1)
    logs = itakura_saito(x, y, step) - 0.5 * itakura_saito(x + 1, above, step)
    products = deviance(x, (x + 1) * (y * share), -step * share)
    return logs - products + remainder_divergence(x + 1, above, step)


@jax.custom_jvp
@compiled
def gamma_log_density(a: Array, b: Array, x: Array) -> Array:
    """At shape a and rate b, from two logarithms."""
    small = a < 1
    shape = jnp.where(small, a + 1, a)  # a density at a + 1, times a / bx, is that at a
    rise, ratio = _against_shape(shape, b, x)
    close = shape * ratio.tail - rise * ratio.s - jnp.where(small, ratio.value, 0)
    fall = jnp.where(ratio.near, close, jnp.where(rise < jnp.inf, rise + a * ratio.value, rise))
    peak = log_ratio(jnp.sqrt(shape) * (a / shape), x) - remainder_from_one(shape) - HALF_LOG_TWO_PI
    return peak - fall


@gamma_log_density.defjvp
def _density_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (a, b, x), (da, db, dx) = primals, tangents
    rise = product_difference(b, x, a, 1)
    near = abs(rise) < 0.5 * a
    in_a = jnp.where(near, log1p(jnp.where(near, rise, 0) / a), log_ratio(b, a) + jnp.log(x))
    in_x = jnp.where(a < 2, (a - 1) / x - b, -(rise + 1) / x)
    slope = (in_a + log_minus_digamma(a)) * da - rise / b * db + in_x * dx
    return gamma_log_density(a, b, x), slope


def _against_shape(a: Array, b: Array, x: Array) -> tuple[Array, Ratio]:
    """bx − a, and log(a / bx) also where bx underflows."""
    limits, product = jnp.finfo(x.dtype), b * x
    rise = jnp.where(product < limits.max / 2, product_difference(b, x, a, 1), product - a)
    lost = product < limits.tiny
    raised = jnp.minimum(b, x) * jnp.where(lost, 1 / limits.tiny, 1) * jnp.maximum(b, x)
    ratio = elementary.split_ratio(a, raised, jnp.where(lost, a - raised, -rise))
    value = ratio.value - jnp.where(lost, math.log(limits.tiny), 0)
    return rise, ratio._replace(value=value, near=ratio.near & ~lost)


def _slope_in_reciprocal(x: Array) -> Array:
    """Of log x − digamma(x). It runs from 1 at zero down to ½."""
    y = jnp.where(x < 1, x + 1, x)
    return 0.5 + x * (x * stirling_remainder(y, 2, True)) + jnp.where(x < 1, 0.5 / (y * y), 0)


def _drop(x: Array, order: int) -> Array:
    """R(x) − R(x + 1), or a derivative of it."""
    if order == 0:
        return (x + 0.5) * log_ratio(x + 1, x) - 1
    if order == 1:
        return log_ratio(x + 1, x) - (x + 0.5) / (x * (x + 1))
    # Leibniz's rule for the derivatives of 1 / 2x²(x + 1)², whose terms have one sign.
    n, both = order - 2, 1 / (x * (x + 1))
    terms = [(j + 1) * (n - j + 1) for j in range(n + 1)]
    rest = elementary.polynomial(terms, x * x * both) * ((x + 1) * both) ** n
    return (-1) ** n * math.factorial(n) / 2 * both * both * rest


def _log_derivative(x: Array, order: int) -> Array:
    if order == 0:
        return jnp.log(x)
    return (-1) ** (order - 1) * math.factorial(order - 1) * (1 / x) ** order


def _stirling(x: Array, order: int) -> Array:
    if order == 0:
        return (x - 0.5) * jnp.log(x) - x + HALF_LOG_TWO_PI
    return _log_derivative(x, order - 1) - 0.5 * _log_derivative(x, order)
