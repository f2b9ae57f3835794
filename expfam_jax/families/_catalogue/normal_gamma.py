"""The normal-gamma family, of a mean and a precision."""

import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, float_dtype
from expfam_jax._core.rounding import fits_as_given
from expfam_jax._special import itakura_saito, samplers
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI, lgamma, log_minus_digamma
from expfam_jax.families._base import broadcast_batches
from expfam_jax.families._catalogue import POSITIVE, REAL, Definition, Family, Shape, normal_wishart
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._catalogue.normal_wishart import NormalWishart, require_pair
from expfam_jax.families._distribution import Distribution


class NormalGamma(Distribution):
    """The joint distribution of a mean μ and a precision τ, conjugate to `Normal`.

    τ is gamma with α = `concentration` and β = `rate`. Given τ, μ is normal with mean m = `loc`
    and precision λτ, where λ = `precision_scale`. A point is the array (μ, τ). `split` and `join`
    convert, and `split` also serves `mean()` and `variance()`.

    η = (α, −β − λm²/2, λm, −λ/2), φ = (log τ, τ, τμ, τμ²), h = 1/√τ and
    A = log Γ(α) − α log β + ½ log(2π/λ).

    The mean of μ is NaN for α ≤ ½, and its variance is inf for α ≤ 1. A draw of τ that would
    underflow is raised to the smallest normal number.
    """

    loc: Array
    precision_scale: Array
    concentration: Array
    rate: Array
    _event_ndim: ClassVar = 1
    _located: ClassVar = True
    _constraints: ClassVar = {
        "loc": REAL,
        "precision_scale": POSITIVE,
        "concentration": POSITIVE,
        "rate": POSITIVE,
    }

    def __init__(self, loc: Any, precision_scale: Any, concentration: Any, rate: Any) -> None:
        self._assign(
            loc=loc, precision_scale=precision_scale, concentration=concentration, rate=rate
        )

    @property
    def event_shape(self) -> Shape:
        return (2,)

    @staticmethod
    @fits_as_given
    def split(x: Any) -> tuple[Array, Array]:
        """The means and the precisions of the points x, which has shape (..., 2)."""
        given = as_numbers("x", x)
        _require_point(given.shape)
        x = as_float("x", given, float_dtype(x), advice=None)
        require_pair(given[..., 0], x[..., 1])
        return x[..., 0], x[..., 1]

    @staticmethod
    @fits_as_given
    def join(mean: Any, precision: Any) -> Array:
        """The points with these means and precisions, which broadcast."""
        dtype = float_dtype(mean, precision)
        given, mean = mean, as_float("mean", mean, dtype, advice=None)
        precision = as_float("precision", precision, dtype, advice=None)
        broadcast_batches(mean=mean.shape, precision=precision.shape)
        require_pair(given, precision)
        return jnp.stack(jnp.broadcast_arrays(mean, precision), axis=-1)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"loc": (given["rate"] / given["concentration"] / given["precision_scale"]) ** 0.5}

    @classmethod
    def _shared_family(cls, size: int) -> Family:
        _require_point((size,))
        return Family._of(
            log_partition=_log_partition,
            statistic=lambda x: jnp.stack([jnp.log(x[1]), x[1], x[1] * x[0], x[1] * x[0] * x[0]]),
            init=[1.0, -1.0, 0.0, -0.5],
            log_base=lambda x: -0.5 * jnp.log(x[1]),
            support=lambda x: x[1] > 0,
            domain=lambda eta: (eta[0] > 0) & (eta[3] < 0) & (_rate(eta) > 0),
            inverse=functools.partial(normal_wishart.inverse, d=1),
            event_shape=(2,),
        )

    def _precision(self) -> Gamma:
        return Gamma._unchecked(concentration=self.concentration, rate=self.rate)

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        weight, marginal = -2 * eta[..., 3], {"concentration": eta[..., 0], "rate": _rate(eta)}
        return cls._unchecked(loc=eta[..., 2] / weight, precision_scale=weight, **marginal)

    def _natural(self) -> Array:
        linear = self.precision_scale * self.loc
        rate = self.rate + 0.5 * linear * self.loc
        return jnp.stack([self.concentration, -rate, linear, -0.5 * self.precision_scale], axis=-1)

    def _mean(self) -> Array:
        loc = jnp.where(self.concentration > 0.5, self.loc, jnp.nan)
        return self.join(loc, self._precision()._mean())

    def _variance(self) -> Array:
        excess = self.concentration - 1
        spread = self.rate / self.precision_scale / jnp.where(excess > 0, excess, 1)
        return self.join(jnp.where(excess > 0, spread, jnp.inf), self._precision()._variance())

    def _likeliest(self) -> Array:
        return jnp.stack([self.loc, jnp.maximum(self.concentration - 0.5, 0) / self.rate], axis=-1)

    def _base_slopes(self) -> Any:
        return [-0.5, 0, 0, 0]

    def _noise(self, key: Array, shape: Shape) -> Array:
        return samplers.normal(key, shape, self.loc.dtype) / jnp.sqrt(self.precision_scale)

    def _sample(self, key: Array, shape: Shape) -> Array:
        key, mean_key = jax.random.split(key)
        precision = self._precision()._sample(key, shape)
        return self.join(self.loc + self._noise(mean_key, shape) / jnp.sqrt(precision), precision)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        key, mean_key = jax.random.split(key)
        marginal = self._precision()._sample_statistic(key, shape)
        root = jnp.sqrt(marginal[..., 1])
        white = root * self.loc + self._noise(mean_key, shape)
        return jnp.concatenate([marginal, jnp.stack([root * white, white**2], axis=-1)], axis=-1)

    def _safe_point(self, x: Array) -> Any:
        return np.array([0, 1], x.dtype)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        (mean, precision), weight = self.split(x), self.precision_scale
        step = mean - self.loc
        normal = jnp.log(weight) + jnp.log(precision) - weight * step * (precision * step)
        return self._precision()._log_prob(precision, supported) + 0.5 * normal - HALF_LOG_TWO_PI

    def _entropy(self) -> Array:
        a = self.concentration
        log_precision = jnp.log(a) - jnp.log(self.rate) - log_minus_digamma(a)
        normal = HALF_LOG_TWO_PI + 0.5 * (1 - jnp.log(self.precision_scale) - log_precision)
        return self._precision()._entropy() + normal

    def _kl(self, other: Self) -> Array:
        step, precision = self.loc - other.loc, self._precision()
        # By roots, since a product of the factors may be out of range where the whole is not.
        root = jnp.sqrt(self.concentration) / jnp.sqrt(self.rate)
        shift = (step * jnp.sqrt(other.precision_scale) * root) ** 2
        stretch = itakura_saito(other.precision_scale, self.precision_scale)
        return precision._kl(other._precision()) + 0.5 * (shift + stretch)

    # With d = 1, n = 2α and V = 1/(2β), the normal-Wishart is this family.

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return NormalWishart._summarize(family, x[..., None], weights)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        fitted, status = NormalWishart._from_summary(family, blocks, varies)
        member = cls._unchecked(
            loc=fitted.loc[..., 0],
            precision_scale=fitted.precision_scale,
            concentration=fitted.concentration / 2,
            rate=0.5 / fitted.scale_matrix[..., 0, 0],
        )
        return member, status

    def _unit_errors(self) -> dict[str, Array]:
        return {
            "loc": (self.precision_scale * self._precision()._mean()) ** -0.5,
            "precision_scale": self.precision_scale * math.sqrt(2),
            **self._precision()._unit_errors(),
        }


def _require_point(shape: Shape) -> None:
    if shape[-1:] != (2,):
        raise ValueError(
            f"A point of `x` must have shape (2,), not {shape[-1:]}. Make it with "
            "NormalGamma.join(mean, precision)."
        )


def _rate(eta: Array) -> Array:
    return 0.25 * eta[..., 2] * (eta[..., 2] / eta[..., 3]) - eta[..., 1]


def _log_partition(eta: Array) -> Array:
    marginal = lgamma(eta[0]) - eta[0] * jnp.log(_rate(eta))
    return marginal + HALF_LOG_TWO_PI - 0.5 * jnp.log(-2 * eta[3])
