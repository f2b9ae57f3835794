"""One pure step with its stopping rule, and the two loops that drive it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from expfam_jax._core.errors import Status
from expfam_jax._core.namespace import Array, dot, namespace
from expfam_jax._core.pytree import Pytree
from expfam_jax.optimize._newton import Metric, NewtonState, measure, newton, newton_over
from expfam_jax.optimize._search import in_dtype

Function = Callable[[Array], Array]

RUNNING = -1
_NEWTON = newton()


class Stopping(Pytree):
    """When to stop.

    A point is accepted when it meets every tolerance, or when its gradient is within rounding of
    zero and a further step no longer improves it.

    Attributes:
        tolerance: On the whitened gradient, the root of gᵀH⁻¹g. Never taken below epsilon.
        gradient_tolerance: On the length of the gradient itself.
        checked_elsewhere: Accept a gradient within rounding even where that leaves the whitened
            gradient large, because the caller will judge whether x is well determined.
        gradient_noise: The rounding in each entry of the gradient that comes from the data.
        floor: A value below this proves that there is no minimum.
    """

    tolerance: Any = 1e-9
    gradient_tolerance: Any = float("inf")
    checked_elsewhere: Any = False
    gradient_noise: Any = 0.0
    floor: Any = -float("inf")
    max_steps: Any = 200


class Minimum(NamedTuple):
    x: Array
    status: Array
    steps: Array
    whitener: Array
    """S, where SSᵀ is the optimiser's last estimate of the inverse Hessian."""


class State(NamedTuple):
    x: Array
    value: Array
    grad: Array
    optimizer: optax.OptState
    whitener: Array
    error: Array
    """The whitened gradient's length."""
    excess: Array
    """The gradient as a multiple of its rounding if x is acceptable, else infinity."""
    idle: Array
    steps: Array
    status: Array


def minimize(
    fn: Function,
    init: Array,
    stopping: Stopping,
    optimizer: optax.GradientTransformation | None = None,
    hessian_fn: Function | None = None,
) -> Minimum:
    """Minimise a convex function of a vector in a `while_loop`. See also `implicit_root`."""
    chosen = _NEWTON if optimizer is None else optimizer
    curvature = jax.hessian(fn) if hessian_fn is None else hessian_fn
    state = jax.lax.while_loop(
        lambda state: state.status == RUNNING,
        lambda state: step(state, in_dtype(fn, init.dtype), curvature, stopping, chosen),
        start(init, *jax.value_and_grad(fn)(init), chosen),
    )
    return Minimum(state.x, state.status, state.steps, state.whitener)


def minimize_on_host(
    value_and_grad: Callable[[np.ndarray], tuple[float, np.ndarray]],
    init: np.ndarray,
    stopping: Stopping,
    hessian_fn: Function,
    *,
    reuse: float = 0.0,
    on_step: Callable[[float], None] | None = None,
) -> Minimum:
    """The same steps in a Python loop over NumPy, with nothing compiled for the problem's shape."""
    optimizer = newton_over(lambda x: (x, np.asarray), reuse)
    with np.errstate(all="ignore"):
        state = start(init, *value_and_grad(init), optimizer)
        while state.status == RUNNING:
            state = step(state, value_and_grad, hessian_fn, stopping, optimizer)
            if on_step is not None:
                on_step(state.error)
    return Minimum(state.x, Status(int(state.status)), int(state.steps), state.whitener)


def start(x: Array, value: Array, grad: Array, optimizer: optax.GradientTransformation) -> State:
    xp = namespace(x)
    far, zero = xp.full((), xp.inf, x.dtype), xp.zeros((), xp.int32)
    status = zero + xp.where(xp.isfinite(value), RUNNING, Status.STALLED).astype(xp.int32)
    whitener = xp.eye(x.size, dtype=x.dtype)
    return State(x, value, grad, optimizer.init(x), whitener, far, far, zero, zero, status)


