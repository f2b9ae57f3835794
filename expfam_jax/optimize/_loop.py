"""Minimising a convex function of a vector: one compiled step, and the rule that stops it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.errors import Status
from expfam_jax._core.public import Late
from expfam_jax.optimize._drivers import Driver, Eager
from expfam_jax.optimize._newton import (
    Metric,
    NewtonState,
    Solved,
    first_state,
    measure,
    newton_step,
)

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")

RUNNING = -1


class Evaluation(NamedTuple):
    value: Array
    grad: Array
    hessian: Any = None
    """A matrix or a `Solved`, if it was asked for."""
    aux: Any = None
    """Whatever else the caller wants to have of the last point."""


Evaluate = Callable[[Array, bool], Evaluation]
"""Given x, and whether the Hessian is wanted."""


class Stopping(NamedTuple):
    """When to stop.

    A point is accepted when it meets every tolerance, or when its gradient is within rounding of
    zero and a further step no longer improves it.

    Attributes:
        tolerance: On the whitened gradient, the root of gᵀH⁻¹g. Never taken below epsilon.
        gradient_tolerance: On the length of the gradient itself.
        checked_elsewhere: Accept a gradient within rounding even where that leaves the whitened
            gradient large, because the caller will judge whether x is well determined.
        gradient_noise: The rounding in each entry of the gradient that comes from the data.
        forgiven: Up to this much of the first gradient is rounding, and is not to be fitted.
        floor: A value below this proves that there is no minimum.
    """

    tolerance: Any = 1e-9
    gradient_tolerance: Any = float("inf")
    checked_elsewhere: Any = False
    gradient_noise: Any = 0.0
    forgiven: Any = 0.0
    floor: Any = -float("inf")
    max_steps: Any = 200

    def typed(self, size: int) -> "Stopping":
        """In NumPy and in one form, so that all eager solves of a size share their step."""
        fields: Any = {n: np.float64(v) for n, v in self._asdict().items()}
        fields |= {n: np.full(size, fields[n]) for n in ("gradient_noise", "forgiven")}
        return Stopping(**fields)._replace(
            checked_elsewhere=np.bool_(self.checked_elsewhere), max_steps=np.int64(self.max_steps)
        )


class Guess(NamedTuple):
    """A better start than the given one, with an estimate of its Hessian, if `usable`."""

    x: Array
    hessian: Any
    usable: Array


class Minimum(NamedTuple):
    x: Array
    status: Array
    steps: Array
    whitener: Array
    """S, where SSᵀ is the optimiser's last estimate of the inverse Hessian."""
    aux: Any


class _Progress(NamedTuple):
    error: Array = np.inf
    """The whitened gradient's length."""
    excess: Array = np.inf
    """The gradient as a multiple of its rounding if x is acceptable, else infinity."""
    idle: Array = 0
    """How many steps in a row have not moved."""
    steps: Array = 0
    status: Array = RUNNING

    def typed(self, dtype: np.dtype) -> "_Progress":
        return _Progress(*map(dtype.type, self[:2]), *map(np.int32, self[2:]))


class _State(NamedTuple):
    newton: NewtonState
    progress: _Progress
    tilt: Array
    """Subtracted from every gradient; see `Stopping.forgiven`."""
    trial: Array
    first: Array
    running: Array
    """False once the outcome is known and the last evaluation was at the final point."""


