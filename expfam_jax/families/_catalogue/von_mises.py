"""The von Mises family."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._special.functions.bessel import bessel_ratio_complement
from expfam_jax._special.functions.sphere import angle_difference, polar, versine
from expfam_jax._special.samplers.sphere import polar_angle
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import REAL
from expfam_jax.families._catalogue.spherical import (
    CONCENTRATION,
    Spherical,
    inverse,
    log_partition,
)
from expfam_jax.families._family import Family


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

    def __init__(self, loc: Any, concentration: Any) -> None:
        self._assign(loc=loc, concentration=concentration)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            cls,
            log_partition=log_partition,
            statistic=lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)]),
            init=[1.0, 0.0],
            domain=jnp.isfinite,
            inverse=inverse,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        unit, length = polar(eta)
        return cls._unchecked(loc=jnp.arctan2(unit[..., 1], unit[..., 0]), concentration=length)

    @property
    def _dimension(self) -> int:
        return 2

    @property
    def _mode(self) -> Array:
        return self.loc

    def _versine(self, x: Array) -> Array:
        return versine(angle_difference(x, self.loc))

    def _natural(self) -> Array:
        unit = jnp.stack([jnp.cos(self.loc), jnp.sin(self.loc)], axis=-1)
        return self.concentration[..., None] * unit

    def _mean(self) -> Array:
        return angle_difference(self.loc, 0.0)

    def _variance(self) -> Array:
        return bessel_ratio_complement(2, self.concentration)

    def _sample(self, key: Array, shape: Shape) -> Array:
        key, side_key = jax.random.split(key)
        angle = polar_angle(key, 2, jnp.broadcast_to(self.concentration, shape))
        left = jax.random.bits(side_key, shape, jnp.uint8) < 128
        return angle_difference(self.loc, jnp.where(left, angle, -angle))

    def _unit_errors(self) -> dict[str, Array]:
        across, along = self._polar_errors()
        return {"loc": across, "concentration": along}
