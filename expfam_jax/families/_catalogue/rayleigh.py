"""The Rayleigh family."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._special import samplers
from expfam_jax._special.functions.differences import itakura_saito
from expfam_jax._special.functions.exponents import LOG_TWO
from expfam_jax._special.functions.gamma_ratios import EULER
from expfam_jax.families._base.bregman import mix_scales
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import POSITIVE
from expfam_jax.families._catalogue.power_mean import PowerMean
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._fitting.inverse import found


class Rayleigh(Distribution):
    """The length of a vector of two centred normal variables with standard deviation `scale`.

    η = −1/(2 scale²), φ = x², h = x and A = −log(−2η).
    """

    scale: Array
    _constraints: ClassVar = {"scale": POSITIVE}

    def __init__(self, scale: Any) -> None:
        self._assign(scale=scale)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            cls,
            log_partition=lambda eta: -jnp.log(-eta[0]) - LOG_TWO,
            statistic=lambda x: x * x,
            init=[-0.5],
            log_base=jnp.log,
            support=lambda x: x > 0,
            inverse=lambda mu: -1 / mu,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(scale=jnp.sqrt(-0.5 / eta[..., 0]))

    def _natural(self) -> Array:
        return -0.5 / self.scale[..., None] ** 2

    def _mean(self) -> Array:
        return math.sqrt(math.pi / 2) * self.scale

    def _variance(self) -> Array:
        return (2 - math.pi / 2) * self.scale**2

    def _sample(self, key: Array, shape: Shape) -> Array:
        x = self.scale * jnp.sqrt(2 * samplers.exponential(key, shape, self.scale.dtype))
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return jnp.log(x) - 2 * jnp.log(self.scale) - 0.5 * (x / self.scale) ** 2

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + (1 + 0.5 * (EULER - LOG_TWO))

    def _kl(self, other: Self) -> Array:
        stretch = (self.scale - other.scale) / other.scale
        return stretch**2 + 2 * itakura_saito(self.scale, other.scale)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        scale, _, outside = mix_scales(weight, self.scale, other.scale, 2)
        return self._replace(scale=scale), outside

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return (PowerMean.of(weights, x, jnp.full(x.shape[1:], 2, x.dtype)),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        scale = math.sqrt(0.5) * blocks[0].value
        return cls._unchecked(scale=scale), found(scale > 0)

    def _unit_errors(self) -> dict[str, Array]:
        return {"scale": 0.5 * self.scale}
