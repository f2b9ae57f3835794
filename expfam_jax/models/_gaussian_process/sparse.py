"""Titsias' (2009) lower bound on the marginal likelihood, and the posterior that attains it.

With Q = ΦΦᵀ for the centres' features, it is log N(y | mean, Q + noise²) − tr(K − Q) / 2 noise².
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.padding import own_rows
from expfam_jax._special import HALF_LOG_TWO_PI
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.models._gaussian_process.exact import Data, Posterior
from expfam_jax.models._inducing.moments import Basis, basis_of, moments, with_slopes
from expfam_jax.models._inducing.passes import Observed, summed

# The error is bounded in blocks of so many rows a centre, whose products cost a few passes.
_ROWS_PER_CENTRE, _LEAST_ROWS = 20, 2048
# A gap of less than this, in twice the log likelihood, is not worth those products.
_SLIGHT = 0.1


def observed(data: Data, noise: Any, centre: Any = 0.0) -> Observed:
    kept = own_rows(len(data.y), data.count)
    columns = jnp.stack([data.y - centre, jnp.ones_like(data.y)], axis=1)
    return Observed(data.x, jnp.where(kept, 1 / noise, 0), columns)


def condition(
    kernel: Kernel, data: Data, noise: Array, mean: Any, *, slope_only: bool = False
) -> Posterior:
    """A `mean` of None is fitted. With `slope_only`, the errors are left at their rough bounds."""
    kept, count = own_rows(len(data.y), data.count), data.count.astype(np.float64)
    centre = lax.stop_gradient(data.y.sum(where=kept) / count) if mean is None else mean
    rows, basis = observed(data, noise, centre), basis_of(kernel, data.centres)
    sums = moments(kernel, basis, rows)
    prior, features = with_slopes(basis, sums)
    root = lax.linalg.cholesky(prior + features, symmetrize_input=False)
    whitened = jax.scipy.linalg.solve_triangular(root, sums.cross, lower=True)
    # The products of y and of ones, under the inverse of Q + noise².
    inner = sums.columns - whitened.T @ whitened
    least = 64 * np.finfo(np.float64).eps * sums.columns[1, 1]
    shift = inner[0, 1] / jnp.maximum(inner[1, 1], least) if mean is None else 0.0
    mixture = jnp.stack([1.0, -shift])
    squares = mixture @ inner @ mixture
    w = jax.scipy.linalg.solve_triangular(root, whitened @ mixture, lower=True, trans=1)
    own = lax.linalg.cholesky(prior, symmetrize_input=False)
    trace = sums.variance - jnp.trace(jax.scipy.linalg.cho_solve((own, True), features))
    log_det = 2 * jnp.log(jnp.diagonal(root) / jnp.diagonal(own)).sum()
    log_det += jnp.sum(jnp.where(kept, jnp.log(noise**2), 0))
    value = -(squares + log_det + trace) / 2 - count * HALF_LOG_TWO_PI
    coefficients, remainder = w @ basis.whitener, lax.stop_gradient(basis.factor) @ root

    # With residuals v and R = K − Q in units of the noise, the exact squares are within vᵀRv.
    trace, squares, length = lax.stop_gradient((jnp.maximum(trace, 0), squares, squares - w @ w))
    gap = jnp.clip(length * trace, 0, jnp.maximum(squares, 0))
    if not slope_only:
        height = max(_ROWS_PER_CENTRE * len(w), _LEAST_ROWS)
        given = lax.stop_gradient((rows, kernel, basis, mixture, coefficients))
        gap = lax.cond(
            gap > _SLIGHT,
            lambda: jnp.minimum(summed(_missed, height, *given) ** 2, gap),
            lambda: gap,
        )
    largest = lax.stop_gradient(noise.max())
    errors = (trace + gap) / 2, largest * jnp.sqrt(gap / count)
    return Posterior(
        centre + shift, coefficients, value, errors[0], basis.factor, remainder, errors[1]
    )


def is_solved(found: Posterior, data: Data) -> Array:
    return jnp.isfinite(found.log_likelihood)


def _missed(
    block: Observed, kernel: Kernel, basis: Basis, mixture: Array, coefficients: Array
) -> Array:
    """√(vᵀKv − vᵀQv) for a block. It is a norm, so the blocks' sum bounds that of all rows."""
    x, scale, columns = block
    v = scale**2 * (columns @ mixture - _matvec(kernel, x, coefficients, basis.points))
    explained = basis.whitener @ _matvec(kernel, basis.points, v, x)
    return jnp.sqrt(abs(v @ _matvec(kernel, x, v, None) - explained @ explained))
