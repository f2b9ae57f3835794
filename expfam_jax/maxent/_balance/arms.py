"""The arms of a study, and the solve that weights one of them."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.errors import ConvergenceError
from expfam_jax._inference.regression import Regression
from expfam_jax._rows.sources import Source
from expfam_jax.maxent import _report
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._weighting import Weighting, weigh_rows

_CURE = "Merge levels, drop a covariate, allow a miss with `within`, or choose another estimand"


class Arm(NamedTuple):
    rows: np.ndarray
    weighting: Weighting | None
    """None for the arm that sets the targets."""
    prior_total: float


def weigh_arm(
    name: Any,
    features: Source,
    bounds: Bounds[np.ndarray],
    prior: np.ndarray | None,
    ratio_bounds: Any,
    settings: Settings,
    naming: Naming,
    which: str = "",
) -> Weighting:
    """`weigh_rows`, with errors that name the arm and say `which` of its rows count."""
    count = features.shape[0] if prior is None else np.count_nonzero(prior)
    naming = naming._replace(rows=f"the {count:,} rows of arm {name!r}{which}", cure=_CURE)
    try:
        return weigh_rows(features, bounds, prior, ratio_bounds, settings, naming)
    except ConvergenceError as error:
        error.args = (f"In arm {name!r}: {error}",)
        raise


def warn_if_concentrated(name: Any, arm: Arm, rows: int) -> None:
    if arm.weighting is not None:
        weights = np.bincount(arm.rows, arm.weighting.weights, rows)
        _report.warn_if_concentrated(weights, arm.weighting.problem.rows, f" of arm {name!r}")


def regression_on(features: Source, weighting: Weighting, active: np.ndarray) -> Regression:
    """Under the fitted weights: these move far from the prior, which surveys' weights do not."""
    softness = weighting.problem.bounds.standard_error
    softness = np.pad(softness, (0, len(active) - len(softness)))
    return Regression(features, weighting.weights, active, softness)
