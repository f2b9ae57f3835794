"""One round of a solve: minimise the dual under one whitening, and say what is to follow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from expfam_jax._core.arrays import Array, Flag
from expfam_jax._core.errors import Status
from expfam_jax._rows import rounding
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.objective import Objective, Terms
from expfam_jax._rows.passes import total_of
from expfam_jax.maxent._dual.links import Distance
from expfam_jax.maxent._dual.penalty import DualPenalty, Proximal
from expfam_jax.optimize._given import minimize_with
from expfam_jax.optimize._loop import Guess, Minimum
from expfam_jax.optimize._stopping import Stopping

# How many times the whitening may be renewed under the weights reached.
_RENEWALS = 2


class Point(NamedTuple):
    """Where the solver stands."""

    multipliers: Array
    intercept: Array | np.floating
    """Zero where A normalises the weights."""
    value: Array
    """Of A, where it normalises the weights, and else zero."""
    moments: Array
    proximal: Proximal | None


class Course(NamedTuple):
    """How the rounds have gone."""

    status: Array | np.int32 = np.int32(Status.OK)
    """What it would be if no round followed: MAX_STEPS while there is more to do."""
    steps: Array | np.int32 = np.int32(0)
    rounds: Array | np.int32 = np.int32(0)
    renewals: Array | np.int32 = np.int32(0)
    distorted: Flag = np.False_
    """Whether the weights have ever all but vanished in some direction."""
    again: Flag = np.True_
    renew: Flag = np.True_
    """Whether the next round is to whiten first."""


class Round(NamedTuple):
    """It starts at x = 0, from the multipliers in the penalty."""

    terms: Terms
    stopping: Stopping
    guess: Guess | None
    value: Array
    """As in `Point`, before the round."""
    course: Course
    max_steps: Array
    """Of all rounds."""


def take(
    rows: Rows, data: Any, plan: Round, *, projected: Flag | bool, reuse: float, optimizer: Any
) -> tuple[tuple[Point, Course], tuple[Array, Array]]:
    """A `Stage`. It takes each row's log prior and score, and gives its score and weight."""
    objective, link = Objective(rows, plan.terms, data, projected), plan.terms.loss
    found: Minimum[Array] | Minimum[jax.Array]
    if optimizer is None:
        found = objective.minimize(objective.zeros, plan.stopping, reuse, plan.guess)
    else:
        found = minimize_with(optimizer, objective, objective.zeros, plan.stopping)
    value, (mass, sums), _ = found.aux
    value = value * link.normalised
    total, (scores, weights) = objective.fold_scores(found.x, Partial(_weigh, link, value))
    weights = weights / total
    # Sums over projected rows are not those of the columns.
    moments = rows.branch(objective.projected, lambda: total_of(rows, weights), lambda: sums / mass)
    plan = plan._replace(guess=None, value=plan.value + value)
    return rows.run(_advance, plan, found, moments + rows.origin), (scores, weights)


def _weigh(
    link: Distance, value: jax.Array, moves: jax.Array, data: Any, mask: jax.Array
) -> tuple[jax.Array, Any]:
    log_prior, offset = data
    scores = offset + moves - value  # so that those of the rows with weight keep their digits
    weights = jnp.where(mask & (log_prior > -jnp.inf), link.weights(scores, log_prior), 0)
    return weights.sum(), (scores, weights)


def _advance(plan: Round, found: Minimum[jax.Array], moments: jax.Array) -> tuple[Point, Course]:
    penalty: DualPenalty = plan.terms.penalty  # type: ignore[assignment]
    multipliers, proximal, course = penalty.at(found.x), penalty.proximal, plan.course
    intercept = 0 * plan.value if penalty.intercept is None else penalty.intercept + found.x[0]

    # The anchors of intervals move after each round, until they rest.
    moving = jnp.array(False)
    if proximal is not None:
        moved, slope = proximal.advance(multipliers)
        tolerance = rounding.attainable(2 * plan.stopping.tolerance)
        moving = (found.status == Status.OK) & (slope > tolerance)
        proximal = jax.tree.map(lambda a, b: jnp.where(moving, a, b), moved, proximal)

    distorted = rounding.distorted(found.whitener)
    renew = ~moving & (distorted | (found.status != Status.OK)) & (course.renewals < _RENEWALS)
    steps = course.steps + found.steps + (moving & (found.steps == 0))
    status = jnp.where(moving, Status.MAX_STEPS, found.status).astype(np.int32)
    hopeless = (status == Status.INFEASIBLE) | ~jnp.isfinite(moments).all()
    return Point(multipliers, intercept, plan.value, moments, proximal), Course(
        status=status,
        steps=steps,
        rounds=course.rounds + 1,
        renewals=course.renewals + renew,
        distorted=course.distorted | distorted,
        again=(renew | (status == Status.MAX_STEPS)) & (steps < plan.max_steps) & ~hopeless,
        renew=renew,
    )
