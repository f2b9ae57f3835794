"""Replicate weights, and errors from how an estimate varies over them."""

import copy
import uuid
from typing import Any

import numpy as np

from expfam_jax._core.devices import in_threads
from expfam_jax._core.errors import InfeasibleError, warn
from expfam_jax._core.memory import require_room
from expfam_jax._core.pickling import versioned
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._glm.problem import DesignWarning
from expfam_jax._inference.design import DesignOptions
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Share, Uncertainty
from expfam_jax._tables.tables import Table
from expfam_jax.maxent._survey import households
from expfam_jax.maxent._survey.errors import Domain, Errors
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
        infeasible: The names of the replicates that could not meet the targets, and so were
            dropped or calibrated without their bounds.
    """

    infeasible: tuple[str, ...] = ()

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
        infeasible: str,
        progress: ProgressOption,
    ) -> None:
        self._parts, self._table, self._missing = parts, table, missing
        self.method, self.centre, self.population = scheme.method, centre, population
        found, failed = _calibrated(parts, scheme, table.rows, members, infeasible, progress)
        if failed:
            self.infeasible = tuple(map(scheme.describe, failed))
        if failed and infeasible == "drop":
            found, scheme = _without(failed, found, scheme)
        found.flags.writeable = False
        self.weights, self.scales = found.T, scheme.scales
        self._replicated = _Replicated(weights.copy(), found, scheme, centre)

    @property
    def population_weights(self) -> np.ndarray:
        """The weights on the scale of the calibration's `population_weights`."""
        return self.weights * (size_of(self._parts) or len(self.weights))

    def __repr__(self) -> str:
        rows, count = self.weights.shape
        failed = f"; {len(self.infeasible):,} could not meet the targets" * bool(self.infeasible)
        return f"{count:,} {self.method} replicates of {rows:,} rows{failed}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "weights"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, weights=state["_replicated"].replicates.T)

    def _errors(self, options: DesignOptions) -> "_Replicated":
        refuse_unused("here, since the replicates hold their design", **options)
        return self._replicated

    def _times(self, factors: np.ndarray) -> "Replicates":
        """With each row's weights multiplied by its factor."""
        other, errors = copy.copy(self), copy.copy(self._replicated)
        errors.weights, errors.replicates = errors.weights * factors, errors.replicates * factors
        errors.replicates.flags.writeable, errors.sample = False, uuid.uuid4().int
        other._replicated, other.weights = errors, errors.replicates.T
        return other

    def _as_scheme(self) -> Scheme:
        """For calibrating these replicates again, from their population weights."""
        errors, size = self._replicated, size_of(self._parts) or len(self.weights)
        return Scheme(
            self.method, self.scales, lambda i: size * errors.replicates[i], errors._describe, None
        )


def _without(failed: list[int], found: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, Scheme]:
    """The others' factors grow to make up for them."""
    kept = np.setdiff1d(np.arange(len(found)), failed)
    if 2 * len(kept) < len(found) or len(kept) < 2:
        raise InfeasibleError(
            f"{len(failed):,} of the {len(found):,} replicates cannot meet the targets, so the "
            "rest would not show the variance. Widen `ratio_bounds`, or merge rare levels."
        )
    scales = scheme.scales[kept] * (scheme.scales.sum() / scheme.scales[kept].sum())
    names = list(map(scheme.describe, kept.tolist()))
    return found[kept], scheme._replace(scales=scales, describe=names.__getitem__)


def _calibrated(
    parts: list[Part],
    scheme: Scheme,
    rows: int,
    members: np.ndarray | None,
    infeasible: str,
    progress: ProgressOption,
) -> tuple[np.ndarray, list[int]]:
    """A row for each replicate, and the numbers of those that could not meet the targets."""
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
    solvers = [Recalibration(part, scheme.describe, infeasible) for part in parts]
    out = np.empty((count, rows))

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
    return out, sorted({i for solver in solvers for i in solver.failed})


def _require_around_prior(scheme: Scheme, units: np.ndarray, prior: np.ndarray) -> None:
    """On average, replicate weights are the main weight. The allowance is for their noise."""
    count, (gap, squares) = len(scheme.scales), np.zeros((2, len(prior)))
    for i in range(count):
        own = scheme.weights(i) * units - prior
        gap, squares = gap + own / count, squares + own**2 / count
    noise = np.sqrt(np.maximum(squares - gap**2, 0) / (count - 1)).sum()
    if abs(gap).sum() > 0.1 + 2 * noise:
        raise ValueError(
            f"The replicates' mean differs from the main weight by {abs(gap).sum():.0%} of its "
            "total. Pass the file's main weight, as `weights` or `prior`, on the scale of the "
            "replicates. If they are multiples of it, multiply them by it first."
        )


def _require_like_prior(given: np.ndarray, prior: np.ndarray, name: str, *, signed: bool) -> None:
    with within(name):
        if (wrong := ((given < 0) & (not signed)) | ((given != 0) & (prior == 0))).any():
            raise ValueError(
                f"The weight in row {wrong.argmax()} is negative, or is not zero where the prior "
                "is, so it cannot be calibrated. Set it to zero."
            )


