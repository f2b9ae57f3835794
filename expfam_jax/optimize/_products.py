"""Matrix-free minimisation from Python, of a function whose size follows the data."""

from typing import Any

import numpy as np

from expfam_jax._core.padding import padded, padded_size
from expfam_jax.optimize._drivers import Eager, OnStep
from expfam_jax.optimize._loop import Minimum, minimize
from expfam_jax.optimize._objective import Evaluation, Objective, Products, Solved
from expfam_jax.optimize._stopping import Stopping


def minimize_by_products(
    objective: Objective, x: np.ndarray, stopping: Stopping, on_step: OnStep, terms: float = 1.0
) -> Minimum[np.ndarray]:
    """Pads x with entries that never move, so that few steps are compiled.

    The solver's safeguards suit a mean, so a function that is a sum gives its number of `terms`.
    """
    count, size = len(x), padded_size(len(x))

    def mean(values: Any, fill: float = 0.0) -> np.ndarray:
        return padded(np.broadcast_to(values, count) / terms, size, fill)

    def evaluate(x: np.ndarray, _: bool) -> Evaluation:
        found = objective(x[:count], False)

        def hessian() -> Products[np.ndarray] | Solved:
            if not found.grad.any():
                return Solved(0 * x, np.float64(0), np.ones(size))
            own = found.hessian()
            if isinstance(own, Products):
                return Products(lambda v: mean(own.times(v[:count])), mean(own.diagonal, 1))
            return Solved(padded(own.direction, size, 0), own.length, padded(own.diagonal, size, 1))

        return Evaluation(np.float64(found.value / terms), mean(found.grad), hessian, found.aux)

    stopping = stopping._replace(
        tolerance=stopping.tolerance / terms**0.5, gradient_noise=mean(stopping.gradient_noise)
    )
    driver = Eager(on_step and (lambda error: on_step(error * terms**0.5)))
    found = minimize(driver, evaluate, padded(x, size, 0), stopping, matrix_free=True)
    return found._replace(x=found.x[:count], whitener=found.whitener[:count])
