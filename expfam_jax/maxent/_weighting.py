"""One checked solve over host data, which every eager function is built on."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._rows import passes
from expfam_jax._rows.sources import Coded, Source, as_array
from expfam_jax.maxent import _log_prior
from expfam_jax.maxent._dual import links
from expfam_jax.maxent._dual.cells import are_margins
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._dual.problem import Problem
from expfam_jax.maxent._dual.tempering import MILD
from expfam_jax.maxent._feasibility.boundary import Face, solve_to_boundary
from expfam_jax.maxent._feasibility.failure import Naming, explain


@dataclass(frozen=True, eq=False)
class Weighting:
    """A solved problem. `problem` and `fit` cover only the rows that the prior allows."""

    features: Source
    prior: np.ndarray | None
    weights: np.ndarray
    problem: Problem
    fit: Fit[np.ndarray]
    faces: list[Face]
    fingerprint: int | None = None

    def require_unchanged(self) -> None:
        """The features are the user's own arrays, which may have been edited since the solve."""
        fit = self.fit
        require_unchanged(self.features, self.fingerprint, self.weights, fit.moments, fit.scale)

    @property
    def shares(self) -> np.ndarray:
        return self.problem.shares if self.prior is None else self.prior

    @property
    def excluded(self) -> np.ndarray:
        """The rows that the prior allows and the targets do not."""
        if self.faces:
            self.require_unchanged()
        out = np.zeros(len(self.weights), bool)
        for face in self.faces:
            out |= face.side(self.features) < 0
        return np.flatnonzero(out & (self.shares > 0))

    @property
    def underflows(self) -> bool:
        """Whether `shares` misstates the prior of rows that have weight."""
        logs = self.problem.log_prior
        return logs is not None and bool(self.fit.weights[logs < np.log(_log_prior.LEAST)].any())

    def log_weights(self) -> np.ndarray:
        """Under a sharp prior, also where the weights underflow."""
        problem, fit = self.problem, self.fit
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(self.weights)
        if problem.log_prior is not None:
            self.require_unchanged()
            scores = passes.scores(problem.features, fit.centre, fit.multipliers) + fit.intercept
            ruled = problem.log_prior + problem.link.log_ratios(scores)
            allowed = self.shares > 0
            logs[allowed] = np.where(fit.weights > _log_prior.LEAST, logs[allowed], ruled)
            logs[self.excluded] = -np.inf
        return logs

    def divergence(self) -> float:
        weights, prior = self.weights, self.shares
        positive = weights > 0
        if self.problem.log_prior is None:
            log_ratio = np.log(weights[positive] / prior[positive])
        else:
            log_ratio = np.log(weights[positive]) - self.problem.log_prior[positive[prior > 0]]
        rest = prior[~positive].sum()
        return float(links.divergence(weights[positive], prior[positive], log_ratio) + rest)

    def ratios(
        self, features: Source, numbers: np.ndarray | None = None, log_prior: Any = 0.0
    ) -> np.ndarray:
        """The ratio of weight to prior share that the fitted rule gives to any rows.

        `numbers` are what an error should call the rows. A `log_prior` makes these weights.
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
        scores = passes.scores(features, fit.centre, fit.multipliers) + fit.intercept
        with np.errstate(over="ignore", divide="ignore"):
            return np.where(inside, self.problem.link.weights(scores, log_prior), 0)


def weigh_rows(
    features: Source,
    bounds: Bounds[np.ndarray],
    prior: np.ndarray | None,
    ratio_bounds: Any,
    settings: Settings,
    naming: Naming,
    distance: str = "exponential",
    log_prior: np.ndarray | None = None,
) -> Weighting:
    """Solve, or raise the error that says why not. The prior must have been checked."""
    prior, allowed, problem = pose(features, bounds, prior, ratio_bounds, distance, log_prior)
    if allowed is not None:  # the solver will never read the other rows
        require_finite_rows("data", features, naming)
    try:
        fit, faces = solve_to_boundary(problem, settings)
    except passes.NotFinite:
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
    return Weighting(features, prior, weights, problem, fit, faces, fingerprint_of(features))


def fingerprint_of(features: Source) -> int:
    """A checksum of up to 1,024 rows, spread evenly."""
    rows, columns = features.shape
    if isinstance(features, Coded) and are_margins(features):
        return zlib.crc32(
            b"".join(f.codes[:: -(-rows // 1024)].tobytes() for f in features.factors)
        )
    count = min(rows, 1024, max(2**16 // max(columns, 1), 2))
    some = features.take(np.linspace(0, rows - 1, count).astype(np.intp))
    return zlib.crc32(as_array(some).tobytes("F"))


def require_unchanged(
    features: Source,
    fingerprint: int | None,
    weights: np.ndarray,
    moments: np.ndarray,
    scale: np.ndarray,
) -> None:
    """The fingerprint shows an edit of whole columns, and the moments one of any row that counts.

    Unlike a checksum of all rows, neither costs the solve a pass.
    """
    excess = abs(weights.sum() - 1)
    allowed = 1e-8 * scale + (1e-10 + 2 * excess) * abs(moments)
    if (
        fingerprint not in (None, fingerprint_of(features))
        or not excess < 0.5
        or not np.all(abs(passes.mean(features, weights) - moments) <= allowed)
    ):
        raise changed_in_place()


def changed_in_place() -> ValueError:
    return ValueError(
        "`data` or the result's `weights` have been changed in place since the weights were "
        "fitted. Fit them again, or make such changes to a copy."
    )


def pose(
    features: Source,
    bounds: Bounds[np.ndarray],
    prior: np.ndarray | None,
    ratio_bounds: Any,
    distance: str = "exponential",
    log_prior: np.ndarray | None = None,
) -> tuple[np.ndarray | None, np.ndarray | None, Problem]:
    """The prior's shares, the rows that it allows if not all, and the problem over those rows.

    A `log_prior` takes the place of the prior.
    """
    if log_prior is not None:
        log_prior = _log_prior.normalised(log_prior)
        prior = _log_prior.exponentials(log_prior)[0]
    elif prior is not None:
        prior = prior / prior.max()  # first, so that the sum cannot overflow
        prior /= prior.sum()
    limits = None if ratio_bounds is None else (float(ratio_bounds[0]), float(ratio_bounds[1]))
    problem = Problem(features, bounds, prior, limits, distance)
    if log_prior is not None and distance == "exponential":
        sharp = np.any((log_prior < -MILD) & (log_prior > -np.inf))
        problem = replace(problem, log_prior=log_prior if sharp else None)
    allowed = None if prior is None or prior.all() else np.flatnonzero(prior)
    return prior, allowed, problem if allowed is None else problem.on_rows(allowed)


def require_finite_rows(name: str, features: Source, naming: Naming) -> None:
    found = passes.first_not_finite(features)
    if found is not None:
        row, column, value = found
        raise ValueError(
            f"`{name}` must be finite, but {naming.labels[column]} is {value} in row {row}. "
            "Drop or fill such rows first."
        )
