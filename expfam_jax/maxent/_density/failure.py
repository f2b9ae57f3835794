"""The errors that say why there is no maximum-entropy density."""

from typing import Any

import numpy as np

from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax.maxent._density.input import Request


class NoMaximum(ValueError):
    """Densities with these moments exist, but none of them has the greatest entropy."""

    status, steps = Status.INFEASIBLE, 0

    def __str__(self) -> str:
        return (
            f"No maximum-entropy density exists on this support: {self.args[0]}. Make `support` "
            "finite, or change the targets, or add a feature that grows faster than the rest, "
            "such as the next even power."
        )


FAILURES: tuple[Any, ...] = InfeasibleError, ConvergenceError, NoMaximum


def spreading() -> NoMaximum:
    return NoMaximum(
        "nothing in the targets stops the mass from spreading, so the entropy keeps rising as "
        "the support is followed further out"
    )


def escaping(column: int) -> NoMaximum:
    return NoMaximum(
        f"the entropy is highest when the target of feature {column} is met by ever less mass "
        "ever further out, and that has no limit with the same moments"
    )


def infeasible(request: Request, direction: np.ndarray) -> InfeasibleError:
    certificate = direction @ request.mixing
    columns = np.flatnonzero(certificate).tolist()
    named = f"feature{'s' * (len(columns) > 1)} {', '.join(map(str, columns))}"
    return InfeasibleError(
        f"No density that is positive on this support meets the targets of {named}. They are "
        "impossible, or so near the edge of what is possible that float64 cannot tell them from "
        "it; there, only a point mass or a distribution on part of the support has them. Check "
        "that they are raw moments (the mean of x², not the variance), centre the features if x is "
        "far from zero, or change `support`.",
        certificate=certificate / np.abs(certificate).max(),
        constraints=columns,
    )


def inaccurate(error: float, tolerance: float, where: np.ndarray) -> ConvergenceError:
    return ConvergenceError(
        f"The quadrature's error is {error:.2g}, above tolerance={tolerance:g}, and worst near "
        f"x = {where.squeeze()}. Loosen `tolerance`, or change variables so that a singularity "
        "lies at zero and a kink or jump lies along an axis. Features must be computed in float64."
    )


def too_rounded(noise: float) -> ConvergenceError:
    return ConvergenceError(
        f"Rounding in x and its features limits the density's accuracy to {noise:.2g}, as its "
        "width is so small beside its location. Centre x or the features, or loosen `tolerance`."
    )


def unsolved() -> ConvergenceError:
    return ConvergenceError(
        "The solver found no density with these moments, and did not show them impossible. They "
        "may lie very near the edge of what is possible, or call for mass very far out. Use fewer "
        "features, centre and scale them, or make `support` finite and narrower."
    )
