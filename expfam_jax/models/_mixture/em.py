"""Expectation–maximisation: the loop, and the choice among restarts."""

import math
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
from expfam_jax._special.functions.matrices import diagonal, identity, is_resolved
from expfam_jax.families import Distribution, Family, Summary
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._fitting.summary import _solve
from expfam_jax.models._mixture.guard import maximize
from expfam_jax.models._mixture.parts import detached, each_part, has_matrix
from expfam_jax.models._mixture.passes import Rows, as_rows, expect, pool
from expfam_jax.models._mixture.prior import WIDENING, Prior, constant_columns, costs, regularized
from expfam_jax.models._mixture.start import Sample, start
from expfam_jax.models._mixture.zeros import as_logits, pinned

# The roundings of a row's log p by which the mean log-likelihood may seem to fall.
_ROUNDINGS = 128
# The fewest steps over which to look for a gain that rounding hides in each one.
_WINDOW = 8
# A component counts as up to so many faults, by the share of its directions that rest on the prior.
_GRADES = 4


class Problem(NamedTuple):
    """The data, and one member that covers them all, as the guard's point of reference."""

    rows: Rows
    pooled: Summary
    member: Distribution
    status: Array
    sample: Sample
    given: Any = None
    """What the latent law needs besides."""
    prior: Prior | None = None
    zeros: Any = None
    """For each part, a mask of the chances that `init` has fixed."""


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
        family: Family, problem: Problem, member: Distribution, shares: Any, costs: Any
    ) -> tuple[Summary, Any, Array]:
        """The components' summaries, the next shares, and the means of log p and of its size.

        A prior's `costs`, if any, are taken from the components' log densities.
        """
        summary, means = expect(family, problem.rows, problem.pooled, member, shares, costs)
        return summary, summary.count / summary.count.sum(), means

    @staticmethod
    def occupancy(shares: Any) -> Any:
        """The share of the rows that each component holds."""
        return shares

    @staticmethod
    def sort(problem: Problem, shares: Any) -> tuple[Array, Any]:
        """The order in which to report the components, and the shares in it."""
        order = jnp.argsort(-shares)
        return order, shares[order]


class Run(NamedTuple):
    """Where EM has got to. `value` and `history` are mean log-likelihoods, less a prior's cost."""

    member: Distribution
    shares: Any
    value: Array
    history: Array
    steps: Array
    collapsed: Array
    status: Array
    resting: Array
    """For each component, about how many directions the prior decides, constant columns aside."""


class State(NamedTuple):
    """A run, and what its next step starts from."""

    run: Run
    summary: Summary
    shares: Any
    on: Array
    """Which components have the prior."""
    starting: Array


@compiled(static_argnums=3)
def prepare(
    family: Family, given: Rows, sample: Sample, components: int
) -> tuple[Problem, Array, Array]:
    """The problem, which points can occur, and whether columns of a normal are collinear."""
    x, weights, _, trials = given
    own = family if trials is None else family._replace(_known={"total_count": trials})
    ndim = family._event_ndim(x.shape[1:])
    supported = own._over(lambda f, x: f._in_support(x, weights.dtype), (x, ndim))
    rows = as_rows(family, given._replace(weights=weights / weights.max()), components)
    pooled, collinear = pool(family, rows), jnp.array(False)
    for _, part in each_part(family, pooled):
        if isinstance(block := part._blocks[0], Scatter):
            varying = block.value + identity(block.value) * (block.value == 0)
            collinear |= ~is_resolved(varying, diagonal(varying)).all()
    pooled = jax.tree.map(_widened, pooled, is_leaf=lambda b: isinstance(b, Scatter))
    member, status = _solve(pooled._replace(family=family))
    usable = supported.all() & jnp.all((weights >= 0) & (weights < jnp.inf)) & (weights.max() > 0)
    status = jnp.where(usable, status, Status.INVALID_INPUT)
    return Problem(rows, pooled, detached(member), status, sample), supported, collinear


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
            report(
                last[-1] - last[0], max(steps - before, 1), f"mean log-likelihood {last[-1]:.7g}"
            )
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
    # A collapse can make the likelihood as high as it likes, and a prior only caps it.
    varying = math.prod(problem.rows.x.shape[2:])
    varying -= 0 if problem.prior is None else constant_columns(problem.prior)
    grades = jnp.minimum(jnp.ceil(_GRADES * runs.resting / jnp.maximum(varying, 1)), _GRADES)
    if problem.prior is not None and problem.prior.rescues is None:
        # A prior that was asked for may well outweigh the spread of a sound component.
        rows = plan.latent.occupancy(runs.shares) * jnp.count_nonzero(problem.rows.weights)
        grades = jnp.where(rows < varying + 0.5, grades, 0)
    faults = jnp.where(runs.collapsed, _GRADES * plan.components + 1, grades).sum(axis=1)
    faults = jnp.where(jnp.isfinite(runs.value), faults, jnp.inf)
    best = jnp.argmax(jnp.where(faults == faults.min(), runs.value, -jnp.inf))
    run = jax.tree.map(lambda leaf: leaf[best], runs)
    order, shares = plan.latent.sort(problem, run.shares)
    member = jax.tree.map(lambda leaf: leaf[order], run.member)
    marks = {"collapsed": run.collapsed[order], "resting": run.resting[order]}
    return run._replace(member=member, shares=shares, **marks)


