"""Kernel ridge regression."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, require, require_finite, require_weights
from expfam_jax._core.counts import as_count
from expfam_jax._core.devices import is_on_host, mesh_of
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless, warn
from expfam_jax._core.memory import device_memory, require_room
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.progress import Progress
from expfam_jax._core.pytree import Pytree, static
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._ridge.cg import by_cg, solve_traced, unconverged
from expfam_jax.models._ridge.cholesky import by_cholesky, by_traced_cholesky
from expfam_jax.models._ridge.system import System, apply, is_lost, singular
from expfam_jax.models._shared.expansion import expansion, is_staged

# "auto" factorises up to this many points.
_DIRECT_POINTS = 4000
# Factorising n points takes about as long as n / this many steps.
_POINTS_PER_STEP = 200
# The preconditioner's default rank is this times √n, up to a number of entries in all.
_RANK_PER_ROOT, _FACTOR_ENTRIES = 7, 2**26


class RidgeFit(Pytree):
    """The function f(z) = Σᵢ k(z, x[i]) · coefficients[i].

    Attributes:
        kernel: The kernel.
        x: The training points.
        coefficients: The dual coefficients, in the shape of `y`.
        status: A `Status`; STALLED if the system is singular or indefinite.
        steps: The steps of conjugate gradients; 0 for Cholesky.
        solver: "cholesky" or "cg", whichever gave the result.
    """

    kernel: Kernel
    x: Array
    coefficients: Array
    status: Array
    steps: Array
    solver: str = static()

    @property
    def ok(self) -> Array:
        """Whether the system was solved."""
        return self.status == Status.OK

    def predict(self, x: Any) -> Array:
        """f at each row of `x`, in memory linear in the points."""
        return expansion(self.kernel, x, self.x, self.coefficients)


@on_any_mesh
def kernel_ridge(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    weights: Any = None,
    solver: str = "auto",
    tol: float = 1e-4,
    max_steps: int = 1000,
    rank: int | None = None,
    progress: bool = False,
) -> RidgeFit:
    """Minimise Σᵢ weights[i] · (y[i] − f(x[i]))² + alpha · ‖f‖², with no intercept.

    It warns, and `ok` is False, if it runs out of steps or the system is singular or indefinite.
    Cholesky then gives way to least squares; traced, a singular system gives NaN.

    Args:
        k: A kernel, or any symmetric function of two points.
        x: Points, of shape (n, d) or (n,). The fit is in their dtype.
        y: Targets, of shape (n,) or (n, outputs).
        alpha: The penalty, not negative; one number, or one per output.
        weights: One weight per point, not negative. A weight of 2 is the point given twice.
        solver: "cholesky"; "cg", which never forms the Gram matrix; or "auto", by size.
        tol: For "cg", the error allowed in a prediction, as a share of the spread of `y`.
        max_steps: The most steps of "cg". Each is one `matvec`.
        rank: The rank of its Nyström preconditioner; by default about 7√n.
        progress: Report an eager fit on stderr.

    Raises:
        ValueError: An argument is misshapen, not finite or out of range.
        ConvergenceError: "cg" broke down, as it does on an indefinite kernel.
        MemoryError: "cholesky" needs more memory than there is.
    """
    fit, trouble = fit_ridge(k, x, y, alpha, weights, solver, tol, max_steps, rank, progress)
    if trouble:
        warn(trouble, RuntimeWarning)
    return fit


def fit_ridge(
    k: Any,
    x: Any,
    y: Any,
    alpha: Any,
    weights: Any,
    solver: str,
    tol: float,
    max_steps: int,
    rank: int | None,
    progress: bool,
) -> tuple[RidgeFit, str]:
    """`kernel_ridge`, which returns its warning for the caller to issue."""
    kernel, x, _ = prepare(k, x)
    n = len(x)
    y, alpha, weights = _checked_data(y, alpha, weights, n, x.dtype)
    _check_options(solver, tol, max_steps, rank)
    rank = min(n, int(rank or max(64, min(_RANK_PER_ROOT * math.isqrt(n), _FACTOR_ENTRIES // n))))
    mesh = mesh_of(x, y)
    direct = solver == "cholesky" or (solver == "auto" and n <= _DIRECT_POINTS and mesh is None)
    if direct:
        cure = 'Pass solver="cg", which does not form it.'
        require_room("The Gram matrix", (n, n), x.dtype, cure, copies=2)
    else:
        own = n if mesh is None else n // mesh.size
        require_room("The preconditioner", (rank, own), x.dtype, "Lower `rank`.", copies=2)
    if is_staged(kernel, x, y, alpha, weights):
        return _fit_traced(kernel, x, y, alpha, weights, direct, rank, tol, max_steps), ""
    if mesh is not None or not (is_on_host(x) or progress or (direct and not kernel._symmetric)):
        fit = _fit_traced(kernel, x, y, alpha, weights, direct, rank, tol, max_steps)
        if fit.ok:
            return fit, ""
        if fit.status == Status.MAX_STEPS and (mesh is not None or solver == "cg"):
            return fit, unconverged(max_steps)
        if mesh is not None:
            raise ConvergenceError(f"K is not finite, or {singular(x.dtype)}")
        # The host's path, below, has the remedies and the explanations.

    scale = np.sqrt(np.asarray(weights))[:, None]
    b = scale * np.asarray(y).reshape(n, -1)
    system = System(kernel, x, *jax.device_put((scale[:, 0], np.full(b.shape[1], alpha, b.dtype))))
    with Progress("kernel_ridge", progress) as line:
        if not direct:
            spare = solver == "auto" and 4 * n * n * x.dtype.itemsize < device_memory()
            limit = min(max_steps, n // _POINTS_PER_STEP) if spare else max_steps
            z, status, steps, trouble = by_cg(system, b, rank, tol, limit, line)
            direct = spare and status != Status.OK and (limit < max_steps or z is None)
        if direct:
            line.update(f"factorising {n:,} points")
            z, trouble = by_cholesky(system, b)
            status, steps = Status.STALLED if trouble else Status.OK, 0
    if z is None:
        raise ConvergenceError(trouble)
    results = (scale * z).reshape(y.shape), np.int32(status), np.int32(steps)
    dual, code, count = jax.device_put(results)
    return RidgeFit(kernel, x, dual, code, count, "cholesky" if direct else "cg"), trouble


def _checked_data(y: Any, alpha: Any, weights: Any, n: int, dtype: Any) -> tuple[Array, ...]:
    y, alpha = as_numbers("y", y), as_numbers("alpha", alpha)
    if y.ndim not in (1, 2) or len(y) != n or y.size == 0:
        raise ValueError(
            f"`y` must have one row for each point, shape ({n},) or ({n}, outputs), but has shape "
            f"{y.shape}."
        )
    if alpha.shape not in ((), (1,), (y.size // n,)):
        raise ValueError(
            f"`alpha` must be a number, or one for each of the {y.size // n} outputs, but has "
            f"shape {alpha.shape}."
        )
    require_finite("y", y)
    require("alpha", (alpha >= 0) & (alpha < np.inf), "be finite and not negative", alpha)
    weights = np.ones(n, dtype) if weights is None else as_numbers("weights", weights)
    require_weights("weights", weights, n)
    return (
        as_float("y", y, dtype),
        as_float("alpha", alpha, dtype, advice=None),
        as_float("weights", weights, dtype, advice=None),
    )


def _check_options(solver: str, tol: float, max_steps: int, rank: int | None) -> None:
    if solver not in ("auto", "cholesky", "cg"):
        raise ValueError(f"`solver` must be 'auto', 'cholesky' or 'cg', but it is {solver!r}.")
    if not (isinstance(tol, numbers.Real) and 0 < tol < math.inf):
        raise ValueError(f"`tol` must be a positive number, but it is {tol!r}.")
    max_steps = as_count("max_steps", max_steps)
    if rank is not None:
        rank = as_count("rank", rank)


@jax.jit(static_argnames=("direct", "rank"))
def _fit_traced(
    kernel: Kernel,
    x: Array,
    y: Array,
    alpha: Array,
    weights: Array,
    direct: bool,
    rank: int,
    tol: float,
    max_steps: int,
) -> RidgeFit:
    scale = jnp.sqrt(weights)[:, None]
    b = scale * y.reshape(len(x), -1)
    system = System(kernel, x, scale[:, 0], jnp.broadcast_to(alpha, b.shape[1:]))
    if direct:
        z, image = by_traced_cholesky(kernel, x, weights, scale, alpha, b)
        status, steps = jnp.int32(Status.OK), jnp.int32(0)
    else:
        z, status, steps = solve_traced(system, b, rank, tol, max_steps)
        image = apply(*jax.lax.stop_gradient((system, z)))
    valid = kernel._in_domain() & (alpha >= 0).all() & weights.any()
    valid &= jnp.isfinite(x).all() & jnp.isfinite(b).all() & jnp.isfinite(alpha).all()
    status = jnp.where((status == Status.OK) & is_lost(b - image, b, jnp), Status.STALLED, status)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(np.int32)
    usable = (status == Status.OK) | (status == Status.MAX_STEPS)
    coefficients = nan_unless(usable, scale * z).reshape(y.shape)
    return RidgeFit(kernel, x, coefficients, status, steps, "cholesky" if direct else "cg")
