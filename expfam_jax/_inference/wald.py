"""Estimates' covariance, and their tests and intervals on Student's t."""

from typing import NamedTuple, overload

import numpy as np

from expfam_jax._core.arrays import Array, Scalar
from expfam_jax._core.public import Late

special = Late("scipy.special")


class Covariance(NamedTuple):
    """`matrix` is basis·white·basisᵀ, but its own entries cancel for columns far from zero."""

    matrix: Array | None = None
    basis: Array | None = None
    white: Array | None = None

    @classmethod
    def of(cls, deviations: np.ndarray) -> "Covariance":
        """From a design's deviations, with a row for each estimate."""
        blocks = np.array_split(deviations.T, -(-deviations.shape[1] // 2048))  # to stay in cache
        triangles = [np.linalg.qr(np.nan_to_num(block), "r") for block in blocks]
        root = np.transpose(np.linalg.qr(np.vstack(triangles), "r"))
        return cls(deviations @ deviations.T, root, np.eye(root.shape[1]))


class Wald(NamedTuple):
    estimate: Scalar
    standard_error: Scalar
    freedom: Scalar

    def interval(self, level: float) -> tuple[Scalar, Scalar]:
        reach = critical(self.freedom, level) * self.standard_error
        return self.estimate - reach, self.estimate + reach

    def test(self) -> tuple[Scalar, Scalar]:
        """The statistic, and its two-sided p-value."""
        statistic = self.estimate / self.standard_error
        return statistic, 2 * special.stdtr(self.freedom, -abs(statistic))

    def allowing_for(self, spread: Array) -> "Wald":
        """With so few degrees of freedom that its 95% interval is that of an error of `spread`."""
        error = self.standard_error
        fewer = special.stdtridf(0.975, critical(self.freedom, 0.95) * spread / error)
        return self._replace(freedom=np.where(spread > error * (1 + 1e-12), fewer, self.freedom))


@overload
def critical(freedom: float, level: float) -> float: ...
@overload
def critical(freedom: Scalar, level: float) -> Scalar: ...
def critical(freedom: Scalar, level: float) -> Scalar:
    """How many standard errors a two-sided interval reaches."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, but it is {level}.")
    return -special.stdtrit(freedom, (1 - level) / 2)
