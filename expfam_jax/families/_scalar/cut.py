"""The mass, density and tails of a scalar member on an interval.

A mass is the difference of two of the member's tails. Where they nearly cancel, or are so small
that their logarithms have few digits left, it is summed from the member's `Chart` instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.errors import nan_unless
from expfam_jax._core.xla import stored
from expfam_jax._special.functions.elementary import is_double, only_where
from expfam_jax._special.functions.normal_tails import Pair, both_tails, log_complement
from expfam_jax._special.quadrature import gauss
from expfam_jax.families._scalar import numerical, sums
from expfam_jax.families._scalar.charts import Chart, PlainChart
from expfam_jax.families._scalar.tails import Tails, newton, of_counts

Curve = Callable[[Array], Array]


class _Point(NamedTuple):
    x: Array
    lower: Array
    upper: Array


def ends_of(member: Any, tails: Tails) -> Pair:
    """The least and greatest x of a truncated member, given the tails of its base."""
    low, high = member.lower, member.upper
    if tails.discrete:
        low, high = jnp.ceil(low), jnp.floor(high)
    low = jnp.where(low > tails.low, low, tails.low)
    return low, jnp.where(high < tails.high, high, tails.high)


def cut(member: Any, *, to_draw: bool = False) -> "Cut":
    """Draws need fewer digits, and none relative to their distance from a bound."""
    return (_Counts if member._is_discrete() else _Continuous)(member, to_draw)


class Cut:
    """Where a member is `hard`, densities and masses are relative to the density at `anchor`."""

    def __init__(self, member: Any, to_draw: bool) -> None:
        base, self.to_draw = member.base, to_draw
        self.base, self.tails, self.plain = base, base._tails(), numerical.log_density(base)
        self.low, self.high = ends_of(member, self.tails)
        self.chart: Chart = base._chart() or PlainChart(self.plain, base._safe_point(self.low))
        self.anchor = self.chart.peak(self.low, self.high)
        # The most roundings that a result may be off.
        self.limit = ((20, 1e3), (1e3, 1e5))[to_draw][is_double(self.low)]
        ends = jnp.stack([self.low - self.tails.discrete, self.high])
        self.first, self.last = map(_Point, ends, *stored(self.tails.at(ends)))
        self.hard = self._is_hard(_cancellation(self.first, self.last))
        c = self.anchor
        at_anchor = jax.checkpoint(lambda: self.plain(c) + self.stretch(c))
        self.level = only_where(self.hard, at_anchor, jnp.zeros_like(c))
        self.mass = self._between(self.first, self.last)

    def stretch(self, x: Array) -> Array:
        return self.chart.stretch(x, jnp.zeros_like(x))

    def density(self, x: Array) -> Array:
        """For an x in the interval."""

        def relative() -> Array:
            c = self.anchor
            t = self.chart.offset(jnp.where(self.hard, x, c), c)
            return self.chart.rise(c, t) - self.chart.stretch(c, t)

        return only_where(self.hard, jax.checkpoint(relative), self.plain(x))

    def log_prob(self, x: Array, supported: Array) -> Array:
        inside = supported & (x >= self.low) & (x <= self.high)
        value = self.density(jnp.where(inside, x, self.anchor)) - self._some_mass()
        return jnp.where(inside | (value != value), value, -np.inf)

    def inner(self, x: Array) -> Pair:
        """Only the lesser share is worked out."""
        here = _Point(x, *stored(self.tails.at(x)))
        left = self._is_left(lax.stop_gradient(here))
        a, b = (
            _Point(*(jnp.where(left, u, v) for u, v in zip(*pair, strict=True)))
            for pair in ((self.first, here), (here, self.last))
        )
        return both_tails(self._between(a, b) - self._some_mass(), left)

    def _is_left(self, here: _Point) -> Array:
        """Whether the share below a point is the lesser one, or at least not nearly all."""
        below, above = (
            self._by_tails(*pair, np.False_) for pair in ((self.first, here), (here, self.last))
        )
        return jnp.where(self.hard, self._is_left_if_hard(here.x), below < above)

    def _is_left_if_hard(self, x: Array) -> Array:
        """No density is above the anchor's, so a short piece has little mass."""
        half, gap = lax.stop_gradient(jnp.exp(self.mass) / 2), self.tails.discrete
        by_low = gap - self.chart.offset(self.low, x) < half
        return by_low | ((self.chart.offset(self.high, x) >= half) & (x < self.anchor))

    def own_tails(self) -> Tails:
        # An interval without mass has no ends either.
        low, high = (nan_unless(self.mass > -np.inf, end) for end in (self.low, self.high))
        return Tails(self.inner, self.inverse, low, high, self.tails.discrete)

    def inverse(self, lower: Array, upper: Array) -> Array:
        raise NotImplementedError

    def _is_hard(self, noise: Array) -> Array:
        return noise > self.limit

    def _between(self, a: _Point, b: _Point) -> Array:
        """The log mass above one point and up to another."""
        raise NotImplementedError

    def _some_mass(self) -> Array:
        return nan_unless(self.mass > -np.inf, self.mass)

    def _by_tails(self, a: _Point, b: _Point, unused: Any) -> Array:
        large, share = _tails_around(a, b)
        return large + log_complement(jnp.where(unused, -1, share)) - self.level

    def _in_base(self, lower: Array, upper: Array, unused: Any = False) -> Pair:
        """The base's tails at the point where the member has these."""
        mass = self._some_mass() + self.level
        pairs = (self.first.lower, lower), (self.last.upper, upper)
        below, above = (jnp.where(unused, -np.log(2), _plus(a, b + mass)) for a, b in pairs)
        return below.astype(mass.dtype), above.astype(mass.dtype)


