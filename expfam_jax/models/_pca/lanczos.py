"""The largest eigenpairs of a symmetric operator, by block Lanczos with restarts.

A kernel's `matvec` costs little more for a block than for one vector, which ARPACK cannot use.
"""

from collections.abc import Callable

import numpy as np

from expfam_jax._core.progress import Progress

# Vectors in a block beyond those wanted; blocks in the basis at most; blocks kept at a restart.
_SPARE, _DEPTH, _KEPT = 8, 8, 3


def basis_size(count: int) -> int:
    """The most vectors held while `count` eigenpairs are sought."""
    return _DEPTH * (count + _SPARE)


def largest_eigenpairs(
    apply: Callable[[np.ndarray], np.ndarray],
    n: int,
    count: int,
    allowed: Callable[[np.ndarray], np.ndarray],
    max_steps: int,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray, int, bool]:
    """Return all Ritz values, falling, the first `count` vectors, the steps and the verdict.

    `allowed` maps the Ritz values to the residual norm that each may have.
    """
    width = count + _SPARE
    basis = images = np.empty((n, 0))
    block = np.random.default_rng(0).standard_normal((n, width))
    steps = 0
    while steps < max_steps:
        steps += 1
        for _ in range(2):  # once leaves rounding, which is all there is of a converged column
            block = np.linalg.qr(block - basis @ (basis.T @ block))[0]
        basis, images = np.hstack([basis, block]), np.hstack([images, apply(block)])
        projected = basis.T @ images
        values, mixes = np.linalg.eigh((projected + projected.T) / 2)
        values, mixes = values[::-1], mixes[:, ::-1]
        vectors = basis @ mixes[:, :width]
        block = images @ mixes[:, :width] - vectors * values[:width]
        errors = np.linalg.norm(block[:, :count], axis=0)
        done = errors <= allowed(values)[:count]
        progress.step(errors.max(), note=f"{done.sum()} of {count} components converged")
        if done.all():
            break
        if len(values) + width > basis_size(count):
            # The least Ritz pair stays too, as the evidence of an indefinite operator.
            kept = mixes[:, [*range(_KEPT * width), -1]]
            basis, images = basis @ kept, images @ kept
    return values, vectors[:, :count], steps, bool(done.all())
