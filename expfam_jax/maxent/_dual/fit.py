"""What the solver is told, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from expfam_jax._core.arrays import Kind, Scalar, dot
from expfam_jax._core.counts import as_limits
from expfam_jax._core.pytree import Pytree


@dataclass(frozen=True)
class Settings:
    tolerance: Any = 1e-9
    max_steps: Any = 500
    on_step: Callable[[Scalar], None] | None = None

    @classmethod
    def checked(cls, tolerance: Any, max_steps: Any) -> "Settings":
        return cls(*as_limits(tolerance, max_steps))


class Fit(Pytree, Generic[Kind]):
    """Where the solver stopped. A row's score is (f − centre)ᵀ·multipliers + intercept.

    With status INFEASIBLE, the multipliers are a candidate for a certificate.
    """

    status: Any
    steps: Any
    weights: Kind
    multipliers: Kind
    intercept: Any
    """Such that a weight is its prior share times exp(score), clipped to the ratio bounds."""
    centre: Kind
    moments: Kind
    binding: Kind
    """The constraints that shape the weights: all but the intervals with room to spare."""
    size: Kind
    scale: Kind
    """Each column's standard deviation over the rows, or its size if it is constant."""
    distorted: Any
    """Whether the weights all but vanish in some direction, as they do on a boundary."""

    @property
    def rule(self) -> tuple[Kind, float]:
        """The multipliers, and the score of a row of zeros."""
        return self.multipliers, self.intercept - dot(self.centre, self.multipliers)
