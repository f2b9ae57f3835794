"""The Bernoulli family."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import log_or_minus_inf, log_ratio, samplers, softplus
from expfam_jax._special.functions.logistic import finite_part, logistic_entropy
from expfam_jax.families._catalogue import Definition, Family, Shape
from expfam_jax.families._catalogue.odds import Odds
from expfam_jax.families._fitting import Mean, Tally, found


class Bernoulli(Odds):
    """The distribution on {0, 1} with log odds `logits`, or else the chance `probs` of a 1.

    η = logits, φ = x, h = 1 and A = log(1 + exp η). `probs` may be 0 or 1; such a member has no
    finite η. Draws are floats.
    """

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            cls,
            log_partition=lambda eta: softplus(eta[0]),
            statistic=lambda x: x,
            init=[0.0],
            support=lambda x: (x == 0) | (x == 1),
            inverse=lambda mu: jnp.log(mu) - jnp.log1p(-mu),
        )

    def _mean(self) -> Array:
        return self.probs

    def _variance(self) -> Array:
        return jnp.multiply(*self._chances())

    def _sample(self, key: Array, shape: Shape) -> Array:
        p, q = self._chances()
        rare = samplers.uniform(key, shape, p.dtype) < jnp.minimum(p, q)
        return (rare == (p < q)).astype(p.dtype)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        if self._probs is None:
            return -softplus((1 - 2 * x) * self.logits)
        chance = jnp.where(x == 1, self._probs, 1 - self._probs)
        lost = jnp.where(x == 1, 0, (1 - chance) - self._probs)  # cheaper than a second logarithm
        return log_or_minus_inf(chance) + lost

    def _entropy(self) -> Array:
        if self._probs is None:
            return logistic_entropy(self.logits)
        (p, q), (log_p, log_q) = self._chances(), self._log_chances()
        return 0 - p * finite_part(log_p) - q * finite_part(log_q)

    def _kl(self, other: Self) -> Array:
        return self._trial_kl(other)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> tuple[Mean, Mean]:
        return Mean.of(weights, x), Mean.of(weights, 1 - x)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        ones, zeros = (block.value for block in blocks)
        return cls._from_logits(log_ratio(ones, zeros)), found(varies)

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        return Tally.of_sequence(*cls._summarize(family, x[..., None], weights))
