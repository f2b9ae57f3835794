"""`gaussian_process`: the checks, the choice of a solver, and the verdict."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_float,
    as_numbers,
    float_dtype,
    is_staging,
    is_traced,
    require,
    require_finite,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_limits
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.labels import columns_of, require_same_rows
from expfam_jax._core.memory import device_memory, require_room
from expfam_jax._core.outcome import error_of, fail
from expfam_jax._core.padding import first_rows
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import in_float64
from expfam_jax._core.split import in_float64_scope
from expfam_jax.kernels._kernel import as_kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._resolution import keeps_spread, may_be_rounded, resolves
from expfam_jax.models._gaussian_process import exact, hyperparameters
from expfam_jax.models._gaussian_process.matrix_free import Operator
from expfam_jax.models._gaussian_process.result import GaussianProcessFit
from expfam_jax.models._gaussian_process.slopes import Inputs
from expfam_jax.models._shared.checks import require_choice
from expfam_jax.models._shared.expansion import is_staged
from expfam_jax.models._shared.wide import as_wide_points

# "auto" factorises up to this many points, if there is room for so many matrices.
_DIRECT_POINTS, _COPIES = 10_000, 8


def gaussian_process(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    noise: Any = None,
    mean: Any = None,
    optimize: bool = True,
    solver: str = "auto",
    tolerance: float = 1e-6,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> GaussianProcessFit:
    """Regress y on a function with a Gaussian-process prior, plus independent normal noise.

    It works in float64, even with x64 off. With a `noise`, `optimize=False` and a factor, it also
    runs under `jit`, `vmap` and `grad`. It warns, and `ok` is False, if the search stops short.

    Args:
        k: The prior covariance: a kernel, or a symmetric function of two points.
        x: Points, of shape (n, d) or (n,).
        y: One number for each.
        noise: Its standard deviation, or with a factor one for each point. By default it is fitted.
        mean: The prior mean, a constant. By default it is fitted.
        optimize: Whether to fit an amplitude that multiplies `k`, and the hyperparameters of the
            library's kernels in it. Each keeps its sign. The arrays of a function stay fixed.
        solver: "cholesky"; "cg", which never forms the Gram matrix; or "auto", which factorises up
            to 10,000 points if there is room.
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
    if is_traced(k, x, y, noise, mean) or is_staging() or _captures_tracer(k, points):
        if optimize or noise is None or solver == "cg":
            raise TypeError('A traced fit needs a `noise`, optimize=False, and no solver="cg".')
        rounded = tuple(map(may_be_rounded, (x, y, mean)))

        @standard_promotion()
        def traced() -> GaussianProcessFit:
            return _traced(_checked(k, points, y, noise, mean), rounded, dtype)

        # A derivative of the scope would work out the values a second time.
        return (traced() if has_x64() else in_float64_scope(traced))._replace(_columns=columns)
    options = bool(optimize), solver, limits, progress, throw, dtype
    fit = in_float64(lambda *given: _fit(_checked(*given), *options), k, points, y, noise, mean)
    return fit._replace(_columns=columns)


def _captures_tracer(k: Any, x: Any) -> bool:
    if not is_transforming():
        return False
    with jax.enable_x64(True):
        return is_staged(*prepare(k, x)[:2])


def _fit(
    inputs: Inputs,
    optimize: bool,
    solver: str,
    limits: Any,
    progress: ProgressOption,
    throw: bool | None,
    dtype: Any,
) -> GaussianProcessFit:
    kernel, x, y, noise, mean = inputs
    n, status, steps = len(x), Status.OK, 0
    fits = n <= _DIRECT_POINTS and _COPIES * n * n * x.dtype.itemsize < device_memory()
    direct = solver == "cholesky" or (solver == "auto" and fits)
    if direct:
        _require_room(n, _COPIES if optimize else 4)
    elif noise is not None and (noise.ndim or not float(noise) > 0):
        raise ValueError(
            'Without a factor, `noise` must be one positive number. Or pass solver="cholesky".'
        )
    try:
        with reporting(progress) as on_step:
            if optimize or noise is None:
                kernel, noise, status, steps = hyperparameters.choose(
                    inputs, optimize, direct, limits, on_step
                )
        found = _posterior(kernel, x, y, noise, mean, direct)
    except ConvergenceError as error:
        fail(error, throw)
        nan: Any = np.array(np.nan)
        status, noise = error.status, nan
        factor = np.full((n, n), np.nan) if direct else None
        found = exact.Posterior(nan, nan.repeat(n), nan, nan, factor)
    else:
        if status != Status.OK:
            cure = "Raise `max_steps`" if status == Status.MAX_STEPS else "Give a larger `noise`"
            message = f"The search for the hyperparameters did not converge in {steps} steps"
            fail(error_of(status, steps, f"{message} ({status.name}). {cure}."), throw, usable=True)
    counts = np.asarray(status, np.int32), np.asarray(steps, np.int32)
    inputs = inputs._replace(kernel=kernel, noise=noise)
    return GaussianProcessFit._of(inputs, found, *counts, dtype)


