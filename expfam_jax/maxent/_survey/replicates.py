"""Replicate weights, and errors from how an estimate varies over them."""

import uuid
from typing import Any

import numpy as np

from expfam_jax._core.devices import in_threads
from expfam_jax._core.memory import require_room
from expfam_jax._core.pickling import versioned
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._inference.design import DesignOptions
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Share, Uncertainty
from expfam_jax._tables.tables import Table
from expfam_jax.maxent._survey import households
from expfam_jax.maxent._survey.glm import WeightedFit
from expfam_jax.maxent._survey.part import Part, size_of, within
from expfam_jax.maxent._survey.recalibration import LANES, Recalibration
from expfam_jax.maxent._survey.resampling import Scheme, refuse_unused
from expfam_jax.maxent._survey.statistics import Statistics


@versioned
class Replicates(Statistics):
    """Replicate weights. Its estimates are the calibration's, with errors from the replicates.

    A variance is Σ scales[r] · (θᵣ − θ)², where θ is the `centre`.

    Attributes:
        weights: Of shape (rows, replicates), on the scale of the calibration's.
        scales: One per replicate.
        method: How they were made.
        centre: "mean" for that of the θᵣ, or "estimate" for the full sample's.
        population: That of the calibration.
    """

    def __init__(
        self,
        parts: list[Part],
        table: Table,
        weights: np.ndarray,
        population: float | None,
        members: np.ndarray | None,
        scheme: Scheme,
        centre: str,
        missing: str,
        progress: ProgressOption,
    ) -> None:
        self._parts, self._table, self._missing = parts, table, missing
        self.method, self.scales, self.centre = scheme.method, scheme.scales, centre
        self.population = population
        self.weights = _calibrated(parts, scheme, table.rows, members, progress).T
        self._replicated = _Replicated(weights.copy(), self.weights.T, scheme, centre)

    @property
    def population_weights(self) -> np.ndarray:
        """The weights on the scale of the calibration's `population_weights`."""
        return self.weights * (size_of(self._parts) or len(self.weights))

    def __repr__(self) -> str:
        rows, count = self.weights.shape
        return f"{count:,} {self.method} replicates of {rows:,} rows"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "weights"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, weights=state["_replicated"].replicates.T)

    def _errors(self, options: DesignOptions) -> "_Replicated":
        refuse_unused("here, since the replicates hold their design", **options)
        return self._replicated


def _calibrated(
    parts: list[Part],
    scheme: Scheme,
    rows: int,
    members: np.ndarray | None,
    progress: ProgressOption,
) -> np.ndarray:
    """A row for each replicate."""
    if any(part.weighting.problem.bounds.standard_error.any() for part in parts):
        raise ValueError(
            "Replicates cannot show the error of a Soft target. Take the estimates from the "
            "calibration itself, whose errors include it."
        )
    count, prior, units = len(scheme.scales), np.empty(rows), np.empty(rows)
    require_room("The replicate weights", (rows, count), float, "Use fewer replicates.", host=True)
    for part in parts:
        prior[part.rows] = part.share * part.weighting.shares
        units[part.rows] = part.share / (part.prior_total or len(part.weighting.weights))
    free = not any(part.weighting.problem.constrained.any() for part in parts)
    solvers, out = [Recalibration(part, scheme.describe) for part in parts], np.empty((count, rows))

    if scheme.design is None:
        _require_around_prior(scheme, units, prior)
        if scheme.check is not None:
            scheme.check()

    def fill(first: int) -> int:
        priors = out[first : first + LANES]
        for i, own in enumerate(priors, first):
            np.multiply(scheme.weights(i), units if scheme.design is None else prior, out=own)
            if scheme.design is None:
                _require_like_prior(own, prior, scheme.describe(i), signed=free)
            if members is not None:
                own[:] = households.shared(own, members)
        for part, solve in zip(parts, solvers, strict=True):
            own = priors[:, part.rows]
            solve(own, first)
            if part.group is not None:
                priors[:, part.rows] = own
        return first + len(priors)

    with Progress("", progress) as line:
        for done in in_threads(fill, range(0, count, LANES)):
            line.count(done, count, "replicates")
    out.flags.writeable = False
    return out


