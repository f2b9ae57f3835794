"""`glm`: read the data, hand them to the solver, and report how the fit ended."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import (
    as_float,
    float_dtype,
    is_traced,
    require,
    require_finite,
    require_weights,
)
from expfam_jax._core.counts import as_limits
from expfam_jax._core.devices import host_float64, is_on_host
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless, warn
from expfam_jax._core.memory import require_room
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.progress import reporting
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._rows import passes
from expfam_jax._rows.fold import add
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.sources import Columns, Dense, Joined
from expfam_jax._rows.streamed import Streamed
from expfam_jax._rows.tables import is_name, some
from expfam_jax._rows.whitening import Roles
from expfam_jax.families import Poisson
from expfam_jax.families._glm import inputs, solver, terms
from expfam_jax.families._glm.response import Response, response_of
from expfam_jax.families._glm.result import GLMFit


class DesignWarning(UserWarning):
    """The columns leave some coefficients of a GLM undetermined."""


@on_any_mesh
@computes_as_given
def glm(
    family: Any,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    alpha: Any = 0.0,
    intercept: bool = True,
    tolerance: float = 1e-9,
    max_steps: int = 200,
    progress: bool | Callable[[int, float], Any] = False,
    **known: Any,
) -> GLMFit:
    """Fit y by a family whose natural parameter is η = intercept + x·coefficients + offset.

    Tables and NumPy arrays are fitted in float64, without a copy. JAX arrays give results in their
    own dtype, and work under jit, vmap and grad; failure and separation are then NaN and a status.
    Separation and collinear columns otherwise raise a `DesignWarning` that names the columns.

    Args:
        family: A name such as "poisson", a class of the catalogue, or a `Family`. For Normal, Gamma
            and InverseGaussian, η is μ, 1/μ and 1/μ², and all rows share a dispersion.
        x: Shape (rows, columns), dense or sparse, or a table. `y`, `weights`, `offset` and the
            known parameters may then be names, and all other columns are the predictors. A text
            or categorical column is a factor, whose first level is the reference. Without an
            intercept, the first factor keeps all its levels.
        y: One point of the family per row.
        weights: How many observations each row stands for. A row with no trials stands for none.
        offset: Added to η; for Poisson, the logarithm of an exposure.
        alpha: Adds alpha·‖coefficients‖²/2 to the mean loss, which is half the mean deviance.
        intercept: Whether to fit one. It is never penalised.
        tolerance: On the whitened gradient. In float32, rounding comes first.
        max_steps: Of the solver.
        progress: Report each step of a fit in float64 on stderr, or to a function of the step's
            number and error.
        **known: Parameters outside η, one in all or one per row, such as `total_count`.

    Raises:
        ValueError: An argument is misshapen or not finite, or `y` is outside the family's support.
        ConvergenceError: The solver stopped short of a maximum.
    """
    options = alpha, intercept, tolerance, max_steps
    return fit_glm(family, x, y, weights, offset, *options, known, progress=progress)


def fit_glm(
    family: Any,
    x: Any,
    y: Any,
    weights: Any,
    offset: Any,
    alpha: Any,
    intercept: bool,
    tolerance: float,
    max_steps: int,
    known: dict[str, Any],
    names: Any = None,
    progress: Any = False,
) -> GLMFit:
    """`glm`, where an array's columns may be given `names`."""
    limits = as_limits(tolerance, max_steps)
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"`intercept` must be True or False, but it is {intercept!r}.")
    inputs.require_known_names(family, known)
    if offset is not None:
        inputs.require_offset_allowed(family)
    others = {"y": y, "weights": weights, "offset": offset} | known
    predictors = inputs.read_predictors(x, others)
    if is_name(label := getattr(y, "name", None)) and label in (predictors.names or ()):
        same = np.array_equal(predictors.response(y), x[label])
        if same:
            predictors = inputs.read_predictors(x, others | {"y": label})
        warn(
            f"`y` is column {label!r}, which is a predictor too.{' It was left out.' * same} Pass "
            f"y={label!r}, or drop that column from `x`.",
            DesignWarning,
        )
    if names is not None:
        predictors = predictors._replace(names=tuple(names))
    (rows, columns), alpha = predictors.values.shape, inputs.read_alpha(alpha)
    if not (columns or intercept):
        raise ValueError(
            "`x` has no columns and `intercept` is False, which leaves nothing to fit."
        )
    y = predictors.response(y)
    require_finite("y", y)
    if weights is not None:
        weights = predictors.vector("weights", weights)
        require_weights("weights", weights, rows)
    known = {
        name: value if name == "num_classes" else predictors.vector(name, value)
        for name, value in known.items()
    }
    given = family, predictors.values, y, weights, offset, alpha, known
    single = inputs.is_tabulated_in_float32(family)
    on_host = not is_traced(given) and is_on_host(predictors.values) and not single
    with host_float64() if on_host else nullcontext():
        family = inputs.read_family(family, y, known)
        inputs.require_one_point_per_row(family, y, rows)
    inputs.require_every_class(family, y)
    shared, varying = inputs.split_known(family._known, rows)
    response = response_of(family._replace(_known=shared))
    offset = inputs.read_offset(offset, predictors, response.core._size)
    cases = terms.Cases(y, inputs.with_trials(weights, family), offset, varying)

    options = alpha, bool(intercept), *limits
    dtype = float_dtype(predictors.values if hasattr(predictors.values, "dtype") else None, y)
    dtype = np.dtype(np.float32) if single else dtype
    if on_host:
        response = jax.tree.map(np.asarray, response)
        with reporting(progress) as on_step:
            figures = _on_host(response, predictors, cases, alpha, bool(intercept), limits, on_step)
    else:
        response = response.knowing({n: jnp.asarray(v, dtype) for n, v in shared.items()})
        figures = _on_device(response, predictors, cases, dtype, *options)
    traced = is_traced(figures)
    if not traced:
        labels = inputs.labels_of(predictors.names or range(columns), predictors.factors, intercept)
        _report(figures, labels, bool(intercept))
    else:
        ok = figures["status"] == Status.OK
        figures |= {n: nan_unless(ok, v) for n, v in figures.items() if v.dtype == dtype}
    if on_host and isinstance(predictors.values, jax.Array):
        figures = {
            n: jnp.asarray(v, dtype if v.dtype == float else None) for n, v in figures.items()
        }
    fit = _assemble(figures, response, predictors, bool(intercept), offset is not None)
    fit._warn_if_cancelling(fit.coefficients.dtype)
    return fit


