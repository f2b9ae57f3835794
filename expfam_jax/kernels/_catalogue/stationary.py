"""Kernels that are functions of the distance between the two points."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from expfam_jax._core.casts import require_resolved
from expfam_jax._special import log1p
from expfam_jax.kernels._catalogue.distances import divide, squared_distance, squared_distances
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._points import Domain


class Stationary(Kernel):
    """A function, `_profile`, of the squared distance in lengthscales."""

    lengthscale: Any

    _domains: ClassVar[tuple[Domain, ...]] = (Domain("lengthscale", per_feature=True),)
    _lean: ClassVar = True
    _steepness: ClassVar[float] = 0.5
    """The largest size of the profile's slope."""

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)

    def _profile(self, squared: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        require_resolved(name, points, dtype, "the lengthscale", self.lengthscale)

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        scale = jnp.broadcast_to(self.lengthscale, (x.size,))
        return self._profile(squared_distance(x.reshape(-1), y.reshape(-1), scale))

    def _block(self, x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
        scale = jnp.broadcast_to(self.lengthscale, x.shape[1:])
        return self._profile(squared_distances(x, y, scale, self._steepness))


class RBF(Stationary):
    """k(x, y) = exp(−r²/2), where r = ‖(x − y) / lengthscale‖.

    Args:
        lengthscale: A positive number, or one per feature. scikit-learn's `gamma` is
            1 / (2 · lengthscale²).

    Raises:
        ValueError: `lengthscale` is not finite and positive. If it is traced, the kernel's
            values are NaN instead.
    """

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)

    def _profile(self, squared: jax.Array) -> jax.Array:
        return jnp.exp(-squared / 2)


class Matern(Stationary):
    _order: ClassVar[int]
    """Twice the smoothness."""

    def _profile(self, squared: jax.Array) -> jax.Array:
        return _matern(self._order * squared, self._order)


class Matern12(Matern):
    """k(x, y) = exp(−r), with r and `lengthscale` as for `RBF`.

    It has no derivative at x = y, where JAX is given zero.
    """

    _order: ClassVar = 1
    _steepness: ClassVar = math.inf

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)


class Matern32(Matern):
    """k(x, y) = (1 + √3 r) exp(−√3 r), with r and `lengthscale` as for `RBF`."""

    _order: ClassVar = 3
    _steepness: ClassVar = 3 / 2

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)


class Matern52(Matern):
    """k(x, y) = (1 + √5 r + 5r²/3) exp(−√5 r), with r and `lengthscale` as for `RBF`."""

    _order: ClassVar = 5
    _steepness: ClassVar = 5 / 6

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)


class RationalQuadratic(Stationary):
    """k(x, y) = (1 + r²/2α)^−α, with r and `lengthscale` as for `RBF`, and a positive `alpha`."""

    alpha: Any

    _domains: ClassVar = (*Stationary._domains, Domain("alpha"))

    def __init__(self, lengthscale: Any = 1.0, *, alpha: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale, alpha=alpha)

    def _profile(self, squared: jax.Array) -> jax.Array:
        return jnp.exp(-self.alpha * log1p(divide(squared, 2 * self.alpha)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _matern(t: jax.Array, order: int) -> jax.Array:
    """The profile of smoothness order/2 at t = order·r²."""
    t = jnp.minimum(t, 1e6)  # beyond which it is zero, but an infinite t would make it NaN
    root = jnp.sqrt(t)
    return jnp.exp(-root) * (1 if order == 1 else 1 + root if order == 3 else 1 + root + t / 3)


@_matern.defjvp
def _matern_jvp(order: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Each order's slope is the order below, so no root is differentiated at zero."""
    (t,), value = primals, _matern(*primals, order)
    if order > 1:
        return value, tangents[0] * (_matern(t, order - 2) / (4 - 2 * order))
    return value, tangents[0] * jnp.where(t > 0, -0.5 * value / jnp.sqrt(jnp.where(t > 0, t, 1)), 0)
