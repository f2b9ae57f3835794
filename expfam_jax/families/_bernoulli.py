"""The Bernoulli family."""

import functools
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import samplers
from expfam_jax._special.differences import (
    log_ratio,
)
from expfam_jax._special.logistic import (
    sigmoid,
    softmax_entropy,
    softmax_kl,
    softplus,
)
from expfam_jax.families._batching import Shape, average, varies
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._inverse import found
from expfam_jax.families._parameters import REAL


class Bernoulli(Distribution):
    """The distribution on {0, 1} with log odds `logits`. Draws are floats.

    η = logits, φ = x, h = 1 and A = log(1 + exp η).
    """

    logits: Array
    _constraints: ClassVar = {"logits": REAL}

    def __init__(self, logits: Any) -> None:
        self._assign(logits=logits)

    @classmethod
    @functools.cache
    def _shared_family(cls) -> Family:
        return Family._of(
            cls,
            log_partition=lambda eta: softplus(eta[0]),
            statistic=lambda x: x,
            init=[0.0],
            support=lambda x: (x == 0) | (x == 1),
            inverse=lambda mu: jnp.log(mu) - jnp.log1p(-mu),
        )

    @classmethod
    def _from_natural(cls, family: Family, eta: Array) -> Self:
        return cls._unchecked(logits=eta[..., 0])

    def _natural(self) -> Array:
        return self.logits[..., None]

    def _mean(self) -> Array:
        return sigmoid(self.logits)

    def _variance(self) -> Array:
        return sigmoid(self.logits) * sigmoid(-self.logits)

    def _sample(self, key: Array, shape: Shape) -> Array:
        rare = samplers.uniform(key, shape, self.logits.dtype) < sigmoid(-abs(self.logits))
        return (rare == (self.logits < 0)).astype(self.logits.dtype)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return -softplus((1 - 2 * x) * self.logits)

    def _entropy(self) -> Array:
        return softmax_entropy(self._both_logits())

    def _kl(self, other: Self) -> Array:
        return softmax_kl(self._both_logits(), other._both_logits())

    @classmethod
    def _fit(cls, family: Family, x: Array, weights: Array) -> tuple[Self, Array]:
        logits = log_ratio(average(weights, x), average(weights, 1 - x))
        return cls._unchecked(logits=logits), found(varies(weights, x))

    def _both_logits(self) -> Array:
        return jnp.stack([jnp.zeros_like(self.logits), self.logits], axis=-1)
