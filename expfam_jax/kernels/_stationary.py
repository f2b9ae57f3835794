"""Kernels that are functions of the distance between the two points."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import warn_if_blurred
from expfam_jax.kernels._kernel import Domain, Kernel

# XLA reduces a short last axis slowly, but vectorises a written-out sum across the pairs.
_UNROLLED_FEATURES = 8


class Stationary(Kernel):
    """A function, `_profile`, of the squared distance in lengthscales."""

    lengthscale: Any

    _domains: ClassVar = (Domain("lengthscale", per_feature=True),)

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)

    def _profile(self, squared: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        warn_if_blurred(name, points, dtype, "lengthscale", self.lengthscale)

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        # Subtract, scale, square: any other order loses the digits of shifted points, or
        # overflows on extreme units.
        x, y = jnp.atleast_1d(x), jnp.atleast_1d(y)
        scale = jnp.broadcast_to(self.lengthscale, x.shape)
        if x.size > _UNROLLED_FEATURES:
            return self._profile(jnp.sum(_divide(x - y, scale) ** 2))
        first, *rest = (_divide(x[i] - y[i], scale[i]) ** 2 for i in range(x.size))
        return self._profile(sum(rest, first))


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
        super().__init__(lengthscale)

    def _profile(self, squared: jax.Array) -> jax.Array:
        return jnp.exp(-squared / 2)


@jax.custom_jvp
def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """a / b. JAX's own derivative squares b, and so is 0 or NaN beyond 1e±19 in float32."""
    return a / b


@_divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (a, b), (da, db) = primals, tangents
    ratio = _divide(a, b)
    return ratio, (da - ratio * db) * _divide(jnp.ones_like(b), b)
