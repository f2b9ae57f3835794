"""Poisson, binomial and gamma draws.

Parameters broadcast to `shape`, which is by default their own. Each sampler ends on NaN parameters.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._special.functions.differences import itakura_saito
from expfam_jax._special.functions.elementary import is_double, log1p
from expfam_jax._special.functions.exponents import scaled_exp
from expfam_jax._special.functions.poisson import poisson_log_mass
from expfam_jax._special.samplers.bits import exponential, normal, uniform, uniform_pair
from expfam_jax._special.samplers.rejection import first_accepted

# Counts with a smaller mean are drawn by inversion, and the others by rejection.
_FEW = 10


def poisson(key: Array, rate: Array, shape: Shape | None = None) -> Array:
    """Counts, as floats so that they cannot overflow."""
    rate, shape = jax.lax.stop_gradient(rate), rate.shape if shape is None else shape

    def few() -> Array:
        u = uniform(key, shape, rate.dtype)
        return _invert(u, jnp.exp(-rate), lambda k: rate * (1 / k))

    def many() -> Array:
        return first_accepted(key, _propose_poisson, rate, shape=shape)

    return _either(rate < _FEW, few, many, shape)


def binomial(key: Array, n: Array, p: Array, q: Array, shape: Shape | None = None) -> Array:
    """Counts, as floats. q is 1 − p, which the caller may know better."""
    n, p, q = jax.lax.stop_gradient((n, p, q))
    shape = jnp.broadcast_shapes(n.shape, p.shape) if shape is None else shape
    rare = jnp.minimum(p, q)

    def few() -> Array:
        u, odds = uniform(key, shape, n.dtype), rare / (1 - rare)
        none = jnp.exp(n * log1p(-rare))
        return _invert(u, none, lambda k: jnp.maximum(n - (k - 1), 0) * odds * (1 / k))

    def many() -> Array:
        return first_accepted(key, _propose_binomial, n, rare, shape=shape)

    count = _either(n * rare < _FEW, few, many, shape)
    return jnp.where(p <= q, count, n - count)


def gamma_factors(
    key: Array, concentration: Array, shape: Shape | None = None
) -> tuple[Array, Array]:
    """Return (g, b) such that g·exp(b) is a standard gamma draw, differentiable in its shape.

    They are kept apart because the product underflows at small shapes while its log does not.
    """
    shape = concentration.shape if shape is None else shape
    return raised_gamma(key, concentration, shape), gamma_boost(key, concentration, shape)


def raised_gamma(key: Array, concentration: Array, shape: Shape, *, paired: bool = False) -> Array:
    """A draw at this shape, or at one more if it is below one."""
    a = jnp.where(concentration < 1, concentration + 1, concentration)
    a = jnp.where((a >= 1) & (a < jnp.inf), a, 1)
    accepted = first_accepted(
        key, _propose_gamma, jax.lax.stop_gradient(a), shape=shape, paired=paired
    )
    return _gamma_from_normal(jnp.broadcast_to(a, shape), accepted)


def gamma_boost(key: Array, concentration: Array, shape: Shape, stream: int = 0) -> Array:
    """The log of the factor that undoes the raising. It may share its key with `raised_gamma`."""
    boost = -exponential(key, shape, concentration.dtype, stream) / concentration
    return jnp.where(concentration < 1, boost, 0)


def scaled_draw(scale: Array, exponent: Array) -> Array:
    """scale · exp(exponent), held inside the dtype's range."""
    return with_log_slope(scaled_exp(scale, exponent), jnp.log(scale) + exponent)


@jax.custom_jvp
def with_log_slope(draw: Array, log: Array) -> Array:
    """`draw`, which may be held inside the dtype's range, with the slope of its true logarithm."""
    return draw


@with_log_slope.defjvp
def _log_slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    draw = with_log_slope(*primals)
    return draw, draw * tangents[1]


def _either(
    choice: Array, first: Callable[[], Array], second: Callable[[], Array], shape: Shape
) -> Array:
    """`where(choice, first(), second())`, without running what no entry needs."""
    first = jax.jit(first)  # traced once, for its dtype and for the branch
    dtype = jax.eval_shape(first).dtype
    rest = jax.lax.cond(jnp.all(choice), lambda: jnp.zeros(shape, dtype), second)
    return jax.lax.cond(jnp.any(choice), lambda: jnp.where(choice, first(), rest), lambda: rest)


