"""What `minimize` asks of a convex function: a value, a gradient and the curvature at a point."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import Array, Kind


class Products(NamedTuple, Generic[Kind]):
    """A Hessian that is too large to form."""

    times: Callable[[Kind], Array]
    diagonal: Array
    """It may be rough, as it only preconditions."""


class Solved(NamedTuple):
    """All that a step needs of such a Hessian H. A function with structure may give this itself."""

    direction: Array
    """H⁻¹g, with H damped."""
    length: Array | np.floating
    """That of the direction, in the metric of H itself."""
    diagonal: Array


class Evaluation(NamedTuple):
    value: Array | np.floating
    grad: Array
    hessian: Any = None
    """A matrix, if one was asked for. For a matrix-free solve it is always a function, which gives
    `Products` or `Solved`, and is called only if the point is accepted."""
    aux: Any = None
    """Whatever else the caller wants to have of the last point."""


Objective = Callable[[Kind, bool], Evaluation]
"""Given x, and whether the Hessian is wanted as a matrix."""


def by_autodiff(fn: Callable[[jax.Array], jax.Array]) -> Objective[jax.Array]:
    """For a function whose Hessian is cheap. It is staged once, as each copy takes compiling."""

    def gradient(x: jax.Array) -> Any:
        value, grad = jax.value_and_grad(fn)(x)
        return grad, (value, grad)

    def evaluate(x: jax.Array, _: bool) -> Evaluation:
        hessian, (value, grad) = jax.jacfwd(gradient, has_aux=True)(x)
        return Evaluation(value, grad, hessian)

    return evaluate
