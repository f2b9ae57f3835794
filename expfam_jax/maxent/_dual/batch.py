"""Many problems with plain equalities at once: the solver's step and objective, mapped over them.

They share one whitening. A problem that is not plainly solved is left to the caller, who can seek
its boundary or its conflict.
"""

import functools
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind
from expfam_jax._core.errors import Status
from expfam_jax._rows import rounding
from expfam_jax._rows.blocks import rmatvec
from expfam_jax._rows.objective import Coordinates, Objective, Terms
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.sources import Room, Source
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.links import Distance
from expfam_jax.maxent._dual.penalty import DualPenalty
from expfam_jax.optimize._drivers import Eager
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation
from expfam_jax.optimize._stopping import Stopping

MOST_COLUMNS = 256
"""With more, each problem is better solved by itself."""

_STEPS = 40
# From this many products for a Hessian, problems that share their rows share one Hessian too.
_SHARED_HESSIAN = 2**22


class Lanes(NamedTuple):
    """Each has a first axis that runs over the problems."""

    log_prior: Array
    """Of shares that sum to one; −inf for a row that is left out."""
    targets: Array
    """Whitened."""
    link: Distance


class Solved(NamedTuple, Generic[Kind]):
    ok: Kind
    steps: Kind
    weights: Kind
    x: Kind
    """The intercept, and the multipliers of the whitened columns less their targets."""


def stacked(links: list[Distance]) -> Distance:
    return jax.tree.map(lambda *each: np.array(each), *links)


def solve_on_shared_rows(
    white: np.ndarray, offset: np.ndarray, prior: np.ndarray, lanes: Lanes, settings: Settings
) -> Solved[np.ndarray]:
    """Problems near the one whose `prior` is solved by the scores `offset`."""
    given = white, offset, prior, lanes, settings.tolerance, min(settings.max_steps, _STEPS)
    return Eager().run(_on_shared_rows, *given)


def solve_on_own_rows(
    source: Source, centre: Array, basis: np.ndarray, lanes: Lanes, settings: Settings
) -> tuple[Solved[np.ndarray], np.ndarray]:
    """With their raw moments. `source` holds the rows of one problem after another."""
    size = source.shape[0]
    given = source.chunk(slice(0, size), Room(size, size)), centre, basis, lanes
    return Eager().run(_on_own_rows, *given, settings.tolerance, min(settings.max_steps, _STEPS))


def _on_own_rows(
    chunk: Any, centre: jax.Array, basis: jax.Array, lanes: Lanes, *limits: Any
) -> Any:
    count, size = lanes.log_prior.shape

    def one(given: tuple[jax.Array, Lanes]) -> tuple[Solved[jax.Array], jax.Array]:
        block, lane = chunk.block(given[0] * size, size), given[1]
        rows = Resident(block.project(centre, basis) - lane.targets)
        found = _solve(rows, jnp.zeros(size), None, limits, lane._replace(targets=0 * lane.targets))
        return found, rmatvec(block, found.weights)

    return jax.lax.map(one, (jnp.arange(count), lanes))


def _on_shared_rows(
    white: jax.Array, offset: jax.Array, prior: jax.Array, lanes: Lanes, *limits: Any
) -> Solved[jax.Array]:
    rows = Resident(white)
    if white.size * white.shape[1] < _SHARED_HESSIAN:
        return jax.lax.map(functools.partial(_solve, rows, offset, None, limits), lanes)
    rows.whole = False  # a block serves all the problems while it is in cache
    first = jax.tree.map(lambda a: a[0], lanes)._replace(log_prior=jnp.log(prior))
    objective = _objective(rows, offset, first)
    hessian = objective(jnp.asarray(objective.zeros), True).hessian
    return jax.vmap(functools.partial(_solve, rows, offset, hessian, limits))(lanes)


def _objective(rows: Resident, offset: jax.Array, lane: Lanes) -> Objective:
    free, zeros = not lane.link.normalised, jnp.zeros(rows.columns)
    noise = np.append(0, np.ones(rows.columns))
    penalty = DualPenalty(None, None, zeros, jnp.zeros(()) if free else None, noise, 0 * noise)
    terms = Terms(lane.link, Coordinates(lane.targets, None, free), penalty)
    return Objective(rows, terms, (lane.log_prior, offset), False)


def _solve(
    rows: Resident, offset: jax.Array, hessian: jax.Array | None, limits: Any, lane: Lanes
) -> Solved[jax.Array]:
    objective, (tolerance, max_steps), link = _objective(rows, offset, lane), limits, lane.link
    stopping = Stopping(tolerance / 2, tolerance / 2, max_steps=max_steps)

    def evaluate(x: jax.Array, _: bool) -> Evaluation:
        found, scores = objective.with_scores(x, hessian is None)
        found = found._replace(aux=(scores, found.aux))
        return found if hessian is None else found._replace(hessian=hessian)

    x, reuse = jnp.asarray(objective.zeros), 0.0 if hessian is None else 0.9
    result = minimize(rows, evaluate, x, stopping, reuse=reuse)
    scores, (value, (mass, sums), _) = result.aux
    value = value * link.normalised
    weights = link.weights(scores + offset - value, lane.log_prior)
    weights = jnp.where(lane.log_prior > -jnp.inf, weights, 0)
    miss = sums / mass - lane.targets
    ok = (result.status == Status.OK) & (
        jnp.max(abs(miss), initial=0) <= 10 * rounding.attainable(tolerance)
    )
    # Weights that all but vanish suggest a boundary, on which they should be exactly zero.
    ok &= ~jnp.any((abs(weights) < 1e-7 * jnp.exp(lane.log_prior)) & link.vanishes)
    return Solved(ok, result.steps, weights / weights.sum(), result.x.at[0].add(-value))
