"""The result of a test of several numbers at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from expfam_jax._core.pickling import versioned
from expfam_jax._inference.wald import special


@versioned
@dataclass(frozen=True)
class HypothesisTest:
    """The result of a test. It prints as a sentence.

    Attributes:
        name: What was tested, and how.
        statistic: F or chi-squared, as `distribution` says.
        degrees_of_freedom: For F a pair, the numerator's and the denominator's; else one number.
        p_value: The chance of so large a statistic if the hypothesis holds.
    """

    name: str
    statistic: float
    degrees_of_freedom: Any
    p_value: float

    @property
    def distribution(self) -> str:
        """ "F" or "chi-squared"."""
        return "F" if np.ndim(self.degrees_of_freedom) else "chi-squared"

    def __repr__(self) -> str:
        freedom = " and ".join(f"{each:,.6g}" for each in np.ravel(self.degrees_of_freedom))
        return (
            f"{self.name}: {self.distribution} = {self.statistic:.6g} on {freedom} degrees of "
            f"freedom, p = {self.p_value:.4g}"
        )


def f_test(name: str, statistic: float, above: float, below: float) -> HypothesisTest:
    """With no limit to the denominator's degrees of freedom, it is the chi-squared test."""
    if below == np.inf:
        total = float(statistic * above)
        return HypothesisTest(name, total, float(above), float(special.chdtrc(above, total)))
    freedom = float(above), float(below)
    return HypothesisTest(
        name, float(statistic), freedom, float(special.fdtrc(*freedom, statistic))
    )


def rao_scott_test(
    name: str, statistic: float, effects: np.ndarray, below: float
) -> HypothesisTest:
    """For a statistic that is a sum of chi-squared variables, each times a design effect.

    It is scaled to the F distribution with the same first two moments, as Satterthwaite did.
    """
    return f_test(name, statistic / effects.sum(), effects.sum() ** 2 / np.sum(effects**2), below)