def _require_around_prior(scheme: Scheme, units: np.ndarray, prior: np.ndarray) -> None:
    """On average, replicate weights are the main weight. The allowance is for their noise."""
    count, (gap, squares) = len(scheme.scales), np.zeros((2, len(prior)))
    for i in range(count):
        own = scheme.weights(i) * units - prior
        gap, squares = gap + own / count, squares + own**2 / count
    noise = np.sqrt(np.maximum(squares - gap**2, 0) / (count - 1)).sum()
    if abs(gap).sum() > 0.1 + 2 * noise:
        raise ValueError(
            f"The mean of `columns` differs from the prior by {abs(gap).sum():.0%} of its total. "
            "Pass the file's main weight to calibrate as `prior`, on the scale of the columns. If "
            "the columns are multiples of it, multiply them by it first."
        )


def _require_like_prior(given: np.ndarray, prior: np.ndarray, name: str, *, signed: bool) -> None:
    with within(name):
        if (wrong := ((given < 0) & (not signed)) | ((given != 0) & (prior == 0))).any():
            raise ValueError(
                f"The weight in row {wrong.argmax()} is negative, or is not zero where the prior "
                "is, so it cannot be calibrated. Set it to zero."
            )


class _Replicated:
    """See `Errors`."""

    def __init__(
        self, weights: np.ndarray, replicates: np.ndarray, scheme: Scheme, centre: str
    ) -> None:
        self.weights, self.replicates, self.sample = weights, replicates, uuid.uuid4().int
        self._roots, self._design, self._centre = np.sqrt(scheme.scales), scheme.design, centre
        self._names = None if scheme.design else list(map(scheme.describe, range(len(replicates))))
        self._describe = scheme.describe if self._names is None else self._names.__getitem__

    def ratio(
        self, top: np.ndarray, bottom: np.ndarray, rows: np.ndarray, what: str, share: Share | None
    ) -> Figure:
        value = self.weights @ top / (self.weights @ bottom)
        moves, masses = self._sums(np.column_stack([top - value * bottom, bottom]), rows).T
        if not masses.all():
            raise ValueError(
                f"{what} has no weight in {self._describe(int(abs(masses).argmin()))}, so "
                "replicates cannot give its error. Merge it with another group, or take the "
                "estimate from the calibration itself."
            )
        return self._figure(value, moves / masses, rows, share)

    def total(self, values: np.ndarray, rows: np.ndarray, share: Share | None) -> Figure:
        value = self.weights @ values
        return self._figure(value, self._sums(values, rows) - value, rows, share)

    def freedom(self, rows: np.ndarray) -> int:
        most = len(self.replicates) - 1
        if self._design is None:
            return max(min(most, int(rows.sum()) - 1), 1)
        return min(self._design.freedom(rows & (self.weights != 0)), most)

    def coefficients(self, fit: WeightedFit) -> list[Figure]:
        moves, own = [], fit.fit._stacked(np).ravel()
        for i, weights in enumerate(self.replicates):
            with within(self._describe(i)):
                moves.append(fit.under(weights)._stacked(np).ravel() - own)
        pairs = zip(np.transpose(moves), fit.changes(), strict=True)
        return [self._figure(0.0, each, fit.rows, None, sizes) for each, (_, sizes) in pairs]

    def _sums(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if np.count_nonzero(rows) > len(rows) // 16:
            return self.replicates @ values
        return self.replicates[:, rows] @ values[rows]

    def _deviations(self, moves: np.ndarray) -> np.ndarray:
        return self._roots * (moves - moves.mean() * (self._centre == "mean"))

    def _figure(
        self, value: float, moves: np.ndarray, rows: np.ndarray, share: Any, sizes: Any = 1.0
    ) -> Figure:
        """`sizes` are how much each row counts, beside its weight."""
        deviations, freedom = self._deviations(moves), float(self.freedom(rows))
        if (design := self._design) is not None:
            loads = abs(self.weights) * rows * sizes
            freedom = min(freedom, design.effective_freedom(design.influence(loads, loads, 0.0)))
            deviations += design.unless_lonely(design.reached(rows))
        spread = float(np.linalg.norm(deviations))
        return Figure(float(value), deviations, Uncertainty(spread, freedom, share))
