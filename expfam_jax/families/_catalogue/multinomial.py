"""The categorical and multinomial families: the class of one draw, and the counts of many."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, is_traced, readable, require_finite
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._special import across, log1p, log_or_minus_inf, log_ratio, logsumexp, samplers
from expfam_jax._special.functions import binomial, logistic
from expfam_jax._special.functions.logistic import entries, log_softmax_at, softmax_entropy, x_log_x
from expfam_jax.families._base import mix
from expfam_jax.families._base.parameters import of_unit_size
from expfam_jax.families._catalogue import Constraint, Definition, Family
from expfam_jax.families._catalogue.odds import COUNT, LogitsOrProbs
from expfam_jax.families._fitting import Mean, Tally, found
from expfam_jax.families._scalar import charts
from expfam_jax.families._scalar.tails import Tails, of_points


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
        super()._assign(**arguments | {"probs": of_unit_size(arguments.get("probs"), 1)})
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

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        chances, limits = jnp.exp(logistic.log_softmax(with_last(eta))), jnp.finfo(eta.dtype)
        p, last = jnp.maximum(chances[..., :-1], limits.tiny), chances[..., -1:]
        # The last class is seen only in the vector's sum, whose rounding must not be magnified.
        last = jnp.maximum(last, 2 * limits.eps * logistic.total(p * (1 - p)) + limits.tiny)
        trials = jnp.maximum(family._known.get("total_count", 1), 1)[..., None]
        return (vector / p + logistic.total(vector) / last) / trials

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


class Categorical(ClassOdds):
    """The distribution on {0, ..., K − 1} with chances softmax(`logits`), or else `probs`.

    η = logits[:-1] − logits[-1], φ = the indicators of all classes but the last, h = 1 and
    A = log(1 + Σ exp ηᵢ). A logit of −inf or a chance of 0 rules its class out; such a member has
    no finite η. `probs` must sum to 1 within 1e-4, and are read as shares of their sum.

    `fit`, `fit_with_errors` and `summarize` take `num_classes`. It defaults to the largest label
    plus one, and is required if x is traced. The fitted logits are the logs of the classes' shares,
    so −inf for a class that never occurs.
    """

    _discrete: ClassVar = True

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls, classes: int) -> Family:
        return Family._of(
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
        return jnp.sum(self._chances() * self._values(), axis=-1)

    def _variance(self) -> Array:
        return jnp.sum(self._chances() * (self._values() - self._mean()[..., None]) ** 2, axis=-1)

    def _likeliest(self) -> Array:
        return jnp.argmax(self.logits, axis=-1).astype(self.logits.dtype)

    def _tails(self) -> Tails:
        return of_points(jnp.arange(self.logits.shape[-1], dtype=self.logits.dtype), self.logits)

    def _chart(self) -> charts.Chart:
        return charts.ClassChart(self.logits)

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

    def _values(self) -> Array:
        return jnp.arange(self._classes, dtype=self._dtype())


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
