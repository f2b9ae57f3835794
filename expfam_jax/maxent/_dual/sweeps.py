"""A warm start for margins alone: proportional fitting, over joint codes.

Each sweep minimises the dual exactly in one group of factors after another, and needs no Hessian
and no exponential. Once the rate shows, each goes a little further than that (over-relaxation).
The solver then has only to confirm the result. Where the error falls slowly, it takes over early.
"""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.devices import threads
from expfam_jax._rows.sources import Coded
from expfam_jax.maxent._dual.cells import are_margins, joint_code
from expfam_jax.maxent._dual.problem import Problem
from expfam_jax.maxent._dual.rounds import Settings

Sweep = Callable[[float], float]
"""Given the boost, it updates the weights and multipliers in place, and gives the miss before."""

_GROUPED_ROWS = 10_000
# Sweeps go on while each leaves at most this share of the error.
_SLOWEST = 0.85
_INNER_SWEEPS = 12
# Factors share one code while the table of their joint cells stays in cache.
_JOINT_CELLS = 2**16 - 1
_BLOCK_ROWS = 2**16


class Swept(NamedTuple):
    multipliers: np.ndarray
    steps: int
    met: bool


def sweep(problem: Problem, settings: Settings) -> Swept | None:
    """None if this way does not apply."""
    features, (targets, upper, error) = problem.features, problem.bounds
    plain = problem.link.normalised and (targets == upper).all() and not error.any()
    if not (plain and isinstance(features, Coded) and are_margins(features)):
        return None
    multipliers = np.zeros(len(targets))
    weights = problem.shares if problem.prior is None else problem.prior.copy()
    goal, errors, boost, met = settings.tolerance / 8, [np.inf], 1.0, False
    method = _by_factors if problem.rows < _GROUPED_ROWS else _by_groups
    with method(features, weights, targets, multipliers, goal) as once, np.errstate(all="ignore"):
        while len(errors) <= settings.max_steps:
            if not math.isfinite(worst := once(boost)):
                return None
            if settings.on_step is not None:
                settings.on_step(worst)
            rate = worst / errors[-1]
            errors.append(worst)
            # The misses were seen before this sweep mended them.
            if met := worst * (min(2 * rate, 1) if len(errors) > 3 else 1) <= goal:
                break
            if len(errors) % 3 == 2 and len(errors) > 3:
                back = min(len(errors) - 2, 6)  # with a boost, the error does not fall evenly
                if not worst < _SLOWEST**back * errors[-1 - back]:
                    break
                # Young's formulas: the rate without any boost, and the best boost for it.
                before = (rate + boost - 1) ** 2 / (rate * boost**2)
                if max(boost - 1, 0.1) < rate < 1:
                    boost = 2 / (1 + math.sqrt(1 - min(before, 0.95)))
    return Swept(multipliers, len(errors) - 1, met) if np.isfinite(multipliers).all() else None


@contextmanager
def _by_factors(
    features: Coded, weights: np.ndarray, targets: np.ndarray, multipliers: np.ndarray, _: float
) -> Iterator[Sweep]:
    """For few rows, where the time is that of the calls."""
    changes, roots, empty = np.empty(len(targets)), np.sqrt(targets), np.flatnonzero(targets == 0)
    codes = [factor.codes.astype(np.intp, copy=False) for factor in features.factors]
    factors = list(zip(codes, *map(features.by_factor, (targets, changes)), strict=True))

    def once(boost: float) -> float:
        for codes, target, change in factors:
            np.divide(target, np.bincount(codes, weights, len(target)), change)
            np.multiply(weights, (change if boost == 1 else change**boost)[codes], weights)
        changes[empty] = 1
        moves = np.log(changes)
        np.add(multipliers, boost * moves, multipliers)
        moves *= roots
        return math.sqrt(moves.dot(moves))

    yield once


@contextmanager
def _by_groups(
    features: Coded, weights: np.ndarray, targets: np.ndarray, multipliers: np.ndarray, goal: float
) -> Iterator[Sweep]:
    """For many rows, where the time is that of reading them."""
    each = iter(zip(*map(features.by_factor, (targets, multipliers)), strict=True))
    groups = [(codes, shape, [next(each) for _ in shape]) for codes, shape in _joints(features)]
    pending = None

    def once(boost: float) -> float:
        nonlocal pending
        misses = []
        for codes, shape, factors in groups:
            cells = _scale_and_sum(pool, weights, pending, codes, math.prod(shape))
            miss, ratios = _fit_cells(cells.reshape(shape), factors, goal, boost)
            pending = codes, ratios.ravel()
            misses.append(miss)
        return float(np.max(misses))

    with ThreadPoolExecutor(threads()) as pool:
        yield once


def _joints(features: Coded) -> list[tuple[np.ndarray, tuple[int, ...]]]:
    """Neighbouring factors under one code, so that a sweep reads each row once for them all."""
    most, joints = min(_JOINT_CELLS, features.shape[0] // 16), list[Any]()
    for codes, levels, _ in features.factors:
        if joints and math.prod(joints[-1][1]) * levels <= most:
            last, shape = joints.pop()
            joints.append((joint_code(last, codes, levels), (*shape, levels)))
        else:
            joints.append((codes, (levels,)))
    return joints


def _scale_and_sum(
    pool: Executor, weights: np.ndarray, pending: Any, codes: np.ndarray, cells: int
) -> np.ndarray:
    """Apply the last group's ratios to the weights in place, and sum them by this group's cells."""

    def block(start: int) -> np.ndarray:
        rows = slice(start, start + _BLOCK_ROWS)
        if pending is not None:
            weights[rows] *= pending[1].take(pending[0][rows], mode="wrap")
        return np.bincount(codes[rows], weights[rows], cells)

    starts = range(0, len(weights), _BLOCK_ROWS)
    return sum((pool.map if len(starts) > 3 else map)(block, starts))  # type: ignore[return-value]


def _fit_cells(
    cells: np.ndarray, factors: list[tuple[np.ndarray, np.ndarray]], goal: float, boost: float
) -> tuple[float, np.ndarray]:
    """Return the cells' miss, and the ratios that mend it, to the power `boost`.

    Each factor is its targets and its multipliers, which are updated in place.
    """

    def distance(sums: np.ndarray, target: np.ndarray) -> float:
        return float(np.linalg.norm((sums - target) / np.sqrt(np.where(target > 0, target, 1))))

    miss = math.hypot(*(distance(_margin(cells, i), t) for i, (t, _) in enumerate(factors)))
    moves = [np.zeros(levels) for levels in cells.shape]
    for _ in range(_INNER_SWEEPS):
        left = 0.0
        for axis, (target, _) in enumerate(factors):
            sums = _margin(cells, axis)
            left = max(left, distance(sums, target))
            change = np.where(sums == target, 1, target / sums)
            moves[axis] += boost * np.log(change)
            cells *= change.reshape(-1, *[1] * (cells.ndim - 1 - axis))
        if left <= max(goal / 4, miss * 1e-3):
            break
    for (_, multipliers), move in zip(factors, moves, strict=True):
        multipliers += move
    ratios = functools.reduce(np.multiply.outer, map(np.exp, moves))
    return miss if all(np.isfinite(move).all() for move in moves) else np.nan, ratios


def _margin(cells: np.ndarray, axis: int) -> np.ndarray:
    """Sum over all the other axes."""
    return np.einsum("ijk->j", cells.reshape(math.prod(cells.shape[:axis]), cells.shape[axis], -1))
