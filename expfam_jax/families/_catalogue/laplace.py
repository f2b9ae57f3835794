"""The Laplace family, for a known location."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.casts import require_resolved
from expfam_jax._special import LOG_TWO, samplers
from expfam_jax._special.functions.differences import expm1_gap, itakura_saito
from expfam_jax.families._catalogue import POSITIVE, REAL, Definition, Distribution, Family, Shape
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class Laplace(Distribution):
    """The distribution with density proportional to exp(−|x − loc|/scale), for a known `loc`.

    η = −1/scale, φ = |x − loc|, h = 1 and A = log(−2/η). `kl` allows different locations.
    """

    loc: Array
    scale: Array
    _constraints: ClassVar = {"loc": REAL, "scale": POSITIVE}
    _known: ClassVar = ("loc",)
    _kl_across_known: ClassVar = True

    def __init__(self, loc: Any, scale: Any) -> None:
        self._assign(loc=loc, scale=scale)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> Any:
        return require_resolved(name, points, dtype, "the scale", self.scale)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"loc": given["scale"]}

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta, loc: LOG_TWO - jnp.log(-eta[0]),
            statistic=lambda x, loc: abs(x - loc),
            init=[-1.0],
            inverse=lambda mu, loc: -1 / mu,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(loc=family._known["loc"], scale=-1 / eta[..., 0])

    def _natural(self) -> Array:
        return -1 / self.scale[..., None]

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return 2 * self.scale**2

    def _std(self) -> Array:
        return 2**0.5 * self.scale

    def _likeliest(self) -> Array:
        return self.loc

    def _tails(self) -> Tails:
        return formulas.laplace(self.loc, self.scale)

    def _landmarks(self) -> Any:
        return [self.loc]

    def _chart(self) -> charts.Chart:
        return charts.laplace(self.loc, self.scale)

    def _sample(self, key: Array, shape: Shape) -> Array:
        side_key, key = jax.random.split(key)
        step = self._sample_statistic(key, shape)[..., 0]
        above = jax.random.bits(side_key, shape, jnp.uint32) < jnp.uint32(2**31)
        return self.loc + jnp.where(above, step, -step)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return (self.scale * samplers.exponential(key, shape, self.scale.dtype))[..., None]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return -abs(x - self.loc) / self.scale - jnp.log(self.scale) - LOG_TWO

    def _entropy(self) -> Array:
        return jnp.log(self.scale) + (1 + LOG_TWO)

    def _kl(self, other: Self) -> Array:
        distance = abs(self.loc - other.loc)
        near = distance < self.scale
        # Past 100 scales the exponential is lost in rounding, and the ratio might overflow.
        t = jnp.where(distance < 100 * self.scale, distance, 100 * self.scale) / self.scale
        far = distance + self.scale * (jnp.exp(-t) - 1)
        shift = jnp.where(near, self.scale * expm1_gap(jnp.where(near, -t, 0)), far)
        return shift / other.scale + itakura_saito(self.scale, other.scale)

    def _unit_errors(self) -> dict[str, Array]:
        return {"scale": self.scale}