def _on_host(
    response: Response,
    x: inputs.Predictors,
    cases: terms.Cases,
    alpha: Any,
    intercept: bool,
    limits: tuple[Any, Any],
    on_step: Callable[[float], None] | None,
) -> dict[str, Any]:
    source, cases = x.source, jax.tree.map(np.asarray, cases)
    size = (source.shape[1] + 1) * response.core._size
    require_room("The Hessian", (size, size), float, "Use fewer columns or levels.", copies=16)
    rows = Streamed.near_zero(source) if intercept else Streamed(source)
    rows.wide = False  # standard errors need the whole Hessian
    count = np.float64(rows.count if cases.shares is None else cases.shares.sum(dtype=np.float64))
    cases = cases._replace(
        shares=rows.full(1 / count) if cases.shares is None else cases.shares / count
    )
    model = solver.Model(rows, response, cases, count, np.float64(alpha))
    survey = solver.survey_of(model)
    if survey.unsupported:
        _require_support(rows, response, cases)
    active = rows.pad(x.fitted(intercept))
    roles = Roles(active, active & False, None, rows.pad(_in_float32(source)), intercept)
    with np.errstate(all="ignore"):
        figures = solver.fit(model, survey, roles, *limits, source=source, on_step=on_step)
    figures = solver.only(figures, active)
    if figures["status"] == Status.STALLED and figures["steps"] == 0:
        if isinstance(source, Dense):
            require_finite("x", source.values)
        elif found := passes.first_not_finite(source):
            where = "x[{0}, {1}] (row {0}, column {1}) is {2}".format(*found)
            raise ValueError(f"`x` must be finite, but {where}. Drop or fill such entries first.")
        raise _no_start()
    return {name: np.array(value)[()] for name, value in figures.items()}


def _in_float32(source: Any) -> np.ndarray:
    """Such columns are collinear within their own rounding, which float64 would take for signal."""
    if isinstance(source, Joined):
        single = np.zeros(source.shape[1], bool)
        single[source.is_dense] = _in_float32(source.dense)
        return single
    if isinstance(source, Columns):
        return np.array([column.dtype == np.float32 for column in source.columns], bool)
    return np.full(source.shape[1], hasattr(source, "values") and source.values.dtype == np.float32)


