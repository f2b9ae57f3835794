"""Confidence intervals that hold with few clusters, uneven weights and rare outcomes.

A fit draws the residuals of heavy rows towards zero, and a variance that rests on a few units is
itself uncertain. So each unit's residual is scaled up for its leverage, and the quantile is
Student's, on Satterthwaite's degrees of freedom. This follows Bell and McCaffrey (2002).
"""

from typing import NamedTuple

import numpy as np

from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source, as_array

# Beyond these sizes the rows are not whitened, and each counts as having the mean leverage.
_WHITENED_ENTRIES, _WHITENED_COLUMNS = 2**21, 500


class Share(NamedTuple):
    """Marks an estimate as a share of `whole`, from so many `rows` and Kish's `size`."""

    whole: float
    rows: int
    size: float

    @classmethod
    def of(cls, weights: np.ndarray, whole: float = 1.0) -> "Share":
        size = weights.sum() ** 2 / (weights @ weights)
        return cls(whole, int(np.count_nonzero(weights)), float(size))


class Uncertainty(NamedTuple):
    """What one estimate's interval is made of."""

    spread: float
    """The standard error, corrected for leverage."""
    freedom: float = np.inf
    share: Share | None = None
    shift: float = 0.0
    """How far the estimate would move if the targets that have room were met at their middles."""

    def interval(self, estimate: float, level: float) -> tuple[float, float]:
        lower, upper = self._around(estimate, level)
        lower, upper = lower + min(self.shift, 0), upper + max(self.shift, 0)
        if self.share is not None:
            lower, upper = np.clip([lower, upper], 0, self.share.whole)
        return float(lower), float(upper)

    def _around(self, estimate: float, level: float) -> tuple[float, float]:
        from scipy import special  # late, since it is slow to import

        tail = (1 - level) / 2
        quantile = -special.stdtrit(self.freedom, tail)
        plain = estimate - quantile * self.spread, estimate + quantile * self.spread
        if self.share is None or np.isnan(self.spread):
            return plain
        # Korn and Graubard's: the exact binomial interval, at the effective sample size.
        whole, rows, size = self.share
        p, variance = estimate / whole, (self.spread / whole) ** 2
        if not 1e-12 < p < 1 - 1e-12:
            p = float(p > 0.5)
        elif variance > 1e-12 * p * (1 - p):
            size = p * (1 - p) / variance
        else:  # the targets fix it
            return plain
        size *= min(special.stdtrit(max(rows - 1, 1), tail) / quantile, 0) ** 2
        hits, misses = size * p, size * (1 - p)
        lower = special.betaincinv(hits, misses + 1, tail) if hits else 0.0
        upper = special.betaincinv(hits + 1, misses, 1 - tail) if misses else 1.0
        return min(whole * lower, estimate), max(whole * upper, estimate)


def is_binary(values: np.ndarray) -> bool:
    return bool(np.all((values == 0) | (values == 1)))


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
