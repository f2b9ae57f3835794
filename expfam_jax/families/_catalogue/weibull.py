"""The families whose statistic is a power of x: Weibull for a known shape, and Rayleigh."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special import itakura_saito, lgamma, log1p, log_ratio, samplers
from expfam_jax._special.functions.exponents import LOG_TWO, exp_gap, scaled_exp
from expfam_jax._special.functions.gamma_ratios import EULER, lgamma_gap
from expfam_jax.families._base import average, mix_scales, trailing
from expfam_jax.families._catalogue import (
    POSITIVE,
    Definition,
    Distribution,
    Family,
    Shape,
    weibull_fit,
)
from expfam_jax.families._fitting import found
from expfam_jax.families._fitting.moments import Block
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class PowerMean(Block):
    """mean(xᵏ)^(1/k) of positive values. The power is never formed, and so cannot overflow."""

    value: Array
    power: Array

    @classmethod
    def of(cls, weights: Array, values: Array, power: Array) -> Self:
        counted = trailing(weights > 0, values.ndim)
        top = jax.lax.stop_gradient(jnp.max(jnp.where(counted, values, 0), axis=0))
        # A row with no weight may hold anything, but its power must not turn 0 into NaN.
        logs = jnp.minimum(power * log_ratio(values, top), 40)
        mean, less_one = average(weights, jnp.exp(logs)), average(weights, jnp.expm1(logs))
        log_mean = jnp.where(mean < 0.5, jnp.log(mean), log1p(jnp.maximum(less_one, -0.75)))
        return cls(scaled_exp(top, log_mean / power), power)

    def merge(self, other: Self, share: Array) -> Self:
        weights = jnp.stack([1 - share, share])
        return self.of(weights, jnp.stack([self.value, other.value]), self.power)


class _AnyShape(Family):
    _fits_known: ClassVar = True


class Weibull(Distribution):
    """The distribution on x > 0 with P(X > x) = exp(−(x/scale)ᵏ), where k is the `concentration`.

    For a known k, η = −scale⁻ᵏ, φ = xᵏ, h = k xᵏ⁻¹ and A = −log(−η). `kl` allows different
    concentrations. `fit` and `fit_with_errors` estimate k too, unless `concentration=` is given.

    A draw beyond the range of the dtype is held at its edge, to stay in the support.
    """

    scale: Array
    concentration: Array
    _constraints: ClassVar = {"scale": POSITIVE, "concentration": POSITIVE}
    _known: ClassVar = ("concentration",)
    _kl_across_known: ClassVar = True

    def __init__(self, scale: Any, concentration: Any) -> None:
        self._assign(scale=scale, concentration=concentration)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"scale": given["scale"] / (1 + given["concentration"])}

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta, concentration: -jnp.log(-eta[0]),
            statistic=lambda x, concentration: x**concentration,
            init=[-1.0],
            log_base=lambda x, concentration: (
                jnp.log(concentration) + (concentration - 1) * jnp.log(x)
            ),
            support=lambda x, concentration: x > 0,
            inverse=lambda mu, concentration: -1 / mu,
        )

    @classmethod
    def _family_to_fit(cls, x: Any, known: dict[str, Any]) -> Family:
        if known:
            return cls._family_for(x, **known)
        return _AnyShape._unchecked(**cls._family_for(x, concentration=1.0).__getstate__())

    @classmethod
    def _censored_fit(cls, family: Family) -> Callable[..., Any]:
        return partial(weibull_fit.fit, free=family._fits_known)

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        k = family._known["concentration"]
        return cls._unchecked(scale=(-eta[..., 0]) ** (-1 / k), concentration=k)

    def _natural(self) -> Array:
        return -(self.scale**-self.concentration)[..., None]

    def _mean(self) -> Array:
        root = jnp.exp(0.5 * lgamma(1 + 1 / self.concentration))
        return self.scale * root * root

    def _variance(self) -> Array:
        t = 1 / self.concentration
        # log(E[x²] / E[x]²), in which the terms linear in t have been cancelled by hand.
        spread = lgamma_gap(2 * t) - 2 * lgamma_gap(t) + log1p(t * (t / (1 + 2 * t)))
        mean = self._mean()
        return mean * (mean * jnp.expm1(spread))

    def _likeliest(self) -> Array:
        k = self.concentration
        return jnp.where(k > 1, self.scale * jnp.where(k > 1, (k - 1) / k, 1) ** (1 / k), 0)

    def _tails(self) -> Tails:
        k, scale = self.concentration, self.scale
        return formulas.by_log_hazard(
            lambda x: k * log_ratio(x, scale), lambda t: scale * jnp.exp(t / k)
        )

    def _chart(self) -> charts.Chart:
        k, scale = self.concentration, self.scale
        return charts.powers(scale, k, (k, lambda x: jnp.exp(k * log_ratio(x, scale))))

    def _sample(self, key: Array, shape: Shape) -> Array:
        draw = samplers.exponential(key, shape, self.scale.dtype)
        return samplers.scaled_draw(self.scale, jnp.log(draw) / self.concentration)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        draw = samplers.exponential(key, shape, self.scale.dtype)
        return (draw * self.scale**self.concentration)[..., None]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        power = self.concentration * log_ratio(x, self.scale)
        return log_ratio(self.concentration, x) + power - jnp.exp(power)

    def _entropy(self) -> Array:
        k = self.concentration
        return log_ratio(self.scale, k) + (1 + EULER) - EULER / k

    def _kl(self, other: Self) -> Array:
        # Three terms that are never negative. The power is log E_p[(x/scale)ᵏ] at q's arguments.
        k, other_k = self.concentration, other.concentration
        u = (other_k - k) / k
        curve = lgamma_gap(u)
        power = other_k * log_ratio(self.scale, other.scale) + (1 - EULER) * u + curve
        return exp_gap(power) + curve + itakura_saito(other_k, k)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        scale, _, outside = mix_scales(weight, self.scale, other.scale, self.concentration)
        return self._replace(scale=scale), outside

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return (PowerMean.of(weights, x, family._known["concentration"]),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        scale, k = blocks[0].value, family._known["concentration"]
        return cls._unchecked(scale=scale, concentration=k), found(scale > 0)

    def _unit_errors(self) -> dict[str, Array]:
        return {"scale": self.scale / self.concentration}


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

    def _likeliest(self) -> Array:
        return self.scale

    def _tails(self) -> Tails:
        scale = 2**0.5 * self.scale
        return formulas.by_log_hazard(
            lambda x: 2 * log_ratio(x, scale), lambda t: scale * jnp.exp(t / 2)
        )

    def _chart(self) -> charts.Chart:
        return charts.powers(2**0.5 * self.scale, 2, (2, lambda x: (x / self.scale) ** 2 / 2))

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
