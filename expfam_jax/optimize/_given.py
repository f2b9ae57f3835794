"""Minimising with an optimiser that the user gives, which may call the function itself."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.public import Late
from expfam_jax.optimize._loop import Minimum
from expfam_jax.optimize._newton import Metric, NewtonState, measure
from expfam_jax.optimize._objective import Evaluation, Objective
from expfam_jax.optimize._stopping import RUNNING, Progress, Stopping, judge

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")


def minimize_with(
    optimizer: "optax.GradientTransformation",
    objective: Objective[Array],
    x: Any,
    stopping: Stopping,
) -> Minimum[Array]:
    """As `minimize`, and by the same rule to stop, but only traced."""
    optimizer, dtype = optax.with_extra_args_support(optimizer), x.dtype

    def evaluate(x: Array) -> Evaluation:
        return objective(x.astype(dtype), False)  # optax's step sizes may be float64

    value_fn = jax.custom_jvp(lambda x: evaluate(x).value)
    value_fn.defjvps(lambda tangent, _, x: dot(evaluate(x).grad, tangent))

    def hessian_fn(x: Array) -> Array:
        return objective(x, True).hessian

    def step(carry: Any) -> Any:
        last, found, inner, _, progress = carry
        extra = {"value": found.value, "grad": found.grad, "value_fn": value_fn}
        if _holds_newton(inner):  # optax's line searches refuse arguments that they do not know
            extra |= {"hessian_fn": hessian_fn, "value_noise": stopping.value_noise(last)}
        updates, inner = optimizer.update(found.grad, inner, last, **extra)
        x = optax.apply_updates(last, updates)
        found, ones = evaluate(x), jnp.ones_like(x)
        # Pay for a Hessian only once the gradient could pass.
        bound = jnp.maximum(stopping.gradient_tolerance, stopping.rounding(x, ones))
        metric = jax.lax.cond(
            jnp.all(abs(found.grad) <= bound),
            lambda: measure(hessian_fn(x), x, found.grad),
            lambda: Metric(jnp.full((x.size, x.size), jnp.inf, dtype), ones),
        )
        # Momentum may bring an optimiser that rests into motion again, so no step is a stall.
        progress, worse = judge(progress.after_step(True), x, found, metric, stopping, True)
        return jnp.where(worse, last, x), found, inner, metric.whitener, progress

    start: Any = (
        x,
        evaluate(x),
        optimizer.init(x),
        jnp.eye(x.size, dtype=dtype),
        Progress.start(dtype),
    )
    x, _, _, whitener, progress = jax.lax.while_loop(lambda c: c[-1].status == RUNNING, step, start)
    return Minimum(x, progress.status, progress.steps, whitener, evaluate(x).aux)


def _holds_newton(state: "optax.OptState") -> bool:
    def is_newton(node: Any) -> bool:
        return isinstance(node, NewtonState)

    return any(map(is_newton, jax.tree.leaves(state, is_leaf=is_newton)))