class _Continuous(Cut):
    def _between(self, a: _Point, b: _Point) -> Array:
        noise, chart = stored(_cancellation(a, b)), self.chart
        wanted = (noise > self.limit) & (b.x > a.x)
        start = jnp.where(wanted, chart.peak(a.x, b.x), self.anchor)

        def summed(wanted: Array, rule: Any) -> Pair:
            ends = chart.offset(a.x, start), chart.offset(b.x, start)
            mass, error = rule(lambda t: chart.rise(start, t), 0 * start, ends, wanted)
            return mass + self.density(start) + self.stretch(start), error < _worth(noise)

        found, left = (jnp.zeros_like(start), jnp.zeros_like(wanted)), wanted
        if a is not self.first:  # of many points, some are always next to a bound
            found = stored(summed(wanted & ~self.hard, _short_gauss))
            left &= ~found[1]
        mass, good = only_where(left, jax.checkpoint(lambda: summed(left, _gauss)), found)
        lost = wanted & (noise > 1e-3 / jnp.finfo(noise.dtype).eps)
        return jnp.where(good, mass, nan_unless(good | ~lost, self._by_tails(a, b, good)))

    def inverse(self, lower: Array, upper: Array) -> Array:
        own, tail = lax.stop_gradient(
            (jnp.minimum(lower, upper), jnp.minimum(*self._in_base(lower, upper)))
        )
        # Next to a bound, the base's tail has lost the digits of what is added to it.
        noise = jnp.exp(tail - own - lax.stop_gradient(self.mass + self.level))
        noise *= (1 - tail) / (1 - own)
        wanted = self.hard | ((noise > self.limit) & (not self.to_draw))
        otherwise = jnp.zeros_like(own), jnp.zeros(own.shape, bool)
        wanted = jnp.broadcast_to(wanted, own.shape)
        x, good = only_where(wanted, lambda: self._solve(lower, upper, wanted), otherwise)
        return jnp.where(good, x, self.tails.inverse(*self._in_base(lower, upper, good)))

    def _solve(self, lower: Array, upper: Array, wanted: Array) -> Pair:
        """For the offset from the bound on the smaller side, or if that is far, from the anchor."""
        chart, c, left = self.chart, self.anchor, lower < upper
        end, inwards = jnp.where(left, self.low, self.high), jnp.where(left, 1, -1)
        goal = jnp.where(left, lower, upper) + self._some_mass()

        def seen_from(r: Array) -> Pair:
            """The goal over the density at r, and that density's slope."""
            slope = jax.jvp(lambda t: chart.rise(r, t), (0 * r,), (jnp.ones_like(r),))[1]
            return goal - self.density(r) - self.stretch(r), lax.stop_gradient(abs(slope))

        closed = jnp.isfinite(chart.offset(end, c))
        share, slope = lax.stop_gradient(seen_from(jnp.where(closed, end, c)))
        near = closed & (share + jnp.log(slope) < 0)
        r = jnp.where(near & wanted, end, c)
        share, slope = seen_from(r)
        ends = chart.offset(jnp.stack([self.low + 0 * r, self.high + 0 * r]), r)
        last = jnp.where(near | ~wanted, 0, jnp.where(left, ends[0], ends[1]))
        room = lax.stop_gradient(jnp.where(near, ends[1] - ends[0], abs(last)))
        guess = jnp.where(near, jnp.exp(share), -(share + jnp.log(slope)) / slope)
        # An entry that is not wanted gets a level density, and the solution 1.
        share, room = jnp.where(wanted, share, 0), jnp.where(wanted, room, 2)
        guess = jnp.where(wanted, jnp.minimum(abs(guess), 0.999 * room), 1)
        sign, top = jnp.where(near | ~wanted, inwards, -inwards), chart.offset(c, r)

        def rise(t: Array) -> Array:
            return chart.rise(r, jnp.where(wanted, t, 0))

        def beyond(t: Array, checked: Any = None) -> Pair:
            span = jnp.where(left, jnp.stack([last, t]), jnp.stack([t, last]))
            peak = jnp.where(top <= span[0], span[0], jnp.where(top >= span[1], span[1], top))
            return _gauss(rise, peak, span, checked)

        limits = jnp.finfo(r.dtype)
        most = sign * jnp.minimum(room, limits.max / 4)
        bracket = jnp.minimum(sign * limits.tiny, most), jnp.maximum(sign * limits.tiny, most)
        goals = jnp.where(left, share, limits.max), jnp.where(left, limits.max, share)
        t = newton(lambda t: (beyond(t)[0],) * 2, rise, goals, sign * guess, bracket)
        mass, error = lax.stop_gradient(beyond(lax.stop_gradient(t), wanted))
        error += abs(mass - share) / (1 + abs(share))
        good = wanted & ((error < 1000 * limits.eps) | (near & (share < np.log(4 * limits.tiny))))
        return chart.point(r, jnp.where(good, t, 0)), good


