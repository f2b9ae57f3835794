"""A start for many rows from a sample of them, which saves their first passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import Array, Flag, Scalar
from expfam_jax._core.errors import Status
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.objective import Objective
from expfam_jax.optimize._loop import Guess
from expfam_jax.optimize._stopping import Stopping

# Rows with fewer entries are not worth a sample, and a sample need have no more than these.
_LEAST_ENTRIES, _MOST_ENTRIES = 2**19, 3_000_000
# Rows for each column: the fewest that give a start, and that give a Hessian worth recycling.
_FOR_START, _FOR_HESSIAN = 60, 150


class Sample(NamedTuple):
    rows: Rows
    places: np.ndarray


def pilot_of(rows: Rows, *, factors: bool = False) -> Sample | None:
    """Unless the rows are dense, it is only for a solver that can do without rare `factors`."""
    k = rows.columns
    if rows.whole or not (rows.dense or factors) or rows.count * k <= _LEAST_ENTRIES:
        return None
    size = min(rows.count // 5, 500 * k, max(_MOST_ENTRIES // k, _FOR_START * k))
    size = size if rows.dense else min(rows.count // 10, 200 * k)
    return _sample(rows, size) if size >= _FOR_START * k else None


def guess_from(
    pilot: Sample,
    objective: Objective,
    inflate: Callable[..., Any],
    x: Array,
    floor: Scalar,
    wanted: Flag | bool = True,
) -> Guess:
    """Solve roughly on the pilot, and if the rows are many take the Hessian there from a sample.

    `inflate(data, times)` makes some rows' data stand for so many times as many.
    """
    rows, identity = objective.rows, np.eye(x.size, dtype=x.dtype)
    size = min(rows.count // 5, 1000 * rows.columns)
    estimates = size >= _FOR_HESSIAN * rows.columns

    def on(sample: Sample) -> Objective:
        data = jax.tree.map(lambda a: a[sample.places], objective.data)
        data = inflate(data, rows.count / sample.rows.count)
        return Objective(sample.rows, objective.terms, data, False)

    def solve() -> Guess:
        own_error = (rows.columns / pilot.rows.count) ** 0.5  # of the sample's answer
        stopping = Stopping(tolerance=own_error / 2, floor=floor, max_steps=15)
        found = on(pilot).minimize(x, stopping, 0.95, Guess(x, identity, np.True_))
        hessian = on(_sample(rows, size))(found.x, True).hessian if estimates else None
        return Guess(found.x, hessian, found.status == Status.OK)

    unused = Guess(x, identity if estimates else None, np.False_)
    return rows.branch(wanted & (objective.projected ^ True), solve, lambda: unused)


def _sample(rows: Rows, size: int) -> Sample:
    """One row from each equal slice. The seed is fixed: a call always gives the same answer."""
    marks = np.arange(size) + np.random.default_rng(0).random(size)
    places = np.minimum((marks * (rows.count / size)).astype(np.intp), rows.count - 1)
    return Sample(rows.take(places), places)
