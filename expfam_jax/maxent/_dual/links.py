"""The log-partition function A of maximum entropy, for one block of rows.

A row's score is s = λᵀ(f − t), with t the targets, and its data are (log q, an offset to s).
For plain equalities the dual is A alone, and its least value is minus the solution's divergence
from the prior q. Other distances from the prior put another convex function in the place of A:
a sum of qᵢG(sᵢ), where G(0) = 1 and the slope of G is the ratio of a weight to its prior.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind
from expfam_jax._rows.losses import Loss, Sums
from expfam_jax._special import softplus


class Distance(Loss):
    """The dual of a distance between the weights and the prior."""

    vanishes: ClassVar[bool] = True
    """Whether a weight can reach zero only in the limit."""

    def weights(self, scores: Array, log_prior: Array | float) -> Array:
        """Before any normalising."""
        return scores.__array_namespace__().exp(self.log_ratios(scores) + log_prior)

    def log_ratios(self, scores: Kind) -> Kind:
        """Of the weights to the prior, before any normalising."""
        raise NotImplementedError

    def farthest(self, least: Array) -> Array:
        """A bound on the distance of any weights, given the least logarithm of the prior."""
        return -least

    def sizes(self, weights: Array) -> Array:
        """The weights without any sign, to whiten under."""
        return weights


class Link(Distance):
    """A = log Σᵢ qᵢ exp(sᵢ), whose gradient makes each weight proportional to q·exp(s)."""

    normalised: ClassVar = True

    def __call__(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        log_prior, offset = data
        logits = jnp.where(mask, scores + offset + log_prior, -jnp.inf)
        limits = jnp.finfo(logits.dtype)  # they keep a block without weight finite
        peak = jax.lax.stop_gradient(jnp.max(logits, initial=limits.min))
        return peak + jnp.log(jnp.sum(jnp.exp(logits - peak)) + limits.tiny)

    def curvatures(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        """In the scores, ∇²A = diag(∇A) − ∇A∇Aᵀ."""
        return jax.grad(self)(scores, data, mask)

    @staticmethod
    def merge(a: Sums, b: Sums) -> Sums:
        """A over two blocks is the logaddexp of theirs; the rest is the chain rule."""
        shares = jax.nn.sigmoid(a.value - b.value), jax.nn.sigmoid(b.value - a.value)
        rest = jax.tree.map(lambda x, y: shares[0] * x + shares[1] * y, a[1:], b[1:])
        return Sums(jnp.logaddexp(a.value, b.value), *rest)

    def log_ratios(self, scores: Kind) -> Kind:
        return scores


class BoundedLink(Distance):
    """The weight is q·clip(exp(s)). Clipping rules out normalising, so an intercept does it."""

    log_lower: Array
    log_upper: Array

    def __call__(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        log_prior, offset = data
        scores = jnp.where(mask, scores + offset, 0)
        clipped = self.log_ratios(scores)
        weights = jnp.exp(jnp.where(mask, clipped + log_prior, -jnp.inf))
        return jnp.sum(weights * (scores - clipped + 1))

    def log_ratios(self, scores: Kind) -> Kind:
        return _clipped(scores, self.log_lower, self.log_upper)


class LinearLink(Distance):
    """The χ² distance. The weight is q·clip(1 + s), which without bounds may be negative."""

    lower: Array
    upper: Array
    vanishes: ClassVar = False

    def __call__(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        log_prior, offset = data
        scores = jnp.where(mask, scores + offset, 0)
        ratios = _clipped(1 + scores, self.lower, self.upper)
        each = 1 + ratios * scores - (ratios - 1) ** 2 / 2
        return jnp.sum(jnp.exp(jnp.where(mask, log_prior, -jnp.inf)) * each)

    def weights(self, scores: Array, log_prior: Array | float) -> Array:
        ratios = _clipped(1 + scores, self.lower, self.upper)
        return ratios * scores.__array_namespace__().exp(log_prior)

    def farthest(self, least: Array) -> Array:
        xp = least.__array_namespace__()
        upper = xp.minimum(self.upper, xp.exp(-least))
        return xp.where(self.lower < 0, xp.inf, upper * (1 - self.lower) / 2)

    def sizes(self, weights: Array) -> Array:
        return abs(weights)


class LogitLink(Distance):
    """Deville and Särndal's: the ratio is a logistic curve from `lower` to `upper`."""

    lower: Array
    upper: Array

    def __call__(self, scores: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
        log_prior, offset = data
        scores = jnp.where(mask, scores + offset, 0)
        rise = softplus(self._logits(scores)) - softplus(self._logits(0 * scores[:1]))
        each = 1 + self.lower * scores + (1 - self.lower) * (self.upper - 1) * rise
        return jnp.sum(jnp.exp(jnp.where(mask, log_prior, -jnp.inf)) * each)

    def log_ratios(self, scores: Kind) -> Kind:
        xp = scores.__array_namespace__()
        share = xp.exp(-xp.logaddexp(0, -self._logits(scores)))
        return xp.log(self.lower + (self.upper - self.lower) * share)

    def farthest(self, least: Array) -> Array:
        xp, below, above = least.__array_namespace__(), 1 - self.lower, self.upper - 1
        return below * above * xp.log((below + above) / xp.minimum(below, above))

    def _logits(self, scores: Array) -> Array:
        below, above = 1 - self.lower, self.upper - 1
        return (1 / below + 1 / above) * scores + scores.__array_namespace__().log(below / above)


def link_of(distance: str, bounds: Any) -> Distance:
    """`bounds` are None, or the least and the greatest ratio of a weight to its prior."""
    if distance == "linear":
        return LinearLink(*np.asarray((-np.inf, np.inf) if bounds is None else bounds))
    if bounds is None:
        return Link()
    if distance == "logit":
        return LogitLink(*np.asarray(bounds))
    with np.errstate(divide="ignore"):
        return BoundedLink(*np.log(bounds))


def _clipped(values: Kind, lower: Array, upper: Array) -> Kind:
    """A value that is just at a bound still responds, which `clip` would count by half."""
    xp = values.__array_namespace__()
    return xp.where(values < lower, lower, xp.where(values > upper, upper, values))


def entropy(weights: Kind) -> Kind:
    xp = weights.__array_namespace__()
    return 0 - (weights * xp.log(xp.where(weights > 0, weights, 1))).sum()


def divergence(weights: Array, prior: Array, log_ratio: Array) -> Array:
    """Σ w log(w/q), from terms that are each non-negative, so that a small one keeps its digits."""
    xp, near = weights.__array_namespace__(), abs(log_ratio) < 1
    excess = xp.where(near, prior * xp.expm1(xp.where(near, log_ratio, 0)), weights - prior)
    terms = weights * log_ratio - excess
    return xp.where(terms < 0, 0, terms).sum()
