"""Besag's pseudo-likelihood: a logistic GLM of each spin on the rest, all in the same passes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.devices import sent
from expfam_jax._core.xla import opaque, stored
from expfam_jax._glm.response import response_of
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Dense
from expfam_jax._rows.streamed import Streamed
from expfam_jax.families import Bernoulli, Categorical
from expfam_jax.families._structured import boundary
from expfam_jax.models._spins.data import Data, features
from expfam_jax.optimize._drivers import OnStep
from expfam_jax.optimize._loop import Minimum
from expfam_jax.optimize._objective import Evaluation, Products
from expfam_jax.optimize._products import minimize_by_products
from expfam_jax.optimize._stopping import Stopping


def fit(
    data: Data, alpha: float, tolerance: float, max_steps: int, on_step: OnStep
) -> tuple[np.ndarray, np.ndarray, Minimum[np.ndarray]]:
    """The fields and couplings. A coupling is the mean of what its two regressions find."""
    objective = _Objective(data, alpha)
    if not alpha:  # short of this, a finite minimum cannot be told from couplings that run off
        tolerance = min(tolerance, 1e-4)
    stopping = Stopping(tolerance, gradient_noise=8 * np.finfo(float).eps, max_steps=max_steps)
    result = minimize_by_products(objective, objective.start(), stopping, on_step)
    intercepts, slopes = objective.lift(result.x)
    if not alpha:
        objective.require_finite(result, max(100 * tolerance**2, 1e-13))
    couplings = (slopes + slopes.T) / 2
    return intercepts - data.mean @ couplings, couplings, result


class _Whitening(NamedTuple):
    """From the solver's x to the regressions' intercepts and slopes, and back for a gradient."""

    matrix: Array
    own: Array
    """For each spin, an orthonormal basis of the directions that involve it."""
    between: Array

    def lift(self, x: Array) -> tuple[Array, Array]:
        table = x.reshape(-1, len(self.matrix))
        return table[0], self.matrix @ self._without_own(table[1:]) * self.between

    def lower(self, grad: Any, at: Any, alpha: float) -> Array:
        """With the penalty's gradient."""
        slopes = self.matrix @ ((grad[1] + alpha * at[1]) * self.between)
        return jnp.append(grad[0], self._without_own(slopes))

    def _without_own(self, slopes: Array) -> Array:
        by_spin = slopes.reshape(len(slopes), len(self.own), -1).swapaxes(0, 1)
        return (by_spin - self.own @ (self.own.mT @ by_spin)).swapaxes(0, 1).reshape(slopes.shape)