def _on_device(
    response: Response, x: inputs.Predictors, cases: terms.Cases, dtype: Any, *options: Any
) -> dict[str, Any]:
    alpha, intercept, tolerance, max_steps = options
    values = as_float("x", x.array(intercept), dtype)
    y = as_float("y", cases.y, dtype)
    rest = cases._replace(y=None)
    cases = jax.tree.map(lambda a: as_float("offset", a, dtype, advice=None), rest)._replace(y=y)
    alpha, tolerance = jnp.asarray(alpha, dtype), jnp.asarray(tolerance, dtype)
    figures = solver.fit_resident(
        values, response, cases, alpha, intercept, tolerance, jnp.int32(max_steps)
    )
    if not is_traced(figures["status"]):
        if figures["status"] == Status.INVALID_INPUT:
            require_finite("x", values)
            cases = cases._replace(shares=jnp.zeros_like(y, shape=len(y)))
            _require_support(Resident(values), response, cases)
        if figures["status"] == Status.STALLED and figures["steps"] == 0 and not is_traced(figures):
            raise _no_start()
    return figures


def _require_support(rows: Any, response: Response, cases: terms.Cases) -> None:
    cure = "Drop such rows, or choose another family."
    if response.family._member is Poisson:
        cure += " For rates, pass the counts, with the logarithm of the exposure as `offset`."
    if response.family._known or cases.known:
        cure = f"Check `{next(iter(response.family._known | cases.known))}`. If it is right: {cure}"
    unsupported = rows.bare().fold(terms.unsupported, add, cases, response)[1]
    require("y", ~unsupported, "lie in the family's support", cases.y, cure)


def _no_start() -> Exception:
    return ConvergenceError(
        "No coefficients were found at which every row's η is in the family's domain and its loss "
        "is finite. Fit an intercept, and check the scale of `y` and `offset`."
    )


def _report(figures: dict[str, Any], names: tuple[Any, ...], intercept: bool) -> None:
    status = Status(int(figures["status"]))
    if status not in (Status.OK, Status.INFEASIBLE):
        raise ConvergenceError(
            f"The GLM stopped short of a maximum after {int(figures['steps'])} steps "
            f"({status.name}). The best η may lie on the edge of the family's domain, or span more "
            "than the precision resolves. Try a small `alpha`, more `max_steps`, or float64. An "
            "`offset` is on the scale of η, so an exposure needs its logarithm."
        )

    def listed(marks: Any) -> str:
        chosen = [names[j] for j in np.flatnonzero(np.asarray(marks)[1:])]
        text = f"column{'s' * (len(chosen) > 1)} {some(chosen)} of `x`"
        return f"{text} and the intercept" if marks[0] and intercept else text

    if np.any(figures["collinear"]):
        warn(
            f"Collinear or constant: {listed(figures['collinear'])}. Predictions stand, but these "
            "coefficients are one solution of many, and their standard errors are NaN. Drop one "
            "column of each dependent set, or set `alpha` above 0.",
            DesignWarning,
        )
    if status == Status.INFEASIBLE:
        marks = np.asarray(figures["separating"])
        cause, cure = (
            "the intercept alone",
            "Some outcome never occurs in `y`; add rows that differ",
        )
        if marks[1:].any():
            cause, cure = listed(marks), "Set `alpha` above 0, or drop or merge such columns"
        warn(
            f"Perfect separation: some rows are predicted exactly, mainly by {cause}, so the "
            "likelihood has no maximum. The coefficients that run off to infinity stand where the "
            f"solver stopped, and their standard errors are inf. {cure}.",
            DesignWarning,
        )
    if np.isnan(figures["dispersion"]):
        warn(
            f"{float(figures['count']):g} observations leave no degrees of freedom for the "
            "dispersion, so it and the standard errors are NaN. `weights` count observations; "
            "if only their ratios matter, scale them to sum to the number of those above zero.",
            DesignWarning,
        )


def _assemble(
    figures: dict[str, Any], response: Response, x: inputs.Predictors, intercept: bool, offset: bool
) -> GLMFit:
    figures = {n: v for n, v in figures.items() if n not in ("collinear", "separating")}
    coefficients, errors = figures.pop("coefficients"), figures.pop("errors")
    if response.core._size == 1:
        coefficients, errors = coefficients[:, 0], errors[:, 0]
    return GLMFit._unchecked(
        coefficients=coefficients[1:], intercept=coefficients[0],
        standard_errors=errors[1:], intercept_error=errors[0],
        _response=response, _names=x.names, _factors=x.factors, _has_intercept=intercept,
        _has_offset=offset, **figures,
    )  # fmt: skip
