"""`fit_table`: the table nearest to a seed, in KL divergence, that has given margins."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import Array, as_float, float_dtype, is_traced, require
from expfam_jax._core.counts import as_limits
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._core.memory import aligned
from expfam_jax._core.outcome import FAILURES, Outcome, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree
from expfam_jax.maxent._table import conflicts
from expfam_jax.maxent._table.inputs import Given, read
from expfam_jax.maxent._table.margins import attainable
from expfam_jax.maxent._table.solver import Ending, solve_eagerly, solve_traced
from expfam_jax.optimize._drivers import OnStep


class TableFit(Pytree, Outcome):
    """A seed, scaled to its margins.

    Attributes:
        table: Of the seed's shape, and in its order. NaN unless `ok`. It is a JAX array if any
            input was, and else NumPy's, in float64.
        status: A `Status`, as an integer.
        steps: The sweeps over the margins, and any steps of Newton's method after them.
    """

    table: Array
    status: Array
    steps: Array


def fit_table(
    seed: Any,
    margins: Mapping[Any, Any],
    *,
    tolerance: float = 1e-9,
    max_steps: int = 500,
    progress: ProgressOption = False,
    throw: bool = True,
) -> TableFit:
    """Scale an array to given margins, keeping its zeros and its other interactions.

    An eager call works in float64. Under jit, vmap and grad it works in the dtype of its inputs,
    and has first and second derivatives in the seed and the margins. A change that would make the
    margins disagree counts as the nearest that does not, by Σ change² / entry. Zeros are fixed,
    and the derivative in one is zero.

    Args:
        seed: An array of any rank, or a DataFrame, with no negative cell.
        margins: From the axes that a margin keeps to its totals, whose axes are in the key's order.
            A key is a tuple of axes, or one axis; `()` is for the grand total. Margins may share
            axes. Where both the seed and a margin have labels, they are matched by those.
        tolerance: On the relative gap in each entry of each margin. In float32, rounding comes
            first.
        max_steps: Of the solver.
        progress: Report each step of an eager call on stderr, or to a function of (step, error).
        throw: If False, or under a transform, failure gives a `status` and NaN, and no error.

    Raises:
        InfeasibleError: No table has these margins and the seed's zeros. Its `constraints` are the
            keys of the margins in conflict.
        ConvergenceError: The solver stopped short of the tolerance.
        ValueError: An argument is malformed, whatever `throw` says.
    """
    limits = as_limits(tolerance, max_steps)
    with standard_promotion(), reporting(progress) as on_step:
        given, inputs = read(seed, margins), (seed, *margins.values())
        if is_traced(given.seed, given.margins, limits):
            return _traced(given, float_dtype(*inputs), *limits)
        try:
            table, end = _eager(given, float(tolerance), limits[1], on_step)
            status, steps = end.status, end.steps
        except FAILURES as failure:
            fail(failure, throw)
            table, status, steps = np.full(given.seed.shape, np.nan), failure.status, failure.steps
    fields = table, np.asarray(status, np.int32), np.asarray(steps, np.int32)
    if any(isinstance(value, jax.Array) for value in inputs):
        fields = jax.device_put((table.astype(float_dtype(*inputs), copy=False), *fields[1:]))
    return TableFit(*fields)


def _traced(given: Given, dtype: np.dtype, tolerance: Any, max_steps: Any) -> TableFit:
    names = "seed", *(f"margins[{key!r}]" for key in given.keys)
    arrays = dict(zip(names, (given.seed, *given.margins), strict=True))
    for name, array in arrays.items():
        if not is_traced(array) and array.dtype.itemsize > dtype.itemsize:
            kept = (array == 0) | (array >= np.finfo(dtype).tiny)
            cure = "Set such entries to zero, or turn on jax_enable_x64 to keep them."
            require(name, kept, f"not vanish in {dtype}", array, cure)
    seed, *margins = (as_float(name, array, dtype, advice=None) for name, array in arrays.items())
    eps = max(given.eps, float(np.finfo(dtype).eps))
    return TableFit(*solve_traced(seed, tuple(margins), tolerance, max_steps, eps=eps))


def _eager(
    given: Given, tolerance: float, max_steps: int, on_step: OnStep
) -> tuple[np.ndarray, Ending]:
    eps, given = given.eps, given._replace(margins=tuple(map(_copied, given.margins)))
    conflicts.require_agreement(given, tolerance, eps)
    limits = float(attainable(given.margins, tolerance, eps)), max_steps
    table, end = solve_eagerly(_copied(given.seed), given.margins, *limits, on_step)

    def disprove(places: list[int]) -> np.ndarray | None:
        _, end = solve_eagerly(
            _copied(given.seed), tuple(given.margins[m] for m in places), *limits
        )
        return end.proof

    if end.proof is not None:
        raise conflicts.explain(given, end.proof, disprove)
    if end.status != Status.OK:
        raise ConvergenceError(
            f"After {end.steps} steps, an entry of a margin may still be off by {end.gap:.1e} of "
            f"its target. Raise {'`max_steps` or ' * (end.status == Status.MAX_STEPS)}`tolerance`.",
            status=end.status,
            steps=end.steps,
        )
    return table, end


def _copied(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape, np.float64)
    copy[...] = array
    return copy
