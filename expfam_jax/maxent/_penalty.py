"""Intervals and soft targets, as a smooth term of the dual.

A soft target adds ½σ²λ². An interval adds a term with a kink at λ = 0, which the proximal method
of multipliers smooths: the moment is tied to an anchor inside the interval by a weak spring, and
between rounds the anchor moves to the moment. Once it rests, the spring pulls with no force.
"""

from typing import NamedTuple

from expfam_jax._core.namespace import Array, namespace
from expfam_jax._core.pytree import Pytree


class Bounds(NamedTuple):
    """Targets in the solver's form. An equality has lower = upper and no standard error."""

    lower: Array
    upper: Array
    standard_error: Array

    def nearest(self, moments: Array) -> Array:
        return namespace(moments).clip(moments, self.lower, self.upper)

    def edge(self, direction: Array, otherwise: Array = 0) -> Array:
        """The permitted targets t with the least directionᵀt; `otherwise` where any will do."""
        xp = namespace(direction)
        return xp.where(direction > 0, self.lower, xp.where(direction < 0, self.upper, otherwise))


class Penalty(Pytree):
    """Everything is measured from the centre of the features."""

    bounds: Bounds
    anchor: Array
    play: Array
    """The spring charges (moment − anchor)²/2, in units of this."""
    spread: Array

    @classmethod
    def start(cls, bounds: Bounds, centre: Array, spread: Array) -> "Penalty":
        centred = Bounds(bounds.lower - centre, bounds.upper - centre, bounds.standard_error)
        return cls(centred, 0 * centre, 3 * spread, spread)

    def aim(self, multipliers: Array) -> Array:
        """The moments that these multipliers call for."""
        return self._point(multipliers) - _squared_times(self.bounds.standard_error, multipliers)

    def slack(self, multipliers: Array) -> Array:
        """Which intervals do not bind."""
        point = self._point(multipliers)
        return (point > self.bounds.lower) & (point < self.bounds.upper)

    def value_and_grad(self, multipliers: Array) -> tuple[Array, Array]:
        point = self._point(multipliers)
        spring = ((point - self.anchor) / self.play) ** 2
        soft = (self.bounds.standard_error * multipliers) ** 2
        return ((soft - spring) / 2 - multipliers * point).sum(), -self.aim(multipliers)

    def root_curvature(self, multipliers: Array, error: Array) -> Array:
        """The root of the second derivative, overstated near a kink while there is `error` left.

        A binding interval has no curvature until its spring engages. Newton's steps would not see
        that coming, and jam against it. This is Coleman and Li's scaling for bounds.
        """
        xp, (lower, upper, _) = namespace(multipliers), self.bounds
        free = self.anchor - _squared_times(self.play, multipliers)
        beyond, push = xp.abs(free - self.bounds.nearest(free)), error * self.spread
        near = xp.where(beyond > push, push / xp.where(beyond > push, beyond, 1), 1)
        return xp.hypot(self.play * xp.sqrt(near) * (lower < upper), self.bounds.standard_error)

    def advance(self, multipliers: Array) -> tuple["Penalty", Array]:
        """Move the anchors and weaken the springs. Also return the force that they had."""
        xp, point = namespace(multipliers), self._point(multipliers)
        force = (xp.abs(point - self.anchor) / self.play * (self.spread / self.play)).max()
        weakest = float(xp.finfo(point.dtype).eps) ** -0.125 * self.spread
        return self._replace(anchor=point, play=xp.minimum(6 * self.play, weakest)), force

    def largest(self, low: Array, high: Array) -> Array:
        """The most that moments between `low` and `high` can be charged."""
        xp, (lower, upper, error) = namespace(low), self.bounds
        reach = xp.maximum(xp.abs(low), xp.abs(high)) + xp.abs(self.anchor)
        spring = xp.where(lower < upper, reach / self.play, 0) ** 2
        soft = xp.where(error > 0, reach / xp.where(error > 0, error, 1), 0) ** 2
        return (spring + soft).sum() / 2

    def _point(self, multipliers: Array) -> Array:
        return self.bounds.nearest(self.anchor - _squared_times(self.play, multipliers))


def _squared_times(length: Array, multipliers: Array) -> Array:
    return length * (length * multipliers)  # the square alone may overflow