class _Replicated(Errors):
    _rank: int | None = None

    def __init__(
        self, weights: np.ndarray, replicates: np.ndarray, scheme: Scheme, centre: str
    ) -> None:
        self.weights, self.replicates, self.sample = weights, replicates, uuid.uuid4().int
        self._roots, self._design, self._centre = np.sqrt(scheme.scales), scheme.design, centre
        self._names = None if scheme.design else list(map(scheme.describe, range(len(replicates))))
        self._describe = scheme.describe if self._names is None else self._names.__getitem__

    @property
    def design(self) -> Any:  # type: ignore[override]
        return self._design

    def ratio(
        self, domain: Domain, top: np.ndarray, bottom: np.ndarray, share: Share | None = None
    ) -> Figure:
        value = domain.weights @ top / (domain.weights @ bottom)
        moves, masses = self._sums(domain, np.column_stack([top - value * bottom, bottom])).T
        if not masses.all():
            warn(
                f"{domain.name} has no weight in {self._describe(int(abs(masses).argmin()))}, so "
                "its standard error is unknown (NaN)."
            )
            masses = masses * np.nan
        elif domain.design is not None:
            moves = moves + domain.design.unless_single(domain.weights != 0, domain.name)
        elif self._move_together(rows := domain.rows[domain.weights != 0]):
            warn(
                f"{domain.name} has {len(rows):,} row{'s' * (len(rows) > 1)}, which all replicates "
                "treat as a single unit, so its standard error is unknown (NaN)."
            )
            moves = moves * np.nan
        return self._figure(domain, value, moves / masses, share)

    def total(self, domain: Domain, values: np.ndarray, share: Share | None) -> Figure:
        value = domain.weights @ values
        return self._figure(domain, value, self._sums(domain, values) - value, share)

    def freedom(self, domain: Domain) -> int:
        own = len(domain.rows) - 1 if domain.design is None else super().freedom(domain)
        return max(min(own, self.sample_freedom), 1)

    @property
    def sample_freedom(self) -> int:
        """Without a design, it is one less than the rank of the weights, as in R."""
        if self.design is not None:
            return min(super().sample_freedom, len(self.replicates) - 1)
        if self._rank is None:
            squares = np.linalg.eigvalsh(self.replicates @ self.replicates.T)
            self._rank = int(np.count_nonzero(squares > 1e-12 * squares[-1]))
        return max(self._rank - 1, 1)

    def coefficients(self, fit: WeightedFit) -> list[Figure]:
        moves, own = [], fit.fit._stacked(np).ravel()
        for i, weights in enumerate(self.replicates):
            with within(self._describe(i)):
                moves.append(fit.under(weights) - own)
        if (lost := np.isnan(moves) & fit.determined).any():
            warn(
                f"The standard errors of {fit.named(lost.any(axis=0))} are unknown (NaN), since "
                f"the rows of {self._describe(int(lost.any(axis=1).argmax()))} do not determine "
                "them. The other errors stand. To test these terms, merge rare levels.",
                DesignWarning,
            )
        domain, rows = self.domain(fit.rows), len(self.weights)
        pairs = zip(
            np.transpose(moves), fit.changes(np.arange(rows), rows, self.weights), strict=True
        )
        return [
            self._figure(domain, 0.0, each, None, loads[fit.rows]) for each, (_, loads) in pairs
        ]

    def _move_together(self, rows: np.ndarray) -> bool:
        """To within the rounding of a file. Rows that no replicate moves were sure to be drawn."""
        first = self.replicates[:, rows[0]] / self.weights[rows[0]]
        for some in np.array_split(rows, [8, *range(256, len(rows), 256)]):
            if not np.allclose(self.replicates[:, some].T / self.weights[some, None], first, 1e-3):
                return False
        return bool(np.ptp(first) > 1e-3)

    def _sums(self, domain: Domain, values: np.ndarray) -> np.ndarray:
        if len(domain.rows) <= len(self.weights) // 16:
            return self.replicates[:, domain.rows] @ values
        whole = np.zeros((len(self.weights), *values.shape[1:]))
        whole[domain.rows] = values
        return self.replicates @ whole

    def _figure(
        self, domain: Domain, value: float, moves: np.ndarray, share: Any, loads: Any = None
    ) -> Figure:
        """`loads` are how much each row counts, if not as its weight."""
        deviations = self._roots * (moves - moves.mean() * (self._centre == "mean"))
        freedom = float(self.freedom(domain))
        if (design := domain.design) is not None:
            loads = abs(domain.weights) if loads is None else loads
            freedom = min(freedom, design.effective_freedom(design.influence(loads, loads, 0.0)))
            if not np.isnan(deviations).any():
                deviations += design.unless_lonely(design.reached(None))
        spread = float(np.linalg.norm(deviations))
        return Figure(float(value), deviations, Uncertainty(spread, freedom, share))
