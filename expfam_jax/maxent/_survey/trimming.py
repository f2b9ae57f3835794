"""Trimming weights to bounds, without changing their total."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import require
from expfam_jax._core.public import Late
from expfam_jax.maxent._targets import as_float64

optimize = Late("scipy.optimize")


def trimmed(weights: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
    """The nearest in least squares: those inside the bounds all move by one amount."""
    if lower is None and upper is None:
        raise TypeError("`trim` needs `upper`, `lower` or both.")
    for name, given in (("lower", lower), ("upper", upper)):
        if given is not None:
            bound = as_float64(name, given)
            require(name, bound.ndim == 0 and bound >= 0, "be one number, and not negative", bound)
    held = weights[weights != 0]
    lower, upper, mean = float(lower or 0), float(np.inf if upper is None else upper), held.mean()
    if not lower <= mean * (1 + 1e-12) or not mean * (1 - 1e-12) <= upper:
        raise ValueError(
            f"`lower` and `upper` must lie on either side of the mean weight, {mean:.6g}, or the "
            "total could not be kept. They bound the weights themselves, and not their ratios to "
            "that mean."
        )

    def excess(shift: float) -> float:
        return np.clip(held + shift, lower, upper).mean() - mean

    shift, reach = 0.0, (mean - held.max(), mean - held.min())
    if held.min() < lower or held.max() > upper:
        straddled = excess(reach[0]) < 0 < excess(reach[1])
        shift = min(reach, key=lambda end: abs(excess(end)))
        shift = optimize.brentq(excess, *reach, xtol=1e-15 * mean) if straddled else shift
    return np.clip(weights + shift, lower, upper) * (weights != 0)
