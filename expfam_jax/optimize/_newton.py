"""Damped Newton steps that recycle their Hessian, with optax's line search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.flatten_util import ravel_pytree

from expfam_jax._core.namespace import Array, branch, dot, namespace
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._search import Found, search

# Where the curvature vanishes, a coordinate's first trial moves by about this times 1 + |x|.
_REACH = 30.0
# The quadratic model is trusted for this many standard deviations, in the Hessian's metric, or
# until some coordinate has changed by half, whichever is further.
_TRUST = 4.0


class Metric(NamedTuple):
    """The local geometry: `whitener` S has SSᵀ ≈ H⁻¹, and `scale` is the root of H's diagonal."""

    whitener: Array
    scale: Array


class NewtonState(NamedTuple):
    metric: Metric
    refresh: Array
    """Whether the next update will ask for the Hessian."""
    found: Found
    """Holds the value and the gradient at the new point."""


def measure(hessian: Array, x: Array, grad: Array) -> Metric:
    """The metric at x. Its damping fades with the gradient, so convergence stays quadratic."""
    xp = namespace(x)
    damping = xp.abs(grad) / (_REACH * (1 + xp.abs(x)))
    return Metric(inverse_factor(hessian, damping), xp.sqrt(xp.abs(xp.diagonal(hessian))))


def newton(*, reuse: float = 0.0) -> optax.GradientTransformationExtraArgs:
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
    return newton_over(ravel_pytree, reuse)


def newton_over(
    flatten: Callable[[Any], tuple[Array, Callable[[Array], Any]]], reuse: Array
) -> optax.GradientTransformationExtraArgs:
    """`newton`, computing in the namespace of the vectors that `flatten` gives."""

    def init(params: Any) -> NewtonState:
        x, _ = flatten(params)
        xp = namespace(x)
        metric = Metric(xp.eye(x.size, dtype=x.dtype), xp.ones_like(x))
        zero = xp.zeros((), x.dtype)
        return NewtonState(metric, xp.ones((), bool), Found(zero, zero, xp.zeros_like(x)))

    def update(
        updates: Any,
        state: NewtonState,
        params: Any,
        *,
        value: Array,
        value_fn: Callable[[Any], Array],
        hessian_fn: Callable[[Any], Array] | None = None,
        value_noise: Array = 0.0,
        **unused: Any,
    ) -> tuple[Any, NewtonState]:
        (x, unravel), (grad, _) = flatten(params), flatten(updates)
        xp = namespace(x)

        def flat_fn(x: Array) -> Array:
            return value_fn(unravel(x))

        def fresh() -> tuple[Metric, Array]:
            hessian = jax.hessian(flat_fn)(x) if hessian_fn is None else hessian_fn(params)
            metric = measure(hessian, x, grad)
            direction = dot(metric.whitener, dot(grad, metric.whitener))
            return metric, xp.sqrt(xp.abs(dot(direction, dot(hessian, direction))))

        def kept() -> tuple[Metric, Array]:
            return state.metric, xp.linalg.norm(dot(grad, state.metric.whitener))

        (whitener, scale), length = branch(state.refresh, fresh, kept)
        white = dot(grad, whitener)
        direction = dot(whitener, white)
        halving = (
            xp.min(xp.where(direction == 0, xp.inf, xp.abs(x / direction)), initial=xp.inf) / 2
        )
        share = xp.minimum(1, xp.maximum(_TRUST / length, halving))
        direction = -share * direction

        # Without this allowance the search stalls once decreases are below the value's rounding.
        noise = value_noise + 8 * xp.finfo(x.dtype).eps * (1 + xp.abs(value))
        found = search(flat_fn, x, direction, value, grad, noise)

        after = dot(found.grad, whitener)
        whitener = _bfgs(whitener, -found.length * share * white, after - white)
        shrunk = (xp.linalg.norm(after) < reuse * xp.linalg.norm(white)) & (found.length == 1)
        return unravel(found.length * direction), NewtonState(
            Metric(whitener, scale), ~shrunk, found
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _bfgs(whitener: Array, move: Array, change: Array) -> Array:
    """BFGS in product form, from a move and the gradient's change, both in whitened terms."""
    xp = namespace(move)
    length = xp.linalg.norm(move)
    unit, change = move / length, change / length
    curvature = dot(unit, change)
    updated = whitener + xp.outer(
        dot(whitener, unit), unit / xp.sqrt(curvature) - change / curvature
    )
    # A pair that disagrees this much with the metric is rounding noise, or a zero step.
    return xp.where((curvature > 0.02) & (curvature < 50), updated, whitener)
