"""A start for the search that is the same in any units of the points."""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.padding import first_rows, padded, size_for
from expfam_jax.kernels import ChiSquared, Constant, Kernel, Laplacian, Polynomial, Sigmoid
from expfam_jax.kernels._catalogue.stationary import Stationary
from expfam_jax.kernels._kernel import Binary, Columns, Product, Unary
from expfam_jax.kernels._matrices.padded import diagonal


def in_units_of(kernel: Kernel, x: Any) -> Kernel:
    """With hyperparameters of the size of the points that each part sees.

    Parts that see the same points keep the ratios of their lengthscales. A period is the user's
    knowledge, and stays.
    """
    x = np.asarray(x)
    lengths = list(_lengthscales(kernel))
    return _rescaled(kernel, x, float(np.exp(np.mean(lengths))) if lengths else 1.0)


def _lengthscales(kernel: Any) -> Any:
    """The mean logarithm of those of each part that sees the points as they are."""
    if isinstance(kernel, Stationary | Laplacian):
        yield np.log(np.asarray(kernel.lengthscale)).mean()
    elif isinstance(kernel, Binary) or _sees_points(kernel):
        for part in kernel._parts():
            yield from _lengthscales(part)


def _sees_points(kernel: Kernel) -> bool:
    return isinstance(kernel, Unary) and type(kernel)._before is Unary._before


def _rescaled(kernel: Kernel, x: np.ndarray, typical: float) -> Kernel:
    rows = x.reshape(len(x), -1)
    if isinstance(kernel, Stationary | Laplacian):
        given, spreads = np.asarray(kernel.lengthscale), (rows - rows[0]).std(axis=0)
        unit = spreads if given.ndim else np.mean(spreads**2) ** 0.5
        ratio = np.exp(np.log(given).mean()) / typical
        return kernel._replace(lengthscale=np.where(unit > 0, ratio * unit, given))
    if isinstance(kernel, Polynomial | Sigmoid):
        size = np.mean(np.sum(rows**2, axis=1))
        return kernel._replace(scale=np.asarray(1 / size)) if size else kernel
    if isinstance(kernel, ChiSquared):
        size = np.mean(rows.sum(axis=1))
        return kernel._replace(gamma=np.asarray(1 / size)) if size else kernel
    if isinstance(kernel, Binary):
        left, right = (_rescaled(part, x, typical) for part in kernel._parts())
        if isinstance(kernel, Product):
            left, right = _as_variance(left, right, x), _as_variance(right, left, x)
        return kernel._replace(left=left, right=right)
    if not isinstance(kernel, Unary):
        return kernel
    if _sees_points(kernel):
        return kernel._replace(kernel=_rescaled(kernel.kernel, x, typical))
    if isinstance(kernel, Columns):
        images = rows[:, kernel.columns]
    else:
        images = first_rows(_images(kernel, padded(x, size_for(x, kernel))), len(x))
    return kernel._replace(kernel=in_units_of(kernel.kernel, images))


def _as_variance(factor: Kernel, other: Kernel, x: np.ndarray) -> Kernel:
    """A constant is divided by the mean variance of what it multiplies."""
    if not isinstance(factor, Constant) or isinstance(other, Constant | Stationary):
        return factor
    size = abs(float(diagonal(other, x).mean()))
    return factor._replace(value=np.asarray(factor.value) / (size or 1))


@compiled
def _images(kernel: Unary, x: Array) -> Array:
    return jax.vmap(kernel._before)(x)
