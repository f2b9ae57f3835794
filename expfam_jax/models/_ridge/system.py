"""The system (S K S + alpha) z = b of kernel ridge regression, and how to tell that it failed."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, require, require_finite, require_weights
from expfam_jax._core.errors import Status
from expfam_jax._core.padding import padded, size_for
from expfam_jax.kernels import Kernel

# A solution that leaves this share of y as its true residual is mostly rounding.
_MAX_RESIDUAL = 1e-2

Solved = tuple[Array, Array, Array, Array]
"""The coefficients, the status, the steps, and a bound on a prediction's error."""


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

    def judge(self, z: Array, image: Array, status: Any, steps: Any, reach: Any = 0) -> Solved:
        """Hold a solver's claim to the true residual, given the `image` of z under the system.

        A residual of unit length moves a prediction by at most `reach`.
        """
        b, xp = self.b, self.xp
        unit = xp.where(b.any(axis=0), abs(b).max(axis=0), 1)
        left, whole = (xp.linalg.norm(part / unit, axis=0) for part in (b - image, b))
        failed = (status == Status.OK) & ~xp.all(left <= _MAX_RESIDUAL * whole)
        status = xp.where(failed, Status.STALLED, status).astype(np.int32)
        error = (left * unit * reach).reshape(self.y.shape[1:])
        return self.coefficients(z), status, xp.int32(steps), error


def checked_data(y: Any, alpha: Any, weights: Any, n: int, dtype: Any) -> tuple[Array, ...]:
    y, alpha = as_numbers("y", y), as_numbers("alpha", alpha)
    if y.ndim not in (1, 2) or len(y) != n or y.size == 0:
        raise ValueError(
            f"`y` must have one row for each point, shape ({n},) or ({n}, outputs), but has shape "
            f"{y.shape}."
        )
    if alpha.shape not in ((), (1,), (y.size // n,)):
        raise ValueError(
            f"`alpha` must be a number, or one for each of the {y.size // n} outputs, but has "
            f"shape {alpha.shape}."
        )
    require_finite("y", y)
    require("alpha", (alpha >= 0) & (alpha < np.inf), "be finite and not negative", alpha)
    weights = np.ones(n, dtype) if weights is None else as_numbers("weights", weights)
    require_weights("weights", weights, n)
    return (
        as_float("y", y, dtype),
        as_float("weights", weights, dtype, advice=None),
        as_float("alpha", alpha, dtype, advice=None),
    )
