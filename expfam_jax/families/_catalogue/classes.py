"""What the categorical and multinomial families share: probabilities over the last axis."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced
from expfam_jax._special import across, log1p, log_or_minus_inf
from expfam_jax._special.functions import logistic
from expfam_jax.families._base import mix
from expfam_jax.families._catalogue import Constraint, Definition
from expfam_jax.families._catalogue.odds import LogitsOrProbs
from expfam_jax.families._fitting import found


def _any(marks: Any) -> Any:
    return across(jnp.logical_or, marks) if is_traced(marks) else marks.any(-1, keepdims=True)


_LOGITS = Constraint(
    "be finite or −inf, with a finite entry for each member",
    lambda v: (v < np.inf) & _any(v > -np.inf),
    ndim=1,
)
_PROBS = Constraint(
    "be non-negative and sum to 1 over the last axis, within 1e-4 (divide weights by their sum)",
    lambda v: (v >= 0) & (abs(v.sum(axis=-1, keepdims=True) - 1) <= 1e-4),
    ndim=1,
)


class ClassOdds(LogitsOrProbs):
    _constraints: ClassVar = {"logits": _LOGITS, "probs": _PROBS}

    @property
    def logits(self) -> Array:
        """As given, or else log `probs`."""
        return log_or_minus_inf(self.probs) if self._logits is None else self._logits

    @property
    def probs(self) -> Array:
        """As given, or else softmax(`logits`)."""
        return jnp.exp(logistic.log_softmax(self.logits)) if self._probs is None else self._probs

    @property
    def _classes(self) -> int:
        return (self.logits if self._probs is None else self._probs).shape[-1]

    def _assign(self, **arguments: Any) -> None:
        super()._assign(**arguments)
        if self._classes < 2:
            name = "logits" if self._probs is None else "probs"
            raise ValueError(
                f"`{name}` must have at least two classes on its last axis, but has one."
            )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._from_logits(with_last(eta), **family._known)

    def _natural(self) -> Array:
        return self.logits[..., :-1] - self.logits[..., -1:]

    def _chances(self) -> Array:
        return self.probs if self._probs is None else self._probs / logistic.total(self._probs)

    def _complements(self) -> Array:
        """1 − p, which for the largest p is the sum of the others."""
        p = self._chances()
        top = logistic.largest(p)
        return jnp.where(top, logistic.total(jnp.where(top, 0, p)), 1 - p)

    def _log_total(self) -> Array:
        """log Σ probs, to its own relative accuracy where one class dominates."""
        p = self.probs
        excess = (logistic.total(jnp.where(p > 0.5, p, 0)) - 1) + logistic.total(
            jnp.where(p > 0.5, 0, p)
        )
        return log1p(excess[..., 0])

    def _trial_kl(self, other: Self) -> Array:
        if self._probs is None or other._probs is None:
            return logistic.softmax_kl(self.logits, other.logits)
        # Scale p to q's total, without rounding away the differences between them.
        p, q = self._probs, other._probs
        growth = p * (logistic.total(q - p) / logistic.total(p))
        terms = logistic.relative_entropy(p + growth, q, (q - p) - growth)
        return jnp.sum(terms, axis=-1) / jnp.sum(q, axis=-1)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        """Over the classes that both allow. Where the divergence is infinite, `self` stands in."""
        ours, theirs = (
            d.logits - jax.lax.stop_gradient(jnp.max(d.logits, axis=-1, keepdims=True))
            for d in (self, other)
        )
        weight = weight[..., None]
        both = (ours > -jnp.inf) & (theirs > -jnp.inf)
        logits = mix(weight, jnp.where(both, ours, 0), jnp.where(both, theirs, 0))
        covered = jnp.all(both | (ours == -jnp.inf), axis=-1, keepdims=True)
        finite = jnp.where(weight < 1, jnp.any(both, axis=-1, keepdims=True), covered)
        logits = jnp.where(finite, jnp.where(both, logits, -jnp.inf), ours)
        return self._replace(_logits=logits, _probs=None), jnp.zeros(self.batch_shape, bool)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        counts = blocks[0].value
        member = cls._from_logits(
            log_or_minus_inf(counts / logistic.total(counts)), **family._known
        )
        return member, found(jnp.sum(counts > 0, axis=-1) > 1)

    def _trial_errors(self) -> Array:
        """The standard errors of log p from one trial; infinite for a class that never occurred."""
        return jnp.sqrt(self._complements() / self._chances())


def with_last(eta: Array) -> Array:
    return jnp.concatenate([eta, jnp.zeros_like(eta[..., :1])], axis=-1)
