"""Integrals of a density that has no formula for them, over panels that adapt to each member.

A panel has one sign, and is integrated in log |x|, which makes a power at zero smooth. Panels are
split until each is accurate relative to its own mass, so far tails keep their digits too. A is
known, so the total must be one; where it is not, the results are NaN. JAX traces all this, so the
number of splits is fixed, unlike that of the cells of `maxent.density`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.errors import nan_unless
from expfam_jax._special import log_ratio
from expfam_jax._special.functions.normal_tails import Pair, both_tails
from expfam_jax._special.quadrature import gauss
from expfam_jax._special.roots import bisect
from expfam_jax.families._scalar.tails import Tails, newton

LogDensity = Callable[[Array], Array]
"""It is −inf outside the support, and broadcasts x against the members' batch."""

_ROUNDS, _SPLITS, _NODES, _ROUGH_NODES = 72, 6, 20, 12


class Panels(NamedTuple):
    """Each array has a last axis after the members' batch axes."""

    edges: Array
    below: Array
    """The log mass below each edge."""
    above: Array
    ends: Array
    """Of the support."""


def magnitudes(dtype: Any) -> np.ndarray:
    """From the least normal number to nearly the greatest, and densest about one."""
    limits, powers = (
        np.finfo(dtype),
        np.append(np.arange(1, 17), [20, 24, 32, 48, 64, 96, 256, 512]),
    )
    powers = powers[powers < limits.maxexp - 8]
    inner = 2.0 ** np.concatenate([-powers[::-1], [0], powers, [limits.maxexp - 8]])
    return np.append(limits.tiny, inner).astype(dtype)


def place(low: Array, high: Array, count: int = _NODES) -> Pair:
    """Gauss–Legendre nodes along a first axis, and the logarithms of their weights."""
    nodes, weights = gauss(count, low.dtype, low.ndim)
    near, far = jnp.where(low < 0, high, low), jnp.where(low < 0, low, high)
    empty = ~(low < high) | (near == 0)
    near, far = jnp.where(empty, 1, near), jnp.where(empty, 2, far)
    width = log_ratio(abs(far), abs(near))
    x = near * jnp.exp(width * nodes)
    return x, jnp.where(empty, -np.inf, jnp.log(width * weights) + jnp.log(abs(x)))


def log_terms(density: LogDensity, x: Any, log_weights: Array, safe: Array) -> Array:
    """Log density plus weight. Negligible terms get a floor, and no gradient to overflow."""
    floor = -2 * depth(x)
    used = lax.stop_gradient(density(lax.stop_gradient(x)) + log_weights) > floor
    return jnp.where(
        used, density(jnp.where(used, x, safe)) + jnp.where(used, log_weights, 0), floor
    )


def depth(like: Array) -> float:
    """Tails are integrated down to the exponential of minus this, which underflows."""
    return 760.0 if like.dtype == np.float64 else 130.0


def build(density: LogDensity, hints: Array) -> Panels:
    """For one member. `hints` are points at which there may be an end, a kink or a peak."""
    fixed = lambda x: lax.stop_gradient(density(x))  # noqa: E731
    sizes, hints = magnitudes(hints.dtype), lax.stop_gradient(hints)
    edges = jnp.sort(
        jnp.concatenate(
            [-sizes, np.zeros(1, sizes.dtype), sizes, hints.clip(-sizes[-1], sizes[-1])]
        )
    )
    first, last = _ends(fixed, jnp.sort(place(edges[:-1], edges[1:])[0].ravel()))
    edges = _refined(fixed, edges.clip(first, last))
    x, log_weights = place(edges[:-1], edges[1:])
    safe = x.ravel()[jnp.argmax(fixed(x) + log_weights)]
    masses = jax.nn.logsumexp(log_terms(density, x, log_weights, safe), axis=0)
    # Next to zero the density is a power, whose integral is known.
    for tiny, panel in ((sizes[0], edges[:-1] == 0), (-sizes[0], edges[1:] == 0)):
        here, there = log_terms(
            density,
            np.array([tiny, tiny * np.e], x.dtype),
            np.log(sizes[0]) + np.arange(2, dtype=x.dtype),
            safe,
        )
        masses = jnp.where(
            panel & (edges[:-1] < edges[1:]),
            here - jnp.log(jnp.maximum(there - here, 1e-30 + (here < -depth(x)))),
            masses,
        )
    floor = jnp.full(1, -2 * depth(x), x.dtype)
    below = lax.cumlogsumexp(jnp.concatenate([floor, masses]))
    above = lax.cumlogsumexp(jnp.concatenate([masses, floor]), reverse=True)
    sound = abs(below[-1]) < (1e-7 if x.dtype == np.float64 else 1e-3)
    ends = jnp.stack([first, last])
    # Beyond these sizes, an end is where φ overflows.
    ends = jnp.where(
        abs(ends) < sizes[0] ** 0.1, 0, jnp.where(abs(ends) > sizes[0] ** -0.1, ends * np.inf, ends)
    )
    return Panels(
        edges, *(nan_unless(sound, a) for a in (below - below[-1], above - below[-1], ends))
    )


