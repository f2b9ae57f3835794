"""The gamma family."""

import functools
import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import samplers
from expfam_jax._special.differences import (
    itakura_saito,
    log_ratio,
    product_difference,
    ratio_gap,
)
from expfam_jax._special.gamma import (
    HALF_LOG_TWO_PI,
    inverse_log_minus_digamma,
    lgamma,
    log_minus_digamma,
    stirling_divergence,
    stirling_remainder,
)
from expfam_jax.families._batching import Shape
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._inverse import found
from expfam_jax.families._moments import Information, log_divergence
from expfam_jax.families._parameters import POSITIVE


class Gamma(Distribution):
    """The distribution on x > 0 with density proportional to x^(concentration − 1) exp(−rate x).

    η = (concentration, −rate), φ = (log x, x), h = 1/x and A = log Γ(η₁) − η₁ log(−η₂). With the
    −1 in h and not in η, a small concentration keeps its digits.

    A draw that would underflow is raised to the smallest normal number, to stay in the support.
    """

    concentration: Array
    rate: Array
    _constraints: ClassVar = {"concentration": POSITIVE, "rate": POSITIVE}

    def __init__(self, concentration: Any, rate: Any) -> None:
        self._assign(concentration=concentration, rate=rate)

    @classmethod
    @functools.cache
    def _shared_family(cls) -> Family:
        return Family._of(
            cls,
            log_partition=lambda eta: lgamma(eta[0]) - eta[0] * jnp.log(-eta[1]),
            statistic=lambda x: jnp.stack([jnp.log(x), x]),
            init=[1.0, -1.0],
            log_base=lambda x: -jnp.log(x),
            support=lambda x: x > 0,
            domain=lambda eta: (eta[0] > 0) & (eta[1] < 0),
            inverse=_inverse,
        )

    @classmethod
    def _from_natural(cls, family: Family, eta: Array) -> Self:
        return cls._unchecked(concentration=eta[..., 0], rate=-eta[..., 1])

    def _natural(self) -> Array:
        return jnp.stack([self.concentration, -self.rate], axis=-1)

    def _mean(self) -> Array:
        return self.concentration / self.rate

    def _variance(self) -> Array:
        return self._mean() / self.rate

    def _sample(self, key: Array, shape: Shape) -> Array:
        x = self._sample_statistic(key, shape)[..., 1]
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        draw, boost = samplers.gamma_factors(key, jnp.broadcast_to(self.concentration, shape))
        log_x = log_ratio(draw, self.rate) + boost
        x = jnp.where(boost > -10, draw / self.rate * jnp.exp(boost), jnp.exp(log_x))
        return jnp.stack([log_x, x], axis=-1)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        a, b = self.concentration, self.rate
        direct = (a - 1) * (jnp.log(b) + jnp.log(x)) + jnp.log(b) - b * x - lgamma(a)
        large = jnp.where(a < 4, 4, a)
        gap = _product_gap(b, x, large, jnp.ones_like(a))
        peak = 0.5 * jnp.log(large) - HALF_LOG_TWO_PI - stirling_remainder(large)
        return jnp.where(a < 4, direct, peak - large * gap - jnp.log(x))

    def _entropy(self) -> Array:
        a = self.concentration
        shape_part = stirling_remainder(a) + (a - 1) * log_minus_digamma(a)
        return HALF_LOG_TWO_PI + 0.5 * jnp.log(a) - jnp.log(self.rate) + shape_part

    def _kl(self, other: Self) -> Array:
        a, c = self.concentration, other.concentration
        # The shape and the mean are orthogonal, so each adds a term that is never negative.
        return stirling_divergence(c, a) + c * _product_gap(a, other.rate, c, self.rate)

    @classmethod
    def _summarize(cls, family: Family, x: Array, weights: Array) -> Any:
        return (Information.of(weights, x, log_divergence),)

    @classmethod
    def _from_summary(cls, family: Family, blocks: Any, varies: Array) -> tuple[Self, Array]:
        a = inverse_log_minus_digamma(blocks[0].value)
        return cls._unchecked(concentration=a, rate=a / blocks[0].mean.value), found(varies)

    def _unit_errors(self) -> dict[str, Array]:
        a = self.concentration
        relative = 1 / (0.5 + a * (a * stirling_remainder(a, 2)))  # the variance of log a
        return {
            "concentration": a * jnp.sqrt(relative),
            "rate": self.rate * jnp.sqrt(relative + 1 / a),
        }


def _product_gap(a: Array, b: Array, c: Array, d: Array) -> Array:
    """r − 1 − log r at r = ab / cd, where rounding the products would swamp r − 1."""
    log = log_ratio(a, c) + log_ratio(b, d)
    near = (abs(log) < 1) & (abs(jnp.log(c) + jnp.log(d)) < 0.7 * math.log(jnp.finfo(a.dtype).max))
    a, b, c, d = (jnp.where(near, factor, 1) for factor in (a, b, c, d))
    return ratio_gap(jnp.where(near, product_difference(a, b, c, d) / (c * d), jnp.expm1(log)), log)


def _inverse(mu: Array) -> Array:
    gap = jnp.log(mu[1]) - mu[0]
    resolved = gap > 4 * jnp.finfo(mu.dtype).eps * (1 + abs(mu[0]))
    a = inverse_log_minus_digamma(jnp.where(resolved, gap, jnp.nan))
    return jnp.stack([a, -a / mu[1]])