def step(
    state: State,
    fn: Function,
    hessian_fn: Function,
    stopping: Stopping,
    optimizer: optax.GradientTransformation,
) -> State:
    """Take one optax step and judge where it lands. Both drivers run this."""
    xp = namespace(state.x)
    extra = {"value": state.value, "grad": state.grad, "value_fn": fn}
    if _holds_newton(state.optimizer):  # optax's line searches refuse arguments they do not know
        noise = xp.sum(xp.abs(state.x) * stopping.gradient_noise).astype(state.x.dtype)
        extra |= {"hessian_fn": hessian_fn, "value_noise": noise}
    updates, inner = optax.with_extra_args_support(optimizer).update(
        state.grad, state.optimizer, state.x, **extra
    )
    x = state.x + updates.astype(state.x.dtype)

    if isinstance(inner, NewtonState):
        value, grad, metric = inner.found.value, inner.found.grad, inner.metric
        idle = xp.where(xp.all(x == state.x), state.idle + 1, 0)
    else:  # a chain may have changed the step since its line search, so trust nothing stored
        value, grad = jax.value_and_grad(fn)(x)
        metric, idle = _metric_if_near(hessian_fn, x, grad, stopping), state.idle

    met, error, excess = _judge(x, grad, metric, stopping)
    steps = state.steps + 1
    spent = steps >= stopping.max_steps
    settled = xp.isfinite(state.excess) & ~(excess < 0.9 * state.excess)
    status = xp.where(spent, Status.MAX_STEPS, RUNNING)
    status = xp.where(~xp.isfinite(value + x.sum()) | (idle > 2), Status.STALLED, status)
    status = xp.where(value < stopping.floor, Status.INFEASIBLE, status)
    status = xp.where(met | settled | (spent & xp.isfinite(excess)), Status.OK, status)
    x = xp.where(settled & ~met & ~(excess < state.excess), state.x, x)
    return State(
        x, value, grad, inner, metric.whitener, error, excess, idle, steps, status.astype(xp.int32)
    )


def _judge(x: Array, grad: Array, metric: Metric, stopping: Stopping) -> tuple[Array, Array, Array]:
    """Return whether x meets the tolerances, then `State.error` and `State.excess`."""
    xp = namespace(x)
    limits = xp.finfo(x.dtype)
    error = xp.linalg.norm(dot(grad, metric.whitener))
    small = xp.linalg.norm(grad) <= xp.maximum(stopping.gradient_tolerance, limits.eps)
    met = (error <= xp.maximum(stopping.tolerance, limits.eps)) & small

    excess = xp.max(xp.abs(grad) / _rounding(x, metric.scale, stopping), initial=0).astype(x.dtype)
    acceptable = (excess <= 1) & ((error <= limits.eps**0.25) | stopping.checked_elsewhere)
    return met, error, xp.where(acceptable, excess, xp.inf)


def _rounding(x: Array, scale: Array, stopping: Stopping) -> Array:
    """How far from zero rounding can hold the gradient: in its own sums, and through x."""
    xp = namespace(x)
    limits = xp.finfo(x.dtype)
    own = 32 * limits.eps * scale * (1 + xp.linalg.norm(x * scale))
    return stopping.gradient_noise + own + limits.tiny


def _metric_if_near(hessian_fn: Function, x: Array, grad: Array, stopping: Stopping) -> Metric:
    """First-order optimisers pay for a Hessian only once the gradient could pass."""
    ones = jnp.ones_like(x)
    bound = jnp.maximum(stopping.gradient_tolerance, _rounding(x, ones, stopping))
    unknown = Metric(jnp.full((x.size, x.size), jnp.inf, x.dtype), ones)
    near = jnp.all(jnp.abs(grad) <= bound)
    return jax.lax.cond(near, lambda: measure(hessian_fn(x), x, grad), lambda: unknown)


def _holds_newton(state: optax.OptState) -> bool:
    def is_newton(node: Any) -> bool:
        return isinstance(node, NewtonState)

    return any(map(is_newton, jax.tree.leaves(state, is_leaf=is_newton)))
