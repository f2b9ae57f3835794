"""Estimates with standard errors, by linearisation.

An estimate moves, to first order, by a sum of one term per row. Calibration fixes the weighted
features, so each row's term is only its residual from a regression on them. The variance of the
sum then follows from the sampling design.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from expfam_jax._core.errors import warn
from expfam_jax._rows import passes
from expfam_jax._rows.regression import LeastSquares
from expfam_jax._rows.tables import Levels, Table, near_match
from expfam_jax.maxent._report import format_table
from expfam_jax.maxent._weighting import Weighting


@dataclass(frozen=True, eq=False)
class Estimate:
    """An estimate and its standard error: two floats, or arrays with one entry per group.

    With groups it also acts as a mapping, from each group to its own `Estimate`.
    """

    estimate: Any
    standard_error: Any
    groups: tuple[Any, ...] | None = None

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The confidence interval (lower, upper), from the normal approximation."""
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, but it is {level}.")
        half = NormalDist().inv_cdf((1 + level) / 2) * self.standard_error
        return self.estimate - half, self.estimate + half

    def __getitem__(self, group: Any) -> "Estimate":
        if group not in self.keys():
            raise KeyError(f"There is no group {group!r}. {near_match(group, self.keys())}")
        i = self.keys().index(group)
        return Estimate(float(self.estimate[i]), float(self.standard_error[i]))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def keys(self) -> tuple[Any, ...]:
        if self.groups is None:
            raise TypeError("This estimate has no groups. Read `.estimate` and `.standard_error`.")
        return self.groups

    def items(self) -> list[tuple[Any, "Estimate"]]:
        return [(group, self[group]) for group in self]

    def __repr__(self) -> str:
        lower, upper = self.interval()
        if self.groups is None:
            return (
                f"{self.estimate:.7g} (standard error {self.standard_error:.5g}, "
                f"95% interval {lower:.7g} to {upper:.7g})"
            )
        columns = {"group": self.groups, "estimate": self.estimate}
        columns |= {"standard error": self.standard_error, "2.5%": lower, "97.5%": upper}
        return format_table(columns)


class Regression:
    """Least squares on the constraints that bind, over the rows that have weight."""

    def __init__(self, weighting: Weighting, weights: np.ndarray) -> None:
        weights = weights * (weighting.weights > 0)
        self._weights = weights / weights.sum()
        self._softness = weighting.problem.bounds.standard_error
        self._features = weighting.features
        # A soft target's variance acts as a ridge.
        self._squares = LeastSquares(
            self._features, self._weights, weighting.fit.binding, self._softness
        )

    def fit(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The residuals, the coefficients, and the variance that soft targets pass on."""
        values, coefficients = values - self._weights @ values, self._squares.slopes(values)
        fitted = passes.scores(self._features, self._squares.mean, coefficients)
        residuals = np.where(self._weights > 0, values - fitted, 0)
        return residuals, coefficients, float(np.sum((self._softness * coefficients) ** 2))


class Design:
    """Clusters drawn within strata, with replacement unless there is a population size."""

    def __init__(self, table: Table, cluster: Any, strata: Any, fpc: Any) -> None:
        single = Levels(np.zeros(table.rows, np.intp), [None])
        layers = single if strata is None else table.levels(strata, "strata")
        self._units, self._strata = None, layers.codes
        if cluster is not None:  # a name that recurs in another stratum is another cluster
            codes, names = table.levels(cluster, "cluster")
            cells, self._units = np.unique(
                layers.codes.astype(np.intp) * len(names) + codes, return_inverse=True
            )
            self._strata = cells // len(names)
        self._drawn = np.bincount(self._strata)
        left = 1 - _sampled_share(table, fpc, layers, self._drawn)
        lonely = np.flatnonzero((self._drawn == 1) & (left > 0))
        if lonely.size:
            where = "The sample" if strata is None else f"Stratum {layers.names[lonely[0]]!r}"
            raise ValueError(
                f"{where} has only one {'row' if cluster is None else 'cluster'}, so its variance "
                "is unknown. Merge it with a similar stratum, or use smaller clusters."
            )
        self._factor = left * self._drawn / np.maximum(self._drawn - 1, 1)

    def unless_single(self, rows: np.ndarray, what: str) -> float:
        """Zero; or NaN, with a warning, if these rows lie in one unit and so show no variance."""
        units = rows if self._units is None else self._units[rows]
        if units.min() < units.max() or self._factor[self._strata[units[0]]] == 0:
            return 0.0
        unit = "row" if self._units is None else "cluster"
        warn(f"{what} has its weight in a single {unit}, so the standard error is unknown (NaN).")
        return np.nan

    def variance(self, terms: np.ndarray) -> float:
        """Of the sum of one term per row."""
        sums = terms if self._units is None else np.bincount(self._units, terms)
        means = np.bincount(self._strata, sums) / self._drawn
        return float(self._factor @ np.bincount(self._strata, (sums - means[self._strata]) ** 2))


def _sampled_share(table: Table, fpc: Any, strata: Levels, drawn: np.ndarray) -> np.ndarray:
    """`fpc` is each stratum's number of clusters in the population or, up to 1, the share drawn."""
    if fpc is None:
        return np.zeros(len(drawn))
    constant = isinstance(fpc, int | float | np.number) and fpc not in table.names
    values = table.numbers(np.full(table.rows, fpc) if constant else fpc, "fpc")
    each = np.empty(len(drawn))
    each[strata.codes] = values

    def refuse(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            name = strata.names[np.argmax(bad)]
            raise ValueError(
                f"`fpc` {problem} in {'the sample' if name is None else f'stratum {name!r}'}. It "
                "is the number of clusters (or rows) in the stratum's population, or the share of "
                "them that was drawn."
            )

    refuse(np.bincount(strata.codes, each[strata.codes] != values) > 0, "varies")
    refuse(each <= 0, "is not positive")
    if each.max() <= 1:
        return each
    refuse(each < drawn, "is less than the number drawn")
    return drawn / each


def grouped(groups: Any, results: list[tuple[float, float]]) -> Estimate:
    """From pairs of an estimate and its variance."""
    values, variances = np.array(results).T
    if groups is None:
        return Estimate(float(values[0]), float(np.sqrt(variances[0])))
    return Estimate(values, np.sqrt(variances), tuple(groups))
