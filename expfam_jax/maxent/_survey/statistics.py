"""The estimates that a survey's weights give, however their errors are found."""

import functools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from expfam_jax._core.arrays import require
from expfam_jax._core.counts import as_limits
from expfam_jax._core.errors import warn
from expfam_jax._core.progress import ProgressOption
from expfam_jax._glm.result import GLMFit
from expfam_jax._inference.design import DesignOptions
from expfam_jax._inference.estimate import Estimate, Figure, collect
from expfam_jax._inference.hypotheses import HypothesisTest
from expfam_jax._inference.intervals import Share, Tally, Uncertainty, is_binary
from expfam_jax._inference.wald import critical
from expfam_jax._tables.tables import MOST_STAGES, Current, is_name
from expfam_jax.maxent._survey.domains import Domains
from expfam_jax.maxent._survey.errors import Domain, Errors
from expfam_jax.maxent._survey.glm import WeightedFit, pose
from expfam_jax.maxent._survey.independence import rao_scott
from expfam_jax.maxent._survey.part import Part, size_of
from expfam_jax.maxent._targets import as_float64


class _Outcome(NamedTuple):
    label: tuple[Any, ...]
    values: Callable[[np.ndarray], np.ndarray]
    """At some rows."""
    answered: np.ndarray
    binary: bool
    detail: Any = None


