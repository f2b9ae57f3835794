"""The multinomial family."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special import log_ratio, logsumexp, samplers
from expfam_jax._special.functions import binomial
from expfam_jax.families._catalogue import Definition, Family, Shape
from expfam_jax.families._catalogue.classes import ClassOdds, with_last
from expfam_jax.families._catalogue.odds import COUNT
from expfam_jax.families._fitting import Tally


class Multinomial(ClassOdds):
    """The count of each class in n = `total_count` draws from Categorical(`logits` or `probs`).

    η = logits[:-1] − logits[-1], φ = x[:-1], h = n! / Π xᵢ! and A = n log(1 + Σ exp ηᵢ). Draws are
    floats. Above 2²⁴ float32 rounds them, and x need only sum to n within that rounding.
    """

    total_count: Array
    _constraints: ClassVar = {"total_count": COUNT, **ClassOdds._constraints}
    _known: ClassVar = ("total_count",)
    _event_ndim: ClassVar = 1

    def __init__(self, total_count: Any, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(total_count=total_count, logits=logits, probs=probs)

    @property
    def event_shape(self) -> Shape:
        return (self._classes,)

    @classmethod
    def _shared_family(cls, classes: int) -> Family:
        if classes < 2:
            raise ValueError(f"`x` must have at least two classes on its last axis, not {classes}.")
        return Family._of(
            cls,
            log_partition=lambda eta, total_count: total_count * logsumexp(with_last(eta)),
            statistic=lambda x, total_count: x[:-1],
            init=np.zeros(classes - 1),
            log_base=lambda x, total_count: binomial.log_multinomial_coefficient(x, total_count),
            support=_in_support,
            inverse=lambda mu, total_count: log_ratio(mu, total_count - jnp.sum(mu)),
            event_shape=(classes,),
        )

    def _mean(self) -> Array:
        return self.total_count[..., None] * self._chances()

    def _variance(self) -> Array:
        return self._mean() * self._complements()

    def _sample(self, key: Array, shape: Shape) -> Array:
        """Each class in turn takes a binomial share of the trials that are left."""
        p = jnp.moveaxis(jax.lax.stop_gradient(self.probs), -1, 0)
        later = jax.lax.cumsum(p[1:], reverse=True)

        def take(left: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            key, own, others = inputs
            # Draw the smaller side, as the larger one may be rounded.
            both = own + others
            small = jnp.minimum(own, others) / jnp.where(both > 0, both, 1)
            few = samplers.binomial(key, left, small, 1 - small)
            many = left - few
            return jnp.where(own < others, many, few), jnp.where(own < others, few, many)

        n = jnp.broadcast_to(jax.lax.stop_gradient(self.total_count), shape)
        last, counts = jax.lax.scan(take, n, (jax.random.split(key, len(later)), p[:-1], later))
        return jnp.moveaxis(jnp.concatenate([counts, last[None]]), 0, -1)

    def _safe_point(self, x: Array) -> int:
        return 0

    def _log_prob(self, x: Array, supported: Array) -> Array:
        if self._probs is None:
            return binomial.multinomial_log_mass_of_logits(x, self.total_count, self.logits)
        return binomial.multinomial_log_mass_of_probs(x, self.total_count, self._probs)

    def _entropy(self) -> Array:
        return binomial.multinomial_entropy(self.total_count, self._chances())

    def _kl(self, other: Self) -> Array:
        return self.total_count * jnp.where(self.total_count > 0, self._trial_kl(other), 0)

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        x, n = jnp.broadcast_arrays(x, family._known["total_count"][..., None])
        peak = binomial.log_mass_of_deviances(
            jnp.moveaxis(x, -1, 0), n[..., 0], jnp.zeros((), x.dtype)
        )
        return Tally.of(weights, [x], n[..., 0], peak)

    def _unit_errors(self) -> dict[str, Array]:
        return {"logits": self._trial_errors() / jnp.sqrt(self.total_count)[..., None]}


def _in_support(x: Array, total_count: Array) -> Array:
    rounding = jnp.finfo(x.dtype).eps * total_count
    slack = jnp.where(rounding > 2, len(x) * rounding, 0)  # only once whole numbers are rounded
    return jnp.all(COUNT.holds(x)) & (abs(jnp.sum(x) - total_count) <= slack)
