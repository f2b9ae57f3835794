"""Newton's method, for where sweeps are slow: on or near the boundary, and beyond it.

It works on the logs of the cells' shares. Each round adds its multipliers to these and starts
again from zero, since multipliers that run off to infinity would lose their digits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Scalar, dot, on_host
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._core.padding import padded_size
from expfam_jax.maxent._table.margins import Margins, axes_outside, joined, spread, sums_of
from expfam_jax.maxent._table.sweeps import Sweeps
from expfam_jax.optimize._drivers import Driver
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation, Products
from expfam_jax.optimize._stopping import RUNNING, Stopping

# The steps of a round, and how many rounds may end early with nothing gained.
_ROUND, _STALLS = 25, 6


class Rounds(NamedTuple):
    logs: Any
    """Before the multipliers are added."""
    multipliers: Any
    """Those of the last round. If the status is INFEASIBLE, they prove it."""
    gap: Any
    steps: Any
    stalls: Any
    status: Any


def finish(
    driver: Driver, seed: Array, margins: Margins, swept: Sweeps, tolerance: Scalar, max_steps: Any
) -> tuple[Array, Rounds]:
    """The table, and how the rounds ended."""
    size = padded_size(sum(margin.size for margin in margins))
    zero = np.zeros(size, seed.dtype)
    shares, noise, state = _begin(seed, margins, swept, zero)

    def run_round(state: Rounds) -> Rounds:
        logs, steps = _rebased(shares, state, max_steps)

        def objective(x: Any, _: bool) -> Evaluation:
            table, diagonal, found = _evaluate(logs, shares, x, tolerance)
            products = Products(lambda v: _product(table, shares, diagonal, v), diagonal)
            return found._replace(hessian=lambda: products)

        stopping = Stopping(0.0, gradient_noise=noise, max_steps=steps)
        found = minimize(driver, objective, zero, stopping, matrix_free=True)
        return _judged(state, logs, found.x, found.steps, *found.aux, max_steps)

    state = driver.loop(has_status, run_round, state)
    return _table(margins, state), state


def has_status(state: Sweeps | Rounds, status: int = RUNNING) -> Any:
    return on_host(lambda own: own == status, state.status)


@compiled
def _begin(
    seed: jax.Array, margins: Margins, swept: Sweeps, zero: jax.Array
) -> tuple[Margins, jax.Array, Rounds]:
    """The margins as shares, the rounding of the gradient, and the first state."""
    total = margins[0].sum()
    shares = tuple(margin / total for margin in margins)
    logs = jnp.log(seed) + sum(map(jnp.log, swept.factors))
    empty = jnp.any((sums_of(logs > -jnp.inf, margins) == 0) & (joined(margins) > 0))
    status = jnp.where(empty, Status.INFEASIBLE, RUNNING)
    status = jnp.where(swept.status == Status.STALLED, status, swept.status).astype(np.int32)
    state = Rounds(logs, zero, swept.gap, swept.steps, jnp.int32(0), status)
    return shares, 16 * jnp.finfo(seed.dtype).eps * _padded(joined(shares), zero), state


@compiled
def _rebased(shares: Margins, state: Rounds, max_steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With one sweep, which mends entries too small for Newton's method to notice."""
    logs = state.logs + spread(state.multipliers, shares)
    for share in shares:
        sums = jax.nn.logsumexp(logs, axes_outside(share.shape), keepdims=True)
        logs += jnp.where(share > 0, jnp.log(share) - sums, 0)
    return logs, jnp.minimum(_ROUND, max_steps - state.steps)


@compiled
def _evaluate(
    logs: jax.Array, shares: Margins, x: jax.Array, tolerance: jax.Array
) -> tuple[jax.Array, jax.Array, Evaluation]:
    scores, targets = spread(x, shares), _padded(joined(shares), x)
    table = jnp.exp(logs + scores)
    sums = _padded(sums_of(table, shares), x)
    gap = jnp.max(abs(sums - targets) / jnp.where(targets > 0, targets, 1))
    # Any table with these margins has a mean score of targetsᵀx. It cannot be more than if each
    # entry of the first margin lay wholly in its best cell.
    first, mean = shares[0], dot(targets, x)
    best = jnp.where(logs > -jnp.inf, scores, -jnp.inf).max(
        axes_outside(first.shape), keepdims=True
    )
    most = jnp.sum(jnp.where(first > 0, first * best, 0))
    proved = mean - most > tolerance / 4 * dot(targets, abs(x))
    status = jnp.where(gap <= tolerance, Status.OK, jnp.where(proved, Status.INFEASIBLE, RUNNING))
    # Once that is decided, a low value with a gradient of zero ends the search.
    value = jnp.where(status == RUNNING, table.sum() - mean, -(jnp.finfo(x.dtype).max ** 0.5))
    grad = jnp.where(status == RUNNING, sums - targets, 0)
    return table, sums + (targets == 0), Evaluation(value, grad, aux=(gap, status))


@compiled
def _product(table: jax.Array, shares: Margins, diagonal: jax.Array, v: jax.Array) -> jax.Array:
    """Shared totals make the Hessian singular, and a ridge keeps rounding from making it worse."""
    ridge = 8 * jnp.finfo(v.dtype).eps * diagonal
    return _padded(sums_of(table * spread(v, shares), shares), v) + ridge * v


@compiled
def _judged(
    state: Rounds, logs: Array, x: Array, taken: Any, gap: Array, verdict: Array, max_steps: Any
) -> Rounds:
    steps, stalls = (
        state.steps + taken,
        state.stalls + ((taken < _ROUND) & ~(gap < 0.9 * state.gap)),
    )
    status = jnp.where(stalls < _STALLS, RUNNING, Status.STALLED)
    status = jnp.where(steps < max_steps, status, Status.MAX_STEPS)
    status = jnp.where(verdict == RUNNING, status, verdict)
    return Rounds(logs, x, gap, steps, stalls, status.astype(np.int32))


@compiled
def _table(margins: Margins, state: Rounds) -> jax.Array:
    return margins[0].sum() * jnp.exp(state.logs + spread(state.multipliers, margins))


def _padded(vector: jax.Array, like: jax.Array) -> jax.Array:
    """With entries that never move, so that tables of many shapes share the solver's programs."""
    return jnp.pad(vector, (0, len(like) - len(vector)))
