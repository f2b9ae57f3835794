"""optax's zoom line search, for a traced objective and for one that Python evaluates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from expfam_jax._core.namespace import Array, dot, namespace

_MAX_TRIALS = 40
# Wolfe's conditions: the share of the predicted decrease to reach, and of the slope to allow.
_DECREASE, _SLOPE = 1e-4, 0.9
_PERFECT = -1e300


class Found(NamedTuple):
    length: Array
    value: Array
    grad: Array


def search(
    fn: Callable[[Array], Array],
    x: Array,
    direction: Array,
    value: Array,
    grad: Array,
    noise: Array,
) -> Found:
    """Find a step along `direction`, allowing `noise` for the rounding of the value.

    For a NumPy x, `fn` returns its gradient beside its value.
    """
    if namespace(x) is np:
        return _on_host(fn, x, direction, value, grad, noise)
    zoom = optax.scale_by_zoom_linesearch(
        _MAX_TRIALS,
        max_learning_rate=1024.0,
        tol=noise,
        slope_rtol=_DECREASE,
        curv_rtol=_SLOPE,
        initial_guess_strategy="one",
    )
    _, end = zoom.update(
        direction, zoom.init(x), x, value=value, grad=grad, value_fn=in_dtype(fn, x.dtype)
    )
    return Found(end.learning_rate, end.value, end.grad)


def in_dtype(fn: Callable[[Array], Array], dtype: np.dtype) -> Callable[[Array], Array]:
    """With x64 on, optax's step sizes would promote a float32 objective to float64."""
    return lambda x: fn(x.astype(dtype))


def with_gradient(value_and_grad: Callable[[Array], tuple[Array, Array]]) -> Callable[..., Array]:
    """Present a pass that yields value and gradient together as a differentiable function."""
    fn = jax.custom_jvp(lambda x: value_and_grad(x)[0])

    @fn.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, grad = value_and_grad(*primals)
        return value, dot(grad, *tangents)

    return fn


def _on_host(
    fn: Callable[[Array], Array],
    x: Array,
    direction: Array,
    value: Array,
    grad: Array,
    noise: Array,
) -> Found:
    """Compiled code cannot reach host data, so the search is replayed against a table of trials.

    A trial missing from the table is reported as perfect, which ends the search there. The host
    then evaluates it, and runs the search again. The compiled part sees only scalars, so it is the
    same for every problem, and is not needed at all while unit steps pass.
    """
    slope, found = grad @ direction, {0.0: Found(np.float64(0), value, grad)}
    table = np.full((_MAX_TRIALS + 1, 3), np.inf)
    table[0], length = (0, value, slope), 1.0
    for row in table[1:]:
        trial = found[length] = Found(np.float64(length), *fn(x + length * direction))
        row[:] = length, trial.value, trial.grad @ direction
        decreased = trial.value - value <= _DECREASE * length * slope + noise
        if length == 1 and decreased and abs(row[2]) <= _SLOPE * abs(slope) + noise:
            break
        with jax.enable_x64(True), jax.core.eval_context():
            length = float(_replay(table, noise))
        if length in found:
            break
    return found.get(length, found[0.0])


@jax.jit
def _replay(table: jax.Array, noise: jax.Array) -> jax.Array:
    def look_up(length: jax.Array) -> tuple[jax.Array, jax.Array]:
        known = table[:, 0] == length
        row = jnp.where(known.any(), table[known.argmax()], jnp.array([0, _PERFECT, 0]))
        return row[1], row[2:]

    start, direction = jnp.zeros(1), jnp.ones(1)
    return search(with_gradient(look_up), start, direction, table[0, 1], table[0, 2:], noise).length
