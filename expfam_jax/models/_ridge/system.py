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

    def judge(self, z: Array, image: Array, status: Any, steps: Any) -> Solved:
        """Hold a solver's claim to the true residual, given the `image` of z under the system."""
        b, xp = self.b, self.xp
        unit = xp.where(b.any(axis=0), abs(b).max(axis=0), 1)
        left, whole = (xp.linalg.norm(part / unit, axis=0) for part in (b - image, b))
        failed = (status == Status.OK) & ~xp.all(left <= _MAX_RESIDUAL * whole)
        status = xp.where(failed, Status.STALLED, status).astype(np.int32)
        return self.coefficients(z), status, xp.int32(steps)
