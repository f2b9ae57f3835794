"""The gamma family, and that of its reciprocal."""

import functools
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import lgamma, log_ratio, samplers, split_log
from expfam_jax._special.functions import gamma
from expfam_jax._special.functions.differences import product_difference, product_gap
from expfam_jax._special.functions.gamma_ratios import is_central, log_density_of_log_gamma
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._fitting import Information, found, log_divergence
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class Gamma(Distribution):
    """The distribution on x > 0 with density proportional to x^(concentration − 1) exp(−rate x).

    η = (concentration, −rate), φ = (log x, x), h = 1/x and A = log Γ(η₁) − η₁ log(−η₂). With the
    −1 in h and not in η, a small concentration keeps its digits.

    A draw that would underflow is raised to the smallest normal number, to stay in the support.
    """

    concentration: Array
    rate: Array
    _constraints: ClassVar = {"concentration": POSITIVE, "rate": POSITIVE}
    _multiples: ClassVar = {"concentration": 1, "rate": -1}
    _block: ClassVar = functools.partial(Information.of, divergence=log_divergence)

    def __init__(self, concentration: Any, rate: Any) -> None:
        self._assign(concentration=concentration, rate=rate)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: lgamma(eta[0]) - eta[0] * jnp.log(-eta[1]),
            statistic=lambda x: jnp.stack([jnp.log(x), x]),
            init=[1.0, -1.0],
            log_base=lambda x: -jnp.log(x),
            support=lambda x: x > 0,
            domain=lambda eta: (eta[0] > 0) & (eta[1] < 0),
            inverse=_inverse,
        )

    def _mean(self) -> Array:
        return self.concentration / self.rate

    def _variance(self) -> Array:
        return self._mean() / self.rate

    def _std(self) -> Array:
        return jnp.sqrt(self.concentration) / self.rate

    def _likeliest(self) -> Array:
        return jnp.maximum(self.concentration - 1, 0) / self.rate

    def _tails(self) -> Tails:
        return formulas.gamma(self.concentration, self.rate)

    def _base_slopes(self) -> Any:
        return [-1, 0]

    def _chart(self) -> charts.Chart:
        return charts.gamma(self.concentration, self.rate)

    def _sample(self, key: Array, shape: Shape) -> Array:
        draw, boost = samplers.gamma_factors(key, self.concentration, shape)
        x = jnp.maximum(self._from_factors(draw, boost), jnp.finfo(draw.dtype).tiny)
        return samplers.with_log_slope(x, jnp.log(draw) - jnp.log(self.rate) + boost)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        draw, boost = samplers.gamma_factors(key, self.concentration, shape)
        return jnp.stack([log_ratio(draw, self.rate) + boost, self._from_factors(draw, boost)], -1)

    def _from_factors(self, draw: Array, boost: Array) -> Array:
        half = jnp.exp(boost / 2)  # the whole may underflow where the result does not
        return draw * (half / self.rate) * half

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return gamma.gamma_log_density(self.concentration, self.rate, x)

    def _entropy(self) -> Array:
        return gamma.gamma_entropy(self.concentration, self.rate)

    def _kl(self, other: Self) -> Array:
        a, c = self.concentration, other.concentration
        # The shape and the mean are orthogonal, so each adds a term that is never negative.
        return gamma.stirling_divergence(c, a) + c * product_gap(a, other.rate, c, self.rate)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        a = gamma.inverse_log_minus_digamma(blocks[0].value)
        return cls._unchecked(concentration=a, rate=a / blocks[0].mean.value), found(varies)

    def _unit_errors(self) -> dict[str, Array]:
        a = self.concentration
        relative = 1 / (0.5 + a * (a * gamma.stirling_remainder(a, 2)))  # the variance of log a
        rate = self.rate * jnp.sqrt(relative + 1 / a)
        return {"concentration": a * jnp.sqrt(relative), "rate": rate}


