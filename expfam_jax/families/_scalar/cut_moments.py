"""The moments, entropy and KL divergence of a truncated member, by quadrature about its peak."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.errors import nan_unless
from expfam_jax._special import log1p
from expfam_jax._special.functions.exponents import exp_gap
from expfam_jax._special.functions.normal_tails import Pair
from expfam_jax._special.quadrature import gauss
from expfam_jax.families._scalar import numerical, panels
from expfam_jax.families._scalar.cut import count_nodes, ends_of


def mean(member: Any) -> Array:
    def one(rule: _Rule) -> Array:
        c, chart = rule.anchor, rule.chart
        shifted = c + rule.moment(lambda t: chart.step(c, t), 1)
        direct = rule.moment(lambda t: chart.point(c, t), 1)
        return jnp.where(abs(shifted) < abs(c) / 2, direct, shifted)

    return numerical.each(lambda own: one(_Rule(own)), member)


def variance(member: Any) -> Array:
    def one(rule: _Rule) -> Array:
        shift = rule.moment(lambda t: rule.chart.step(rule.anchor, t), 1)
        return rule.moment(lambda t: rule.chart.step(rule.anchor, t) - shift, 2)

    return numerical.each(lambda own: one(_Rule(own)), member)


def entropy(member: Any) -> Array:
    def one(rule: _Rule) -> Array:
        return rule.log_total + rule.mean(rule.chart.stretch(rule.anchor, rule.t) - rule.rises)

    return numerical.each(lambda own: one(_Rule(own)), member)


def kl(p: Any, q: Any) -> Array:
    """For members of one batch shape."""

    def one(ours: _Rule, theirs: _Rule) -> Array:
        c, chart = ours.anchor, theirs.chart
        gains = chart.rise(c, ours.t) - ours.rises
        gain = ours.mean(gains)
        at_anchor = chart.rise(theirs.anchor, chart.offset(c, theirs.anchor))
        direct = theirs.log_total - at_anchor - ours.log_total - gain
        # Between close members that is all rounding, but it equals a mean of positive terms.
        close = log1p(ours.mean(exp_gap(gains - gain)))
        size = 1 + abs(theirs.log_total) + abs(at_anchor) + abs(ours.log_total) + abs(gain)
        agree = (abs(close - direct) < 30 * jnp.finfo(c.dtype).eps * size) & (direct < 0.1)
        value = lax.stop_gradient(jnp.where(agree, close, jnp.maximum(direct, 0)))
        return jnp.where(direct == np.inf, direct, value + (direct - lax.stop_gradient(direct)))

    return numerical.each(lambda a, b: one(_Rule(a), _Rule(b)), p, q)


def by_density(member: Any, fn: Callable[[Any, Array], Array]) -> Array:
    """`numerical.expectation`, for a base that has no chart, with its slopes in the bounds."""
    held = member._replace(**lax.stop_gradient({"lower": member.lower, "upper": member.upper}))
    value = numerical.expectation(held, fn)
    if member._is_discrete():
        return value
    density, bounds = numerical.log_density(member.base), jnp.stack([member.lower, member.upper])
    moving = lax.stop_gradient(density(bounds)) > -np.inf
    x, widths = _slivers(bounds, moving, member.base._safe_point(bounds))
    logs = jnp.where(moving, density(x) - held._log_mass(), -np.inf)
    used = logs > -panels.depth(x)
    weights = widths * jnp.exp(jnp.where(used, logs, -np.inf))
    values = jnp.where(used, fn(held, jnp.where(used, x, member.base._safe_point(x))), 0)
    return (value + jnp.sum(weights * values, axis=(0, 1))) / (1 + jnp.sum(weights, axis=(0, 1)))


class _Rule:
    """For one member: offsets `t` from its peak, each with the weight `factors`·exp(`logs`).

    The peak moves with a bound that it lies on, so no slope in that bound has to cancel.
    """

    def __init__(self, member: Any) -> None:
        low, high = ends_of(member, member.base._tails())
        self.chart = chart = member.base._chart()
        self.anchor = c = chart.peak(low, high)

        def density(t: Array) -> Array:
            value = lax.stop_gradient(chart.rise(c, t))
            return jnp.where(value < np.inf, value, -np.inf)

        if member._is_discrete():
            rows, node = count_nodes(chart, c, low, high)
            t, factors = node(rows.T)
            logs, some = jnp.zeros_like(t), low <= high
        else:
            ends = chart.offset(jnp.stack([low, high]), c)
            t, logs = panels.rule(density, lax.stop_gradient(ends))
            # Weights relative to the greatest keep their range, whatever the unit of x.
            unit = jnp.max(density(t) + logs)
            edges, widths = (a.ravel() for a in _slivers(ends, jnp.isfinite(ends), 0))
            factors = jnp.append(jnp.ones_like(t), widths * jnp.exp(-unit))
            t, logs, some = jnp.append(t, edges), jnp.append(logs - unit, 0 * edges), low < high
        depth, real = panels.depth(c), logs > -np.inf
        self.used = density(t) + logs > -depth
        self.whole = jnp.all(self.used | ~real) | member._is_discrete()
        self.t = jnp.where(self.used, t, 0)
        self.rises = chart.rise(c, self.t)
        self.logs = jnp.where(self.used, self.rises + logs, -2 * depth)
        factors = jnp.where(self.used, factors, 0).astype(c.dtype)
        total = nan_unless(some, jnp.sum(factors * jnp.exp(self.logs)))
        self.factors = factors / total
        self.log_total = jnp.log(total) + (0 if member._is_discrete() else unit)

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.factors * jnp.exp(self.logs) * values)

    def moment(self, fn: Callable[[Array], Array], power: int) -> Array:
        """The mean of the first or second power of fn(t). NaN where the tails are too heavy."""
        limits, size = jnp.finfo(self.t.dtype), abs(lax.stop_gradient(fn(self.t)))
        held = size < limits.max / 1e3
        root = jnp.where(held, jnp.exp(self.logs / 2), 0)
        scaled = root * fn(jnp.where(held, self.t, 0))
        terms = self.factors * scaled * (root if power == 1 else scaled)
        last = (self.logs < -0.8 * panels.depth(size)) & ~self.whole | (size > limits.max / 1e6)
        fading = jnp.sum(abs(terms), where=last)
        return nan_unless(fading <= limits.eps**0.6 * abs(terms).sum(), terms.sum())


def _slivers(ends: Array, moving: Array, safe: Any) -> Pair:
    """Gauss's rule from two stacked ends to where they move: no weight, but all its derivatives."""
    ends = jnp.where(moving, ends, safe)
    fixed, (nodes, weights) = lax.stop_gradient(ends), gauss(3, ends.dtype, ends.ndim)
    outwards = np.array([-1, 1], ends.dtype).reshape(-1, *[1] * (ends.ndim - 1))
    return fixed + (ends - fixed) * nodes, outwards * (ends - fixed) * weights
