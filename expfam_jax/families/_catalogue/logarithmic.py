"""The logarithmic, or log-series, family."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special import log_ratio, samplers, softplus
from expfam_jax._special.functions.incomplete import beta_tails
from expfam_jax._special.functions.log_series import LogSeries, logits_for_excess
from expfam_jax._special.functions.normal_tails import both_tails
from expfam_jax.families._catalogue import Constraint, Definition, Family, Shape
from expfam_jax.families._catalogue.odds import OPEN_PROBABILITY, Odds
from expfam_jax.families._fitting import Mean, found
from expfam_jax.families._scalar import charts
from expfam_jax.families._scalar.tails import Tails, of_counts


class Logarithmic(Odds):
    """The distribution on 1, 2, ... with mass proportional to pˣ/x. Draws are floats.

    Give p as `probs`, or its log odds as `logits`, which resolves a p closer to 1. Logits end at
    80, where the mean is 7e32.

    η = log p, φ = x, h = 1/x and A = log(−log(1 − exp η)).
    """

    _constraints: ClassVar = {
        "logits": Constraint("be finite and at most 80", lambda v: (v > -np.inf) & (v <= 80)),
        "probs": OPEN_PROBABILITY,
    }
    _discrete: ClassVar = True

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: eta[0] + LogSeries.from_log(eta[0]).surprise(),
            statistic=lambda x: x,
            init=[-1.0],
            log_base=lambda x: -jnp.log(x),
            support=lambda x: (x >= 1) & (x == jnp.floor(x)),
            domain=lambda eta: eta[0] < 0,
            inverse=lambda mu: -softplus(-logits_for_excess(mu - 1)),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._from_logits(eta[..., 0] + LogSeries.from_log(eta[..., 0]).total)

    def _natural(self) -> Array:
        return self._log_chances()[0][..., None]

    def _mean(self) -> Array:
        return 1 + self._series().excess()

    def _variance(self) -> Array:
        return self._series().variance()

    def _likeliest(self) -> Array:
        return jnp.ones_like(self.logits)

    def _tails(self) -> Tails:
        """The limit of a negative binomial without its zeros, as its count vanishes."""
        (p, q), count = self._chances(), jnp.finfo(self.logits.dtype).eps / 1000
        total = jnp.log(count) + jnp.log(-self._log_chances()[1])
        inner = lambda k: both_tails(beta_tails(count + 0 * k, k + 1, q, p)[1] - total, k < 0)  # noqa: E731
        return of_counts(inner, self._mean(), 0, 1)

    def _chart(self) -> charts.Chart:
        return charts.Chart(lambda c, t: t * self._log_chances()[0] - log_ratio(c + t, c), 1)

    def _sample(self, key: Array, shape: Shape) -> Array:
        """Kemp's mixture: k − 1 is geometric with the ratio 1 − qᵘ, for a uniform u."""
        total = jax.lax.stop_gradient(self._series().total)
        mixing_key, key = jax.random.split(key)
        rate = LogSeries.from_log(-samplers.uniform(mixing_key, shape, total.dtype) * total).total
        return 1 + jnp.floor(samplers.exponential(key, shape, total.dtype) / rate)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        series = self._series()
        return (x - 1) * series.log_p - jnp.log(x) - series.surprise()

    def _entropy(self) -> Array:
        return self._series().entropy()

    def _kl(self, other: Self) -> Array:
        return self._series().kl(other._series(), self._logit_step(other))

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return (Mean.of(weights, x - 1),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        excess = blocks[0].value
        return cls._from_logits(logits_for_excess(excess)), found(excess > 0)

    def _unit_errors(self) -> dict[str, Array]:
        first, rest = self._series().first_and_rest()
        return {"logits": 1 / jnp.sqrt(first * rest)}

    def _series(self) -> LogSeries:
        log_p, log_q = self._log_chances()
        return LogSeries(*self._chances(), log_p, -log_q)
