"""A scalar distribution's two tails, and the search for the point at which they have given sizes.

Chances travel as a pair of logarithms, of the lower and of the upper tail, so neither loses digits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.xla import stored
from expfam_jax._special.functions.normal_tails import Pair, both_tails, rough_normal_quantile
from expfam_jax._special.roots import Bracket

_MANY = 2**16


class Tails(NamedTuple):
    """Of a batch of members. The two functions are asked only strictly between the ends."""

    inner: Callable[[Array], Pair]
    inverse: Callable[[Array, Array], Array]
    low: Any = -np.inf
    high: Any = np.inf
    discrete: bool = False
    """Then `inner` is asked at `low` too."""

    def at(self, x: Array) -> Pair:
        """log P(X ≤ x) and log P(X > x)."""
        low, high = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in (self.low, self.high))
        below, above = x < low if self.discrete else x <= low, x >= high
        start = jnp.where(low > -np.inf, low, jnp.minimum(0, high - 2 - 2 * abs(high)))
        start = jnp.nan_to_num(start)
        safe = jnp.minimum(start / 2 + high / 2, start + 1 + abs(start))
        lower, upper = self.inner(jnp.where(below | above, safe, x))
        lower = jnp.where(below, -np.inf, jnp.where(above, 0, lower))
        return lower, jnp.where(below, 0, jnp.where(above, -np.inf, upper))

    def quantile(self, lower: Array, upper: Array) -> Array:
        """The least x whose lower tail is at least this."""
        first, last = lower == -np.inf, upper == -np.inf
        x = self.inverse(
            *(jnp.where(first | last, -np.log(2), a).astype(a.dtype) for a in (lower, upper))
        )
        first, last = first | (x < self.low), last | (x > self.high)
        return jnp.where(first, self.low, jnp.where(last, self.high, x)).astype(lower.dtype)

    def mapped(self, forward: Any, backward: Any, low: Any, *, falling: bool = False) -> "Tails":
        """Of the x above `low` for which `forward(x)` has these tails."""
        order = slice(None, None, -1 if falling else 1)
        return Tails(
            lambda x: self.at(forward(x))[order],  # type: ignore[arg-type, return-value]
            lambda *goal: backward(self.inverse(*goal[order])),
            low,
        )


def newton(
    inner: Callable[..., Pair],
    log_density: Callable[..., Array],
    goal: Pair,
    start: Array,
    bracket: Any = None,
    *,
    unit: bool = False,
    shapes: tuple[Array, ...] = (),
) -> Array:
    """Halley's method on the smaller tail's logarithm, against log |x|, or if `unit` the logit.

    If the functions take `shapes` before x, and close over no array, the slowest entries finish
    apart.
    """
    limits = jnp.finfo(start.dtype)
    low, high = bracket or (limits.tiny, 1 - limits.epsneg if unit else limits.max / 4)
    close = 1e-5 if limits.bits == 64 else 3e-3

    def excess(x: Array, goal: Pair, shapes: Any) -> Pair:
        (lower, upper), rising = inner(*shapes, x), goal[0] < goal[1]
        return jnp.where(rising, lower - goal[0], goal[1] - upper), jnp.where(rising, lower, upper)

    def step(goal: Pair, shapes: Any, bracket: Bracket) -> Bracket:
        x, rising = bracket.x, goal[0] < goal[1]
        gap, tail = excess(x, goal, shapes)
        stretch = x * (1 - x) if unit else x
        density, bend = jax.jvp(partial(log_density, *shapes), (x,), (stretch,))
        gap, tail, density, bend = stored((gap, tail, density, bend))
        slope = jnp.sign(x) * jnp.exp(density + jnp.log(abs(stretch)) - tail)
        bend = gap / slope * (bend + (1 - 2 * x if unit else 1) - jnp.where(rising, slope, -slope))
        factor = jnp.exp(-gap / slope / jnp.clip(1 - bend / 2, 0.5, 2))
        new = x * factor / ((1 - x) + x * factor) if unit else x * factor
        new, bend = stored((new, bend))
        met = (abs(gap) < close) & (abs(bend) < close) | (abs(new - x) <= limits.eps * abs(x))
        return bracket.narrowed(gap, new, met)

    def search(given: Any, bracket: Bracket, left: int) -> Bracket:
        return lax.while_loop(lambda b: jnp.sum(~b.done) > left, partial(step, *given), bracket)

    def solve(_: Any, x: Array) -> Array:
        left = x.size // 32 if shapes and x.size >= _MANY else 0
        most = search((goal, shapes), Bracket(x, low + 0 * x, high + 0 * x, x != x), left)
        if not left:
            return most.x
        slow = jnp.flatnonzero(~most.done, size=left)
        given, rest = jax.tree.map(
            lambda a: jnp.broadcast_to(a, x.shape).ravel()[slow], ((goal, shapes), most)
        )
        rest = search(given, rest._replace(steps=most.steps), 0)
        return most.x.ravel().at[slow].set(rest.x).reshape(x.shape)

    start = lax.stop_gradient(jnp.clip(start + 0 * goal[0], low, high))
    return lax.custom_root(
        lambda x: excess(x, goal, shapes)[0], start, solve, lambda g, y: y / g(jnp.ones_like(y))
    )


def of_counts(
    inner: Callable[[Array], Pair], centre: Any, spread: Any, low: Any = 0, high: Any = np.inf
) -> Tails:
    """The tails of whole numbers. Quantiles are sought in doubling steps, and then by bisection."""

    def inverse(lower: Array, upper: Array) -> Array:
        start = jnp.floor(jnp.nan_to_num(centre + spread * rough_normal_quantile(lower, upper)))
        start = jnp.clip(start, low, high)

        def step(state: Any) -> Any:
            k, short, enough, stride = state
            found = tails.at(k)
            reached = jnp.where(lower < upper, found[0] >= lower, found[1] <= upper)
            short, enough = jnp.where(reached, short, k), jnp.where(reached, k, enough)
            enough = jnp.where(found[0] == found[0], enough, np.nan)
            middle = jnp.floor(short / 2 + enough / 2)
            k = jnp.where(reached, jnp.maximum(k - stride, middle), jnp.minimum(k + stride, middle))
            return k, short, enough, stride * jnp.maximum(2, stride * 1e-6)

        def going(state: Any) -> Array:
            _, short, enough, _ = state
            middle = jnp.floor(short / 2 + enough / 2)
            return jnp.any((middle > short) & (middle < enough))

        most = jnp.finfo(start.dtype).max / 4
        ends = jnp.maximum(low - 1 + 0 * start, -most), jnp.minimum(high + 0 * start, most)
        stride = 1 + jnp.floor(jnp.nan_to_num(spread / 8) + abs(start) * 1e-7)
        found = lax.while_loop(going, step, lax.stop_gradient((start, *ends, stride)))[2]
        return lax.stop_gradient(found)

    tails = Tails(lambda x: inner(jnp.floor(x)), inverse, low, high, True)
    return tails


def of_points(points: Array, log_masses: Array) -> Tails:
    """For points in order, whose masses run along the last axis and need not sum to one."""
    axis, floor = log_masses.ndim - 1, jnp.finfo(log_masses.dtype).min / 4
    logs = jax.nn.log_softmax(jnp.maximum(log_masses, floor))
    lower = lax.cumlogsumexp(logs, axis)[..., :-1]
    upper = lax.cumlogsumexp(logs, axis, reverse=True)[..., 1:]
    rows = jnp.arange(lower[..., 0].size).reshape(lower.shape[:-1])

    def pick(place: Array) -> Pair:
        a, b = (each.reshape(-1, lower.shape[-1])[rows, place] for each in (lower, upper))
        tail = jnp.where(a < b, a, b)
        return both_tails(jnp.where(tail > floor / 2, tail, -np.inf), a < b)

    def inverse(*goal: Array) -> Array:
        place = of_counts(lambda k: pick(k.astype(int)), 0 * rows, 0, 0, len(points) - 1).inverse(
            *goal
        )
        return points[place.astype(int)]

    possible = log_masses > -np.inf
    low, high = (
        jnp.where(possible, points, np.inf).min(-1),
        jnp.where(possible, points, -np.inf).max(-1),
    )
    return Tails(lambda x: pick(jnp.searchsorted(points, x, "right") - 1), inverse, low, high, True)
