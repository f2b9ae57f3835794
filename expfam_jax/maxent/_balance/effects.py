"""What `balance` returns."""

import itertools
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._core.outcome import Failure, Outcome
from expfam_jax._core.pickling import versioned
from expfam_jax._core.report import Report
from expfam_jax._inference.design import DesignOptions
from expfam_jax._inference.estimate import Estimate
from expfam_jax._inference.intervals import is_binary
from expfam_jax._rows.sources import Source, subset
from expfam_jax._tables.tables import Current, Table, as_names, is_name, near_match, some
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent import _report
from expfam_jax.maxent._balance.arms import Arm
from expfam_jax.maxent._balance.comparison import comparison
from expfam_jax.maxent._balance.estimates import Estimator, lists_outcomes
from expfam_jax.maxent._balance.kernel import KernelColumns
from expfam_jax.maxent._balance.sensitivity import Sensitivity, strengths
from expfam_jax.maxent._balance.study import Study
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._survey.domains import Domains
from expfam_jax.maxent._weighting import changed_in_place, fingerprint_of, require_unchanged


@versioned
class Balance(Outcome):
    """Balancing weights, and the effects that follow from them.

    Attributes:
        weights: One per row, in row order, summing to one in each arm.
        arms: The levels of the treatment.
        estimand: "att", "atc", "ate" or "ato".
        status: As in `Calibration`.
    """

    status = Status.OK
    _table = Current()
    _fingerprint: int | None = None
    _adjusts = False
    """Whether estimates are adjusted for what `within` leaves unbalanced."""
    _covariates: dict[Any, bool] | None = None
    """Whether each is a factor."""
    _by: Any = None
    _extra: KernelColumns | None = None
    _limits = 1e-9, 500
    """The solver's tolerance and most steps."""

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
        covariates: dict[Any, bool],
        by: Any,
        extra: KernelColumns | None,
        settings: Settings,
    ) -> None:
        self._limits = settings.tolerance, settings.max_steps
        self._covariates, self._by, self._extra = covariates, by, extra
        self._table, self._terms, self._features, self._arms = table, terms, features, arms
        self._reference, self._target, self._scale = reference, target, scale
        self._treated, self._control = treated, control
        self._treatment, self._prior = treatment, prior
        self.arms, self.estimand = tuple(arms), estimand
        self._fingerprint, self._adjusts = fingerprint_of(features), adjusts
        self.weights = self._study.weights.copy()

    @classmethod
    def _without_weights(cls, error: Failure, rows: dict[Any, np.ndarray], estimand: str) -> Self:
        weights = np.full(sum(map(len, rows.values())), np.nan)
        arms = {name: Arm(own, None, np.nan) for name, own in rows.items()}
        nothing = {"_arms": arms, "_reference": weights, "excluded": np.zeros(0, int)}
        return cls._failed(error, weights=weights, arms=tuple(arms), estimand=estimand, **nothing)

    @cached_property
    def steps(self) -> int:
        """The most that the solver took for any arm."""
        return max(arm.weighting.fit.steps for arm in self._arms.values() if arm.weighting)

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

    def balance_table(self) -> Report:
        """As `Calibration.balance_table`, for each reweighted `arm`.

        The scale is over all rows or, with `within`, over the group that sets the targets.
        """
        self._require_unchanged()
        labels = Naming.of(self._terms).labels
        fitted = {name: arm.weighting for name, arm in self._arms.items() if arm.weighting}
        relaxed = any(each.problem.loose.any() for each in fitted.values())
        return _report.stacked(
            [
                {"arm": [name] * len(labels)}
                | _report.moment_columns(each, labels, self._scale, relaxed)
                for name, each in fitted.items()
            ]
        )

    def compare(self, columns: Sequence[Any] | None = None) -> Report:
        """How far the arms differ in any columns, balanced or not; by default the covariates.

        Each `term` has its `difference_before` and `difference_after` weighting, treated less
        control, and its Kolmogorov–Smirnov distances `ks_before` and `ks_after`. With more than two
        arms, `arm` and `versus` name the pair. As in R's cobalt, a difference in shares is left
        as it is. One in means is divided by the standard deviation before weighting, of the
        treated for the ATT, of the controls for the ATC, and otherwise pooled.
        """
        self._require_unchanged()
        known = self._factors
        names, table = known if columns is None else as_names("columns", columns), self._table
        factors = {name: known.get(name) or not table.is_numeric(name) for name in names}
        return comparison(self._study, table, factors, self._treated, self._control)

    def effect(
        self,
        outcome: Any,
        *,
        treated: Any = None,
        control: Any = None,
        by: Any = None,
        scale: str = "difference",
        adjust: Sequence[Any] = (),
        missing: str = "raise",
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The weighted mean of `outcome` in the treated arm, less that in the control arm.

        With `within`, a regression on the terms adjusts each mean for what is left unbalanced.
        The standard error allows for the weights being fitted, and for their targets being
        estimated from the same rows.

        Args:
            outcome: A column's name, one value per row, or a list of names.
            treated: By default, the arm given to `balance`.
            control: Likewise.
            by: Gives the effect in each subgroup. It must be the `by` of `balance`, or part of it.
            scale: "difference", "risk_ratio" or "odds_ratio". A ratio's interval is formed on the
                logarithmic scale.
            adjust: Further columns. A weighted regression in each arm, on these and on the
                balanced terms, corrects its mean for their imbalance.
            missing: With "omit", each arm's rows that have an outcome are weighted again, to the
                same targets. That is valid if outcomes are missing at random, given the arm and
                the covariates.
            **design: As in `Calibration.mean`.
        """
        pair = self._pair(treated, control)
        return self._estimator().estimate(outcome, [pair], [], by, scale, adjust, missing, design)

    def contrasts(
        self,
        outcome: Any,
        *,
        by: Any = None,
        scale: str = "difference",
        adjust: Sequence[Any] = (),
        missing: str = "raise",
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The `effect` between every two arms; the group (a, b) holds a less b."""
        pairs, headings = (
            [(b, a) for a, b in itertools.combinations(self.arms, 2)],
            ["arm", "versus"],
        )
        return self._estimator().estimate(
            outcome, pairs, headings, by, scale, adjust, missing, design
        )

    def means(
        self,
        outcome: Any,
        *,
        by: Any = None,
        adjust: Sequence[Any] = (),
        missing: str = "raise",
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The weighted mean of `outcome` in each arm, with standard errors as in `effect`."""
        arms = [(arm,) for arm in self.arms]
        return self._estimator().estimate(
            outcome, arms, ["arm"], by, "difference", adjust, missing, design
        )

    def sensitivity(
        self,
        outcome: Any,
        *,
        treated: Any = None,
        control: Any = None,
        benchmarks: Sequence[Any] | None = None,
        level: float = 0.95,
        missing: str = "raise",
        **design: Unpack[DesignOptions],
    ) -> Sensitivity:
        """How strong a hidden confounder must be to remove the `effect`.

        Args:
            outcome: A column's name, or one value per row.
            treated: As in `effect`, as are the arguments that are not listed.
            benchmarks: The covariates to compare a confounder with. The study is balanced again
                without each. By default all of them, but none with `kernel`.
            level: Of the interval that the confounder is to bring to zero.
        """
        pair, estimator = self._pair(treated, control), self._estimator()
        if lists_outcomes(outcome):
            raise TypeError("`outcome` must be one column. Call sensitivity for each.")
        possible = [name for name in self._factors if name not in estimator.balanced_by]
        possible = possible if self._extra is None else []
        names = possible if benchmarks is None else as_names("benchmarks", benchmarks)
        if strays := [name for name in names if name not in possible]:
            raise ValueError(
                f"`benchmarks` names {some(strays)}, but only covariates can be left out of the "
                f"balance, and neither with `kernel` nor those of `by`. "
                f"{near_match(strays[0], possible)}".rstrip()
            )

        def effect(scale: str) -> Estimate:
            return estimator.estimate(outcome, [pair], [], None, scale, (), missing, design)

        difference, table = effect("difference"), estimator.table
        difference.interval(level)  # refuses a bad level
        values, answered = Domains(table, None, None, missing).numbers(outcome, "outcome")
        occurs = all((values * answered * self.weights)[self._arms[arm].rows].any() for arm in pair)
        ratio = effect("risk_ratio") if is_binary(values) and occurs else None
        found = strengths(self._study, table, pair, values, answered, names)
        return Sensitivity(difference, ratio, float(level), *found)

    def weigh(self, rows: Any, *, treatment: Any = None, prior: Any = None) -> np.ndarray:
        """The weights that each arm's fitted rule gives to new rows, on the scale of `weights`.

        `treatment` and `prior` default to the columns that `balance` was given.
        """
        self._require_ok()
        table = Table(rows, "rows").paired_with(treatment=treatment, prior=prior)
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
        wider = table if self._extra is None else table.with_columns(self._extra.of(table))
        features = features_of(wider, self._terms)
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
        if not self.ok:
            return self._describe_failure()
        columns = {
            "arm": self.arms,
            "rows": np.array([len(arm.rows) for arm in self._arms.values()]),
            "effective size": np.round(list(self.effective_sample_size.values()), 1),
            "design effect": np.round(list(self.design_effect.values()), 3),
            "largest weight": np.array(list(self.max_weight.values())),
        }
        title = f"Balance for the {self.estimand.upper()} on {len(self._target)} terms"
        edge = f"\nOn the boundary: {len(self.excluded):,} rows get no weight" * self.boundary
        return f"{title}\n{Report(columns)}{edge}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_study"}

    @cached_property
    def _token(self) -> int:
        """Tells this result's estimates from those of any other."""
        return uuid.uuid4().int

    @cached_property
    def _study(self) -> Study:
        return Study(
            self._terms, self._features, self._arms, self._reference, self._target, self._adjusts,
            self.estimand == "ato", Settings(*self._limits),
        )  # fmt: skip

    @property
    def _factors(self) -> dict[Any, bool]:
        """Whether each covariate is one. The oldest pickles hold only the terms."""
        return self._covariates or {
            t.name: t.factor is not None for t in self._terms if t.name in self._table.names
        }

    def _estimator(self) -> Estimator:
        self._require_unchanged()
        return Estimator(
            self._study, self._table, self._treatment, self._by, self._prior is not None,
            self._token, self._require_unchanged,
        )  # fmt: skip

    def _pair(self, treated: Any, control: Any) -> tuple[Any, Any]:
        self._require_ok()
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
        return treated, control

    def _require_unchanged(self) -> None:
        self._require_ok()
        require_unchanged(
            self._features, self._fingerprint, self._reference, self._target, self._scale
        )
        if not np.array_equal(self.weights, self._study.weights):
            raise changed_in_place()
        for arm in self._arms.values():
            if arm.weighting is not None:
                arm.weighting.require_unchanged()
