"""The law with mass pᵏ/(kL) on k = 1, 2, ..., where L = −log(1 − p)."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.differences import expm1_gap, log1p_gap
from expfam_jax._special.functions.elementary import is_double, log1p, polynomial
from expfam_jax._special.functions.exponents import exp_gap
from expfam_jax._special.functions.gamma_ratios import EULER
from expfam_jax._special.functions.logistic import quotient

# Σ pᵏ log(k)/k − ½(γ + log s)² in powers of s = −log p: π²/12 + γ₁, then −ζ′(1 − j)(−1)ʲ/j!.
_NEAR_ONE = (
    0.7496511879404365, -0.9189385332046728, 0.08271057185022547, -0.0050747428430655455,
    -0.0002241073482405959, 6.653176208557187e-05, 7.958138613869933e-07, -1.1705871316499875e-06,
    1.807149504363196e-08, 2.2917113055561747e-08, -8.62584137948791e-10, -4.742345663515205e-10,
    2.662409578583173e-11, 1.0160650714618297e-11, -7.312585836114311e-13, -2.2303543747664368e-13,
    1.9133170334866462e-14, 4.984785856475526e-15, -4.886695897374841e-16, -1.1297428506389942e-16,
)  # fmt: skip


class LogSeries(NamedTuple):
    """p, q = 1 − p, log p and L = −log q, each to its own relative accuracy."""

    p: Array
    q: Array
    log_p: Array
    total: Array

    @classmethod
    def from_log(cls, log_p: Array) -> Self:
        p, q = jnp.exp(log_p), -jnp.expm1(log_p)
        rare = p < 0.5
        log_q = jnp.where(rare, log1p(-jnp.where(rare, p, 0)), jnp.log(q))
        return cls(p, jnp.where(rare, 1 - p, q), log_p, -log_q)

    def first_and_rest(self) -> tuple[Array, Array]:
        """P(k = 1) and P(k > 1)."""
        small = self.total < 0.5
        rest = -_growth(-jnp.where(small, self.total, 0))
        first = self.p / jnp.where(small, 1, self.total)
        return jnp.where(small, 1 - rest, first), jnp.where(small, rest, 1 - first)

    def surprise(self) -> Array:
        """−log P(k = 1)."""
        first, rest = self.first_and_rest()
        return log1p(rest / first)

    def excess(self) -> Array:
        """The mean less 1."""
        small = self.total < 0.5
        series = _growth(jnp.where(small, self.total, 0))
        return jnp.where(small, series, self.first_and_rest()[0] * _trials(self.q, self.total) - 1)

    def variance(self) -> Array:
        first, rest = self.first_and_rest()
        trials = _trials(self.q, self.total)
        return (first * trials) * (rest * trials)

    def entropy(self) -> Array:
        s, (first, _) = -self.log_p, self.first_and_rest()
        low = s > 1.25
        direct = [math.log(k) / k for k in range(2, 29 if is_double(s) else 14)]
        by_counts = first * self.p * polynomial(direct, self.p)
        near, total = jnp.where(low, 1, s), jnp.where(low, 1, self.total)
        regular = polynomial(_NEAR_ONE if is_double(s) else _NEAR_ONE[:9], near)
        by_zeta = (0.5 * (EULER + jnp.log(near)) ** 2 + regular) / total
        return s * self.excess() + self.surprise() + jnp.where(low, by_counts, by_zeta)

    def kl(self, other: Self, logit_step: Array) -> Array:
        """The logit's step must keep its relative accuracy, and passes it on to the others."""
        close = abs(logit_step) < 1
        growth = jnp.expm1(jnp.where(close, logit_step, 0))
        step = log1p(self.q * growth / (1 + self.p * growth))
        step = jnp.where(close, step, other.log_p - self.log_p)
        rise = jnp.where(close, log1p(self.p * growth), other.total - self.total)
        far = (other.surprise() - self.surprise()) - step * self.excess()

        # The divergence of L in log p, which is a geometric law's, and that of the log around it.
        middle = (self.p >= 0.1) & (abs(rise) < 0.5 * self.total)
        total, rise = jnp.where(middle, self.total, 1), jnp.where(middle, rise, 0)
        gap = exp_gap(jnp.where(abs(step) < 10, step, 0))
        trials = _trials(self.q, self.total)
        geometric = exp_gap(-rise) + self.p * jnp.where(middle, gap, 0) * trials
        by_total = geometric / total - log1p_gap(rise / total)

        # At small p those two cancel, so L/p takes the place of L.
        rare = (self.p < 0.1) & (abs(step) < 0.5)
        by_series = _rare_kl(jnp.where(rare, self.p, 0), jnp.where(rare, step, 0))
        return jnp.where(rare, by_series, jnp.where(middle, by_total, far))


def logits_for_excess(excess: Array) -> Array:
    """The log odds at which the mean is 1 + excess."""
    target = log1p(excess)

    def newton(_: int, total: Array) -> Array:  # on the log of the mean, which is convex in L
        member = LogSeries(-jnp.expm1(-total), jnp.exp(-total), -total, total)
        first, rest = member.first_and_rest()
        return total - (total - member.surprise() - target) * quotient(total * first, rest)

    # Newton's steps converge in the derivatives too, so the start needs none.
    total = jax.lax.fori_loop(0, 4, newton, jax.lax.stop_gradient(target + log1p(target)))
    return jnp.log(total) + target


@jax.custom_jvp
def _trials(q: Array, total: Array) -> Array:
    """1/q, differentiated as exp(total), since 1/q² might overflow."""
    return 1 / q


_trials.defjvps(None, lambda t, value, q, total: t * value)


def _growth(x: Array) -> Array:
    """(exp(x) − 1)/x − 1 for |x| ≤ 1/2."""
    return x * polynomial([1 / math.factorial(n) for n in range(2, 16 if is_double(x) else 9)], x)


def _rare_kl(p: Array, step: Array) -> Array:
    """From the divided differences of R = L/p = Σ pʲ/(j + 1), for a step in log p."""
    gap = expm1_gap(step)
    moved = p * (step + gap)
    value = slope = curve = jnp.zeros_like(p)
    for j in range(23 if is_double(p) else 11, 0, -1):
        value, slope, curve = value * p + 1 / j, slope * p + value, curve * (p + moved) + slope
    bend = (curve * moved * moved + slope * p * gap) / value
    return bend - log1p_gap(bend + slope * p * step / value)