def _invert(u: Array, none: Array, ratio: Callable[[int], Array]) -> Array:
    """The number of k ≥ 1 with P(X ≥ k) > u, given P(0) and P(k) / P(k − 1).

    The tails are summed from above, so that a rare count has its own chance and not a rounding's.
    """
    masses = [none]
    for k in range(1, 52 if is_double(u) else 40):
        masses.append(masses[-1] * ratio(k))
    count, tail = jnp.zeros_like(u), jnp.zeros_like(none)
    for mass in masses[:0:-1]:
        tail += mass
        count += tail > u
    return count


def _propose_poisson(key: Array, rate: Array) -> tuple[Array, Array]:
    """Hörmann's PTRS, on the offset from the rate so that no digits cancel."""
    idle = ~((rate >= _FEW) & (rate < jnp.inf))
    whole = jnp.floor(rate)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    offset, height = _from_hat(key, -0.059 + 0.02483 * b, b, rate - whole + 0.43)
    count = whole + offset
    log_mass = poisson_log_mass(count, rate, (rate - whole) - offset)
    accepted = (count >= 0) & (jnp.log(height * (1.1239 + 1.1328 / (b - 3.4))) <= log_mass)
    return jnp.where(idle, 0, count), idle | (accepted & (count < jnp.inf))


def _propose_binomial(key: Array, n: Array, p: Array) -> tuple[Array, Array]:
    """Hörmann's BTRS for p ≤ ½. The mass is that of two Poisson counts with a given sum."""
    mean = n * p
    idle = ~((mean >= _FEW) & (mean < jnp.inf))
    whole, spread = jnp.floor(mean), jnp.sqrt(mean * (1 - p))
    fraction, b = mean - whole, 1.15 + 2.53 * spread

    def log_mass(offset: Array) -> Array:
        count, excess = whole + offset, offset - fraction
        failures = poisson_log_mass(n - count, n - mean, excess)
        return poisson_log_mass(count, mean, -excess) + failures

    offset, height = _from_hat(key, -0.0873 + 0.0248 * b + 0.01 * p, b, fraction + 0.5)
    count = whole + offset
    bound = log_mass(offset) - log_mass(jnp.floor(fraction + p))
    accepted = (count >= 0) & (count <= n) & (jnp.log(height * (2.83 + 5.1 / b) * spread) <= bound)
    return jnp.where(idle, 0, count), idle | accepted


def _from_hat(key: Array, a: Array, b: Array, centre: Array) -> tuple[Array, Array]:
    """A whole number under the hat of transformed rejection, and a uniform height below it."""
    u, v = uniform_pair(key, a.shape, a.dtype)
    inverse = 1 / (0.5 - abs(u))
    return jnp.floor((2 * a * inverse + b) * u + centre), v / (a * inverse * inverse + b)


def _propose_gamma(key: Array, a: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang's method for shapes from 1. The value is its normal draw."""
    d, z = a - 1 / 3, normal(key, a.shape, a.dtype)
    t = z / (3 * jnp.sqrt(d))
    gap = itakura_saito((1 + t) ** 3, jnp.ones_like(t), t * (3 + t * (3 + t)))
    return z, (t > -1) & (jnp.log(uniform(key, a.shape, a.dtype, 2)) <= z * z / 2 - d * gap)


@jax.custom_jvp
def _gamma_from_normal(a: Array, normal: Array) -> Array:
    d = a - 1 / 3
    t = normal / (3 * jnp.sqrt(d))
    return jnp.where(t > -0.1, d + d * (t * (3 + t * (3 + t))), d * (1 + t) ** 3)


def _gamma_slope(tangent: Array, draw: Array, a: Array, normal: Array) -> Array:
    # JAX's implicit derivative fails at large shapes, where nearly every proposal is accepted
    # and the proposal's own derivative is right to O(1/a²).
    large = a > (1e5 if a.dtype.itemsize == 8 else 1e3)
    implicit = jax.lax.random_gamma_grad(jnp.where(large, 1, a), jnp.where(large, 1, draw))
    t = normal / (3 * jnp.sqrt(a - 1 / 3))
    return tangent * jnp.where(large, (1 + t) ** 2 * (1 - t / 2), implicit)


_gamma_from_normal.defjvps(_gamma_slope, None)
