"""The von Mises–Fisher family."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers
from expfam_jax._core.counts import Shape
from expfam_jax._special.functions.bessel import (
    bessel_ratio,
    bessel_ratio_per_kappa,
    bessel_ratio_slope,
)
from expfam_jax._special.functions.sphere import inner, normalized, polar, versine_between
from expfam_jax._special.samplers.sphere import direction_at_angle, polar_angle
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import Constraint
from expfam_jax.families._catalogue.spherical import (
    CONCENTRATION,
    Spherical,
    inverse,
    log_partition,
)
from expfam_jax.families._family import Family


def _is_unit(v: Any) -> Any:
    square = np.einsum("...i,...i", v, v) if isinstance(v, np.ndarray) else inner(v, v)
    return abs(square - 1) <= 2e-4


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

    def __init__(self, direction: Any, concentration: Any) -> None:
        if as_numbers("direction", direction).shape[-1:] == (1,):
            raise ValueError(_too_short("direction"))
        self._assign(direction=direction, concentration=concentration)

    @property
    def event_shape(self) -> Shape:
        return self.direction.shape[-1:]

    @classmethod
    def _shared_family(cls, d: int) -> Family:
        if d < 2:
            raise ValueError(_too_short("x"))
        return Family._of(
            cls,
            log_partition=log_partition,
            statistic=normalized,
            init=np.eye(1, d)[0],
            support=_is_unit,
            domain=jnp.isfinite,
            inverse=inverse,
            event_shape=(d,),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        direction, concentration = polar(eta)
        return cls._unchecked(direction=direction, concentration=concentration)

    @property
    def _dimension(self) -> int:
        return self.direction.shape[-1]

    @property
    def _mode(self) -> Array:
        return self.direction

    def _versine(self, x: Array) -> Array:
        return versine_between(x, self.direction)

    def _natural(self) -> Array:
        return self.concentration[..., None] * normalized(self.direction)

    def _mean(self) -> Array:
        ratio = bessel_ratio(self._dimension, self.concentration)
        return ratio[..., None] * normalized(self.direction)

    def _variance(self) -> Array:
        d, kappa = self._dimension, self.concentration[..., None]
        along, across = self._shares()
        return along * bessel_ratio_slope(d, kappa) + across * bessel_ratio_per_kappa(d, kappa)

    def _sample(self, key: Array, shape: Shape) -> Array:
        key, across_key = jax.random.split(key)
        angle = polar_angle(key, self._dimension, jnp.broadcast_to(self.concentration, shape))
        return direction_at_angle(across_key, normalized(self.direction), angle)

    def _unit_errors(self) -> dict[str, Array]:
        across, along = self._polar_errors()
        return {
            "direction": across[..., None] * jnp.sqrt(self._shares()[1]),
            "concentration": along,
        }

    def _shares(self) -> tuple[Array, Array]:
        """μᵢ² and 1 − μᵢ², which for an entry near one is the sum of the other squares."""
        squares = normalized(self.direction) ** 2
        large = squares > 0.75
        others = jnp.sum(jnp.where(large, 0, squares), axis=-1, keepdims=True)
        return squares, jnp.where(large, others, 1 - squares)


def _too_short(name: str) -> str:
    return f"`{name}` must have at least 2 entries along its last axis. For a sign, use Bernoulli."
