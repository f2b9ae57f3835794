"""The inverse Gaussian family."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import HALF_LOG_TWO_PI, itakura_saito, log_positive, product_difference
from expfam_jax._special.functions.inverse_gaussian import mean_log, misfit
from expfam_jax._special.samplers import inverse_gaussian
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._fitting import Information, found
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class InverseGaussian(Distribution):
    """The distribution on x > 0 with mean `loc` = μ and variance μ³/λ, for `concentration` = λ.

    η = (−λ/(2μ²), −λ/2), φ = (x, 1/x), h = (2πx³)^(−½) and A = −2√(η₁η₂) − ½ log(−2η₂).
    """

    loc: Array
    concentration: Array
    _constraints: ClassVar = {"loc": POSITIVE, "concentration": POSITIVE}

    def __init__(self, loc: Any, concentration: Any) -> None:
        self._assign(loc=loc, concentration=concentration)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        loc, concentration = given["loc"], given["concentration"]
        return {"loc": loc / (1 + concentration / loc) ** 0.5, "concentration": concentration}

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=_log_partition,
            statistic=lambda x: jnp.stack([x, 1 / x]),
            init=[-0.5, -0.5],
            log_base=lambda x: -1.5 * jnp.log(x) - HALF_LOG_TWO_PI,
            support=lambda x: x > 0,
            domain=lambda eta: eta < 0,
            inverse=_inverse,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        loc = jnp.sqrt(-eta[..., 1]) / jnp.sqrt(-eta[..., 0])
        return cls._unchecked(loc=loc, concentration=-2 * eta[..., 1])

    def _natural(self) -> Array:
        half = -0.5 * self.concentration
        return jnp.stack([half / self.loc * (1 / self.loc), half], axis=-1)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return self.loc * (self.loc * (self.loc / self.concentration))

    def _likeliest(self) -> Array:
        skew = 1.5 * self.loc / self.concentration
        return self.loc / (jnp.hypot(1, skew) + skew)

    def _tails(self) -> Tails:
        return formulas.inverse_gaussian(
            self.loc, self.concentration, lambda x: self._log_prob(x, x > 0)
        )

    def _chart(self) -> charts.Chart:
        loc, shape = self.loc, self.concentration
        terms = (1, lambda x: shape / loc * (x / loc) / 2), (-1, lambda x: shape / x / 2)
        return charts.powers(shape / (0.5 + jnp.hypot(0.5, shape / loc)), -0.5, *terms)

    def _sample(self, key: Array, shape: Shape) -> Array:
        loc, concentration = (jnp.broadcast_to(v, shape) for v in (self.loc, self.concentration))
        return inverse_gaussian.draw(key, loc, concentration)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        logs = 0.5 * log_positive(self.concentration) - 1.5 * log_positive(x)
        return logs - misfit(x, self.loc, self.concentration) - HALF_LOG_TWO_PI

    def _entropy(self) -> Array:
        log_shape = jnp.log(self.concentration)
        log_x = mean_log(self.loc, self.concentration, jnp.log(self.loc), log_shape)
        return (HALF_LOG_TWO_PI + 0.5) - 0.5 * log_shape + 1.5 * log_x

    def _kl(self, other: Self) -> Array:
        stretch = itakura_saito(other.concentration, self.concentration, valid=True)
        return misfit(self.loc, other.loc, other.concentration) + 0.5 * stretch

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return (Information.of(weights, x, _reciprocal_divergence),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        (spread,) = blocks
        return cls._unchecked(loc=spread.mean.value, concentration=1 / spread.value), found(varies)

    def _unit_errors(self) -> dict[str, Array]:
        loc = self.loc * jnp.sqrt(self.loc / self.concentration)
        return {"loc": loc, "concentration": math.sqrt(2) * self.concentration}


def _log_partition(eta: Array) -> Array:
    return -2 * jnp.sqrt(-eta[0]) * jnp.sqrt(-eta[1]) - 0.5 * jnp.log(-2 * eta[1])


def _reciprocal_divergence(x: Array, centre: Array, step: Array) -> Array:
    """The Bregman divergence of 1/x, whose average is mean(1/x) − 1/mean(x)."""
    return (step / centre) * (step / x) / centre


def _inverse(mu: Array) -> Array:
    one = jnp.ones_like(mu[0])
    excess = product_difference(mu[0], mu[1], one, one)
    resolved = (mu[0] > 0) & (excess > 4 * jnp.finfo(mu.dtype).eps)
    return -0.5 * jnp.stack([1 / mu[0], mu[0]]) / jnp.where(resolved, excess, 0)
