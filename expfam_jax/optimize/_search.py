"""optax's zoom line search, for a traced objective and for one that Python evaluates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from expfam_jax._core.namespace import Array, dot, host_float64, loop, namespace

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
    xp, slope = namespace(x), dot(grad, direction)
    evaluate = fn if xp is np else jax.value_and_grad(fn)
    unit = Found(xp.ones((), x.dtype), *evaluate(x + direction))
    decreased = unit.value - value <= _DECREASE * slope + noise
    passed = decreased & (xp.abs(dot(unit.grad, direction)) <= _SLOPE * xp.abs(slope) + noise)

    def further(carry: tuple[Array, Found]) -> tuple[Array, Found]:
        if xp is np:
            return True, _replayed_zoom(fn, x, direction, Found(0.0, value, grad), unit, noise)
        # The length is 1. Without it XLA hoists the search out of the loop, and always runs it.
        return jnp.ones((), bool), _zoom(fn, x, carry[1].length * direction, value, grad, noise)

    # The unit step nearly always passes. Unlike a branch, a loop is skipped under vmap too.
    return loop(xp, lambda carry: xp.logical_not(carry[0]), further, (passed, unit))[1]


def _zoom(
    fn: Callable[[Array], Array],
    x: Array,
    direction: Array,
    value: Array,
    grad: Array,
    noise: Array,
) -> Found:
    zoom = optax.scale_by_zoom_linesearch(
        _MAX_TRIALS,
        max_learning_rate=1024.0,
        tol=noise,
        slope_rtol=_DECREASE,
        curv_rtol=_SLOPE,
        initial_guess_strategy="one",
    )
    options = {"value": value, "grad": grad, "value_fn": in_dtype(fn, x.dtype)}
    _, end = zoom.update(direction, zoom.init(x), x, **options)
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


def _replayed_zoom(
    fn: Callable[[Array], Array],
    x: Array,
    direction: Array,
    start: Found,
    unit: Found,
    noise: Array,
) -> Found:
    """Compiled code cannot reach host data, so the search is replayed against a table of trials.

    A trial missing from the table is reported as perfect, which ends the search there. The host
    then evaluates it, and runs the search again. The compiled part sees only scalars, so it is the
    same for every problem.
    """
    found, table = {0.0: start, 1.0: unit}, np.full((_MAX_TRIALS + 2, 3), np.inf)
    while len(found) <= len(table):
        table[: len(found)] = [(t, f.value, f.grad @ direction) for t, f in found.items()]
        with host_float64():
            length = float(_replay(table, np.float64(noise)))
        if length in found:
            return found[length]
        found[length] = Found(length, *fn(x + length * direction))
    return start


@jax.jit
def _replay(table: jax.Array, noise: jax.Array) -> jax.Array:
    def look_up(length: jax.Array) -> tuple[jax.Array, jax.Array]:
        known = table[:, 0] == length
        row = jnp.where(known.any(), table[known.argmax()], jnp.array([0, _PERFECT, 0]))
        return row[1], row[2:]

    start, direction = jnp.zeros(1), jnp.ones(1)
    return _zoom(with_gradient(look_up), start, direction, table[0, 1], table[0, 2:], noise).length
