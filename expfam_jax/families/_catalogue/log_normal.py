"""The log-normal family."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import warn_if_rounded
from expfam_jax._special import HALF_LOG_TWO_PI, samplers, scaled_exp, split_log
from expfam_jax.families._catalogue import POSITIVE, REAL, Definition, Distribution, Family, Shape
from expfam_jax.families._catalogue.normal import Normal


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
        warn_if_rounded("loc", loc, self.loc.dtype, "scale", self.scale)

    @classmethod
    def _shared_family(cls) -> Family:
        normal = Normal._sized_family()._functions
        functions = normal | {
            "statistic": lambda x: normal["statistic"](jnp.log(x)),
            "log_base": lambda x: -jnp.log(x),
            "support": lambda x: x > 0,
        }
        return Family._of(cls, init=[0.0, -0.5], **functions)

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

    def _sample(self, key: Array, shape: Shape) -> Array:
        step = self.scale * samplers.normal(key, shape, self.loc.dtype)
        # Adding a small step to a large loc would round it to a coarser grid than that of x.
        moved = jnp.clip(self.loc, -80, 80)
        return scaled_exp(jnp.exp(moved), (self.loc - moved) + step)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return self._normal()._sample_statistic(key, shape)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        high, low = split_log(x)
        z = ((high - self.loc) + low) / self.scale
        return -0.5 * z * z - jnp.log(self.scale) - (high + low) - HALF_LOG_TWO_PI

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
