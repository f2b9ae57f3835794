"""What `calibrate` returns."""

import uuid
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.errors import Status
from expfam_jax._core.outcome import Failure, Outcome
from expfam_jax._core.pickling import versioned
from expfam_jax._core.progress import ProgressOption
from expfam_jax._core.report import Report
from expfam_jax._inference.design import Design, DesignOptions
from expfam_jax._inference.regression import Regression
from expfam_jax._rows import passes
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Table, near_match
from expfam_jax.maxent import _log_prior, _report
from expfam_jax.maxent._dual import links
from expfam_jax.maxent._survey import households, resampling
from expfam_jax.maxent._survey.domains import Domains
from expfam_jax.maxent._survey.errors import Errors
from expfam_jax.maxent._survey.groups import rows_by_level
from expfam_jax.maxent._survey.linearised import Linearised, Weighted, regression_of
from expfam_jax.maxent._survey.part import Part, size_of, started_from, with_shares, within
from expfam_jax.maxent._survey.replicates import Replicates
from expfam_jax.maxent._survey.statistics import Statistics
from expfam_jax.maxent._weighting import changed_in_place


@versioned
class Calibration(Statistics, Outcome):
    """Calibrated weights, and the estimates that follow from them.

    Attributes:
        weights: One per row, in row order, summing to one.
        multipliers: λ, one per constraint, with wᵢ = qᵢ exp(λᵀfᵢ − A) in the rows not excluded.
            Another `distance` has its own function in the place of exp. With `by`, a dict by group.
        log_partition: That A. With `by`, a dict by group.
        population: The size of the population: as given, or the total of margins given as counts,
            or else that of the prior. None if there is none of these.
        status: A `Status`. Unless it is OK, the methods raise an error, `weights` are NaN, and
            each other figure is a single NaN.
        steps: How many steps the solver took; with `by`, the most for any group.
    """

    status = Status.OK
    _by: Any = None
    _households: np.ndarray | None = None
    _redone: "tuple[int, Calibration] | None" = None
    """The checksum of the last design that gave the prior, and the calibration from that prior."""

    def __init__(
        self, parts: list[Part], table: Table, by: Any, households: np.ndarray | None
    ) -> None:
        self._parts, self._table, self._by, self._households = parts, table, by, households
        fits = {part.group: part.weighting.fit for part in parts}
        slopes = {group: fit.multipliers * fit.binding for group, fit in fits.items()}
        values = {g: float(fit.centre @ slopes[g] - fit.intercept) for g, fit in fits.items()}
        self.multipliers, self.log_partition = slopes.get(None, slopes), values.get(None, values)
        self.weights = parts[0].weighting.weights
        if self._grouped:
            self.weights = np.empty(table.rows)
            for part in parts:
                self.weights[part.rows] = part.share * part.weighting.weights
        self.population = parts[0].population and sum(part.population or 0 for part in parts)
        self.steps = max(fit.steps for fit in fits.values())

    @classmethod
    def _without_weights(cls, error: Failure, rows: int) -> Self:
        figures = dict.fromkeys(("multipliers", "log_partition", "population"), np.nan)
        nothing = {"_parts": [], "excluded": np.zeros(0, int)}
        return cls._failed(error, weights=np.full(rows, np.nan), **figures, **nothing)

    @property
    def population_weights(self) -> np.ndarray:
        """The weights scaled to sum to `population`, or to average one if that is unknown."""
        size = size_of(self._parts) if self.ok else None
        return self.weights * (size or len(self.weights))

    @property
    def log_weights(self) -> np.ndarray:
        """log `weights`. If `log_prior` was given, it is also right where a weight underflows."""
        logs = np.full(len(self.weights), np.nan)
        for part, log_share in zip(self._parts, self._log_shares(), strict=True):
            logs[part.rows] = log_share + part.weighting.log_weights()
        return logs

    def _log_shares(self) -> np.ndarray:
        if self._parts and not any(p.log_total is None or p.size_is_known for p in self._parts):
            return _log_prior.normalised(np.array([part.log_total for part in self._parts]))
        return np.log([part.share for part in self._parts])

    @cached_property
    def excluded(self) -> np.ndarray:
        """The positions of the rows that the targets force to a weight of exactly zero."""
        rows = np.arange(len(self.weights))
        return np.sort(np.concatenate([rows[p.rows][p.weighting.excluded] for p in self._parts]))

    @property
    def boundary(self) -> bool:
        """Whether the targets lie on the edge of what is possible, so that rows are `excluded`."""
        return any(part.weighting.faces for part in self._parts)

    @property
    def entropy(self) -> float:
        """−Σ w log w; NaN if a weight is negative."""
        return float(links.entropy(self.weights)) if self.weights.min() >= 0 else np.nan

    @property
    def kl(self) -> float:
        """Σ w log(w/q), the divergence from the prior within groups; NaN if any w < 0."""
        if not self.weights.min() >= 0:
            return np.nan
        return sum(part.share * part.weighting.divergence() for part in self._parts)

    @property
    def effective_sample_size(self) -> float:
        """Kish's 1/Σw²."""
        return _report.effective_size(self.weights)

    @property
    def design_effect(self) -> float:
        """Kish's: the rows that the prior allows, over the effective sample size."""
        return sum(p.weighting.problem.rows for p in self._parts) / self.effective_sample_size

    @property
    def max_weight(self) -> float:
        return float(self.weights.max())

    def balance_table(self) -> Report:
        """Each constraint's mean `before` and `after` weighting, its `target` and its `scale`.

        The scale is the term's unweighted standard deviation. Margins appear as shares. If there
        are intervals, `lower` and `upper` are added, and with `by`, the `group`.
        """
        self._require_unchanged()
        relaxed, tables = any(p.weighting.problem.loose.any() for p in self._parts), []
        for part in self._parts:
            weighting, naming, group = part.weighting, part.naming, part.group
            scale = passes.spread(weighting.problem.features)
            own = _report.moment_columns(weighting, naming.labels, scale, relaxed)
            tables.append({"group": [group] * len(scale)} | own if self._grouped else own)
        return _report.stacked(tables)

    def replicates(
        self,
        method: str,
        *,
        key: Any = None,
        count: int | None = None,
        columns: Any = None,
        scale: Any = None,
        fay: float | None = None,
        centre: str | None = None,
        missing: str | None = None,
        infeasible: str = "raise",
        progress: ProgressOption = False,
        **design: Unpack[DesignOptions],
    ) -> Replicates:
        """Replicate weights, each calibrated anew to the same targets.

        Args:
            method: "jackknife" leaves out one first-stage unit at a time, "bootstrap" draws them
                again as Rao and Wu do, and "brr" takes balanced half-samples from strata of two
                units. With `columns`, also "successive-difference".
            key: A random key, for the bootstrap.
            count: How many bootstrap replicates to draw; 500 by default.
            columns: The names of replicate weights that came with the data, or an array of them
                with a row for each row. They take the place of the design.
            scale: With `columns`, the factor on the squared deviations: one number, or one for
                each column. By default it is that of `method`; a stratified jackknife has none.
            fay: With "brr", Fay's coefficient, such as 0.5.
            centre: Deviations are from the replicates' "mean" or from the full sample's
                "estimate". The default is "mean", but for "successive-difference".
            missing: The default for the estimates.
            infeasible: For a replicate that cannot meet the targets: "raise"; "unbounded" to
                calibrate it without `ratio_bounds`; or "drop" to leave it out and scale up the
                others, which can make errors far too small.
            progress: As in `calibrate`, with the replicates done and the share that is left.
            **design: As for `mean`.

        Raises:
            InfeasibleError: A replicate cannot meet the targets. The message names it.
        """
        self._require_unchanged()
        own = self._under(design) if columns is None else self
        if columns is None:
            resampling.refuse_unused("without `columns`", scale=scale)
            scheme = resampling.from_design(method, self._design(design), key, count, fay)
        else:
            resampling.refuse_unused("with `columns`", key=key, count=count, **design)
            scheme = resampling.from_columns(method, self._table, columns, scale, fay, "columns")
        table = self._table.paired_with(columns=columns, **design)
        return own._replicated(table, scheme, centre, missing, infeasible, progress)

    def weigh(self, rows: Any, *, prior: Any = None, log_prior: Any = None) -> np.ndarray:
        """The weights that the fitted rule gives to new rows, on the scale of `weights`.

        Nothing is solved again, so they neither sum to one nor meet the targets exactly.

        Args:
            rows: In the form of the calibrated data.
            prior: Needed if there was one, unless `rows` has a column of the same name.
            log_prior: In its place, if the calibration had a `log_prior`.
        """
        self._require_ok()
        log = self._parts[0].log_total is not None
        if (prior if log else log_prior) is not None:
            name = "prior" if log else "log_prior"
            raise ValueError(
                f"The calibration had no `{name}`. Give the prior of new rows in the same form."
            )
        prior = log_prior if log else prior

        def one(part: Part, rows: Any, prior: Any) -> np.ndarray:
            features, shares = part.read_rows(rows, prior)
            if log:
                return part.share * part.weighting.ratios(features, log_prior=shares)
            return part.share * shares * part.weighting.ratios(features)

        if not self._grouped:
            return one(self._parts[0], rows, prior)
        if self._by is None:
            raise ValueError("New rows can be weighed only if `by` named a column.")
        table, parts = Table(rows, "rows"), {part.group: part for part in self._parts}
        groups, known = table.levels(self._by, "by"), Spellings(parts)
        weights, logs = np.empty(table.rows), log and prior is not None
        given = _log_prior.of_table(table, prior) if logs else table.weights(prior, "prior")
        for name, own in zip(groups.names, rows_by_level(groups), strict=True):
            if (part := parts.get(known.own(name))) is None:
                raise ValueError(
                    f"`rows` has an unknown group, {name!r}. {near_match(name, parts)}"
                )
            with within(f"group {name!r}, whose rows are counted by themselves"):
                weights[own] = one(part, table.take(own), None if given is None else given[own])
        return weights

    def __repr__(self) -> str:
        if not self.ok:
            return self._describe_failure()
        rows, count = len(self.weights), sum(len(part.naming.labels) for part in self._parts)
        groups = f" in {len(self._parts):,} groups" * self._grouped
        lines = [
            f"Calibration of {rows:,} rows{groups} to {count:,} target{'s' * (count != 1)}",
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

    def __getstate__(self) -> dict[str, Any]:
        return {n: v for n, v in vars(self).items() if n not in ("_regressions", "_redone")}

    @property
    def _grouped(self) -> bool:
        return self._parts[0].group is not None

    @cached_property
    def _token(self) -> int:
        """Tells this result's estimates from those of any other."""
        return uuid.uuid4().int

    @cached_property
    def _regressions(self) -> list[Regression]:
        return [regression_of(part.weighting) for part in self._parts]

    def _domains(self, by: Any, where: Any, missing: str | None, **others: Any) -> Domains:
        self._require_ok()
        return super()._domains(by, where, missing, **others)

    def _require_unchanged(self) -> None:
        self._require_ok()
        if not self._grouped:
            return self._parts[0].weighting.require_unchanged()
        # Each group holds a copy of its rows.
        for part in self._parts:
            if not np.array_equal(self.weights[part.rows], part.share * part.weighting.weights):
                raise changed_in_place()
        return None

    def _replicated(
        self,
        table: Table,
        scheme: resampling.Scheme,
        centre: str | None,
        missing: str | None,
        infeasible: str,
        progress: ProgressOption,
    ) -> Replicates:
        if any(part.weighting.underflows for part in self._parts):
            raise ValueError(
                "Replicates need the prior as numbers, but `log_prior` underflows in rows that "
                "have weight. Use the errors of this calibration's own estimates."
            )
        default = "estimate" if scheme.method == "successive-difference" else "mean"
        centre = as_choice("centre", centre or default, ("mean", "estimate"))
        missing = as_choice("missing", missing or self._missing, ("raise", "omit"))
        infeasible = as_choice("infeasible", infeasible, ("raise", "unbounded", "drop"))
        given = self._parts, table, self.weights, self.population, self._households
        found = Replicates(*given, scheme, centre, missing, infeasible, progress)
        return found._leaving_out(self._design_columns)

    def _design(self, options: DesignOptions) -> Design:
        if options.get("cluster") is None and self._households is not None:
            options = options | {"cluster": self._households}
        return Design.of(self._table, options)

    def _under(self, options: DesignOptions) -> "Calibration":
        """Without a prior, the design weights are those that `fpc` implies."""
        if options.get("fpc") is None or self._parts[0].prior_total is not None:
            return self
        self._require_unchanged()
        design, redone = self._design(options), self._redone
        if redone is None or redone[0] != design.checksum:
            prior: Any = design.weights()
            if self._households is not None:
                prior = households.shared(prior, self._households)
            parts = with_shares([started_from(p, prior, design.counts_all) for p in self._parts])
            other = Calibration(parts, vars(self)["_table"], self._by, self._households)
            other._token = self._token
            self._redone = redone = design.checksum, other
        return redone[1]

    def _errors(self, options: DesignOptions) -> Errors:
        self._require_unchanged()
        design, (part, *others) = self._design(options), self._parts
        sample = self._token, design.checksum
        if not (others or part.size_is_known or part.weighting.problem.constrained.any()):
            return Weighted(self.weights, design, sample)
        return Linearised(self.weights, design, sample, self._parts, self._regressions)
