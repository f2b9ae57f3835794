"""Kernel ridge regression."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_jax,
    is_traced,
)
from expfam_jax._core.casts import VISIBLE
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.devices import mesh_of
from expfam_jax._core.errors import Status, nan_unless
from expfam_jax._core.labels import (
    by_name,
    columns_of,
    require_same_rows,
)
from expfam_jax._core.memory import device_memory, require_room
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.padding import can_pad
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.rounding import fits_as_given, in_float64
from expfam_jax.kernels._expanded import TOLERATED
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import diagonal
from expfam_jax.models._ridge.cg import by_cg, by_traced_cg, default_rank
from expfam_jax.models._ridge.cholesky import by_cholesky
from expfam_jax.models._ridge.inducing import fit_inducing
from expfam_jax.models._ridge.result import RidgeFit, report_failure
from expfam_jax.models._ridge.system import Solved, System, TooFewDigits, checked_data
from expfam_jax.models._shared.checks import require_choice, require_positive
from expfam_jax.models._shared.expansion import is_staged
from expfam_jax.models._shared.wide import as_wide_points

# "auto" factorises up to this many points.
_DIRECT_POINTS = 4000
# Factorising n points takes about as long as n / this many steps.
_POINTS_PER_STEP = 200


@fits_as_given
@on_any_mesh
def kernel_ridge(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    weights: Any = None,
    intercept: bool = False,
    inducing: Any = None,
    key: Array | None = None,
    solver: str = "auto",
    tol: float = 1e-4,
    max_steps: int = 1000,
    rank: int | None = None,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> RidgeFit:
    """Minimise Σᵢ weights[i] · (y[i] − f(x[i]))² + alpha · ‖f‖².

    It warns, and `ok` is False, if it runs out of steps or the system is singular or indefinite.
    Cholesky then gives way to least squares. If float32 has too few digits for the system, an eager
    call solves it in float64. Traced, that or a singular system gives NaN.

    Args:
        k: A kernel, or any symmetric function of two points.
        x: Points, of shape (n, d) or (n,). The fit is in their dtype, if that can hold it.
        y: Targets, of shape (n,) or (n, outputs).
        alpha: The penalty, not negative; one number, or one per output.
        weights: One weight per point, not negative. A weight of 2 is the point given twice.
        intercept: Whether to add a constant to f, which is not penalised.
        inducing: For many rows, limits f to a sum over centres: at most so many, which are chosen
            among the rows, or these points. The work is then in float64.
        key: Seeds the choice of the centres. Without it, every call makes the same choice.
        solver: "cholesky"; "cg", which never forms the Gram matrix; or "auto", by size.
        tol: For "cg", the error allowed in a prediction, as a share of the spread of `y`.
        max_steps: The most steps of "cg". Each is one `matvec`.
        rank: The rank of its Nyström preconditioner, without `inducing`; by default about 7√n.
        progress: Report an eager fit on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.

    Raises:
        ValueError: An argument is misshapen, not finite or out of range.
        ConvergenceError: "cg" broke down, as it does on an indefinite kernel.
        MemoryError: "cholesky" needs more memory than there is.
    """
    require_same_rows(x=x, y=y, weights=weights)
    alpha = by_name("alpha", alpha, columns_of(y))
    options = solver, tol, max_steps, rank, progress
    fit = fit_ridge(k, x, y, alpha, weights, intercept, inducing, key, *options)
    if not is_traced(fit):
        report_failure(fit, throw)
    return fit._replace(_columns=columns_of(x))


def fit_ridge(
    k: Any,
    x: Any,
    y: Any,
    alpha: Any,
    weights: Any,
    intercept: bool,
    inducing: Any,
    key: Any,
    solver: str,
    tol: float,
    max_steps: int,
    rank: int | None,
    progress: ProgressOption,
) -> RidgeFit:
    """`kernel_ridge`, which leaves `report_failure` to the caller."""
    require_choice("solver", solver, ("auto", "cholesky", "cg"))
    require_positive("tol", tol)
    given, limits = (y, alpha, weights), (solver, tol, as_count("max_steps", max_steps))
    if inducing is not None:
        if rank is not None:
            raise ValueError("`rank` has no effect with `inducing`. Drop either.")
        return fit_inducing(k, x, *given, bool(intercept), inducing, key, *limits, progress)

    def solve(k: Any, x: Any) -> RidgeFit:
        return (_fit_with_intercept if intercept else _fit_ridge)(
            k, x, *given, *limits, rank, progress
        )

    try:
        return solve(k, x)
    except TooFewDigits:
        return in_float64(lambda k, x: solve(k, as_wide_points(x)), k, x)._in_dtype(np.float32)


def _fit_ridge(
    k: Any,
    x: Any,
    y: Any,
    alpha: Any,
    weights: Any,
    solver: str,
    tol: float,
    max_steps: int,
    rank: int | None,
    progress: ProgressOption,
) -> RidgeFit:
    kernel, x, _ = prepare(k, x)
    n = len(x)
    system = System(kernel, x, *checked_data(y, alpha, weights, n, x.dtype))
    rank = default_rank(n) if rank is None else min(n, as_count("rank", rank))
    mesh = mesh_of(x, system.y)
    direct = solver == "cholesky" or (solver == "auto" and n <= _DIRECT_POINTS and mesh is None)
    if direct:
        cure = 'Pass solver="cg", which does not form it.'
        require_room("The Gram matrix", (n, n), x.dtype, cure, copies=2)
    else:
        own = n if mesh is None else n // mesh.size
        require_room("The preconditioner", (rank, own), x.dtype, "Lower `rank`.", copies=2)
    if is_staged(*system):
        solved = (
            by_cholesky(system, False) if direct else by_traced_cg(system, rank, tol, max_steps)
        )
        return _masked(system, _fit(system, solved, direct))

    with Progress("kernel_ridge", progress) as line:
        if not direct:
            room = mesh is None and 4 * n * n * x.dtype.itemsize < device_memory()
            spare = solver == "auto" and room
            limit = min(max_steps, n // _POINTS_PER_STEP) if spare else max_steps
            solved = by_cg(system, rank, tol, limit, line)
            status = int(solved[1])
            if status == Status.STALLED and x.dtype == np.float32:
                raise TooFewDigits
            cut_short = status == Status.MAX_STEPS and limit < max_steps
            direct = spare and (cut_short or status == Status.STALLED)
        if direct:
            line.update(f"factorising {n:,} points")
            solved = by_cholesky(system, True)
    fit = _fit(system, solved, direct)
    if x.dtype == np.float32 and fit.ok:
        on_host: Any = System._make([kernel, x, *map(np.asarray, system[2:])])
        with np.errstate(all="ignore"):
            error = on_host.rounding(np.asarray(fit.coefficients), np.asarray(diagonal(kernel, x)))
        if not error <= TOLERATED:
            raise TooFewDigits
    if not direct and int(fit.status) == Status.STALLED:
        return fit._replace(coefficients=as_jax(np.full(system.y.shape, np.nan, x.dtype)))
    return fit


def _fit_with_intercept(
    k: Any, x: Any, y: Any, alpha: Any, weights: Any, *options: Any
) -> RidgeFit:
    """The fit to y, less the multiple of the fit to ones that makes the coefficients sum to 0."""
    points = prepare(k, x)[1]
    y, weights, alpha = checked_data(y, alpha, weights, len(points), points.dtype)
    xp: Any = np if can_pad(y, weights, alpha) else jnp
    y, weights, alpha = map(xp.asarray, (y, weights, alpha))
    columns = y.reshape(len(y), -1)
    centre, outputs = weights / weights.sum() @ columns, columns.shape[1]
    both = xp.hstack([columns - centre, xp.ones_like(columns[:, : alpha.size])])
    fit = _fit_ridge(k, x, both, xp.tile(alpha, 2) if alpha.size > 1 else alpha, weights, *options)
    solved = np.asarray(fit.coefficients) if can_pad(fit.coefficients) else fit.coefficients
    own, ones = solved[:, :outputs], solved[:, outputs:]
    shift = own.sum(axis=0) / ones.sum(axis=0)
    coefficients, intercept = (
        (own - shift * ones).reshape(y.shape),
        (centre + shift).reshape(y.shape[1:]),
    )
    coefficients, intercept = as_jax(coefficients), as_jax(intercept)
    errors = xp.asarray(fit.error)
    error = as_jax((errors[:outputs] + abs(shift) * errors[outputs:]).reshape(y.shape[1:]))
    return fit._replace(coefficients=coefficients, _intercept=intercept, _error=error)


def _fit(system: System, solved: Solved, direct: bool) -> RidgeFit:
    solver = "cholesky" if direct else "cg"
    return RidgeFit(system.kernel, system.x, *solved[:3], solver=solver, _error=solved[3])


@compiled
def _masked(system: System, fit: RidgeFit) -> RidgeFit:
    """A status and NaN for what an eager call would have refused."""
    kernel, x, _, weights, alpha = system
    valid = kernel._in_domain() & (alpha >= 0).all() & weights.any()
    valid &= jnp.isfinite(x).all() & jnp.isfinite(system.b).all() & jnp.isfinite(alpha).all()
    status = fit.status
    if x.dtype == np.float32:
        error = system.rounding(fit.coefficients, checked_diagonal(kernel, x))
        status = jnp.where((status == Status.OK) & ~(error <= VISIBLE), Status.STALLED, status)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(np.int32)
    usable = (status == Status.OK) | (status == Status.MAX_STEPS)
    return fit._replace(coefficients=nan_unless(usable, fit.coefficients), status=status)
