"""Targets on the edge of what is possible: finding the rows that can have no weight.

If some v has vᵀ(fᵢ − t) ≤ 0 in every row, the rows where it is negative must get zero. Such a v
is guessed from the multipliers, which run off along it, and then checked against all the rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._rows import passes, rounding
from expfam_jax._rows.regression import LeastSquares
from expfam_jax._rows.sources import Source, subset
from expfam_jax._rows.streamed import Streamed
from expfam_jax._rows.whitening import whiten_source
from expfam_jax.maxent._dual.cells import cells_of
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.problem import Problem, attempt, by_stiffening
from expfam_jax.maxent._dual.sweeps import sweep


class Face(NamedTuple):
    """A hyperplane that touches the rows' convex hull at the targets."""

    normal: np.ndarray
    point: np.ndarray
    thickness: float

    def side(self, features: Source) -> np.ndarray:
        """For each row: −1 behind the face, 0 on it, and 1 beyond it."""
        height = passes.scores(features, self.point, self.normal)
        if not np.isfinite(height).all():
            raise passes.NotFinite
        return np.sign(height).astype(np.int8) * (np.abs(height) > self.thickness)


def solve_to_boundary(problem: Problem, settings: Settings) -> tuple[Fit[np.ndarray], list[Face]]:
    """Solve, leaving out the rows that the targets rule out; they get a weight of exactly zero."""
    if problem.log_prior is not None or (cells := cells_of(problem.features)) is None:
        return _without_excluded(problem, settings)
    prior = problem.prior
    masses = cells.counts / problem.rows if prior is None else cells.totals(prior)
    fit, faces = _without_excluded(
        replace(problem, features=cells.features, prior=masses), settings
    )
    weights = cells.of_rows(fit.weights / (cells.counts if prior is None else masses))
    if fit.status != Status.OK:  # a conflict is measured in the rows' own spread
        spread = passes.spread(problem.features)
        fit = fit._replace(scale=np.where(spread > 1e-7, spread, 1))
    return fit._replace(weights=weights if prior is None else weights * prior), faces


def _without_excluded(problem: Problem, settings: Settings) -> tuple[Fit[np.ndarray], list[Face]]:
    index, faces, steps, part = None, [], 0, problem
    found = _face_of_zeros(problem)
    while True:
        if found is not None:
            faces.append(found[0])
            index = np.flatnonzero(found[1]) if index is None else index[found[1]]
            part = problem.on_rows(index)
        fit, found = _solve(part, settings)
        steps += fit.steps
        if found is None:
            break
    if index is not None:
        weights = np.zeros(problem.rows)
        weights[index] = fit.weights
        fit = replace(fit, weights=weights, steps=steps)
    return fit, faces


def _solve(
    problem: Problem, settings: Settings
) -> tuple[Fit[np.ndarray], tuple[Face, np.ndarray] | None]:
    """Solve, or get far enough to find a face."""
    swept, found, soft = sweep(problem, settings), None, problem.bounds.standard_error > 0

    def on_a_face(fit: Fit[np.ndarray]) -> bool:
        nonlocal found
        suspect = fit.distorted or (swept is not None and _vanishes(problem, fit, 1e-9))
        if found is None and suspect and fit.status != Status.INFEASIBLE:
            found = _find_face(problem, fit)
        return found is not None

    def until(fit: Fit[np.ndarray]) -> bool | np.bool_:
        return on_a_face(fit) or (soft.any() and fit.status == Status.MAX_STEPS)

    if swept is not None:
        # Sweeps may meet the margins while weights are still on their way to zero.
        settled = swept.status == Status.OK and not _vanishes(problem, swept, 1e-4)
        if settled or swept.steps >= settings.max_steps:
            return swept, None
        settings = replace(settings, max_steps=settings.max_steps - swept.steps)
    fit = attempt(problem, settings, swept and (swept.multipliers, 0.0), until)  # type: ignore[arg-type]
    steps = fit.steps + (swept.steps if swept else 0)
    if not on_a_face(fit) and soft.any() and fit.status in (Status.MAX_STEPS, Status.STALLED):
        return by_stiffening(problem, replace(fit, steps=steps), settings), None
    return replace(fit, steps=steps), found


def _vanishes(problem: Problem, fit: Fit[np.ndarray], ratio: float) -> bool:
    """Whether some weight is below this multiple of its prior."""
    shares = 1 / problem.rows if problem.prior is None else problem.prior
    return bool(np.any(fit.weights < ratio * shares))


def _may_exclude(problem: Problem) -> bool:
    reaches_zero = problem.ratio_bounds is None or problem.ratio_bounds[0] == 0
    return reaches_zero and problem.link.vanishes


def _face_of_zeros(problem: Problem) -> tuple[Face, np.ndarray] | None:
    """The commonest boundary needs no solve to find: a zero target for a non-negative column."""
    zero = problem.hard & (problem.bounds.upper == 0)
    if not (zero.any() and _may_exclude(problem)):
        return None
    low, high = passes.extent(problem.features)
    zero &= (low == 0) & (high > 0) & (high < np.inf)
    if not zero.any():
        return None
    face = Face(-1 / np.where(zero, high, np.inf), np.zeros(len(zero)), 0.0)
    on_face = face.side(problem.features) == 0
    return (face, on_face) if on_face.any() else None


def _find_face(problem: Problem, fit: Fit[np.ndarray]) -> tuple[Face, np.ndarray] | None:
    """Return a face that leaves some row out, and a mask of the rows on it."""
    columns = fit.binding & problem.hard
    if not (columns.any() and _may_exclude(problem) and np.isfinite(fit.weights).all()):
        return None
    tried = 0
    for threshold in (1e-12, 1e-9, 1e-6):
        core = fit.weights > threshold * fit.weights.max()
        if core.all() or np.count_nonzero(core) == tried:
            continue
        tried = int(np.count_nonzero(core))
        for _ in range(3):  # rows of the face may have tiny weights; take them in as they show
            face = _face_through(problem, fit, np.flatnonzero(core), columns)
            if face is None:
                break
            side = face.side(problem.features)
            if side.max() == 0 and side.min() < 0 and not side[core].any():
                return face, side == 0
            core = core | (side > 0)
    return None


def _face_through(
    problem: Problem, fit: Fit[np.ndarray], core: np.ndarray, columns: np.ndarray
) -> Face | None:
    """The multipliers' part along the directions in which the `core` rows do not vary."""
    rows = subset(problem.features, core)
    shares, multipliers, rough = np.full(len(core), 1 / len(core)), fit.multipliers * columns, 1.0
    if Streamed(rows).wide:  # what a regression on the core's own scores cannot recover
        regression = LeastSquares(rows, shares, columns, np.zeros(len(columns)))
        normal, rough = multipliers, 1e3
        for _ in range(2):
            normal = normal - regression.slopes(passes.scores(rows, fit.centre, normal))
        normal = normal * fit.scale
    else:
        null = whiten_source(rows, shares, columns, exact=True).null * fit.scale[:, None]
        null, _ = np.linalg.qr(null / np.linalg.norm(null, axis=0))
        normal = null @ (null.T @ (multipliers * fit.scale))
    normal = np.where(abs(normal) > rough * 1e-13 * abs(normal).max(), normal, 0) / fit.scale
    point = problem.bounds.edge(normal, fit.centre)
    if not (normal.any() and np.isfinite(point).all()):
        return None
    return Face(normal, point, rough * float(abs(normal) @ rounding.allowance(fit.size)))
