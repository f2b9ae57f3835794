"""Damped Newton steps that recycle their Hessian, with optax's line search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from expfam_jax.optimize._factor import dot, inverse_factor

MAX_TRIALS = 40
"""The most evaluations that one line search may spend."""

# Where the curvature vanishes, a coordinate's first trial moves by about this times 1 + |x|.
_REACH = 30.0
# The quadratic model is trusted for this many standard deviations, in the Hessian's metric.
_TRUST = 4.0


class Metric(NamedTuple):
    """The local geometry: `whitener` S has SSᵀ ≈ H⁻¹, and `scale` is the root of H's diagonal."""

    whitener: jax.Array
    scale: jax.Array


class NewtonState(NamedTuple):
    metric: Metric
    refresh: jax.Array
    """Whether the next update will ask for the Hessian."""
    search: optax.ScaleByZoomLinesearchState
    """Holds the value and the gradient at the new point."""


def measure(hessian: jax.Array, x: jax.Array, grad: jax.Array) -> Metric:
    """The metric at x. Its damping fades with the gradient, so convergence stays quadratic."""
    damping = jnp.abs(grad) / (_REACH * (1 + jnp.abs(x)))
    return Metric(inverse_factor(hessian, damping), jnp.sqrt(jnp.abs(jnp.diagonal(hessian))))


def newton(*, reuse: jax.Array | float = 0.0) -> optax.GradientTransformationExtraArgs:
    """A Newton-type optimiser for smooth convex functions, with a zoom line search.

    The gradient is preconditioned by the inverse Hessian, damped where that is singular.
    `update(grad, state, params, value=..., value_fn=...)` takes the extra arguments of
    `optax.lbfgs`, and optionally `hessian_fn`, which maps `params` to a matrix over the flattened
    parameters and defaults to `jax.hessian(value_fn)`. Outside its domain, `value_fn` may return
    NaN or infinity.

    Args:
        reuse: While each step shrinks the whitened gradient below this share of what it was, the
            last Hessian is kept up to date by BFGS and none is computed. Zero is Newton's method;
            about 0.5 suits a Hessian that costs many gradients.
    """
    if isinstance(reuse, int | float) and not 0 <= reuse < 1:
        raise ValueError(f"`reuse` must be at least 0 and below 1, but it is {reuse}.")

    def init(params: Any) -> NewtonState:
        x, _ = ravel_pytree(params)
        metric = Metric(jnp.eye(x.size, dtype=x.dtype), jnp.ones_like(x))
        search = jax.tree.map(lambda a: jnp.asarray(a, a.dtype), _line_search(0.0).init(x))
        return NewtonState(metric, jnp.ones((), bool), search)

    def update(
        updates: Any,
        state: NewtonState,
        params: Any,
        *,
        value: jax.Array,
        value_fn: Callable[[Any], jax.Array],
        hessian_fn: Callable[[Any], jax.Array] | None = None,
        value_noise: jax.Array | float = 0.0,
        **unused: Any,
    ) -> tuple[Any, NewtonState]:
        x, unravel = ravel_pytree(params)
        grad, _ = ravel_pytree(updates)

        def flat_fn(x: jax.Array) -> jax.Array:
            return value_fn(unravel(x))

        def fresh() -> tuple[Metric, jax.Array]:
            hessian = jax.hessian(flat_fn)(x) if hessian_fn is None else hessian_fn(params)
            metric = measure(hessian, x, grad)
            direction = dot(metric.whitener, dot(grad, metric.whitener))
            return metric, jnp.sqrt(jnp.abs(dot(direction, dot(hessian, direction))))

        def kept() -> tuple[Metric, jax.Array]:
            return state.metric, jnp.linalg.norm(dot(grad, state.metric.whitener))

        (whitener, scale), length = jax.lax.cond(state.refresh, fresh, kept)
        white = dot(grad, whitener)
        size = jnp.linalg.norm(white)
        move = -white * jnp.minimum(1, _TRUST / length)

        # Without this allowance the search stalls once decreases are below the value's rounding.
        noise = value_noise + 8 * jnp.finfo(x.dtype).eps * (1 + jnp.abs(value))
        step, search = _line_search(noise).update(
            dot(whitener, move), state.search, x, value=value, grad=grad, value_fn=flat_fn
        )

        after = dot(search.grad, whitener)
        whitener = _bfgs(whitener, search.learning_rate * move, after - white)
        shrunk = (jnp.linalg.norm(after) < reuse * size) & (search.learning_rate == 1)
        return unravel(step), NewtonState(Metric(whitener, scale), ~shrunk, search)

    return optax.GradientTransformationExtraArgs(init, update)


def _line_search(noise: jax.Array | float) -> optax.GradientTransformationExtraArgs:
    return optax.scale_by_zoom_linesearch(
        MAX_TRIALS, max_learning_rate=1024.0, tol=noise, initial_guess_strategy="one"
    )


def _bfgs(whitener: jax.Array, move: jax.Array, change: jax.Array) -> jax.Array:
    """BFGS in product form, from a move and the gradient's change, both in whitened terms."""
    length = jnp.linalg.norm(move)
    unit, change = move / length, change / length
    curvature = dot(unit, change)
    updated = whitener + jnp.outer(
        dot(whitener, unit), unit * jax.lax.rsqrt(curvature) - change / curvature
    )
    # A pair that disagrees this much with the metric is rounding noise, or a zero step.
    return jnp.where((curvature > 0.02) & (curvature < 50), updated, whitener)
