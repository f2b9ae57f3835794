"""Support vector regression: the classifier's dual, with each point once on either side."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_jax, as_numbers, require_finite
from expfam_jax._core.labels import require_same_rows
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.rounding import computes_as_given, fits_as_given
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import diagonal as diagonal_of
from expfam_jax.models._shared import gram_rows
from expfam_jax.models._shared.checks import require_concrete, require_positive
from expfam_jax.models._shared.supported import Supported
from expfam_jax.models._svm.fit import costs, svm_failure
from expfam_jax.models._svm.smo import WORKING_SET, solve_dual


class SVRFit(Supported):
    """The function f(z) = Σᵢ k(z, support_vectors[i]) · coefficients[i] + intercept.

    Attributes:
        kernel: The kernel.
        support: The rows of the training points that lie on or outside the tube.
        support_vectors: Those points.
        coefficients: One for each.
        intercept: The bias.
        duality_gap: The primal objective less the dual, which bounds the error of both.
        steps: Of SMO.
        status: `Status.OK`, or else `MAX_STEPS` or `STALLED`.
    """

    support: Any
    support_vectors: Any
    coefficients: Any
    intercept: Any
    duality_gap: Any
    steps: Any
    status: Any

    @computes_as_given
    def predict(self, x: Any) -> Array:
        """f at each row of `x`."""
        return as_jax(self._sums(x))


@fits_as_given
def svr(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    C: float = 1.0,
    epsilon: float = 0.1,
    weights: Any = None,
    tolerance: float = 1e-3,
    max_steps: int | None = None,
    cache_size: float = 200,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> SVRFit:
    """Minimise ‖f‖²/2 + C Σᵢ weights[i] · max(|y[i] − f(x[i])| − epsilon, 0).

    `epsilon` is in the units of y. So is `tolerance`, but it is a share of the spread of y if that
    is below 1. The other arguments, and what happens without convergence, are as for `svm`.
    """
    require_concrete("svr", k, x, y, C, epsilon, weights, tolerance)
    require_same_rows(x=x, y=y, weights=weights)
    kernel, points, _ = prepare(k, x)
    cost = costs(C, weights, np.ones(len(points)), points.dtype)
    options = epsilon, tolerance, max_steps, cache_size, progress
    model = fit_svr(kernel, np.asarray(points), y, cost, *options)
    return model._concluded(x, svm_failure(model, "max_steps"), throw)


def fit_svr(
    kernel: Kernel,
    x: np.ndarray,
    y: Any,
    cost: np.ndarray,
    epsilon: float,
    tolerance: float,
    max_steps: int | None,
    cache_size: float,
    progress: ProgressOption,
) -> SVRFit:
    """`svr` for checked points, with NumPy arrays in the result and no warning."""
    y = np.asarray(as_numbers("y", y), float)
    if y.shape != (len(x),):
        raise ValueError(
            f"`y` must have one number for each point, shape ({len(x)},), but has {y.shape}."
        )
    require_finite("y", y)
    if np.ndim(epsilon) or not 0 <= epsilon < np.inf:
        raise ValueError(f"`epsilon` must be a finite number of at least 0, but it is {epsilon!r}.")
    require_positive("tolerance", tolerance)
    require_positive("cache_size", cache_size)
    max_steps = max(10**6, 400 * len(x)) if max_steps is None else max_steps
    require_positive("max_steps", max_steps, whole=True)
    rows = np.flatnonzero(cost > 0)
    x, centre, n = x[rows], np.median(y[rows]), len(rows)
    tolerance *= min(y[rows].std() or 1, 1)
    gram: Any = gram_rows.Streamed(kernel, x, gram_rows.room_for(n), WORKING_SET)
    if gram_rows.fits(x, cache_size):
        gram = gram_rows.Stored(gram_rows.whole_gram(kernel, x))
    diagonal, sides = np.tile(diagonal_of(kernel, x), 2), np.repeat([1.0, -1.0], n)
    targets, limits = np.tile(y[rows] - centre, 2) - epsilon * sides, (float(tolerance), max_steps)
    with Progress("SVR", progress) as line:
        dual = solve_dual(
            _Twice(gram, n), sides, np.tile(cost[rows], 2), diagonal, *limits, line.step, targets
        )
    coefficients = dual.beta.reshape(2, n).sum(axis=0)
    used = coefficients != 0
    used[0] |= not used.any()  # all points may lie in the tube, and a model needs one
    numbers = (np.asarray(a, x.dtype) for a in (coefficients[used], centre + dual.bias, dual.gap))
    coefficients, intercept, gap = numbers
    counts = np.int32(dual.steps), np.int32(dual.status)
    return SVRFit(
        kernel, rows[used].astype(np.int32), x[used], coefficients, intercept, gap, *counts
    )


class _Twice:
    """The Gram matrix of the points followed by the same points again."""

    def __init__(self, gram: Any, count: int) -> None:
        self._gram, self._count = gram, count

    def block(self, rows: np.ndarray) -> np.ndarray:
        distinct, place = np.unique(rows % self._count, return_inverse=True)
        return self._gram.block(distinct)[np.ix_(place, place)]

    def product(self, columns: np.ndarray, v: np.ndarray) -> np.ndarray:
        return np.tile(self._gram.product(columns % self._count, v), 2)