def rule(density: LogDensity, ends: Array) -> Pair:
    """For one member whose `ends` are known, and which has next to no mass beside zero."""
    sizes = magnitudes(ends.dtype)
    first = np.concatenate([-sizes[::-1], np.zeros(1, sizes.dtype), sizes])
    edges = _refined(density, jnp.clip(first, ends[0], ends[1]))
    x, log_weights = place(edges[:-1], edges[1:])
    return x.ravel(), log_weights.ravel()


def expect(density: LogDensity, panels: Panels, fn: Callable[[Array], Array]) -> Array:
    """For one member. NaN where the tails are too heavy for it."""
    x, log_weights = place(panels.edges[:-1], panels.edges[1:])
    x = lax.stop_gradient(x)
    safe = x.ravel()[jnp.argmax(density(x) + log_weights)]
    logs = log_terms(density, x, log_weights, safe)
    x = jnp.where(logs > -depth(x), x, safe)
    terms = jax.nn.softmax(logs, axis=None) * fn(x)
    fading = jnp.where(logs < -0.8 * depth(x), abs(terms), 0) + jnp.where(
        abs(x) > jnp.finfo(x.dtype).max ** 0.4, abs(terms), 0
    )
    sound = (fading.sum() <= jnp.finfo(x.dtype).eps ** 0.6 * abs(terms).sum()) & (
        panels.below[0] < 0
    )
    at_zero = jnp.exp(panels.below[1:]) - jnp.exp(panels.below[:-1])
    at_zero = jnp.sum(at_zero * (jnp.sign(panels.edges[1:]) != jnp.sign(panels.edges[:-1])))
    return nan_unless(
        sound,
        terms.sum() * (1 - at_zero)
        + at_zero * fn(jnp.finfo(x.dtype).tiny + 0 * safe) * (at_zero > 1e-20),
    )


