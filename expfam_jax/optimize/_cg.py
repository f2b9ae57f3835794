"""Preconditioned conjugate gradients, for a matrix that is known only by its products."""

from collections.abc import Callable
from typing import NamedTuple

from expfam_jax._core.arrays import Array
from expfam_jax.optimize._drivers import Driver

_MAX_STEPS = 500


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    square: Array
    """Of the residual, preconditioned."""
    steps: Array


def conjugate_gradients(
    driver: Driver, product: Callable[[Array], Array], rhs: Array, diagonal: Array, share: Array
) -> tuple[Array, Array]:
    """Solve until the residual is down to this `share`. Also return whether it got there."""

    def advance(state: _State) -> _State:
        image = product(state.direction)
        curvature = (state.direction * image).sum()
        if_flat = state._replace(steps=state.steps + _MAX_STEPS)

        def move() -> _State:
            length = state.square / curvature
            residual = state.residual - length * image
            square = (residual**2 / diagonal).sum()
            direction = residual / diagonal + square / state.square * state.direction
            x = state.x + length * state.direction
            return _State(x, residual, direction, square, state.steps + 1)

        return driver.branch(curvature > 0, move, lambda: if_flat)

    start = _State(0 * rhs, rhs, rhs / diagonal, (rhs**2 / diagonal).sum(), 0)
    goal = share**2 * start.square
    end = driver.loop(lambda s: (s.square > goal) & (s.steps < _MAX_STEPS), advance, start)
    return end.x, end.square <= goal
