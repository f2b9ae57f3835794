"""The Bernoulli and binomial families: the successes in one trial, and in many."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import log_or_minus_inf, log_ratio, samplers, softplus
from expfam_jax._special.functions import binomial
from expfam_jax._special.functions.incomplete import beta_tails
from expfam_jax._special.functions.logistic import finite_part, logistic_entropy
from expfam_jax.families._catalogue import Definition, Family, Shape
from expfam_jax.families._catalogue.odds import COUNT, Odds, finite_logits
from expfam_jax.families._fitting import Mean, Tally, found
from expfam_jax.families._scalar import charts
from expfam_jax.families._scalar.tails import Tails, of_counts, of_points


class Bernoulli(Odds):
    """The distribution on {0, 1} with log odds `logits`, or else the chance `probs` of a 1.

    η = logits, φ = x, h = 1 and A = log(1 + exp η). `probs` may be 0 or 1; such a member has no
    finite η. Draws are floats.
    """

    _discrete: ClassVar = True

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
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

    def _likeliest(self) -> Array:
        return (self.logits > 0).astype(self.logits.dtype)

    def _tails(self) -> Tails:
        logs = jnp.stack(self._log_chances()[::-1], axis=-1)
        return of_points(jnp.arange(2, dtype=logs.dtype), logs)

    def _chart(self) -> charts.Chart:
        return charts.ClassChart(jnp.stack(self._log_chances()[::-1], axis=-1))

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


class Binomial(Odds):
    """The successes in n = `total_count` trials, each with log odds `logits` or chance `probs`.

    η = logits, φ = x, h = n! / (x! (n − x)!) and A = n log(1 + exp η). `probs` may be 0 or 1; such
    a member has no finite η. Draws are floats, so float32 rounds those above 2²⁴.
    """

    total_count: Array
    _constraints: ClassVar = {"total_count": COUNT, **Odds._constraints}
    _known: ClassVar = ("total_count",)
    _discrete: ClassVar = True

    def __init__(self, total_count: Any, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(total_count=total_count, logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta, total_count: total_count * softplus(eta[0]),
            statistic=lambda x, total_count: x,
            init=[0.0],
            log_base=lambda x, total_count: binomial.log_multinomial_coefficient(
                jnp.stack([x, total_count - x]), total_count
            ),
            support=lambda x, total_count: COUNT.holds(x) & (x <= total_count),
            inverse=lambda mu, total_count: log_ratio(mu, total_count - mu),
        )

    def _mean(self) -> Array:
        return self.total_count * self.probs

    def _variance(self) -> Array:
        p, q = self._chances()
        return self.total_count * p * q

    def _likeliest(self) -> Array:
        return jnp.minimum(jnp.floor((self.total_count + 1) * self.probs), self.total_count)

    def _tails(self) -> Tails:
        n, (p, q) = self.total_count, self._chances()
        low, high = jnp.where(q > 0, 0, n), jnp.where(p > 0, n, 0)
        p, q = (jnp.where(low < high, chance, 0.5) for chance in (p, q))
        inner = lambda k: beta_tails(jnp.maximum(n - k, 1), k + 1, q, p)  # noqa: E731
        return of_counts(inner, self._mean(), self._std(), low, high)

    def _chart(self) -> charts.Chart:
        def rise(c: Array, t: Array) -> Array:
            done, left = c + 1, self.total_count - c + 1
            slope = finite_logits(self.logits) + log_ratio(left, done)
            return t * slope - charts.factorial_bend(done, t) - charts.factorial_bend(left, -t)

        return charts.Chart(rise, self._likeliest())

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.binomial(key, self.total_count, *self._chances(), shape)

    def _safe_point(self, x: Array) -> int:
        return 0

    def _log_prob(self, x: Array, supported: Array) -> Array:
        if self._probs is None:
            return binomial.binomial_log_mass_of_logits(x, self.total_count, self.logits)
        return binomial.binomial_log_mass_of_probs(x, self.total_count, self._probs)

    def _entropy(self) -> Array:
        return binomial.binomial_entropy(self.total_count, *self._chances())

    def _kl(self, other: Self) -> Array:
        return self._trial_kl(other, self.total_count)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> tuple[Mean, Mean]:
        x, failures = jnp.broadcast_arrays(x, family._known["total_count"] - x)
        return Mean.of(weights, x), Mean.of(weights, failures)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        successes, failures = (block.value for block in blocks)
        member = cls._from_logits(log_ratio(successes, failures), **family._known)
        return member, found((successes > 0) & (failures > 0))

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        x, n = jnp.broadcast_arrays(x, family._known["total_count"])
        peak = jnp.where(
            (x == 0) | (x == n),
            0,
            binomial.excess_log(n) - binomial.excess_log(x) - binomial.excess_log(n - x),
        )
        return Tally.of(weights, [x[..., None], (n - x)[..., None]], n, peak)
