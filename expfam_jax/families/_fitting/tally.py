"""A summary block for counts, whose likelihood is h Π ρₖ^countₖ exp(−exposure Σ ρₖ) in rates ρ.

A Poisson row has one count and an exposure of 1. For trials the exposure is the sum of the counts,
and the chances sum to 1.
"""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import log_growth, log_ratio, product_difference
from expfam_jax._special.functions.logistic import count_deviance, largest, quotient, total
from expfam_jax.families._base import average
from expfam_jax.families._fitting.moments import Block, Mean


class Tally(Block):
    """Per row: the counts (..., K), the exposure (..., 1) and the maximum log-likelihood."""

    counts: Mean
    exposure: Mean
    best: Array

    @classmethod
    def of(cls, weights: Array, counts: list[Array], exposure: Array, peak: Array) -> Self:
        """`counts` are groups of classes, and `peak` is each row's own maximum log-likelihood."""
        exposure = jnp.broadcast_to(exposure, peak.shape)[..., None]
        groups = [jnp.broadcast_to(group, peak.shape + group.shape[-1:]) for group in counts]
        means, time = [Mean.of(weights, group) for group in groups], Mean.of(weights, exposure)
        for group, mean in zip(groups, means, strict=True):
            rate = _rate(mean.value, time.value)
            step = product_difference(exposure, rate, group, 1)
            peak -= _deviance(group, exposure, rate, step)
        return cls(_joined(means), time, average(weights, peak))

    @classmethod
    def of_sequence(cls, *groups: Mean) -> Self:
        """For trials whose order is known, so that h = 1."""
        counts = _joined(groups)
        c, top = counts.value, largest(counts.value)
        others = jnp.where(top, total(jnp.where(top, 0, c)), total(c) - c)
        surprise = log_growth(jnp.where(c > 0, c, 1), jnp.where(c > 0, others, 0))
        return cls(counts, Mean.plain(total(c)), -jnp.sum(c * surprise, axis=-1))

    def merge(self, other: Self, share: Array) -> Self:
        best = self.best + share * (other.best - self.best)
        return type(self)(
            self.counts.merge(other.counts, share),
            self.exposure.merge(other.exposure, share),
            best - self.loss(1 - share, other, share),
        )

    def loss(self, ours: Array | float, other: "Tally", theirs: Array) -> Array:
        """The log-likelihood that `ours` rows of this and `theirs` of `other` lose by pooling."""
        c, s, d, t = self.counts, self.exposure, other.counts, other.exposure
        cross = product_difference(s.high, d.high, t.high, c.high)
        cross += (s.high * d.low + s.low * d.high) - (t.high * c.low + t.low * c.high)
        exposure = ours * s.value + theirs * t.value
        rate, step = _rate(ours * c.value + theirs * d.value, exposure), _rate(cross, exposure)
        first = _deviance(c.value, s.value, rate, theirs * step)
        return ours * first + theirs * _deviance(d.value, t.value, rate, -ours * step)


def _joined(means: Sequence[Mean]) -> Mean:
    highs, lows = zip(*((mean.high, mean.low) for mean in means), strict=True)
    return Mean(jnp.concatenate(highs, axis=-1), jnp.concatenate(lows, axis=-1))


def _rate(counts: Array, exposure: Array) -> Array:
    return quotient(counts, jnp.where(exposure > 0, exposure, 1))


def _deviance(counts: Array, exposure: Array, rate: Array, step: Array) -> Array:
    """Of the counts from exposure · rate, which exceeds them by `step`.

    The log of a zero rate is taken as 0 throughout. It only ever multiplies a count or a weight of
    zero, and cancels from the evidence's derivative in that weight.
    """
    own, shared = (jnp.where(r > 0, r, 1) for r in (_rate(counts, exposure), rate))
    return jnp.sum(count_deviance(counts, step, log_ratio(own, shared)), axis=-1)
