"""The marginal likelihood of a Gaussian process, from the Cholesky factor of its Gram matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.padding import own_rows, padded, size_for
from expfam_jax._core.xla import opaque
from expfam_jax._special import HALF_LOG_TWO_PI
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._catalogue.distances import UNROLLED_FEATURES
from expfam_jax.kernels._kernel import checked_block
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._inducing.centres import Centres
from expfam_jax.models._shared.bands import bands

_BAND = 256
# Up to so many points, tiles save little memory and make a derivative slower.
_ONE_BLOCK = 1500


class Posterior(NamedTuple):
    mean: Array
    coefficients: Array
    log_likelihood: Array
    error: Array
    """The standard error of that if it is an estimate, or its greatest shortfall if a bound."""
    factor: Any
    """That of the covariance of y, or of the centres' Gram matrix."""
    remainder: Any = None
    """With centres, the factor of the coefficients' precision."""
    mean_error: Any = None


class Data(NamedTuple):
    """The points after `count` are padding: independent of all others, with a variance of one."""

    x: Array
    y: Array
    count: Any
    centres: Centres | None = None

    @classmethod
    def of(cls, x: Any, y: Any, *others: Any) -> "Data":
        size = size_for(x, y, others, degree=3)
        return cls(padded(x, size), padded(y, size, 0), np.int32(len(y)))

    def along(self, noise: Any) -> Any:
        """A noise for each point gets one for the padding too."""
        return padded(noise, len(self.y)) if noise.ndim else noise


def condition(
    kernel: Kernel, data: Data, noise: Array, mean: Any, *, slope_only: bool = False
) -> Posterior:
    """A `mean` of None is fitted, by generalised least squares.

    The likelihood is level in that mean. If only its slope is wanted, holding the mean still spares
    the derivative of the factorisation, which is most of the work.
    """
    (x, y, count, _), kept = data, own_rows(len(data.y), data.count)
    small = kernel._lean and len(x) <= _ONE_BLOCK and x.size // len(x) <= UNROLLED_FEATURES
    matrix = checked_block(kernel, x, x) if small else _gram(kernel, x, None)
    matrix = jnp.where(kept & kept[:, None], matrix, 0) + jnp.diag(jnp.where(kept, noise**2, 1))
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    centre = y.sum(where=kept) / count if mean is None else mean
    columns = jnp.where(kept[:, None], jnp.stack([y - centre, jnp.ones_like(y)], axis=1), 0)
    own, ones = jax.scipy.linalg.cho_solve((factor, True), columns).T
    shift = own.sum() / ones.sum() if mean is None else 0
    coefficients = own - shift * ones
    shift = jax.lax.stop_gradient(shift) if slope_only else shift
    value = _log_density(matrix, y - centre - shift, factor, coefficients)
    value -= count.astype(value.dtype) * HALF_LOG_TWO_PI
    zero = jnp.zeros_like(value)
    return Posterior(centre + shift, coefficients, value, zero, factor, None, zero)


def is_solved(found: Posterior, data: Data) -> Array:
    """Whether the factor exists, and has no pivot that is mostly rounding."""
    pivots, kept = jnp.diagonal(found.factor) ** 2, own_rows(len(data.y), data.count)
    least, most = pivots.min(where=kept, initial=np.inf), pivots.max(where=kept, initial=0)
    return jnp.isfinite(found.log_likelihood) & (least > 1000 * jnp.finfo(pivots.dtype).eps * most)


@jax.custom_jvp
def _log_density(matrix: Array, residuals: Array, factor: Array, solved: Array) -> Array:
    """Less its constant. The first two arguments determine the rest, and carry the derivative."""
    return -dot(residuals, solved) / 2 - jnp.log(jnp.diagonal(factor)).sum()


@_log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """This is several times quicker than differentiating the factorisation."""
    factor, solved = primals[2:]
    weights = (jnp.outer(solved, solved) - _inverse(factor)) / 2
    return _log_density(*primals), jnp.sum(weights * tangents[0]) - dot(solved, tangents[1])


def _inverse(factor: Array) -> Array:
    """(LLᵀ)⁻¹ by Takahashi's recursion, band by band from the last."""
    inverse = factor[:0, :0]
    for a, b in reversed(bands(len(factor), _BAND)):
        own = jax.scipy.linalg.solve_triangular(
            factor[a:b, a:b], jnp.eye(b - a, dtype=factor.dtype), lower=True
        )
        leaning = dot(factor[b:, a:b], own)
        below = -dot(inverse, leaning)
        corner = dot(opaque(own.T), own) - dot(opaque(leaning.T), below)
        inverse = jnp.block([[corner, opaque(below.T)], [below, inverse]])
    return inverse
