"""Calibrating many replicates of one problem, whose priors differ a little from its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from expfam_jax._core.errors import InfeasibleError
from expfam_jax._core.padding import padded_size
from expfam_jax._rows import passes
from expfam_jax._rows.sources import subset
from expfam_jax._rows.whitening import whiten_source
from expfam_jax.maxent._dual import batch
from expfam_jax.maxent._dual.cells import cells_of
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.links import link_of
from expfam_jax.maxent._feasibility.failure import require_reachable
from expfam_jax.maxent._survey.part import Part, within
from expfam_jax.maxent._weighting import weigh_rows

LANES = 16
"""The replicates in one batch."""

_MOST_ENTRIES = 2**27
_CURE = "Merge the rare levels or drop a target named here"


class Recalibration:
    """Called with some replicates' priors, it turns them in place into their weights.

    `failed` lists those that could not meet the targets, and were treated as `infeasible` says.
    """

    def __init__(self, part: Part, describe: Callable[[int], str], infeasible: str) -> None:
        self._infeasible, self.failed = infeasible, list[int]()
        self._part, self._describe, self._settings = part, describe, Settings()
        weighting, problem = part.weighting, part.weighting.problem
        self._kept = weighting.shares > 0
        self._kept[weighting.excluded] = False
        index, whole = np.flatnonzero(self._kept), self._kept.all()
        self._index: Any = slice(None) if whole else index
        source = weighting.features if whole else subset(weighting.features, index)
        self._cells = cells_of(source, sort=True)
        source = source if self._cells is None else self._cells.features
        self._count, columns = source.shape
        self._white: np.ndarray | None = None
        small = 0 < columns <= batch.MOST_COLUMNS and self._count * columns <= _MOST_ENTRIES
        if not small or problem.loose.any():
            return
        fit, spare = weighting.fit, (0, padded_size(self._count, LANES) - self._count)
        frame = whiten_source(source, self._by_cell(abs(weighting.weights)), problem.constrained)
        # Along a direction in which the rows do not vary, all weights meet the targets alike.
        white = passes.scores(source, fit.centre, np.column_stack([frame.basis, fit.multipliers]))
        self._white = np.pad(white[:, :-1], (spare, (0, 0)))
        self._offset = np.pad(white[:, -1] + fit.intercept, spare)
        self._prior = np.pad(self._by_cell(weighting.shares), spare)

    def __call__(self, priors: np.ndarray, first: int) -> None:
        """`first` numbers the first replicate. The full sample's prior sums to its share."""
        part, problem = self._part, self._part.weighting.problem
        totals = priors.sum(axis=1)
        if not totals.min() > 0:
            with within(self._where(first + int(totals.argmin()))):
                raise ValueError("No row has any weight. Merge groups, or use smaller clusters.")
        masses = np.full(len(priors), part.share) if part.size_is_known else totals
        if not problem.constrained.any():
            priors *= (masses / totals)[:, None]
            return
        limits = [
            None if problem.ratio_bounds is None else np.multiply(problem.ratio_bounds, ratio)
            for ratio in totals / masses
        ]
        solved = np.zeros(len(priors), bool)
        if self._white is not None:
            solved = self._together(priors, totals, masses, limits)
        for i in np.flatnonzero(~solved).tolist():
            with within(self._where(first + i)):
                try:
                    priors[i] = masses[i] * self._alone(priors[i], limits[i])
                except InfeasibleError as error:
                    if self._infeasible == "raise":
                        choices = '"unbounded" or "drop"' if problem.ratio_bounds else '"drop"'
                        error.args = (f"{error} Or pass infeasible={choices}.",)
                        raise
                    self.failed.append(first + i)
                    if self._infeasible == "unbounded":
                        priors[i] = masses[i] * self._alone(priors[i], None)

    def _alone(self, prior: np.ndarray, limits: Any) -> np.ndarray:
        weighting, naming = self._part.weighting, self._part.naming
        distance, naming = weighting.problem.distance, naming._replace(cure=_CURE, rows="its rows")
        if limits is not None:
            require_reachable(*limits, strictly=distance == "logit")
        elif distance == "logit":  # which becomes raking as its bounds widen
            distance = "exponential"
        given = weighting.features, weighting.problem.bounds, prior, limits, self._settings, naming
        return weigh_rows(*given, distance).weights

    def _together(self, priors: np.ndarray, totals: Any, masses: Any, limits: Any) -> np.ndarray:
        assert self._white is not None
        size, columns = self._white.shape
        lanes, cells = np.resize(np.arange(len(priors)), LANES), np.zeros((len(priors), size))
        for i, prior in enumerate(priors):
            cells[i, : self._count] = self._by_cell(prior)
        with np.errstate(divide="ignore"):
            log_prior = np.log(cells / totals[:, None])[lanes]
        distance = self._part.weighting.problem.distance
        link = batch.stacked([link_of(distance, limits[i]) for i in lanes])
        given = batch.Lanes(log_prior, np.zeros((LANES, columns)), link)
        found = batch.solve_on_shared_rows(
            self._white, self._offset, self._prior, given, self._settings
        )
        for i in np.flatnonzero(found.ok[: len(priors)]).tolist():
            weights = masses[i] * found.weights[i, : self._count]
            if self._cells is None:
                priors[i, self._index] = weights
            else:
                own = cells[i, : self._count]
                priors[i, self._index] *= self._cells.of_rows(weights / np.where(own > 0, own, 1))
            if not isinstance(self._index, slice):
                priors[i, ~self._kept] = 0
        return found.ok[: len(priors)]

    def _by_cell(self, values: np.ndarray) -> np.ndarray:
        values = values[self._index]
        return values if self._cells is None else self._cells.totals(values)

    def _where(self, replicate: int) -> str:
        group = self._part.group
        return self._describe(replicate) + f", in group {group!r}" * (group is not None)
