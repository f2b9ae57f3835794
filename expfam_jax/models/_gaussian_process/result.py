"""A Gaussian process given its data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, dot, is_ok, is_staging, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.labels import Labels, columns_by_name
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import can_pad, own_rows, padded, padded_size, size_for
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import in_float64
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import corner, in_identity
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._gaussian_process.matrix_free import Operator
from expfam_jax.models._shared.expansion import expansion

_AT_ONCE, _BY_CG = 1024, 64


class GaussianProcessFit(Pytree):
    """The posterior of the function. Unless it was traced, its arrays are NumPy's, in float64.

    Attributes:
        kernel: The prior covariance, with its fitted hyperparameters.
        noise: The standard deviation of y about the function.
        mean: The prior mean, a constant.
        x: The training points.
        coefficients: The posterior mean is `mean` + Σᵢ kernel(z, x[i]) · coefficients[i].
        log_marginal_likelihood: The log density of y.
        likelihood_error: The standard error of that under "cg", where it is an estimate; else 0.
        status: How the search for the hyperparameters ended.
        steps: Of that search.
        solver: "cholesky" or "cg".
    """

    kernel: Kernel
    noise: Array
    mean: Array
    x: Array
    coefficients: Array
    log_marginal_likelihood: Array
    likelihood_error: Array
    status: Array
    steps: Array
    _factor: Any
    solver: str = static()
    _columns: Labels = static(default=None)

    @property
    def ok(self) -> Array:
        """Whether the search converged, and the matrix could be solved with."""
        return is_ok(self.status)

    def predict(self, x: Any) -> Array:
        """The function's posterior mean at each row of `x`."""
        return self._at(x, lambda g, x: expansion(g.kernel, x, g.x, g.coefficients, g.mean))

    def variance(self, x: Any) -> Array:
        """The function's posterior variance at each row. For that of a new y, add `noise`²."""
        return self._at(x, GaussianProcessFit._variance)

    def covariance(self, x: Any) -> Array:
        """The function's posterior covariance between the rows of `x`."""
        return self._at(x, GaussianProcessFit._covariance)

    def _at(self, x: Any, fn: Callable[[Any, Any], Any]) -> Any:
        x = columns_by_name("x", x, self._columns)
        if is_traced(self, x) or is_staging():
            return fn(self, x)
        return in_float64(fn, self, np.asarray(x, float) if self._is_points(x) else x)

    def _is_points(self, x: Any) -> bool:
        if isinstance(x, Pytree):
            return False
        if (shape := as_numbers("x", x).shape)[1:] != self.x.shape[1:]:
            raise ValueError(
                f"`x` must have the columns of the training points, of shape {self.x.shape}, but "
                f"has shape {shape}. Give one row per point."
            )
        return True

    def _explainer(self, kernel: Kernel, points: Any) -> tuple[int, Callable[..., Array]]:
        """For so many new points at a time, a function of them and of `_variances` or the like."""
        if self._factor is None:
            if is_traced(self) or is_staging():
                raise TypeError('Variances of a fit with solver="cg" cannot be traced.')
            operator = Operator(kernel, points, self.noise)
            return _BY_CG, operator.explain
        count, size, factor = len(points), size_for(points, self, degree=3), self._factor
        given = (
            padded(points, size),
            np.int32(count),
            factor if size == count else in_identity(factor, size),
        )
        return _AT_ONCE, lambda new, fn: _by_factor(kernel, *given, new, fn)

    def _variance(self, x: Any) -> Any:
        kernel, new, points = prepare(self.kernel, x, self.x)
        size, explain = self._explainer(kernel, points)
        if not can_pad(self, new):
            return jnp.concatenate(
                [explain(new[i : i + size], _variances) for i in range(0, len(new), size)]
            )
        rows, size = np.asarray(new), min(size, padded_size(len(new), len(self.x) / 8))
        parts = (
            explain(padded(rows[i : i + size], size), _variances) for i in range(0, len(new), size)
        )
        return np.concatenate(list(parts))[: len(new)]

    def _covariance(self, x: Any) -> Any:
        kernel, new, points = prepare(self.kernel, x, self.x)
        count, size = len(new), size_for(new, self, degree=2)
        require_room("The covariance", (size, size + len(self.x)), new.dtype, "Use `variance`.", 8)
        matrix = self._explainer(kernel, points)[1](padded(new, size), _covariances)
        return matrix if size == count else corner(matrix, count, count)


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
    whitened = jax.scipy.linalg.solve_triangular(factor.astype(new.dtype), cross, lower=True)
    return fn(kernel, new, whitened, whitened)
