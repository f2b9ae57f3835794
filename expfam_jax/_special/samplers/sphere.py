"""Exact von Mises–Fisher draws."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions import bessel
from expfam_jax._special.functions.differences import itakura_saito
from expfam_jax._special.functions.elementary import is_double, log1p
from expfam_jax._special.functions.sphere import inner, normalized, versine
from expfam_jax._special.quadrature import gauss
from expfam_jax._special.samplers import bits
from expfam_jax._special.samplers.rejection import first_accepted


def polar_angle(key: Array, d: int, kappa: Array) -> Array:
    """The angle θ of a von Mises–Fisher draw in ℝᵈ from its mode; differentiable in κ.

    Wood's method, in tan(θ/2) so that nothing cancels. Its proposal is the cosine t of a uniform
    direction's angle, which Ulrich's formula gives from two uniforms without rejection.
    """
    m = (d - 1) / 2
    fixed = jax.lax.stop_gradient(jnp.where((kappa >= 0) & (kappa < jnp.inf), kappa, 0))

    def propose(key: Array, b: Array) -> tuple[Array, Array]:
        turn_key, radius_key, key = jax.random.split(key, 3)
        phase = math.pi * bits.uniform(turn_key, b.shape, b.dtype)
        below, above = versine(phase), versine(math.pi - phase)  # 1 − t and 1 + t
        if d > 2:
            power = bits.exponential(radius_key, b.shape, b.dtype) / (1 - d / 2)
            radius = jnp.sqrt(-jnp.expm1(power))
            edge = jnp.exp(power) / (1 + radius)
            below, above = edge + radius * below, edge + radius * above
        total = above + b * below
        cost = (d - 1) * itakura_saito(1 + b, total, (below - above) / 2 * (1 - b))
        return b * below / above, cost <= bits.exponential(key, b.shape, b.dtype)

    b = (m / 2) / (fixed / 2 + jnp.hypot(fixed / 2, m / 2))
    tangent_squared = first_accepted(key, propose, jnp.maximum(b, jnp.finfo(b.dtype).tiny))
    return _at_fixed_quantile(d, kappa, 2 * jnp.arctan(jnp.sqrt(tangent_squared)))


def direction_at_angle(key: Array, axis: Array, angle: Array) -> Array:
    """A uniform direction among those at `angle` from the unit vector `axis`."""
    first, rest = axis[..., :1], axis[..., 1:]
    v = bits.normal(key, (*angle.shape, rest.shape[-1]), angle.dtype)
    v = normalized(jnp.where(v == 0, jnp.finfo(v.dtype).eps, v))
    # The reflection that takes the first axis to ±axis takes (0, v) to a vector across it.
    sign, overlap = jnp.where(first < 0, -1, 1), inner(rest, v)[..., None]
    across = jnp.concatenate([-sign * overlap, v - rest * overlap / (1 + sign * first)], axis=-1)
    return jnp.cos(angle)[..., None] * axis + jnp.sin(angle)[..., None] * across


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_fixed_quantile(d: int, kappa: Array, angle: Array) -> Array:
    return angle


@_at_fixed_quantile.defjvp
def _quantile_jvp(
    d: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """dθ/dκ = ∫ (cos t − R) p(t) dt / p(θ), from θ to the pole on whose side no sign changes."""
    kappa, angle = primals[0], _at_fixed_quantile(d, *primals)
    complement, sine = bessel.ratio_complement(d, kappa), jnp.sin(angle)
    double = is_double(angle)
    reach = (11 if double else 7) / jnp.sqrt(kappa + (d - 1))  # beyond it, p(t)/p(θ) is rounding
    inward = versine(angle) < complement
    span = jnp.where(inward, -jnp.minimum(angle, reach), jnp.minimum(math.pi - angle, reach))

    def add(total: Array, node: Array) -> tuple[Array, None]:
        half = span * node[0] / 2
        chord = 2 * jnp.sin(half)
        log_density = -kappa * chord * jnp.sin(angle + half)
        if d > 2:
            growth = chord * jnp.cos(angle + half) / jnp.where(sine > 0, sine, 1)
            log_density += (d - 2) * log1p(jnp.maximum(growth, jnp.finfo(sine.dtype).eps - 1))
        term = (complement - versine(angle + 2 * half)) * jnp.exp(log_density)
        return total + node[1] * term, None

    rule = jnp.asarray(gauss(40 if double else 20).T, angle.dtype)
    slope = span * jax.lax.scan(add, jnp.zeros_like(angle), rule)[0]
    return angle, slope * tangents[0]