def _inverse(mu: Array) -> Array:
    gap = jnp.log(mu[1]) - mu[0]
    resolved = gap > 4 * jnp.finfo(mu.dtype).eps * (1 + abs(mu[0]))
    a = gamma.inverse_log_minus_digamma(jnp.where(resolved, gap, jnp.nan))
    return jnp.stack([a, -a / mu[1]])


class InverseGamma(Distribution):
    """The distribution of 1/y, where y is Gamma with this `concentration` and the rate `scale`.

    η = (concentration, −scale), φ = (−log x, 1/x), h = 1/x and A = log Γ(η₁) − η₁ log(−η₂).

    The mean is inf up to concentration 1, and the variance up to 2. A draw that would overflow is
    lowered to the largest number, to stay in the support.
    """

    concentration: Array
    scale: Array
    _constraints: ClassVar = {"concentration": POSITIVE, "scale": POSITIVE}
    _multiples: ClassVar = {"concentration": 1, "scale": -1}

    def __init__(self, concentration: Any, scale: Any) -> None:
        self._assign(concentration=concentration, scale=scale)

    @classmethod
    def _shared_family(cls) -> Family:
        functions = Gamma._sized_family()._functions | {
            "statistic": lambda x: jnp.stack([-jnp.log(x), 1 / x])
        }
        return Family._of(init=[3.0, -1.0], **functions)

    def _mean(self) -> Array:
        exists = self.concentration > 1
        return jnp.where(exists, self.scale / jnp.where(exists, self.concentration - 1, 1), jnp.inf)

    def _variance(self) -> Array:
        exists = self.concentration > 2
        a = jnp.where(exists, self.concentration, 3)
        mean = self.scale / (a - 1)
        return jnp.where(exists, mean * (mean / (a - 2)), jnp.inf)

    def _likeliest(self) -> Array:
        return self.scale / (self.concentration + 1)

    def _tails(self) -> Tails:
        return self._reciprocal()._tails().mapped(jnp.reciprocal, jnp.reciprocal, 0, falling=True)

    def _base_slopes(self) -> Any:
        return [1, 0]

    def _chart(self) -> charts.Chart:
        a, scale = self.concentration, self.scale
        return charts.powers(scale / a, -a, (-1, lambda x: scale / x))

    def _sample(self, key: Array, shape: Shape) -> Array:
        draw, boost = samplers.gamma_factors(key, jnp.broadcast_to(self.concentration, shape))
        return samplers.scaled_draw(self.scale / draw, -boost)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return self._reciprocal()._sample_statistic(key, shape)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        # Gamma's density at a rounded 1/x would lose digits at a large concentration.
        a, b = self.concentration, self.scale
        (a_high, a_low), (b_high, b_low), (x_high, x_low) = map(split_log, (a, b, x))
        log_ratio = (b_high - a_high - x_high) + (b_low - a_low - x_low)
        near_a, near_b, near_x = (jnp.where(is_central(log_ratio), v, 1) for v in (a, b, x))
        gap = product_difference(near_b, jnp.ones_like(near_b), near_a, near_x) / (near_a * near_x)
        return log_density_of_log_gamma(a, a_high + a_low, b / x, gap, log_ratio) - (x_high + x_low)

    def _entropy(self) -> Array:
        a = self.concentration
        shape_part = gamma.stirling_remainder(a) + (a + 1) * gamma.log_minus_digamma(a)
        return gamma.HALF_LOG_TWO_PI - 1.5 * jnp.log(a) + jnp.log(self.scale) + shape_part

    def _kl(self, other: Self) -> Array:
        return self._reciprocal()._kl(other._reciprocal())

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return Gamma._summarize(Gamma._sized_family(), 1 / x, weights)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        fitted, status = Gamma._from_summary(Gamma._sized_family(), blocks, varies)
        return cls._unchecked(concentration=fitted.concentration, scale=fitted.rate), status

    def _unit_errors(self) -> dict[str, Array]:
        errors = self._reciprocal()._unit_errors()
        return {"concentration": errors["concentration"], "scale": errors["rate"]}

    def _reciprocal(self) -> Gamma:
        return Gamma._unchecked(concentration=self.concentration, rate=self.scale)
