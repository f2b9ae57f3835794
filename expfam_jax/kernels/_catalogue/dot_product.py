"""Kernels that are functions of the dot product of the two points."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import HIGHEST
from expfam_jax._core.counts import as_count
from expfam_jax._core.pytree import static
from expfam_jax.kernels._kernel import Kernel, Transformed
from expfam_jax.kernels._points import Domain


class DotProduct(Kernel):
    """A function, `_profile`, of xᵀy. `vmap` turns its pairs into one matrix product."""

    _lean: ClassVar = True

    def _profile(self, product: jax.Array) -> jax.Array:
        return product

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self._profile(jnp.dot(x, y, precision=HIGHEST))


class Linear(DotProduct):
    """k(x, y) = xᵀy."""


def from_features(phi: Callable[[jax.Array], Any]) -> Kernel:
    """The kernel φ(x)ᵀφ(y), which is `Linear().on_transformed(phi)`.

    Args:
        phi: Takes one point to a number or a vector, and can be traced by JAX. If it is a pytree,
            its arrays and floats are the kernel's leaves.
    """
    return Transformed(Linear(), phi)


class Polynomial(DotProduct):
    """k(x, y) = (scale · xᵀy + offset) ** degree.

    Args:
        degree: A whole number, at least 1. It is part of the tree's structure, not a leaf.
        scale: Positive; scikit-learn's `gamma`.
        offset: Not negative; scikit-learn's `coef0`.

    Raises:
        ValueError: An argument is outside its domain, where the kernel would not be positive
            semidefinite. A traced `scale` or `offset` gives NaN values instead.
    """

    degree: int = static()
    scale: Any
    offset: Any

    _domains: ClassVar = (Domain("scale"), Domain("offset", zero=True))

    def __init__(self, degree: int = 2, *, scale: Any = 1.0, offset: Any = 1.0) -> None:
        self._set(degree=as_count("degree", degree))
        self._store(scale=scale, offset=offset)

    def _profile(self, product: jax.Array) -> jax.Array:
        return (self.scale * product + self.offset) ** self.degree


class Sigmoid(DotProduct):
    """k(x, y) = tanh(scale · xᵀy + offset). It is not positive semidefinite.

    Args:
        scale: Positive; scikit-learn's `gamma`.
        offset: Of either sign; scikit-learn's `coef0`.
    """

    scale: Any
    offset: Any

    _domains: ClassVar = (Domain("scale"), Domain("offset", signed=True))

    def __init__(self, *, scale: Any = 1.0, offset: Any = 1.0) -> None:
        self._store(scale=scale, offset=offset)

    def _profile(self, product: jax.Array) -> jax.Array:
        return jnp.tanh(self.scale * product + self.offset)


class Cosine(DotProduct):
    """k(x, y) = xᵀy / (‖x‖ ‖y‖), and 0 if either point is zero, as in scikit-learn."""

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return super()._pair(_direction(x), _direction(y))

    def _diagonal(self, x: jax.Array) -> jax.Array:
        return (x != 0).reshape(len(x), -1).any(axis=1).astype(x.dtype)


def _direction(x: jax.Array) -> jax.Array:
    # Shrink or stretch first, so that the squares neither overflow nor vanish.
    largest = jnp.minimum(abs(jax.lax.stop_gradient(x)).max(), jnp.finfo(x.dtype).max / 16)
    nonzero = largest != 0
    x = jnp.where(nonzero, x / jnp.where(nonzero, largest, 1), 0)
    return x / jnp.sqrt(jnp.where(nonzero, jnp.sum(x * x), 1))
