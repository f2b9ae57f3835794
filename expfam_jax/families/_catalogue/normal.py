"""The normal family, and that of its exponential."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.casts import require_resolved
from expfam_jax._special import (
    HALF_LOG_TWO_PI,
    itakura_saito,
    log_positive,
    product_difference,
    samplers,
)
from expfam_jax._special.functions.exponents import split_log
from expfam_jax.families._base import mix, mix_scales
from expfam_jax.families._catalogue import POSITIVE, REAL, Definition, Distribution, Family, Shape
from expfam_jax.families._fitting import Deviation, found
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    η = (μ/σ², −1/(2σ²)), φ = (x, x²), h = 1 and A = −η₁²/(4η₂) + ½ log(−π/η₂).
    """

    loc: Array
    scale: Array
    _located: ClassVar = True
    _centred_to_fit: ClassVar = True
    _constraints: ClassVar = {"loc": REAL, "scale": POSITIVE}
    _block: ClassVar = Deviation.of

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
            log_partition=_log_partition,
            statistic=lambda x: jnp.stack([x, x * x]),
            init=[0.0, -0.5],
            domain=lambda eta: eta[1] < 0,
            inverse=_inverse,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        variance = -0.5 / eta[..., 1]
        return cls._unchecked(loc=eta[..., 0] * variance, scale=jnp.sqrt(variance))

    def _natural(self) -> Array:
        return jnp.stack([self.loc / self.scale**2, -0.5 / self.scale**2], axis=-1)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return self.scale**2

    def _std(self) -> Array:
        return self.scale

    def _likeliest(self) -> Array:
        return self.loc

    def _tails(self) -> Tails:
        return formulas.normal(self.loc, self.scale)

    def _chart(self) -> charts.Chart:
        return charts.normal(self.loc, self.scale)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * samplers.normal(key, shape, self.loc.dtype)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return (
            -0.5 * ((x - self.loc) / self.scale) ** 2 - log_positive(self.scale) - HALF_LOG_TWO_PI
        )

    def _entropy(self) -> Array:
        return log_positive(self.scale) + (HALF_LOG_TWO_PI + 0.5)

    def _kl(self, other: Self) -> Array:
        shift = (self.loc - other.loc) / other.scale
        stretch = (self.scale - other.scale) / other.scale
        return 0.5 * (shift**2 + stretch**2) + itakura_saito(self.scale, other.scale, valid=True)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        scale, share, outside = mix_scales(weight, self.scale, other.scale, 2)
        return self._replace(loc=mix(1 - share, self.loc, other.loc), scale=scale), outside

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        return cls._unchecked(loc=blocks[0].mean.value, scale=blocks[0].scale), found(varies)

    def _unit_errors(self) -> dict[str, Array]:
        return {"loc": self.scale, "scale": self.scale / math.sqrt(2)}


def _log_partition(eta: Array) -> Array:
    variance = -0.5 / eta[1]
    return 0.5 * eta[0] * (eta[0] * variance) + 0.5 * (math.log(math.pi) - jnp.log(-eta[1]))


def _inverse(mu: Array) -> Array:
    variance = product_difference(mu[1], jnp.ones_like(mu[1]), mu[0], mu[0])
    resolved = variance > 4 * jnp.finfo(mu.dtype).eps * mu[1]
    return jnp.stack([mu[0], -0.5]) / jnp.where(resolved, variance, 0)


class LogNormal(Distribution):
    """The distribution on x > 0 whose logarithm has mean `loc` and standard deviation `scale`.

    η = (μ/σ², −1/(2σ²)), φ = (log x, log² x), h = 1/x and A = −η₁²/(4η₂) + ½ log(−π/η₂).

    A draw beyond the range of the dtype is held at its edge, to stay in the support.
    """

    loc: Array
    scale: Array
    _located: ClassVar = True
    _constraints: ClassVar = {"loc": REAL, "scale": POSITIVE}

    def __init__(self, loc: Any, scale: Any) -> None:
        self._assign(loc=loc, scale=scale)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"loc": given["scale"]}

    @classmethod
    def _shared_family(cls) -> Family:
        normal = Normal._sized_family()._functions
        functions = normal | {
            "statistic": lambda x: normal["statistic"](jnp.log(x)),
            "log_base": lambda x: -jnp.log(x),
            "support": lambda x: x > 0,
        }
        return Family._of(init=[0.0, -0.5], **functions)

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        normal = Normal._from_natural(family, eta)
        return cls._unchecked(loc=normal.loc, scale=normal.scale)

    def _natural(self) -> Array:
        return self._normal()._natural()

    def _mean(self) -> Array:
        return jnp.exp(self.loc + 0.5 * self.scale**2)

    def _variance(self) -> Array:
        root_mean_square = jnp.exp(self.loc + self.scale**2)
        return root_mean_square * (root_mean_square * -jnp.expm1(-(self.scale**2)))

    def _likeliest(self) -> Array:
        return jnp.exp(self.loc - self.scale**2)

    def _tails(self) -> Tails:
        return formulas.normal(self.loc, self.scale).mapped(jnp.log, jnp.exp, 0)

    def _base_slopes(self) -> Any:
        return [-1, 0]

    def _chart(self) -> charts.Chart:
        return charts.log_normal(self.loc, self.scale)

    def _sample(self, key: Array, shape: Shape) -> Array:
        step = self.scale * samplers.normal(key, shape, self.loc.dtype)
        # Adding a small step to a large loc would round it to a coarser grid than that of x.
        moved = jnp.clip(self.loc, -80, 80)
        return samplers.scaled_draw(jnp.exp(moved), (self.loc - moved) + step)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return self._normal()._sample_statistic(key, shape)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        high, low = split_log(x)
        z = ((high - self.loc) + low) / self.scale
        return -0.5 * z * z - log_positive(self.scale) - (high + low) - HALF_LOG_TWO_PI

    def _entropy(self) -> Array:
        return self._normal()._entropy() + self.loc

    def _kl(self, other: Self) -> Array:
        return self._normal()._kl(other._normal())

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        normal, outside = self._normal()._mixed(other._normal(), weight)
        return self._replace(loc=normal.loc, scale=normal.scale), outside

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return Normal._summarize(Normal._sized_family(), jnp.log(x), weights)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        normal, status = Normal._from_summary(Normal._sized_family(), blocks, varies)
        return cls._unchecked(loc=normal.loc, scale=normal.scale), status

    def _unit_errors(self) -> dict[str, Array]:
        return self._normal()._unit_errors()

    def _normal(self) -> Normal:
        return Normal._unchecked(loc=self.loc, scale=self.scale)
