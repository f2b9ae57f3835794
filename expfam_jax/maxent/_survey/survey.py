"""`survey`: a sample whose design is stated once, and kept by all that is made from it."""

import copy
import dataclasses
import uuid
from typing import Any, Self

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.pickling import versioned
from expfam_jax._core.progress import ProgressOption
from expfam_jax._inference.design import Design, DesignOptions
from expfam_jax._tables.tables import Table, is_name
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._survey import resampling
from expfam_jax.maxent._survey.calibrate import calibrate
from expfam_jax.maxent._survey.calibration import Calibration
from expfam_jax.maxent._survey.errors import Errors
from expfam_jax.maxent._survey.linearised import Linearised, Weighted
from expfam_jax.maxent._survey.part import Options, solve_part
from expfam_jax.maxent._survey.replicates import Replicates
from expfam_jax.maxent._survey.statistics import Statistics
from expfam_jax.maxent._survey.trimming import trimmed


def survey(
    data: Any,
    *,
    weights: Any = None,
    cluster: Any = None,
    strata: Any = None,
    fpc: Any = None,
    lonely: str | None = None,
    replicates: Any = None,
    method: str | None = None,
    scale: Any = None,
    fay: float | None = None,
    centre: str | None = None,
    missing: str = "raise",
) -> "Survey":
    """State how a sample was drawn. Its estimates, regressions and calibrations all keep that.

    A column is given by its name, or as one value per row. The table is not copied.

    Args:
        data: A pandas, Polars or Arrow table, or a dict of columns.
        weights: How many of the population each row stands for. By default they follow from
            `fpc`, or else are equal.
        cluster: The sampling unit; by default each row. A list gives one for each stage.
        strata: Those within which the units were drawn.
        fpc: How many units each stratum's population has, or the share of them that was drawn; a
            list gives one for each stage. By default, units count as drawn with replacement.
        lonely: For a stratum with one unit: "raise" (the default), "adjust", "average" or
            "certainty".
        replicates: In place of those four, the file's replicate weights: a list of names, a table,
            or an array with a column for each.
        method: How they were made: "jackknife", "bootstrap", "brr" or "successive-difference".
        scale: The factor on their squared deviations, if it is not the method's usual one.
        fay: With "brr", Fay's coefficient.
        centre: Their deviations are from their "mean", or from the full sample's "estimate". The
            default is "mean", but for "successive-difference".
        missing: The default for the estimates. With "omit", each is over the rows that answered.
    """
    stated = {"cluster": cluster, "strata": strata, "fpc": fpc, "lonely": lonely}
    table = Table(data, "data").paired_with(weights=weights, replicates=replicates, **stated)
    missing, own = (
        as_choice("missing", missing, ("raise", "omit")),
        table.weights(weights, "weights"),
    )
    name = weights if is_name(weights) else None
    if replicates is None:
        options = {"method": method, "scale": scale, "fay": fay, "centre": centre}
        resampling.refuse_unused("without `replicates`", **options)
        design = Design(table, cluster, strata, fpc, lonely or "raise")
        if own is None and fpc is not None:
            if not design.counts_all:
                raise ValueError(
                    "Pass `weights`, or an `fpc` for every stage, from which they follow."
                )
            own = design.weights()
        return Survey(table, own, name, design, missing)._leaving_out(table._read or ())
    resampling.refuse_unused("with `replicates`, which hold the design", **stated)
    if own is None or method is None:
        raise TypeError(
            "`replicates` need the file's main `weights`, and the `method` that made them: "
            '"jackknife", "bootstrap", "brr" or "successive-difference".'
        )
    result = Survey(table, own, name, None, missing)
    scheme = resampling.from_columns(method, table, replicates, scale, fay, "replicates")
    result._replicates = result._as_calibration()._replicated(
        table, scheme, centre, None, "raise", False
    )
    return result._leaving_out(table._read or ())


