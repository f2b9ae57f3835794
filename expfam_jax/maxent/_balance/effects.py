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
from expfam_jax.maxent._survey.estimates import Design, Estimate, Regression, grouped
from expfam_jax.maxent._weighting import Weighting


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
    ) -> None:
        self._table, self._terms, self._features, self._arms = table, terms, features, arms
        self._reference, self._target, self._scale = reference, target, scale
        self._treated, self._control = treated, control
        self._treatment, self._prior = treatment, prior
        self.arms, self.estimand = tuple(arms), estimand
        self.weights = reference.copy()
        for arm in arms.values():
            if arm.weighting is not None:
                self.weights[arm.rows] = arm.weighting.weights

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
        """As `Calibration.balance_table`, for each reweighted `arm`; the scale is over all rows."""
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

        The standard error allows for the weights being fitted, and for their targets being
        estimated from the same rows. The arms default to those given to `balance`; the other
        arguments are those of `Calibration.mean`.
        """
        treated = self._treated if treated is None else treated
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
        return grouped(None, self._differences(outcome, [(treated, control)], design))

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
        means = (self._linearised(values, name, design) for name in self.arms)
        return grouped(self.arms, [(mean, design.variance(terms)) for mean, terms in means])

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
        return {name: Regression(each, each.weights) for name, each in fitted.items()}

    def _outcome(self, outcome: Any) -> np.ndarray:
        return self._table.numbers(outcome, "outcome").astype(np.float64)

    def _differences(
        self, outcome: Any, pairs: list[tuple[Any, Any]], design: Design
    ) -> list[tuple[float, float]]:
        values = self._outcome(outcome)
        arms = {
            name: self._linearised(values, name, design) for name in set(itertools.chain(*pairs))
        }
        return [
            (arms[a][0] - arms[b][0], design.variance(arms[a][1] - arms[b][1])) for a, b in pairs
        ]

    def _linearised(
        self, values: np.ndarray, name: Any, design: Design
    ) -> tuple[float, np.ndarray]:
        """An arm's mean, and each row's share of its error."""
        rows = self._arms[name].rows
        weights, terms = self.weights[rows], np.zeros(len(values))
        mean = weights @ values[rows]
        residuals = values[rows] - mean
        if name in self._regressions:
            residuals, coefficients, _ = self._regressions[name].fit(values[rows])
            # The rows that set the targets move the mean along the regression.
            terms = self._reference * passes.scores(self._features, self._target, coefficients)
        terms[rows] += weights * residuals + design.unless_single(
            rows[weights > 0], f"Arm {name!r}"
        )
        return mean, terms