def minimize(
    driver: Driver,
    evaluate: Evaluate,
    x: Array,
    stopping: Stopping,
    *,
    reuse: float | None = None,
    guess: Guess | None = None,
    aux: Any = None,
    on_step: Callable[[float], None] | None = None,
) -> Minimum:
    """Newton's method from x. See `implicit_root` for derivatives.

    `reuse` is as for `newton`; with None, each evaluation brings a Hessian. With a number, a
    `guess` may be tried first, and is given up if it may be much worse than x. `aux` has the shapes
    of an evaluation's. An eager driver tells `on_step` the error after each step.
    """
    stopping = stopping.typed(x.size) if isinstance(driver, Eager) else stopping
    formed = guess is None or not isinstance(guess.hessian, Solved)
    start = x if guess is None else driver.branch(guess.usable, lambda: guess.x, lambda: x)
    spare = (
        np.broadcast_to(np.zeros((), x.dtype), (x.size,) * 2) if guess is None else guess.hessian
    )

    def advance(carry: tuple[_State, Any]) -> tuple[_State, Any]:
        state, _ = carry
        guessed = None if guess is None else state.first & guess.usable
        exact = state.newton.refresh if guessed is None else state.newton.refresh & ~guessed
        found = driver.branch(
            reuse is None or exact,
            lambda: evaluate(state.trial, True),
            lambda: evaluate(state.trial, False)._replace(hessian=spare),
        )
        fallback = None if guess is None else (guessed, x)
        new = driver.run(_step, state, found._replace(aux=None), stopping, reuse, fallback)
        if on_step is not None and new.progress.steps > state.progress.steps:
            on_step(new.progress.error)
        return new, found.aux

    newton = first_state(start, formed=formed)
    zeros = np.zeros(x.size, x.dtype)
    state = _State(newton, _Progress().typed(x.dtype), zeros, start, np.True_, np.True_)
    state, aux = driver.loop(lambda carry: carry[0].running, advance, (state, aux))
    newton, progress = state.newton, state.progress
    return Minimum(newton.x, progress.status, progress.steps, newton.metric.whitener, aux)


def _step(
    state: _State, found: Evaluation, stopping: Stopping, reuse: Any, fallback: Any
) -> _State:
    """Hand one evaluation to the optimiser, and judge the point if it is accepted."""
    before, x = state.newton, state.trial
    forgiven = jnp.clip(found.grad, -stopping.forgiven, stopping.forgiven).astype(x.dtype)
    tilt = jnp.where(state.first, forgiven, state.tilt)
    value, grad = found.value - dot(tilt, x), found.grad - tilt
    newton: Any = newton_step(reuse).update(
        grad, before, x, value=value, hessian=found.hessian, value_noise=_noise(x, stopping)
    )[1]

    moved = before.search.trials > 0
    ended = state.progress.status != RUNNING
    progress, better = jax.lax.cond(
        newton.accepted & ~ended,
        lambda: _judge(state.progress, before.x, x, value, grad, newton.metric, stopping, moved),
        lambda: (state.progress, jnp.array(False)),
    )
    back, target = better, before.x
    if fallback is not None:  # by convexity, this bounds how much worse than the start a guess is
        guessed, start = fallback
        poor = guessed & ~(jnp.isfinite(value) & (dot(grad, x - start) < 1))
        fresh = _Progress().typed(x.dtype)
        progress = jax.lax.cond(poor, lambda: fresh, lambda: progress)
        back, target = back | poor, jnp.where(poor, start, target)
        tilt = jnp.where(poor, 0, tilt)
    newton = jax.lax.cond(back, lambda: newton.at(target), lambda: newton)
    running = (progress.status == RUNNING) | back
    return _State(newton, progress, tilt, newton.trial, jnp.array(False), running)


