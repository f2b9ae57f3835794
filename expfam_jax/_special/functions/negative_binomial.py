"""The negative binomial mass Γ(x + r) pˣ qʳ / (Γ(r) x!) and its entropy, for q = 1 − p."""

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.beta import beta_log_density, dirichlet_log_density
from expfam_jax._special.functions.binomial import exp_rounding
from expfam_jax._special.functions.differences import expm1_gap, log1p_gap, product_difference
from expfam_jax._special.functions.elementary import is_double, log1p
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI, gamma_entropy, stirling_remainder
from expfam_jax._special.functions.logistic import softplus


def log_mass_of_probs(x: Array, r: Array, p: Array) -> Array:
    """For x > 0 the mass is pq/x times the beta density at p with concentrations x and r."""
    n, safe = jnp.where(x > 0, x, 1), jnp.where(p > 0, p, 0.5)
    some = beta_log_density(n, r, safe) + jnp.log(safe) + jnp.log((1 - safe) / n)
    return jnp.where(x > 0, jnp.where(p > 0, some, -jnp.inf), r * log1p(-p))


def log_mass_of_logits(x: Array, r: Array, logits: Array) -> Array:
    n, r, logits = jnp.broadcast_arrays(jnp.where(x > 0, x, 1), r, logits)
    flip = logits > 0
    rare, common = jnp.where(flip, r, n), jnp.where(flip, n, r)
    # Below the floor the mass is a power of the odds, which themselves would underflow.
    floor, depth = -200 if is_double(r) else -55, jnp.where(flip, -logits, logits)
    raised = jnp.where(depth < floor, floor, depth)
    odds = jnp.exp(raised)
    large = 1 / (1 + odds)
    small = odds * large
    lost = product_difference(odds, large, small, jnp.ones_like(r))
    lost = jax.lax.stop_gradient(lost + large * exp_rounding(raised, odds))
    density = dirichlet_log_density(
        [rare[None], common[None]], [small[None], large[None]], [lost[None], 0.0]
    )
    some = density + jnp.log(small * large / n) + rare * (depth - raised)
    return jnp.where(x > 0, some, -r * softplus(logits))


def entropy(r: Array, logits: Array) -> Array:
    """For finite logits."""
    ceiling = 40 if is_double(r) else 20
    beyond = jnp.where(logits > ceiling, logits - ceiling, 0)
    value = _entropy(r, jnp.where(logits > ceiling, ceiling, logits))
    # Past the ceiling, the excess over a gamma's entropy falls as the odds to the power −r.
    return value + beyond + (value - gamma_entropy(r) - ceiling) * jnp.expm1(-r * beyond)


def _entropy(r: Array, logits: Array) -> Array:
    """−log mass(c) + ∫ (E e^(−tx) − e^(−tc)) (e^(−t) − e^(−rt)) / (t (1 − e^(−t))) dt, over t > 0.

    This is Malmstén's integral for log Γ, under the expectation. The centre c is the mean where
    the mass is gathered about it, and otherwise 0, which adds −mean · log p. So little cancels.
    """
    odds = jnp.exp(logits)
    mean = r * odds
    centred = (r > 1) & (mean > 1)
    m, n = jnp.where(centred, mean, 1), jnp.where(centred, r, 1)
    at_mean, at_count, at_sum = (stirling_remainder(v, 0, True) for v in (m, n, m + n))
    peak = HALF_LOG_TWO_PI + 0.5 * (jnp.log(m) + softplus(logits)) + at_mean + at_count - at_sum
    start = jnp.where(centred, peak, r * softplus(logits) + mean * softplus(-logits))

    # The trapezoid rule in u, for log t = first + u − exp(−u), which hurries through small t.
    nodes, lowest = (200, -3.6) if is_double(r) else (80, -2.9)
    first = -jax.lax.stop_gradient(jnp.log(1 + r) + jnp.log(1 + odds))
    width = (jax.lax.stop_gradient(jnp.log(45 + 45 / r)) - first - lowest) / nodes
    slower, apart = jnp.where(r < 1, r, 1), jnp.where(r < 1, 1 - r, r - 1)

    @jax.checkpoint
    def add(total: Array, index: Array) -> tuple[Array, None]:
        u = lowest + index * width
        t = jnp.exp(first + u - jnp.exp(-u))
        w = -jnp.expm1(-t)
        z = odds * w
        growth = log1p(z)
        lag = jnp.where(t < 1, expm1_gap(-jnp.where(t < 1, t, 0)), t - w)
        gap = jnp.where(z < 0.5, log1p_gap(jnp.where(z < 0.5, z, 0)), z - growth)
        fall = jnp.expm1(-jnp.where(centred, mean * lag + r * gap, r * growth))
        transform = jnp.where(centred, -jnp.exp(-r * growth), 1) * fall
        kernel = jnp.where(r < 1, 1, -1) * jnp.exp(-slower * t) * jnp.expm1(-apart * t)
        return total + transform * kernel * ((1 + jnp.exp(-u)) / w), None

    indices = jnp.arange(nodes, dtype=r.dtype)
    return start + width * jax.lax.scan(add, jnp.zeros_like(mean), indices)[0]
