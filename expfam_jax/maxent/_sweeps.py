"""A short cut for margins alone: proportional fitting, over joint codes.

Each sweep minimises the dual exactly in one group of factors after another, and needs no Hessian
and no exponential. That is unbeatable while the groups are weakly related. Where the error falls
slowly, the sweeps stop and Newton's method goes on from their multipliers.
"""

import math
import operator

import numpy as np

from expfam_jax._core.blocks import reduce_blocks
from expfam_jax._core.errors import Status
from expfam_jax.maxent._coded import Coded, margin
from expfam_jax.maxent._problem import Fit, Problem, Settings

_LEAST_ROWS = 10_000
# Sweeps go on while each leaves at most this share of the error.
_SLOWEST = 0.7
_INNER_SWEEPS = 12


def sweep(problem: Problem, settings: Settings) -> Fit | None:
    """A solution, or a start for one with status STALLED, or None if this way does not apply."""
    features, (targets, upper, error) = problem.features, problem.bounds
    if not (
        isinstance(features, Coded)
        and all(factor.values is None for factor in features.factors)
        and problem.rows >= _LEAST_ROWS
        and problem.ratio_bounds is None
        and np.array_equal(targets, upper)
        and not error.any()
    ):
        return None
    multipliers, moments = np.zeros((2, len(targets)))
    each = iter(zip(*map(features.by_factor, (targets, multipliers, moments)), strict=True))
    groups = [(joint, [next(each) for _ in joint.shape]) for joint in features.joints]
    weights = problem.shares if problem.prior is None else problem.prior.copy()

    goal, pending, met, last = settings.tolerance / 4, None, 0, np.inf
    steps = 0
    while steps < settings.max_steps:
        steps, worst = steps + 1, 0.0
        for joint, factors in groups:
            cells = _scale_and_sum(weights, pending, joint.codes, math.prod(joint.shape))
            with np.errstate(all="ignore"):
                miss, ratios = _fit_cells(cells.reshape(joint.shape), factors, goal)
            if not np.isfinite(miss):
                return None
            pending = None if ratios is None else (joint.codes, ratios.ravel())
            met, worst = met + 1 if ratios is None else 0, max(worst, miss)
            if met == len(groups):
                break
        if settings.on_step is not None:
            settings.on_step(worst)
        if met == len(groups) or not worst < _SLOWEST * last:
            break
        last = worst

    mass, status = weights.sum(), Status.OK if met == len(groups) else Status.STALLED
    weights /= mass
    size = np.sqrt(np.where(targets > 0, targets, 1))
    return Fit(
        status, steps, weights, multipliers, targets @ multipliers - np.log(mass), targets,
        moments / mass, problem.constrained, size, size, distorted=False,
    )  # fmt: skip


def _scale_and_sum(
    weights: np.ndarray,
    pending: tuple[np.ndarray, np.ndarray] | None,
    codes: np.ndarray,
    cells: int,
) -> np.ndarray:
    """Apply the last group's ratios to the weights in place, and sum them by this group's cells."""

    def block(rows: slice) -> np.ndarray:
        if pending is not None:
            weights[rows] *= pending[1].take(pending[0][rows], mode="wrap")
        return np.bincount(codes[rows], weights[rows], cells)

    return reduce_blocks(block, operator.iadd, len(weights), 2)


def _fit_cells(
    cells: np.ndarray, factors: list[tuple[np.ndarray, ...]], goal: float
) -> tuple[float, np.ndarray | None]:
    """Return the cells' miss, and unless it is within `goal`, the ratios that mend it.

    Each factor is its targets, multipliers and moments; the last two are updated in place.
    """

    def distance(sums: np.ndarray, target: np.ndarray) -> float:
        return float(np.linalg.norm((sums - target) / np.sqrt(np.where(target > 0, target, 1))))

    for axis, (_, _, moments) in enumerate(factors):
        moments[:] = margin(cells, axis)
    miss = math.hypot(*(distance(moments, target) for target, _, moments in factors))
    if miss <= goal:
        return miss, None
    ratios = np.ones(cells.shape)
    for _ in range(_INNER_SWEEPS):
        left = 0.0
        for axis, (target, multipliers, _) in enumerate(factors):
            sums = margin(cells * ratios, axis)
            left = max(left, distance(sums, target))
            change = np.where(sums == target, 1, target / sums)
            multipliers += np.log(change)
            ratios *= change.reshape(-1, *[1] * (cells.ndim - 1 - axis))
        if left <= max(goal / 4, miss * 1e-3):
            break
    finite = all(np.isfinite(multipliers).all() for _, multipliers, _ in factors)
    return miss if finite else np.nan, ratios