def minimize_with(
    optimizer: "optax.GradientTransformation", evaluate: Evaluate, x: Array, stopping: Stopping
) -> Minimum:
    """The same for any optax optimiser, which may call the function itself, so only traced."""
    optimizer = optax.with_extra_args_support(optimizer)
    first = evaluate(x, False)
    tilt = jnp.clip(first.grad, -stopping.forgiven, stopping.forgiven).astype(x.dtype)

    def tilted(x: Array) -> Evaluation:
        found = evaluate(x.astype(tilt.dtype), False)  # optax's step sizes may be float64
        return found._replace(value=found.value - dot(tilt, x), grad=found.grad - tilt)

    value_fn = jax.custom_jvp(lambda x: tilted(x).value)
    value_fn.defjvps(lambda tangent, _, x: dot(tilted(x).grad, tangent))

    def hessian_fn(x: Array) -> Array:
        return evaluate(x, True).hessian

    def step(carry: Any) -> Any:
        last, found, inner, _, progress = carry
        extra = {"value": found.value, "grad": found.grad, "value_fn": value_fn}
        if _holds_newton(inner):  # optax's line searches refuse arguments that they do not know
            extra |= {"hessian_fn": hessian_fn, "value_noise": _noise(last, stopping)}
        updates, inner = optimizer.update(found.grad, inner, last, **extra)
        x = last + updates.astype(last.dtype)
        found = tilted(x)
        # Pay for a Hessian only once the gradient could pass.
        ones = jnp.ones_like(x)
        bound = jnp.maximum(stopping.gradient_tolerance, _rounding(x, ones, stopping))
        metric = jax.lax.cond(
            jnp.all(abs(found.grad) <= bound),
            lambda: measure(hessian_fn(x), x, found.grad),
            lambda: Metric(jnp.full((x.size, x.size), jnp.inf, x.dtype), ones),
        )
        # Momentum may bring an optimiser that rests into motion again, so none counts as idle.
        progress = progress._replace(idle=np.int32(0))
        progress, better = _judge(progress, last, x, *found[:2], metric, stopping, True)
        return jnp.where(better, last, x), found, inner, metric.whitener, progress

    whitener, progress = jnp.eye(x.size, dtype=x.dtype), _Progress().typed(x.dtype)
    start = x, first._replace(grad=first.grad - tilt), optimizer.init(x), whitener, progress
    x, _, _, whitener, progress = jax.lax.while_loop(lambda c: c[-1].status == RUNNING, step, start)
    return Minimum(x, progress.status, progress.steps, whitener, evaluate(x, False).aux)


def _judge(
    progress: _Progress,
    last: Array,
    x: Array,
    value: Array,
    grad: Array,
    metric: Metric,
    stopping: Stopping,
    moved: Array,
) -> tuple[_Progress, Array]:
    """The progress at x, and whether the answer is the `last` point, which was better."""
    eps = jnp.finfo(x.dtype).eps
    error = jnp.linalg.norm(metric.white(grad))
    small = jnp.linalg.norm(grad) <= jnp.maximum(stopping.gradient_tolerance, eps)
    met = (error <= jnp.maximum(stopping.tolerance, eps)) & small

    excess = jnp.max(abs(grad) / _rounding(x, metric.scale, stopping), initial=0).astype(x.dtype)
    acceptable = (excess <= 1) & ((error <= eps**0.25) | stopping.checked_elsewhere)
    excess = jnp.where(acceptable, excess, jnp.inf)
    settled = moved & (progress.excess < jnp.inf) & ~(excess < 0.9 * progress.excess)

    idle = jnp.where(jnp.all(x == last), progress.idle + moved, 0)
    steps = progress.steps + moved
    spent = steps >= stopping.max_steps
    status = jnp.where(spent, Status.MAX_STEPS, RUNNING)
    status = jnp.where(
        ~jnp.isfinite(value + jnp.sum(x + grad)) | (idle > 2), Status.STALLED, status
    )
    status = jnp.where(value < stopping.floor, Status.INFEASIBLE, status)
    status = jnp.where(met | settled | (spent & acceptable), Status.OK, status)
    better = settled & ~met & (excess > progress.excess)
    return _Progress(error, excess, idle, steps, status.astype(np.int32)), better


def _noise(x: Array, stopping: Stopping) -> Array:
    """The rounding of the value that comes from the data."""
    return jnp.sum(abs(x) * stopping.gradient_noise).astype(x.dtype)


def _rounding(x: Array, scale: Array, stopping: Stopping) -> Array:
    """How far from zero rounding can hold the gradient: in its own sums, and through x."""
    limits = jnp.finfo(x.dtype)
    own = 32 * limits.eps * scale * (1 + jnp.linalg.norm(x * scale))
    return stopping.gradient_noise + own + limits.tiny


def _holds_newton(state: "optax.OptState") -> bool:
    def is_newton(node: Any) -> bool:
        return isinstance(node, NewtonState)

    return any(map(is_newton, jax.tree.leaves(state, is_leaf=is_newton)))


def by_autodiff(fn: Callable[[Array], Array]) -> Evaluate:
    """The evaluations of a function whose Hessian is cheap."""
    return lambda x, _: Evaluation(*jax.value_and_grad(fn)(x), jax.hessian(fn)(x))
