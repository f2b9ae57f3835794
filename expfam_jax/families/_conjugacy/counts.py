"""Evidence for counts, whose likelihood is h Π ρₖ^countₖ exp(−exposure Σ ρₖ) in the rates ρ.

A Poisson row has one count and an exposure of 1. For trials the exposure is the sum of the counts,
and the chances sum to 1. At large counts, Σ log h and the log normalisers are huge and cancel. So
the evidence is put together from the likelihood at its maximum, less what the data and the prior's
pseudo-counts lose by sharing one set of rates. Nothing in that is larger than the result.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.binomial import excess_log, log_mass_of_deviances
from expfam_jax._special.functions.differences import product_difference
from expfam_jax._special.functions.elementary import log_ratio
from expfam_jax._special.functions.logistic import count_deviance, largest, quotient, total
from expfam_jax.families._base.batching import average
from expfam_jax.families._catalogue.beta import Beta
from expfam_jax.families._catalogue.categorical import Categorical
from expfam_jax.families._catalogue.dirichlet import Dirichlet
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._conjugacy.ratios import log_growth, small_rise
from expfam_jax.families._family import Family
from expfam_jax.families._fitting.moments import Block, Mean
from expfam_jax.families._fitting.summary import plain_mean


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
    def of_sequence(cls, counts: Mean) -> Self:
        """For trials whose order is known, so that h = 1."""
        c, top = counts.value, largest(counts.value)
        others = jnp.where(top, total(jnp.where(top, 0, c)), total(c) - c)
        surprise = log_growth(jnp.where(c > 0, c, 1), jnp.where(c > 0, others, 0))
        return cls(counts, plain_mean(total(c)), -jnp.sum(c * surprise, axis=-1))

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


def bernoulli(family: Family, x: Array, weights: Array) -> Tally:
    return Tally.of_sequence(_joined([Mean.of(weights, v[..., None]) for v in (x, 1 - x)]))


def geometric(family: Family, x: Array, weights: Array) -> Tally:
    failures = Mean.of(weights, x[..., None])
    return Tally.of_sequence(_joined([plain_mean(jnp.ones_like(failures.value)), failures]))


def categorical(family: Family, x: Array, weights: Array) -> Tally:
    return Tally.of_sequence(*Categorical._summarize(family, x, weights))


def binomial(family: Family, x: Array, weights: Array, total_count: Array) -> Tally:
    x, n = jnp.broadcast_arrays(x, total_count)
    peak = jnp.where((x == 0) | (x == n), 0, excess_log(n) - excess_log(x) - excess_log(n - x))
    return Tally.of(weights, [x[..., None], (n - x)[..., None]], n, peak)


def multinomial(family: Family, x: Array, weights: Array, total_count: Array) -> Tally:
    x, n = jnp.broadcast_arrays(x, total_count[..., None])
    peak = log_mass_of_deviances(jnp.moveaxis(x, -1, 0), n[..., 0], jnp.zeros((), x.dtype))
    return Tally.of(weights, [x], n[..., 0], peak)


def negative_binomial(family: Family, x: Array, weights: Array, total_count: Array) -> Tally:
    peak = small_rise(total_count, x) - excess_log(x)
    return Tally.of(weights, [x[..., None], total_count[..., None]], x + total_count, peak)


def poisson(family: Family, x: Array, weights: Array) -> Tally:
    return Tally.of(weights, [x[..., None]], jnp.ones_like(x), -excess_log(x))


def dirichlet_posterior(prior: Dirichlet, n: Array, data: Tally) -> dict[str, Array]:
    return {"concentration": prior.concentration + n * data.counts.value}


def beta_posterior(prior: Beta, n: Array, data: Tally) -> dict[str, Array]:
    successes, failures = jnp.unstack(n * data.counts.value, axis=-1)
    return {"alpha": prior.alpha + successes, "beta": prior.beta + failures}


def gamma_posterior(prior: Gamma, n: Array, data: Tally) -> dict[str, Array]:
    events = n * data.counts.value[..., 0]
    return {"concentration": prior.concentration + events, "rate": prior.rate + n}


def dirichlet_evidence(prior: Beta | Dirichlet, n: Array, data: Tally) -> Array:
    a = prior._natural()
    return _evidence(a, total(a), n, data) - small_rise(total(a), n * data.exposure.value)[..., 0]


def gamma_evidence(prior: Gamma, n: Array, data: Tally) -> Array:
    return _evidence(prior.concentration[..., None], prior.rate[..., None], n, data)


def categorical_predictive(prior: Dirichlet, x: Array) -> Array:
    """A look-up, where a tally would cost a logarithm for each class and point."""
    member = Categorical._unchecked(_logits=None, _probs=prior._mean())
    return member._log_prob(x, jnp.ones(x.shape, bool))


def _evidence(counts: Array, exposure: Array, n: Array, data: Tally) -> Array:
    prior = Tally(plain_mean(counts), plain_mean(exposure), jnp.zeros_like(n))
    rises = jnp.sum(small_rise(counts, n * data.counts.value), axis=-1)
    return n * data.best - prior.loss(1.0, data, n) + rises


def _joined(means: list[Mean]) -> Mean:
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
