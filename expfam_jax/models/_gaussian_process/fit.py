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
    is_staging,
    is_traced,
    require,
    require_finite,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_limits
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless, warn
from expfam_jax._core.labels import columns_of, require_same_rows
from expfam_jax._core.memory import device_memory, require_room
from expfam_jax._core.padding import first_rows, own_rows
from expfam_jax._core.progress import reporting
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import in_float64
from expfam_jax.kernels._kernel import as_kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import corner
from expfam_jax.models._gaussian_process import exact, hyperparameters
from expfam_jax.models._gaussian_process.matrix_free import Operator
from expfam_jax.models._gaussian_process.result import GaussianProcessFit
from expfam_jax.models._shared.checks import require_choice
from expfam_jax.models._shared.expansion import is_staged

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
    progress: bool | Callable[[int, float], Any] = False,
) -> GaussianProcessFit:
    """Regress y on a function with a Gaussian-process prior, plus independent normal noise.

    An eager fit is in float64. With a `noise`, `optimize=False` and a factor, it also works under
    `jit`, `vmap` and `grad`. It warns, and `ok` is False, if the search does not converge.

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

    Raises:
        ValueError: An argument is misshapen, not finite or out of range.
        ConvergenceError: The covariance of y is singular or indefinite. Traced, that gives NaN.
    """
    require_same_rows(x=x, y=y, noise=noise)
    require_choice("solver", solver, ("auto", "cholesky", "cg"))
    k, columns = as_kernel(k), columns_of(x)
    options: Any = bool(optimize), solver, as_limits(tolerance, max_steps), progress
    if is_traced(k, x, y, noise, mean) or is_staging():
        return _fit(k, x, y, noise, mean, *options)._replace(_columns=columns)
    k._check_labels(columns)
    points = x if isinstance(x, Pytree) else np.array(as_numbers("x", x), float)
    fit = in_float64(lambda *given: _fit(*given, *options), k, points, y, noise, mean)
    if not is_traced(fit) and not fit.ok:
        warn(
            f"The search for the hyperparameters did not converge in {fit.steps} steps "
            f"({Status(int(fit.status)).name}). "
            + (
                "Raise `max_steps`." if fit.status == Status.MAX_STEPS else "Give a larger `noise`."
            ),
            RuntimeWarning,
        )
    return fit._replace(_columns=columns)


def _fit(
    k: Any,
    x: Any,
    y: Any,
    noise: Any,
    mean: Any,
    optimize: bool,
    solver: str,
    limits: Any,
    progress: Any,
) -> GaussianProcessFit:
    kernel, x, _ = prepare(k, x)
    n, (y, noise, mean) = len(x), _checked(x, y, noise, mean)
    staged = is_staged(kernel, x, y, noise, mean)
    fits = n <= _DIRECT_POINTS and _COPIES * n * n * x.dtype.itemsize < device_memory()
    direct = solver == "cholesky" or (solver == "auto" and (fits or staged))
    if staged and (optimize or noise is None or not direct):
        raise TypeError('A traced fit needs a `noise`, optimize=False, and no solver="cg".')
    if direct:
        require_room(
            "The Gram matrix", (n, n), x.dtype, 'Pass solver="cg".', _COPIES if optimize else 4
        )
    elif noise is not None and (noise.ndim or not float(noise) > 0):
        raise ValueError(
            'Without a factor, `noise` must be one positive number. Or pass solver="cholesky".'
        )
    status, steps = Status.OK, 0
    if optimize or noise is None:
        values = np.asarray(y)
        spread = float(
            values.std() if mean is None else np.mean((values - float(mean)) ** 2) ** 0.5
        )
        if not spread > 0:
            raise ValueError(
                "`y` is constant, so nothing can be fitted. Give `noise` and optimize=False."
            )
        unpack = hyperparameters.Unpack.of(kernel, x, spread, noise, optimize)
        with reporting(progress) as on_step:
            u, status, steps = hyperparameters.choose(unpack, x, y, mean, direct, limits, on_step)
        kernel, noise = unpack(u)
    if direct:
        data = exact.Data.of(x, y, kernel, noise, mean)
        found, solved = _condition(kernel, data, data.along(noise), mean)
        factor = found.factor if len(data.y) == n else corner(found.factor, n, n)
        found = found._replace(coefficients=first_rows(found.coefficients, n), factor=factor)
    else:
        found = Operator(kernel, x, noise).condition(y, mean)[0]
        solved = np.isfinite(float(found.log_likelihood))
    if not is_traced(solved) and not solved:
        raise ConvergenceError(
            "The covariance of `y` is singular or indefinite, as with repeated points and no "
            "noise. Raise `noise`, or test the kernel with `check_psd`."
        )
    ended = jnp.where(solved, status, Status.STALLED) if is_traced(solved) else np.asarray(status)
    mean, coefficients, value, error, factor = found
    counts: tuple[Any, Any] = ended.astype(np.int32), np.asarray(steps, np.int32)
    rest = value, error, *counts, factor
    return GaussianProcessFit(
        kernel, noise, mean, x, coefficients, *rest, "cholesky" if direct else "cg"
    )


@compiled
def _condition(kernel: Any, data: exact.Data, noise: Array, mean: Any) -> tuple[Any, Array]:
    """The posterior, which is NaN unless it could be solved for, and whether it could."""
    found, kept = exact.condition(kernel, data, noise, mean), own_rows(len(data.y), data.count)
    pivots = jnp.diagonal(found.factor) ** 2
    least, most = pivots.min(where=kept, initial=np.inf), pivots.max(where=kept, initial=0)
    solved = jnp.isfinite(found.log_likelihood) & jnp.all(noise >= 0)
    solved &= least > 1000 * jnp.finfo(pivots.dtype).eps * most  # a smaller one is mostly rounding
    spoiled = jax.tree.map(lambda each: nan_unless(solved, each), found)
    return spoiled._replace(error=found.error), solved


def _checked(x: Array, y: Any, noise: Any, mean: Any) -> list[Any]:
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
    return found
