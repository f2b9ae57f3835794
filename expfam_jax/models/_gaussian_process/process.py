"""The posterior's mean, variance and covariance. All of it runs with x64 on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import can_pad, own_rows, padded, padded_size, size_for
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import corner, in_identity
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._gaussian_process import matrix_free
from expfam_jax.models._shared.expansion import expansion, is_staged

_AT_ONCE, _BY_CG = 1024, 64


class Process(NamedTuple):
    """A Gaussian process given its data, in float64."""

    kernel: Kernel
    noise: Array
    mean: Array
    x: Array
    coefficients: Array
    factor: Any
    """That of the covariance of y, or None."""

    def predict(self, x: Any) -> Any:
        return expansion(self.kernel, x, self.x, self.coefficients, self.mean)

    def variance(self, x: Any) -> Any:
        kernel, new, points = prepare(self.kernel, x, self.x)
        size, explain = self._explainer(kernel, points, new)
        if not can_pad(self, new):
            return jnp.concatenate(
                [explain(new[i : i + size], _variances) for i in range(0, len(new), size)]
            )
        rows, size = np.asarray(new), min(size, padded_size(len(new), len(self.x) / 8))
        parts = (
            explain(padded(rows[i : i + size], size), _variances) for i in range(0, len(new), size)
        )
        return np.concatenate(list(parts))[: len(new)]

    def covariance(self, x: Any) -> Any:
        kernel, new, points = prepare(self.kernel, x, self.x)
        count, size = len(new), size_for(new, self, degree=2)
        require_room("The covariance", (size, size + len(self.x)), new.dtype, "Use `variance`.", 8)
        matrix = self._explainer(kernel, points, new)[1](padded(new, size), _covariances)
        return matrix if size == count else corner(matrix, count, count)

    def _explainer(self, kernel: Kernel, points: Any, new: Any) -> tuple[int, Callable[..., Array]]:
        """For so many new points at a time, a function of them and of `_variances` or the like."""
        if self.factor is None and is_staged(kernel, points, new, self.noise):
            return _AT_ONCE, lambda new, fn: matrix_free.explain(
                kernel, points, self.noise, new, fn
            )
        if self.factor is None:
            return _BY_CG, matrix_free.Operator(kernel, points, self.noise).explain
        count, size, factor = len(points), size_for(points, self, degree=3), self.factor
        given = (
            padded(points, size),
            np.int32(count),
            factor if size == count else in_identity(factor, size),
        )
        return _AT_ONCE, lambda new, fn: _by_factor(kernel, *given, new, fn)


def _variances(kernel: Kernel, new: Array, a: Array, b: Array) -> Array:
    """aᵀb is the covariance that the data explain."""
    return jnp.maximum(checked_diagonal(kernel, new) - jnp.sum(a * b, axis=0), 0)


def _covariances(kernel: Kernel, new: Array, a: Array, b: Array) -> Array:
    explained = dot(a.T, b)
    return _gram(kernel, new, None) - (explained + explained.T) / 2


@compiled(static_argnums=5)
def _by_factor(
    kernel: Kernel, points: Array, count: Any, factor: Array, new: Array, fn: Any
) -> Array:
    cross = jnp.where(own_rows(len(points), count)[:, None], _gram(kernel, points, new), 0)
    whitened = jax.scipy.linalg.solve_triangular(factor, cross, lower=True)
    return fn(kernel, new, whitened, whitened)
