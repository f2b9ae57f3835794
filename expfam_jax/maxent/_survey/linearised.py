"""Errors by linearisation.

An estimate moves, to first order, by a sum of one term per row. Calibration fixes the weighted
features, so each row's term is only its residual from a regression on them. The variance of the
sum then follows from the sampling design.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from expfam_jax._inference.design import Design
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Share
from expfam_jax._inference.regression import Regression
from expfam_jax.maxent._survey.errors import Domain, Errors
from expfam_jax.maxent._survey.glm import WeightedFit
from expfam_jax.maxent._survey.part import Part
from expfam_jax.maxent._weighting import Weighting


def regression_of(weighting: Weighting) -> Regression:
    """Under the design weights, as Deville and Särndal's estimator has it."""
    problem = weighting.problem
    # A prior that underflows says nothing of the rows that the estimate rests on.
    weights = weighting.weights if weighting.underflows else weighting.shares
    weights = weights * (weighting.weights > 0) if problem.link.vanishes else weights
    softness = problem.bounds.standard_error
    return Regression(weighting.features, weights, weighting.fit.binding, softness)


@dataclass
class Weighted(Errors):
    """For weights that are fixed, so that only a domain's own rows have terms."""

    weights: np.ndarray
    design: Design
    sample: Hashable

    def ratio(
        self, domain: Domain, top: np.ndarray, bottom: np.ndarray, share: Share | None = None
    ) -> Figure:
        mass = domain.weights @ bottom
        value = domain.weights @ top / mass
        unknown = domain.design.unless_single(domain.weights != 0, domain.name)
        return self._of_domain(domain, value, (top - value * bottom) / mass, share, unknown, True)

    def total(self, domain: Domain, values: np.ndarray, share: Share | None) -> Figure:
        return self._of_domain(domain, domain.weights @ values, values, share, 0.0, False)

    def coefficients(self, fit: WeightedFit) -> list[Figure]:
        design = self.design
        design.unless_single(fit.rows, "The regression", refuse=True)
        own = fit.leverage(design.units, design.count)
        kept = np.clip(1 - own, 0, 1) * np.clip(1 - self._leverage, 0, 1) / (1 - 1 / design.count)
        return list(self._of_coefficients(fit, fit.unless_single(design, own), 1 - kept))

    def unpack(self, domain: Domain, deviations: np.ndarray) -> np.ndarray:
        return domain.design.unpack(deviations)

    @cached_property
    def _leverage(self) -> Any:
        return 0.0

    def _of_domain(
        self,
        domain: Domain,
        value: float,
        change: np.ndarray,
        share: Share | None,
        unknown: float,
        centred: bool,
    ) -> Figure:
        """`change` is the value's slope in each row's weight."""
        design, weights = domain.design, domain.weights
        influence = design.influence(weights * change + unknown, abs(weights), 0.0, centred=centred)
        return design.figure(value, influence, share=share)

    def _of_coefficients(
        self, fit: WeightedFit, unknowns: np.ndarray, leverage: np.ndarray
    ) -> Iterator[Figure]:
        units, design = self.design.by_finest_unit()
        changes = fit.changes(units, len(design.units), self.weights)
        for (terms, loads), unknown in zip(changes, unknowns, strict=True):
            influence = design.influence(terms + unknown, loads, leverage, centred=False)
            yield design.figure(0.0, influence, rows=loads != 0)


@dataclass
class Linearised(Weighted):
    """For calibrated weights. Trimming has multiplied those by `factors`, which count as fixed."""

    parts: list[Part]
    regressions: list[Regression]
    factors: Any = 1.0

    def unpack(self, domain: Domain, deviations: np.ndarray) -> np.ndarray:
        return deviations

    def _of_domain(
        self,
        domain: Domain,
        value: float,
        change: np.ndarray,
        share: Share | None,
        unknown: float,
        centred: bool,
    ) -> Figure:
        changes, counts = np.zeros((2, len(self.weights)))
        changes[domain.rows], counts[domain.rows] = change, 1
        return self._figure(value, changes, counts, share, unknown, centred)

    def _of_coefficients(
        self, fit: WeightedFit, unknowns: np.ndarray, leverage: np.ndarray
    ) -> Iterator[Figure]:
        rows = len(self.weights)
        changes = fit.changes(np.arange(rows), rows, np.ones(rows))
        for (change, expected), unknown in zip(changes, unknowns, strict=True):
            yield self._figure(0.0, change, expected, None, unknown, False, leverage)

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
        change, outside, shift = change * self.factors, [], 0.0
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
