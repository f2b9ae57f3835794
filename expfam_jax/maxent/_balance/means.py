"""The arms' weighted means, how they depend on the rows, and their contrasts."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._inference.design import Design, Influence
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Share, is_binary
from expfam_jax._inference.regression import Regression
from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source
from expfam_jax.maxent._balance.arms import Arm
from expfam_jax.maxent._balance.overlap import Propensity


def tallied(figure: Figure, design: Design, rows: np.ndarray) -> Figure:
    """With the count of the rows that it rests on, and their degrees of freedom."""
    own: Any = figure.uncertainty
    tally = own.tally._replace(freedom=design.freedom(rows), rows=len(rows))
    return figure._replace(uncertainty=own._replace(tally=tally))


class ArmMeans(NamedTuple):
    arms: dict[Any, Arm]
    weights: np.ndarray
    reference: np.ndarray
    """The weights that give the `target` means of the `features`."""
    propensity: Propensity | None
    design: Design
    features: Source
    target: np.ndarray
    regressions: dict[Any, Regression]
    adjusts: bool
    """Whether the regressions correct the means for what is left unbalanced."""

    def figure(
        self,
        values: np.ndarray,
        arms: tuple[Any, ...],
        subgroup: np.ndarray,
        scale: str,
        where: str,
    ) -> Figure:
        """One arm's mean in a subgroup, or the first's contrast with the second."""
        rows = np.concatenate([self.arms[name].rows for name in arms])
        rows = rows[subgroup[rows] & (self.weights[rows] > 0)]

        def figure(value: float, influence: Influence, share: Share | None = None) -> Figure:
            return tallied(
                self.design.figure(value, influence, share=share, rows=subgroup), self.design, rows
            )

        means = [self._linearised(values, name, subgroup, f"Arm {name!r}{where}") for name in arms]
        if len(arms) == 1:
            return figure(*means[0], Share.of(self.weights[rows]) if is_binary(values) else None)
        if scale == "difference":
            return figure(means[0][0] - means[1][0], means[0][1].less(means[1][1]))
        logs, odds = [], scale == "odds_ratio"
        for name, (mean, influence) in zip(arms, means, strict=True):
            if not (mean > 0 and (mean < 1 or not odds)):
                raise ValueError(
                    f"Arm {name!r}{where} has a mean outcome of {mean:g}; scale={scale!r} needs "
                    f'one {"between 0 and 1" if odds else "above 0"}. Use scale="difference".'
                )
            rest = 1 - mean * odds
            logs.append((np.log(mean / rest), influence.times(1 / (mean * rest))))
        log, deviations, own = figure(logs[0][0] - logs[1][0], logs[0][1].less(logs[1][1]))
        own = own._replace(origin=(log, np.exp), is_ratio=True)
        return Figure(np.exp(log), np.exp(log) * deviations, own)

    def _linearised(
        self, values: np.ndarray, name: Any, member: np.ndarray, what: str
    ) -> tuple[float, Influence]:
        (rows, weighting, _), design = self.arms[name], self.design
        weights, terms, from_targets = np.zeros((3, len(values)))
        own = self.weights[rows]
        weights[rows] = own * member[rows]
        if not (mass := weights.sum()) > 0:
            raise ValueError(f"{what} has no weight, and so no mean.")
        mean = weights @ values / mass
        residuals, absorbed = (member * (values - mean) / mass)[rows], np.zeros(design.count)
        if weighting is not None:
            regression = self.regressions[name]
            residuals, slopes = regression.fit(residuals)
            # The rows that set the targets move the mean along the regression.
            from_targets = self.reference * passes.scores(self.features, self.target, slopes)
            absorbed = regression.leverage.of_units(design.units[rows], design.count)
            if self.adjusts:
                gap = self.target - regression.mean
                mean, residuals = mean + slopes @ gap, residuals * regression.leverage.tilt(gap)
                # The correction is divided by the subgroup's share, which is estimated too.
                from_targets -= (slopes @ gap) * self.reference * (member / mass - 1)
        terms[rows] = own * residuals
        if self.propensity is not None:
            from_targets += self.propensity.influence(terms + from_targets)
        terms[rows] += design.unless_single(np.flatnonzero(weights), what)
        if is_binary(values):
            mean = np.clip(mean, 0, 1)
        return mean, design.influence(terms, weights, absorbed).plus(from_targets)
