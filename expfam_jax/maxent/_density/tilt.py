"""A fitted log density, with the cells that integrate it."""

from dataclasses import dataclass

import numpy as np

from expfam_jax.maxent._density.input import Statistic
from expfam_jax.maxent._density.quadrature import Cells


@dataclass(frozen=True, eq=False)
class Tilt:
    """The function (features(x) − centre)ᵀ·multipliers + intercept."""

    statistic: Statistic
    centre: np.ndarray
    multipliers: np.ndarray
    intercept: float = 0.0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.of(self.statistic(points))

    def of(self, values: np.ndarray) -> np.ndarray:
        used = self.multipliers != 0  # an unused feature may be infinite
        with np.errstate(all="ignore"):
            return (values - self.centre)[:, used] @ self.multipliers[used] + self.intercept

    def on(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Its values at the cells' nodes, and the mass that its exponential gives each."""
        nodes, weights = cells.rule()
        heights = self(nodes.reshape(-1, nodes.shape[-1])).reshape(weights.shape)
        with np.errstate(all="ignore"):
            return heights, weights * np.exp(heights)


@dataclass(frozen=True, eq=False)
class Fitted:
    log_density: Tilt
    cells: Cells
    moments: np.ndarray
    spread: np.ndarray
    """Each feature's standard deviation."""
    error: float
    steps: int
