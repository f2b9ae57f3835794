"""The Pareto family, for a known minimum."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import itakura_saito, log_ratio, samplers, scaled_exp
from expfam_jax.families._catalogue import POSITIVE, Distribution, Family, Shape
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class Pareto(Distribution):
    """The distribution on x ≥ `scale` with P(X > x) = (scale/x)^`alpha`, for a known scale.

    η = −alpha, φ = log(x/scale), h = 1/x and A = −log(−η). `kl` allows different scales, and is
    inf where that of q is the larger.

    The mean is inf up to alpha = 1, and the variance up to 2. A draw that would overflow is lowered
    to the largest number, to stay in the support.
    """

    scale: Array
    alpha: Array
    _constraints: ClassVar = {"scale": POSITIVE, "alpha": POSITIVE}
    _known: ClassVar = ("scale",)
    _kl_across_known: ClassVar = True
    _multiples: ClassVar = {"alpha": -1}

    def __init__(self, scale: Any, alpha: Any) -> None:
        self._assign(scale=scale, alpha=alpha)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"scale": given["scale"] / (1 + given["alpha"])}

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta, scale: -jnp.log(-eta[0]),
            statistic=lambda x, scale: log_ratio(x, scale),
            init=[-3.0],
            log_base=lambda x, scale: -jnp.log(x),
            support=lambda x, scale: x >= scale,
            inverse=lambda mu, scale: -1 / mu,
        )

    def _mean(self) -> Array:
        exists = self.alpha > 1
        excess = self.scale / jnp.where(exists, self.alpha - 1, 1)
        return jnp.where(exists, self.scale + excess, jnp.inf)

    def _variance(self) -> Array:
        exists = self.alpha > 2
        alpha = jnp.where(exists, self.alpha, 3)
        return jnp.where(exists, (self.scale / (alpha - 1)) ** 2 * (alpha / (alpha - 2)), jnp.inf)

    def _likeliest(self) -> Array:
        return self.scale

    def _tails(self) -> Tails:
        return formulas.by_log_hazard(
            lambda x: jnp.log(self.alpha * log_ratio(x, self.scale)),
            lambda t: self.scale * jnp.exp(jnp.exp(t) / self.alpha),
            self.scale,
        )

    def _base_slopes(self) -> Any:
        return -1

    def _chart(self) -> charts.Chart:
        return charts.powers(self.scale / 2, -self.alpha)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return scaled_exp(self.scale, self._sample_statistic(key, shape)[..., 0])

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return (samplers.exponential(key, shape, self.alpha.dtype) / self.alpha)[..., None]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return log_ratio(self.alpha, x) - self.alpha * log_ratio(x, self.scale)

    def _entropy(self) -> Array:
        return log_ratio(self.scale, self.alpha) + 1 + 1 / self.alpha

    def _kl(self, other: Self) -> Array:
        shift = other.alpha * log_ratio(self.scale, other.scale)
        value = itakura_saito(other.alpha, self.alpha) + shift
        return jnp.where(self.scale < other.scale, jnp.inf, value)

    def _unit_errors(self) -> dict[str, Array]:
        return {"alpha": self.alpha}
