"""Estimates with standard errors, by linearisation.

An estimate moves, to first order, by a sum of one term per row. Calibration fixes the weighted
features, so each row's term is only its residual from a regression on them. The variance of the
sum then follows from the sampling design.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.errors import warn
from expfam_jax._rows import passes
from expfam_jax._rows.regression import LeastSquares
from expfam_jax._rows.tables import Levels, Table, is_name, near_match
from expfam_jax.maxent._report import format_table
from expfam_jax.maxent._survey.intervals import Leverage, Share, Uncertainty
from expfam_jax.maxent._weighting import Weighting

# A longer list is taken for a column's values.
_MOST_STAGES = 8


@dataclass(frozen=True, eq=False)
class Estimate:
    """An estimate and its standard error: two floats, or arrays with one entry per group.

    With groups it also acts as a mapping, from each group to its own `Estimate`.
    """

    estimate: Any
    standard_error: Any
    groups: tuple[Any, ...] | None = None
    _uncertainties: tuple[Uncertainty, ...] | None = None

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The confidence interval (lower, upper).

        It allows for leverage and for the design's degrees of freedom, so it is wider than the
        normal one where few rows or clusters count. That of a share is Korn and Graubard's.
        """
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, but it is {level}.")
        pairs = zip(self._each(), np.ravel(self.estimate), strict=True)
        ends = [each.interval(value, level) for each, value in pairs]
        lower, upper = np.array(ends).T
        return ends[0] if np.ndim(self.estimate) == 0 else (lower, upper)

    def _each(self) -> tuple[Uncertainty, ...]:
        return self._uncertainties or tuple(map(Uncertainty, np.ravel(self.standard_error)))

    def __getitem__(self, group: Any) -> "Estimate":
        if group not in self.keys():
            raise KeyError(f"There is no group {group!r}. {near_match(group, self.keys())}")
        i = self.keys().index(group)
        own = self._each()[i : i + 1]
        return Estimate(float(self.estimate[i]), float(self.standard_error[i]), None, own)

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
    """Least squares on the `active` constraints, over the rows that have weight."""

    def __init__(self, weighting: Weighting, weights: np.ndarray, active: np.ndarray) -> None:
        weights = weights * (weighting.weights > 0)
        self._weights = weights / weights.sum()
        self._softness = weighting.problem.bounds.standard_error
        self._features = weighting.features
        # A soft target's variance acts as a ridge.
        self._squares = LeastSquares(self._features, self._weights, active, self._softness)

    def leverage(self, active: np.ndarray) -> Leverage:
        return Leverage(self._features, self._weights, active, self._softness)

    def fit(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The residuals, the coefficients, and the variance that soft targets pass on."""
        values, coefficients = values - self._weights @ values, self._squares.slopes(values)
        fitted = passes.scores(self._features, self._squares.mean, coefficients)
        residuals = np.where(self._weights > 0, values - fitted, 0)
        return residuals, coefficients, float(np.sum((self._softness * coefficients) ** 2))


class Influence(NamedTuple):
    """How an estimate depends on the sample."""

    terms: np.ndarray
    """Each row's share of its error."""
    corrected: np.ndarray
    """The same, scaled up for leverage."""
    load: np.ndarray
    """Each unit's part in its variance, judged by the weights alone."""
    strain: np.ndarray
    """The load, over the degree of freedom that is left to the unit."""

    def plus(self, terms: np.ndarray) -> "Influence":
        return self._replace(terms=self.terms + terms, corrected=self.corrected + terms)

    def less(self, other: "Influence") -> "Influence":
        return Influence(
            self.terms - other.terms,
            self.corrected - other.corrected,
            self.load + other.load,
            self.strain + other.strain,
        )


class _Stage(NamedTuple):
    """Units drawn within parents: the strata at first, and then the units of the stage before."""

    units: np.ndarray
    """Of each row."""
    parents: np.ndarray
    """Of each unit."""
    drawn: np.ndarray
    """In each parent."""
    left: np.ndarray
    """The share of each parent's units that was not drawn."""


class Design:
    """Stages of clusters drawn within strata, with replacement unless there is an `fpc`."""

    def __init__(self, table: Table, cluster: Any, strata: Any, fpc: Any) -> None:
        clusters, sizes = _by_stage(table, cluster), _by_stage(table, fpc)
        if len(sizes) > len(clusters):
            raise ValueError(
                f"`fpc` lists {len(sizes)} stages, but `cluster` only {len(clusters)}. Give one "
                "cluster for each stage, outermost first."
            )
        if len(clusters) > 1 and isinstance(strata, list) and len(_by_stage(table, strata)) > 1:
            raise ValueError(
                "Only the first stage can have `strata`. Give one column, or a tuple to cross some."
            )
        single = Levels(np.zeros(table.rows, np.intp), [None])
        layers = single if strata is None else table.levels(strata, "strata")
        self._unit = "row" if cluster is None else "cluster"
        self._stages: list[_Stage] = []
        for name, size in zip(clusters, [*sizes, *[None] * len(clusters)], strict=False):
            above = self._stages[-1].units if self._stages else layers.codes
            units, parents = np.arange(table.rows), above
            if name is not None:  # a name that recurs in another parent is another cluster
                codes, names = table.levels(name, "cluster")
                cells, units = np.unique(
                    above.astype(np.intp) * len(names) + codes, return_inverse=True
                )
                parents = cells // len(names)
            drawn, named = np.bincount(parents), None if self._stages else layers.names
            left = 1 - _sampled_share(table, size, above, named, drawn)
            self._stages.append(_Stage(units, parents, drawn, left))
        self.units, self._strata, self._drawn, self._left = self._stages[0]
        self.count = len(self._strata)
        lonely = np.flatnonzero((self._drawn == 1) & (self._left > 0))
        if lonely.size:
            where = "The sample" if strata is None else f"Stratum {layers.names[lonely[0]]!r}"
            raise ValueError(
                f"{where} has only one {self._unit}, so its variance is unknown. Merge it with a "
                "similar stratum, or use smaller clusters."
            )

    def unless_single(self, rows: np.ndarray, what: str) -> float:
        """Zero; or NaN, with a warning, if these rows lie in one unit and so show no variance."""
        units = self.units[rows]
        if units.min() < units.max() or self._left[self._strata[units[0]]] == 0:
            return 0.0
        warn(
            f"{what} has its weight in a single {self._unit}, so the standard error is unknown "
            "(NaN)."
        )
        return np.nan

    def variance(self, terms: np.ndarray) -> float:
        """Of the sum of one term per row. A stage adds what the `fpc` before it took away."""
        total, reach, fallback = 0.0, np.ones(len(self._drawn)), np.zeros(len(self._drawn))
        for units, parents, drawn, left in self._stages:
            sums = np.bincount(units, terms)
            # A lone unit of a later stage is measured from the mean of its parent's peers.
            means = np.where(drawn > 1, np.bincount(parents, sums) / drawn, fallback)[parents]
            factor = reach * left * drawn / np.maximum(drawn - 1, 1)
            total += factor @ np.bincount(parents, (sums - means) ** 2)
            reach, fallback = (reach * (1 - left))[parents], means
        return float(total)

    def influence(
        self, terms: np.ndarray, weights: np.ndarray, leverage: Any, *, centred: bool = True
    ) -> Influence:
        """Of residuals under these weights, `centred` on their own mean or else on the sample's."""
        mass = np.bincount(self.units, weights, self.count)
        mass /= mass.sum() or 1
        # The variance formula allows for the mean of equal units already.
        kept = np.clip(1 - leverage, 0, 1)
        if centred and self.count > 1:
            kept = kept * (1 - mass) / (1 - 1 / self.count)
        corrected = terms / np.sqrt(np.maximum(kept, 0.05))[self.units]
        load = mass**2 * (self._left[self._strata] if len(self._stages) == 1 else 1)
        free = np.maximum(kept * (1 - 1 / self._drawn[self._strata]), 0.5)
        return Influence(terms, corrected, load, load / free)

    def estimate(
        self,
        value: float,
        influence: Influence,
        *,
        passed_on: float = 0.0,
        share: Share | None = None,
        shift: float = 0.0,
    ) -> Estimate:
        """`passed_on` is variance from outside the sample."""
        variance = self.variance(influence.terms)
        corrected = np.maximum(variance, self.variance(influence.corrected))
        freedom, strain = np.inf, influence.load @ influence.strain
        if strain > 0:
            most = self.count - len(self._drawn)
            freedom = max(min(max(influence.load.sum() ** 2 / strain, 2), most), 1)
        if passed_on > 0:
            freedom /= max(corrected / (corrected + passed_on), 1e-6) ** 2
        if not any(stage.left.any() for stage in self._stages):  # a census
            share = None
        own = Uncertainty(float(np.sqrt(corrected + passed_on)), float(freedom), share, shift)
        return Estimate(float(value), float(np.sqrt(variance + passed_on)), None, (own,))


def _by_stage(table: Table, given: Any) -> list[Any]:
    """A list or a tuple gives one column for each stage, unless it is itself a column."""
    if not isinstance(given, list | tuple) or not given:
        return [given]
    if isinstance(given, tuple) and all(map(is_name, given)) and given in table.names:
        return [given]
    one_per_row = len(given) == table.rows and np.ndim(given[0]) == 0
    return [given] if one_per_row or len(given) > _MOST_STAGES else list(given)


def _sampled_share(
    table: Table, fpc: Any, parents: np.ndarray, names: list[Any] | None, drawn: np.ndarray
) -> np.ndarray:
    """`fpc` is each parent's number of clusters in the population or, up to 1, the share drawn."""
    if fpc is None:
        return np.zeros(len(drawn))
    constant = isinstance(fpc, int | float | np.number) and fpc not in table.names
    values = table.numbers(np.full(table.rows, fpc) if constant else fpc, "fpc")
    each = np.empty(len(drawn))
    each[parents] = values

    def refuse(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            if names is None:
                where = f"the cluster of row {np.argmax(bad[parents])}"
            else:
                name = names[np.argmax(bad)]
                where = "the sample" if name is None else f"stratum {name!r}"
            raise ValueError(
                f"`fpc` {problem} in {where}. It is the number of clusters (or rows) that there "
                "were to draw from, or the share of them that was drawn."
            )

    refuse(np.bincount(parents, each[parents] != values) > 0, "varies")
    refuse(each <= 0, "is not positive")
    if each.max() <= 1:
        return each
    refuse(each < drawn, "is less than the number drawn")
    return drawn / each


def grouped(groups: Any, parts: list[Estimate]) -> Estimate:
    values, errors = np.array([(part.estimate, part.standard_error) for part in parts]).T
    return Estimate(values, errors, tuple(groups), tuple(part._each()[0] for part in parts))
