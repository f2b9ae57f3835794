"""A GLM's part in a sandwich: its observed Hessian, and the scores of its rows."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._glm import terms
from expfam_jax._glm.figures import Figures, Means, conclude
from expfam_jax._glm.model import Model, Setup
from expfam_jax._glm.verdict import Solution
from expfam_jax._inference import unseen
from expfam_jax._inference.sandwich import Meat, Robust, group_sums
from expfam_jax._rows.sources import Source


def by_rows(model: Model, solution: Solution, means: Means) -> Figures:
    """With errors for independent rows. It can be traced."""
    solution = _observed(model, solution)
    squared = model.cases._replace(shares=model.size.squared(model.cases.shares))
    squares = solution.setup.information(model._replace(cases=squared), solution.x, "scores")
    meat = meat_of(model, solution, means, squares, Robust(), None)
    return conclude(model, solution, means, meat)


def by_clusters(
    model: Model, solution: Solution, means: Means, source: Source, design: Robust
) -> Figures:
    setup, solution = solution.setup, _observed(model, solution)
    slopes = model.at_rows(terms.derivatives, setup.loss(model).eta(solution.scores))[0]
    scores = scores_of(model, setup, slopes, design)
    sums = group_sums(source, design.units(len(scores)), scores, setup.design.given)

    def information(factors: np.ndarray) -> Array:
        return setup.information(model.weighted(factors), solution.x, "expected")

    squares: Any = sum(some.T @ some for some in sums)
    meat = meat_of(model, solution, means, squares, design, information)
    return conclude(model, solution, means, meat)


def scores_of(model: Model, setup: Setup, slopes: np.ndarray, design: Robust) -> np.ndarray:
    """The rows' `slopes` in η, weighted and scaled so that a meat is their sums' square."""
    shares, size, scale = model.cases.shares, model.size, setup.design.scale
    squared = size.squared(shares) if design.clusters is None else shares**2 * size.total
    return np.nan_to_num(slopes) @ scale.whitener * np.sqrt(squared / scale.spread)[:, None]


def meat_of(
    model: Model, solution: Solution, means: Means, squares: Array, design: Robust, information: Any
) -> Meat:
    """With what the `squares` miss. For clusters, `information` is as in `within_one_cluster`."""
    setup, flat = solution.setup, solution.verdict.flat
    idle, usual = setup.ridge.hessian + flat, model.size.total / model.size.count
    if (free := model.free) is not None:
        squares, idle = squares * (free & free[:, None]), idle + np.diag(~free)
    usual = usual if means.dispersion is None else usual * means.dispersion
    hessian = solution.hessian + flat
    lost, least = model.rows.run(unseen.without_scores, hessian, squares, idle, usual)
    if design.clusters is None:
        return Meat(squares, lost, None)
    # With few clusters, the scores vanish in some directions merely for want of rank.
    fitted = setup.design.given.any(axis=0).sum() * len(setup.design.scale.eta)
    lost = lost * (2 * fitted <= design.groups)
    if least < 1e-3 or model.alpha > 0:
        lost = lost + unseen.within_one_cluster(information, design.clusters)
    return Meat(squares, lost, design.groups)


def _observed(model: Model, solution: Solution) -> Solution:
    """With the loss's own Hessian, which only under the canonical link is the expected one."""
    if model.response.canonical is model.response:
        return solution
    hessian = solution.setup.information(model, solution.x, "observed")
    return solution._replace(hessian=hessian + solution.setup.ridge.hessian)