class _Objective:
    """The sum of the regressions' mean losses. Column j of x predicts feature j's local field.

    Its first entry is the intercept, and the rest are slopes on the whitened features, less the
    directions that would involve the spin itself.
    """

    def __init__(self, data: Data, alpha: float) -> None:
        self.data, self.alpha, (spins, width) = data, alpha, (data.space.spins, data.space.width)
        self.rows = Streamed(Dense(data.codes), padded=False, block=512)
        # Once, by NumPy: JAX's factorisations would make each process wait to import SciPy.
        variances, axes = np.linalg.eigh(data.covariance + alpha * np.eye(width))
        if not variances[0] > 1e-13 * variances[-1]:
            raise boundary.runs_off(data.by_spin(axes[:, 0]), data.names)
        matrix = axes / np.sqrt(variances) @ axes.T
        own = np.linalg.qr(matrix.reshape(spins, -1, width).mT)[0]
        self.whitening = sent(_Whitening(matrix, own, data.between))

    def start(self) -> np.ndarray:
        """Independent spins."""
        data = self.data
        intercepts = np.log(np.einsum("iviv->iv", data.shares)) @ data.basis / data.space.values
        return np.append(intercepts, np.zeros(data.space.width**2))

    def lift(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.run(_Whitening.lift, self.whitening, x)

    def __call__(self, x: np.ndarray, _: bool) -> Evaluation:
        data = self.data
        given = data.weights, (data.basis, data.mean), self.whitening, self.alpha
        value, grad, variance, at = self.rows.stage(_evaluate, *given, x)[0]

        def product(v: np.ndarray) -> np.ndarray:
            return self.rows.stage(_hessian_times, *given, at, v)[0]

        diagonal = np.tile(variance + min(self.alpha, 1), len(variance) + 1)
        return Evaluation(value, grad, lambda: Products(product, diagonal))

    def require_finite(self, result: Minimum[np.ndarray], flat: float) -> None:
        """Where some rows are predicted for sure, look for a direction with no curvature left."""
        data, at = self.data, self.lift(result.x)
        used, d = data.weights[data.weights > 0], data.space.values - 1
        given = data.weights, data.basis, data.mean
        surest = self.rows.fold(_surest, _greater, *given, at)[0]
        for spin in np.argsort(-surest):
            if surest[spin] < -np.log(flat / used.min()):
                break
            part = slice(spin * d, (spin + 1) * d)
            hessian = self.rows.fold(_hessian, add, *given, (at[0][part], at[1][:, part]))[0]
            others = np.append(True, data.space.owners != spin).repeat(d)
            curvatures, directions = np.linalg.eigh(hessian[np.ix_(others, others)])
            if not curvatures[0] > flat * (1 + curvatures[-1]):
                sizes = np.zeros(len(others))
                sizes[others] = directions[:, 0]
                sizes = data.by_spin(sizes[d:])
                sizes[spin] = sizes.max()
                raise boundary.runs_off(sizes, data.names)


def _evaluate(
    rows: Any, weights: Array, coding: Any, whitening: _Whitening, alpha: float, x: Array
) -> Any:
    at = rows.run(_Whitening.lift, whitening, x)
    value, grad, variance = rows.fold(_loss, add, weights, *coding, at)[0]
    grad = rows.run(_Whitening.lower, whitening, grad, at, alpha)
    return (value + alpha * (at[1] ** 2).sum() / 2, grad, variance, at), None


def _hessian_times(
    rows: Any, weights: Array, coding: Any, whitening: _Whitening, alpha: float, at: Any, v: Array
) -> Any:
    along = rows.run(_Whitening.lift, whitening, v)
    image = rows.fold(_product, add, weights, *coding, at, along)[0]
    return rows.run(_Whitening.lower, whitening, image, along, alpha), None


def _glm(basis: Array) -> tuple[Any, Array]:
    """The response of one spin, and the matrix that turns its local field into the GLM's η."""
    if len(basis) == 2:
        return response_of(Bernoulli._sized_family()), basis[1:] - basis[0]
    return response_of(Categorical._sized_family(len(basis))), basis[:-1] - basis[-1]


def _predict(z: Array, at: Any, contrast: Array) -> Array:
    """η, of shape (rows, spins, values − 1)."""
    return _times((at[0] + dot(z, at[1])).reshape(len(z), -1, len(contrast)), contrast.T)


def _back(z: Array, slope: Array, contrast: Array) -> tuple[Array, Array]:
    """The transpose of `_predict`."""
    slope = stored(_times(slope, contrast).reshape(z.shape))
    return dot(jnp.ones(len(z)), slope), dot(opaque(z.T), slope)


def _times(values: Array, matrix: Array) -> Array:
    return values * matrix[0] if len(matrix) == 1 else dot(values, matrix)


def _each(fn: Any, *arguments: Array) -> Any:
    return jax.vmap(jax.vmap(fn))(*arguments)


def _loss(block: Any, weights: Array, mask: Array, basis: Array, mean: Array, at: Any) -> Any:
    (response, contrast), weights = _glm(basis), weights * mask
    z = features(basis, block.values) - mean
    eta = _predict(z, at, contrast)
    loss, slope = _each(jax.value_and_grad(response.half_deviance), eta, block.values)
    variance = jnp.sum(_times(_each(response.curvature, eta), contrast) * contrast, axis=-2)
    grad = _back(z, slope * weights[:, None, None], contrast)
    return (dot(weights, loss).sum(), grad, dot(weights, variance.reshape(z.shape))), None


def _product(
    block: Any, weights: Array, mask: Array, basis: Array, mean: Array, at: Any, along: Any
) -> Any:
    (response, contrast), z = _glm(basis), features(basis, block.values) - mean
    eta, step = _predict(z, at, contrast), _predict(z, along, contrast)
    image = jnp.sum(_each(response.curvature, eta) * step[..., None, :], axis=-1)
    return _back(z, image * (weights * mask)[:, None, None], contrast), None


def _surest(block: Any, weights: Array, mask: Array, basis: Array, mean: Array, at: Any) -> Any:
    """For each spin, the greatest log odds between two of its values."""
    eta = _predict(features(basis, block.values) - mean, at, _glm(basis)[1])
    spread = eta.max(axis=-1, initial=0) - eta.min(axis=-1, initial=0)
    return jnp.max(spread * (mask & (weights > 0))[:, None], axis=0), None


def _hessian(block: Any, weights: Array, mask: Array, basis: Array, mean: Array, at: Any) -> Any:
    """Of one spin's regression, in the coefficients of its η."""
    (response, contrast), z = _glm(basis), features(basis, block.values) - mean
    curvature = _each(response.curvature, _predict(z, at, contrast))[:, 0]
    z = jnp.column_stack([jnp.ones(len(z)), z])
    hessian = jnp.einsum("ni,nab,nj->iajb", z * (weights * mask)[:, None], curvature, z)
    return hessian.reshape(z.shape[1] * len(contrast), -1), None


def _greater(a: Array, b: Array) -> Array:
    return jnp.maximum(a, b)
