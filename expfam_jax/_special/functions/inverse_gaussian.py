"""The mean logarithm of an inverse Gaussian variable, and the exponent of its density."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.elementary import is_double, polynomial
from expfam_jax._special.functions.exponents import LOG_TWO
from expfam_jax._special.functions.gamma_ratios import EULER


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


@jax.custom_jvp
def misfit(x: Array, loc: Array, shape: Array) -> Array:
    """λ (x − μ)² / (2μ²x), as two factors that do not underflow where it counts."""
    shift = (x - loc) / loc
    return (shift * shape) * (shift * (4 / x)) / 8  # 1/x may be subnormal


@misfit.defjvp
def _misfit_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The product rule would cancel where x is far from μ."""
    (x, loc, shape), (dx, dloc, dshape) = primals, tangents
    shift, inverse = (x - loc) / loc, 1 / loc
    in_x = (shift * (1 / x)) * (shape * (inverse + 1 / x)) / 2
    in_loc = -(shift * inverse) * (shape * inverse)
    change = in_x * dx + in_loc * dloc + misfit(x, loc, jnp.ones_like(shape)) * dshape
    return misfit(x, loc, shape), change
