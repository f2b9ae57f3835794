"""`kernel_ridge` with `inducing`: the checks, the choice of a solver, and the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import float_dtype, is_staging, is_traced
from expfam_jax._core.casts import VISIBLE
from expfam_jax._core.errors import Status, nan_unless
from expfam_jax._core.labels import columns_of
from expfam_jax._core.padding import can_pad
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import in_float64
from expfam_jax._core.split import in_float64_scope, is_floating, joined
from expfam_jax.kernels._kernel import Kernel, as_kernel
from expfam_jax.kernels._members import read_members
from expfam_jax.kernels._points import checked_points
from expfam_jax.kernels._resolution import may_be_rounded, resolves
from expfam_jax.models._inducing.centres import Centres, as_inducing, as_seed, chosen, sampled
from expfam_jax.models._inducing.moments import basis_of
from expfam_jax.models._inducing.passes import Observed
from expfam_jax.models._ridge.falkon import Weights, by_falkon, by_moments
from expfam_jax.models._ridge.result import RidgeFit
from expfam_jax.models._ridge.system import checked_data
from expfam_jax.models._shared.wide import captures_tracer

# "auto" forms the features' moments for up to so many centres.
_DIRECT_CENTRES = 1000
# Forming them takes about as long as a step for every so many centres.
_CENTRES_PER_STEP = 40


def fit_inducing(
    k: Any,
    x: Any,
    y: Any,
    alpha: Any,
    weights: Any,
    free: bool,
    inducing: Any,
    key: Any,
    solver: str,
    tol: float,
    max_steps: int,
    progress: ProgressOption,
) -> RidgeFit:
    """`free` is whether there is an intercept. `x` is read where it lies, and never copied."""
    k, columns, seed = as_kernel(k), columns_of(x), as_seed(key)
    x = x if isinstance(x, Pytree) else checked_points("x", x)
    dtype, rounded = float_dtype(*jax.tree.leaves(x)), may_be_rounded(x)
    traced = (
        is_traced(k, x, y, alpha, weights, inducing, seed) or is_staging() or captures_tracer(k, x)
    )
    if traced and solver == "cg":
        raise TypeError('With `inducing`, a traced fit needs solver="cholesky" or "auto".')

    def solve(k: Kernel) -> RidgeFit:
        kernel, points, _ = read_members(k, joined(x) if isinstance(x, Pytree) else x, None)
        kernel._check_labels(columns)
        kernel = kernel._prepared(points.shape[1:], np.float64)
        kernel._check_cast("x", points, np.float64)
        targets, counts, penalty = checked_data(y, alpha, weights, len(points), np.float64)
        rows, centre = _observed(points, targets, counts, free)
        centres = as_inducing(inducing, kernel, points, columns)
        if traced:
            centres = _centres(kernel, rows, centres, seed)
            found = by_moments(kernel, basis_of(kernel, centres), rows, penalty, free)
            fit = _result(kernel, centres.points, found, centre, targets.shape, "cholesky")
            return _masked(fit, rows, penalty, rounded, dtype)
        with Progress("kernel_ridge", progress) as line:
            line.update("choosing the centres")
            centres = _centres(kernel, rows, centres, seed)
            limits = solver, tol, max_steps
            found, used = _solved(kernel, centres, rows, penalty, free, seed, limits, line)
        count, found = int(centres.count), jax.tree.map(np.asarray, found)
        found = found._replace(coefficients=found.coefficients[:count])
        points = np.asarray(centres.points)[:count]
        return _result(kernel, points, found, np.asarray(centre), targets.shape, used)

    return in_float64_scope(lambda: solve(k)) if traced else in_float64(solve, k)._in_dtype(dtype)


def _observed(x: Any, y: Any, weights: Any, free: bool) -> tuple[Observed, Any]:
    """With an intercept, y is centred. Also that centre."""
    xp: Any = np if can_pad(y, weights) else jnp
    y, weights = xp.asarray(y).reshape(len(x), -1), xp.asarray(weights)
    centre = weights / weights.sum() @ y if free else np.zeros(y.shape[1])
    columns = xp.hstack([y - centre, xp.ones_like(y[:, :1])])
    roots = xp.where(weights == 0, 0, xp.sqrt(xp.where(weights == 0, 1, weights)))
    return Observed(x, roots, columns), centre


def _centres(kernel: Kernel, rows: Observed, given: int | Centres, seed: Any) -> Centres:
    if isinstance(given, Centres):
        return given
    return chosen(kernel, sampled(rows, given, seed), given, seed)[0]


def _solved(
    kernel: Kernel,
    centres: Centres,
    rows: Observed,
    alpha: Any,
    free: bool,
    seed: Any,
    limits: tuple[str, float, int],
    line: Progress,
) -> tuple[Weights, str]:
    """Also the solver that gave the result."""
    (solver, tol, max_steps), count, basis = limits, int(centres.count), basis_of(kernel, centres)
    sample = sampled(rows, count, seed + 1) if solver == "cg" or count > _DIRECT_CENTRES else rows
    if solver == "cg" or (solver == "auto" and sample is not rows):
        limit = min(max_steps, count // _CENTRES_PER_STEP) if solver == "auto" else max_steps
        target = tol * _spread(*map(np.asarray, rows[1:]))
        found = by_falkon(kernel, basis, rows, sample, alpha, free, target, limit, line)
        cut_short = found.status == Status.MAX_STEPS and limit < max_steps
        if solver == "cg" or not (cut_short or found.status == Status.STALLED):
            return found, "cg"
    line.update(f"summing the moments of {count:,} features")
    return by_moments(kernel, basis, rows, alpha, free), "cholesky"


def _spread(scale: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """That of each output, or its size if it is constant."""
    y, shares = columns[:, :-1], scale**2 / np.sum(scale**2)
    spread, size = np.sqrt(shares @ (y - shares @ y) ** 2), np.sqrt(shares @ y**2)
    return np.where(spread > 1e-12 * size, spread, np.where(size > 0, size, 1))


def _result(
    kernel: Kernel, points: Any, found: Weights, centre: Any, shape: tuple[int, ...], solver: str
) -> RidgeFit:
    spoiled = 0 if is_traced(found) or found.status != Status.STALLED else np.nan
    return RidgeFit(
        kernel,
        points,
        found.coefficients.reshape(len(points), *shape[1:]) + spoiled,
        found.status.astype(np.int32),
        found.steps,
        solver,
        _intercept=(centre + found.offset).reshape(shape[1:]),
        _error=found.error.reshape(shape[1:]),
    )


def _masked(fit: RidgeFit, rows: Observed, alpha: Any, rounded: bool, dtype: Any) -> RidgeFit:
    """A traced fit in `dtype`, with a status and NaN where an eager call would differ."""
    valid = fit.kernel._in_domain() & jnp.all((alpha >= 0) & (alpha < np.inf)) & rows.scale.any()
    for array in rows:
        valid &= jnp.isfinite(array).all()
    valid &= resolves(fit.kernel, jnp.asarray(rows.x, np.float64)) if rounded else True
    status = fit.status
    if dtype == np.float32:
        held = _is_held(*jax.lax.stop_gradient((fit, rows))) & resolves(fit.kernel, fit.x)
        status = jnp.where(held, status, Status.STALLED)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(np.int32)
    fit = fit._replace(
        coefficients=nan_unless(status == Status.OK, fit.coefficients), status=status
    )
    kernel = fit.kernel._prepared(fit.x.shape[1:], dtype)
    return jax.tree.map(lambda a: a.astype(dtype) if is_floating(a) else a, fit)._replace(
        kernel=kernel
    )


def _is_held(fit: RidgeFit, rows: Observed) -> Any:
    """Whether the terms of a prediction cancel little enough for float32."""
    variances, c = abs(fit.kernel._diagonal(fit.x)), fit.coefficients.reshape(len(fit.x), -1)
    terms = jnp.sqrt(variances @ c**2 * variances.max())
    return jnp.all(
        2 * np.finfo(np.float32).eps * terms <= VISIBLE * abs(rows.columns[:, :-1]).max(axis=0)
    )
