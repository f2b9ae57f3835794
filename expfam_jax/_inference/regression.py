"""The regression on the constraints, whose residuals are all that calibration leaves to chance."""

from functools import cached_property

import numpy as np

from expfam_jax._rows import passes
from expfam_jax._rows.regression import LeastSquares
from expfam_jax._rows.sources import Source, as_array

# Beyond these sizes the rows are not whitened, and each counts as having the mean leverage.
_WHITENED_ENTRIES, _WHITENED_COLUMNS = 2**21, 500


class Regression:
    """Least squares on the `active` columns. A soft target's variance acts as a ridge."""

    def __init__(
        self, features: Source, weights: np.ndarray, active: np.ndarray, softness: np.ndarray
    ) -> None:
        self._features, self._weights = features, weights / weights.sum()
        self._active, self._softness = active, softness
        self._squares = LeastSquares(features, self._weights, active, softness)

    @cached_property
    def leverage(self) -> "Leverage":
        return Leverage(self._features, self._weights, self._active, self._softness)

    @property
    def mean(self) -> np.ndarray:
        return passes.mean(self._features, self._weights)

    def fit(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and the slopes."""
        values, slopes = values - self._weights @ values, self._squares.slopes(values)
        fitted = passes.scores(self._features, self._squares.mean, slopes)
        return np.where(self._weights > 0, values - fitted, 0), slopes


class Leverage:
    """Of the rows in a regression on the `active` columns, apart from its intercept."""

    def __init__(
        self, features: Source, weights: np.ndarray, active: np.ndarray, softness: np.ndarray
    ) -> None:
        self._features, self._active = features, active
        self._weights = weights = weights / weights.sum()
        self._white: np.ndarray | None = None
        rows, count = features.shape
        if rows * count > _WHITENED_ENTRIES or active.sum() > _WHITENED_COLUMNS:
            return
        x = as_array(features)[:, active]
        x -= x[weights.argmax()].copy()  # so that a constant column becomes exactly zero
        x -= weights @ x
        x[weights == 0] = 0
        unit = np.maximum(abs(x).max(axis=0), softness[active])
        unit[unit == 0] = 1
        x /= unit
        gram = (x.T * weights) @ x + np.diag((softness[active] / unit) ** 2)
        variances, axes = np.linalg.eigh(gram)
        real = variances > 1e-13 * variances.max(initial=0)
        basis = axes[:, real] / np.sqrt(variances[real])
        self._white, self._basis = x @ basis, basis / unit[:, None]

    def of_units(self, units: np.ndarray, count: int) -> np.ndarray:
        """The share of a shift in all of a unit's rows that the slopes absorb."""
        weights = self._weights
        mass = np.bincount(units, weights, count)
        if self._white is None:
            squares = self._active.sum() * np.bincount(units, weights**2, count)
        else:
            squares = np.zeros(count)
            for column in self._white.T:
                squares += np.bincount(units, weights * column, count) ** 2
        return squares / np.maximum(mass * (1 - mass), 1e-300)

    def tilt(self, gap: np.ndarray) -> np.ndarray:
        """The factors on the weights with which the regression moves the moments by `gap`."""
        if self._white is not None:
            return 1 + self._white @ (gap[self._active] @ self._basis)
        spread = passes.spread(self._features, self._weights)
        slopes = gap / np.where(spread > 0, spread, np.inf) ** 2
        return 1 + passes.scores(self._features, passes.mean(self._features, self._weights), slopes)
