"""Newton's method where the Hessian is known only by its products with vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.padding import padded, padded_size
from expfam_jax.optimize._cg import conjugate_gradients
from expfam_jax.optimize._drivers import Eager
from expfam_jax.optimize._loop import Evaluation, Guess, Minimum, Stopping, minimize
from expfam_jax.optimize._newton import Solved, damping

Product = Callable[[np.ndarray], np.ndarray]


class Local(NamedTuple):
    """A convex function near one point."""

    value: Any
    grad: np.ndarray
    curvature: Callable[[], Any]
    """Gives roughly the Hessian's diagonal and the product with it; or else the step, `Solved`."""
    aux: Any = None


def newton_direction(
    x: np.ndarray, grad: np.ndarray, diagonal: Any, product: Product, tolerance: float = 0.0
) -> Solved:
    added = damping(x, grad)
    # Far from the minimum a rough direction will do, and also just short of the tolerance.
    error = np.sqrt(np.sum(grad**2 / (diagonal + added + 1e-300))) + 1e-300
    share = np.clip(max(np.sum(grad**2) ** 0.25, tolerance / (10 * error)), 1e-3, 0.1)
    direction, _ = conjugate_gradients(
        lambda v: product(v) + added * v, grad, diagonal + added + 1e-300, share
    )
    return Solved(direction, abs((direction * (grad - added * direction)).sum()) ** 0.5, diagonal)


def minimize_by_products(
    look: Callable[[np.ndarray], Local],
    x: np.ndarray,
    stopping: Stopping,
    on_step: Any = None,
    terms: float = 1.0,
) -> Minimum:
    """Eagerly, in float64. The result's `aux` is the last `Local`.

    The solver's safeguards suit a mean, so a function that is a sum gives its number of `terms`.
    """
    last: Any = None, None
    stopping = stopping._replace(
        tolerance=stopping.tolerance / terms**0.5, gradient_noise=stopping.gradient_noise / terms
    )

    # Entries that are never moved keep the number of compiled steps small.
    count, size = len(x), padded_size(len(x))
    if np.ndim(stopping.gradient_noise):
        stopping = stopping._replace(gradient_noise=padded(stopping.gradient_noise, size, 0))

    def evaluate(x: np.ndarray, hessian: bool) -> Evaluation:
        nonlocal last
        x = x[:count]
        if not np.array_equal(x, last[0]):  # the Hessian is asked for once a point is accepted
            last = x, look(x)
        local, grad = last[1], last[1].grad / terms
        solved: Any = Solved(0 * x, np.float64(0), 1 + 0 * x) if hessian else None
        if hessian and local.grad.any():
            solved = local.curvature()
            if not isinstance(solved, Solved):
                diagonal, product = solved
                scaled = diagonal / terms, lambda v: product(v) / terms
                solved = newton_direction(x, grad, *scaled, stopping.tolerance)
        if hessian:
            direction, length, diagonal = solved
            solved = Solved(padded(direction, size, 0), length, padded(diagonal, size, 1))
        return Evaluation(np.float64(local.value / terms), padded(grad, size, 0), solved, local)

    x = padded(x, size, 0)
    guess = Guess(x, Solved(x, x.sum(), x + 1), False)
    tell = on_step and (lambda error: on_step(error * terms**0.5))
    found = minimize(Eager(), evaluate, x, stopping, reuse=0.0, guess=guess, on_step=tell)
    return found._replace(x=found.x[:count], whitener=found.whitener[:count])
