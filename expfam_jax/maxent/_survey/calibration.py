"""What `calibrate` returns."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source
from expfam_jax._rows.tables import Table
from expfam_jax.maxent import _report
from expfam_jax.maxent._dual import links
from expfam_jax.maxent._report import BalanceTable
from expfam_jax.maxent._survey.estimates import Design, Estimate, Regression, grouped
from expfam_jax.maxent._survey.intervals import Share, is_binary
from expfam_jax.maxent._weighting import Weighting


class Calibration:
    """Calibrated weights, and the estimates that follow from them.

    Attributes:
        weights: One per row, in row order, summing to one.
        multipliers: λ, one per constraint, with wᵢ = qᵢ exp(λᵀfᵢ − A) in the rows not excluded.
        log_partition: That A.
        population: The size of the population: as given, or the total of margins given as counts,
            or else that of the prior. None if there is none of these.
        steps: How many steps the solver took.
    """

    _size_is_known = True

    def __init__(
        self,
        weighting: Weighting,
        table: Table,
        labels: Sequence[str],
        population: float | None,
        read_rows: Callable[[Any, Any], tuple[Source, np.ndarray]],
        size_is_known: bool,
    ) -> None:
        self._weighting, self._table, self._labels = weighting, table, labels
        self._read_rows, self._size_is_known = read_rows, size_is_known
        fit = weighting.fit
        self.weights = weighting.weights
        self.multipliers = fit.multipliers * fit.binding
        self.log_partition = float(fit.centre @ self.multipliers - fit.intercept)
        self.population = population
        self.steps = fit.steps

    @property
    def population_weights(self) -> np.ndarray:
        """The weights scaled to sum to `population`, or to average one if that is unknown."""
        return self.weights * (self.population or len(self.weights))

    @cached_property
    def excluded(self) -> np.ndarray:
        """The positions of the rows that the targets force to a weight of exactly zero."""
        return self._weighting.excluded

    @property
    def boundary(self) -> bool:
        """Whether the targets lie on the edge of what is possible, so that rows are `excluded`."""
        return bool(self._weighting.faces)

    @property
    def entropy(self) -> float:
        """−Σ w log w."""
        return float(links.entropy(self.weights))

    @property
    def kl(self) -> float:
        """Σ w log(w/q), the divergence from the prior."""
        return self._weighting.divergence()

    @property
    def effective_sample_size(self) -> float:
        """Kish's 1/Σw²."""
        return _report.effective_size(self.weights)

    @property
    def design_effect(self) -> float:
        """Kish's: the rows that the prior allows, over the effective sample size."""
        return self._weighting.problem.rows / self.effective_sample_size

    @property
    def max_weight(self) -> float:
        return float(self.weights.max())

    def balance_table(self) -> BalanceTable:
        """Each constraint's mean `before` and `after` weighting, its `target` and its `scale`.

        The scale is the term's unweighted standard deviation. Margins appear as shares. If there
        are intervals, `lower` and `upper` are added.
        """
        self._weighting.require_unchanged()
        scale = passes.spread(self._weighting.problem.features)
        return BalanceTable(_report.moment_columns(self._weighting, self._labels, scale))

    def mean(
        self,
        outcome: Any,
        *,
        by: Any = None,
        cluster: Any = None,
        strata: Any = None,
        fpc: Any = None,
    ) -> Estimate:
        """The weighted mean of a column, with a standard error that allows for the calibration.

        Each argument is a column's name, or one value per row.

        Args:
            outcome: The numbers to average.
            by: Gives one estimate for each level. A tuple of names crosses them.
            cluster: The sampling unit, or a list of nested ones, outermost first. By default,
                each row is its own.
            strata: The strata within which the units were drawn.
            fpc: How many units each stratum's population has, or the share of them that was
                drawn; may be one number, or a list by stage. By default, units count as drawn
                with replacement.
        """
        return self._estimate(outcome, by, Design(self._table, cluster, strata, fpc), None)

    def total(
        self,
        outcome: Any,
        *,
        by: Any = None,
        cluster: Any = None,
        strata: Any = None,
        fpc: Any = None,
    ) -> Estimate:
        """The total of a column over `population`. Otherwise as `mean`.

        A population that is only the sum of the prior is an estimate, and adds its own error.
        """
        if self.population is None:
            raise ValueError(
                "A total needs the size of the population. Pass `population` to calibrate, or "
                "design weights as its `prior`, or give the margins as counts."
            )
        design = Design(self._table, cluster, strata, fpc)
        return self._estimate(outcome, by, design, self.population)

    def weigh(self, rows: Any, *, prior: Any = None) -> np.ndarray:
        """The weights that the fitted rule gives to new rows, on the scale of `weights`.

        Nothing is solved again, so they neither sum to one nor meet the targets exactly.

        Args:
            rows: In the form of the calibrated data.
            prior: Needed if there was one, unless `rows` has a column of the same name.
        """
        features, shares = self._read_rows(rows, prior)
        return shares * self._weighting.ratios(features)

    def __repr__(self) -> str:
        rows, count = len(self.weights), len(self._labels)
        lines = [
            f"Calibration of {rows:,} rows to {count} target{'s' * (count != 1)}",
            f"  effective sample size  {self.effective_sample_size:,.1f}",
            f"  design effect          {self.design_effect:.3f}",
            f"  largest weight         {self.max_weight:.4g} "
            f"({self.max_weight * rows:.3g} times the mean)",
        ]
        if self.population is not None:
            lines.append(f"  population             {self.population:,.10g}")
        if self.boundary:
            lines.append(f"  on the boundary        {len(self.excluded):,} rows get no weight")
        return "\n".join(lines)

    @cached_property
    def _regression(self) -> Regression:
        # Under the design weights, as Deville and Särndal's estimator has it.
        return Regression(self._weighting, self._weighting.shares, self._weighting.fit.binding)

    def _estimate(self, outcome: Any, by: Any, design: Design, size: float | None) -> Estimate:
        weighting = self._weighting
        weighting.require_unchanged()
        values = self._table.numbers(outcome, "outcome").astype(np.float64)
        groups = None if by is None else self._table.levels(by, "by")
        if groups and len(groups.names) > max(1000, len(values) // 2):
            raise ValueError(
                f"`by` has {len(groups.names):,} levels in {len(values):,} rows, too few for each "
                "to have an estimate. Merge its levels, or cut it into bands."
            )
        leverage = self._regression.leverage(weighting.fit.binding)
        absorbed, binary = leverage.of_units(design.units, design.count), is_binary(values)
        lower, upper, _ = weighting.problem.bounds
        roomy = np.isfinite(lower) & np.isfinite(upper) & (lower < upper)
        gap = (lower[roomy] + upper[roomy]) / 2 - weighting.fit.moments[roomy]

        def one(member: Any, name: Any) -> Estimate:
            weights, unknown, share = self.weights * member, 0.0, None
            if size is not None:
                estimate, change = size * (weights @ values), size * member * values
                # An estimated population is no limit for a count that is most of it.
                if binary and (self._size_is_known or estimate < size / 2):
                    share = Share.of(self.weights, size)
            elif weights.any():
                estimate = weights @ values / weights.sum()
                change = member * (values - estimate) / weights.sum()
                what = "The sample" if by is None else f"Group {name!r}"
                unknown = design.unless_single(np.flatnonzero(weights), what)
                if binary:
                    estimate, share = min(estimate, 1), Share.of(weights)
            else:
                raise ValueError(f"Group {name!r} of `by` has no weight, and so no mean.")
            residuals, slopes, passed_on = self._regression.fit(change)
            terms = self.weights * residuals + unknown
            influence = design.influence(terms, weights, absorbed, centred=size is None)
            if size is not None and not self._size_is_known:
                influence = influence.plus(estimate * weighting.shares)
            shift = float(slopes[roomy] @ gap)
            return design.estimate(
                estimate, influence, passed_on=passed_on, share=share, shift=shift
            )

        if groups is None:
            return one(True, None)
        codes, names = groups
        return grouped(names, [one(codes == i, name) for i, name in enumerate(names)])
