"""The inverse gamma family."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import HALF_LOG_TWO_PI, product_difference, samplers, scaled_exp, split_log
from expfam_jax._special.functions.gamma import log_minus_digamma, stirling_remainder
from expfam_jax._special.functions.gamma_ratios import is_central, log_density_of_log_gamma
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._catalogue.gamma import Gamma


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
        return Family._of(cls, init=[3.0, -1.0], **functions)

    def _mean(self) -> Array:
        exists = self.concentration > 1
        return jnp.where(exists, self.scale / jnp.where(exists, self.concentration - 1, 1), jnp.inf)

    def _variance(self) -> Array:
        exists = self.concentration > 2
        a = jnp.where(exists, self.concentration, 3)
        mean = self.scale / (a - 1)
        return jnp.where(exists, mean * (mean / (a - 2)), jnp.inf)

    def _sample(self, key: Array, shape: Shape) -> Array:
        draw, boost = samplers.gamma_factors(key, jnp.broadcast_to(self.concentration, shape))
        return scaled_exp(self.scale / draw, -boost)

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
        shape_part = stirling_remainder(a) + (a + 1) * log_minus_digamma(a)
        return HALF_LOG_TWO_PI - 1.5 * jnp.log(a) + jnp.log(self.scale) + shape_part

    def _kl(self, other: Self) -> Array:
        return self._reciprocal()._kl(other._reciprocal())

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return Gamma._summarize(Gamma._sized_family(), 1 / x, weights)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        gamma, status = Gamma._from_summary(Gamma._sized_family(), blocks, varies)
        return cls._unchecked(concentration=gamma.concentration, scale=gamma.rate), status

    def _unit_errors(self) -> dict[str, Array]:
        errors = self._reciprocal()._unit_errors()
        return {"concentration": errors["concentration"], "scale": errors["rate"]}

    def _reciprocal(self) -> Gamma:
        return Gamma._unchecked(concentration=self.concentration, rate=self.scale)
