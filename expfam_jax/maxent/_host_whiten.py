"""Whitening host features in as few passes as their conditioning allows."""

from typing import NamedTuple

import numpy as np

from expfam_jax.maxent import _passes, _whiten
from expfam_jax.maxent._coded import Shifted
from expfam_jax.maxent._features import Features, Projected

# The most that a whitened coordinate may magnify rounding, for W to be applied after the sums.
_GAIN = 1e5
# Below this, and above its inverse, products of entries may leave the range of float64.
_TINY = 1e-120


class Frame(NamedTuple):
    """Coordinates in which the features have unit covariance."""

    basis: np.ndarray
    null: np.ndarray
    """The directions in which the rows do not vary."""
    size: np.ndarray
    """Each column's root mean square."""
    spread: np.ndarray
    """Each column's standard deviation."""
    mean: np.ndarray
    """Of the rows that were looked at, which may be a sample."""
    shifted: Shifted | None = None
    """The features to sum over in place of the given ones."""

    @property
    def gain(self) -> float:
        """The most that a whitened coordinate magnifies the columns' rounding."""
        return np.linalg.norm(self.size[:, None] * self.basis, axis=0).max(initial=0)

    @property
    def delicate(self) -> bool:
        """Whether each block must be centred and whitened before it is summed."""
        if self.shifted is not None:
            return False
        extreme = np.any((self.size < _TINY) | (self.size > 1 / _TINY))
        return bool(extreme or self.gain > 2 * _GAIN)


def whiten(
    features: Features,
    weights: np.ndarray,
    columns: np.ndarray,
    *,
    loose: np.ndarray | None = None,
    softness: np.ndarray | None = None,
    quick: bool = True,
    about_mean: bool = True,
    single: np.ndarray | None = None,
) -> Frame:
    """Whiten the marked `columns` under `weights`, which sum to one.

    Columns that are `loose` (intervals) or have a `softness` (standard errors) need not agree
    with the others, so no direction that involves them is null. Unless `quick`, the null
    directions are accurate to rounding, and not only their number. Unless `about_mean`, moments
    are taken about zero, which needs `quick` to be off. So does `single`, which marks the columns
    whose rounding is to count as that of float32.
    """
    k = features.shape[1]
    extra = (
        np.zeros(k, bool) if loose is None else loose,
        np.zeros(k) if softness is None else softness,
        about_mean,
    )
    with np.errstate(all="ignore"):
        drawn = _passes.sample(features, weights, least=60, most=300 if k <= 100 else 60)
        if drawn is not None:  # rows of full rank prove that all the rows have it
            frame = _from_gram(drawn[0], drawn[1], columns, *extra)
            if frame is not None and not frame.null.size:
                return frame
        shifted = Shifted.of(features)
        frame = _from_gram(shifted or features, weights, columns, *extra)
        if frame is not None and shifted is not None:
            frame = frame._replace(size=frame.size + np.abs(shifted.offset), shifted=shifted)
            if np.abs(_whiten.noise(frame.size)[:, None] * frame.basis).max(initial=0) > 0.01:
                frame = None  # some direction may be no more than the offset's rounding
        if frame is not None and (
            not frame.null.size or (quick and _flat(features, weights, frame))
        ):
            return frame
        return _in_rounds(features, weights, columns, *extra, single)


def _added(
    loose: np.ndarray, softness: np.ndarray, size: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    return np.hypot(softness, loose * _whiten.scale(size, spread))


def _from_gram(
    features: Features,
    weights: np.ndarray,
    columns: np.ndarray,
    loose: np.ndarray,
    softness: np.ndarray,
    about_mean: bool,
) -> Frame | None:
    """One pass. What it calls null may only be too narrow for a Gram matrix to resolve."""
    mean, gram = _passes.moments(features, weights)
    size = np.sqrt(np.diagonal(gram))
    covariance = gram - about_mean * np.outer(mean, mean)
    variance = np.diagonal(covariance)
    spread = np.sqrt(np.where(variance > (size / _GAIN) ** 2 / 100, variance, 0))
    zero = size < _TINY
    if not np.isfinite(gram).all():
        return None
    if np.any(flat := zero | (spread == 0)):  # too narrow or too small for squares, or constant?
        low, high = _passes.extent(features)
        if np.any(flat & (low < high)) or np.any(zero & (high != 0)):
            return None
    size = np.where(zero, 1.0, size)
    added = _added(loose, softness, size, spread)
    unit = 1 / np.hypot(size, added)[columns]
    total = (covariance + np.diag(added**2))[np.ix_(columns, columns)]
    values, vectors = np.linalg.eigh(total * np.outer(unit, unit))
    basis = np.zeros((len(size), len(values)))
    basis[columns] = unit[:, None] * vectors
    clear = values > _GAIN**-2
    return Frame(basis[:, clear] / np.sqrt(values[clear]), basis[:, ~clear], size, spread, mean)


def _flat(features: Features, weights: np.ndarray, frame: Frame) -> bool:
    """Whether the rows are constant, up to rounding, along a random mix of the null directions."""
    null = frame.null
    probe = null @ np.random.default_rng(0).uniform(1, 2, null.shape[1])
    first = features.take(slice(0, 1)).extent()[0]
    values = _passes.scores(features, first, probe)
    values -= weights @ values
    # The probe leans on the other directions by the Gram matrix's error; take that part out.
    leaning = _passes.total(features, weights * values) @ frame.basis
    rounding = np.linalg.norm(_whiten.noise(frame.size) * probe)
    return bool(weights @ values**2 - leaning @ leaning <= rounding**2)


def _in_rounds(
    features: Features,
    weights: np.ndarray,
    columns: np.ndarray,
    loose: np.ndarray,
    softness: np.ndarray,
    about_mean: bool,
    single: np.ndarray | None,
) -> Frame:
    def covariance(basis: np.ndarray) -> np.ndarray:
        mean, gram = _passes.moments(Projected(features, centre, basis), weights)
        return gram - about_mean * np.outer(mean, mean)

    mean = _passes.total(features, weights)
    centre = about_mean * mean
    unit = np.abs(_passes.extent(features)).max(axis=0)
    if not np.isfinite(unit).all():
        raise _passes.NotFinite
    unit = np.where(unit > 0, unit, 1.0)
    full = covariance(np.diag(1 / unit))
    spread = unit * np.sqrt(np.maximum(np.diagonal(full), 0))
    size = np.hypot(centre, spread)
    size = np.where(size > 0, size, unit)
    rounding = _whiten.noise(size, spread)
    if single is not None:
        coarse = _whiten.noise(size.astype(np.float32), spread.astype(np.float32))
        rounding = np.where(single, np.maximum(coarse, rounding), rounding)
    extra = np.hypot(rounding, _added(loose, softness, size, spread))

    # Start from unit variances, so that no column hides below another's rounding.
    scale = np.hypot(spread, extra)
    basis = np.diag(1 / scale)[:, columns]
    current = (full * np.outer(unit / scale, unit / scale))[np.ix_(columns, columns)]
    for _ in range(_whiten.MAX_ROUNDS):
        basis, final = _whiten.sharpen(basis, current, extra)
        if final:
            break
        current = covariance(basis)
    basis, real = _whiten.signal(basis, rounding)
    return Frame(basis[:, real], basis[:, ~real], size, spread, mean)
