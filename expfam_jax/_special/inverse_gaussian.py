"""The mean logarithm of an inverse Gaussian variable, and draws with unbiased derivatives."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special import samplers
from expfam_jax._special.elementary import is_double, polynomial
from expfam_jax._special.exponents import LOG_TWO
from expfam_jax._special.gamma_ratios import EULER


def mean_log(loc: Array, shape: Array, log_loc: Array, log_shape: Array) -> Array:
    """E[log x] = log μ − exp(z) E₁(z) at z = 2λ/μ, given μ, λ and their logarithms."""
    switch, terms, depth = (3, 28, 22) if is_double(loc) else (2, 15, 10)
    low = shape < 0.5 * switch * loc
    ratio = jnp.where(low, shape, loc) / jnp.where(low, loc, shape)
    z, inverse = 2 * ratio, 0.5 * ratio

    # exp(z) E₁(z) = Σ Hₙ zⁿ/n! − exp(z) (γ + log z), whose leading log μ is cancelled by hand.
    limit = log_shape + (EULER + LOG_TWO)
    harmonic = [sum(1 / j for j in range(1, n + 1)) / math.factorial(n) for n in range(1, terms)]
    growth = polynomial([1 / math.factorial(n) for n in range(1, terms)], z)
    series = limit + z * (growth * (limit - log_loc) - polynomial(harmonic, z))

    top, bottom = (polynomial(c, inverse) for c in _convergent(depth))
    return jnp.where(low, series, log_loc - inverse * (top / bottom))


@functools.cache
def _convergent(depth: int) -> tuple[list[float], list[float]]:
    """The Padé approximant in w = 1/z of z exp(z) E₁(z) = Σ n! (−w)ⁿ. Its terms are positive."""
    bottom = [math.comb(depth, n) ** 2 * math.factorial(n) for n in range(depth + 1)]
    top = [
        sum(bottom[n - j] * (-1) ** j * math.factorial(j) for j in range(n + 1))
        for n in range(depth)
    ]
    return list(map(float, top)), list(map(float, bottom))


def draw(key: Array, loc: Array, shape: Array) -> Array:
    """Michael, Schucany and Haas's choice between the two roots of λ(x − μ)²/(μ²x) = z²."""
    normal_key, key = jax.random.split(key)
    z = abs(samplers.normal(normal_key, loc.shape, loc.dtype))
    excess = jax.lax.stop_gradient(_excess(loc, shape, z))
    upper = samplers.uniform(key, loc.shape, loc.dtype) * (2 + excess) < 1
    return _root(loc, shape, jnp.where(upper, z, -z))


def _excess(loc: Array, shape: Array, z: Array) -> Array:
    """The larger root is μ(1 + excess), and the smaller μ/(1 + excess)."""
    s = 0.5 * abs(z) * (jnp.sqrt(loc) / jnp.sqrt(shape))
    return 2 * s * (s + jnp.sqrt(1 + s * s))


@jax.custom_jvp
def _root(loc: Array, shape: Array, z: Array) -> Array:
    excess = _excess(loc, shape, z)
    lower = jnp.where(excess < 1, loc - loc * (excess / (1 + excess)), loc / (1 + excess))
    lower = jnp.where(excess < jnp.inf, lower, shape / (z * z))
    info = jnp.finfo(loc.dtype)
    return jnp.clip(jnp.where(z > 0, loc + loc * excess, lower), info.tiny, info.max)


@_root.defjvp
def _root_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The choice of root depends on the parameters, so the root's own derivative would be biased.
    # This is the quantile's, from the distribution function Φ(z) + exp(2λ/μ) Φ(−b).
    loc, shape, z = primals
    x = _root(loc, shape, z)
    slope = jnp.sqrt(shape) / jnp.sqrt(x)
    moving = slope * ((x - loc) / loc)  # z again, with fewer digits but with its derivatives
    z += moving - jax.lax.stop_gradient(moving)
    b = slope * ((x + loc) / loc)
    tail = _hazard_excess(b)
    by_loc, by_shape = 2 * slope * (x / loc) / (b + tail), (tail - z) / (b + tail)
    return x, (x / loc * by_loc) * tangents[0] + (x / shape * by_shape) * tangents[1]


def _hazard_excess(b: Array) -> Array:
    """The standard normal's hazard at b ≥ 0, less b."""
    switch, depth = (4, 36) if is_double(b) else (2.5, 18)
    low, high = jnp.where(b < switch, b, 0), jnp.where(b < switch, switch, b)
    hazard = math.sqrt(2 / math.pi) * jnp.exp(-0.5 * low * low) / jax.lax.erfc(low * math.sqrt(0.5))
    fraction = jnp.zeros_like(b)
    for n in range(depth, 0, -1):
        fraction = n / (high + fraction)
    return jnp.where(b < switch, hazard - low, fraction)
