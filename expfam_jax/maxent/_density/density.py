"""`density`: maximum entropy over a continuous support."""

from typing import Any

import numpy as np

from expfam_jax._core.labels import columns_of
from expfam_jax._core.outcome import fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax.maxent._density.failure import FAILURES
from expfam_jax.maxent._density.fit import fit_density
from expfam_jax.maxent._density.input import read_request
from expfam_jax.maxent._density.result import Density
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._targets import Sample


def density(
    features: Any,
    targets: Any,
    *,
    support: Any,
    tolerance: float = 1e-9,
    progress: ProgressOption = False,
    throw: bool = True,
) -> Density:
    """Find the density of greatest entropy under which the features have the given means.

    Runs eagerly and in float64, whatever `jax_enable_x64` says.

    Args:
        features: A degree d, for the powers 1 to d (in a box, all monomials, degree by degree);
            or a function of x, or a list of them. x has shape (n,), or (n, dimensions) in a box,
            and a function returns shape (n,) or (n, k), or a list of arrays of shape (n,).
        targets: One mean per feature, any of which may be an `Interval`, a `Within` or a `Soft`;
            or a `Sample` of points.
        support: (low, high), where either may be infinite, or two or three finite pairs.
        tolerance: On the quadrature's error in the mass and the whitened moments. The features'
            own rounding may raise it, as far as 1e-6.
        progress: As in `calibrate`.
        throw: If False, a failure gives a result that is not `ok`, with NaN figures, and no error.
            Its status is `INFEASIBLE` also where no density has the greatest entropy.

    Raises:
        InfeasibleError: No density has these moments.
        ValueError: Some densities have them but none has the greatest entropy, or a feature is
            not finite inside the support.
        ConvergenceError: The quadrature or the solver stopped short of the tolerance.
    """
    tolerance = Settings.checked(tolerance, 1).tolerance
    request = read_request(features, targets, support)
    try:
        with reporting(progress) as on_step:
            fitted = fit_density(request, tolerance, on_step)
    except FAILURES as error:
        fail(error, throw)
        unknown = dict.fromkeys(["log_partition", "quadrature_error"], np.nan)
        multipliers = np.full(len(request.offset), np.nan)
        return Density._failed(error, support=request.support, multipliers=multipliers, **unknown)
    in_box = isinstance(targets, Sample) and len(request.box) > 1
    return Density(request, fitted, columns_of(targets.rows) if in_box else None)
