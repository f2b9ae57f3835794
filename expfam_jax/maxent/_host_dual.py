"""The dual over host features, evaluated block by block for the host driver."""

import numpy as np

from expfam_jax._core.blocks import reduce_blocks
from expfam_jax.maxent import _passes
from expfam_jax.maxent._dual import Dual, Tally
from expfam_jax.maxent._features import Features, Projected
from expfam_jax.maxent._host_whiten import Frame

# A Hessian asked for again after a move this short, in standard deviations, has barely changed.
# Then it was the sample that fell short, and from there on all rows are used.
_SHORT_MOVE = 0.05


class HostDual:
    """One round's objective. It keeps the scores and weights of the last point evaluated.

    Args:
        base: The rows' scores at x = 0, or None if they are zero.
        frame: Says whether to whiten each block, or (the quick way) only the sums over them.
        white: Whether the Hessian at x = 0 is known to be the identity.
    """

    def __init__(
        self,
        dual: Dual,
        features: Features,
        centre: np.ndarray,
        log_prior: np.ndarray | float,
        base: np.ndarray | None,
        *,
        frame: Frame,
        white: bool,
    ) -> None:
        self.dual, self._log_prior, self._base = dual, log_prior, base
        self._features, self._centre, self._basis = features, centre, dual.basis
        self._given = features
        if frame.shifted is not None:
            self._features, self._centre = frame.shifted, centre - frame.shifted.offset
        elif frame.delicate:
            self._features = _passes.kept(Projected(features, centre, dual.basis))
            self._centre, self._basis = np.zeros(dual.basis.shape[1]), np.eye(dual.basis.shape[1])
        self._scores, self._weights = np.empty((2, features.shape[0]))
        self._at: np.ndarray | None = None
        self._sampling, self._white = True, white
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        self.tilt = np.zeros(dual.size)
        """Subtracted from the gradient: a move of the targets within their rounding."""

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        tally = self._visit(x)
        if self._base is None and not x.any() and not np.isfinite(tally.moment).all():
            raise _passes.NotFinite
        with np.errstate(all="ignore"):
            moment = (tally.moment - tally.mass * self._centre) @ self._basis
            value, grad = self.dual.value_and_grad(x, tally._replace(moment=moment))
            return value - self.tilt @ x, grad - self.tilt

    def hessian(self, x: np.ndarray) -> np.ndarray:
        if self._last is not None:
            move = x - self._last[0]
            self._sampling &= bool(move @ self._last[1] @ move > _SHORT_MOVE**2)
        self._last = x, np.eye(len(x)) if self._white and self._last is None else self._hessian(x)
        return self._last[1]

    def _hessian(self, x: np.ndarray) -> np.ndarray:
        scores, weights = self.rows(x)
        features, weights = self._features, self.dual.link.free(scores, weights)
        if self._sampling and weights.any():
            features, weights = _passes.sample(features, weights, least=40, most=1000) or (
                features,
                weights,
            )
        first, second = _passes.moments(features, weights)
        mass, centre, basis = weights.sum(), self._centre, self._basis
        second = second - np.outer(first, centre) - np.outer(centre, first - mass * centre)
        first, second = (first - mass * centre) @ basis, basis.T @ second @ basis
        return self.dual.hessian(x, self.value_and_grad(x)[1], mass, first, second)

    def rows(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the weights at x, in buffers that the next evaluation overwrites."""
        tally = self._visit(x)
        with np.errstate(all="ignore"):
            unit = 1.0 if self.dual.link.intercepts else tally.mass
            for rows, peak in self._peaks:
                self._weights[rows] *= np.exp(peak - tally.peak) / unit
        self._peaks.clear()
        return self._scores, self._weights

    def raw_moments(self, x: np.ndarray) -> np.ndarray:
        """Fᵀw at x."""
        if self._features is not self._given:
            return _passes.total(self._given, self.rows(x)[1]) / self._weights.sum()
        tally = self._visit(x)
        return tally.moment / tally.mass

    def _visit(self, x: np.ndarray) -> Tally:
        if self._at is not None and np.array_equal(x, self._at):
            return self._tally
        shift, theta = self.dual.split(x)
        coefficients = self._basis @ theta
        shift = shift - self._centre @ coefficients
        peaks: list[tuple[slice, float]] = []

        def tally(rows: slice) -> Tally:
            block, scores, prior = self._features.take(rows), self._scores[rows], self._log_prior
            np.add(block.matvec(coefficients) if theta.any() else 0.0, shift, out=scores)
            if self._base is not None:
                scores += self._base[rows]
            weights, peak, potential = self.dual.link.weigh(
                scores, prior[rows] if isinstance(prior, np.ndarray) else prior
            )
            self._weights[rows] = weights
            peaks.append((rows, peak))
            return Tally(peak, weights.sum(), potential, block.rmatvec(weights))

        self._tally: Tally = reduce_blocks(
            tally, Tally.merge, len(self._scores), self._features.width
        )
        self._at, self._peaks = x.copy(), peaks
        return self._tally
