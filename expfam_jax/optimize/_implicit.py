"""Derivatives of a minimiser, from the condition that it meets and not from the loop."""

from collections.abc import Callable

import jax

from expfam_jax._core.arrays import Array, dot
from expfam_jax.optimize._factor import inverse_factor

Function = Callable[[jax.Array], jax.Array]


def implicit_root(gradient_fn: Callable[[jax.Array], Array], x: jax.Array) -> jax.Array:
    """Return x, differentiable to any order in whatever `gradient_fn` closes over.

    `gradient_fn` is the gradient of a convex function, and x its root, found on inputs passed
    through `stop_gradient`.
    """

    def tangent_solve(hessian_times: Function, rhs: jax.Array) -> jax.Array:
        factor = inverse_factor(jax.lax.stop_gradient(jax.jacfwd(hessian_times)(rhs)))
        # Solving with the stopped factor alone would make second derivatives wrong in silence.
        return jax.lax.custom_linear_solve(
            hessian_times, rhs, lambda _, b: dot(factor, dot(b, factor)), symmetric=True
        )

    return jax.lax.custom_root(gradient_fn, x, lambda _, root: root, tangent_solve)