@compiled(static_argnums=0)
def unpenalized(plan: Plan, family: Family, problem: Problem, run: Run) -> tuple[Array, Array]:
    """The mean log-likelihood of a run under a prior, and which components rest on that."""
    assert problem.prior is not None
    value = plan.latent.expect(family, problem, run.member, run.shares, None)[2][0]
    return value, (run.resting > 0) | (constant_columns(problem.prior) > 0)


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
        if problem.prior is not None and any(problem.prior.spreads):
            # With too few distinct rows, a spare normal survives only as the twin of another.
            own = jnp.where(summary.count > 0, jnp.arange(components), summary.count.argmax())
            summary = jax.tree.map(lambda leaf: leaf[own], summary)
    before = Run(
        member,
        shares,
        jnp.array(-jnp.inf, dtype),
        jnp.zeros(max_steps + 1, dtype),
        jnp.int32(-1),
        jnp.zeros(components, bool),
        jnp.int32(Status.MAX_STEPS),
        jnp.zeros(components, dtype),
    )
    on = jnp.full(components, problem.prior is not None and problem.prior.rescues is None)
    return State(before, summary, shares, on, jnp.array(True))


def _advance(
    plan: Plan,
    from_member: bool,
    family: Family,
    problem: Problem,
    tolerance: Array,
    state: State,
    until: Any,
) -> State:
    """Step 0 is the start: the run's own member, or else the fit to the first summary.

    When a component is given the prior, the objective changes, so the steps count from 0 again.
    """
    dtype, prior = tolerance.dtype, problem.prior

    def step(state: State) -> State:
        run, summary, shares, on, starting = state
        first = run.steps < 0
        new, collapsed = _maximize(family, problem, state)
        ahead = _either(starting, run.member, new) if from_member else new, shares
        summary, shares, value, size, resting = _expect(plan, family, problem, *ahead, on)

        gain, rounding = value - run.value, _ROUNDINGS * jnp.finfo(dtype).eps * (1 + size)
        # On a flat likelihood, gains that are each lost in rounding add up to one that matters.
        blind, since = tolerance < rounding, run.steps - jnp.maximum(_WINDOW, run.steps // 3)
        level = (since >= 0) & (jnp.maximum(value, run.value) - run.history[since] <= tolerance)
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, ahead, (run.member, run.shares)))
        done = jnp.where(blind, level | (jnp.stack(same).all() & ~first), gain <= tolerance)
        status = jnp.where(done, Status.OK, Status.MAX_STEPS)
        monotone = jnp.isfinite(value) & (gain >= -jnp.maximum(rounding, tolerance))
        status = jnp.where(monotone, status, Status.STALLED).astype(jnp.int32)
        value = jnp.where(first, value, jnp.maximum(value, run.value))
        history = run.history.at[run.steps + 1].set(value)
        after = Run(*ahead, value, history, run.steps + 1, collapsed, status, resting)
        run = _either(first | (monotone & (blind | (gain >= 0))), after, run)
        run = run._replace(collapsed=collapsed & ~starting, status=status)
        following = State(run, summary, shares, on, jnp.array(False))
        if prior is None or prior.rescues is None:
            return following
        needy = run.collapsed & (state.summary.count > 0)
        if has_matrix(family):  # one that is nearly singular spoils a step before it collapses
            needy |= (status == Status.STALLED) & ~starting
        anew = state.run._replace(steps=jnp.int32(-1), value=jnp.array(-jnp.inf, dtype))
        return _either((needy & ~on).any(), state._replace(run=anew, on=on | needy), following)  # type: ignore[no-any-return]

    def unfinished(state: State) -> Array:
        return (state.run.status == Status.MAX_STEPS) & (state.run.steps < until)

    return jax.lax.while_loop(unfinished, step, state)


def _maximize(family: Family, problem: Problem, state: State) -> tuple[Distribution, Array]:
    summary, old, zeros = state.summary, state.run.member, problem.zeros
    if problem.prior is not None:
        summary = jax.vmap(regularized, (None, None, 0, 0))(
            family, problem.prior, summary, state.on
        )
    new, collapsed = jax.vmap(maximize, (None, 0, None, 0, None))(
        family, summary, problem.pooled, as_logits(family, old), state.starting
    )
    new = new if zeros is None else pinned(family, new, old, zeros)
    return new, collapsed | (state.summary.count == 0)


def _expect(
    plan: Plan, family: Family, problem: Problem, member: Distribution, shares: Any, on: Array
) -> tuple[Summary, Any, Array, Array, Array]:
    """The E step under the prior, with the objective, its size, and a run's `resting`."""
    prior, each, paid = problem.prior, None, jnp.zeros(len(on), problem.rows.weights.dtype)
    if prior is not None:
        each, paid = jax.vmap(costs, (None, None, 0, 0))(family, prior, member, on)
    fixed = prior is not None and prior.share is None
    summary, shares, means = plan.latent.expect(
        family, problem, member, shares, None if fixed else each
    )
    value, size = means
    if fixed:
        cost = paid.sum() / problem.rows.weights.sum()
        value, size, paid = value - cost, size + cost, paid / (summary.count + prior.summary.count)  # type: ignore[union-attr]
    # A direction in which the rows do not vary costs each of them ½.
    return summary, shares, value, size, jnp.maximum(jnp.ceil(2 * paid - 0.25), 0)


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
    return block._replace(value=block.value * (1 + identity(block.value) * WIDENING))


def _either(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _no_derivative(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "An EM fit cannot be differentiated. Fit to `jax.lax.stop_gradient` of the inputs; the "
        "fit's `log_prob` and `responsibilities` have derivatives."
    )
