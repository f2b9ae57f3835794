"""Weighted least squares with an intercept, for any kind of rows on the host."""

from typing import NamedTuple

import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.errors import ConvergenceError
from expfam_jax._rows.losses import Squares
from expfam_jax._rows.objective import Coordinates, Objective
from expfam_jax._rows.sources import Source
from expfam_jax._rows.streamed import Streamed
from expfam_jax._rows.whitening import Roles, gain_limit, whiten
from expfam_jax.optimize._cg import conjugate_gradients


class _Ridge(NamedTuple):
    basis: Array
    softness: Array

    def __call__(self, x: Array) -> Array:
        return ((self.softness * dot(self.basis, x[1:])) ** 2).sum() / 2


class LeastSquares:
    """On the `active` columns, under weights that sum to one. `softness`² acts as a ridge."""

    def __init__(
        self, source: Source, weights: np.ndarray, active: np.ndarray, softness: np.ndarray
    ) -> None:
        rows = Streamed.near_zero(source)
        roles = Roles.of(rows.pad(active), rows.pad(softness))
        with np.errstate(all="ignore"):
            frame = whiten(rows, weights, roles)
        self.mean, self._weights = frame.mean[: len(active)], weights
        coordinates = Coordinates(frame.mean - rows.origin, frame.basis, False)
        ridge, projected = _Ridge(frame.basis, roles.softness), frame.gain > gain_limit(rows.dtype)
        self._objective = Objective(rows, Squares(), None, coordinates, projected, ridge)  # type: ignore[arg-type]

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The columns are whitened, so with few of them this takes one step."""
        objective, rows = self._objective, self._objective.rows

        def gradient(x: np.ndarray, responses: np.ndarray) -> np.ndarray:
            objective.data = self._weights, responses
            return objective(x, False).grad

        values = values - self._weights @ values
        size, rhs = np.sqrt(self._weights @ values**2), -gradient(objective.zeros, values)
        share = 1e-11 * size / max(float(np.linalg.norm(rhs)), 1e-300)
        x, solved = conjugate_gradients(
            lambda v: gradient(v, rows.full(0)), rhs, rhs * 0 + 1, min(share, 1)
        )
        if not solved:
            raise ConvergenceError(
                "The regression on the constraints did not converge, as their levels are too "
                "weakly connected. Merge some levels."
            )
        return objective.coordinates.lift(x)[1][: len(self.mean)]
