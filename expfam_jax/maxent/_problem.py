"""A maximum-entropy problem over host data, and what solving it gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.errors import Status
from expfam_jax.maxent import _passes
from expfam_jax.maxent._dual import BoundedLink, Link
from expfam_jax.maxent._features import Features, Subset
from expfam_jax.maxent._penalty import Bounds


@dataclass(frozen=True)
class Settings:
    tolerance: float = 1e-9
    max_steps: int = 500
    on_step: Callable[[float], None] | None = None

    @classmethod
    def checked(cls, tolerance: Any, max_steps: Any) -> "Settings":
        if not is_traced(tolerance) and not (np.ndim(tolerance) == 0 and 0 < tolerance < 1):
            raise ValueError(f"`tolerance` must lie between 0 and 1, but it is {tolerance!r}.")
        if not is_traced(max_steps) and not (
            isinstance(max_steps, int | np.integer) and max_steps > 0
        ):
            raise ValueError(f"`max_steps` must be a positive integer, but it is {max_steps!r}.")
        return cls(tolerance, max_steps)


@dataclass(frozen=True, eq=False)
class Problem:
    """Every row has a positive prior. A constraint with infinite bounds is ignored."""

    features: Features
    bounds: Bounds
    prior: np.ndarray | None
    """Shares of a total of one, less the rows left out; None is uniform."""
    ratio_bounds: tuple[float, float] | None = None

    @property
    def rows(self) -> int:
        return self.features.shape[0]

    @property
    def shares(self) -> np.ndarray:
        return np.full(self.rows, 1 / self.rows) if self.prior is None else self.prior

    @property
    def link(self) -> Link:
        if self.ratio_bounds is None:
            return Link()
        with np.errstate(divide="ignore"):
            return BoundedLink(*np.log(self.ratio_bounds))

    @property
    def constrained(self) -> np.ndarray:
        return np.isfinite(self.bounds.lower) | np.isfinite(self.bounds.upper)

    @property
    def loose(self) -> np.ndarray:
        """The intervals."""
        return self.constrained & (self.bounds.lower < self.bounds.upper)

    @property
    def hard(self) -> np.ndarray:
        """The constraints that can make a problem infeasible."""
        return self.constrained & (self.bounds.standard_error == 0)

    def on_rows(self, index: np.ndarray) -> "Problem":
        features = _passes.kept(Subset(self.features, index))
        return replace(self, features=features, prior=self.shares[index])

    def with_only(self, columns: np.ndarray) -> "Problem":
        """Keep the constraints that the mask `columns` marks."""
        lower, upper, error = self.bounds
        bounds = Bounds(
            np.where(columns, lower, -np.inf), np.where(columns, upper, np.inf), error * columns
        )
        return replace(self, bounds=bounds)


@dataclass(frozen=True, eq=False)
class Fit:
    """Where the solver stopped. A row's score is (f − centre)ᵀ·multipliers + intercept.

    With status INFEASIBLE, the multipliers are a candidate for a certificate.
    """

    status: Status
    steps: int
    weights: np.ndarray
    multipliers: np.ndarray
    intercept: float
    """Such that a weight is its prior share times exp(score), clipped to the ratio bounds."""
    centre: np.ndarray
    moments: np.ndarray
    binding: np.ndarray
    """The constraints that shape the weights: all but the intervals with room to spare."""
    size: np.ndarray
    scale: np.ndarray
    """Each column's standard deviation over the rows, or its size if it is constant."""
    distorted: bool
    """Whether the weights all but vanish in some direction, as they do on a boundary."""
