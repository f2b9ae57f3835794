"""How strong a hidden confounder must be to remove an effect.

With balanced terms, the effect is the treatment's coefficient in a weighted regression on them, so
Cinelli and Hazlett's (2020) formula for an omitted variable holds under the weights (Wainstein and
Hazlett, 2025). Each arm counts there as its effective sample size.
"""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from expfam_jax._core.arrays import require
from expfam_jax._core.pickling import versioned
from expfam_jax._core.report import Report
from expfam_jax._inference.estimate import Estimate
from expfam_jax._inference.regression import Regression
from expfam_jax._tables.tables import Table
from expfam_jax._tables.terms import Term
from expfam_jax.maxent import _report, _targets
from expfam_jax.maxent._balance.study import Study


@versioned
@dataclass(frozen=True, eq=False)
class Sensitivity:
    """How strong a hidden confounder must be to remove an effect. Print it for a plain account.

    A confounder's strengths are partial R², under the weights: `r2_treatment` is the share that it
    explains of the variance that the balanced terms leave in the treatment, and `r2_outcome` of
    the variance that they and the treatment leave in the outcome.

    Attributes:
        effect: The difference in means.
        risk_ratio: For an outcome of 0 or 1 that occurs in both arms; otherwise None.
        level: Of the intervals.
    """

    effect: Estimate
    risk_ratio: Estimate | None
    level: float
    _unit: float
    """The outcome's residual standard deviation, over the treatment's."""
    _strengths: dict[Any, tuple[float, float]]

    @property
    def robustness_value(self) -> float:
        """A confounder that is weaker than this in both its partial R² cannot remove the effect."""
        return self._robustness(abs(self.effect.estimate))

    @property
    def interval_robustness_value(self) -> float:
        """Likewise, to bring the interval to zero; 0 if it holds zero already."""
        lower, upper = self.effect.interval(self.level)
        return self._robustness(np.max([lower, -upper, 0]))

    @property
    def e_value(self) -> float | None:
        """VanderWeele and Ding's: the risk ratio, with both treatment and outcome, that a
        confounder needs to remove the effect. None if there is no `risk_ratio`."""
        ratio = self.risk_ratio
        return None if ratio is None else _e_value(ratio.estimate, ratio.estimate)

    @property
    def interval_e_value(self) -> float | None:
        """Likewise, to bring the risk ratio's interval to one; 1 if it holds one already."""
        return None if self.risk_ratio is None else _e_value(*self.risk_ratio.interval(self.level))

    @property
    def benchmarks(self) -> Report:
        """The strengths of a confounder like each `covariate`, and the `adjusted` effect."""
        treatment, outcome = np.reshape(list(self._strengths.values()), (-1, 2)).T
        return Report(
            covariate=list(self._strengths),
            r2_treatment=treatment,
            r2_outcome=outcome,
            adjusted=self.adjusted(r2_treatment=treatment, r2_outcome=outcome),
        )

    def adjusted(self, *, r2_treatment: Any, r2_outcome: Any) -> Any:
        """The effect less the bias of such a confounder, if that works away from zero.

        Arrays of strengths broadcast, as for a contour plot.
        """
        treatment = _targets.as_float64("r2_treatment", r2_treatment)
        outcome = _targets.as_float64("r2_outcome", r2_outcome)
        require("r2_treatment", (treatment >= 0) & (treatment < 1), "lie in [0, 1)", treatment)
        require("r2_outcome", (outcome >= 0) & (outcome <= 1), "lie in [0, 1]", outcome)
        bias = self._unit * np.sqrt(outcome * treatment / (1 - treatment))
        return self.effect.estimate - np.copysign(bias, self.effect.estimate)

    def __repr__(self) -> str:
        lower, upper = self.effect.interval(self.level)
        interval = f"{100 * self.level:g}% interval"
        text = (
            f"The effect is {self.effect.estimate:.5g} ({interval} {lower:.5g} to {upper:.5g}). "
            "To bring it to zero, a hidden confounder would have to explain "
            f"{self.robustness_value:.1%} of the variance that the covariates leave in both the "
            "treatment and the outcome, or more of one if less of the other."
        )
        if lower > 0 or upper < 0:
            text += (
                f" To bring the interval to zero, {self.interval_robustness_value:.1%} would do."
            )
        elif lower <= upper:
            text += " The interval holds zero even with no confounder."
        parts = [text]
        if self.risk_ratio is not None:
            parts.append(
                f"The risk ratio is {self.risk_ratio.estimate:.3g}. To bring it to one, a "
                f"confounder would have to be {self.e_value:.3g} times as common in one arm as in "
                f"the other, and make the outcome {self.e_value:.3g} times as likely (the "
                f"E-value). For the {interval}, the E-value is {self.interval_e_value:.3g}."
            )
        parts = [textwrap.fill(part, 88) for part in parts]
        if self._strengths:
            covariates, treatment, outcome, adjusted = self.benchmarks.values()
            columns = {
                "as strong as": covariates,
                "% of treatment": np.round(100 * treatment, 1),
                "% of outcome": np.round(100 * outcome, 1),
                "effect left": adjusted,
            }
            parts.append(f"If a hidden confounder were like a covariate:\n{Report(columns)}")
        return "\n\n".join(parts)

    def _robustness(self, bias: float) -> float:
        """The root of bias² (1 − R²) = unit² R⁴."""
        return float(2 * bias / (bias + np.hypot(bias, 2 * self._unit))) if bias else 0.0


