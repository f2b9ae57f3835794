"""The von Mises and von Mises–Fisher families: φ is a unit vector, and η = κ μ."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers
from expfam_jax._special.functions import bessel, sphere
from expfam_jax._special.samplers.sphere import direction_at_angle, polar_angle
from expfam_jax.families._base.parameters import of_unit_size
from expfam_jax.families._catalogue import REAL, Constraint, Definition, Distribution, Family, Shape
from expfam_jax.families._fitting import Information, found
from expfam_jax.families._scalar import charts
from expfam_jax.families._scalar.tails import Tails

CONCENTRATION = Constraint("be finite and at least 0", lambda v: (v >= 0) & (v < np.inf))


class Spherical(Distribution):
    """A subclass supplies `_dimension`, `_mode` and `_versine`."""

    concentration: Array

    @property
    def _dimension(self) -> int:
        raise NotImplementedError

    @property
    def _mode(self) -> Array:
        """The most likely x."""
        raise NotImplementedError

    def _versine(self, x: Array) -> Array:
        """1 − cos of the angle between x and the mode."""
        raise NotImplementedError

    def _log_prob(self, x: Array, supported: Array) -> Array:
        d, kappa = self._dimension, self.concentration
        return -kappa * self._versine(x) - (bessel.log_scaled(d, kappa) + bessel.log_sphere_area(d))

    def _entropy(self) -> Array:
        d = self._dimension
        return bessel.entropy(d, self.concentration) + bessel.log_sphere_area(d)

    def _kl(self, other: Self) -> Array:
        ours, theirs = self.concentration, other.concentration
        radial, ratio = bessel.divergence(self._dimension, ours, theirs, theirs - ours)
        return radial + theirs * ratio * self._versine(other._mode)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        phi = family._over(lambda f, x: f._phi(x, weights.dtype), (x, cls._event_ndim))
        return (Information.of(weights, phi, _square),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        mu = blocks[0].mean.value
        # The variances of a unit vector sum to 1 − ‖μ‖², without the cancellation.
        spread = jnp.sum(blocks[0].value, axis=-1)
        eta = mu * bessel.inverse_ratio(mu.shape[-1], spread)[..., None]
        resolved = spread > (2 * jnp.finfo(mu.dtype).eps) ** 2
        return cls._from_natural(family, eta), found(varies & resolved)

    def _polar_errors(self) -> tuple[Array, Array]:
        """The standard errors of an angle across the mode, and of the concentration."""
        d, kappa = self._dimension, self.concentration
        return (kappa * bessel.ratio(d, kappa)) ** -0.5, bessel.ratio_slope(d, kappa) ** -0.5


def log_partition(eta: Array) -> Array:
    return bessel.log_of_norm(eta) + bessel.log_sphere_area(len(eta))


def inverse(mu: Array) -> Array:
    spread = 1 - sphere.inner(mu, mu)
    resolved = spread > 4 * jnp.finfo(mu.dtype).eps
    return mu * bessel.inverse_ratio(len(mu), jnp.where(resolved, spread, jnp.nan))


def _square(x: Array, centre: Array, step: Array) -> Array:
    return step * step


class VonMises(Spherical):
    """The distribution of an angle with density proportional to exp(concentration cos(x − loc)).

    η = κ (cos loc, sin loc), φ = (cos x, sin x), h = 1 and A = log(2π I₀(‖η‖)). A concentration κ
    of 0 is the uniform distribution.

    Angles are in radians and the density is periodic, so x and `loc` may be any finite number.
    Draws and a fitted `loc` lie in [−π, π]. The moments are circular: `mean` is `loc`, brought
    into that range, and `variance` is 1 − E cos(x − loc).
    """

    loc: Array
    _constraints: ClassVar = {"loc": REAL, "concentration": CONCENTRATION}
    _numerical: ClassVar = True

    def __init__(self, loc: Any, concentration: Any) -> None:
        self._assign(loc=loc, concentration=concentration)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {
            "loc": (1 + given["concentration"]) ** -0.5,
            "concentration": given["concentration"],
        }

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=log_partition,
            statistic=lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)]),
            init=[1.0, 0.0],
            domain=jnp.isfinite,
            inverse=inverse,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        unit, length = sphere.polar(eta)
        return cls._unchecked(loc=jnp.arctan2(unit[..., 1], unit[..., 0]), concentration=length)

    @property
    def _dimension(self) -> int:
        return 2

    @property
    def _mode(self) -> Array:
        return self.loc

    def _versine(self, x: Array) -> Array:
        return sphere.versine(sphere.angle_difference(x, self.loc))

    def _natural(self) -> Array:
        unit = jnp.stack([jnp.cos(self.loc), jnp.sin(self.loc)], axis=-1)
        return self.concentration[..., None] * unit

    def _mean(self) -> Array:
        return sphere.angle_difference(self.loc, 0.0)

    def _variance(self) -> Array:
        return bessel.ratio_complement(2, self.concentration)

    def _likeliest(self) -> Array:
        return self._mean()

    def _tails(self) -> Tails:
        """Counted from −π, where the draws begin."""
        return Distribution._tails(
            _Arc._unchecked(loc=self._mean(), concentration=self.concentration)
        )

    def _chart(self) -> charts.Chart:
        return charts.VonMisesChart(self._mean(), self.concentration)

    def _sample(self, key: Array, shape: Shape) -> Array:
        key, side_key = jax.random.split(key)
        angle = polar_angle(key, 2, jnp.broadcast_to(self.concentration, shape))
        left = jax.random.bits(side_key, shape, jnp.uint8) < 128
        return sphere.angle_difference(self.loc, jnp.where(left, angle, -angle))

    def _unit_errors(self) -> dict[str, Array]:
        across, along = self._polar_errors()
        return {"loc": across, "concentration": along}


def _is_unit(v: Any) -> Any:
    square = np.einsum("...i,...i", v, v) if isinstance(v, np.ndarray) else sphere.inner(v, v)
    return abs(square - 1) <= 2e-4


class _Arc(VonMises):
    """One turn of the density, for the quadrature."""

    @classmethod
    def _shared_family(cls) -> Family:
        functions = VonMises._sized_family()._functions
        return Family._of(init=[1.0, 0.0], support=lambda x: abs(x) <= np.pi, **functions)

    def _landmarks(self) -> Any:
        return [self.loc]


class VonMisesFisher(Spherical):
    """The distribution of a unit vector with density proportional to exp(concentration μᵀx).

    η = κ μ for μ = `direction`, φ = x, h = 1 on the sphere's surface measure, and in d dimensions
    A = log((2π)^(d/2) I_ν(‖η‖) / ‖η‖^ν) with ν = d/2 − 1. A concentration κ of 0 is the uniform
    distribution.

    `direction` and x have d ≥ 2 entries along their last axis. Their lengths must be within 1e-4
    of one, and only their directions count. `variance` is that of each entry of x.

    η = 0 has no direction. `from_natural` and `fit` give it the first axis and a negligible
    concentration, not 0, so that first derivatives pass through it.
    """

    direction: Array
    _event_ndim: ClassVar = 1
    _constraints: ClassVar = {
        "direction": Constraint("have length one (divide it by its norm)", _is_unit, 1),
        "concentration": CONCENTRATION,
    }
    _unit_power: ClassVar = 2

    def __init__(self, direction: Any, concentration: Any) -> None:
        if as_numbers("direction", direction).shape[-1:] == (1,):
            raise ValueError(_too_short("direction"))
        self._assign(direction=of_unit_size(direction, 2), concentration=concentration)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        width = (1 + given["concentration"][..., None]) ** -0.5
        return {"direction": width, "concentration": given["concentration"]}

    @classmethod
    def _shared_family(cls, d: int) -> Family:
        if d < 2:
            raise ValueError(_too_short("x"))
        return Family._of(
            log_partition=log_partition,
            statistic=sphere.normalized,
            init=np.eye(1, d)[0],
            support=_is_unit,
            domain=jnp.isfinite,
            inverse=inverse,
            event_shape=(d,),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        direction, concentration = sphere.polar(eta)
        return cls._unchecked(direction=direction, concentration=concentration)

    @property
    def _dimension(self) -> int:
        return self.direction.shape[-1]

    @property
    def _mode(self) -> Array:
        return self.direction

    def _versine(self, x: Array) -> Array:
        return sphere.versine_between(x, self.direction)

    def _natural(self) -> Array:
        return self.concentration[..., None] * sphere.normalized(self.direction)

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        def one(family: Definition, eta: Array, vector: Array) -> Array:
            """A depends on ‖η‖ alone, so it has one curvature along η and another across it."""
            unit, length = sphere.polar(eta)
            mean, bent = jax.jvp(jax.grad(family._a), (length * unit,), (unit,))
            along = unit * jnp.sum(unit * vector)
            return along / jnp.sum(bent * unit) + (vector - along) * (length / jnp.sum(mean * unit))

        return family._over(one, (eta, 1), (vector, 1))

    def _mean(self) -> Array:
        ratio = bessel.ratio(self._dimension, self.concentration)
        return ratio[..., None] * sphere.normalized(self.direction)

    def _variance(self) -> Array:
        d, kappa = self._dimension, self.concentration[..., None]
        along, across = self._shares()
        return along * bessel.ratio_slope(d, kappa) + across * bessel.ratio_per_kappa(d, kappa)

    def _likeliest(self) -> Array:
        return self._mode

    def _sample(self, key: Array, shape: Shape) -> Array:
        key, across_key = jax.random.split(key)
        angle = polar_angle(key, self._dimension, jnp.broadcast_to(self.concentration, shape))
        return direction_at_angle(across_key, sphere.normalized(self.direction), angle)

    def _unit_errors(self) -> dict[str, Array]:
        across, along = self._polar_errors()
        direction = across[..., None] * jnp.sqrt(self._shares()[1])
        return {"direction": direction, "concentration": along}

    def _shares(self) -> tuple[Array, Array]:
        """μᵢ² and 1 − μᵢ², which for an entry near one is the sum of the other squares."""
        squares = sphere.normalized(self.direction) ** 2
        large = squares > 0.75
        others = jnp.sum(jnp.where(large, 0, squares), axis=-1, keepdims=True)
        return squares, jnp.where(large, others, 1 - squares)


def _too_short(name: str) -> str:
    return f"`{name}` must have at least 2 entries along its last axis. For a sign, use Bernoulli."
