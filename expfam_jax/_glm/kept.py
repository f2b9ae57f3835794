"""The rows that a fit keeps for its marginal effects, and the proof that they are unchanged."""

from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.pytree import CACHE
from expfam_jax._glm import terms
from expfam_jax._glm.predictors import Predictors
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Source, as_array
from expfam_jax._rows.streamed import Streamed

_SAMPLE = 64


class Kept(NamedTuple):
    x: Any
    """The caller's own table or array."""
    cases: terms.Cases
    """With `y` only if the fit's deviance can show an edit."""
    witness: np.ndarray | None
    offset: np.ndarray | None
    """A formula's part of that of the cases."""

    def is_unchanged(self, fit: Any, x: Predictors) -> bool:
        """A few rows show an edit of a whole column, and the deviance one of any row that counts.

        Unlike a checksum of all rows, neither costs the fit a pass.
        """
        if self.witness is None:
            return True
        sizes = abs(sample_of(x.source)).max(axis=0)[x.fitted(fit._has_intercept)]
        rounding = 64 * np.finfo(float).eps * np.append(1, sizes) @ abs(fit._stacked(np))
        moved = abs(_witness(fit, x, self.cases) - self.witness)
        return (
            bool(np.all(moved <= rounding))
            and (x.offset is None or np.array_equal(x.offset, self.offset))  # type: ignore[arg-type]
            and (self.cases.y is None or _has_deviance(fit, x, self.cases, rounding))
        )


def remember(fit: Any, problem: Any) -> None:
    """Let a fit find its own rows again. No copy, pickle or tree map of it has them."""
    x, cases = problem.predictors, problem.cases
    if is_traced(fit, x.values, cases) or fit._standard_errors is None:
        return
    if fit._covariance is None and np.isnan(fit._standard_errors).all():  # as under an L1 penalty
        return
    is_fixed = isinstance(x.values, jax.Array)
    if is_fixed or not problem.on_host or not np.isfinite(fit.deviance):
        cases = jax.tree.map(_own, cases._replace(y=None))
    witness = None if is_fixed else _witness(fit, x, cases)
    fit._cached("rows", lambda: Kept(x.table or x.values, cases, witness, x.offset))


def kept_by(fit: Any) -> Kept | None:
    return vars(fit).get(CACHE, {}).get("rows")


def sample_of(source: Source) -> np.ndarray:
    """Some rows, spread evenly."""
    return as_array(source.take(slice(0, None, -(-source.shape[0] // _SAMPLE))))


def _own(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array


def _witness(fit: Any, x: Predictors, cases: terms.Cases) -> np.ndarray:
    """η, less any offset: in a few rows, or in all if no deviance vouches for the others."""
    if cases.y is None:
        return np.array(fit._eta_on_host(x))
    slopes = fit.coefficients.reshape(-1, fit._response.core._size)
    return sample_of(x.source)[:, x.fitted(fit._has_intercept)] @ slopes


def _has_deviance(fit: Any, x: Predictors, cases: terms.Cases, rounding: np.ndarray) -> bool:
    rows, weights = Streamed(x.source).bare(), cases.shares
    if weights is None:
        weights = rows.full(1)
    elif fit._weight_kind == "sampling":
        weights = weights * (fit._count / np.sum(weights, dtype=float))
    data = jax.tree.map(np.asarray, (cases._replace(shares=weights), fit._eta_on_host(x)))
    value, room = rows.fold(terms.deviance, add, data, fit._response, rounding)[0]
    return bool(abs(value - fit.deviance) <= room + 1e-11 * abs(fit.deviance))
