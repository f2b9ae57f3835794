"""Errors by linearisation.

An estimate moves, to first order, by a sum of one term per row. Calibration fixes the weighted
features, so each row's term is only its residual from a regression on them. The variance of the
sum then follows from the sampling design.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from expfam_jax._inference.design import Design
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Share
from expfam_jax._inference.regression import Regression
from expfam_jax.maxent._survey.glm import WeightedFit
from expfam_jax.maxent._survey.part import Part
from expfam_jax.maxent._weighting import Weighting


def regression_of(weighting: Weighting) -> Regression:
    """Under the design weights, as Deville and Särndal's estimator has it."""
    problem, weights = weighting.problem, weighting.shares
    weights = weights * (weighting.weights > 0) if problem.link.vanishes else weights
    softness = problem.bounds.standard_error
    return Regression(weighting.features, weights, weighting.fit.binding, softness)


@dataclass
class Linearised:
    """See `Errors`."""

    parts: list[Part]
    regressions: list[Regression]
    weights: np.ndarray
    design: Design
    sample: Hashable

    def ratio(
        self, top: np.ndarray, bottom: np.ndarray, rows: np.ndarray, what: str, share: Share | None
    ) -> Figure:
        mass = self.weights @ bottom
        value = self.weights @ top / mass
        unknown = self.design.unless_single(np.flatnonzero(rows & (self.weights != 0)), what)
        return self._figure(value, (top - value * bottom) / mass, rows, share, unknown, True)

    def total(self, values: np.ndarray, rows: np.ndarray, share: Share | None) -> Figure:
        return self._figure(self.weights @ values, values, rows, share, 0.0, False)

    def freedom(self, rows: np.ndarray) -> int:
        return self.design.freedom(rows & (self.weights != 0))

    def coefficients(self, fit: WeightedFit) -> list[Figure]:
        design = self.design
        design.unless_single(np.flatnonzero(fit.rows), "The regression", refuse=True)
        own = np.bincount(design.units, self.weights * fit.leverage(), design.count)
        kept = np.clip(1 - own, 0, 1) * np.clip(1 - self._leverage, 0, 1) / (1 - 1 / design.count)
        pairs = zip(fit.changes(), fit.unless_single(design, own), strict=True)
        return [
            self._figure(0.0, change, expected, None, unknown, False, 1 - kept)
            for (change, expected), unknown in pairs
        ]

    @cached_property
    def _leverage(self) -> np.ndarray:
        """Of each unit; for one that lies in several groups, the mean over them."""
        absorbed, mass = np.zeros((2, self.design.count))
        units: slice | np.ndarray
        for part, regression in zip(self.parts, self.regressions, strict=True):
            units, own = slice(None), self.design.units[part.rows]
            if len(self.parts) > 1:
                units, own = np.unique(own, return_inverse=True)
            weights = part.share * np.bincount(own, part.weighting.shares)
            absorbed[units] += weights * regression.leverage.of_units(own, len(weights))
            mass[units] += weights
        return absorbed / np.maximum(mass, 1e-300)

    def _figure(
        self,
        value: float,
        change: np.ndarray,
        rows: np.ndarray,
        share: Share | None,
        unknown: float,
        centred: bool,
        leverage: np.ndarray | None = None,
    ) -> Figure:
        """`change` is the value's slope in each row's weight, and `rows` how much each counts."""
        terms, of_sizes = np.zeros((2, len(change)))
        outside, shift = [], 0.0
        for part, regression in zip(self.parts, self.regressions, strict=True):
            weighting, own = part.weighting, change[part.rows]
            lower, upper, error = weighting.problem.bounds
            slopes = np.zeros(len(error))
            if own.any():
                residuals, slopes = regression.fit(own)
                terms[part.rows] = part.share * weighting.weights * residuals
                if not part.size_is_known:
                    of_sizes[part.rows] = part.share * weighting.shares * (weighting.weights @ own)
                roomy = np.isfinite(lower) & np.isfinite(upper) & (lower < upper)
                gap = (lower[roomy] + upper[roomy]) / 2 - weighting.fit.moments[roomy]
                shift += part.share * float(slopes[roomy] @ gap)
            outside.append(part.share * (error * slopes)[error > 0])
        is_total = not centred and leverage is None
        leverage = self._leverage if leverage is None else leverage
        influence = self.design.influence(
            terms + unknown, abs(self.weights) * rows, leverage, centred=centred
        )
        options: dict[str, Any] = {
            "outside": np.concatenate(outside),
            "share": share,
            "shift": shift,
        }
        # Calibration spreads a domain's error over all rows, and so does a total's known size.
        spreads = any(
            part.weighting.problem.constrained.any() or (part.size_is_known and is_total)
            for part in self.parts
        )
        options["rows"] = None if spreads else rows != 0
        return self.design.figure(value, influence.plus(of_sizes), **options)
