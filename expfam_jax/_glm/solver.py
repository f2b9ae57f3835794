"""The plain fit of a GLM on any rows: whiten, minimise, judge. All of it can be traced."""

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._glm import robust
from expfam_jax._glm.design import Ridge
from expfam_jax._glm.figures import Figures, conclude, means_of
from expfam_jax._glm.links import Barrier
from expfam_jax._glm.model import Limits, Model, descend, set_up
from expfam_jax._glm.response import Response
from expfam_jax._glm.terms import Cases, Survey
from expfam_jax._glm.verdict import Solution, judge
from expfam_jax._glm.weights import Size
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.rounding import epsilon
from expfam_jax._rows.whitening import Roles
from expfam_jax.optimize._implicit import implicit_root


def solve(
    model: Model, survey: Survey, roles: Roles, limits: Limits, live: Model | None = None
) -> Solution:
    """The solution is differentiable in `live`, of which `model` is then a stopped copy."""
    setup, pilot = set_up(model, survey, roles)
    objective = setup.objective(model)
    found = descend(objective, setup.start, setup.stopping(model, limits), pilot)
    if live is None:
        x, (end, scores) = found.x, objective.with_scores(found.x, True)
    else:
        setup = setup._replace(ridge=Ridge.of(setup.design, live.response, live.alpha))
        varying = setup.objective(live)
        x = implicit_root(lambda x: varying(x, False).grad, found.x)
        end, scores = varying.with_scores(x, True)
    stopped = end if live is None else jax.lax.stop_gradient(end)
    verdict = judge(objective, setup.start, found, stopped)
    return Solution(setup, x, end.hessian, scores, verdict, found.steps)


@compiled(static_argnames=("intercept", "sandwich", "kind"))
def fit_resident(
    x: Array,
    response: Response,
    cases: Cases,
    alpha: Array,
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
    survey = model.survey()
    valid = (survey.unsupported == 0) & (alpha >= 0) & jnp.all(weights >= 0) & (total > 0)
    for leaf in jax.tree.leaves((x, data[1:])):
        valid &= jnp.all(jnp.isfinite(leaf))
    roles = Roles.of(active, None)._replace(centred=intercept)
    solution = solve(model, survey, roles, (limits[0], jnp.where(valid, limits[1], 1)), live)
    means = means_of(live, solution.setup.loss(live), solution.scores)
    figures = (robust.by_rows if sandwich else conclude)(live, solution, means)
    status = figures.status
    if Barrier.around(response) is not None:
        # Beside the endless curvature at an edge, every other direction would pass for flat.
        stiff = jnp.trace(solution.hessian) > solution.x.size * epsilon(x) ** -0.25
        status = jnp.where(stiff & (status != Status.OK), Status.STALLED, status)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(np.int32)
    return figures.only(active)._replace(status=status)
