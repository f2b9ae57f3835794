"""`calibrate`: maximum entropy for arrays and tables, in float64."""

from dataclasses import replace
from typing import Any

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.errors import warn
from expfam_jax._core.outcome import FAILURES, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._rows.streamed import sending_once
from expfam_jax._tables.tables import Table, as_frame, is_name, is_table
from expfam_jax.maxent import _log_prior, _report, _targets
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._survey.calibration import Calibration
from expfam_jax.maxent._survey.groups import solve_groups
from expfam_jax.maxent._survey.part import Options, array_features, solve_part


@sending_once()
def calibrate(
    data: Any,
    targets: Any,
    *,
    prior: Any = None,
    log_prior: Any = None,
    population: Any = None,
    by: Any = None,
    household: Any = None,
    household_targets: Any = None,
    distance: str = "exponential",
    missing: str = "raise",
    ratio_bounds: Any = None,
    rescale_margins: bool = False,
    tolerance: float = 1e-9,
    max_steps: int = 500,
    progress: ProgressOption = False,
    throw: bool = True,
) -> Calibration:
    """Find the weights closest to the prior under which the data meet the targets.

    Always works in float64, whatever `jax_enable_x64` says, and reads the data where they lie.

    Args:
        data: An array of shape (rows, columns) or (rows,), a SciPy sparse matrix, a pandas,
            Polars or Arrow table, or a dict of columns.
        targets: For an array, as in `solve`. For a table, a dict from a column's name to its mean,
            its `Total`, or its margin {level: share, percentage or count}; a tuple of names takes
            a crossed margin. Any number may be an `Interval`, a `Within` or a `Soft`. Another
            table, or a `Sample` of one, stands for its own means and shares. A margin may also be
            a Series, a (level, count) table or a cross-tabulation, and all of them together one
            long table (variable, level, value). A header such as "count" or "percent" gives the
            unit; without one, a total of 1 means shares and of 100 percentages.
        prior: Design weights, one per row, or the name of their column. Uniform by default.
        log_prior: Their logarithms instead, as in `solve`, or the name of that column.
        population: What `population_weights` add up to, and what a `Total` is spread over.
        by: A column of groups, each calibrated by itself. `targets`, `population` and
            `household_targets` are then dicts by group, or tables that have that column too.
        household: A column of households. All rows of one get the same weight, starting from the
            mean of their priors.
        household_targets: As `targets`, for means and margins over households instead of rows.
        distance: "exponential" (raking), "linear" (the regression estimator, whose weights may be
            negative) or "logit" (a smooth curve between the `ratio_bounds`).
        missing: With "omit", a target holds among the rows that have a value in its column.
        ratio_bounds: (lower, upper) for the ratio of each population weight to its prior. Without
            a prior, for the ratio of each weight to the mean weight.
        rescale_margins: Divide each margin by its own total, where rounding cannot explain it.
        tolerance: On the moments' error after whitening.
        max_steps: The most steps that the solver may take.
        progress: True shows each step on stderr; a function is called with (step, error).
        throw: If False, a failure gives a result that is not `ok`, with NaN figures, and no error.

    Raises:
        InfeasibleError: No weights meet the targets.
        ConvergenceError: The solver stopped short of them.
        ValueError: A value is missing, a name is unknown, or a margin's total is off.

    Warns:
        WeightWarning: A few rows carry nearly all the weight, or some weights are negative.
    """
    settings = Settings.checked(tolerance, max_steps)
    distance = as_choice("distance", distance, ("exponential", "linear", "logit"))
    omit = as_choice("missing", missing, ("raise", "omit")) == "omit"
    if ratio_bounds is not None:
        ratio_bounds = tuple(map(float, _targets.ratio_limits(ratio_bounds, _targets.as_float64)))
    if distance == "logit" and (ratio_bounds is None or ratio_bounds[1] == np.inf):
        raise ValueError('distance="logit" needs finite `ratio_bounds`, such as (0.3, 3).')
    if household is None and household_targets is not None:
        raise ValueError("`household_targets` needs `household`, the column of households.")
    source: Any
    if isinstance(data, Table) or is_table(data):
        source = table = data if isinstance(data, Table) else Table(data, "data")
    elif by is not None or household_targets is not None or omit:
        raise TypeError("`by`, `household_targets` and `missing` need `data` to be a table.")
    else:
        source = array_features("data", data)
        table = Table({}, "data", source.shape[0])
    _log_prior.require_one(prior, log_prior)
    table = table.paired_with(
        data=data, prior=prior, log_prior=log_prior, by=by, household=household
    )
    design_weights, logs, sized = table.weights(prior, "prior"), None, True
    if log_prior is not None:
        logs = _log_prior.of_table(table, log_prior)
        design_weights, sized = _log_prior.exponentials(logs)
    named = next((name for name in (prior, log_prior) if is_name(name)), None)
    if named is None and (isinstance(targets, _targets.Sample) or as_frame(targets) is not None):
        # So that its column is no target.
        named = table.name_of(prior, "prior") if logs is None else table.name_holding(logs)
    members = None if household is None else table.levels(household, "household").codes

    try:
        with reporting(progress) as on_step:
            options = Options(
                replace(settings, on_step=on_step), named, ratio_bounds,
                distance, rescale_margins, omit, household if is_name(household) else None, sized,
            )  # fmt: skip
            given = targets, design_weights, population, options, members, household_targets, logs
            parts = [solve_part(source, *given)] if by is None else solve_groups(table, by, *given)
    except FAILURES as error:
        fail(error, throw)
        return Calibration._without_weights(error, table.rows)
    result = Calibration(parts, table, by if is_name(by) else None, members)
    if distance == "linear" and (negative := np.count_nonzero(result.weights < 0)):
        warn(
            f"{negative:,} weights are negative, the least in row {result.weights.argmin()}. To "
            "prevent that, set `ratio_bounds` or choose another `distance`.",
            _report.WeightWarning,
        )
    _report.warn_if_concentrated(result.weights, sum(p.weighting.problem.rows for p in parts))
    return result
