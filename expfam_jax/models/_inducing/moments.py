"""The second moments of the rows' features φ(x) = L⁻¹ k(centres, x), which determine a fit.

L Lᵀ is the centres' Gram matrix. Any basis of the features gives the same fit, so L is held still
under `grad`, and the derivative passes through the matrices of `with_slopes`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._core.compiling import compiled
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.padding import own_rows
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._inducing.centres import Centres
from expfam_jax.models._inducing.passes import Observed, summed
from expfam_jax.models._shared.bands import bands

JITTER = 1e-10
"""The share that is added to each centre's variance, so that L exists however alike they are."""
_HEIGHT, _BAND = 1024, 120


class Basis(NamedTuple):
    points: Array
    gram: Array
    factor: Array
    """L, with its derivative."""
    whitener: Array
    """L⁻¹, with none. It is zero for unused centres."""


class Moments(NamedTuple):
    """Weighted sums over the rows."""

    features: Array
    slope: Array | None
    """If traced, a zero, whose derivative `with_slopes` turns into that of `features`."""
    cross: Array
    """Of the features with the columns."""
    columns: Array
    variance: Array
    """Of k(x, x)."""


@compiled
def basis_of(kernel: Kernel, centres: Centres) -> Basis:
    used, eye = own_rows(len(centres.points), centres.count), jnp.eye(len(centres.points))
    matrix = _gram(kernel, centres.points, None)
    used &= jnp.diagonal(matrix) != 0
    matrix = jnp.where(used & used[:, None], matrix * (1 + JITTER * eye), eye)
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    inverse = jax.scipy.linalg.solve_triangular(lax.stop_gradient(factor), eye, lower=True)
    return Basis(centres.points, matrix, factor, inverse * used)


def moments(kernel: Kernel, basis: Basis, rows: Observed) -> Moments:
    of_block = _of_block if is_transforming() else _values_of_block
    lower, *rest = summed(of_block, _HEIGHT, rows, kernel, basis.points, basis.whitener)
    return Moments(_symmetric(lower), *rest)


def with_slopes(basis: Basis, sums: Moments) -> tuple[Array, Array]:
    """The centres' Gram matrix in the basis, which is the identity; and the features' moments."""
    if sums.slope is None:
        return jnp.eye(len(sums.features)), sums.features
    moved, half = basis.gram - lax.stop_gradient(basis.gram), basis.whitener @ sums.slope
    prior = jnp.eye(len(half)) + basis.whitener @ moved @ basis.whitener.T
    return prior, sums.features + half + half.T


def _of_block(block: Observed, kernel: Kernel, points: Array, whitener: Array) -> tuple[Any, ...]:
    values = kernel._block(points, block.x) * block.scale
    columns = block.columns * block.scale[:, None]
    variance = kernel._diagonal(block.x) @ block.scale**2
    return *_products(whitener, values, columns), columns.T @ columns, variance


def _values_of_block(*given: Any) -> tuple[Any, ...]:
    lower, _, *rest = _of_block(*given)
    return lower, None, *rest


@jax.custom_jvp
def _products(whitener: Array, values: Array, columns: Array) -> tuple[list[Array], Array, Array]:
    """For A = whitener · values: the lower bands of A Aᵀ, a zero, and A · columns.

    The zero's derivative is d(values) · Aᵀ, from which that of A Aᵀ is made once for all
    blocks. So a gradient takes one product for each block beyond A, in place of three.
    """
    features = _lower_times(whitener, values)
    lower = [features[a:b] @ features[:b].T for a, b in bands(len(whitener), _BAND)]
    return lower, jnp.zeros_like(whitener), features @ columns


@_products.defjvp
def _products_jvp(primals: Any, tangents: Any) -> Any:
    (whitener, values, columns), found = primals, _products(*primals)
    features = _lower_times(whitener, values)
    cross = whitener @ (tangents[1] @ columns) + features @ tangents[2]
    return found, (jax.tree.map(jnp.zeros_like, found[0]), tangents[1] @ features.T, cross)


@compiled
def _symmetric(lower: list[Array]) -> Array:
    whole = jnp.vstack([jnp.pad(a, ((0, 0), (0, lower[-1].shape[1] - a.shape[1]))) for a in lower])
    return jnp.where(jnp.tri(len(whole), dtype=bool), whole, whole.T)


def _lower_times(lower: Array, matrix: Array) -> Array:
    return jnp.vstack([lower[a:b, :b] @ matrix[:b] for a, b in bands(len(lower), _BAND)])
