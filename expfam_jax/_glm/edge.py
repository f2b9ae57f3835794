"""A maximum at which some means lie on the edge of their domain, reached behind a `Barrier`."""

import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.errors import Status
from expfam_jax._glm import terms
from expfam_jax._glm.model import Limits, Model, Setup
from expfam_jax._glm.verdict import Solution, judge

# The last leaves a mean about so far from its edge, where the errors still keep seven digits.
_HEIGHTS = 1e-3, 1e-5, 1e-7, 1e-9


def solve(model: Model, setup: Setup, limits: Limits) -> tuple[Model, Solution]:
    """Lower the barrier in stages. Gives the model with the last, and its solution."""
    steps: Array | np.int32
    x, steps, spread = setup.start, np.int32(0), setup.design.scale.spread
    for height in _HEIGHTS:
        model = model._replace(response=model.response._replace(height=height * spread))
        stopping = setup.stopping(model, (limits[0], limits[1] - steps))
        if height > _HEIGHTS[-1]:
            stopping = stopping._replace(tolerance=height)
        found = setup.objective(model, "convex").minimize(x, stopping, 0.0)
        x, steps = found.x, steps + found.steps
        if found.status != Status.OK:
            break
    end, scores = setup.objective(model).with_scores(x, True)
    capped = setup.objective(model, "capped")
    verdict = judge(capped, setup.start, found, capped(x, True))
    return model, Solution(setup, x, end.hessian, scores, verdict, steps, barrier=_HEIGHTS[-1])


def rows_on_edge(model: Model, solution: Solution) -> np.ndarray:
    loss = solution.setup.loss(model)
    gaps = model.at_rows(terms.gaps, loss.eta(solution.scores))
    return (gaps < solution.barrier**0.5 * abs(loss.whitener[0, 0])) & (model.cases.shares > 0)  # type: ignore[operator]
