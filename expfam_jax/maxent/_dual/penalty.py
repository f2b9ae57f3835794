"""The part of the dual that needs no rows: intervals and soft targets, as a smooth term.

A soft target adds ½σ²λ². An interval adds a term with a kink at λ = 0, which the proximal method
of multipliers smooths: a weak quadratic ties the moment to an anchor inside the interval, and
between rounds the anchor moves to the moment. Once it rests, the quadratic changes nothing.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind, Scalar, dot
from expfam_jax._rows.rounding import epsilon

# optax's line searches measure their slack relative to the value, which would start at zero.
OFFSET = -1.0

Value = TypeVar("Value", bound=Scalar, covariant=True)


class Bounds(NamedTuple, Generic[Value]):
    """Targets in the solver's form. An equality has lower = upper and no standard error."""

    lower: Value
    upper: Value
    standard_error: Value

    def nearest(self, moments: Kind) -> Kind:
        return moments.clip(self.lower, self.upper)

    def edge(self, direction: np.ndarray, otherwise: Any = 0) -> np.ndarray:
        """The permitted targets t with the least directionᵀt; `otherwise` where any will do."""
        return np.where(direction > 0, self.lower, np.where(direction < 0, self.upper, otherwise))


class Proximal(NamedTuple):
    """The term for relaxed targets. Everything is measured from the centre of the features."""

    bounds: Bounds[Array]
    anchor: Array
    radius: Array
    """The quadratic charges (moment − anchor)²/2, in units of this."""
    spread: Array

    @classmethod
    def start(cls, bounds: Bounds[Array], centre: Array, spread: Array) -> "Proximal":
        centred = Bounds(bounds.lower - centre, bounds.upper - centre, bounds.standard_error)
        return cls(centred, 0 * centre, 3 * spread, spread)

    def __call__(self, multipliers: Array) -> Array:
        point = jax.lax.stop_gradient(self._point(multipliers))  # it is optimal, so adds no slope
        quadratic = ((point - self.anchor) / self.radius) ** 2
        soft = (self.bounds.standard_error * multipliers) ** 2
        return ((soft - quadratic) / 2 - multipliers * point).sum()

    def aim(self, multipliers: Array) -> Array:
        """The moments that these multipliers call for."""
        return self._point(multipliers) - _squared_times(self.bounds.standard_error, multipliers)

    def slack(self, multipliers: Array) -> Array:
        """Which intervals do not bind."""
        point = self._point(multipliers)
        return (point > self.bounds.lower) & (point < self.bounds.upper)

    def root_curvature(self, multipliers: Array, error: Array) -> Array:
        """The root of the second derivative, overstated near a kink while there is `error` left.

        A binding interval has no curvature until it is left. Newton's steps would not see that
        coming, and jam against the kink. This is Coleman and Li's scaling for bounds.
        """
        lower, upper, standard_error = self.bounds
        free = self.anchor - _squared_times(self.radius, multipliers)
        beyond, push = abs(free - self.bounds.nearest(free)), error * self.spread
        near = jnp.where(beyond > push, push / jnp.where(beyond > push, beyond, 1), 1)
        return jnp.hypot(self.radius * jnp.sqrt(near) * (lower < upper), standard_error)

    def advance(self, multipliers: Array) -> tuple["Proximal", Array]:
        """Move the anchors and weaken the quadratic. Also return the slope that it had."""
        point = self._point(multipliers)
        slope = (abs(point - self.anchor) / self.radius * (self.spread / self.radius)).max()
        radius = (6 * self.radius).clip(max=epsilon(point) ** -0.125 * self.spread)
        return self._replace(anchor=point, radius=radius), slope

    def largest(self, low: Array, high: Array) -> Array:
        """The most that moments between `low` and `high` can be charged."""
        lower, upper, error = self.bounds
        reach = abs(low).clip(abs(high)) + abs(self.anchor)
        quadratic = ((lower < upper) * reach / self.radius) ** 2
        return (quadratic + ((error > 0) * reach / (error + (error == 0))) ** 2).sum() / 2

    def _point(self, multipliers: Array) -> Array:
        return self.bounds.nearest(self.anchor - _squared_times(self.radius, multipliers))


class DualPenalty(NamedTuple):
    """The `Penalty` of one round. That starts at x = 0, from the multipliers reached so far."""

    proximal: Proximal | None
    basis: Any
    multipliers: Array
    intercept: Array | np.floating | None
    """None if A normalises the weights itself."""
    noise: Array
    """As in the frame: zero for the coordinates that stand for no column, which are pinned."""
    rounded: Array
    """A part of the gradient that is only rounding, and is taken off."""

    def __call__(self, x: jax.Array) -> jax.Array:
        value = OFFSET + jnp.sum(self._pinned() * x**2) / 2 - dot(self.rounded, x)
        if self.intercept is not None:
            value -= self.intercept + x[0] + 1
        return value if self.proximal is None else value + self.proximal(self.at(x))

    def curvature(self, x: jax.Array, grad: jax.Array, v: jax.Array) -> Array:
        if self.proximal is None:
            return self._pinned() * v
        root = self.proximal.root_curvature(self.at(x), jnp.linalg.norm(grad))
        product = dot(self.basis.T, _squared_times(root, dot(self.basis, v[1:])))
        return self._pinned() * v + jnp.pad(product, (1, 0))

    def at(self, x: Array) -> Array:
        """The multipliers at x."""
        return self.multipliers + dot(self.basis, x[1:])

    def _pinned(self) -> Array:
        return (self.noise == 0) & ((np.arange(len(self.noise)) > 0) | (self.intercept is None))


def _squared_times(length: Array, multipliers: Array) -> Array:
    return length * (length * multipliers)  # the square alone may overflow
