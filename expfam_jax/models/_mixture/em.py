"""Expectation–maximisation for a mixture: the loop, and the choice among restarts."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.errors import Status
from expfam_jax._core.lanes import in_groups
from expfam_jax._special.functions.matrices import identity
from expfam_jax.families import Distribution, Family, Summary
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._fitting.summary import _solve
from expfam_jax.models._mixture.guard import maximize
from expfam_jax.models._mixture.passes import Rows, as_rows, detached, expect, pool
from expfam_jax.models._mixture.start import start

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


class Run(NamedTuple):
    """Where EM has got to. `value` and `history` are mean log-likelihoods."""

    member: Distribution
    shares: Array
    value: Array
    history: Array
    steps: Array
    collapsed: Array
    status: Array


@jax.jit(static_argnums=3)
def prepare(family: Family, x: Array, weights: Array, components: int) -> tuple[Problem, Array]:
    """The problem, and which points can occur."""
    ndim = family._event_ndim(x.shape[1:])
    supported = family._over(lambda f, x: f._in_support(x, weights.dtype), (x, ndim))
    rows = as_rows(x, weights / weights.max(), components)
    pooled = jax.tree.map(_widened, pool(family, rows), is_leaf=lambda b: isinstance(b, Scatter))
    member, status = _solve(pooled._replace(family=family))
    usable = supported.all() & jnp.all((weights >= 0) & (weights < jnp.inf)) & (weights.max() > 0)
    status = jnp.where(usable, status, Status.INVALID_INPUT)
    return Problem(rows, pooled, detached(member), status), supported


@jax.jit(static_argnames=("components", "restarts", "max_steps", "report"))
def best_run(
    family: Family,
    problem: Problem,
    origin: Any,
    tolerance: Array,
    components: int,
    restarts: int | None,
    max_steps: int,
    report: Callable[[Any, Any], None] | None = None,
) -> Run:
    """`origin` is a key, or without `restarts` the member and shares to start from."""

    def copies(tree: Any) -> Any:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (components, *a.shape)), tree)

    def given(family: Family, problem: Problem, tolerance: Array, origin: Any) -> Run:
        unused, (member, shares) = copies(problem.pooled), origin
        return _iterate(family, problem, unused, member, shares, tolerance, max_steps, report)

    def seeded(family: Family, problem: Problem, tolerance: Array, key: Array, lane: Array) -> Run:
        clusters = start(family, problem.rows, components, key, lane % 2 == 1)
        member = copies(problem.member)
        return _iterate(family, problem, clusters, member, None, tolerance, max_steps, report)

    if restarts is None:
        return in_groups(given, _no_derivative, 1)(family, problem, tolerance, origin)
    lanes = jnp.arange(restarts)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(origin, lanes)
    grouped = in_groups(seeded, _no_derivative, problem.rows.x.size * components)
    runs = jax.vmap(grouped, (None, None, None, 0, 0))(family, problem, tolerance, keys, lanes)
    # A collapse can make the likelihood as high as it likes, so the count of them comes first.
    faults = jnp.where(jnp.isfinite(runs.value), runs.collapsed.sum(axis=1), components + 1)
    best = jnp.argmax(jnp.where(faults == faults.min(), runs.value, -jnp.inf))
    run = jax.tree.map(lambda leaf: leaf[best], runs)
    order = jnp.argsort(-run.shares)
    member = jax.tree.map(lambda leaf: leaf[order], run.member)
    return run._replace(member=member, shares=run.shares[order], collapsed=run.collapsed[order])


def _iterate(
    family: Family,
    problem: Problem,
    summary: Summary,
    member: Distribution,
    shares: Array | None,
    tolerance: Array,
    max_steps: int,
    report: Callable[[Any, Any], None] | None,
) -> Run:
    """Step 0 is the start: `member` if it comes with `shares`, or else the fit to `summary`."""
    dtype, components = tolerance.dtype, len(summary.count)

    def step(state: tuple[Run, Summary]) -> tuple[Run, Summary]:
        run, summary = state
        starting = run.steps < 0
        new, collapsed = jax.vmap(maximize, (None, 0, None, 0, None))(
            family, summary, problem.pooled, run.member, starting
        )
        # A cluster that starts empty gets a chance.
        counts = jnp.where(starting & (summary.count == 0), summary.count.mean(), summary.count)
        ahead = new, counts / counts.sum()
        if shares is not None:
            ahead = _either(starting, (member, shares), ahead)
        summary, (value, size) = expect(family, problem.rows, *ahead)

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
        if report is not None:
            jax.debug.callback(report, run.steps + 1, value)
        history = run.history.at[run.steps + 1].set(value)
        after = Run(*ahead, value, history, run.steps + 1, collapsed, status)
        run = _either(starting | (monotone & (blind | (gain >= 0))), after, run)
        return run._replace(collapsed=collapsed & ~starting, status=status), summary

    def unfinished(state: tuple[Run, Summary]) -> Array:
        return (state[0].status == Status.MAX_STEPS) & (state[0].steps < max_steps)

    before = Run(
        member,
        jnp.zeros(components, dtype),
        jnp.array(-jnp.inf, dtype),
        jnp.zeros(max_steps + 1, dtype),
        jnp.int32(-1),
        jnp.zeros(components, bool),
        jnp.int32(Status.MAX_STEPS),
    )
    run, _ = jax.lax.while_loop(unfinished, step, (before, summary))
    return run._replace(
        history=jnp.where(jnp.arange(max_steps + 1) <= run.steps, run.history, run.value),
        status=jnp.where(run.collapsed.any(), Status.INFEASIBLE, run.status).astype(jnp.int32),
    )


def _widened(block: Any) -> Any:
    """Distant clusters lie on a line within rounding, though each has a covariance of its own."""
    if not isinstance(block, Scatter):
        return block
    return block._replace(value=block.value * (1 + identity(block.value) / 8))


def _either(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _no_derivative(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "`mixture` cannot be differentiated. Fit to `jax.lax.stop_gradient` of the inputs; the "
        "fit's `log_prob` and `responsibilities` have derivatives."
    )
