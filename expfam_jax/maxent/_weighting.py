"""One checked solve over host data, which every eager function is built on."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from expfam_jax._core.blocks import own_threads
from expfam_jax._core.errors import Status
from expfam_jax.maxent import _dual, _passes
from expfam_jax.maxent._boundary import Face, solve_to_boundary
from expfam_jax.maxent._failure import Naming, explain
from expfam_jax.maxent._features import Features
from expfam_jax.maxent._penalty import Bounds
from expfam_jax.maxent._problem import Fit, Problem, Settings


@dataclass(frozen=True, eq=False)
class Weighting:
    """A solved problem. `problem` and `fit` cover only the rows that the prior allows."""

    features: Features
    prior: np.ndarray | None
    weights: np.ndarray
    problem: Problem
    fit: Fit
    faces: list[Face]

    @property
    def shares(self) -> np.ndarray:
        return self.problem.shares if self.prior is None else self.prior

    @property
    def excluded(self) -> np.ndarray:
        """The rows that the prior allows and the targets do not."""
        out = np.zeros(len(self.weights), bool)
        for face in self.faces:
            out |= face.side(self.features) < 0
        return np.flatnonzero(out & (self.shares > 0))

    def divergence(self) -> float:
        weights, prior = self.weights, self.shares
        positive = weights > 0
        log_ratio = np.log(weights[positive] / prior[positive])
        rest = prior[~positive].sum()
        return float(_dual.divergence(weights[positive], prior[positive], log_ratio) + rest)

    def ratios(self, features: Features, numbers: np.ndarray | None = None) -> np.ndarray:
        """The ratio of weight to prior share that the fitted rule gives to any rows.

        `numbers` are what an error should call the rows.
        """
        fit, inside = self.fit, np.ones(features.shape[0], bool)
        for face in self.faces:
            side = face.side(features) * inside
            if side.max() > 0:
                row = np.argmax(side) if numbers is None else numbers[np.argmax(side)]
                raise ValueError(
                    f"Row {row} lies beyond the boundary on which the targets lie, "
                    "so its weight would be infinite. Calibrate again with it included."
                )
            inside &= side == 0
        scores = _passes.scores(features, fit.centre, fit.multipliers) + fit.intercept
        with np.errstate(over="ignore"):
            ratios = np.clip(np.exp(scores), *(self.problem.ratio_bounds or (0, np.inf)))
        return np.where(inside, ratios, 0)


def weigh_rows(
    features: Features,
    bounds: Bounds,
    prior: np.ndarray | None,
    ratio_bounds: Any,
    settings: Settings,
    naming: Naming,
) -> Weighting:
    """Solve, or raise the error that says why not. The prior must have been checked."""
    if prior is not None:
        prior = prior / prior.max()  # first, so that the sum cannot overflow
        prior /= prior.sum()
    limits = None if ratio_bounds is None else (float(ratio_bounds[0]), float(ratio_bounds[1]))
    problem = Problem(features, bounds, prior, limits)
    allowed = None if prior is None or prior.all() else np.flatnonzero(prior)
    if allowed is not None:  # the solver will never read the other rows
        require_finite_rows("data", features, naming)
        problem = problem.on_rows(allowed)
    try:
        # With many columns the time goes into factorisations, which do need BLAS's threads.
        with (
            own_threads(problem.rows, features.width) if features.shape[1] < 1000 else nullcontext()
        ):
            fit, faces = solve_to_boundary(problem, settings)
    except _passes.NotFinite:
        require_finite_rows("data", features, naming)
        raise ValueError(
            "`data` is too large for its sums to fit in float64. Rescale it."
        ) from None
    if fit.status != Status.OK:
        raise explain(problem, fit, settings, naming)
    weights = fit.weights
    if allowed is not None:
        weights = np.zeros(features.shape[0])
        weights[allowed] = fit.weights
    return Weighting(features, prior, weights, problem, fit, faces)


def require_finite_rows(name: str, features: Features, naming: Naming) -> None:
    found = _passes.first_not_finite(features)
    if found is not None:
        row, column, value = found
        raise ValueError(
            f"`{name}` must be finite, but {naming.labels[column]} is {value} in row {row}. "
            "Drop or fill such rows first."
        )
