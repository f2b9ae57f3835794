"""The log-gamma function of a positive argument, and what is left of it after Stirling's terms.

Every derivative has its own series, so that autodiff never differentiates a cancellation.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.differences import is_double, itakura_saito, polynomial
from expfam_jax._special.quadrature import taylor_remainder

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def lgamma(x: Array, order: int = 0) -> Array:
    """log Γ(x) or a derivative of it: order 1 is digamma, and 2 trigamma."""
    small = x < _shift(x)
    y = jnp.where(small, x + _shift(x), x)
    if order == 0:
        rising = math.prod((x + j for j in range(1, _shift(x))), start=x)
        steps = jnp.log(rising)
    else:
        steps = sum((_log_derivative(x + j, order) for j in range(_shift(x))), jnp.zeros_like(x))
    return _stirling(y, order) + _series(y, order) - jnp.where(small, steps, 0)


@lgamma.defjvp
def _lgamma_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return lgamma(*primals, order), tangents[0] * lgamma(*primals, order + 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def stirling_remainder(x: Array, order: int = 0) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π, or a derivative of it."""
    return jnp.where(x < _shift(x), lgamma(x, order) - _stirling(x, order), _series(x, order))


@stirling_remainder.defjvp
def _remainder_jvp(
    order: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    slope = stirling_remainder(*primals, order + 1)
    return stirling_remainder(*primals, order), tangents[0] * slope


def log_minus_digamma(x: Array) -> Array:
    return 0.5 / x - stirling_remainder(x, 1)


def inverse_log_minus_digamma(gap: Array) -> Array:
    """The x with log x − digamma(x) = gap, for gap > 0."""
    # A start within 2%, written without a subtraction on either side of gap = 3.
    root = jnp.hypot(gap - 3, jnp.sqrt(24 * gap))
    start = jnp.where(gap < 3, 12 * gap / (root + 3 - gap), (root + gap - 3) / 2)

    def newton(_: int, y: Array) -> Array:  # in y = 1/x, where the function is nearly linear
        x = 1 / y
        return y - (log_minus_digamma(x) - gap) / (0.5 + x * x * stirling_remainder(x, 2))

    # Newton's steps converge in the derivatives too, so the start needs none.
    return 1 / jax.lax.fori_loop(0, 4, newton, jax.lax.stop_gradient(start))


def stirling_divergence(x: Array, y: Array) -> Array:
    """The Bregman divergence G(x) − G(y) − G′(y)(x − y) of G(x) = log Γ(x) − x log x + x."""
    near = abs(x - y) < 0.5 * y
    step = jnp.where(near, x - y, 0)
    close = taylor_remainder(
        lambda t: step * (step * stirling_remainder(y + t * step, 2)),
        11 if is_double(step) else 6,
        step,
    )
    far = stirling_remainder(x) - stirling_remainder(y) - stirling_remainder(y, 1) * (x - y)
    return 0.5 * itakura_saito(x, y) + jnp.where(near, close, far)


def _shift(x: Array) -> int:
    """From here on the asymptotic series is exact to rounding."""
    return 10 if is_double(x) else 4


def _log_derivative(x: Array, order: int) -> Array:
    if order == 0:
        return jnp.log(x)
    return (-1) ** (order - 1) * math.factorial(order - 1) * (1 / x) ** order


def _stirling(x: Array, order: int) -> Array:
    if order == 0:
        return (x - 0.5) * jnp.log(x) - x + HALF_LOG_TWO_PI
    return _log_derivative(x, order - 1) - 0.5 * _log_derivative(x, order)


def _series(x: Array, order: int) -> Array:
    coefficients = [
        (-1) ** order * b * math.factorial(2 * n + order) / math.factorial(2 * n + 2)
        for n, b in enumerate(_BERNOULLI if is_double(x) else _BERNOULLI[:5])
    ]
    inverse = 1 / x
    return inverse ** (order + 1) * polynomial(coefficients, inverse * inverse)
