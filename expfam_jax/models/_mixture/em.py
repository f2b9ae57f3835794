"""Expectation–maximisation: the loop, and the choice among restarts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_threads, is_accelerated
from expfam_jax._core.errors import Status
from expfam_jax._core.lanes import group_size, in_groups
from expfam_jax._core.padding import can_pad
from expfam_jax._special.functions.matrices import identity
from expfam_jax.families import Distribution, Family, Summary
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._fitting.summary import _solve
from expfam_jax.models._mixture.guard import maximize
from expfam_jax.models._mixture.passes import Rows, as_rows, detached, expect, pool
from expfam_jax.models._mixture.start import Sample, start

# The roundings of a row's log p by which the mean log-likelihood may seem to fall.
_ROUNDINGS = 128
# The fewest steps over which to look for a gain that rounding hides in each one.
_WINDOW = 8


class Problem(NamedTuple):
    """The data, and one member that covers them all, as the guard's point of reference."""

    rows: Rows
    pooled: Summary
    member: Distribution
    status: Array
    sample: Sample
    given: Any = None
    """What the latent law needs besides."""


class Latent:
    """The law of the rows' components: here independent draws, whose `shares` are their chances."""

    @staticmethod
    def clusters(
        family: Family, problem: Problem, components: int, key: Array, lane: Array
    ) -> Summary:
        """Where the restart with the number `lane` begins."""
        return start(family, problem.rows, problem.sample, components, key, lane % 2 == 1)

    @staticmethod
    def start(problem: Problem, counts: Array, key: Array) -> Any:
        """The shares that go with clusters of these sizes."""
        counts = jnp.where(counts == 0, counts.mean(), counts)  # an empty one gets a chance
        return counts / counts.sum()

    @staticmethod
    def expect(
        family: Family, problem: Problem, member: Distribution, shares: Any
    ) -> tuple[Summary, Any, Array]:
        """The components' summaries, the next shares, and the means of log p and of its size."""
        summary, means = expect(family, problem.rows, member, shares)
        return summary, summary.count / summary.count.sum(), means

    @staticmethod
    def sort(problem: Problem, shares: Any) -> tuple[Array, Any]:
        """The order in which to report the components, and the shares in it."""
        order = jnp.argsort(-shares)
        return order, shares[order]


class Run(NamedTuple):
    """Where EM has got to. `value` and `history` are mean log-likelihoods."""

    member: Distribution
    shares: Any
    value: Array
    history: Array
    steps: Array
    collapsed: Array
    status: Array


class State(NamedTuple):
    """A run, and what its next step starts from."""

    run: Run
    summary: Summary
    shares: Any


@compiled(static_argnums=4)
def prepare(
    family: Family, x: Array, weights: Array, sample: Sample, components: int
) -> tuple[Problem, Array]:
    """The problem, and which points can occur."""
    ndim = family._event_ndim(x.shape[1:])
    supported = family._over(lambda f, x: f._in_support(x, weights.dtype), (x, ndim))
    rows = as_rows(x, weights / weights.max(), components)
    pooled = jax.tree.map(_widened, pool(family, rows), is_leaf=lambda b: isinstance(b, Scatter))
    member, status = _solve(pooled._replace(family=family))
    usable = supported.all() & jnp.all((weights >= 0) & (weights < jnp.inf)) & (weights.max() > 0)
    status = jnp.where(usable, status, Status.INVALID_INPUT)
    return Problem(rows, pooled, detached(member), status, sample), supported


class Plan(NamedTuple):
    """What all runs share that is no array."""

    latent: type[Latent]
    components: int
    max_steps: int


def best_run(
    plan: Plan,
    family: Family,
    problem: Problem,
    tolerance: Array,
    origin: Any,
    restarts: int | None,
    report: Callable[[float, int, str], None] | None,
) -> Run:
    """`origin` is a key, or without `restarts` the member and shares to start from."""
    given = plan, family, problem, tolerance, origin
    if report is not None:
        return _reported(*given, restarts, report)
    if restarts is None:
        return _from_start(*given)
    # Side by side, the restarts of a chain would each take both its recursions.
    entries = problem.rows.x.size * plan.components if plan.latent is Latent else 2**62
    alone = group_size(entries) == 1 and not is_accelerated()
    if alone and can_pad(given[1:]):
        runs = in_threads(lambda lane: _restart(*given, np.int32(lane)), range(restarts))
        return _best_of(plan, problem, list(runs))
    return _together(*given, restarts, entries)


@compiled(static_argnums=0)
def _from_start(plan: Plan, *given: Any) -> Run:
    def run(family: Family, problem: Problem, tolerance: Array, origin: Any) -> Run:
        state = _first_state(plan, family, problem, tolerance, origin, None)
        return _finished(_advance(plan, True, family, problem, tolerance, state, plan.max_steps))

    return in_groups(run, _no_derivative, 1)(*given)


@compiled(static_argnums=0)
def _restart(
    plan: Plan, family: Family, problem: Problem, tolerance: Array, key: Array, lane: Array
) -> Run:
    state = _first_state(plan, family, problem, tolerance, key, lane)
    return _finished(_advance(plan, False, family, problem, tolerance, state, plan.max_steps))