@versioned
class Survey(Statistics):
    """A sample with its design; the result of `survey`. No method takes the design again.

    Attributes:
        weights: One per row: how many of the population it stands for. Ones if none were given.
        population: Their sum; None if none were given.
    """

    _replicates: Replicates | None = None
    _calibration: "CalibratedSurvey | None" = None
    """If its weights were trimmed from a calibration's."""

    def __init__(
        self,
        table: Table,
        weights: np.ndarray | None,
        name: Any,
        design: Design | None,
        missing: str,
    ) -> None:
        self._table, self._name, self._design, self._missing = table, name, design, missing
        self._weights = np.ones(table.rows) if weights is None else weights.copy()
        self.population = None if weights is None else float(weights.sum())
        self._token = uuid.uuid4().int

    @property
    def weights(self) -> np.ndarray:
        view = self._weights.view()
        view.flags.writeable = False
        return view

    @property
    def degrees_of_freedom(self) -> int:
        """The sampling units less the strata, or one less than the rank of the replicates."""
        errors = self._errors({})
        return errors.freedom(errors.domain(np.arange(len(self._weights))))

    def calibrate(
        self, targets: Any, *, infeasible: str | None = None, **options: Any
    ) -> "CalibratedSurvey":
        """`maxent.calibrate` from these weights. The result keeps the design.

        Args:
            targets: As for `maxent.calibrate`.
            infeasible: If the survey has replicate weights, each is calibrated too, and this is as
                for `Calibration.replicates`.
            **options: Those of `maxent.calibrate`, but for `prior`.
        """
        design = {name: options.get(name) for name in ("prior", *DesignOptions.__annotations__)}
        resampling.refuse_unused("here, since the survey holds its weights and design", **design)
        if self._replicates is None:
            resampling.refuse_unused("until you ask for `replicates`", infeasible=infeasible)
        table, prior = self._table, self._prior
        # What the calibration reads must not change either, but the survey does not depend on it.
        table = table._with(_frozen=False, _read=table._read and dict(table._read))
        if self._name is not None and np.array_equal(table.column(self._name), self._weights):
            prior = self._name  # by which new rows are weighed, and which is no target
        found = CalibratedSurvey._of(calibrate(table, targets, prior=prior, **options), self)
        if found.ok and self._replicates is not None:
            scheme, centre = self._replicates._as_scheme(), self._replicates.centre
            given = infeasible or "raise", options.get("progress", False)
            found._replicates = found._replicated(table, scheme, centre, None, *given)
        return found

    def replicates(
        self,
        method: str,
        *,
        key: Any = None,
        count: int | None = None,
        fay: float | None = None,
        centre: str | None = None,
        progress: ProgressOption = False,
    ) -> Replicates:
        """Replicate weights for this design. See `Calibration.replicates`.

        To have each of them calibrated, call `calibrate` first.
        """
        source = self._calibration or self._as_calibration()
        found = source.replicates(
            method, key=key, count=count, fay=fay, centre=centre, progress=progress
        )
        return found if self._calibration is None else found._times(self._factors(source))

    def trim(self, *, lower: float | None = None, upper: float | None = None) -> "Survey":
        """The same survey, with its weights brought within these bounds and their total kept.

        What is cut off is shared equally among the other rows, as by R's `trimWeights` with
        strict=TRUE. A weight of zero stays zero. Errors take each row's change as fixed.
        """
        other, before = copy.copy(self), self._weights
        other._weights, other._token = trimmed(before, lower, upper), uuid.uuid4().int
        if self._replicates is not None:
            other._replicates = self._replicates._times(
                other._weights / np.where(before, before, 1)
            )
        return other

    def __repr__(self) -> str:
        weights, design = self._weights, self._design
        lines = [f"Survey of {len(weights):,} rows"]
        if design is None:
            lines.append(f"  design              {self._replicates}")
        else:
            strata = f" in {len(design.drawn):,} strata" * (len(design.drawn) > 1)
            units = f"{design.count:,} {design._unit}s{strata}"
            replaced = "without" if design.is_finite else "with"
            lines.append(f"  design              {units}, drawn {replaced} replacement")
        lines.append(f"  degrees of freedom  {self.degrees_of_freedom:,}")
        if self.population is not None:
            lines.append(f"  weights             {weights.min():,.6g} to {weights.max():,.6g}")
            lines.append(f"  population          {self.population:,.10g}")
        return "\n".join(lines)

    def _as_calibration(self) -> "CalibratedSurvey":
        """To no targets."""
        options = Options(Settings(), None, None, "exponential", False, False, None)
        table, prior = self._table, self._prior
        part = solve_part(table, {}, prior, None, options)
        found = CalibratedSurvey._of(Calibration([part], table, None, None), self)
        found._replicates = self._replicates
        return found

    @property
    def _prior(self) -> Any:
        """Weights that count no population are passed on only if they differ."""
        return None if self.population is None and not np.ptp(self._weights) else self._weights

    def _factors(self, source: Calibration) -> np.ndarray:
        before = source.population_weights
        return self._weights / np.where(before, before, 1)

    def _size(self) -> tuple[float | None, bool]:
        return self.population, False

    def _require_unchanged(self) -> None:
        if self._calibration is not None:
            self._calibration._require_unchanged()

    def _errors(self, options: DesignOptions) -> Errors:
        _refuse_design(options)
        if self._replicates is not None:
            return self._replicates._replicated
        assert self._design is not None
        shares, source = self._weights / self._weights.sum(), self._calibration
        if source is not None and isinstance(errors := source._errors({}), Linearised):
            changes = {"weights": shares, "sample": self._token, "factors": self._factors(source)}
            return dataclasses.replace(errors, **changes)  # type: ignore[arg-type]
        return Weighted(shares, self._design, self._token)


