"""One pure step with its stopping rule, and the `lax.while_loop` that drives it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from expfam_jax._core.errors import Status
from expfam_jax._core.pytree import Pytree
from expfam_jax.optimize._factor import dot
from expfam_jax.optimize._newton import Metric, NewtonState, measure, newton

Function = Callable[[jax.Array], jax.Array]

RUNNING = -1
_NEWTON = newton()


class Stopping(Pytree):
    """When to stop.

    A point is accepted when it meets every tolerance, or when its gradient is within rounding of
    zero and a further step no longer improves it.

    Attributes:
        tolerance: On the whitened gradient, the root of gᵀH⁻¹g. Never taken below epsilon.
        gradient_tolerance: On the length of the gradient itself.
        step_tolerance: On each entry of the Newton step, plus what `gradient_noise` leaves
            undetermined, relative to 1 + |x|. It refuses a minimum that lies at infinity.
        gradient_noise: The rounding in each entry of the gradient that comes from the data.
        floor: A value below this proves that there is no minimum.
    """

    tolerance: Any = 1e-9
    gradient_tolerance: Any = float("inf")
    step_tolerance: Any = float("inf")
    gradient_noise: Any = 0.0
    floor: Any = -float("inf")
    max_steps: Any = 200


class Minimum(NamedTuple):
    x: jax.Array
    status: jax.Array
    steps: jax.Array
    whitener: jax.Array

    @property
    def inverse_hessian(self) -> jax.Array:
        """As the optimiser last estimated it."""
        return dot(self.whitener, self.whitener.mT)


class State(NamedTuple):
    x: jax.Array
    value: jax.Array
    grad: jax.Array
    optimizer: optax.OptState
    whitener: jax.Array
    error: jax.Array
    """The whitened gradient's length."""
    excess: jax.Array
    """The gradient as a multiple of its rounding if x is acceptable, else infinity."""
    idle: jax.Array
    steps: jax.Array
    status: jax.Array


def minimize(
    fn: Function,
    init: jax.Array,
    stopping: Stopping,
    optimizer: optax.GradientTransformation | None = None,
    hessian_fn: Function | None = None,
) -> Minimum:
    """Minimise a convex function of a vector. Works under jit and vmap; see `implicit_root`."""
    chosen = _NEWTON if optimizer is None else optimizer
    curvature = jax.hessian(fn) if hessian_fn is None else hessian_fn
    state = jax.lax.while_loop(
        lambda state: state.status == RUNNING,
        lambda state: step(state, fn, curvature, stopping, chosen),
        start(init, *jax.value_and_grad(fn)(init), chosen),
    )
    return Minimum(state.x, state.status, state.steps, state.whitener)


def with_gradient(value_and_grad: Callable[[jax.Array], tuple[jax.Array, jax.Array]]) -> Function:
    """Present a pass that yields value and gradient together as a differentiable function."""
    fn = jax.custom_jvp(lambda x: value_and_grad(x)[0])

    @fn.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, grad = value_and_grad(*primals)
        return value, dot(grad, *tangents)

    return fn


def start(
    x: jax.Array, value: jax.Array, grad: jax.Array, optimizer: optax.GradientTransformation
) -> State:
    far, zero = jnp.full((), jnp.inf, x.dtype), jnp.zeros((), jnp.int32)
    status = zero + jnp.where(jnp.isfinite(value), RUNNING, Status.STALLED).astype(jnp.int32)
    whitener = jnp.eye(x.size, dtype=x.dtype)
    return State(x, value, grad, optimizer.init(x), whitener, far, far, zero, zero, status)


def step(
    state: State,
    fn: Function,
    hessian_fn: Function,
    stopping: Stopping,
    optimizer: optax.GradientTransformation,
) -> State:
    """Take one optax step and judge where it lands. Both drivers run this."""
    extra = {"value": state.value, "grad": state.grad, "value_fn": fn}
    if _holds_newton(state.optimizer):  # optax's line searches refuse arguments they do not know
        noise = jnp.sum(jnp.abs(state.x) * stopping.gradient_noise).astype(state.x.dtype)
        extra |= {"hessian_fn": hessian_fn, "value_noise": noise}
    updates, inner = optax.with_extra_args_support(optimizer).update(
        state.grad, state.optimizer, state.x, **extra
    )
    x = optax.apply_updates(state.x, updates)

    if isinstance(inner, NewtonState):
        value, grad, metric = inner.search.value, inner.search.grad, inner.metric
        idle = jnp.where(jnp.all(x == state.x), state.idle + 1, 0)
    else:  # a chain may have changed the step since its line search, so trust nothing stored
        value, grad = jax.value_and_grad(fn)(x)
        metric, idle = _metric_if_near(hessian_fn, x, grad, stopping), state.idle

    met, error, excess = _judge(x, grad, metric, stopping)
    steps = state.steps + 1
    spent = steps >= stopping.max_steps
    settled = jnp.isfinite(state.excess) & ~(excess < 0.9 * state.excess)
    status = jnp.select(
        [
            met | settled | (spent & jnp.isfinite(excess)),
            value < stopping.floor,
            ~jnp.isfinite(value) | (idle > 2),
            spent,
        ],
        [Status.OK, Status.INFEASIBLE, Status.STALLED, Status.MAX_STEPS],
        RUNNING,
    ).astype(jnp.int32)
    x = jnp.where(settled & ~met & ~(excess < state.excess), state.x, x)
    return State(x, value, grad, inner, metric.whitener, error, excess, idle, steps, status)


def _judge(
    x: jax.Array, grad: jax.Array, metric: Metric, stopping: Stopping
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return whether x meets the tolerances, then `State.error` and `State.excess`."""
    limits = jnp.finfo(x.dtype)
    white = dot(grad, metric.whitener)
    error = jnp.linalg.norm(white)
    gain = jnp.abs(metric.whitener)
    doubt = dot(gain, dot(jnp.zeros_like(x) + stopping.gradient_noise, gain))
    short = jnp.all(
        jnp.abs(dot(metric.whitener, white)) + doubt <= stopping.step_tolerance * (1 + jnp.abs(x))
    )
    small = jnp.linalg.norm(grad) <= jnp.maximum(stopping.gradient_tolerance, limits.eps)
    met = (error <= jnp.maximum(stopping.tolerance, limits.eps)) & short & small

    excess = jnp.max(jnp.abs(grad) / _rounding(x, metric.scale, stopping)).astype(x.dtype)
    acceptable = (excess <= 1) & (error <= limits.eps**0.25) & short
    return met, error, jnp.where(acceptable, excess, jnp.inf)


def _rounding(x: jax.Array, scale: jax.Array, stopping: Stopping) -> jax.Array:
    """How far from zero rounding can hold the gradient: in its own sums, and through x."""
    limits = jnp.finfo(x.dtype)
    own = 32 * limits.eps * scale * (1 + jnp.linalg.norm(x * scale))
    return stopping.gradient_noise + own + limits.tiny


def _metric_if_near(
    hessian_fn: Function, x: jax.Array, grad: jax.Array, stopping: Stopping
) -> Metric:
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
