"""The geometric and negative binomial families, which wait for one outcome or for many."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special import log1p, log_ratio, samplers, small_rise
from expfam_jax._special.functions import logistic, negative_binomial
from expfam_jax._special.functions.beta import log_beta
from expfam_jax._special.functions.binomial import excess_log
from expfam_jax._special.functions.incomplete import beta_tails
from expfam_jax._special.functions.normal_tails import log_complement
from expfam_jax.families._catalogue import POSITIVE, REAL, Constraint, Definition, Family, Shape
from expfam_jax.families._catalogue.odds import COUNT, Odds, finite_logits
from expfam_jax.families._fitting import Mean, Tally, found
from expfam_jax.families._scalar import charts
from expfam_jax.families._scalar.tails import Tails, of_counts

_POSITIVE_PROBS = Constraint("lie in (0, 1]", lambda v: POSITIVE.holds(v) & (v <= 1))


class Geometric(Odds):
    """The failures before the first success, which has log odds `logits` or chance p = `probs`.

    So x starts at 0, where SciPy's `geom` starts at 1. η = log(1 − p), φ = x, h = 1 and
    A = −log(1 − exp η). `probs` may be 1; such a member has no finite η. Draws are floats.
    """

    _constraints: ClassVar = {"logits": REAL, "probs": _POSITIVE_PROBS}
    _discrete: ClassVar = True

    def __init__(self, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: log_geometric_sum(eta[0]),
            statistic=lambda x: x,
            init=[-1.0],
            support=COUNT.holds,
            domain=lambda eta: eta[0] < 0,
            inverse=lambda mu: jnp.where(
                mu > 0, -log1p(logistic.quotient(jnp.ones_like(mu), mu)), jnp.nan
            ),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._from_logits(-log_geometric_sum(eta[..., 0]) - eta[..., 0])

    def _natural(self) -> Array:
        return self._log_chances()[1][..., None]

    def _mean(self) -> Array:
        if self._probs is None:
            return jnp.exp(-self.logits)
        return logistic.quotient(1 - self._probs, self._probs)

    def _variance(self) -> Array:
        return self._mean() * (1 + self._mean())

    def _likeliest(self) -> Array:
        return jnp.zeros_like(self.logits)

    def _tails(self) -> Tails:
        sure = self.logits == jnp.inf
        log_q = jnp.where(sure, -1, self._log_chances()[1])
        inner = lambda k: (log_complement((k + 1) * log_q), (k + 1) * log_q)  # noqa: E731
        return of_counts(inner, self._mean(), self._std(), 0, jnp.where(sure, 0, jnp.inf))

    def _chart(self) -> charts.Chart:
        return charts.exponential(finite_logits(self._log_chances()[1]))

    def _sample(self, key: Array, shape: Shape) -> Array:
        rate = jax.lax.stop_gradient(abs(self._log_chances()[1]))
        return jnp.floor(samplers.exponential(key, shape, rate.dtype) / rate)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        log_p, log_q = self._log_chances()
        return log_p + x * jnp.where(x > 0, log_q, 0)

    def _entropy(self) -> Array:
        if self._probs is None:
            # Below the floor it is 1 − logits to rounding, while p would underflow.
            low = self.logits < _FLOOR
            a = jnp.where(low, 0, self.logits)
            return jnp.where(low, 1 - self.logits, logistic.logistic_entropy(a) * (1 + jnp.exp(-a)))
        log_p, log_q = self._log_chances()
        return (
            0
            - log_p
            - (1 - self._probs) * logistic.quotient(logistic.finite_part(log_q), self._probs)
        )

    def _kl(self, other: Self) -> Array:
        """That of one trial, times the mean number of trials."""
        if self._probs is not None or other._probs is not None:
            return self._trial_kl(other, 1 + self._mean())
        shift = self._below_floor(other)
        a, b = self.logits - shift, other.logits - shift
        return logistic.logistic_kl(finite_logits(a), b, 1 + jnp.exp(-a))

    def _below_floor(self, other: Self) -> Array:
        """How far both logits are below it. There η underflows, and only their gap matters."""
        top = jax.lax.stop_gradient(jnp.maximum(self.logits, other.logits))
        return jnp.where(top < _FLOOR, top - _FLOOR, 0)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        shift = self._below_floor(other)
        p, q = (self._with_logits(d.logits - shift) for d in (self, other))
        member, outside = Odds._mixed(p, q, weight)
        return self._with_logits(member.logits + shift), outside

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        mean = blocks[0].value
        return cls._from_logits(-jnp.log(mean)), found(mean > 0)

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        failures = Mean.of(weights, x[..., None])
        return Tally.of_sequence(Mean.plain(jnp.ones_like(failures.value)), failures)

    def _unit_errors(self) -> dict[str, Array]:
        return {"logits": jnp.sqrt(1 + jnp.exp(self.logits))}


_FLOOR = -36.0


@jax.custom_jvp
def log_geometric_sum(eta: Array) -> Array:
    return log1p(_mean_count(eta))


@jax.custom_jvp
def _mean_count(eta: Array) -> Array:
    return 1 / jnp.expm1(-eta)


log_geometric_sum.defjvps(lambda t, _, eta: t * _mean_count(eta))
_mean_count.defjvps(lambda t, mean, _: t * mean * (1 + mean))


_PROBS = Constraint("lie in [0, 1)", lambda v: (v >= 0) & (v < 1))


class NegativeBinomial(Odds):
    """The successes before failure r = `total_count`, at log odds `logits` or chance p = `probs`.

    r is any positive number, and the mean is r exp(logits), as in NumPyro. SciPy's `nbinom` takes
    1 − p. η = log p, φ = x, h = Γ(x + r) / (Γ(r) x!) and A = −r log(1 − exp η). `probs` may be 0;
    such a member has no finite η. Draws are floats.
    """

    total_count: Array
    _constraints: ClassVar = {"total_count": POSITIVE, "logits": REAL, "probs": _PROBS}
    _known: ClassVar = ("total_count",)
    _discrete: ClassVar = True

    def __init__(self, total_count: Any, logits: Any = None, *, probs: Any = None) -> None:
        self._assign(total_count=total_count, logits=logits, probs=probs)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta, total_count: total_count * log_geometric_sum(eta[0]),
            statistic=lambda x, total_count: x,
            init=[-1.0],
            log_base=_log_base,
            support=lambda x, total_count: COUNT.holds(x),
            domain=lambda eta, total_count: eta[0] < 0,
            inverse=lambda mu, total_count: jnp.where(mu > 0, -log1p(total_count / mu), jnp.nan),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._from_logits(eta[..., 0] + log_geometric_sum(eta[..., 0]), **family._known)

    def _natural(self) -> Array:
        return self._log_chances()[0][..., None]

    def _odds(self) -> Array:
        return jnp.exp(self.logits) if self._probs is None else self._probs / (1 - self._probs)

    def _mean(self) -> Array:
        return self.total_count * self._odds()

    def _variance(self) -> Array:
        return self._mean() * (1 + self._odds())

    def _likeliest(self) -> Array:
        return jnp.floor(jnp.maximum(self.total_count - 1, 0) * jnp.exp(self.logits))

    def _tails(self) -> Tails:
        some = self.probs > 0
        p, q = (jnp.where(some, chance, 0.5) for chance in self._chances())
        inner = lambda k: beta_tails(self.total_count, k + 1, q, p)  # noqa: E731
        return of_counts(inner, self._mean(), self._std(), 0, jnp.where(some, jnp.inf, 0))

    def _chart(self) -> charts.Chart:
        def rise(c: Array, t: Array) -> Array:
            above, below = c + self.total_count, c + 1
            slope = finite_logits(self._log_chances()[0]) + log_ratio(above, below)
            return t * slope + charts.factorial_bend(above, t) - charts.factorial_bend(below, t)

        return charts.Chart(rise, self._likeliest())

    def _sample(self, key: Array, shape: Shape) -> Array:
        rate_key, key = jax.random.split(key)
        count = jax.lax.stop_gradient(self.total_count)
        draw, boost = samplers.gamma_factors(rate_key, count, shape)
        return samplers.poisson(key, draw * jnp.exp(boost) * self._odds())

    def _log_prob(self, x: Array, supported: Array) -> Array:
        if self._probs is None:
            return negative_binomial.log_mass_of_logits(x, self.total_count, self.logits)
        return negative_binomial.log_mass_of_probs(x, self.total_count, self._probs)

    def _entropy(self) -> Array:
        certain = self.logits == -jnp.inf
        value = negative_binomial.entropy(self.total_count, jnp.where(certain, 0, self.logits))
        return jnp.where(certain, 0, value)

    def _kl(self, other: Self) -> Array:
        """That of one trial, times the mean number of trials."""
        if self._probs is not None or other._probs is not None:
            return self._trial_kl(other, self.total_count + self._mean())
        ours, theirs = (Geometric._from_logits(-d.logits) for d in (self, other))
        return self.total_count * ours._kl(theirs)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        ours, theirs = (Geometric._from_logits(-d.logits) for d in (self, other))
        member, outside = ours._mixed(theirs, weight)
        return self._with_logits(-member.logits), outside

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        mean = blocks[0].value
        logits = log_ratio(mean, family._known["total_count"])
        return cls._from_logits(logits, **family._known), found(mean > 0)

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally:
        total_count = family._known["total_count"]
        peak = small_rise(total_count, x) - excess_log(x)
        return Tally.of(weights, [x[..., None], total_count[..., None]], x + total_count, peak)

    def _unit_errors(self) -> dict[str, Array]:
        return {"logits": jnp.sqrt((1 + jnp.exp(-self.logits)) / self.total_count)}


def _log_base(x: Array, total_count: Array) -> Array:
    n, r = jnp.where(x > 0, x, 1), total_count
    value = -log_beta(jnp.where(n > r, n, r), jnp.where(n > r, r, n)[None]) - jnp.log(n)
    return jnp.where(x > 0, value, 0)
