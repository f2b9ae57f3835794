"""The estimates that a survey's weights give, however their errors are found."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Unpack

import numpy as np

from expfam_jax._core.arrays import require
from expfam_jax._core.errors import warn
from expfam_jax._glm.result import GLMFit
from expfam_jax._inference.design import DesignOptions
from expfam_jax._inference.estimate import Estimate, Figure, collect
from expfam_jax._inference.intervals import Share, is_binary
from expfam_jax._inference.wald import critical
from expfam_jax._tables.tables import Current, is_name
from expfam_jax.maxent._survey.domains import Domains
from expfam_jax.maxent._survey.glm import WeightedFit
from expfam_jax.maxent._survey.part import Part, size_of
from expfam_jax.maxent._targets import as_float64


class Errors(Protocol):
    """A way to find sampling errors. `rows` is a mask, outside which all values are zero."""

    weights: np.ndarray
    sample: Any

    def ratio(
        self, top: np.ndarray, bottom: np.ndarray, rows: np.ndarray, what: str, share: Share | None
    ) -> Figure:
        """Of two weighted sums. `what` is what a message calls the rows."""

    def total(self, values: np.ndarray, rows: np.ndarray, share: Share | None) -> Figure:
        """A weighted sum."""

    def freedom(self, rows: np.ndarray) -> int:
        """The design's degrees of freedom."""

    def coefficients(self, fit: WeightedFit) -> list[Figure]:
        """One for each, of which only the errors count."""


class _Outcome(NamedTuple):
    label: tuple[Any, ...]
    values: Callable[[], np.ndarray]
    answered: np.ndarray
    detail: Any = None


class Statistics:
    """What a calibration and its replicates share."""

    _table = Current()
    _parts: list[Part]
    _missing = "raise"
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
                Replicates take none of these.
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

    def glm(
        self,
        family: Any,
        outcome: Any,
        predictors: Sequence[Any],
        *,
        offset: Any = None,
        intercept: bool = True,
        total_count: Any = None,
        where: Any = None,
        missing: str | None = None,
        **design: Unpack[DesignOptions],
    ) -> GLMFit:
        """`models.glm` on the weighted rows, with the design's standard errors.

        Tests and intervals allow for leverage, as those of a mean do, and use Student's t on at
        most the design's degrees of freedom less the slopes.
        The log-likelihood and the AIC are NaN, since weighted rows have no likelihood.

        Args:
            family: As for `models.glm`.
            outcome: The response.
            predictors: The names of columns. Text and categories are factors.
            offset: As for `models.glm`.
            intercept: As for `models.glm`.
            total_count: The trials, for a family that has them.
            where: As for `mean`.
            missing: With "omit", the fit is to the rows that have all of these columns.
            **design: As for `mean`.
        """
        columns = {"outcome": outcome, "offset": offset, "total_count": total_count}
        domains = self._domains(None, where, missing, **columns, **design)
        errors = self._under(design)._errors(design)
        table, weights = self._table, errors.weights
        fit = WeightedFit(table, domains, weights, family, predictors, columns, intercept)
        return fit.with_errors(errors.coefficients(fit), errors.freedom(fit.rows))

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

    def _totals(self) -> Any:
        if (size := size_of(self._parts)) is None:
            raise ValueError(
                "A total needs the size of the population. Pass `population` to calibrate, or "
                "design weights as its `prior`, or give the margins as counts."
            )
        return partial(_total, size, self._parts[0].size_is_known)

    def _indicators(self, domains: Domains, outcome: Any) -> tuple[list[_Outcome], list[Any]]:
        several, outcomes = _is_several(domains, outcome), []
        crossed = None if several else self._table.crossing(outcome)
        for name in outcome if several else [outcome]:
            (codes, levels), answered = domains.levels(name, "outcome")
            for j, level in enumerate(levels):
                label = (name,) * several + (level if len(crossed or ()) > 1 else (level,))
                outcomes.append(_Outcome(label, partial(np.equal, codes, j), answered))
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
        errors = self._under(design)._errors(design)

        def figure(i: int) -> Figure:
            group, outcome = i // len(outcomes), outcomes[i % len(outcomes)]
            rows, values = domains.member(group) & outcome.answered, outcome.values()
            binary, what = is_binary(values[outcome.answered]), domains.describe(group)
            return statistic(
                errors, np.where(rows, values, 0.0), rows, binary, what, outcome.detail
            )

        labels = [name + outcome.label for name in domains.names for outcome in outcomes]
        headings = domains.headings + headings
        groups = [label[0] for label in labels] if len(headings) == 1 else labels
        options: dict[str, Any] = {"headings": headings, "check": self._require_unchanged}
        return collect(figure, groups if headings else None, errors.sample, **options)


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
        outcomes.append(_Outcome((name,) * several, values.view, answered))
    return outcomes, ["outcome"] * several


def _mean(errors: Errors, values: Any, rows: Any, binary: bool, what: str, _: Any) -> Figure:
    weights = errors.weights * rows
    if not weights.sum() > 0:
        raise ValueError(f"{what} has no weight in the rows that count, and so no estimate.")
    share = Share.of(weights) if binary and weights.min() >= 0 else None
    figure = errors.ratio(values, rows * 1.0, rows, what, share)
    return figure._replace(value=min(figure.value, 1)) if share else figure


def _total(
    size: float, known: bool, errors: Errors, values: Any, rows: Any, binary: bool, *_: Any
) -> Figure:
    # An estimated population is no limit for a count that is most of it.
    limited = binary and errors.weights.min() >= 0 and (known or errors.weights @ values < 0.5)
    return errors.total(size * values, rows, Share.of(errors.weights, size) if limited else None)


def _ratio(errors: Errors, values: Any, rows: Any, _: bool, what: str, below: Any) -> Figure:
    below = np.where(rows, below, 0)
    if abs(errors.weights @ below) <= 1e-14 * (abs(errors.weights) @ abs(below)):
        raise ValueError(f"{what} has a total of zero in `denominator`, and so no ratio.")
    return errors.ratio(values, below, rows, what, None)


class _QuantileFunction(NamedTuple):
    values: np.ndarray
    shares: np.ndarray

    def __call__(self, p: Any) -> np.ndarray:
        place = np.searchsorted(self.shares, np.asarray(p) - 1e-13).clip(max=len(self.values) - 1)
        return np.select([np.isnan(p), p < 0, p > 1], [np.nan, -np.inf, np.inf], self.values[place])


def _quantile(errors: Errors, values: Any, rows: Any, _: bool, what: str, p: float) -> Figure:
    weights = errors.weights * rows
    if weights.min() < 0 or not weights.any():
        problem = "negative weights" if weights.any() else "no weight in the rows that count"
        raise ValueError(f"{what} has {problem}, and so no quantiles.")
    distinct, places = np.unique(values[weights > 0], return_inverse=True)
    mass = np.cumsum(np.bincount(places, weights[weights > 0]))
    quantile: Any = _QuantileFunction(distinct, mass / mass[-1])
    value = float(quantile(p))
    below = errors.ratio((rows & (values <= value)) * 1.0, rows * 1.0, rows, what, None)
    error: Any
    error, t = np.linalg.norm(below.deviations), critical(errors.freedom(rows), 0.95)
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
    return Figure(value, -slope * below.deviations, uncertainty._replace(origin=(p, quantile)))
