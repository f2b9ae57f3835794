"""Minimising a convex function of a vector: evaluate, hand that to `newton`, apply its updates."""

from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Flag, Kind, dot
from expfam_jax._core.public import Late
from expfam_jax.optimize._cg import newton_direction
from expfam_jax.optimize._drivers import Driver
from expfam_jax.optimize._newton import NewtonState, first_state, newton
from expfam_jax.optimize._objective import Evaluation, Objective, Products, Solved
from expfam_jax.optimize._stopping import RUNNING, Progress, Stopping, judge

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")


class Guess(NamedTuple):
    """If `usable`, a point to try first. It is given up if it may be much worse than the start."""

    x: Array
    hessian: Array | None
    """An estimate of the Hessian there, or None."""
    usable: Flag


class Minimum(NamedTuple, Generic[Kind]):
    x: Kind
    status: Kind
    steps: Kind
    whitener: Kind
    """S, where SSᵀ is the optimiser's last estimate of the inverse Hessian."""
    aux: Any
    """That of the evaluation at x."""


class _State(NamedTuple):
    x: Any
    """The point to evaluate next, which is of the driver's kind."""
    newton: NewtonState
    progress: Progress
    guessing: Flag
    """Whether x is the guess."""
    running: Flag
    """False once the status is known, and the last evaluation was at the answer."""


def minimize(
    driver: Driver,
    objective: Objective[Kind],
    x: Array,
    stopping: Stopping,
    *,
    reuse: float = 0.0,
    guess: Guess | None = None,
    matrix_free: bool = False,
) -> Minimum[Kind]:
    """Newton's method from x. `reuse` is as for `newton`. See `implicit_root` for derivatives."""
    stopping = stopping.under(driver, x.size)
    rate, fallback = reuse or None, None if guess is None else x  # None shapes the program
    guess = guess or Guess(x, None, np.False_)
    # What the step is given where it reads no Hessian, or only the estimate.
    estimate = guess.hessian if guess.hessian is not None else _identity(x, matrix_free)

    def step(state: _State, found: Evaluation) -> _State:
        new = driver.run(_step, state, found._replace(aux=None), stopping, rate, fallback)
        if driver.on_step is not None and new.progress.steps > state.progress.steps:
            driver.on_step(new.progress.error)
        return new

    def with_matrix(state: _State) -> tuple[_State, Any]:
        estimated = state.guessing & (guess.hessian is not None)
        found = driver.branch(
            not reuse or state.newton.refresh & ~estimated,
            lambda: objective(state.x, True),
            lambda: objective(state.x, False)._replace(hessian=estimate),
        )
        return step(state, found), found.aux

    def with_products(state: _State) -> tuple[_State, Any]:
        """Only a point that is accepted is worth a solve, so the optimiser sees it twice.

        Having accepted it, the optimiser stays there and sets `refresh`, to ask for the direction.
        """
        at, found = state.x, objective(state.x, False)

        def solved() -> Evaluation:
            hessian = found.hessian()
            if isinstance(hessian, Products):
                hessian = newton_direction(driver, at, found.grad, hessian, stopping.tolerance)
            return found._replace(hessian=hessian)

        searched = driver.branch(
            state.newton.refresh,
            lambda: state,
            lambda: step(state, found._replace(hessian=estimate)),
        )
        accepted = searched.running & searched.newton.refresh & (searched.x == at).all()
        state = driver.branch(accepted, lambda: step(searched, solved()), lambda: searched)
        return state, found.aux

    x = driver.branch(guess.usable, lambda: guess.x, lambda: x)
    state = _State(x, first_state(x, matrix_free), Progress.start(x.dtype), guess.usable, np.True_)
    turn = with_products if matrix_free else with_matrix
    (_, last, progress, *_), aux = driver.repeat(lambda state: state.running, turn, state)
    return Minimum(last.x, progress.status, progress.steps, last.metric.whitener, aux)  # type: ignore[arg-type]


def _step(
    state: _State,
    found: Evaluation,
    stopping: Stopping,
    reuse: jax.Array | None,
    fallback: jax.Array | None,
) -> _State:
    """Hand one evaluation to the optimiser, and judge the point if it is accepted."""
    x, before = state.x, state.newton
    given = {"value": found.value, "hessian": found.hessian, "value_noise": stopping.value_noise(x)}
    updates, after = newton(reuse=0.0 if reuse is None else reuse).update(
        found.grad, before, x, **given
    )

    def judged() -> tuple[Progress, jax.Array]:
        new = before.search.trials > 0
        progress = _where(new, state.progress.after_step(jnp.any(x != before.x)), state.progress)
        return judge(progress, x, found, after.metric, stopping, new)

    due = after.accepted & (state.progress.status == RUNNING)
    progress, back = jax.lax.cond(due, judged, lambda: (state.progress, jnp.array(False)))
    earlier = before.x
    if fallback is not None:
        # By convexity, this bounds by how many nats a row the guess is worse than the start.
        loss = dot(found.grad, x - fallback)
        poor = state.guessing & ~(jnp.isfinite(found.value) & (loss < 1))
        progress = _where(poor, Progress.start(x.dtype), progress)
        back, earlier = back | poor, jnp.where(poor, fallback, earlier)
    x, after = jax.lax.cond(
        back,
        lambda: (earlier, after.at(earlier)),
        lambda: (optax.apply_updates(x, updates), after),
    )
    return _State(x, after, progress, jnp.array(False), (progress.status == RUNNING) | back)


def _identity(x: Array, matrix_free: bool) -> Any:
    ones = np.ones(x.size, x.dtype)
    return Solved(ones, ones.sum(), ones) if matrix_free else np.diag(ones)


def _where(test: Flag | bool, a: Progress, b: Progress) -> Progress:
    return jax.tree.map(lambda a, b: jnp.where(test, a, b), a, b)
