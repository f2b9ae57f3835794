"""The log-partition function A of maximum entropy, for one block of rows.

A row's score is s = λᵀ(f − t), with t the targets, and its data are (log q, an offset to s).
For plain equalities the dual is A alone, and its least value is minus the solution's divergence
from the prior q.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import Array
from expfam_jax._rows.losses import Loss, Sums


class Link(Loss):
    """A = log Σᵢ qᵢ exp(sᵢ), whose gradient makes each weight proportional to q·exp(s)."""

    normalised: ClassVar = True

    def __call__(self, scores: Array, data: Any, mask: Array) -> Array:
        log_prior, offset = data
        logits = jnp.where(mask, scores + offset + log_prior, -jnp.inf)
        limits = jnp.finfo(logits.dtype)  # they keep a block without weight finite
        peak = jax.lax.stop_gradient(jnp.max(logits, initial=limits.min))
        return peak + jnp.log(jnp.sum(jnp.exp(logits - peak)) + limits.tiny)

    def curvatures(self, scores: Array, data: Any, mask: Array) -> Array:
        """In the scores, ∇²A = diag(∇A) − ∇A∇Aᵀ."""
        return jax.grad(self)(scores, data, mask)

    @staticmethod
    def merge(a: Sums, b: Sums) -> Sums:
        """A over two blocks is the logaddexp of theirs; the rest is the chain rule."""
        shares = jax.nn.sigmoid(a.value - b.value), jax.nn.sigmoid(b.value - a.value)
        rest = jax.tree.map(lambda x, y: shares[0] * x + shares[1] * y, a[1:], b[1:])
        return Sums(jnp.logaddexp(a.value, b.value), *rest)

    def log_ratios(self, scores: Array) -> Array:
        """Of the weights to the prior, before any normalising."""
        return scores


class BoundedLink(Loss):
    """The weight is q·clip(exp(s)). Clipping rules out normalising, so an intercept does it."""

    log_lower: Array
    log_upper: Array

    def __call__(self, scores: Array, data: Any, mask: Array) -> Array:
        log_prior, offset = data
        scores = jnp.where(mask, scores + offset, 0)
        clipped = self.log_ratios(scores)
        weights = jnp.exp(jnp.where(mask, clipped + log_prior, -jnp.inf))
        return jnp.sum(weights * (scores - clipped + 1))

    def log_ratios(self, scores: Array) -> Array:
        """A score that is just at a bound still responds, which `clip` would count by half."""
        lower, upper = self.log_lower, self.log_upper
        return jnp.where(scores < lower, lower, jnp.where(scores > upper, upper, scores))


def entropy(weights: Array) -> Array:
    xp = weights.__array_namespace__()
    return 0 - (weights * xp.log(xp.where(weights > 0, weights, 1))).sum()


def divergence(weights: Array, prior: Array, log_ratio: Array) -> Array:
    """Σ w log(w/q), from terms that are each non-negative, so that a small one keeps its digits."""
    xp, near = weights.__array_namespace__(), abs(log_ratio) < 1
    excess = xp.where(near, prior * xp.expm1(xp.where(near, log_ratio, 0)), weights - prior)
    terms = weights * log_ratio - excess
    return xp.where(terms < 0, 0, terms).sum()