def tails(density: LogDensity, panels: Panels) -> Tails:
    count = panels.edges.shape[-1]
    rows = jnp.arange(panels.edges.size // count).reshape(panels.edges.shape[:-1])

    def at(table: Array, index: Array) -> Array:
        return table.reshape(-1, count)[rows, index]

    def search(is_past: Callable[[Array], Array], like: Array) -> Array:
        """The last panel whose first edge the point has passed."""
        index = jnp.zeros(jnp.broadcast_shapes(like.shape, rows.shape), np.int32)
        for bit in reversed(range(count.bit_length())):
            further = jnp.minimum(index + 2**bit, count - 2)
            index = jnp.where(is_past(further), further, index)
        return index

    middle = search(lambda i: at(panels.below, i) < at(panels.above, i), rows)
    safe = lax.stop_gradient(place(at(panels.edges, middle), at(panels.edges, middle + 1), 1)[0][0])

    def inner(x: Array) -> Pair:
        index = search(lambda i: at(panels.edges, i) <= x, x)
        start, end = at(panels.edges, index), at(panels.edges, index + 1)
        held = lax.stop_gradient(x).clip(start, end)
        nodes = place(jnp.stack([start, held]), jnp.stack([held, end]))
        parts = jax.nn.logsumexp(log_terms(density, *nodes, safe), axis=0)
        lower = jnp.logaddexp(at(panels.below, index), parts[0])
        upper = jnp.logaddexp(at(panels.above, index + 1), parts[1])
        is_lower, tail = lower < upper, jnp.where(lower < upper, lower, upper)
        # This is zero, but has the derivatives in x.
        far, moved = tail < 40 - depth(x), x - lax.stop_gradient(x)
        slope = jnp.exp(log_terms(density, x - moved / 2, 0 * held, safe) - tail)
        tail += jnp.log1p(
            jnp.where(is_lower, moved, -moved) * jnp.minimum(slope, jnp.finfo(x.dtype).max)
        )
        beyond = _far_tail(density, jnp.where(far, x, safe), is_lower)
        return both_tails(jnp.where(far, beyond, tail), is_lower)

    def inverse(lower: Array, upper: Array) -> Array:
        def is_past(i: Array) -> Array:
            return jnp.where(
                lower < upper, at(panels.below, i) < lower, at(panels.above, i) > upper
            )

        index, tiny = search(is_past, lower), jnp.finfo(lower.dtype).tiny
        low, high = at(panels.edges, index), at(panels.edges, index + 1)
        bracket = jnp.where(low == 0, tiny, low), jnp.where(high == 0, -tiny, high)
        return newton(inner, density, (lower, upper), low / 2 + high / 2, bracket)

    return Tails(inner, inverse, panels.ends[..., 0], panels.ends[..., 1])


def _far_tail(density: LogDensity, x: Array, is_lower: Array) -> Array:
    """Where the density falls so steeply that it is an exponential with a small correction."""
    here, slope = jax.jvp(density, (x,), (x,))
    step = jnp.minimum(1 / abs(lax.stop_gradient(slope + 1)), 100) * jnp.where(
        is_lower == (x > 0), -1, 1
    )
    first, second = (density(x * jnp.exp(n * step)) + n * step - here for n in (1, 2))
    bend = jnp.where(abs(second - 2 * first) < 0.3, second - 2 * first, 0)
    rate = jnp.where(abs(first + 1) < 0.5, bend / 2 - first, 1)
    return here + jnp.log(abs(x)) + jnp.log(abs(step) / rate) + jnp.log1p(bend / rate**2)


def _ends(density: LogDensity, grid: Array) -> Pair:
    """The outermost points of the support, by bisection from those of a grid."""
    found = density(grid) > -np.inf
    # Each end lies between this point of the grid and the next.
    before = jnp.stack([found.argmax() - 1, len(grid) - 1 - found[::-1].argmax()])
    low, high = (grid[jnp.clip(i, 0, len(grid) - 1)] for i in (before, before + 1))
    across = jnp.sign(low) != jnp.sign(high)
    low, high = (jnp.where(across, 0, end) for end in (low, high))
    low, high = bisect(lambda x: (density(x) > -np.inf) == np.array([True, False]), low, high)
    return high[0], low[1]


def _refined(density: LogDensity, edges: Array) -> Array:
    def look(low: Array, high: Array) -> Array:
        """Each panel's ends, a bound on its log mass, and the logarithm of its relative error."""
        (x, log_weights), rough = place(low, high), place(low, high, _ROUGH_NODES)
        values = density(x)
        mass = jax.nn.logsumexp(values + log_weights, axis=0)
        error = abs(mass - jax.nn.logsumexp(density(rough[0]) + rough[1], axis=0))
        # A steep rise may hide between the last node and the edge.
        ends = jnp.stack([low, high])
        edge = density(ends).max(axis=0)
        error = jnp.where(edge > values.max(axis=0) + 3, 1, jnp.fmin(error, 1))
        mass = jnp.maximum(mass, edge + jnp.log(jnp.minimum(high - low, abs(ends).min(axis=0))))
        narrow = (high - low <= 16 * jnp.finfo(x.dtype).eps * abs(low)) | (low == 0) | (high == 0)
        return jnp.stack([low, high, mass, jnp.where(narrow, -np.inf, jnp.log(error + 1e-18))])

    def split(i: Array, table: Array) -> Array:
        lost = table[2].max() - table[2]
        urgency = jnp.where(lost < depth(table), table[3] - lost * (8 / depth(table)), -np.inf)
        worst = lax.top_k(urgency, _SPLITS)[1]
        low, high = table[:2, worst]
        middle = jnp.where((low < high) & (low != 0) & (high != 0), place(low, high, 1)[0][0], high)
        halves = look(jnp.append(low, middle), jnp.append(middle, high))
        return table.at[
            :, jnp.append(worst, len(edges) - 1 + i * _SPLITS + np.arange(_SPLITS))
        ].set(halves)

    spare = jnp.stack([edges[-1], edges[-1], -np.inf, -np.inf])[:, None].repeat(
        _ROUNDS * _SPLITS, 1
    )
    table = lax.fori_loop(0, _ROUNDS, split, jnp.hstack([look(edges[:-1], edges[1:]), spare]))
    return jnp.sort(jnp.append(table[0], edges[-1]))


def mode(density: LogDensity, panels: Panels) -> Array:
    """For one member: about the best node, by bisection on the sign of the slope."""
    edges = lax.stop_gradient(panels.edges)
    grid = jnp.append(place(edges[:-1], edges[1:])[0], edges)
    values = lax.stop_gradient(density(grid))
    best, level = grid[values.argmax()], values.max() - 1e-3
    low = jnp.max(grid, where=(grid < best) & (values < level), initial=-np.inf).clip(edges[0])
    high = jnp.min(grid, where=(grid > best) & (values < level), initial=np.inf).clip(max=edges[-1])

    def slope(x: Array) -> Array:
        return jax.jvp(density, (x,), (jnp.ones_like(x),))[1]

    def is_past(x: Array) -> Array:
        return ~jnp.where(density(x) > -np.inf, slope(x) > 0, x < best)

    def divide(bend: Any, y: Array) -> Array:
        """A mode at a kink or an end does not move with η."""
        curvature = bend(jnp.ones_like(y))
        return y * jnp.where(smooth, 1 / jnp.where(smooth, curvature, 1), 0)

    left, right = bisect(is_past, low, high)
    x = jnp.where(
        left == edges[0], panels.ends[0], jnp.where(right == edges[-1], panels.ends[1], left)
    )
    smooth = (
        (left > edges[0])
        & (right < edges[-1])
        & (abs(slope(left) - slope(right)) * (high - low) < 1e-4)
    )
    moving = lax.custom_root(slope, jnp.where(smooth, left, best), lambda _, root: root, divide)
    return nan_unless(panels.below[0] < 0, jnp.where(smooth, moving, x))
