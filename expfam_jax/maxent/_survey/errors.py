"""What the two ways of finding sampling errors, linearisation and replicates, have in common."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from expfam_jax._inference.design import Design
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Share
from expfam_jax.maxent._survey.glm import WeightedFit


class Domain(NamedTuple):
    """The rows that an estimate is about."""

    rows: np.ndarray
    """Their positions."""
    weights: np.ndarray
    design: Design
    """As far as they lie in it. Replicates that came with the data have None."""
    name: str
    """For messages."""


class Errors:
    """Values come with one entry for each row of their domain."""

    weights: np.ndarray
    """They sum to one."""
    design: Design
    sample: Hashable

    def domain(self, rows: np.ndarray, name: str = "The sample") -> Domain:
        return Domain(rows, self.weights[rows], self.design and self.design.within(rows), name)

    def ratio(
        self, domain: Domain, top: np.ndarray, bottom: np.ndarray, share: Share | None = None
    ) -> Figure:
        """Of two weighted sums."""
        raise NotImplementedError

    def total(self, domain: Domain, values: np.ndarray, share: Share | None) -> Figure:
        """A weighted sum."""
        raise NotImplementedError

    def coefficients(self, fit: WeightedFit) -> list[Figure]:
        """One for each, of which only the errors count."""
        raise NotImplementedError

    def freedom(self, domain: Domain) -> int:
        """The design's degrees of freedom."""
        return domain.design.freedom(domain.weights != 0)

    @property
    def sample_freedom(self) -> int:
        return max(self.design.sample_freedom, 1)

    def unpack(self, domain: Domain, deviations: np.ndarray) -> np.ndarray:
        """A figure's deviations, lined up with those of any other domain."""
        return deviations