class CalibratedSurvey(Calibration):
    """A `Calibration` that was made from a `survey`. No method takes the design again."""

    _stated: Design | None
    _replicates: Replicates | None

    @classmethod
    def _of(cls, calibration: Calibration, survey: Survey) -> Self:
        found = object.__new__(cls)
        kept = {"_stated": survey._design, "_missing": survey._missing, "_replicates": None}
        vars(found).update(vars(calibration), **kept, _design_columns=survey._design_columns)
        if found.ok and survey.population is None and not found._parts[0].size_is_known:
            found._parts = [part._replace(population=None) for part in found._parts]
            found.population = None
        if found.ok and survey._design is not None and calibration._households is not None:
            _require_whole_households(survey._design, calibration._households)
        return found

    def calibrate(self, targets: Any, **options: Any) -> "CalibratedSurvey":
        """As `Survey.calibrate`, from these weights, as after an adjustment for nonresponse.

        Unless the survey has replicate weights, errors allow for the last calibration alone.
        """
        return self._as_survey().calibrate(targets, **options)

    def trim(self, *, lower: float | None = None, upper: float | None = None) -> Survey:
        """A `Survey` whose weights are `population_weights`, trimmed as by `Survey.trim`.

        They no longer quite meet the targets. To meet them within bounds, use `ratio_bounds`.
        """
        return self._as_survey().trim(lower=lower, upper=upper)

    def _as_survey(self) -> Survey:
        self._require_unchanged()
        if self.weights.min() < 0:
            raise ValueError("Some weights are negative. Calibrate with `ratio_bounds` first.")
        found = Survey(self._table, self.population_weights, None, self._stated, self._missing)
        found.population, found._calibration = self.population, self
        found._replicates = self._replicates
        return found._leaving_out(self._design_columns)

    def _design(self, options: DesignOptions) -> Design:
        _refuse_design(options)
        if self._stated is None:
            raise ValueError("This survey has replicate weights already, which its estimates use.")
        return self._stated

    def _under(self, options: DesignOptions) -> Self:
        return self

    def _errors(self, options: DesignOptions) -> Errors:
        if self._replicates is None:
            return super()._errors(options)
        self._require_unchanged()
        _refuse_design(options)
        return self._replicates._replicated


def _refuse_design(options: Any) -> None:
    for name in options.keys() - DesignOptions.__annotations__:
        raise TypeError(f"`{name}` is no option here.")
    resampling.refuse_unused("here, since the survey holds its design", **options)


def _require_whole_households(design: Design, households: np.ndarray) -> None:
    units = np.empty(households.max() + 1, np.intp)
    units[households] = design.units
    if (split := units[households] != design.units).any():
        raise ValueError(
            f"The `household` of row {split.argmax()} lies in several sampling units, though its "
            "rows share a weight. Give `survey` the households, or larger units, as `cluster`."
        )
