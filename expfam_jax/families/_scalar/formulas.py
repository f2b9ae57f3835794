"""The tails that have a formula, or are an incomplete gamma or beta function."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special import HALF_LOG_TWO_PI, lgamma, log1p
from expfam_jax._special.functions.beta import beta_log_density
from expfam_jax._special.functions.gamma import gamma_log_density
from expfam_jax._special.functions.incomplete import beta_tails, gamma_tails
from expfam_jax._special.functions.normal_tails import (
    Pair,
    both_tails,
    log_complement,
    mills,
    normal_quantile,
    normal_tails,
    rough_normal_quantile,
)
from expfam_jax._special.quadrature import gauss
from expfam_jax.families._scalar.tails import Tails, newton


def normal(loc: Array, scale: Array) -> Tails:
    return Tails(
        lambda x: normal_tails((x - loc) / scale),
        lambda *goal: loc + scale * normal_quantile(*goal),
    )


def laplace(loc: Array, scale: Array) -> Tails:
    half = float(np.log(0.5))
    return Tails(
        lambda x: both_tails(half + jnp.where(x < loc, x - loc, loc - x) / scale, x < loc),
        lambda lower, upper: loc + scale * jnp.where(lower < upper, lower - half, half - upper),
    )


def by_log_hazard(forward: Any, backward: Any, low: Any = 0) -> Tails:
    """Where P(X > x) = exp(−exp(forward(x))), in which a small tail cannot underflow."""

    def inner(x: Array) -> Pair:
        t = forward(x)
        return jnp.where(t < -40, t, log_complement(-jnp.exp(jnp.maximum(t, -41)))), -jnp.exp(t)

    def inverse(lower: Array, upper: Array) -> Array:
        return backward(jnp.where(lower < -40, lower, jnp.log(-jnp.where(lower < -40, -1, upper))))

    return Tails(inner, inverse, low)


def tilted_uniform(slope: Array) -> Tails:
    """On [0, 1], with a density proportional to exp(slope·x)."""

    def log_mean(z: Array) -> Array:
        """Of exp(−|z|u) over the unit interval."""
        near = abs(z) < 0.02
        far = abs(jnp.where(near, 1, z))
        even = z * z / 24 - z**4 / 2880 + z**6 / 181440
        return jnp.where(near, even - sign * z / 2, jnp.log(-jnp.expm1(-far) / far))

    def inner(x: Array) -> Pair:
        lower = jnp.log(x) + log_mean(slope * x) - (sign > 0) * slope * (1 - x)
        upper = log1p(-x) + log_mean(slope * (1 - x)) + (sign < 0) * slope * x
        return both_tails(jnp.where(lower < upper, lower, upper) - log_mean(slope), lower < upper)

    def inverse(lower: Array, upper: Array) -> Array:
        start = jnp.logaddexp(upper, lower + slope) / jnp.where(slope == 0, 1, slope)
        start = jnp.where((abs(slope) < 1e-4) | (lower + abs(slope) < -10), jnp.exp(lower), start)
        density = lambda x: slope * (x - (sign > 0)) - log_mean(slope)  # noqa: E731
        return newton(inner, density, (lower, upper), start, unit=True)

    sign = jnp.where(slope < 0, -1, 1)
    return Tails(inner, inverse, 0, 1)


def gamma(a: Array, rate: Any) -> Tails:
    def inverse(lower: Array, upper: Array) -> Array:
        log_gamma = lgamma(a)
        power = jnp.exp((lower + log_gamma + jnp.log(a)) / a)
        cube = 1 - 1 / (9 * a) + rough_normal_quantile(lower, upper) / (3 * jnp.sqrt(a))
        start = jnp.maximum(a * cube * cube * cube, power)  # Wilson and Hilferty's
        start = jnp.where(
            power < 0.3 * (a + 1),
            jnp.maximum(power / (1 - power / (a + 1)), start * (a > 1)),
            start,
        )
        far = -upper - log_gamma
        start = jnp.where(far > 1 + 10 * a, far + (a - 1) * jnp.log(far + 1), start)
        inner = lambda a, y: gamma_tails(a, 1.0, y)  # noqa: E731
        density = lambda a, y: gamma_log_density(a + 0 * y, jnp.ones_like(y), y)  # noqa: E731
        return newton(inner, density, (lower, upper), start, shapes=(a,)) / rate

    return Tails(lambda x: gamma_tails(a, rate, x), inverse, 0)


def beta(a: Array, b: Array) -> Tails:
    def inner(a: Array, b: Array, x: Array) -> Pair:
        return beta_tails(a, b, x, 1 - x)

    def inverse(lower: Array, upper: Array) -> Array:
        # Near an end a tail is a power. Between them, the logit is nearly normal.
        log_beta = lgamma(a) + lgamma(b) - lgamma(a + b)
        x, y = (jnp.exp((tail + jnp.log(c) + log_beta) / c) for tail, c in ((lower, a), (upper, b)))
        z, u, v = rough_normal_quantile(lower, upper), 1 / a, 1 / b
        logit = jnp.log(a * v) + z * jnp.sqrt(u + v) + (v - u) * (z * z + 2) / 6
        left, right = x * (a + b + 1) / (a + 1), y * (a + b + 1) / (b + 1)
        ends = jnp.where(
            left < right, x * (1 + x * (b - 1) / (a + 1)), 1 - y * (1 + y * (a - 1) / (b + 1))
        )
        start = jnp.where(jnp.minimum(left, right) < 0.45, ends, 1 / (1 + jnp.exp(-logit)))
        return newton(inner, beta_log_density, (lower, upper), start, unit=True, shapes=(a, b))

    return Tails(lambda x: inner(a, b, x), inverse, 0, 1)


def inverse_gaussian(loc: Array, shape: Array, log_density: Any) -> Tails:
    """Both tails are the normal density at z times two of Mills's ratios, added or subtracted."""

    def inner(x: Array) -> Pair:
        root = jnp.sqrt(shape) / jnp.sqrt(x)
        z, centre = root * ((x - loc) / loc), root * (x / loc)
        lower = z < -1
        near, far = mills(jnp.where(lower, -z, z))[0], mills(centre + root)[0]
        # Ratios that are close differ by the integral of their slope.
        close = ~lower & (root < 0.05 * (1 + centre))
        nodes, weights = gauss(6, x.dtype, z.ndim)
        slopes = mills(centre + jnp.where(close, root, 0) * (2 * nodes - 1))[1]
        between = 2 * root * jnp.sum(weights * slopes, axis=0)
        ratios = jnp.where(lower, near + far, jnp.where(close, between, near - far))
        return both_tails(jnp.log(ratios) - z * z / 2 - HALF_LOG_TWO_PI, lower)

    def inverse(lower: Array, upper: Array) -> Array:
        z = rough_normal_quantile(lower, upper) * jnp.sqrt(loc / shape) / 2
        start = loc * jnp.exp(2 * jnp.arcsinh(z))
        return newton(inner, log_density, (lower, upper), start)

    return Tails(inner, inverse, 0)
