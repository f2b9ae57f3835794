"""Weighted least squares with an intercept, for any kind of rows on the host."""

from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.losses import Squares
from expfam_jax._rows.objective import Coordinates, Objective, Terms
from expfam_jax._rows.sources import Source
from expfam_jax._rows.streamed import Streamed
from expfam_jax._rows.whitening import Roles, gain_limit, whiten
from expfam_jax.optimize._cg import Diagonal, System, conjugate_gradients


class _Ridge(NamedTuple):
    basis: Array
    softness: Array

    def __call__(self, x: jax.Array) -> jax.Array:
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
        self._rows, self._projected = rows, projected
        self._terms = Terms(Squares(), coordinates, ridge)  # type: ignore[arg-type]

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The columns are whitened, so with few of them this takes one step."""
        values = values - self._weights @ values
        unit = 2.0 ** np.frexp(abs(values).max())[1]  # which keeps their squares in range
        data = self._weights, values / unit
        target = 1e-11 * np.sqrt(self._weights @ data[1] ** 2)
        slopes, status = self._rows.stage(
            _slopes, data, self._terms, target, projected=self._projected
        )[0]
        if status != Status.OK:
            raise ConvergenceError(
                "The regression on the constraints did not converge, as their levels are too "
                "weakly connected. Merge some levels."
            )
        return unit * slopes[: len(self.mean)]


def _slopes(rows: Rows, data: Any, terms: Terms, target: Array, *, projected: bool) -> Any:
    """Without responses, the gradient at v is the Hessian's product with v."""
    fitted, bare = (
        Objective(rows, terms, (data[0], y), projected) for y in (data[1], rows.full(0))
    )
    system = System(-fitted(fitted.zeros + 0 * target, False).grad, target, Diagonal(1.0))
    found = conjugate_gradients(rows, lambda v: bare(v, False).grad, system)
    return (terms.coefficients(found.x)[1], found.status), None