def _e_value(lower: float, upper: float) -> float:
    ratio = np.max([lower, 1 / upper, 1])
    return float(ratio + np.sqrt(ratio * (ratio - 1)))


def strengths(
    whole: Study,
    table: Table,
    arms: tuple[Any, Any],
    outcome: np.ndarray,
    answered: np.ndarray,
    covariates: list[Any],
) -> tuple[float, dict[Any, tuple[float, float]]]:
    """The unit of the bias, and the two partial R² of a confounder as strong as each covariate."""
    members, softness = [whole.arms[arm].rows for arm in arms], whole.problem.bounds.standard_error
    treatment = np.bincount(members[0], minlength=table.rows).astype(float)

    outcome = outcome - outcome[0]  # so that a constant is exactly zero

    def variances(weights: np.ndarray, active: np.ndarray) -> tuple[float, float]:
        """What these columns leave of the treatment, and with it of the outcome."""
        pooled = np.zeros(table.rows)
        for rows in members:
            shares = weights[rows] / weights[rows].sum()
            pooled[rows] = shares * _report.effective_size(shares)
        pooled /= pooled.sum()
        regression = Regression(whole.features, pooled, active, softness)
        d, y = regression.fit(treatment)[0], regression.fit(outcome)[0]
        return pooled @ d**2, pooled @ (y - d * (pooled @ (d * y)) / (pooled @ d**2)) ** 2

    weights, every = whole.answering(answered, arms).weights, np.ones(len(softness), bool)
    (of_treatment, of_outcome), found = variances(weights, every), {}
    if not np.sqrt(of_outcome) > 1e-9 * np.ptp(outcome):
        raise ValueError(
            "The treatment and the balanced terms determine `outcome` exactly, so a confounder "
            "has nothing to explain. Is it constant, or one of the covariates?"
        )
    for name in covariates:
        kept = [not _involves(term, name, table) for term in whole.terms]
        # The weights have cut its tie to the treatment, which shows under those fitted without it.
        others, semi = whole.columns(kept), whole.prior * answered
        if any(kept):
            semi = whole.on_terms(table, kept).answering(answered, arms).weights
        explained = 1 - variances(semi, every)[0] / variances(semi, others)[0]
        gain = variances(weights, others)[1] - of_outcome
        found[name] = (
            float(np.clip(explained, 0, 1 - 1e-12)),
            float(gain / max(gain, of_outcome)) if gain > 0 else 0.0,
        )
    return float(np.sqrt(of_outcome / of_treatment)), found


def _involves(term: Term, name: Any, table: Table) -> bool:
    return name in (*term.numeric, *(table.crossing(term.factor) or [term.factor]))