def _posterior(
    kernel: Any, x: Array, y: Array, noise: Any, mean: Any, direct: bool
) -> exact.Posterior:
    if direct:
        n, data = len(x), exact.Data.of(x, y, kernel, noise, mean)
        found, solved = _condition(kernel, data, data.along(noise), mean)
        factor = np.asarray(found.factor)[:n, :n]
        found = found._replace(coefficients=first_rows(found.coefficients, n), factor=factor)
    else:
        found = Operator(kernel, x, noise).condition(y, mean)[0]
        solved = np.isfinite(float(found.log_likelihood))
    if not solved:
        raise ConvergenceError(
            "The covariance of `y` is singular or indefinite, as with repeated points and no "
            "noise. Raise `noise`, or test the kernel with `check_psd`."
        )
    return found


def _require_room(n: int, copies: int) -> None:
    require_room("The Gram matrix", (n, n), np.float64, 'Pass solver="cg".', copies)


@compiled(static_argnums=(1, 2))
def _traced(inputs: Inputs, rounded: tuple[bool, ...], dtype: Any) -> GaussianProcessFit:
    """`rounded` says whether the transform may have rounded x, y and the mean."""
    kernel, x, y, noise, mean = inputs
    _require_room(len(x), 4)
    valid = kernel._in_domain() & jnp.all(noise >= 0)
    for array in jax.tree.leaves((x, y, noise, mean)):
        valid &= jnp.isfinite(array).all()
    valid &= resolves(kernel, x) if rounded[0] else True
    unit = jnp.maximum(jnp.std(y - y[0]), noise.min())
    valid &= keeps_spread(y, unit) if rounded[1] else True
    valid &= keeps_spread(mean[None], unit) if rounded[2] else True
    found, solved = _condition(kernel, exact.Data(x, y, np.int32(len(y))), noise, mean, valid)
    status = jnp.where(valid, jnp.where(solved, Status.OK, Status.STALLED), Status.INVALID_INPUT)
    return GaussianProcessFit._of(inputs, found, status.astype(np.int32), np.int32(0), dtype)


@compiled
def _condition(
    kernel: Any, data: exact.Data, noise: Array, mean: Any, valid: Any = True
) -> tuple[Any, Array]:
    """The posterior, which is NaN unless it could be solved for, and whether it could."""
    found = exact.condition(kernel, data, noise, mean)
    solved = valid & exact.is_solved(found, data)
    spoiled = jax.tree.map(lambda each: nan_unless(solved, each), found)
    return spoiled._replace(error=found.error), solved


def _checked(k: Any, x: Any, y: Any, noise: Any, mean: Any) -> Inputs:
    kernel, x, _ = prepare(k, as_wide_points(x))
    n, found = len(x), []
    for name, value, shapes in (
        ("y", y, [(n,)]),
        ("noise", noise, [(), (n,)]),
        ("mean", mean, [()]),
    ):
        if value is not None or name == "y":
            value = as_float(name, value, x.dtype, advice=None)
            if value.shape not in shapes:
                raise ValueError(
                    f"`{name}` must have shape {' or '.join(map(str, shapes))}, not {value.shape}."
                )
            require_finite(name, value)
        found.append(value)
    if noise is not None and not is_traced(found[1]):
        require("noise", np.asarray(found[1]) >= 0, "not be negative", found[1])
    return Inputs(kernel, x, *found)