class Statistics:
    """What a survey, a calibration and replicates share."""

    _table = Current()
    _parts: list[Part]
    _missing = "raise"
    _design_columns: tuple[Any, ...] = ()
    """Those that a formula's `.` leaves out."""
    population: float | None

    def mean(
        self,
        outcome: Any,
        *,
        by: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The weighted mean of a column, with a standard error that allows for the calibration.

        A column is given by its name, or as one value per row.

        Args:
            outcome: The numbers to average. A list of names gives an estimate for each.
            by: Gives one estimate for each level. A tuple of names crosses them.
            where: True in the rows to estimate over. The others stay in the design.
            missing: With "omit", each estimate is over the rows that answered.
            **design: `cluster` is the sampling unit; by default each row, or each household.
                `strata` are those within which the units were drawn. `fpc` is how many units
                each stratum's population has, or the share of them that was drawn; by default,
                units count as drawn with replacement. Without a `prior`, it also gives the design
                weights. A list gives each of these by stage, first stage first. `lonely` is how to
                treat a stratum with one unit: "raise", "adjust", "average" or "certainty".
                A `survey` holds its design, and so do its calibrations and any replicates. They
                take none of these.
        """
        domains = self._domains(by, where, missing, outcome=outcome, **design)
        return self._estimate(_mean, domains, *_outcomes(domains, outcome), design)

    def total(
        self,
        outcome: Any,
        *,
        by: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The total of a column over `population`. Otherwise as `mean`.

        A population that is only the sum of the prior is an estimate, and adds its own error. Rows
        that are omitted add nothing to the total.
        """
        domains = self._domains(by, where, missing, outcome=outcome, **design)
        return self._estimate(
            self._under(design)._totals(), domains, *_outcomes(domains, outcome), design
        )

    def proportions(
        self,
        outcome: Any,
        *,
        by: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The share of each level of a column, within each group of `by`. Otherwise as `mean`."""
        domains = self._domains(by, where, missing, outcome=outcome, **design)
        return self._estimate(_mean, domains, *self._indicators(domains, outcome), design)

    def counts(
        self,
        outcome: Any,
        *,
        by: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """How many in the population have each level of a column. Otherwise as `total`."""
        domains = self._domains(by, where, missing, outcome=outcome, **design)
        return self._estimate(
            self._under(design)._totals(), domains, *self._indicators(domains, outcome), design
        )

    def ratio(
        self,
        numerator: Any,
        denominator: Any,
        *,
        by: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The total of one column over that of another, in the rows with both. See `mean`."""
        domains = self._domains(
            by, where, missing, numerator=numerator, denominator=denominator, **design
        )
        below, answered = domains.numbers(denominator, "denominator")
        tops, headings = _outcomes(domains, numerator, "numerator")
        tops = [top._replace(answered=top.answered & answered, detail=below) for top in tops]
        return self._estimate(_ratio, domains, tops, headings, design)

    def quantile(
        self,
        outcome: Any,
        probability: Any,
        *,
        by: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> Estimate:
        """The least value with this share of the weight at or below it. Otherwise as `mean`.

        `probability` is a number or a list. The interval is Woodruff's: that of the share, read
        off the distribution function. The standard error follows from its width at 95%.
        """
        chances = as_float64("probability", probability)
        valid = chances.ndim < 2 and chances.size > 0 and np.all((chances > 0) & (chances < 1))
        require("probability", valid, "be numbers between 0 and 1, as 0.5 is for the median")
        domains = self._domains(by, where, missing, outcome=outcome, **design)
        outcomes, headings = _outcomes(domains, outcome)
        outcomes = [
            each._replace(label=each.label + (p,) * chances.ndim, detail=p)
            for each in outcomes
            for p in chances.ravel().tolist()
        ]
        headings = headings + ["probability"] * chances.ndim
        return self._estimate(_quantile, domains, outcomes, headings, design)

    def test(
        self,
        first: Any,
        second: Any,
        *,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> HypothesisTest:
        """Rao and Scott's test that two categorical columns are independent. See `mean`.

        It is Pearson's statistic with their second-order correction for the design, referred to an
        F distribution, as in R's `svychisq`.
        """
        domains = self._domains(None, where, missing, first=first, second=second, **design)
        errors = self._under(design)._errors(design)
        return rao_scott(errors, domains, first, second)

    def glm(
        self,
        family: Any,
        outcome: Any,
        predictors: Sequence[Any] | None = None,
        *,
        link: str | None = None,
        interactions: Any = (),
        offset: Any = None,
        exposure: Any = None,
        intercept: bool = True,
        shared: Any = (),
        where: Any = None,
        missing: str | None = None,
        tolerance: float = 1e-9,
        max_steps: int = 200,
        progress: ProgressOption = False,
        **others: Any,
    ) -> GLMFit:
        """`models.glm` on the weighted rows, with the design's standard errors.

        Tests and intervals allow for leverage, as those of a mean do, and use Student's t on at
        most the design's degrees of freedom less the slopes.
        The log-likelihood and the AIC are NaN, since weighted rows have no likelihood.
        The options that are not listed below are those of `models.glm`.

        Args:
            family: As for `models.glm`.
            outcome: The response, or a formula such as "pay ~ bs(age, df=4) + sex".
            predictors: Without a formula, the names of columns. Text and categories are factors.
            where: As for `mean`.
            missing: With "omit", the fit is to the rows that have all of these columns.
            **others: The design, as for `mean`; and the family's known parameters, such as
                `total_count`.
        """
        design: Any = {n: others.pop(n) for n in DesignOptions.__annotations__ if n in others}
        columns = {"offset": offset, "exposure": exposure} | others
        domains = self._domains(None, where, missing, outcome=outcome, **columns, **design)
        errors, table = self._under(design)._errors(design), self._table
        form = {
            "link": link,
            "interactions": interactions,
            "intercept": intercept,
            "shared": shared,
        }
        stages = [each if isinstance(each, list) else [each] for each in design.values()]
        taken = [name for each in stages for name in each[:MOST_STAGES] if is_name(name)]
        given = family, outcome, predictors, columns, form, [*taken, *self._design_columns]
        rows, problem = pose(table, domains, errors.weights, *given)
        fit = WeightedFit(problem, rows, errors.weights, as_limits(tolerance, max_steps), progress)
        return fit.with_errors(errors.coefficients(fit), errors.freedom(errors.domain(rows)))

    def _leaving_out(self, names: Iterable[Any]) -> Self:
        self._design_columns = tuple(names)
        return self

    def _errors(self, options: DesignOptions) -> Errors:
        raise NotImplementedError

    def _under(self, options: DesignOptions) -> "Statistics":
        """What gives the estimates under a design."""
        return self

    def _domains(self, by: Any, where: Any, missing: str | None, **others: Any) -> Domains:
        table = self._table.paired_with(**others, by=by, where=where)
        return Domains(table, by, where, missing or self._missing)

    def _require_unchanged(self) -> None:
        """For what is computed again later."""

    def _size(self) -> tuple[float | None, bool]:
        """That of the population, and whether it is known and no mere estimate."""
        return size_of(self._parts), self._parts[0].size_is_known

    def _totals(self) -> Any:
        size, known = self._size()
        if size is None:
            raise ValueError(
                "A total needs the size of the population. Give a survey its `weights`. Or pass "
                "`population` to calibrate, or design weights as its `prior`, or give the margins "
                "as counts."
            )
        return partial(_total, size, known)

    def _indicators(self, domains: Domains, outcome: Any) -> tuple[list[_Outcome], list[Any]]:
        several, outcomes = _is_several(domains, outcome), []
        crossed = None if several else self._table.crossing(outcome)
        for name in outcome if several else [outcome]:
            (codes, levels), answered = domains.levels(name, "outcome")
            for j, level in enumerate(levels):
                label = (name,) * several + (level if len(crossed or ()) > 1 else (level,))
                outcomes.append(_Outcome(label, partial(_is_level, codes, j), answered, True))
        if several:
            return outcomes, ["outcome", "level"]
        return outcomes, list(crossed or [outcome if is_name(outcome) else "level"])

    def _estimate(
        self,
        statistic: Any,
        domains: Domains,
        outcomes: list[_Outcome],
        headings: list[Any],
        design: Any,
    ) -> Estimate:
        source = self._under(design)
        errors = source._errors(design)
        finite = errors.design is not None and errors.design.is_finite
        # Weights that sum to no more than the rows do not count a population.
        size = source.population if finite else None
        size = size if size and size > 1.000001 * np.count_nonzero(errors.weights) else np.inf

        whole = functools.cache(
            lambda: Share.of(errors.weights) if errors.weights.min() >= 0 else None
        )
        latest: dict[Any, Domain] = {}

        def domain_of(i: int) -> Domain:
            group, answered = i // len(outcomes), outcomes[i % len(outcomes)].answered
            if (key := (group, id(answered))) not in latest:
                rows = domains.positions(group)
                latest.clear()
                latest[key] = errors.domain(rows[answered[rows]], domains.describe(group))
            return latest[key]

        def figure(i: int) -> Figure:
            domain, outcome = domain_of(i), outcomes[i % len(outcomes)]
            is_total = isinstance(statistic, partial)
            if domains.headings and not (len(domain.rows) if is_total else domain.weights.any()):
                return _unknown(errors, domain)
            found, linear = statistic(errors, domain, outcome.values(domain.rows), outcome, whole)
            return _tallied(found, errors, domain, linear, size)

        def unpack(i: int, deviations: np.ndarray) -> np.ndarray:
            if np.isnan(deviations).all():
                return np.full(length(), np.nan)
            return errors.unpack(domain_of(i), deviations)

        @functools.cache
        def length() -> int:
            row = errors.domain(np.flatnonzero(errors.weights)[:1])
            return len(errors.unpack(row, errors.total(row, np.zeros(1), None).deviations))

        labels = [name + outcome.label for name in domains.names for outcome in outcomes]
        headings = domains.headings + headings
        groups = [label[0] for label in labels] if len(headings) == 1 else labels
        given = errors.sample, headings, self._require_unchanged, unpack
        return collect(figure, groups if headings else None, *given)


def _is_several(domains: Domains, outcome: Any) -> bool:
    """A list of text is taken for names, unless it is long enough to be a column and holds none."""
    if not isinstance(outcome, list) or not outcome or not all(map(is_name, outcome)):
        return False
    return len(outcome) != len(domains.rows) or domains.are_columns(outcome)


def _outcomes(
    domains: Domains, outcome: Any, argument: str = "outcome"
) -> tuple[list[_Outcome], list[Any]]:
    several, outcomes = _is_several(domains, outcome), []
    for name in dict.fromkeys(outcome) if several else [outcome]:
        values, answered = domains.numbers(name, argument)
        outcomes.append(
            _Outcome((name,) * several, values.take, answered, is_binary(values[answered]))
        )
    return outcomes, ["outcome"] * several


def _is_level(codes: np.ndarray, level: int, rows: np.ndarray) -> np.ndarray:
    return (codes[rows] == level) * 1.0


def _unknown(errors: Errors, domain: Domain) -> Figure:
    """For one group of many, which should not cost the rest of the table."""
    warn(f"{domain.name} has no weight in the rows that count, and so no estimate (NaN).")
    tally = Tally(np.nan, errors.sample_freedom, 0, np.nan)
    return Figure(np.nan, np.full(1, np.nan), Uncertainty(np.nan, tally=tally))


def _tallied(
    figure: Figure, errors: Errors, domain: Domain, linear: np.ndarray, size: float
) -> Figure:
    """The figure moves as the domain's mean of `linear` does. `size` is the population's."""
    own, weights = figure.uncertainty, domain.weights
    rows, mass, effect = np.count_nonzero(weights), weights.sum(), np.nan
    if rows > 1 and mass > 0:
        spread = weights @ (linear - weights @ linear / mass) ** 2 / mass
        if (simple := spread / (rows - 1) * (1 - rows / (size * mass))) > 0:
            effect = figure.deviations @ figure.deviations / simple
    tally = (own.tally or Tally(0, 0))._replace(
        freedom=errors.freedom(domain), sample_freedom=errors.sample_freedom, rows=int(rows),
        design_effect=float(effect),
    )  # fmt: skip
    return figure._replace(uncertainty=own._replace(tally=tally))


# Each statistic gives its figure, and the `linear` values for `_tallied`.
_Found = tuple[Figure, np.ndarray]


def _mean(errors: Errors, domain: Domain, values: Any, outcome: _Outcome, _: Any) -> _Found:
    weights = domain.weights
    if not weights.sum() > 0:
        raise ValueError(f"{domain.name} has no weight in the rows that count, and so no estimate.")
    share = Share.of(weights) if outcome.binary and weights.min() >= 0 else None
    figure = errors.ratio(domain, values, np.ones(len(values)), share)
    return figure._replace(value=min(figure.value, 1)) if share else figure, values


def _total(
    size: float,
    known: bool,
    errors: Errors,
    domain: Domain,
    values: Any,
    outcome: _Outcome,
    whole: Any,
) -> _Found:
    # An estimated population is no limit for a count that is most of it.
    share = whole() if outcome.binary and (known or domain.weights @ values < 0.5) else None
    figure = errors.total(domain, size * values, share and share._replace(whole=size))
    return figure, size * domain.weights.sum() * values


def _ratio(errors: Errors, domain: Domain, values: Any, outcome: _Outcome, _: Any) -> _Found:
    weights, below = domain.weights, outcome.detail[domain.rows]
    if abs(mass := weights @ below) <= 1e-14 * (abs(weights) @ abs(below)):
        raise ValueError(f"{domain.name} has a total of zero in `denominator`, and so no ratio.")
    figure = errors.ratio(domain, values, below)
    return figure, (values - figure.value * below) * (weights.sum() / mass)


class _QuantileFunction(NamedTuple):
    values: np.ndarray
    shares: np.ndarray

    def __call__(self, p: Any) -> np.ndarray:
        place = np.searchsorted(self.shares, np.asarray(p) - 1e-13).clip(max=len(self.values) - 1)
        return np.select([np.isnan(p), p < 0, p > 1], [np.nan, -np.inf, np.inf], self.values[place])


def _quantile(errors: Errors, domain: Domain, values: Any, outcome: _Outcome, _: Any) -> _Found:
    weights, what, p = domain.weights, domain.name, outcome.detail
    if not weights.any() or weights.min() < 0:
        problem = "negative weights" if weights.any() else "no weight in the rows that count"
        raise ValueError(f"{what} has {problem}, and so no quantiles.")
    distinct, places = np.unique(values[weights > 0], return_inverse=True)
    mass = np.cumsum(np.bincount(places, weights[weights > 0]))
    quantile: Any = _QuantileFunction(distinct, mass / mass[-1])
    value = float(quantile(p))
    below = errors.ratio(domain, (values <= value) * 1.0, np.ones(len(values)))
    error: Any
    error, t = np.linalg.norm(below.deviations), critical(errors.freedom(domain), 0.95)
    lower, upper = quantile(below.value + np.array([-t, t]) * error)
    uncertainty, slope = below.uncertainty, (upper - lower) / (2 * t * max(error, 1e-300))
    if not np.isnan(error) and (np.isinf(upper - lower) or value == distinct[-1] != distinct[0]):
        warn(
            f"{what} has too few rows beyond its {p:g} quantile to bound it, so the standard error "
            "is unknown (NaN)."
        )
        slope = np.nan
    # At the largest value the share is one and shows no spread, so take that of a binomial.
    if value == distinct[-1]:
        uncertainty = uncertainty._replace(spread=np.sqrt(p * (1 - p) / Share.of(weights).size))
    tally = Tally(0, 0, error=float(error), centre=below.value)
    uncertainty = uncertainty._replace(origin=(p, quantile), tally=tally)
    return Figure(value, -slope * below.deviations, uncertainty), slope * (values <= value)
