"""Solving kernel ridge regression by a factorisation of the whole Gram matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._matrices.gram import _gram
from expfam_jax.models._ridge.system import System, is_lost, singular
from expfam_jax.models._shared.expansion import host_gram


def by_cholesky(system: System, b: np.ndarray) -> tuple[np.ndarray, str]:
    """The solution, on the host, and a warning if it had to be by least squares."""
    import scipy.linalg  # late, since it is slow to import

    gram, alpha = host_gram(system.kernel, system.x), np.asarray(system.alpha)
    scale, z, trouble = np.asarray(system.scale)[:, None], np.zeros_like(b), ""

    def matrix(penalty: float) -> np.ndarray:
        result = gram * scale
        result *= scale.T
        # A point of weight zero is left out, even with no penalty.
        result[np.diag_indices(len(b))] += np.where(scale[:, 0] > 0, penalty, result.max() or 1)
        return result.T  # LAPACK's order, which saves a copy

    for penalty in np.unique(alpha):
        part = b[:, alpha == penalty]
        try:
            factor = scipy.linalg.cho_factor(matrix(penalty), True, True, check_finite=False)
            solution = scipy.linalg.cho_solve(factor, part, check_finite=False)
            with np.errstate(all="ignore"):
                image = scale * (gram @ (scale * solution)) + penalty * solution
                failed = is_lost(part - image, part, np)
        except np.linalg.LinAlgError:
            failed = True
        if failed:
            cutoff = 8 * np.finfo(b.dtype).eps
            solution = scipy.linalg.lstsq(matrix(penalty), part, cutoff, overwrite_a=True)[0]
            trouble = f"{singular(b.dtype)} This is the least-squares solution."
        z[:, alpha == penalty] = solution
    return z, trouble


def by_traced_cholesky(
    kernel: Kernel, x: Array, weights: Array, scale: Array, alpha: Array, b: Array
) -> tuple[Array, Array]:
    """The solution and its image under the system. `scale` is the weights' roots, as a column."""
    matrix = _gram(kernel, x, None) * scale * scale.T

    def solve(penalty: Array, part: Array) -> Array:
        shifted = matrix + jnp.diag(jnp.where(weights > 0, penalty, 1))
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(shifted), True), part)

    each = alpha.size > 1
    z = jax.lax.map(lambda pair: solve(*pair), (alpha, b.T)).T if each else solve(alpha, b)
    return z, jnp.matmul(matrix, z, precision="highest") + alpha * z