def _reported(
    plan: Plan,
    family: Family,
    problem: Problem,
    tolerance: Array,
    origin: Any,
    restarts: int | None,
    report: Callable[[float, int, str], None],
) -> Run:
    """A few steps at a time. A callback from within the loop would need a CPU among the devices."""

    def run(lane: Any) -> Run:
        given, steps = (family, problem, tolerance), -1
        state = compiled(_first_state, static_argnums=0)(plan, *given, origin, lane)
        while int(state.run.status) == Status.MAX_STEPS and steps < plan.max_steps:
            until = np.int32(min(steps + 1 + max(steps, 0) // 16, plan.max_steps))
            state = compiled(_advance, static_argnums=(0, 1))(
                plan, lane is None, *given, state, until
            )
            before, steps = max(steps, 0), int(state.run.steps)
            last = np.asarray(state.run.history)[max(steps - 1, 0) : steps + 1].tolist()
            report(last[-1] - last[0], steps - before, f"mean log-likelihood {last[-1]:.7g}")
        return compiled(_finished)(state)

    if restarts is None:
        return run(None)
    return _best_of(plan, problem, [run(np.int32(lane)) for lane in range(restarts)])


@compiled(static_argnums=(0, 5, 6))
def _together(
    plan: Plan,
    family: Family,
    problem: Problem,
    tolerance: Array,
    key: Array,
    restarts: int,
    entries: int,
) -> Run:
    grouped = in_groups(partial(_restart, plan), _no_derivative, entries)
    lanes = jax.vmap(grouped, (None, None, None, None, 0))
    return _best(plan, problem, lanes(family, problem, tolerance, key, jnp.arange(restarts)))


@compiled(static_argnums=0)
def _best_of(plan: Plan, problem: Problem, runs: list[Run]) -> Run:
    return _best(plan, problem, jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs))


def _best(plan: Plan, problem: Problem, runs: Run) -> Run:
    # A collapse can make the likelihood as high as it likes, so the count of them comes first.
    faults = jnp.where(jnp.isfinite(runs.value), runs.collapsed.sum(axis=1), plan.components + 1)
    best = jnp.argmax(jnp.where(faults == faults.min(), runs.value, -jnp.inf))
    run = jax.tree.map(lambda leaf: leaf[best], runs)
    order, shares = plan.latent.sort(problem, run.shares)
    member = jax.tree.map(lambda leaf: leaf[order], run.member)
    return run._replace(member=member, shares=shares, collapsed=run.collapsed[order])


def _first_state(
    plan: Plan, family: Family, problem: Problem, tolerance: Array, origin: Any, lane: Any
) -> State:
    """Before step 0. `origin` is a key, or without a `lane` the member and shares."""
    (latent, components, max_steps), dtype = plan, tolerance.dtype
    if lane is None:
        (member, shares), summary = origin, _copies(problem.pooled, components)
    else:
        key = jax.random.fold_in(origin, lane)
        summary = latent.clusters(family, problem, components, key, lane)
        member = _copies(problem.member, components)
        shares = latent.start(problem, summary.count, key)
    before = Run(
        member,
        shares,
        jnp.array(-jnp.inf, dtype),
        jnp.zeros(max_steps + 1, dtype),
        jnp.int32(-1),
        jnp.zeros(components, bool),
        jnp.int32(Status.MAX_STEPS),
    )
    return State(before, summary, shares)


def _advance(
    plan: Plan,
    from_member: bool,
    family: Family,
    problem: Problem,
    tolerance: Array,
    state: State,
    until: Any,
) -> State:
    """Step 0 is the start: the run's own member, or else the fit to the first summary."""
    latent, dtype = plan.latent, tolerance.dtype

    def step(state: State) -> State:
        run, summary, shares = state
        starting = run.steps < 0
        new, collapsed = jax.vmap(maximize, (None, 0, None, 0, None))(
            family, summary, problem.pooled, run.member, starting
        )
        ahead = _either(starting, run.member, new) if from_member else new, shares
        summary, shares, (value, size) = latent.expect(family, problem, *ahead)

        gain, rounding = value - run.value, _ROUNDINGS * jnp.finfo(dtype).eps * (1 + size)
        # On a flat likelihood, gains that are each lost in rounding add up to one that matters.
        blind, since = tolerance < rounding, run.steps - jnp.maximum(_WINDOW, run.steps // 3)
        level = (since >= 0) & (jnp.maximum(value, run.value) - run.history[since] <= tolerance)
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, ahead, (run.member, run.shares)))
        done = jnp.where(blind, level | (jnp.stack(same).all() & ~starting), gain <= tolerance)
        status = jnp.where(done, Status.OK, Status.MAX_STEPS)
        monotone = jnp.isfinite(value) & (gain >= -jnp.maximum(rounding, tolerance))
        status = jnp.where(monotone, status, Status.STALLED).astype(jnp.int32)
        value = jnp.where(starting, value, jnp.maximum(value, run.value))
        history = run.history.at[run.steps + 1].set(value)
        after = Run(*ahead, value, history, run.steps + 1, collapsed, status)
        run = _either(starting | (monotone & (blind | (gain >= 0))), after, run)
        return State(run._replace(collapsed=collapsed & ~starting, status=status), summary, shares)

    def unfinished(state: State) -> Array:
        return (state.run.status == Status.MAX_STEPS) & (state.run.steps < until)

    return jax.lax.while_loop(unfinished, step, state)


def _finished(state: State) -> Run:
    run = state.run
    return run._replace(
        history=jnp.where(jnp.arange(len(run.history)) <= run.steps, run.history, run.value),
        status=jnp.where(run.collapsed.any(), Status.INFEASIBLE, run.status).astype(jnp.int32),
    )


def _copies(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), tree)


def _widened(block: Any) -> Any:
    """Distant clusters lie on a line within rounding, though each has a covariance of its own."""
    if not isinstance(block, Scatter):
        return block
    return block._replace(value=block.value * (1 + identity(block.value) / 8))


def _either(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _no_derivative(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "An EM fit cannot be differentiated. Fit to `jax.lax.stop_gradient` of the inputs; the "
        "fit's `log_prob` and `responsibilities` have derivatives."
    )
