"""What a GLM's weights stand for. Each kind has the same coefficients, but its own errors."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.choices import as_choice
from expfam_jax._core.pytree import Pytree, static

KINDS = "frequency", "precision", "sampling"
UNSTATED = "unstated"


class UnstatedError(ValueError, AttributeError):
    """An AttributeError too, so that tools which list an object's attributes pass over it."""


def unstated(what: str) -> UnstatedError:
    return UnstatedError(
        f"{what} on what the weights stand for, so fit with a `weight_kind`: "
        '"frequency" if a row stands for so many identical observations; "precision" if its '
        "variance is inversely proportional to its weight, as for a mean of so many values (R's "
        'glm); or "sampling" if it was drawn with a chance inversely proportional to its weight, '
        "as in a survey or a calibration."
    )


def read_kind(kind: Any, weights: Any) -> str:
    if kind is None:
        return "frequency" if weights is None else UNSTATED
    kind = as_choice("weight_kind", kind, KINDS)
    if weights is None:
        raise ValueError(f"`weight_kind` is {kind!r}, but there are no `weights`. Pass them too.")
    return kind


class Size(Pytree):
    """Of the sample."""

    total: Array | np.floating
    """The weight by which a mean over the rows becomes their sum."""
    count: Array | np.floating
    """Of the observations."""
    repeats: bool = static()
    """Whether a weight counts observations. If not, each row with weight is one."""

    @classmethod
    def of(cls, weights: Array, total: Array, kind: str) -> "Size":
        """From the weights and their total, in NumPy or in JAX."""
        if kind in ("frequency", UNSTATED):
            return cls(total, total, True)
        count = (weights > 0).sum().astype(total.dtype)
        return cls(count if kind == "sampling" else total, count, False)

    def squared(self, shares: Array) -> Array:
        """The weight of the square of each row's score, in the middle of a sandwich."""
        return shares if self.repeats else shares * self.total * shares
