"""From a gradient in a GLM's coefficients to a figure with its error, by the delta method."""

import hashlib
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._glm import summary, terms
from expfam_jax._glm.predictors import Predictors
from expfam_jax._inference import unseen
from expfam_jax._inference.estimate import Figure
from expfam_jax._inference.intervals import Tally, Uncertainty
from expfam_jax._inference.wald import Wald
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import as_array
from expfam_jax._rows.streamed import Streamed

_ENTRIES = 2**20
# A gradient with less than this share along a direction does not depend on it.
_FAINT = 1e-5


class Delta:
    """Gradients are flat, and in the coefficients of [1, x − `centre`].

    `own` are the fitted rows, if they are known. They show what the fit leaves undetermined.
    """

    def __init__(
        self, fit: Any, centre: np.ndarray, own: tuple[Predictors, terms.Cases] | None
    ) -> None:
        self._fit, self._centre, self._own = fit, centre, own
        self._size = size = fit._response.core._size
        self._loose = ~np.isfinite(np.diagonal(np.asarray(fit._covariance)))
        root, self.sample = fit._cached("root", lambda: covariance_root(fit))
        self._root = root.copy()
        self._root[:size] += np.tensordot(centre, root.reshape(-1, size, root.shape[1])[1:], 1)

    def figures(self, values: np.ndarray, gradients: np.ndarray) -> Iterator[Figure]:
        """NaN where they are undetermined."""
        deviations = gradients @ self._root
        errors = np.linalg.norm(deviations, axis=1)
        freedom = self._freedom(gradients, errors)
        if self._loose.any():
            values = np.where(self.undetermined(gradients) | np.isnan(errors), np.nan, values)
            errors[np.isnan(values) | self._is_unseen(gradients, errors)] = np.nan
            deviations[np.isnan(errors)] = np.nan
        tally = Tally(usual := summary.freedom_of(self._fit), usual)
        each = map(partial(Uncertainty, tally=tally), errors.tolist(), freedom.tolist())
        return map(Figure, values.tolist(), deviations, each)

    def undetermined(self, gradients: np.ndarray) -> np.ndarray:
        """Whether each depends on a direction of the coefficients that no row informs."""
        if self._own is None or not self._loose.any():
            return self._touches(gradients)
        marked, unit, null = self._null
        scaled = gradients[:, marked] / unit
        whole = np.linalg.norm(scaled, axis=1)
        return np.linalg.norm(scaled @ null, axis=1) > _FAINT * whole

    def _touches(self, gradients: np.ndarray) -> np.ndarray:
        """Whether each involves a coefficient that has no finite error."""
        moved = np.kron(np.append(0, self._centre), gradients[:, : self._size])
        return np.any((abs(gradients + moved) > 1e-9 * abs(moved))[:, self._loose], axis=1)

    def _is_unseen(self, gradients: np.ndarray, errors: np.ndarray) -> Any:
        """Whether robust errors miss a part of the variance, as in `unseen`."""
        if self._own is None:
            return False
        marked, _, null = self._null
        blind = self._loose[marked] & (np.linalg.norm(null, axis=1) < _FAINT)
        blind[: self._size] &= not null.size  # the centring hides the intercept's part in it
        if not blind.any():
            return False
        information = self._information(marked, curved=True)[0][np.ix_(blind, blind)]
        moved = np.kron(np.append(0, self._centre), gradients[:, : self._size])
        own = (gradients + moved * (not blind[0]))[:, marked[blind]]
        lost = np.sum(own @ np.linalg.pinv(information, hermitian=True) * own, axis=1)
        return ~(lost * float(self._fit.dispersion) <= unseen.SHARE * errors**2)

    @cached_property
    def _null(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The coefficients in doubt, their units, and their directions with no information."""
        columns = self._loose.reshape(-1, self._size).any(axis=1)
        columns[0] = self._fit._has_intercept
        marked = np.flatnonzero(np.repeat(columns, self._size))
        separated = int(self._fit.status) == Status.INFEASIBLE
        information, squares = self._information(marked, curved=separated)
        unit = np.sqrt(np.where(squares > 0, squares, 1))
        sizes, axes = np.linalg.eigh(information / unit / unit[:, None])
        least = 1e-7 if separated else max(1e-12, np.finfo(self._fit.coefficients.dtype).eps)
        return marked, unit, axes[:, sizes < least * max(sizes[-1], 1)]

    def _information(self, marked: np.ndarray, *, curved: bool) -> tuple[np.ndarray, np.ndarray]:
        """Fisher's, or the columns' products if not `curved`; and their sums of squares."""
        assert self._own is not None
        (x, cases), fit, size = self._own, self._fit, self._size
        source, fitted, count = x.source, x.fitted(fit._has_intercept), x.values.shape[0]
        weights = np.ones(count) if cases.shares is None else np.asarray(cases.shares, float)
        if fit._by_design or fit._weight_kind == "sampling":
            weights = weights * (np.count_nonzero(weights) / weights.sum())
        curvatures = np.broadcast_to(np.eye(size), (count, size, size))
        if curved:
            data = jax.tree.map(np.asarray, (cases._replace(y=None), fit._eta_on_host(x)))
            rows = Streamed(source).bare()
            curvatures = np.nan_to_num(rows.fold(terms.curvatures, add, data, fit._response)[1])
        columns, step = marked[::size] // size, max(_ENTRIES // (size**2 * (len(fitted) + 1)), 1)
        total, squares = np.zeros((len(columns), len(columns), size, size)), np.zeros(len(columns))
        for part in (slice(start, start + step) for start in range(0, count, step)):
            z = np.insert(as_array(source.take(part))[:, fitted] - self._centre, 0, 1, axis=1)
            z = z[:, columns] * np.sqrt(weights[part, None])
            total += np.tensordot(z, z[:, :, None, None] * curvatures[part, None], (0, 0))
            squares += np.sum(z**2, axis=0)
        return total.swapaxes(1, 2).reshape(len(marked), -1), np.repeat(squares, size)

    def _freedom(self, gradients: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """A survey's coefficients pass on their wariness, each by its part in the variance.

        So an effect that is a coefficient has the interval of the fit's table.
        """
        fit, usual = self._fit, np.full(len(errors), summary.freedom_of(self._fit))
        if fit._widened is None:
            return usual
        spread, freedom = np.asarray(fit._widened, float)
        with np.errstate(all="ignore"):
            ratio = spread / np.sqrt(np.diagonal(fit._covariance))
            known = np.isfinite(ratio) & (freedom > 0)
            parts = (gradients * np.linalg.norm(self._root, axis=1))[:, known] ** 2
            parts /= parts.sum(axis=1, keepdims=True)
            wald = Wald(0.0, errors, 1 / (parts @ (1 / freedom[known])))
            found = wald.allowing_for(errors * np.sqrt(parts @ ratio[known] ** 2)).freedom
        return np.where(np.isnan(found), usual, found)


def covariance_root(fit: Any) -> tuple[np.ndarray, str]:
    """A factor of the covariance, and a name that the fit shares with its copies alone."""
    covariance = np.asarray(fit._covariance, float)
    basis, white = np.eye(len(covariance)), covariance
    if fit._basis is not None:
        basis, white = np.asarray(fit._basis, float), np.asarray(fit._white, float)
    sizes, axes = np.linalg.eigh(np.nan_to_num(white, posinf=0, neginf=0))
    name = hashlib.sha256(fit._stacked(np).tobytes() + covariance.tobytes()).hexdigest()
    # The symmetric root is the same on every machine, though the axes are not.
    return basis @ (axes * np.sqrt(sizes.clip(0))) @ axes.T, name
