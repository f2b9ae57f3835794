"""Kernels that are a product of one factor for each feature."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import as_numbers, is_traced, require
from expfam_jax._core.casts import require_resolved
from expfam_jax._core.errors import nan_unless
from expfam_jax.kernels._catalogue.distances import UNROLLED_FEATURES, divide
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._points import Domain


class Laplacian(Kernel):
    """k(x, y) = exp(−Σ |xᵢ − yᵢ| / lengthscaleᵢ). For the Euclidean distance, see `Matern12`.

    It has no derivative in a feature where xᵢ = yᵢ, and JAX is given zero there.

    Args:
        lengthscale: A positive number, or one per feature. scikit-learn's `gamma` is its inverse.
    """

    lengthscale: Any

    _domains: ClassVar = (Domain("lengthscale", per_feature=True),)

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        require_resolved(name, points, dtype, "the lengthscale", self.lengthscale)

    def _pair(self, x: Array, y: Array) -> Array:
        def term(a: Array, b: Array, lengthscale: Array) -> Array:
            return divide(_magnitude(a - b), lengthscale)

        return jnp.exp(-_total(term, x, y, self.lengthscale))


class Periodic(Kernel):
    """k(x, y) = exp(−2 Σ sin²(π (xᵢ − yᵢ) / periodᵢ) / lengthscaleᵢ²).

    Args:
        lengthscale: A positive number, or one per feature. It has no unit.
        period: A positive number, or one per feature, in the units of the points.
    """

    lengthscale: Any
    period: Any

    _domains: ClassVar = (
        Domain("lengthscale", per_feature=True),
        Domain("period", per_feature=True),
    )

    def __init__(self, lengthscale: Any = 1.0, *, period: Any = 1.0) -> None:
        self._store(lengthscale=lengthscale, period=period)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        if not is_traced(self):
            width = np.asarray(self.period) * np.minimum(self.lengthscale, 1) / (2 * math.pi)
            require_resolved(name, points, dtype, "the width of the kernel's peaks", width)

    def _pair(self, x: Array, y: Array) -> Array:
        def term(a: Array, b: Array, lengthscale: Array, period: Array) -> Array:
            return divide(jnp.sin(math.pi * _turns(a, b, period)), lengthscale) ** 2

        return jnp.exp(-2 * _total(term, x, y, self.lengthscale, self.period))


class ChiSquared(Kernel):
    """k(x, y) = exp(−gamma · Σ (xᵢ − yᵢ)² / (xᵢ + yᵢ)), for features that are not negative.

    A feature that is zero in both points adds nothing, to the derivatives either.

    Args:
        gamma: Positive, as in scikit-learn's `chi2_kernel`.
    """

    gamma: Any

    _domains: ClassVar = (Domain("gamma"),)

    def __init__(self, gamma: Any = 1.0) -> None:
        self._store(gamma=gamma)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        if not is_traced(array := as_numbers(name, points)):
            cure = "`ChiSquared` compares counts or histograms."
            require(name, np.asarray(array) >= 0, "not be negative", array, cure)

    def _pair(self, x: Array, y: Array) -> Array:
        def term(a: Array, b: Array) -> Array:
            return (a - b) * divide(a - b, jnp.where(a + b > 0, a + b, 1))

        allowed = (x >= 0).all() & (y >= 0).all()
        return nan_unless(allowed, jnp.exp(-self.gamma * _total(term, x, y)))


def _total(term: Callable[..., Array], *arguments: Array) -> Array:
    """The sum of `term` over the features."""
    features = arguments[0].size
    vectors = [jnp.broadcast_to(argument, (features,)) for argument in arguments]
    if features > UNROLLED_FEATURES:
        return jnp.sum(term(*vectors))
    first, *rest = (term(*(vector[i] for vector in vectors)) for i in range(features))
    return sum(rest, first)


@jax.custom_jvp
def _magnitude(a: Array) -> Array:
    """|a|, with a slope of 0 at zero, where JAX's own is 1."""
    return jnp.abs(a)


_magnitude.defjvps(lambda tangent, _, a: tangent * jnp.sign(a))


@jax.custom_jvp
def _turns(a: Array, b: Array, period: Array) -> Array:
    """(a − b) / period, less the nearest whole number. Remainders are exact, however far apart."""
    difference = lax.rem(a, period) - lax.rem(b, period)
    return divide(difference - period * jnp.round(divide(difference, period)), period)


@_turns.defjvp
def _turns_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _turns(*primals), jax.jvp(lambda a, b, p: divide(a - b, p), primals, tangents)[1]
