"""A scalar density as seen from a point c of its support, for the work on an interval.

Far from the peak a log density is large, and beside an offset x itself is coarse. So a point is
given by its offset t from c, and the density by its rise from there. Neither has large terms that
cancel. t is a step in x, in log x or in the logit, whichever leaves the density smooth at the ends.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._special import log1p, log_ratio, product_difference, split_log
from expfam_jax._special.functions.differences import deviance
from expfam_jax._special.functions.exponents import exp_gap
from expfam_jax._special.functions.gamma import stirling_remainder

Rise = Callable[[Array, Array], Array]
"""Given c and t, the log density of t less that at t = 0. For counts, it is smooth between them."""


class Chart:
    """t = x − c. `centre` is near the peak of the density of t, and at any kink."""

    ends: ClassVar = -np.inf, np.inf
    classes = 0
    """If there are so many counts, whose masses follow no curve."""

    def __init__(self, rise: Rise, centre: Any) -> None:
        self.rise, self.centre = rise, centre

    def peak(self, low: Array, high: Array) -> Array:
        """The point between these from which the density falls both ways. It moves with them."""
        return clipped(self.centre, low, high)

    def offset(self, x: Array, c: Array) -> Array:
        """t, which is infinite at and beyond the ends."""
        below, above = x <= self.ends[0], x >= self.ends[1]
        t = self._offset(jnp.where(below | above, c, x), c)
        return jnp.where(below, -np.inf, jnp.where(above, np.inf, t))

    def _offset(self, x: Array, c: Array) -> Array:
        return x - c

    def point(self, c: Array, t: Array) -> Array:
        return c + self.step(c, t)

    def step(self, c: Array, t: Array) -> Array:
        """x − c."""
        return t

    def stretch(self, c: Array, t: Array) -> Array:
        """log dx/dt."""
        return jnp.zeros_like(t)


class LogChart(Chart):
    """t = log(x/c)."""

    ends: ClassVar = 0, np.inf

    def __init__(self, rise: Rise, centre: Array) -> None:
        limits, centre = jnp.finfo(centre.dtype), lax.stop_gradient(centre)
        super().__init__(rise, jnp.clip(centre, 1e3 * limits.tiny, 1e-3 * limits.max))

    def _offset(self, x: Array, c: Array) -> Array:
        return log_ratio(x, c)

    def point(self, c: Array, t: Array) -> Array:
        half = jnp.exp(t / 2)
        return jnp.where(abs(t) < 0.5, c + self.step(c, jnp.clip(t, -1, 1)), c * half * half)

    def step(self, c: Array, t: Array) -> Array:
        return c * jnp.expm1(t / 2) * (jnp.exp(t / 2) + 1)

    def stretch(self, c: Array, t: Array) -> Array:
        return jnp.log(c) + t


class BetaChart(Chart):
    """t = logit x − logit c."""

    ends: ClassVar = 0, 1

    def __init__(self, a: Array, b: Array) -> None:
        def rise(c: Array, t: Array) -> Array:
            d, near = 1 - c, abs(t) < 1
            u = jnp.where(near, t, 0)
            bend = log1p(d * exp_gap(-c * u) + c * exp_gap(d * u))
            slope = product_difference(a, d, b, c) + a * lax.stop_gradient((1 - abs(d)) - c)
            far = -a * _log_mix(d, c, -t) - b * _log_mix(c, d, t)
            return jnp.where(near, slope * u - (a + b) * bend, far)

        limits, centre = jnp.finfo(a.dtype), lax.stop_gradient(1 / (1 + b / a))
        super().__init__(rise, jnp.clip(centre, 1e3 * limits.tiny, 1 - limits.eps))

    def _offset(self, x: Array, c: Array) -> Array:
        share = (c - x) / (1 - c)
        near = abs(share) < 0.5
        fall = jnp.where(near, log1p(jnp.where(near, share, 0)), log_ratio(1 - x, 1 - c))
        return log_ratio(x, c) - fall

    def point(self, c: Array, t: Array) -> Array:
        return jnp.where(abs(t) < 0.5, c + self.step(c, t), c * jnp.exp(-_log_mix(1 - c, c, -t)))

    def step(self, c: Array, t: Array) -> Array:
        return c * jnp.expm1(-_log_mix(1 - c, c, -t))

    def stretch(self, c: Array, t: Array) -> Array:
        return jnp.log(c) + log1p(-c) - _log_mix(1 - c, c, -t) - _log_mix(c, 1 - c, t)


class VonMisesChart(Chart):
    def __init__(self, loc: Array, concentration: Array) -> None:
        def rise(c: Array, t: Array) -> Array:
            return -2 * concentration * jnp.sin(c - loc + t / 2) * jnp.sin(t / 2)

        super().__init__(rise, loc)

    def peak(self, low: Array, high: Array) -> Array:
        turns = jnp.round(((low + high) / 2 - self.centre) / (2 * np.pi))
        return clipped(self.centre + 2 * np.pi * turns, low, high)


class ClassChart(Chart):
    def __init__(self, logits: Array) -> None:
        self.logits, self.classes = logits, logits.shape[-1]
        rows = jnp.arange(logits[..., 0].size).reshape(logits.shape[:-1])

        def at(k: Array) -> Array:
            return logits.reshape(-1, self.classes)[rows, k.astype(int)]

        super().__init__(lambda c, t: at(c + t) - jnp.nan_to_num(at(c)), None)

    def peak(self, low: Array, high: Array) -> Array:
        k = jnp.arange(self.classes, dtype=low.dtype)
        inside = (k >= low[..., None]) & (k <= high[..., None])
        return jnp.argmax(jnp.where(inside, self.logits, -np.inf), axis=-1).astype(low.dtype)


class PlainChart(Chart):
    """Of a density that has no formula for its rise, and whose peak is unknown."""

    def __init__(self, density: Callable[[Array], Array], safe: Any) -> None:
        def rise(c: Array, t: Array) -> Array:
            here = density(c)
            return density(c + t) - jnp.where(here > -np.inf, here, 0)

        super().__init__(rise, safe)
        self.density = density

    def peak(self, low: Array, high: Array) -> Array:
        first, last = self.density(lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(low, high))))
        return jnp.where(first > last, low, jnp.where(last > -np.inf, high, self.centre))


def clipped(x: Any, low: Array, high: Array) -> Array:
    """At a tie, `jnp.clip` would give each of the two half of the derivative."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def normal(loc: Array, scale: Array) -> Chart:
    return Chart(lambda c, t: -(t / scale) * ((c - loc + t / 2) / scale), loc)


