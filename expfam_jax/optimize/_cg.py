"""Preconditioned conjugate gradients, for a matrix that is known only by its products."""

from collections.abc import Callable

import numpy as np

_MAX_STEPS = 500


def conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray], rhs: np.ndarray, diagonal: np.ndarray, share: float
) -> tuple[np.ndarray, bool]:
    """Solve until the residual is down to this `share`. Also return whether it got there."""
    x, residual, direction = 0 * rhs, rhs, rhs / diagonal
    goal = share**2 * (square := np.sum(residual * direction))
    for _ in range(_MAX_STEPS):
        if not square > goal:
            break
        image = product(direction)
        if not (curvature := np.sum(direction * image)) > 0:
            break
        x, residual = x + square / curvature * direction, residual - square / curvature * image
        last, square = square, np.sum(residual**2 / diagonal)
        direction = residual / diagonal + square / last * direction
    return x, bool(square <= goal)
