"""Why a problem has no solution: a proof, the targets in conflict, and the nearest that work.

The solver is its own oracle. On impossible targets its multipliers run off along a certificate,
which is then checked against every row.
"""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._rows import passes, rounding
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.problem import Problem, attempt, stiffening

# Shrinking a conflict takes a solve or more for each of its members, so a larger one is left whole.
_MOST_SHRUNK = 1000


class Conflict(NamedTuple):
    certificate: np.ndarray
    """Zero outside `columns`."""
    columns: list[int]
    """Constraints that cannot hold together, though any but one of them can if `irreducible`."""
    nearest: np.ndarray
    """Moments that some weights have, as close to the targets as any, in standard deviations."""
    irreducible: bool


def find_conflict(
    problem: Problem, failed: Fit[np.ndarray], settings: Settings, groups: np.ndarray
) -> Conflict | None:
    """Explain a failed solve, or return None if its targets cannot be proved impossible.

    `groups` numbers the constraints that were given as one, such as the levels of a margin.
    """
    if not problem.hard.any():
        return None
    settings = Settings(settings.tolerance, on_step=settings.on_step)
    problem = replace(problem.with_only(problem.hard), distance="exponential")
    if problem.log_prior is not None and problem.ratio_bounds is None:
        problem = replace(problem, prior=None, log_prior=None)  # only the rows matter
    closest = _closest(problem, failed.scale, settings)
    candidates = (checked(problem, fit.multipliers, failed) for fit in (closest, failed))
    certificate = _out_of_range(problem, failed)
    if certificate is None:
        certificate = next((v for v in candidates if v is not None), None)
    if certificate is None:
        return None
    certificate = _irreducible(problem, certificate, groups, failed, settings)
    if len(set(groups[certificate != 0])) < np.count_nonzero(certificate):
        # A margin's levels add up to one, so taking a constant off them may leave fewer.
        plainer = certificate.copy()
        for margin in np.flatnonzero(np.bincount(groups) > 2):
            plainer[groups == margin] -= np.median(plainer[groups == margin])
        found = checked(problem, plainer, failed)
        certificate = certificate if found is None else found
        certificate = _irreducible(problem, certificate, np.arange(len(groups)), failed, settings)
    irreducible = np.count_nonzero(certificate) <= _MOST_SHRUNK
    certificate = certificate / np.abs(certificate).max()
    nearest = closest.moments
    if problem.ratio_bounds is not None:  # those weights keep the bounds only to a tolerance
        nearest = nearest + 1e-4 * (passes.total(problem.features, problem.shares) - nearest)
    return Conflict(certificate, np.flatnonzero(certificate).tolist(), nearest, bool(irreducible))


def checked(problem: Problem, direction: np.ndarray, fit: Fit[np.ndarray]) -> np.ndarray | None:
    """Return `direction`, less the entries that no bound backs, if it proves infeasibility."""
    direction = np.where(np.isfinite(problem.bounds.edge(direction)), direction, 0)
    noise = np.abs(direction) @ rounding.noise(fit.size) / 4
    return direction if _gap(problem, direction) > noise else None


def _gap(problem: Problem, direction: np.ndarray) -> float:
    """The least of directionᵀ(t − Fᵀw) over the permitted targets and weights."""
    heights = passes.scores(problem.features, problem.bounds.edge(direction), direction)
    if problem.ratio_bounds is None:
        return -heights.max()
    # Give each row its least weight, then fill the highest rows to their greatest.
    least, most = (ratio * problem.shares for ratio in problem.ratio_bounds)
    order = np.argsort(-heights)
    filled = np.minimum(np.cumsum((most - least)[order]), 1 - least.sum())
    return -(least @ heights + np.diff(filled, prepend=0) @ heights[order])


def _out_of_range(problem: Problem, fit: Fit[np.ndarray]) -> np.ndarray | None:
    """The plainest certificate: one target outside its column's range."""
    low, high = passes.extent(problem.features)
    over, under = problem.bounds.lower - high, low - problem.bounds.upper
    j = np.argmax(np.maximum(over, under) / fit.scale)
    direction = np.zeros(len(low))
    direction[j] = 1 if over[j] > under[j] else -1
    return checked(problem, direction, fit)


def _closest(problem: Problem, scale: np.ndarray, settings: Settings) -> Fit[np.ndarray]:
    """Soften every target and then stiffen them, until the moments are provably near the closest.

    Any direction's gap bounds the distance from below, and the moments bound it from above.
    """
    best, rough = None, replace(settings, tolerance=1e-7)
    for fit, _ in islice(stiffening(problem, scale, rough, problem.constrained), 13):
        if fit.status != Status.OK:
            return best or fit
        best = fit
        miss = (problem.bounds.nearest(fit.moments) - fit.moments) / scale
        if _gap(problem, miss / scale) >= 0.99 * (miss @ miss):
            break
    return fit


def _distinct_rows(problem: Problem, columns: np.ndarray, fit: Fit[np.ndarray]) -> Problem:
    """Merge the rows that agree in `columns`. For a few factors that leaves only their cells."""
    mix = columns * np.random.default_rng(0).uniform(1, 2, len(columns)) / fit.scale
    keys = passes.scores(problem.features, fit.centre, mix)
    _, first, cell = np.unique(keys, return_index=True, return_inverse=True)
    if 2 * len(first) > problem.rows or problem.log_prior is not None:
        return problem
    return replace(problem.on_rows(first), prior=np.bincount(cell, problem.shares))


def _irreducible(
    problem: Problem,
    certificate: np.ndarray,
    groups: np.ndarray,
    fit: Fit[np.ndarray],
    settings: Settings,
) -> np.ndarray:
    """Shrink a certificate to a conflict from which no group of constraints can be left out.

    With the groups in order of their part in the proof, the last of the shortest impossible
    prefix is needed. Bisection finds it, so the solves grow with the conflict and not with k.
    """

    if len(set(groups[certificate != 0])) > _MOST_SHRUNK:
        return certificate
    small = _distinct_rows(problem, np.isin(groups, groups[certificate != 0]), fit)

    def refute(chosen: list[int]) -> np.ndarray | None:
        columns = np.isin(groups, chosen)
        trial = attempt(small.with_only(columns), settings)
        if trial.status == Status.OK:
            return None
        found = checked(problem.with_only(columns), trial.multipliers, fit)
        if found is None:
            closest = _closest(small.with_only(columns), fit.scale, settings)
            found = checked(problem.with_only(columns), closest.multipliers, fit)
        return found

    parts = np.bincount(groups, np.abs(certificate) * fit.scale)
    rest, needed = [int(g) for g in np.argsort(-parts, kind="stable") if parts[g]], list[int]()
    streak = 0
    while rest:
        possible, impossible = (-1 if needed else 0), len(rest)
        while impossible - possible > 1:
            # After two in a row were needed, the next most likely is too.
            eager = streak > 1 and impossible == len(rest)
            count = impossible - 1 if eager else (possible + impossible) // 2
            found = refute(needed + rest[:count])
            if found is None:
                possible = count
            else:
                impossible, certificate = count, found
        if impossible == 0:
            break
        streak = streak + 1 if impossible == len(rest) else 0
        needed.append(rest[impossible - 1])
        rest = rest[: impossible - 1]
    return certificate