class _Counts(Cut):
    def _is_hard(self, noise: Array) -> Array:
        return (noise > 4 * self.limit) & (not isinstance(self.chart, PlainChart))

    def _between(self, a: _Point, b: _Point) -> Array:
        return self._if_hard(lambda: self._summed(a.x, b.x), self._by_tails(a, b, self.hard))

    def _if_hard(self, fn: Callable[[], Array], otherwise: Array) -> Array:
        plain = isinstance(self.chart, PlainChart)
        return otherwise if plain else only_where(self.hard, fn, otherwise)

    def _summed(self, a: Array, b: Array) -> Array:
        # Beyond the whole numbers that a float can hold, one past the bound rounds to it.
        a = jnp.where(a == self.first.x, self.low, a + 1)
        a, b = (lax.stop_gradient(jnp.where(self.hard, end, self.anchor)) for end in (a, b))
        start = lax.stop_gradient(self.chart.peak(a, b))
        rows, node = count_nodes(self.chart, start, a, b)

        def term(row: Array) -> Array:
            t, weight = node(row)
            return weight * jnp.exp(self.chart.rise(start, t))

        total = _total(term, rows, start)
        some = (total > 0) & (a <= b)
        mass = self.chart.rise(self.anchor, start - self.anchor) + jnp.log(
            jnp.where(some, total, 1)
        )
        return jnp.where(some, mass, -np.inf)

    def inverse(self, lower: Array, upper: Array) -> Array:
        def inner(k: Array) -> Pair:
            left = self._is_left_if_hard(k)
            mass = self._summed(jnp.where(left, self.first.x, k), jnp.where(left, k, self.high))
            return both_tails(mass - self._some_mass(), left)

        def search() -> Array:
            low, high = (jnp.where(self.hard, end, self.anchor) for end in (self.low, self.high))
            return of_counts(inner, self.anchor, 0, low, high).inverse(lower, upper)

        return self._if_hard(search, self.tails.inverse(*self._in_base(lower, upper, self.hard)))


def count_nodes(
    chart: Chart, c: Array, low: Array, high: Array
) -> tuple[np.ndarray, Callable[[Any], Pair]]:
    """For a sum over counts about their peak c: a table, and a row's offset and weight."""
    c, low, high = lax.stop_gradient(jnp.broadcast_arrays(c, low, high))
    if chart.classes:
        rows = np.arange(chart.classes, dtype=c.dtype)[:, None]
        return rows, lambda k: (jnp.clip(k[0], low, high) - c, (k[0] >= low) & (k[0] <= high))
    least, most = jnp.minimum(low - c, 0), jnp.maximum(high - c, 0)

    def matters(t: Array) -> Array:
        held = jnp.clip(t, least, most)
        return (t == held) & (
            lax.stop_gradient(chart.rise(c, held)) > -sums.DROP - jnp.log1p(abs(t))
        )

    sides = jnp.stack([-jnp.ones_like(c), jnp.ones_like(c)])
    # Where nearly all the mass is at c, its neighbours still make the variance.
    first, last = jnp.clip(sums.reach(matters, 0 * c, sides) + 2 * sides, least, most)
    return sums.rule(c.dtype), lambda row: sums.node(row, first, last)


