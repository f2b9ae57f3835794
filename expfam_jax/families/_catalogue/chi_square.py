"""The chi-square family."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._special.functions.differences import itakura_saito
from expfam_jax._special.functions.exponents import LOG_TWO
from expfam_jax._special.functions.gamma import lgamma, stirling_divergence
from expfam_jax._special.functions.gamma_ratios import inverse_digamma
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import POSITIVE
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family


class ChiSquare(Distribution):
    """The sum of `df` squared standard normal variables: Gamma(df/2, 1/2), for any real df > 0.

    η = df/2, φ = log x, h = exp(−x/2)/x and A = log Γ(η) + η log 2.

    A draw that would underflow is raised to the smallest normal number, to stay in the support.
    """

    df: Array
    _constraints: ClassVar = {"df": POSITIVE}

    def __init__(self, df: Any) -> None:
        self._assign(df=df)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            cls,
            log_partition=lambda eta: lgamma(eta[0]) + eta[0] * LOG_TWO,
            statistic=jnp.log,
            init=[1.0],
            log_base=lambda x: -0.5 * x - jnp.log(x),
            support=lambda x: x > 0,
            domain=lambda eta: eta[0] > 0,
            inverse=lambda mu: inverse_digamma(mu - LOG_TWO),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(df=2 * eta[..., 0])

    def _natural(self) -> Array:
        return 0.5 * self.df[..., None]

    def _mean(self) -> Array:
        return self.df

    def _variance(self) -> Array:
        return 2 * self.df

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._gamma()._sample(key, shape)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return self._gamma()._sample_statistic(key, shape)[..., :1]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return self._gamma()._log_prob(x, supported)

    def _entropy(self) -> Array:
        return self._gamma()._entropy()

    def _kl(self, other: Self) -> Array:
        a, c = 0.5 * self.df, 0.5 * other.df
        return stirling_divergence(c, a) + c * itakura_saito(a, c)

    def _gamma(self) -> Gamma:
        return Gamma._unchecked(concentration=0.5 * self.df, rate=jnp.full_like(self.df, 0.5))
