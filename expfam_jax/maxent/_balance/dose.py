"""Entropy balancing of a continuous treatment (Tübbicke, 2022), and its dose–response curve."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from numpy.polynomial import legendre

from expfam_jax._core.arrays import require
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import Status
from expfam_jax._core.outcome import FAILURES, Outcome, fail
from expfam_jax._core.pickling import versioned
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.report import Report
from expfam_jax._inference.design import Design, DesignOptions
from expfam_jax._inference.estimate import Estimate, Figure, collect
from expfam_jax._inference.regression import Regression
from expfam_jax._rows import passes
from expfam_jax._rows.streamed import sending_once
from expfam_jax._tables.tables import Current, Table, as_names, is_name
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent import _report, _targets
from expfam_jax.maxent._balance.arms import regression_on
from expfam_jax.maxent._balance.covariates import centred, expand
from expfam_jax.maxent._balance.means import tallied
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._feasibility.failure import Naming, require_reachable
from expfam_jax.maxent._survey.domains import Domains
from expfam_jax.maxent._weighting import Weighting, weigh_rows

_MOST_DEGREE = 6
_CURE = "Lower `degree`, merge levels or drop a covariate"


@sending_once()
def balance_dose(
    data: Any,
    *,
    treatment: Any,
    covariates: Sequence[Any],
    degree: int = 2,
    categorical: Sequence[Any] = (),
    moments: Any = 1,
    interactions: bool | Sequence[tuple[Any, ...]] = False,
    prior: Any = None,
    ratio_bounds: Any = None,
    tolerance: float = 1e-9,
    max_steps: int = 500,
    progress: ProgressOption = False,
    throw: bool = True,
) -> "DoseResponse":
    """Weight the rows so that a continuous treatment is uncorrelated with the covariates.

    The covariates' terms and the treatment's powers keep their means.

    Args:
        data: As in `balance`, as are the arguments that are not listed.
        treatment: The column of doses.
        degree: The powers of the dose up to this one, at most 6, are made uncorrelated with every
            term. It is also the degree of the curve.

    Raises:
        InfeasibleError: The covariates leave the dose too little freedom.
    """
    settings, table = Settings.checked(tolerance, max_steps), Table(data, "data")
    table = table.paired_with(treatment=treatment, prior=prior)
    degree, covariates = as_count("degree", degree), as_names("covariates", covariates)
    require("degree", degree <= _MOST_DEGREE, f"be at most {_MOST_DEGREE}", np.array(degree))
    if is_name(treatment) and treatment in covariates:
        raise ValueError(f"`covariates` must not include the treatment, {treatment!r}.")
    if ratio_bounds is not None:
        ratio_bounds = _targets.ratio_limits(ratio_bounds, _targets.as_float64)
    doses, design = (
        table.numbers(treatment, "treatment").astype(float),
        table.weights(prior, "prior"),
    )
    shares = np.full(table.rows, 1 / table.rows) if design is None else design / design.sum()
    if (distinct := len(np.unique(doses[shares > 0]))) <= max(degree, 2):
        raise ValueError(
            f"`treatment` has only {distinct} different values, too few for a curve of degree "
            f"{degree}. Use maxent.balance, which takes them as arms."
        )
    terms, known = expand(
        table, covariates, as_names("categorical", categorical), moments, interactions
    )
    terms, powers = centred(terms, table, shares), _Powers(doses, shares, degree)
    label = treatment if is_name(treatment) else "dose"
    names = _power_names(label, degree)
    wider = table.with_columns(dict(zip(names, powers(doses).T[1:], strict=True)))
    # A plain number is centred first, or its product with a power would cancel.
    others = [
        term._replace(origins=(shares @ table.numbers(term.name),))
        if term.numeric == (term.name,)
        else term
        for term in terms
    ]
    every = _all_terms(terms, others, names)
    features, means = (
        features_of(wider, every, known),
        passes.mean(features_of(table, terms, known), shares),
    )
    # The powers have mean zero, so a product with mean zero is a covariance of zero.
    target = np.pad(means, (0, features.shape[1] - len(means)))
    naming = Naming.of(every)._replace(cure=_CURE)
    try:
        if ratio_bounds is not None:
            require_reachable(*ratio_bounds)
        with reporting(progress) as on_step:
            bounds, settings = (
                Bounds(target, target, 0 * target),
                replace(settings, on_step=on_step),
            )
            weighting = weigh_rows(features, bounds, design, ratio_bounds, settings, naming)
    except FAILURES as error:
        fail(error, throw)
        return DoseResponse._failed(error, weights=np.full(table.rows, np.nan))
    _report.warn_if_concentrated(weighting.weights, weighting.problem.rows)
    offsets = passes.mean(features_of(table, others, known), shares)
    return DoseResponse(table, terms, weighting, doses, powers, offsets, label, settings)


def _power_names(label: Any, degree: int) -> list[str]:
    return [f"({label})" if p == 1 else f"({label})^{p}" for p in range(1, degree + 1)]


def _all_terms(terms: list[Term], factors: list[Term], powers: list[str]) -> list[Term]:
    """The covariates' terms, the dose's powers, and the product of each with each of `factors`."""
    products = [
        term._replace(name=f"{term.name}*{name}", numeric=(*term.numeric, name))
        for name in powers
        for term in factors
    ]
    return [*terms, *(Term(name, (name,)) for name in powers), *products]


class _Powers:
    """Polynomials of the dose that are orthonormal under the prior. The first is one."""

    def __init__(self, doses: np.ndarray, shares: np.ndarray, degree: int) -> None:
        self.low, self.high = doses[shares > 0].min(), doses[shares > 0].max()
        self._mix = np.eye(degree + 1)
        upper = np.linalg.qr(self(doses) * np.sqrt(shares)[:, None], mode="r")
        self._mix = np.linalg.inv(upper * np.sign(np.diagonal(upper))[:, None])

    def __call__(self, doses: np.ndarray) -> np.ndarray:
        scaled = 2 * (doses - self.low) / (self.high - self.low) - 1
        return legendre.legvander(scaled, len(self._mix) - 1) @ self._mix


@versioned
class DoseResponse(Outcome):
    """Weights under which the dose is uncorrelated with the covariates, and the curves they give.

    Attributes:
        weights: One per row, in row order, summing to one.
        status: As in `Calibration`.
    """

    status = Status.OK
    _table = Current()
    _limits = 1e-9, 500
    """The solver's tolerance and most steps."""

    def __init__(
        self,
        table: Table,
        terms: list[Term],
        weighting: Weighting,
        doses: np.ndarray,
        powers: _Powers,
        offsets: np.ndarray,
        label: Any,
        settings: Settings,
    ) -> None:
        self._limits = settings.tolerance, settings.max_steps
        self._table, self._terms, self._weighting, self._doses = table, terms, weighting, doses
        self._powers, self._offsets, self._label = powers, offsets, label
        self.weights, self._token = weighting.weights, uuid.uuid4().int

    @cached_property
    def steps(self) -> int:
        """How many steps the solver took."""
        return self._weighting.fit.steps

    @property
    def effective_sample_size(self) -> float:
        """Kish's 1/Σw²."""
        return _report.effective_size(self.weights)

    def balance_table(self) -> Report:
        """Each term's correlation with the dose, `before` and `after` weighting."""
        self._require_ok()
        self._weighting.require_unchanged()
        source, out = (
            features_of(self._table, self._terms),
            Report(term=Naming.of(self._terms).labels),
        )
        for name, weights in (("before", self._weighting.shares), ("after", self.weights)):
            dose = self._doses - weights @ self._doses
            spreads = passes.spread(source, weights) * np.sqrt(weights @ dose**2)
            out[name] = passes.total(source, weights * dose) / np.where(
                spreads > 0, spreads, np.inf
            )
        return out

    def curve(
        self,
        outcome: Any,
        at: Any = None,
        *,
        missing: str = "raise",
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The mean outcome if every row had each dose in `at`, by a weighted polynomial fit.

        The errors allow for the fitted weights, and differences between doses carry theirs.

        Args:
            outcome: A column's name, or one value per row.
            at: A dose or a list, within the range observed. By default, the nine deciles.
            missing: With "omit", the rows that have an outcome are weighted again, to the same
                targets. That is valid if outcomes are missing at random, given the dose and the
                covariates.
            **design: As in `Calibration.mean`.
        """
        self._require_ok()
        weighting, powers = self._weighting, self._powers
        weighting.require_unchanged()
        table = self._table.paired_with(outcome=outcome, **design)
        values, answered = Domains(table, None, None, missing).numbers(outcome, "outcome")
        plan = Design.of(table, design)
        if weighting.prior is None:
            plan.require_prior([slice(None)])
        seen = np.unique(self._doses[self.weights * answered > 0])
        if at is None:
            at = np.unique(np.quantile(self._doses[weighting.shares > 0], np.arange(1, 10) / 10))
        at = _targets.as_float64("at", at)
        require("at", at.ndim < 2 and at.size > 0, "be one dose or a list of doses")
        observed = f"lie within the observed doses, {powers.low:g} to {powers.high:g}"
        require("at", (at >= powers.low) & (at <= powers.high), observed, at)
        rows, wanted = powers(self._doses), powers(at.ravel())
        if len(seen) <= rows.shape[1] and not answered.all():
            raise ValueError(
                f"`outcome` is known at only {len(seen)} doses, too few for the curve."
            )
        weights, regression = self._answering(answered, rows.shape[1] - 1)
        inverse = np.linalg.inv((rows.T * weights) @ rows)
        coefficients = inverse @ ((weights * values) @ rows)
        residuals, known = values - rows @ coefficients, len(self._offsets)
        absorbed = regression.leverage.of_units(plan.units, plan.count)

        def figure(i: int) -> Figure:
            reach = rows @ (inverse @ wanted[i])
            own, slopes = regression.fit(reach * residuals)
            # The targets are estimated too: the means, and those about which products are formed.
            degree = rows.shape[1] - 1
            of_means = np.where(np.arange(len(slopes)) < known + degree, slopes, 0)
            moved = passes.scores(weighting.features, weighting.problem.bounds.lower, of_means)
            moved = moved + rows[:, 1:] @ (
                slopes[known + degree :].reshape(degree, known) @ self._offsets
            )
            influence = plan.influence(weights * own, weights * abs(reach), absorbed)
            found = plan.figure(wanted[i] @ coefficients, influence.plus(weighting.shares * moved))
            return tallied(found, plan, np.flatnonzero(weights))

        groups, sample = at.tolist() if at.ndim else None, (self._token, plan.checksum)
        return collect(figure, groups, sample, [self._label], weighting.require_unchanged)

    def __repr__(self) -> str:
        if not self.ok:
            return self._describe_failure()
        return (
            f"Balance of {self._label!r} against {len(self._offsets)} terms "
            f"in {len(self.weights):,} "
            f"rows\n  effective sample size  {self.effective_sample_size:,.1f}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_regression"}

    @cached_property
    def _regression(self) -> Regression:
        return regression_on(self._weighting.features, self._weighting, self._weighting.fit.binding)

    def _answering(self, answered: np.ndarray, degree: int) -> tuple[np.ndarray, Regression]:
        """Weights that meet the targets with only the rows that answered, and their regression."""
        whole, problem = self._weighting, self._weighting.problem
        if answered[whole.shares > 0].all():
            return self.weights, self._regression
        rows = f"the {answered.sum():,} rows that have an outcome"
        every = _all_terms(self._terms, self._terms, _power_names(self._label, degree))
        naming = Naming.of(every)._replace(rows=rows, cure=_CURE)
        own = weigh_rows(
            whole.features, problem.bounds, whole.shares * answered, problem.ratio_bounds,
            Settings(*self._limits), naming,
        )  # fmt: skip
        _report.warn_if_concentrated(own.weights, own.problem.rows)
        return own.weights, regression_on(own.features, own, own.fit.binding)
