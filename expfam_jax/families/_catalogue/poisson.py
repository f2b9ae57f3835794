"""The Poisson family."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import lgamma, log_ratio, samplers
from expfam_jax._special.functions.binomial import excess_log
from expfam_jax._special.functions.differences import deviance
from expfam_jax._special.functions.incomplete import gamma_tails
from expfam_jax._special.functions.poisson import poisson_entropy, poisson_log_mass
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._fitting import Mean, Tally, found
from expfam_jax.families._scalar import charts
from expfam_jax.families._scalar.tails import Tails, of_counts


class Poisson(Distribution):
    """The distribution of counts with mean `rate`. Draws are floats, which cannot overflow.

    η = log rate, φ = x, h = 1/x! and A = exp η.
    """

    rate: Array
    _constraints: ClassVar = {"rate": POSITIVE}
    _block: ClassVar = Mean.of
    _discrete: ClassVar = True

    def __init__(self, rate: Any) -> None:
        self._assign(rate=rate)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"rate": given["rate"] / (1 + given["rate"]) ** 0.5}

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: jnp.exp(eta[0]),
            statistic=lambda x: x,
            init=[0.0],
            log_base=lambda x: -lgamma(x + 1),
            support=lambda x: (x >= 0) & (x == jnp.floor(x)),
            inverse=jnp.log,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(rate=jnp.exp(eta[..., 0]))

    def _natural(self) -> Array:
        return jnp.log(self.rate)[..., None]

    def _mean(self) -> Array:
        return self.rate

    def _variance(self) -> Array:
        return self.rate

    def _likeliest(self) -> Array:
        return jnp.floor(self.rate)

    def _tails(self) -> Tails:
        return of_counts(lambda k: gamma_tails(k + 1, 1.0, self.rate)[::-1], self.rate, self._std())

    def _chart(self) -> charts.Chart:
        def rise(c: Array, t: Array) -> Array:
            return t * log_ratio(self.rate, c + 1) - charts.factorial_bend(c + 1, t)

        return charts.Chart(rise, self._likeliest())

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.poisson(key, self.rate, shape)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return poisson_log_mass(x, self.rate, self.rate - x)

    def _entropy(self) -> Array:
        return poisson_entropy(self.rate)

    def _kl(self, other: Self) -> Array:
        return deviance(self.rate, other.rate, other.rate - self.rate, valid=True)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        """A geometric mean, as η rounds more coarsely than the rate. One too large is outside."""
        step, low = log_ratio(other.rate, self.rate), weight < 0.5
        half = jnp.exp(jnp.where(low, -weight, 1 - weight) * step / 2)
        rate = jnp.where(low, other.rate, self.rate) * half * half
        outside, least = rate == jnp.inf, jnp.finfo(rate.dtype).tiny
        return self._replace(rate=jnp.where(outside, 1, jnp.maximum(rate, least))), outside

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        return cls._unchecked(rate=blocks[0].value), found(blocks[0].value > 0)

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        return Tally.of(weights, [x[..., None]], jnp.ones_like(x), -excess_log(x))
