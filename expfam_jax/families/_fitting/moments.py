"""Averages of data that merge without cancelling: the pieces that a family's summary is made of."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.pytree import static
from expfam_jax._core.rounding import Unrounded
from expfam_jax._core.sums import heaviest_row
from expfam_jax._special import exact_difference, itakura_saito
from expfam_jax.families._base import average, trailing

Divergence = Callable[[Array, Array, Array], Array]


class Block(Unrounded):
    def merge(self, other: Self, share: Array) -> Self:
        """Over both sets of rows, of whose weight `other` holds the scalar `share`, at most ½."""
        raise NotImplementedError


class Mean(Block):
    """A mean in twice the working precision, as `high + low`. `high` carries the derivative."""

    high: Array
    low: Array

    @classmethod
    def of(cls, weights: Array, values: Array) -> Self:
        rough = jax.lax.stop_gradient(average(weights, values))
        return cls(*exact_difference(rough, average(weights, rough - values)))

    @classmethod
    def plain(cls, value: Array) -> Self:
        """A value with no further digits."""
        return cls(value, jnp.zeros_like(value))

    @property
    def value(self) -> Array:
        return self.high

    def offset(self, values: Array) -> Array:
        """values − mean."""
        return (values - self.high) - self.low

    def towards(self, other: Self) -> Array:
        """other − self."""
        return (other.high - self.high) + (other.low - self.low)

    def merge(self, other: Self, share: Array) -> Self:
        return type(self)(*exact_difference(self.high, -(self.low + share * self.towards(other))))


class Deviation(Block):
    """A mean and a standard deviation, whose square is never formed and so cannot overflow."""

    mean: Mean
    scale: Array

    @classmethod
    def of(cls, weights: Array, values: Array) -> Self:
        mean = Mean.of(weights, values)
        return cls(mean, _root_mean_square(weights, mean.offset(values)))

    def merge(self, other: Self, share: Array) -> Self:
        weights = jnp.stack([1 - share, share, share * (1 - share)])
        parts = jnp.stack([self.scale, other.scale, self.mean.towards(other.mean)])
        return type(self)(self.mean.merge(other.mean, share), _root_mean_square(weights, parts))


class Information(Block):
    """A mean, and the mean Bregman divergence of the values from it.

    That is a Jensen gap, such as log(mean x) − mean(log x), as a sum of non-negative terms.
    `divergence(x, centre, step)` is also given x − centre, more exactly than it could form it.
    """

    mean: Mean
    value: Array
    divergence: Divergence = static()

    @classmethod
    def of(cls, weights: Array, values: Array, divergence: Divergence) -> Self:
        mean = Mean.of(weights, values)
        gaps = divergence(values, mean.value, mean.offset(values))
        return cls(mean, average(weights, gaps), divergence)

    def merge(self, other: Self, share: Array) -> Self:
        mean, step = self.mean.merge(other.mean, share), self.mean.towards(other.mean)
        ours = self.value + self.divergence(self.mean.value, mean.value, -share * step)
        theirs = other.value + self.divergence(other.mean.value, mean.value, (1 - share) * step)
        return self._replace(mean=mean, value=ours + share * (theirs - ours))


class Variety(Block):
    """Whether the rows that have weight hold more than one value, which a spread can only guess."""

    example: Array
    varies: Array

    @classmethod
    def of(cls, weights: Array, x: Array, event_ndim: int) -> Self:
        example = jax.lax.stop_gradient(heaviest_row(weights, x))
        differs = trailing(weights > 0, x.ndim) & (x != example)
        varies = jnp.any(differs, axis=(0, *range(x.ndim - event_ndim, x.ndim)))
        return cls(example.astype(weights.dtype), varies)

    def merge(self, other: Self, share: Array) -> Self:
        event = range(self.varies.ndim, self.example.ndim)
        differs = jnp.any(self.example != other.example, axis=event)
        return self._replace(varies=self.varies | ((share > 0) & (other.varies | differs)))


def log_divergence(x: Array, centre: Array, step: Array) -> Array:
    """That of −log, whose information is log(mean x) − mean(log x)."""
    return itakura_saito(x, centre, step)


def _root_mean_square(weights: Array, values: Array) -> Array:
    unit = jax.lax.stop_gradient(average(weights, abs(values)))
    some = unit > 0
    # A row with no weight may hold anything, but its square must not turn 0 into NaN.
    far = jnp.finfo(values.dtype).max ** 0.5 / 2
    square = average(weights, jnp.clip(values / jnp.where(some, unit, 1), -far, far) ** 2)
    return unit * jnp.sqrt(jnp.where(some, square, 1))
