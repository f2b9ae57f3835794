"""The family of exponential distributions."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import itakura_saito, log_positive, log_ratio, samplers
from expfam_jax.families._catalogue import POSITIVE, Distribution, Family, Shape
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class Exponential(Distribution):
    """The distribution on x ≥ 0 with mean 1/`rate`.

    η = −rate, φ = x, h = 1 and A = −log(−η).
    """

    rate: Array
    _constraints: ClassVar = {"rate": POSITIVE}
    _multiples: ClassVar = {"rate": -1}

    def __init__(self, rate: Any) -> None:
        self._assign(rate=rate)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: -jnp.log(-eta[0]),
            statistic=lambda x: x,
            init=[-1.0],
            support=lambda x: x >= 0,
            inverse=lambda mu: -1 / mu,
        )

    def _generalised(self) -> Gamma:
        return Gamma._unchecked(concentration=jnp.ones_like(self.rate), rate=self.rate)

    def _mean(self) -> Array:
        return 1 / self.rate

    def _variance(self) -> Array:
        return (1 / self.rate) ** 2

    def _std(self) -> Array:
        return 1 / self.rate

    def _likeliest(self) -> Array:
        return jnp.zeros_like(self.rate)

    def _tails(self) -> Tails:
        return formulas.by_log_hazard(
            lambda x: log_ratio(x, 1 / self.rate), lambda t: jnp.exp(t) / self.rate
        )

    def _chart(self) -> charts.Chart:
        return charts.exponential(-self.rate)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.exponential(key, shape, self.rate.dtype) / self.rate

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return log_positive(self.rate) - self.rate * x

    def _entropy(self) -> Array:
        return 1 - log_positive(self.rate)

    def _kl(self, other: Self) -> Array:
        return itakura_saito(other.rate, self.rate, valid=True)
