"""The Conway–Maxwell–Poisson family, whose A is a sum over the counts that matter."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import is_traced, readable, require
from expfam_jax._special import lgamma, samplers
from expfam_jax._special.functions.differences import deviance
from expfam_jax._special.functions.gamma import stirling_divergence
from expfam_jax._special.samplers.rejection import first_accepted
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._catalogue.odds import COUNT
from expfam_jax.families._scalar import charts, sums
from expfam_jax.families._scalar.tails import Tails


class ConwayMaxwellPoisson(Distribution):
    """Counts with mass proportional to rateˣ / (x!)^decay. Draws are floats.

    A `decay` of 1 is the Poisson distribution; more is less spread out, and less is more.
    η = (log rate, −decay), φ = (x, log x!) and h = 1. The mode is rate^(1/decay) rounded down, and
    must be below 1e12, or 1e6 in float32.
    """

    rate: Array
    decay: Array
    _constraints: ClassVar = {"rate": POSITIVE, "decay": POSITIVE}
    _discrete: ClassVar = True
    _exact_domain: ClassVar = False
    _domain_cure: ClassVar = "Counts that vary more than geometric ones need NegativeBinomial."

    def __init__(self, rate: Any, decay: Any) -> None:
        self._assign(rate=rate, decay=decay)
        if not is_traced(self) and not is_traced(valid := self._valid()):
            must = "give a mode, rate ** (1 / decay), below 1e12, or 1e6 in float32"
            require("rate", readable(valid), must, self.rate)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: _Terms(eta[0], -eta[1]).log_partition(),
            statistic=lambda x: jnp.stack([x, jnp.where(x > 1, lgamma(x + 1), 0)]),
            init=[0.0, -1.0],
            support=COUNT.holds,
            domain=lambda eta: _is_countable(eta[0], -eta[1]),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(rate=jnp.exp(eta[..., 0]), decay=-eta[..., 1])

    def _natural(self) -> Array:
        return jnp.stack([jnp.log(self.rate), -self.decay], axis=-1)

    def _valid(self) -> Array:
        return super()._valid() & _is_countable(jnp.log(self.rate), self.decay)

    def _terms(self) -> "_Terms":
        return _Terms(jnp.log(self.rate), self.decay)

    def _mean(self) -> Array:
        terms = self._terms()
        return terms.mode + terms.mean(terms.x - terms.mode)

    def _variance(self) -> Array:
        terms = self._terms()
        return terms.mean((terms.x - terms.mean(terms.x)) ** 2)

    def _likeliest(self) -> Array:
        return self._terms().mode

    def _tails(self) -> Tails:
        terms = self._terms()
        bulk = sums.Bulk(0 * terms.mode, terms.mode + jnp.inf, terms.first, terms.last, terms.mode)
        return sums.tails(lambda x: terms.logit(x) - terms.log_total, bulk)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        terms = self._terms()
        return terms.logit(x) - terms.log_total

    def _entropy(self) -> Array:
        terms = self._terms()
        return terms.log_total - terms.mean(terms.logit(terms.x))

    def _unit_errors(self) -> dict[str, Array]:
        """By regressing log x! on x, since for large counts the two are nearly collinear."""
        terms = self._terms()
        tangent = lgamma(terms.mode + 1, 1)
        bend = -_logit(terms.x, tangent, jnp.ones_like(tangent), terms.mode)
        x, bend = (v - terms.mean(v) for v in (terms.x - terms.mode, bend))
        spread = terms.mean(x * x)
        slope = terms.mean(x * bend) / spread
        decay = terms.mean((bend - slope * x) ** 2) ** -0.5
        return {
            "rate": self.rate * jnp.hypot(spread**-0.5, (tangent + slope) * decay),
            "decay": decay,
        }

    def _chart(self) -> charts.Chart:
        log_rate = jnp.log(self.rate)
        return charts.Chart(lambda c, t: _logit(c + t, log_rate, self.decay, c), self._likeliest())

    def _sample(self, key: Array, shape: Shape) -> Array:
        """By Devroye's (1987) envelope for a log-concave mass."""

        def propose(key: Array, *given: Array) -> tuple[Array, Array]:
            log_rate, decay, mode, total = given
            part, place, side, height = (
                samplers.uniform(key, mode.shape, mode.dtype, i) for i in range(4)
            )
            width = 1 + 0.5 / total
            flat = part * (1 + width) < width
            away = total * jnp.where(flat, place * width, width - jnp.log(place))
            x = mode + jnp.where(side < 0.5, -1, 1) * jnp.round(away)
            return x, jnp.log(height * jnp.where(flat, 1, place)) <= _logit(
                x, log_rate, decay, mode
            )

        valid = self._valid()
        terms = jax.tree.map(lambda a: jnp.where(valid, jax.lax.stop_gradient(a), 1), self)._terms()
        given = terms.log_rate, terms.decay, terms.mode, jnp.exp(terms.log_total)
        return first_accepted(key, propose, *given, shape=shape)


class _Terms:
    """The counts along a first axis, measured from the mode so that nothing large cancels."""

    def __init__(self, log_rate: Array, decay: Array) -> None:
        self.log_rate, self.decay = log_rate, decay
        fixed = jax.lax.stop_gradient((log_rate, decay))
        self.mode = jnp.floor(jnp.exp(fixed[0] / fixed[1]))
        sides = jnp.stack([-jnp.ones_like(decay), jnp.ones_like(decay)])
        level = -sums.DROP - 10
        self.first, self.last = sums.reach(
            lambda k: _logit(k, *fixed, self.mode) > level, self.mode, sides
        )
        self.last += 4  # for the moments of log x!, when nearly all the mass is at zero
        self.x, weights = sums.place(self.first, self.last)
        weights *= jnp.exp(self.logit(self.x))
        rest = jnp.sum(jnp.where(self.x == self.mode, 0, weights), axis=0)
        self.log_total = jnp.log1p(rest + (jnp.sum(weights * (self.x == self.mode), axis=0) - 1))
        self.weights = weights / weights.sum(axis=0)

    def logit(self, x: Array) -> Array:
        return _logit(x, self.log_rate, self.decay, self.mode)

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.weights * values, axis=0)

    def log_partition(self) -> Array:
        at_mode = self.mode * self.log_rate - self.decay * jnp.where(
            self.mode > 1, lgamma(self.mode + 1), 0
        )
        return at_mode + self.log_total


def _logit(x: Array, log_rate: Array, decay: Array, mode: Array) -> Array:
    """With log x! as its tangent at the mode plus its Bregman divergence from there."""
    a, b = jnp.broadcast_arrays(jnp.maximum(x, 0) + 1, mode + 1)
    divergence = stirling_divergence(a, b) + deviance(a, b, b - a)
    return jnp.where(
        x < 0, -jnp.inf, (a - b) * (log_rate - decay * lgamma(mode + 1, 1)) - decay * divergence
    )


def _is_countable(log_rate: Array, decay: Array) -> Array:
    return (decay > 0) & (log_rate < decay * (27.63 if decay.dtype.itemsize == 8 else 13.81))
