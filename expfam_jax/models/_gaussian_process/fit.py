"""`gaussian_process`: the checks, the choice of a solver, and the verdict."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_numbers,
    float_dtype,
    is_staging,
    is_traced,
    require,
)
from expfam_jax._core.counts import as_count, as_limits
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import ConvergenceError, Status, warn
from expfam_jax._core.labels import columns_of, require_same_rows
from expfam_jax._core.memory import device_memory
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.outcome import error_of, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import in_float64
from expfam_jax._core.split import in_float64_scope
from expfam_jax.kernels._kernel import as_kernel
from expfam_jax.kernels._resolution import may_be_rounded
from expfam_jax.models._gaussian_process import hyperparameters, posterior
from expfam_jax.models._gaussian_process.inducing import MOST_CENTRES, Inducing
from expfam_jax.models._gaussian_process.inputs import Inputs, checked
from expfam_jax.models._gaussian_process.result import GaussianProcessFit
from expfam_jax.models._inducing.centres import as_inducing, as_seed
from expfam_jax.models._shared.checks import require_choice
from expfam_jax.models._shared.wide import captures_tracer

# "auto" factorises up to this many points, if there is room for so many matrices.
_DIRECT_POINTS, _COPIES = 10_000, 8
# Beyond this many it takes inducing points, and warns if their error may pass a share of the noise.
_EXACT_POINTS, _ROUGH = 20_000, 0.25
_EXACT = 'Or pass solver="cholesky".'


@on_any_mesh
def gaussian_process(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    noise: Any = None,
    mean: Any = None,
    optimize: bool = True,
    inducing: Any = None,
    key: Array | None = None,
    capacity: int | None = None,
    solver: str = "auto",
    tolerance: float = 1e-6,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> GaussianProcessFit:
    """Regress y on a function with a Gaussian-process prior, plus independent normal noise.

    It works in float64, even with x64 off. With a `noise` and `optimize=False`, it also
    runs under `jit`, `vmap` and `grad`. It warns, and `ok` is False, if the search stops short.

    Args:
        k: The prior covariance: a kernel, or a symmetric function of two points.
        x: Points, of shape (n, d) or (n,).
        y: One number for each.
        noise: Its standard deviation, or one for each point. By default it is fitted.
        mean: The prior mean, a constant. By default it is fitted.
        optimize: Whether to fit an amplitude that multiplies `k`, and the hyperparameters of the
            library's kernels in it. Each keeps its sign. The arrays of a function stay fixed.
        inducing: For many rows, approximates the function by its values at centres: at most so
            many, which are chosen among the rows, or these points.
        key: Seeds the choice of the centres. Without it, every call makes the same choice.
        capacity: Keeps room for so many points in all, so that `update` changes no array's shape.
        solver: "cholesky"; "cg", which never forms the Gram matrix; or "auto", which factorises up
            to 10,000 points if there is room, and takes inducing points beyond 20,000.
        tolerance: On the slope of the likelihood per point, in each hyperparameter's logarithm.
        max_steps: Of that search.
        progress: Report its steps on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.

    Raises:
        ValueError: An argument is misshapen, not finite or out of range.
        ConvergenceError: The covariance of y is singular or indefinite. Traced, that gives NaN.
    """
    require_same_rows(x=x, y=y, noise=noise)
    require_choice("solver", solver, ("auto", "cholesky", "cg"))
    k, columns = as_kernel(k), columns_of(x)
    limits, dtype = as_limits(tolerance, max_steps), float_dtype()
    k._check_labels(columns)
    points = x if isinstance(x, Pytree) else as_numbers("x", x)
    capacity, seed = _as_capacity(capacity, inducing, solver), as_seed(key)

    def checks(k: Any, *given: Any) -> tuple[Inputs, Inducing]:
        inputs = checked(k, *given)
        if capacity is not None and capacity < len(inputs.x):
            raise ValueError(
                f"`capacity` is {capacity}, but `x` has {len(inputs.x):,} points. Raise it."
            )
        centres = (
            None if inducing is None else as_inducing(inducing, inputs.kernel, inputs.x, columns)
        )
        return inputs, Inducing(centres, seed)

    if (
        is_traced(k, x, y, noise, mean, inducing, seed)
        or is_staging()
        or captures_tracer(k, points)
    ):
        if optimize or noise is None or solver == "cg":
            raise TypeError('A traced fit needs a `noise`, optimize=False, and no solver="cg".')
        rounded = tuple(map(may_be_rounded, ((x, inducing), y, mean)))

        @standard_promotion()
        def traced() -> GaussianProcessFit:
            inputs, plan = checks(k, points, y, noise, mean)
            inputs = _completed(inputs, None if inducing is None else plan, capacity)
            return GaussianProcessFit._traced(inputs, rounded, dtype)

        # A derivative of the scope would work out the values a second time.
        return (traced() if has_x64() else in_float64_scope(traced))._replace(_columns=columns)

    def eager(*given: Any) -> GaussianProcessFit:
        inputs, plan = checks(*given)
        return _fit(inputs, bool(optimize), solver, plan, capacity, limits, progress, throw, dtype)

    return in_float64(eager, k, points, y, noise, mean)._replace(_columns=columns)


def _as_capacity(capacity: Any, inducing: Any, solver: str) -> int | None:
    if inducing is not None and solver != "auto":
        raise ValueError(f"`inducing` is a solver of its own. Drop it, or solver={solver!r}.")
    if capacity is not None and (inducing is not None or solver == "cg"):
        raise ValueError(
            '`capacity` is for a Cholesky factor. Drop it, or `inducing` and solver="cg".'
        )
    return None if capacity is None else as_count("capacity", capacity)


def _fit(
    inputs: Inputs,
    optimize: bool,
    solver: str,
    inducing: Inducing,
    capacity: int | None,
    limits: Any,
    progress: ProgressOption,
    throw: bool | None,
    dtype: Any,
) -> GaussianProcessFit:
    n, noise, status, steps = len(inputs.x), inputs.noise, Status.OK, 0
    solver = _solver(solver, inducing.given, capacity, inputs)
    if solver == "cholesky":
        posterior.require_gram_room(max(n, capacity or 0), _COPIES if optimize else 4)
    elif noise is not None and solver == "inducing":
        require("noise", np.asarray(noise) > 0, "be positive with inducing points", noise, _EXACT)
    elif noise is not None and (noise.ndim or not float(noise) > 0):
        raise ValueError(f"Without a factor, `noise` must be one positive number. {_EXACT}")
    refine = {"cg": hyperparameters.by_scoring, "inducing": inducing.refine}.get(solver)
    try:
        with reporting(progress) as on_step:
            if optimize or noise is None:
                kernel, noise, status, steps = hyperparameters.choose(
                    inputs, optimize, refine, limits, on_step
                )
                inputs = inputs._replace(kernel=kernel, noise=noise)
        inputs = _completed(inputs, inducing if solver == "inducing" else None, capacity)
        found = posterior.eager(inputs, solver == "cg")
    except ConvergenceError as error:
        fail(error, throw)
        status, inputs = error.status, inputs._replace(noise=np.array(np.nan))  # type: ignore[arg-type]
        found = posterior.failed(inputs, solver == "cg")
    else:
        if status != Status.OK:
            cure = "Raise `max_steps`" if status == Status.MAX_STEPS else "Give a larger `noise`"
            message = f"The search for the hyperparameters did not converge in {steps} steps"
            fail(error_of(status, steps, f"{message} ({status.name}). {cure}."), throw, usable=True)
        if inputs.centres is not None and inducing.given is None and throw is not False:
            _warn_if_rough(float(found.mean_error), inputs)
    counts = np.asarray(status, np.int32), np.asarray(steps, np.int32)
    return GaussianProcessFit._of(inputs, found, *counts, dtype)


def _solver(solver: str, given: Any, capacity: int | None, inputs: Inputs) -> str:
    n = len(inputs.x)
    if given is not None or capacity is not None:
        return "cholesky" if given is None else "inducing"
    if solver != "auto":
        return solver
    if n <= _DIRECT_POINTS and _COPIES * n * n * inputs.x.dtype.itemsize < device_memory():
        return "cholesky"
    return "cg" if n <= _EXACT_POINTS else "inducing"


def _completed(inputs: Inputs, inducing: Inducing | None, capacity: int | None) -> Inputs:
    if inducing is not None:
        return inputs._replace(centres=inducing.centres(inputs))
    return inputs if capacity is None else inputs.with_room(capacity)


def _warn_if_rough(error: float, inputs: Inputs) -> None:
    if error > _ROUGH * (noise := float(np.max(inputs.noise))):
        warn(
            f"For {len(inputs.x):,} points, the fit used at most {MOST_CENTRES:,} inducing points. "
            f"That may leave its predictions {error:.2g} from the exact ones, where the noise is "
            f'{noise:.2g}. Pass a larger `inducing`, or solver="cg", which is exact but slow.'
        )
