"""Ridge regression on the features of a few centres: (Φᵀ W Φ + alpha) w = Φᵀ W y.

Conjugate gradients never form that matrix. As in Falkon (Rudi, Carratino and Rosasco, 2017), the
same matrix from a sample of the rows is their preconditioner. All of it runs with x64 on.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._core.progress import Progress
from expfam_jax._core.xla import stored
from expfam_jax.kernels import Kernel
from expfam_jax.models._inducing.moments import Basis, Moments, moments, with_slopes
from expfam_jax.models._inducing.passes import Observed, summed
from expfam_jax.models._ridge.cg import InPlace
from expfam_jax.optimize import _cg

# A block's pairs of a row and a centre stay in cache between their two products.
_PAIRS = 2**18
# A pivot below this share of its diagonal entry is rounding.
_SINGULAR = 1e-13


class Weights(NamedTuple):
    """The solution, with a column for each output."""

    coefficients: Array
    offset: Array
    status: Any
    steps: Any
    error: Any


def by_moments(kernel: Kernel, basis: Basis, rows: Observed, alpha: Array, free: bool) -> Weights:
    """The last of the columns is ones. If the intercept is `free`, the others have a mean of 0."""
    return _factorised(moments(kernel, basis, rows), basis, alpha, free)


def by_falkon(
    kernel: Kernel,
    basis: Basis,
    rows: Observed,
    sample: Observed,
    alpha: Array,
    free: bool,
    target: np.ndarray,
    max_steps: int,
    line: Progress,
) -> Weights:
    """Until the fitted values are off by about `target`, in root mean square."""
    height = max(_PAIRS // len(basis.points) // 8 * 8, 64)
    total = np.sum(np.asarray(rows.scale) ** 2)
    root = _preconditioner(moments(kernel, basis, sample), basis, alpha, free)
    sums = summed(_cross, height, rows, kernel, basis.points)
    rhs, mean = _right_side(basis, root, sums, total)

    def times(direction: Any) -> Array:
        w, coefficients, offset = _unwhitened(basis, root, mean, direction, free)
        image = summed(_normal, height, rows, kernel, basis.points, coefficients, offset)
        return _whitened(basis, root, image, alpha, w)

    # The system is near the identity, so the length of its residual is that of the values' error.
    system = _cg.System(rhs, target * total**0.5, _cg.Diagonal(1.0), max_steps=max_steps)
    found = _cg.conjugate_gradients(InPlace(), times, system, lambda _, new: line.step(new.excess))
    error = np.linalg.norm(np.asarray(found.residual), axis=0) / total**0.5
    _, coefficients, offset = _unwhitened(basis, root, mean, found.x, free)
    return Weights(coefficients, offset, found.status, found.steps, error)


def _matrix(sums: Moments, basis: Basis, penalty: Array, free: bool) -> Array:
    """An intercept centres the features. An unused centre gets a diagonal entry of its own."""
    ones = sums.cross[:, -1]
    matrix = sums.features - jnp.outer(ones, ones) / sums.columns[-1, -1] if free else sums.features
    return matrix + penalty + jnp.diag(jnp.diagonal(basis.whitener) == 0).astype(float)


@compiled(static_argnums=3)
def _factorised(sums: Moments, basis: Basis, alpha: Array, free: bool) -> Weights:
    prior, features = with_slopes(basis, sums)

    def solve(given: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix = _matrix(sums._replace(features=features), basis, given[0] * prior, free)
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        regular = jnp.all(jnp.diagonal(factor) ** 2 > _SINGULAR * jnp.diagonal(matrix))
        return jax.scipy.linalg.cho_solve((factor, True), given[1]), regular

    if alpha.size == 1:
        w, regular = solve((alpha.reshape(()), sums.cross[:, :-1]))
    else:
        w, regular = jax.lax.map(solve, (alpha, sums.cross[:, :-1].T))
        w = w.T
    offset = -(sums.cross[:, -1] @ w) / sums.columns[-1, -1] * float(free)
    status = jnp.where(regular.all() & jnp.isfinite(w).all(), Status.OK, Status.STALLED)
    return Weights(basis.whitener.T @ w, offset, status, np.int32(0), jnp.zeros_like(offset))


@compiled(static_argnums=3)
def _preconditioner(sums: Moments, basis: Basis, alpha: Array, free: bool) -> Array:
    least = _SINGULAR * jnp.diagonal(sums.features).max()
    matrix = _matrix(sums, basis, jnp.maximum(alpha.min(), least) * jnp.eye(len(basis.gram)), free)
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _cross(block: Observed, kernel: Kernel, points: Array) -> Array:
    return (block.columns.T * block.scale**2 @ kernel._block(block.x, points)).T


def _normal(block: Observed, kernel: Kernel, points: Array, v: Array, offset: Array) -> Array:
    """One tile of the kernel serves both products."""
    tile = stored(kernel._block(block.x, points))
    return ((tile @ v + offset).T * block.scale**2 @ tile).T


@compiled
def _right_side(basis: Basis, root: Array, sums: Array, total: Array) -> tuple[Array, Array]:
    """Also the features' mean."""
    cross = basis.whitener @ sums
    return jax.scipy.linalg.solve_triangular(root, cross[:, :-1], lower=True), cross[:, -1] / total


@compiled(static_argnums=4)
def _unwhitened(basis: Basis, root: Array, mean: Array, u: Array, free: bool) -> tuple[Array, ...]:
    """The weights of the features, those of the centres, and the offset."""
    w = jax.scipy.linalg.solve_triangular(root, u, lower=True, trans=1)
    return w, (w.T @ basis.whitener).T, -(mean @ w) * float(free)


@compiled
def _whitened(basis: Basis, root: Array, image: Array, alpha: Array, w: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(root, basis.whitener @ image + alpha * w, lower=True)
