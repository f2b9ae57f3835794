"""The plain fit of a GLM on any rows: whiten, minimise, judge."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Flag
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._glm import robust
from expfam_jax._glm.design import Ridge, Scale
from expfam_jax._glm.figures import Figures, Means, conclude, means_of
from expfam_jax._glm.links import Barrier, search_information
from expfam_jax._glm.model import Limits, Model, prepare
from expfam_jax._glm.response import Response
from expfam_jax._glm.terms import Cases
from expfam_jax._glm.verdict import Solution, Verdict, is_curved, judge
from expfam_jax._glm.weights import Size
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.objective import Objective, Terms, reuse_for
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.rounding import epsilon
from expfam_jax._rows.whitening import Roles
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import Minimum, minimize
from expfam_jax.optimize._objective import Evaluation


def solve(model: Model, scale: Scale, roles: Roles, limits: Limits) -> tuple[Solution, Means]:
    setup, stopping, guess = prepare(model, scale, roles, limits)
    objective = setup.objective(model)
    given = model.cases, objective.terms, setup.start, stopping, guess
    flags = {"projected": objective.projected, "reuse": reuse_for(model.rows)}
    (found, end, curved, means), scores = model.rows.stage(_search, *given, **flags)
    verdict = Verdict.of(found) if curved else judge(objective, setup.start, found, end)
    return Solution(setup, found.x, end.hessian, scores, verdict, found.steps), means


def _search(
    rows: Rows, cases: Cases, terms: Terms, *given: Any, projected: Flag | bool, reuse: float
) -> tuple[tuple[Minimum[Array], Evaluation, Array, Means], Array]:
    """One stage: the minimum, its Hessian, whether that `is_curved`, and the rows' misfit."""
    objective, (start, stopping, guess) = Objective(rows, terms, cases, projected), given

    def evaluate(x: Array, hessian: bool) -> Evaluation:
        found, scores = objective.with_scores(x, hessian)
        return found._replace(aux=(found._replace(aux=None), scores))

    loss: Any = terms.loss
    kind = search_information(loss.response)
    # Unless Hessians are recycled or of another kind, the last evaluation has what is needed.
    again = reuse or kind != loss.information
    own = Objective(rows, terms._replace(loss=loss._replace(information=kind)), cases, projected)
    searched: Any = own if again else evaluate
    found = minimize(rows, searched, start, stopping, reuse=reuse, guess=guess)
    end, scores = evaluate(found.x, True).aux if again else found.aux
    curved, means = rows.run(is_curved, end.hessian), means_of(rows, cases, terms.loss, scores)
    return (found._replace(aux=None, whitener=None), end, curved, means), scores


def _solve_traced(
    model: Model, live: Model, scale: Scale, roles: Roles, limits: Limits
) -> Solution:
    """The solution is differentiable in `live`, of which `model` is a stopped copy."""
    setup, stopping, guess = prepare(model, scale, roles, limits)
    objective = setup.objective(model, search_information(model.response))
    found: Minimum[Any] = objective.minimize(setup.start, stopping, reuse_for(model.rows), guess)
    setup = setup._replace(ridge=Ridge.of(setup.design, live.response, live.alpha))
    varying = setup.objective(live)
    x = implicit_root(lambda x: varying(x, False).grad, found.x)
    end, scores = varying.with_scores(x, True)
    verdict = judge(objective, setup.start, found, jax.lax.stop_gradient(end))
    return Solution(setup, x, end.hessian, scores, verdict, found.steps)


@compiled(static_argnames=("intercept", "sandwich", "kind"))
def fit_resident(
    x: jax.Array,
    response: Response,
    cases: Cases,
    alpha: jax.Array,
    limits: Limits,
    *,
    intercept: bool,
    sandwich: bool,
    kind: str,
) -> Figures:
    """A whole fit under any transform. `cases.shares` holds the weights as given, or None."""
    weights = jnp.ones_like(x, shape=len(x)) if cases.shares is None else cases.shares
    total, active = weights.sum(), np.arange(max(x.shape[1], 1)) < x.shape[1]
    x = x if active.all() else jnp.zeros_like(weights)[:, None]
    data = response, cases._replace(shares=weights / total), Size.of(weights, total, kind), alpha
    live = Model(Resident(x), *data)
    model = Model(Resident(jax.lax.stop_gradient(x)), *jax.lax.stop_gradient(data))
    scale, unsupported = model.survey()
    valid = (unsupported == 0) & (alpha >= 0) & jnp.all(weights >= 0) & (total > 0)
    for leaf in jax.tree.leaves((x, data[1:])):
        valid &= jnp.all(jnp.isfinite(leaf))
    roles = Roles.of(active, None)._replace(centred=intercept)  # type: ignore[arg-type]
    tolerance, max_steps = limits
    solution = _solve_traced(model, live, scale, roles, (tolerance, jnp.where(valid, max_steps, 1)))
    means = means_of(live.rows, live.cases, solution.setup.loss(live), solution.scores)
    figures = (robust.by_rows if sandwich else conclude)(live, solution, means)
    status = figures.status
    if Barrier.around(response) is not None:
        # Beside the endless curvature at an edge, every other direction would pass for flat.
        stiff = jnp.trace(solution.hessian) > solution.x.size * epsilon(x) ** -0.25
        status = jnp.where(stiff & (status != Status.OK), Status.STALLED, status)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(np.int32)
    return figures.only(active)._replace(status=status)
