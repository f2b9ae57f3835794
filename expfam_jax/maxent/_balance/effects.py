"""What `balance` returns."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source, subset
from expfam_jax._rows.tables import Table, is_name, near_match, some
from expfam_jax._rows.terms import Term, features_of
from expfam_jax.maxent import _report
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._report import BalanceTable
from expfam_jax.maxent._survey.estimates import Design, Estimate, Influence, Regression, grouped
from expfam_jax.maxent._survey.intervals import Share, is_binary
from expfam_jax.maxent._weighting import (
    Weighting,
    changed_in_place,
    fingerprint_of,
    require_unchanged,
)


class Arm(NamedTuple):
    rows: np.ndarray
    weighting: Weighting | None
    """None for the arm that sets the targets."""
    prior_total: float


class Balance:
    """Balancing weights, and the effects that follow from them.

    Attributes:
        weights: One per row, in row order, summing to one in each arm.
        arms: The levels of the treatment.
        estimand: "att", "atc" or "ate".
    """

    _fingerprint: int | None = None
    _adjusts = False
    """Whether estimates are adjusted for what `within` leaves unbalanced."""

    def __init__(
        self,
        table: Table,
        terms: Sequence[Term],
        features: Source,
        arms: dict[Any, Arm],
        reference: np.ndarray,
        target: np.ndarray,
        scale: np.ndarray,
        *,
        estimand: str,
        treated: Any,
        control: Any,
        treatment: Any,
        prior: Any,
        adjusts: bool,
    ) -> None:
        self._table, self._terms, self._features, self._arms = table, terms, features, arms
        self._reference, self._target, self._scale = reference, target, scale
        self._treated, self._control = treated, control
        self._treatment, self._prior = treatment, prior
        self.arms, self.estimand = tuple(arms), estimand
        self._fingerprint, self._adjusts = fingerprint_of(features), adjusts
        self.weights = self._fitted_weights()

    @cached_property
    def excluded(self) -> np.ndarray:
        """The positions of the rows that the targets force to a weight of exactly zero."""
        parts = [a.rows[a.weighting.excluded] for a in self._arms.values() if a.weighting]
        return np.sort(np.concatenate(parts))

    @property
    def boundary(self) -> bool:
        """Whether some rows are `excluded`."""
        return bool(self.excluded.size)

    @property
    def effective_sample_size(self) -> dict[Any, float]:
        """Kish's 1/Σw², by arm."""
        return {n: _report.effective_size(self.weights[a.rows]) for n, a in self._arms.items()}

    @property
    def design_effect(self) -> dict[Any, float]:
        """The rows that the prior allows over the effective sample size, by arm."""

        def allowed(arm: Arm) -> int:
            shares = arm.weighting.shares if arm.weighting else self._reference
            return int(np.count_nonzero(shares))

        return {n: allowed(self._arms[n]) / size for n, size in self.effective_sample_size.items()}

    @property
    def max_weight(self) -> dict[Any, float]:
        """By arm."""
        return {name: float(self.weights[arm.rows].max()) for name, arm in self._arms.items()}

    def balance_table(self) -> BalanceTable:
        """As `Calibration.balance_table`, for each reweighted `arm`.

        The scale is over all rows or, with `within`, over the group that sets the targets.
        """
        self._require_unchanged()
        labels = Naming.of(self._terms).labels
        parts = [
            {"arm": [name] * len(labels)}
            | _report.moment_columns(arm.weighting, labels, self._scale)
            for name, arm in self._arms.items()
            if arm.weighting is not None
        ]
        table = BalanceTable()
        for key, first in parts[0].items():
            values = [value for part in parts for value in part[key]]
            table[key] = values if isinstance(first, list) else np.array(values)
        return table

    def effect(
        self,
        outcome: Any,
        *,
        treated: Any = None,
        control: Any = None,
        cluster: Any = None,
        strata: Any = None,
        fpc: Any = None,
    ) -> Estimate:
        """The weighted mean of `outcome` in the treated arm, less that in the control arm.

        With `within`, a regression on the terms adjusts each mean for what is left unbalanced.
        The standard error allows for the weights being fitted, and for their targets being
        estimated from the same rows. The arms default to those given to `balance`; the other
        arguments are those of `Calibration.mean`.
        """
        treated = self._treated if treated is None else treated
        if treated is None and len(self.arms) == 2 and control in self.arms:
            treated = self.arms[1 - self.arms.index(control)]
        if control is None:
            others = [arm for arm in self.arms if arm != treated]
            control = others[0] if len(others) == 1 else self._control
        for argument, arm in (("treated", treated), ("control", control)):
            if arm not in self._arms:
                advice = (
                    f"There are: {some(list(self.arms))}."
                    if arm is None
                    else near_match(arm, self.arms)
                )
                raise ValueError(f"`{argument}` must name an arm, but it is {arm!r}. {advice}")
        if treated == control:
            raise ValueError(f"`treated` and `control` are both {control!r}. Name two arms.")
        design = Design(self._table, cluster, strata, fpc)
        return self._differences(outcome, [(treated, control)], design)[0]

    def contrasts(
        self, outcome: Any, *, cluster: Any = None, strata: Any = None, fpc: Any = None
    ) -> Estimate:
        """The `effect` between every two arms; the group (a, b) holds a less b."""
        pairs = [(b, a) for a, b in itertools.combinations(self.arms, 2)]
        design = Design(self._table, cluster, strata, fpc)
        return grouped(pairs, self._differences(outcome, pairs, design))

    def means(
        self, outcome: Any, *, cluster: Any = None, strata: Any = None, fpc: Any = None
    ) -> Estimate:
        """The weighted mean of `outcome` in each arm, with standard errors as in `effect`."""
        design, values = Design(self._table, cluster, strata, fpc), self._outcome(outcome)
        means = []
        for name, arm in self._arms.items():
            share = Share.of(self.weights[arm.rows]) if is_binary(values) else None
            means.append(design.estimate(*self._linearised(values, name, design), share=share))
        return grouped(self.arms, means)

    def weigh(self, rows: Any, *, treatment: Any = None, prior: Any = None) -> np.ndarray:
        """The weights that each arm's fitted rule gives to new rows, on the scale of `weights`.

        `treatment` and `prior` default to the columns that `balance` was given.
        """
        table = Table(rows, "rows")
        for argument, given, fitted in (
            ("treatment", treatment, self._treatment),
            ("prior", prior, self._prior),
        ):
            if given is None and not (fitted is None or is_name(fitted)):
                raise ValueError(f"Pass `{argument}` for the new rows, as it was not a column.")
        if prior is not None and self._prior is None:
            raise ValueError("`prior` cannot be given for new rows, as `balance` had none.")
        codes, names = table.levels(
            self._treatment if treatment is None else treatment, "treatment"
        )
        design = table.weights(self._prior if prior is None else prior, "prior")
        features = features_of(table, self._terms)
        weights = np.ones(table.rows) if design is None else design.copy()
        for i, name in enumerate(names):
            if name not in self._arms:
                raise ValueError(
                    f"`rows` has an unknown arm, {name!r}. {near_match(name, self.arms)}"
                )
            arm, index = self._arms[name], np.flatnonzero(codes == i)
            ratios = arm.weighting.ratios(subset(features, index), index) if arm.weighting else 1
            weights[index] *= ratios / arm.prior_total
        return weights

    def __repr__(self) -> str:
        columns = {
            "arm": self.arms,
            "rows": np.array([len(arm.rows) for arm in self._arms.values()]),
            "effective size": np.round(list(self.effective_sample_size.values()), 1),
            "design effect": np.round(list(self.design_effect.values()), 3),
            "largest weight": np.array(list(self.max_weight.values())),
        }
        title = f"Balance for the {self.estimand.upper()} on {len(self._target)} terms"
        edge = f"\nOn the boundary: {len(self.excluded):,} rows get no weight" * self.boundary
        return f"{title}\n{_report.format_table(columns)}{edge}"

    @cached_property
    def _regressions(self) -> dict[Any, Regression]:
        # Under the fitted weights: these move far from the prior, which surveys' weights do not.
        fitted = {name: arm.weighting for name, arm in self._arms.items() if arm.weighting}
        return {n: Regression(each, each.weights, self._active(each)) for n, each in fitted.items()}

    def _active(self, weighting: Weighting) -> np.ndarray:
        return weighting.fit.binding | self._adjusts

    def _fitted_weights(self) -> np.ndarray:
        weights = self._reference.copy()
        for arm in self._arms.values():
            if arm.weighting is not None:
                weights[arm.rows] = arm.weighting.weights
        return weights

    def _require_unchanged(self) -> None:
        require_unchanged(
            self._features, self._fingerprint, self._reference, self._target, self._scale
        )
        if not np.array_equal(self.weights, self._fitted_weights()):
            raise changed_in_place()
        for arm in self._arms.values():
            if arm.weighting is not None:
                arm.weighting.require_unchanged()

    def _outcome(self, outcome: Any) -> np.ndarray:
        self._require_unchanged()
        return self._table.numbers(outcome, "outcome").astype(np.float64)

    def _differences(
        self, outcome: Any, pairs: list[tuple[Any, Any]], design: Design
    ) -> list[Estimate]:
        values = self._outcome(outcome)
        arms = {
            name: self._linearised(values, name, design) for name in set(itertools.chain(*pairs))
        }
        return [
            design.estimate(arms[a][0] - arms[b][0], arms[a][1].less(arms[b][1])) for a, b in pairs
        ]

    def _linearised(self, values: np.ndarray, name: Any, design: Design) -> tuple[float, Influence]:
        """An arm's mean, and how it depends on the rows."""
        rows, weighting, _ = self._arms[name]
        weights, terms, from_targets = np.zeros((3, len(values)))
        own = weights[rows] = self.weights[rows]
        mean = own @ values[rows]
        residuals, absorbed = values[rows] - mean, np.zeros(design.count)
        if weighting is not None:
            regression = self._regressions[name]
            residuals, slopes, _ = regression.fit(values[rows])
            # The rows that set the targets move the mean along the regression.
            from_targets = self._reference * passes.scores(self._features, self._target, slopes)
            leverage = regression.leverage(self._active(weighting))
            absorbed = leverage.of_units(design.units[rows], design.count)
            if self._adjusts:
                gap = self._target - weighting.fit.moments
                mean, residuals = mean + slopes @ gap, residuals * leverage.tilt(gap)
        terms[rows] = own * residuals + design.unless_single(rows[own > 0], f"Arm {name!r}")
        if is_binary(values):
            mean = np.clip(mean, 0, 1)
        return mean, design.influence(terms, weights, absorbed).plus(from_targets)
