"""Inverse Gaussian draws with unbiased derivatives."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.elementary import is_double
from expfam_jax._special.samplers import bits


def draw(key: Array, loc: Array, shape: Array) -> Array:
    """Michael, Schucany and Haas's choice between the two roots of λ(x − μ)²/(μ²x) = z²."""
    normal_key, key = jax.random.split(key)
    z = abs(bits.normal(normal_key, loc.shape, loc.dtype))
    excess = jax.lax.stop_gradient(_excess(loc, shape, z))
    upper = bits.uniform(key, loc.shape, loc.dtype) * (2 + excess) < 1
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
