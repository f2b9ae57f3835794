"""The chi-square family, and that of its square root."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import (
    inverse_digamma,
    itakura_saito,
    lgamma,
    product_difference,
    samplers,
)
from expfam_jax._special.functions import gamma, gamma_ratios
from expfam_jax._special.functions.exponents import LOG_TWO, split_log
from expfam_jax._special.functions.incomplete import gamma_tails
from expfam_jax.families._catalogue import POSITIVE, Distribution, Family, Shape
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class ChiSquare(Distribution):
    """The sum of `df` squared standard normal variables: Gamma(df/2, 1/2), for any real df > 0.

    η = df/2, φ = log x, h = exp(−x/2)/x and A = log Γ(η) + η log 2.

    A draw that would underflow is raised to the smallest normal number, to stay in the support.
    """

    df: Array
    _constraints: ClassVar = {"df": POSITIVE}
    _multiples: ClassVar = {"df": 0.5}

    def __init__(self, df: Any) -> None:
        self._assign(df=df)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: lgamma(eta[0]) + eta[0] * LOG_TWO,
            statistic=jnp.log,
            init=[1.0],
            log_base=lambda x: -0.5 * x - jnp.log(x),
            support=lambda x: x > 0,
            domain=lambda eta: eta[0] > 0,
            inverse=lambda mu: inverse_digamma(mu - LOG_TWO),
        )

    def _mean(self) -> Array:
        return self.df

    def _variance(self) -> Array:
        return 2 * self.df

    def _likeliest(self) -> Array:
        return jnp.maximum(self.df - 2, 0)

    def _tails(self) -> Tails:
        return formulas.gamma(self.df / 2, 0.5)

    def _chart(self) -> charts.Chart:
        return charts.gamma(self.df / 2, 0.5)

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
        return gamma.stirling_divergence(c, a) + c * itakura_saito(a, c)

    def _generalised(self) -> Gamma:
        return self._gamma()

    def _gamma(self) -> Gamma:
        return Gamma._unchecked(concentration=0.5 * self.df, rate=jnp.full_like(self.df, 0.5))


class Chi(Distribution):
    """The length of a vector of `df` standard normal variables, for any real df > 0.

    η = df, φ = log x, h = exp(−x²/2)/x and A = log Γ(η/2) + (η/2 − 1) log 2.

    A draw that would underflow is raised to the smallest normal number, to stay in the support.
    """

    df: Array
    _constraints: ClassVar = {"df": POSITIVE}
    _multiples: ClassVar = {"df": 1}

    def __init__(self, df: Any) -> None:
        self._assign(df=df)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: lgamma(0.5 * eta[0]) + (0.5 * eta[0] - 1) * LOG_TWO,
            statistic=jnp.log,
            init=[2.0],
            log_base=lambda x: -0.5 * x * x - jnp.log(x),
            support=lambda x: x > 0,
            domain=lambda eta: eta[0] > 0,
            inverse=lambda mu: 2 * inverse_digamma(2 * mu - LOG_TWO),
        )

    def _mean(self) -> Array:
        return jnp.sqrt(self.df) * jnp.exp(gamma_ratios.log_half_step(0.5 * self.df))

    def _variance(self) -> Array:
        return -self.df * jnp.expm1(2 * gamma_ratios.log_half_step(0.5 * self.df))

    def _likeliest(self) -> Array:
        return jnp.sqrt(jnp.maximum(self.df - 1, 0))

    def _tails(self) -> Tails:
        a = self.df / 2  # the square of x may underflow, so one factor goes into the rate
        return Tails(
            lambda x: gamma_tails(a, x / 2, x),
            lambda *goal: jnp.sqrt(formulas.gamma(a, 0.5).inverse(*goal)),
            0,
        )

    def _chart(self) -> charts.Chart:
        return charts.powers(jnp.sqrt(self.df), self.df, (2, lambda x: x * x / 2))

    def _sample(self, key: Array, shape: Shape) -> Array:
        draw, boost = samplers.gamma_factors(key, jnp.broadcast_to(0.5 * self.df, shape))
        return samplers.scaled_draw(jnp.sqrt(2 * draw), 0.5 * boost)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return 0.5 * self._square()._sample_statistic(key, shape)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        (df_high, df_low), (x_high, x_low) = split_log(self.df), split_log(x)
        log_ratio = (2 * x_high - df_high) + (2 * x_low - df_low)
        near_x, near_df = (
            jnp.where(gamma_ratios.is_central(log_ratio), v, 1) for v in (x, self.df)
        )
        gap = product_difference(near_x, near_x, near_df, jnp.ones_like(near_df)) / near_df
        log_a = df_high + df_low - LOG_TWO
        density = gamma_ratios.log_density_of_log_gamma(
            0.5 * self.df, log_a, 0.5 * x * x, gap, log_ratio
        )
        return density + (LOG_TWO - x_high - x_low)

    def _entropy(self) -> Array:
        a = 0.5 * self.df
        return (
            0.5 * math.log(math.pi)
            + gamma.stirling_remainder(a)
            + (a - 0.5) * gamma.log_minus_digamma(a)
        )

    def _kl(self, other: Self) -> Array:
        return self._square()._kl(other._square())

    def _square(self) -> ChiSquare:
        return ChiSquare._unchecked(df=self.df)
