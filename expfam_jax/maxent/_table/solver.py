"""Sweeps, and then Newton's method if they are slow: from Python, or within a program."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Scalar
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64, sent
from expfam_jax._core.errors import Status, nan_unless
from expfam_jax.maxent._table.derivatives import as_function_of
from expfam_jax.maxent._table.margins import Margins, allowed_gap, attainable, shared_sums
from expfam_jax.maxent._table.newton import finish, has_status
from expfam_jax.maxent._table.sweeps import Sweeps, sweeps
from expfam_jax.optimize._drivers import Eager, OnStep, Traced
from expfam_jax.optimize._stopping import RUNNING

# A call reads about so many cells, and then gives Ctrl-C its chance.
_CELLS_PER_CALL = 2**29


class Ending(NamedTuple):
    status: Status
    steps: int
    gap: float
    proof: np.ndarray | None = None
    """If INFEASIBLE, multipliers along which the dual falls without end."""


def solve_eagerly(
    seed: np.ndarray, margins: Margins, tolerance: float, max_steps: int, on_step: OnStep = None
) -> tuple[np.ndarray, Ending]:
    """In float64. If the status is OK, the table has been written over the seed."""
    turn = 1 if on_step else _CELLS_PER_CALL // (seed.size * len(margins)) + 1
    problem, state, limits = sent((seed, margins)), Sweeps.start(margins), (tolerance, max_steps)
    with in_float64():
        while has_status(state):
            state = sweeps(*problem, state, *limits, turn)
            if on_step is not None:
                on_step(state.gap)
        if has_status(state, Status.STALLED):
            table, end = finish(Eager(on_step), *problem, state, *limits)
            if has_status(end, Status.OK):
                seed[...] = table
            proof = np.asarray(end.multipliers) if has_status(end, Status.INFEASIBLE) else None
            return seed, _ending(end, proof)
        if has_status(state, Status.OK):
            for factor in state.factors:
                seed *= np.asarray(factor)
        return seed, _ending(state, None)


def _ending(state: Any, proof: np.ndarray | None) -> Ending:
    return Ending(Status(state.status.item()), state.steps.item(), state.gap.item(), proof)


@compiled(static_argnames="eps")
def solve_traced(
    seed: jax.Array, margins: Margins, tolerance: Scalar, max_steps: Scalar, eps: float
) -> tuple[jax.Array, Array, Array]:
    """The table, the status and the steps. `eps` is the rounding of the margins."""
    given = seed, margins
    seed, margins, tolerance = jax.lax.stop_gradient((*given, tolerance))
    status: Any = RUNNING
    for *_, gaps in shared_sums(margins):
        agree = gaps.max() <= allowed_gap(margins, tolerance, eps)
        status = jnp.where(agree, status, Status.INFEASIBLE)
    for array in (seed, *margins):
        status = jnp.where(jnp.all((array >= 0) & (array < jnp.inf)), status, Status.INVALID_INPUT)
    limits = attainable(margins, tolerance, eps), max_steps
    state = Sweeps.start(margins)._replace(status=status.astype(np.int32))
    state = sweeps(seed, margins, state, *limits, max_steps)

    def by_newton() -> tuple[Array, Array, Array]:
        table, end = finish(Traced(), seed, margins, state, *limits)
        return table, end.status, end.steps

    def as_swept() -> tuple[Array, Array, Array]:
        return math.prod(state.factors, start=seed), state.status, state.steps

    table, status, steps = jax.lax.cond(state.status == Status.STALLED, by_newton, as_swept)
    return as_function_of(*given, nan_unless(status == Status.OK, table)), status, steps