def _gauss(rise: Curve, peak: Array, ends: Any, checked: Array | None) -> Pair:
    """log ∫ exp(rise) between two ends, by Gauss's rule on each side of the peak.

    It stops where the slope at the peak says that nothing is left. In the entries to be `checked`
    the error is estimated, and a rule that fails keeps NaN out of the derivatives.
    """
    fine, rough, depth = (24, 20, 40.0) if is_double(peak) else (14, 11, 19.0)
    top, slope = jax.jvp(rise, (peak,), (jnp.ones_like(peak),))
    reach, spans = depth / abs(lax.stop_gradient(slope)), jnp.asarray(ends) - peak
    short = abs(spans) > reach
    widths = jnp.where(short, jnp.sign(spans) * reach, spans)

    def integral(widths: Array, count: int) -> Array:
        rows = gauss(count, peak.dtype).T
        sides = _total(lambda r: r[1] * jnp.exp(rise(peak + widths * r[0]) - top), rows, widths)
        return widths[1] * sides[1] - widths[0] * sides[0]

    if checked is None:
        return top + jnp.log(integral(widths, fine)), 0 * top
    fixed = lax.stop_gradient(widths)
    further = jnp.where(jnp.isfinite(spans), lax.stop_gradient(spans), fixed)
    falls, other = lax.stop_gradient(
        (top - rise(peak + jnp.stack([fixed, further])), integral(fixed, rough))
    )
    left_out = jnp.any(short & jnp.any(falls < 0.85 * depth, axis=0), axis=0)
    usable = checked & jnp.all(abs(falls[0]) < 4 * depth, axis=0) & ~left_out & (other > 0)
    total = jnp.where(usable, integral(jnp.where(usable, widths, 0), fine), 1)
    return top + jnp.log(total), jnp.where(usable, abs(other / lax.stop_gradient(total) - 1), 1)


def _short_gauss(rise: Curve, _: Array, ends: Pair, checked: Array) -> Pair:
    """As `_gauss` and far quicker, where the density is nearly level between the ends."""
    held = lax.stop_gradient(ends)
    usable = checked & (abs(rise(held[0])) < 2) & (abs(rise(held[1])) < 2)
    first, last = (jnp.where(usable, end, 0) for end in ends)

    def mean(count: int) -> Array:
        rule = gauss(count).T.tolist()
        return sum(w * jnp.exp(rise(first + (last - first) * u)) for u, w in rule)  # type: ignore[return-value]

    fine, rough = mean(4), lax.stop_gradient(mean(3))
    error = jnp.where(usable, abs(rough / lax.stop_gradient(fine) - 1), 1)
    return jnp.log(fine * jnp.where(usable, last - first, 1)), error


def _total(term: Curve, rows: np.ndarray, like: Array) -> Array:
    """A row at a time, so that neither it nor its gradient holds an array for each."""
    term = jax.checkpoint(term)
    return lax.scan(lambda total, row: (total + term(row), None), jnp.zeros_like(like), rows)[0]


def _tails_around(a: _Point, b: _Point) -> Pair:
    """The lesser tail that holds the interval, and the share of that which lies beyond it."""
    left = b.lower < a.upper
    large, small = jnp.where(left, b.lower, a.upper), jnp.where(left, a.lower, b.upper)
    some = small > -np.inf
    return large, jnp.where(some, small - jnp.where(some, large, 0), -np.inf)


def _cancellation(a: _Point, b: _Point) -> Array:
    """By how many roundings the log mass between two points is off, if taken from their tails."""
    large, share = _tails_around(*lax.stop_gradient((a, b)))
    return jnp.where(b.x > a.x, (1 - large) / abs(jnp.expm1(jnp.minimum(share, 0))), 0)


def _worth(noise: Array) -> Array:
    """The error below which Gauss's rule is the better way."""
    return jnp.minimum(noise * jnp.finfo(noise.dtype).eps, 1e-3)


def _plus(a: Array, b: Array) -> Array:
    return jnp.where(a > -np.inf, jnp.logaddexp(jnp.where(a > -np.inf, a, b), b), b)
