"""`calibrate`: maximum entropy for arrays and tables, in float64."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require
from expfam_jax._rows.sources import Dense, Source, as_sparse
from expfam_jax._rows.tables import Table, is_name, is_table
from expfam_jax._rows.terms import Term, features_of
from expfam_jax.maxent import _report, _targets
from expfam_jax.maxent._dual.rounds import Settings
from expfam_jax.maxent._feasibility.failure import Naming, require_reachable
from expfam_jax.maxent._survey.calibration import Calibration
from expfam_jax.maxent._survey.margins import read_targets
from expfam_jax.maxent._weighting import require_finite_rows, weigh_rows


def calibrate(
    data: Any,
    targets: Any,
    *,
    prior: Any = None,
    population: float | None = None,
    ratio_bounds: Any = None,
    rescale_margins: bool = False,
    tolerance: float = 1e-9,
    max_steps: int = 500,
    progress: Any = False,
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
            long table (variable, level, value).
        prior: Design weights, one per row, or the name of their column. Uniform by default.
        population: What `population_weights` add up to, and what a `Total` is spread over.
        ratio_bounds: (lower, upper) for the ratio of each population weight to its prior. Without
            a prior, for the ratio of each weight to the mean weight.
        rescale_margins: Divide each margin by its own total, where rounding cannot explain it.
        tolerance: On the moments' error after whitening.
        max_steps: The most steps that the solver may take.
        progress: True shows each step on stderr; a function is called with (step, error).

    Raises:
        InfeasibleError: No weights meet the targets.
        ConvergenceError: The solver stopped short of them.
        ValueError: A value is missing, a name is unknown, or a margin's total is off.

    Warns:
        WeightWarning: A few rows carry nearly all the weight.
    """
    settings = Settings.checked(tolerance, max_steps)
    if population is not None:
        size = _targets.as_float64("population", population)
        require("population", size.ndim == 0 and 0 < size < np.inf, "be a positive number")
        population = float(size)
    terms = None
    if is_table(data):
        table = Table(data, "data")
        request = read_targets(table, targets, prior, population, rescale_margins)
        terms, features, bounds, population, _ = request
        naming = Naming.of(terms)._replace(as_targets=request.as_targets)
    else:
        if isinstance(targets, dict):
            raise TypeError("`targets` names columns, but `data` is an array. Pass one mean each.")
        features = _array_features("data", data)
        table = Table({}, "data", features.shape[0])
        bounds = _targets.array_bounds(targets, features.shape[1], _targets.as_float64, population)
        naming = Naming.by_index(features.shape[1])

    design_weights = table.weights(prior, "prior")
    prior_total = None if design_weights is None else float(design_weights.sum())
    size_is_known, population = population is not None, population or prior_total
    if ratio_bounds is not None:
        lower, upper = _targets.ratio_limits(ratio_bounds, _targets.as_float64)
        mean_ratio = population / prior_total if population and prior_total else 1.0
        require_reachable(lower, upper, mean_ratio)
        ratio_bounds = lower / mean_ratio, upper / mean_ratio

    with _report.reporting(progress) as on_step:
        settings = replace(settings, on_step=on_step)
        weighting = weigh_rows(features, bounds, design_weights, ratio_bounds, settings, naming)
    _report.warn_if_concentrated(weighting.weights, weighting.problem.rows)
    known = (terms, features.shape, prior if is_name(prior) else None, prior_total)
    read_rows = partial(_new_rows, *known)
    return Calibration(weighting, table, naming.labels, population, read_rows, size_is_known)


def _array_features(name: str, data: Any) -> Source:
    if is_traced(data):
        raise TypeError(f"`{name}` is traced, but calibrate runs eagerly. Use maxent.solve.")
    return as_sparse(name, data) or Dense(
        _targets.as_matrix(name, np.asarray(as_numbers(name, data)))
    )


def _new_rows(
    terms: Sequence[Term] | None,
    shape: tuple[int, int],
    prior_column: Any,
    prior_total: float | None,
    rows: Any,
    prior: Any,
) -> tuple[Source, np.ndarray]:
    """The features of new rows, and their prior on the scale of the calibrated rows' shares."""
    if terms is None:
        features = _array_features("rows", rows)
        if features.shape[1] != shape[1]:
            raise ValueError(
                f"`rows` must have shape (rows, {shape[1]}), but has {features.shape[1]} columns."
            )
        require_finite_rows("rows", features, Naming.by_index(shape[1]))
        table = Table({}, "rows", features.shape[0])
    else:
        table = Table(rows, "rows")
        features = features_of(table, terms)
    weights = table.weights(prior_column if prior is None else prior, "prior")
    if (weights is None) != (prior_total is None):
        raise ValueError("Pass `prior` for new rows if, and only if, the calibration had one.")
    if weights is None or prior_total is None:
        return features, np.full(table.rows, 1 / shape[0])
    return features, weights / prior_total
