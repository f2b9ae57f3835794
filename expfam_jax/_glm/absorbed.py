"""The figures of a GLM with one absorbed factor, from the blocks of its Hessian."""

from typing import NamedTuple

import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.errors import Status
from expfam_jax._glm import robust
from expfam_jax._glm.design import Ridge
from expfam_jax._glm.figures import ByTerm, Figures, Means, conclude, means_of
from expfam_jax._glm.levels import Blocks, LevelObjective, Point, flat_part
from expfam_jax._glm.model import Limits
from expfam_jax._glm.verdict import Solution, Verdict
from expfam_jax._inference import unseen
from expfam_jax._inference.sandwich import Meat, Robust, group_sums
from expfam_jax._inference.wald import Covariance
from expfam_jax.optimize._drivers import OnStep


class _Fitted(NamedTuple):
    objective: LevelObjective
    point: Point
    blocks: Blocks
    solution: Solution
    """Of the other columns, with the Schur complement as its Hessian."""
    empty: np.ndarray
    """The levels that have lost their curvature, as one with only counts of zero does."""


def fit(
    objective: LevelObjective, limits: Limits, design: Robust | None, on_step: OnStep
) -> tuple[Figures, ByTerm]:
    """The figures of the other columns, and those of the levels."""
    fitted = _solve(objective, limits, "expected" if design is None else "observed", on_step)
    _, point, blocks, solution, empty = fitted
    model, centres, flat = objective.model, blocks.centres(), solution.verdict.flat
    means = means_of(point.model.rows, point.model.cases, solution.setup.loss(model), point.scores)
    # A level's effect moves with its own score, and against the other coefficients by this much.
    through = centres @ np.linalg.inv(solution.hessian + flat)
    variances = 1 / blocks.diagonal + np.sum(through * centres, axis=1)
    if design is None:
        figures, unknown = conclude(model, solution, means), np.zeros_like(empty)
        variances *= figures.totals.dispersion
    else:
        meat, sandwiched, lost = _sandwich(fitted, means, through, design)
        figures, unknown = conclude(model, solution, means, meat), lost > unseen.SHARE * variances
        variances = sandwiched * meat.correction(model.size.count, figures.totals.freedom)

    spread = solution.setup.design.scale.spread
    errors = abs(objective.unit) * np.sqrt(variances / spread / model.size.total)
    separating = empty | (abs(centres @ flat).max(axis=1) > 1e-6)
    collinear = abs(centres @ objective.pinned).max(axis=1) > 1e-6
    unknown &= ~(separating | collinear)
    errors = np.where(collinear | unknown, np.nan, np.where(separating, np.inf, errors))
    effects = objective.unit * point.x[objective.size :, None]
    by_level = ByTerm(effects, errors[:, None], collinear, separating, unknown)
    return figures._replace(covariance=Covariance()), by_level


def _solve(objective: LevelObjective, limits: Limits, information: str, on_step: OnStep) -> _Fitted:
    """Two projectors mark the other columns' directions without curvature: `pinned` those that the
    levels can stand in for, and `flat` those that have lost it by separation."""
    found = objective.minimum(limits, on_step)
    setup, pinned, fitted = objective.setup, objective.pinned, objective.levels.fitted
    point, x = objective.at(found.x), found.x[: objective.size]
    blocks = objective.blocks(point, information)
    hessian = blocks.complement() + pinned
    # A typical row has a curvature of one in x. Without a dispersion, η has a scale of its own too.
    own = 1e3 * objective.unit**2 / setup.design.scale.spread
    least = 1e-9 * (1 if objective.model.response.dispersed else min(own, 1))
    flat, empty = flat_part(hessian), fitted & (blocks.diagonal < least * objective.masses)
    status = Status.INFEASIBLE if flat.any() or empty.any() else found.status
    verdict = Verdict(np.int32(status), flat @ (x - setup.start), flat)
    moved = abs(setup.design.given @ pinned).max(axis=1) * setup.design.size
    design = setup.design._replace(collinear=setup.design.collinear | (moved > 1e-6))
    setup = setup._replace(design=design, ridge=Ridge(setup.ridge.hessian + pinned))
    absorbed = np.sum((1 - objective.ridge / blocks.diagonal)[fitted])
    solution = Solution(setup, x, hessian, point.scores, verdict, found.steps, absorbed)
    return _Fitted(objective, point, blocks, solution, empty)


def _sandwich(
    fitted: _Fitted, means: Means, through: Array, design: Robust
) -> tuple[Meat, np.ndarray, np.ndarray]:
    """The meat for the other columns; each level's variance, and the part that it cannot see.

    A cluster moves level j's effect by u/d − tᵀc. Here u is its score for that level, d the level's
    curvature, t the level's row of `through`, and c its centred scores for the other columns. The
    variance is the sum of the squares, expanded so that no table of clusters by levels is dense.
    """
    from scipy import sparse  # late, since it is slow to import

    objective, point, blocks, solution, _ = fitted
    (source, codes, free), centres, diagonal = objective.levels, blocks.centres(), blocks.diagonal
    scores = robust.scores_of(objective.model, solution.setup, point.slopes, design)
    units = design.units(len(codes))
    shape = units.max() + 1, len(free)
    by_level = sparse.csr_array((scores[:, 0] * free[codes], (units, codes)), shape)
    squares, mixed, start = np.zeros_like(blocks.rest), np.zeros_like(centres), 0
    for sums in group_sums(source, units, scores, solution.setup.design.given):
        own, start = by_level[start : start + len(sums)], start + len(sums)
        centred = sums - own @ centres
        squares, mixed = squares + centred.T @ centred, mixed + own.T @ centred
    alone = (by_level**2).sum(axis=0) / diagonal
    variances = (alone - 2 * np.sum(mixed * through, axis=1)) / diagonal
    variances += np.sum(through @ squares * through, axis=1)

    def information(factors: np.ndarray) -> Array:
        """Of the other columns less their centres."""
        rest, cross, mass = objective.blocks(point, factors=factors)
        mixed, own = cross.T @ centres, centres.T * (mass - objective.ridge) @ centres
        return rest - objective.setup.ridge.hessian - mixed - mixed.T + own

    meat = robust.meat_of(objective.model, solution, means, squares, design, information)
    lone = alone <= 1e-9 * alone.mean()  # their scores vanish
    if design.clusters is not None:
        used, any_one = objective.weights > 0, np.zeros(len(free), units.dtype)
        any_one[codes[used]] = units[used]
        lone |= objective.sums(any_one[codes] != units) == 0  # they lie within one cluster
    lost = (lone & free) / diagonal + np.sum(through @ meat.unseen * through, axis=1)
    return meat, np.maximum(variances, 0), lost