def log_normal(loc: Array, scale: Array) -> Chart:
    def rise(c: Array, t: Array) -> Array:
        high, low = split_log(c)
        return -(t / scale) * (((high - loc) + low + t / 2) / scale)

    return LogChart(rise, jnp.exp(loc))


def laplace(loc: Array, scale: Array) -> Chart:
    def rise(c: Array, t: Array) -> Array:
        away = c - loc
        side = jnp.where(jnp.where(away == 0, t, away) < 0, -1, 1)
        return jnp.where(side * (away + t) < 0, 2 * away + t, -t) * side / scale

    return Chart(rise, loc)


def exponential(slope: Array) -> Chart:
    """Proportional to exp(slope·x), from zero up, and only as far as one if it rises."""
    return Chart(lambda c, t: slope * t, (slope > 0).astype(slope.dtype))


def gamma(a: Array, rate: Any) -> Chart:
    def rise(c: Array, t: Array) -> Array:
        return product_difference(a, jnp.ones_like(a), rate, c) * t - rate * c * exp_gap(t)

    return LogChart(rise, a / rate)


def powers(centre: Array, p: Any, *terms: tuple[Any, Callable[[Array], Array]]) -> Chart:
    """log x has a density proportional to xᵖ exp(−Σ f(x)), for terms (k, f) with f ∝ xᵏ."""

    def rise(c: Array, t: Array) -> Array:
        sizes = [(k, f(c)) for k, f in terms]
        slope = p - sum(k * size for k, size in sizes)
        return slope * t - sum(size * exp_gap(k * t) for k, size in sizes)

    return LogChart(rise, centre)


def factorial_bend(a: Array, t: Array) -> Array:
    """log Γ(a + t) − log Γ(a) − t log a."""
    a, b = jnp.broadcast_arrays(a, a + t)
    remainders = stirling_remainder(b) - stirling_remainder(a)
    return deviance(b, a, -t) - log_ratio(b, a) / 2 + remainders


def _log_mix(share: Array, rest: Array, t: Array) -> Array:
    """log(share·exp t + rest), where `share` and `rest` sum to one."""
    excess = share * jnp.expm1(jnp.minimum(t, 40))
    near = (t < 40) & (excess > -0.5)
    far = jnp.logaddexp(jnp.log(share) + t, jnp.log(rest))
    return jnp.where(near, log1p(jnp.where(near, excess, 0)), far)
