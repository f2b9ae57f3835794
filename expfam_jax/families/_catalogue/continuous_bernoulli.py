"""The continuous Bernoulli family.

2x − 1 is distributed as one coordinate of a von Mises–Fisher draw in three dimensions, with
concentration |η|/2, so it shares that family's functions.
"""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special import samplers
from expfam_jax._special.functions import bessel
from expfam_jax._special.functions.elementary import atanh_series, is_double, log1p, polynomial
from expfam_jax.families._catalogue import REAL, Definition, Family, Shape
from expfam_jax.families._catalogue.odds import OPEN_PROBABILITY, Odds
from expfam_jax.families._fitting import Mean, found
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class ContinuousBernoulli(Odds):
    """The distribution on [0, 1] with density proportional to pˣ (1 − p)¹⁻ˣ.

    Give either `logits`, which is log(p / (1 − p)), or `probs`, which is p and is not the mean.
    η = logits, φ = x, h = 1 and A = log((exp η − 1) / η). Logits of 0 are the uniform distribution.
    """

    _constraints: ClassVar = {"logits": REAL, "probs": OPEN_PROBABILITY}

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: _log_partition(eta[0]),
            statistic=lambda x: x[None],
            init=[0.0],
            support=lambda x: (x >= 0) & (x <= 1),
            domain=jnp.isfinite,
            inverse=lambda mu: _logits(mu, 1 - mu),
        )

    def _mean(self) -> Array:
        low, kappa = _folded(self.logits)
        distance = bessel.ratio_complement(3, kappa) / 2
        return jnp.where(low, distance, 1 - distance)

    def _variance(self) -> Array:
        return bessel.ratio_slope(3, _folded(self.logits)[1]) / 4

    def _likeliest(self) -> Array:
        return jnp.where(self.logits == 0, jnp.nan, self.logits > 0).astype(self.logits.dtype)

    def _tails(self) -> Tails:
        return formulas.tilted_uniform(self.logits)

    def _chart(self) -> charts.Chart:
        return charts.exponential(self.logits)

    def _sample(self, key: Array, shape: Shape) -> Array:
        low, kappa = _folded(self.logits)
        distance = _truncated(samplers.exponential(key, shape, kappa.dtype), 2 * kappa)
        return jnp.where(low, distance, 1 - distance)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        low, kappa = _folded(self.logits)
        return -2 * kappa * jnp.where(low, x, 1 - x) - bessel.log_scaled(3, kappa)

    def _entropy(self) -> Array:
        return bessel.entropy(3, _folded(self.logits)[1])

    def _kl(self, other: Self) -> Array:
        (low, ours), (other_low, theirs) = _folded(self.logits), _folded(other.logits)
        alike, step = low == other_low, self._logit_step(other) / 2
        step = jnp.where(alike, jnp.where(low, -step, step), theirs - ours)
        radial, ratio = bessel.divergence(3, ours, theirs, step)
        return radial + jnp.where(alike, 0, 2 * theirs * ratio)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return Mean.of(weights, x), Mean.of(weights, 1 - x)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        mean, rest = (block.value for block in blocks)
        return cls._from_logits(_logits(mean, rest)), found((mean > 0) & (rest > 0))


def _folded(logits: Array) -> tuple[Array, Array]:
    """Whether the mode is at 0, and |logits|/2 with a slope at zero that agrees with that."""
    low = logits < 0
    return low, jnp.where(low, -logits, logits) / 2


def _log_partition(eta: Array) -> Array:
    low, kappa = _folded(eta)
    central = eta / 2 + bessel.log_of_norm(jnp.array([0.5, 0, 0], eta.dtype) * eta)
    return jnp.where(kappa < 0.5, central, jnp.where(low, 0, eta) + bessel.log_scaled(3, kappa))


def _logits(mean: Array, rest: Array) -> Array:
    spread = 4 * mean * rest
    return 2 * (mean - rest) * bessel.inverse_ratio(3, jnp.where(spread > 0, spread, jnp.nan))


def _truncated(draw: Array, rate: Array) -> Array:
    """Map a standard exponential draw to the same quantile of one with this rate, cut off at 1."""
    quantile, flat = -jnp.expm1(-draw), rate < 0.25
    # −log(1 − quantile (1 − exp(−rate))) / rate, with the rate divided out of both series.
    small = jnp.where(flat, rate, 0)
    taylor = np.cumprod(-1 / np.arange(1, 14 if is_double(rate) else 8))
    share = -quantile * polynomial(taylor.tolist(), small)
    half = share / (2 - small * share)
    series = half * atanh_series(small * half, 9 if is_double(rate) else 4)

    large = jnp.where(flat, 1, rate)
    mass = -jnp.expm1(-large)
    head = quantile * mass < 0.5
    tail = jnp.log(jnp.exp(-large) + jnp.exp(-draw) * mass)
    direct = -jnp.where(head, log1p(jnp.where(head, -quantile * mass, 0)), tail) / large
    return jnp.minimum(jnp.where(flat, series, direct), 1)
