"""The categorical family."""

import functools
from typing import Any, ClassVar, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, is_traced, require_finite
from expfam_jax._special import samplers
from expfam_jax._special.logistic import (
    log_softmax,
    logsumexp,
    softmax_entropy,
    softmax_kl,
)
from expfam_jax.families._batching import Shape, average, varies
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._inverse import found
from expfam_jax.families._parameters import Constraint, as_count

_LOGITS = Constraint(
    "be finite or −inf, with a finite entry for each member",
    lambda v: (v < np.inf) & (v > -np.inf).any(axis=-1, keepdims=True),
    ndim=1,
)


class Categorical(Distribution):
    """The distribution on {0, ..., K − 1} with probabilities softmax(`logits`) over the last axis.

    η = logits[:-1] − logits[-1], φ = the indicators of all classes but the last, h = 1 and
    A = log(1 + Σ exp ηᵢ). A logit of −inf rules its class out; such a member has no finite η.
    """

    logits: Array
    _constraints: ClassVar = {"logits": _LOGITS}

    def __init__(self, logits: Any) -> None:
        self._assign(logits=logits)
        if self.logits.shape[-1] < 2:
            raise ValueError(
                "`logits` must have at least two classes on its last axis, but has one."
            )

    @property
    def family(self) -> Family:
        return _family(self.logits.shape[-1])

    @classmethod
    def fit(cls, x: Any, weights: Any = None, *, num_classes: int | None = None) -> Self:
        """As `Family.fit`. A class that never occurs gets the logit −inf.

        `num_classes` defaults to the largest label plus one, and is required if x is traced.
        """
        if num_classes is None:
            labels = as_numbers("x", x)
            if is_traced(labels):
                raise TypeError(
                    "`x` is traced, so its classes cannot be counted. Pass `num_classes`."
                )
            require_finite("x", labels)
            num_classes = int(np.max(np.asarray(labels), initial=1)) + 1
        return cast(Self, _family(as_count("num_classes", num_classes, 2)).fit(x, weights))

    @classmethod
    def _from_natural(cls, family: Family, eta: Array) -> Self:
        return cls._unchecked(logits=_with_last(eta))

    def _natural(self) -> Array:
        return self.logits[..., :-1] - self.logits[..., -1:]

    def _mean(self) -> Array:
        return self._expect(self._labels())

    def _variance(self) -> Array:
        return self._expect((self._labels() - self._mean()[..., None]) ** 2)

    def _sample(self, key: Array, shape: Shape) -> Array:
        waits = samplers.exponential(key, (*shape, self.logits.shape[-1]), self.logits.dtype)
        return jnp.argmax(log_softmax(self.logits) - jnp.log(waits), axis=-1)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        ndim = max(x.ndim, len(self.batch_shape)) + 1
        table = jnp.array(log_softmax(self.logits), ndmin=ndim)
        labels = jnp.array(x[..., None], int, ndmin=ndim)
        return jnp.take_along_axis(table, labels, axis=-1)[..., 0]

    def _entropy(self) -> Array:
        return softmax_entropy(self.logits)

    def _kl(self, other: Self) -> Array:
        return softmax_kl(self.logits, other.logits)

    @classmethod
    def _fit(cls, family: Family, x: Array, weights: Array) -> tuple[Self, Array]:
        # Not a scatter, whose running sum drifts in float32.
        shares = average(weights, x[..., None] == jnp.arange(family._size + 1))
        logits = jnp.where(shares > 0, jnp.log(jnp.where(shares > 0, shares, 1)), -jnp.inf)
        return cls._unchecked(logits=logits), found(varies(weights, x))

    def _labels(self) -> Array:
        return jnp.arange(self.logits.shape[-1], dtype=self.logits.dtype)

    def _expect(self, values: Array) -> Array:
        return jnp.sum(jnp.exp(log_softmax(self.logits)) * values, axis=-1)


@functools.cache
def _family(classes: int) -> Family:
    return Family._of(
        Categorical,
        log_partition=lambda eta: logsumexp(_with_last(eta)),
        statistic=lambda x: x == jnp.arange(classes - 1),
        init=np.zeros(classes - 1),
        support=lambda x: (x >= 0) & (x < classes) & (x == jnp.floor(x)),
        inverse=lambda mu: jnp.log(mu) - jnp.log1p(-jnp.sum(mu)),
    )


def _with_last(eta: Array) -> Array:
    return jnp.concatenate([eta, jnp.zeros_like(eta[..., :1])], axis=-1)
