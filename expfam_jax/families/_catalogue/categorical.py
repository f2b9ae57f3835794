"""The categorical family."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, is_traced, readable, require_finite
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._special import log_or_minus_inf, logsumexp, samplers
from expfam_jax._special.functions.logistic import entries, log_softmax_at, softmax_entropy, x_log_x
from expfam_jax.families._catalogue import Definition, Family
from expfam_jax.families._catalogue.classes import ClassOdds, with_last
from expfam_jax.families._catalogue.odds import COUNT
from expfam_jax.families._fitting import Mean, Tally


class Categorical(ClassOdds):
    """The distribution on {0, ..., K − 1} with chances softmax(`logits`), or else `probs`.

    η = logits[:-1] − logits[-1], φ = the indicators of all classes but the last, h = 1 and
    A = log(1 + Σ exp ηᵢ). A logit of −inf or a chance of 0 rules its class out; such a member has
    no finite η. `probs` must sum to 1 within 1e-4, and are read as shares of their sum.

    `fit`, `fit_with_errors` and `summarize` take `num_classes`. It defaults to the largest label
    plus one, and is required if x is traced. The fitted logits are the logs of the classes' shares,
    so −inf for a class that never occurs.
    """

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls, classes: int) -> Family:
        return Family._of(
            cls,
            log_partition=lambda eta: logsumexp(with_last(eta)),
            statistic=lambda x: x == jnp.arange(classes - 1),
            init=np.zeros(classes - 1),
            support=lambda x: COUNT.holds(x) & (x < classes),
            inverse=lambda mu: jnp.log(mu) - jnp.log1p(-jnp.sum(mu)),
        )

    def _own_family(self) -> Family:
        return self._sized_family(self._classes)

    @classmethod
    def _family_for(cls, x: Any, num_classes: int | None = None, **known: Any) -> Family:
        if known:
            raise TypeError(f"Fitting Categorical takes `num_classes=`, not `{next(iter(known))}`.")
        if num_classes is None:
            labels = as_numbers("x", x)
            if is_traced(labels):
                raise TypeError(
                    "`x` is traced, so its classes cannot be counted. Pass `num_classes`."
                )
            require_finite("x", labels)
            num_classes = int(readable(labels).max(initial=1)) + 1
        return cls._sized_family(as_count("num_classes", num_classes, 2))

    def _mean(self) -> Array:
        return jnp.sum(self._chances() * self._labels(), axis=-1)

    def _variance(self) -> Array:
        return jnp.sum(self._chances() * (self._labels() - self._mean()[..., None]) ** 2, axis=-1)

    def _sample(self, key: Array, shape: Shape) -> Array:
        # A race keeps rare classes, which a cumulative sum would round away.
        p = self.probs
        return jnp.argmax(p / samplers.exponential(key, (*shape, self._classes), p.dtype), axis=-1)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        ndim = max(x.ndim, len(self.batch_shape)) + 1
        labels = jnp.array(x[..., None], int, ndmin=ndim)
        if self._probs is None:
            return log_softmax_at(jnp.array(self.logits, ndmin=ndim), labels)[..., 0]
        chances = entries(jnp.array(self._probs, ndmin=ndim), labels)[..., 0]
        return log_or_minus_inf(chances) - self._log_total()

    def _entropy(self) -> Array:
        if self._probs is None:
            return softmax_entropy(self.logits)
        p = self._probs
        return self._log_total() - jnp.sum(x_log_x(p), axis=-1) / jnp.sum(p, axis=-1)

    def _kl(self, other: Self) -> Array:
        return self._trial_kl(other)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> tuple[Mean]:
        # Not a scatter, whose running sum drifts in float32.
        indicators = x[..., None] == jnp.arange(family._size + 1)
        return (Mean.of(weights, indicators.astype(weights.dtype)),)

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        return Tally.of_sequence(*cls._summarize(family, x, weights))

    def _unit_errors(self) -> dict[str, Array]:
        return {"logits": self._trial_errors()}

    def _labels(self) -> Array:
        return jnp.arange(self._classes, dtype=self._dtype())
