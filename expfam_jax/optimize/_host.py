"""The host driver: the same step, for an objective that Python evaluates.

A line search calls its objective from inside compiled code, where host data cannot be reached.
So the step runs against a table of the points evaluated so far. A point missing from the table
is reported as perfect, which ends the search there; the host then evaluates it and replays the
step. The compiled code never sees the data, so it depends on the number of unknowns alone.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax.optimize import _loop
from expfam_jax.optimize._loop import RUNNING, State, Stopping
from expfam_jax.optimize._newton import MAX_TRIALS, newton

_UNKNOWN = -1e300


class Objective(Protocol):
    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]: ...

    def hessian(self, x: np.ndarray) -> np.ndarray: ...


class HostMinimum(NamedTuple):
    x: np.ndarray
    status: Status
    steps: int
    whitener: np.ndarray


def minimize_on_host(
    objective: Objective,
    init: np.ndarray,
    stopping: Stopping,
    *,
    reuse: float = 0.0,
    on_step: Callable[[float], None] | None = None,
) -> HostMinimum:
    """Minimise in float64 with `newton(reuse=reuse)`; `on_step` hears each step's error."""
    k = len(init)
    size = _padded_size(k)

    def pad(vector: np.ndarray | float) -> np.ndarray:
        padded = np.zeros(size)
        padded[:k] = vector
        return padded

    value, grad = objective.value_and_grad(init)
    stopping = stopping._replace(gradient_noise=pad(stopping.gradient_noise))
    hessian, x, refresh = np.zeros((size, size)), init, True
    with jax.enable_x64(True), jax.core.eval_context():
        state, rule = _start(pad(init), float(value), pad(grad), jax.tree.map(np.array, stopping))
        status, steps = int(state.status), 0
        while status == RUNNING:
            if refresh:
                hessian = np.zeros((size, size))
                hessian[:k, :k] = objective.hessian(x)
            table = np.full((MAX_TRIALS + 1, 2 * size + 1), np.inf)  # point, gradient, value
            for row in table:
                trial, report = _replay(state, rule, hessian, table, float(reuse))
                *_, value, error, refresh, status = report = np.asarray(report)
                x = report[:k]
                if value != _UNKNOWN:
                    break
                value, grad = objective.value_and_grad(x)
                row[:k], row[k:-1], row[size : size + k], row[-1] = x, 0, grad, value
            state, steps = trial, steps + 1
            if on_step is not None:
                on_step(error)
        whitener = np.asarray(state.whitener)[:k, :k]
    return HostMinimum(np.array(x), Status(int(status)), steps, whitener)


def _padded_size(k: int) -> int:
    """Round up, so that most problems share one compiled step."""
    return 64 * max(1, -(-k // 64))


@jax.jit
def _start(
    x: jax.Array, value: jax.Array, grad: jax.Array, stopping: Stopping
) -> tuple[State, Stopping]:
    state = _loop.start(x, value, grad, newton())
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), (state, stopping))


@jax.jit
def _replay(
    state: State, stopping: Stopping, hessian: jax.Array, table: jax.Array, reuse: jax.Array
) -> tuple[State, jax.Array]:
    size = state.x.size

    def look_up(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The search and the update may round x + t·d differently.
        slack = 4 * jnp.finfo(x.dtype).eps * (jnp.abs(x) + jnp.abs(state.x))
        gap = jnp.max(jnp.abs(table[:, :size] - x) - slack, axis=1)
        row, known = table[jnp.argmin(gap)], jnp.min(gap) <= 0
        value = jnp.where(jnp.all(jnp.isfinite(x)), _UNKNOWN, jnp.inf)
        return jnp.where(known, row[-1], value), jnp.where(known, row[size:-1], 0)

    fn = _loop.with_gradient(look_up)
    new = _loop.step(state, fn, lambda _: hessian, stopping, newton(reuse=reuse))
    flags = [new.value, new.error, new.optimizer.refresh, new.status]
    return new, jnp.concatenate([new.x, jnp.array(flags, new.x.dtype)])
