"""Kernels that are functions of the dot product of the two points."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import HIGHEST, as_numbers, is_traced
from expfam_jax._core.pytree import static
from expfam_jax.kernels._kernel import Domain, Kernel


class Linear(Kernel):
    """k(x, y) = xᵀy."""

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.dot(x, y, precision=HIGHEST)


class Polynomial(Kernel):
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
        if is_traced(degree):
            raise TypeError("`degree` cannot be traced. Pass a Python integer, or mark it static.")
        number = as_numbers("degree", degree)
        if number.ndim or not (float(number).is_integer() and float(number) >= 1):
            raise ValueError(f"`degree` must be a whole number of at least 1, but it is {degree}.")
        self._set(degree=int(degree))
        self._store(scale=scale, offset=offset)

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return (self.scale * jnp.dot(x, y, precision=HIGHEST) + self.offset) ** self.degree
