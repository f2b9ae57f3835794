"""The system (S K S + alpha) z = b of kernel ridge regression, and how to tell that it failed."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._core.errors import Status
from expfam_jax._core.padding import padded, size_for
from expfam_jax.kernels import Kernel

# A solution that leaves this share of y as its true residual is mostly rounding.
_MAX_RESIDUAL = 1e-2

Solved = tuple[Array, Array, Array]
"""The coefficients, the status and the steps."""


class TooFewDigits(Exception):
    """An eager solve in float32 must be repeated in float64."""


class System(NamedTuple):
    """S is the diagonal matrix of the weights' roots, b is S y, and the coefficients are S z.

    Its arrays may be NumPy's, so that an eager factorisation on the host compiles nothing.
    """

    kernel: Kernel
    x: Array
    y: Array
    weights: Array
    alpha: Array

    @property
    def xp(self) -> Any:
        return self.y.__array_namespace__()

    @property
    def scale(self) -> Array:
        return self.xp.sqrt(self.weights)[:, None]

    @property
    def b(self) -> Array:
        return self.scale * self.y.reshape(len(self.y), -1)

    def padded(self) -> "System":
        """With points of no weight, whose coefficients are zero."""
        size = size_for(self.x, self, degree=2)
        y, weights = padded(self.y, size, 0), padded(self.weights, size, 0)
        return self._replace(x=padded(self.x, size), y=y, weights=weights)

    def coefficients(self, z: Array) -> Array:
        return (self.scale * z).reshape(self.y.shape)

    def rounding(self, coefficients: Array, diagonal: Array) -> Array:
        """An estimate of what rounding moves a prediction by, as a share of half the range of y.

        Each term of a prediction is rounded. So is each entry of K, which changes y by as much,
        and that grows away from the points as the root of k(x, x) over the least eigenvalue.
        """
        xp, kept, size = self.xp, self.weights[:, None] > 0, abs(diagonal)[:, None]
        y = xp.where(kept, self.y.reshape(len(size), -1), self.y[xp.argmax(self.weights)])
        largest, spread = abs(y).max(axis=0), xp.ptp(y, axis=0) / 2
        unit = xp.where(spread > 0, spread, xp.where(largest > 0, largest, 1))
        c, weights = coefficients.reshape(y.shape) / unit, xp.where(kept, self.weights[:, None], 1)
        squares = xp.sum(c**2 / weights, axis=0)
        least = xp.maximum(xp.sum(c * (y / unit), axis=0) / xp.where(squares > 0, squares, 1), 0)
        growth = xp.sqrt(xp.mean(weights * size, where=kept) / xp.where(squares > 0, least, 1)) / 2
        terms = xp.sqrt(xp.sum(c**2 * size, axis=0)) * xp.sqrt(size.max())
        return xp.max(xp.finfo(y.dtype).eps / 2 * terms * xp.maximum(growth, 4))

    def judge(self, z: Array, image: Array, status: Any, steps: Any) -> Solved:
        """Hold a solver's claim to the true residual, given the `image` of z under the system."""
        b, xp = self.b, self.xp
        unit = xp.where(b.any(axis=0), abs(b).max(axis=0), 1)
        left, whole = (xp.linalg.norm(part / unit, axis=0) for part in (b - image, b))
        failed = (status == Status.OK) & ~xp.all(left <= _MAX_RESIDUAL * whole)
        status = xp.where(failed, Status.STALLED, status).astype(np.int32)
        return self.coefficients(z), status, xp.int32(steps)
