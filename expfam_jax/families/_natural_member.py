"""The member of a family that has no class of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax.families._distribution import Distribution

if TYPE_CHECKING:
    from expfam_jax.families._family import Family


class NaturalMember(Distribution):
    """A member of a user's family, known by its natural parameters."""

    _family: "Family"
    _eta: Array

    @property
    def batch_shape(self) -> Shape:
        return self._eta.shape[:-1]

    @property
    def event_shape(self) -> Shape:
        if self._family._event_shape is None:
            raise ValueError("The shape of a point is not known. Give the family `event_shape=`.")
        return self._family._event_shape

    def __repr__(self) -> str:
        return f"Distribution({self._family!r}, natural={self._eta})"

    @classmethod
    def _from_natural(cls, family: "Family", eta: Array) -> Self:
        return cls._unchecked(_family=family, _eta=eta)

    def _own_family(self) -> "Family":
        return self._family

    def _arguments(self) -> dict[str, Array]:
        return {"natural": self._eta}

    def _natural(self) -> Array:
        return self._eta

    def _valid(self) -> Array:
        return self._family._over(lambda f, eta: f._in_domain(eta), (self._eta, 1))

    def _dtype(self, *values: Any) -> np.dtype:
        return self._family._dtype(self._eta, *values)

    def _map(self, fn: Callable[[Array], Array]) -> Self:
        return self._replace(_eta=fn(self._eta))

    def _attach(self, family: "Family | None") -> Self:
        return self._replace(_family=family)
