"""How much of a column, of this size (root mean square) and spread, may be only rounding."""

import numpy as np

from expfam_jax._core.arrays import Array, Flag


def epsilon(array: Array | np.floating) -> float:
    return float(np.finfo(array.dtype).eps)


def varies(size: Array, spread: Array) -> Array:
    """Whether such columns are more than rounded constants."""
    return spread > 3 * epsilon(size) * size


def noise(size: Array) -> Array:
    """The rounding of columns that were derived from others."""
    return 8 * epsilon(size) * size


def allowance(size: Array) -> Array:
    """How far a target may lie outside what is possible, and still count as rounded."""
    return max(2 * epsilon(size), 1e-13) * size


def scale(size: Array, spread: Array) -> Array:
    """The unit in which a column's misses are measured: its spread, or its size if constant."""
    varying = varies(size, spread)
    return varying * spread + ~varying * size


def attainable(tolerance: Array | np.floating) -> Array | np.floating:
    """A whitened tolerance, raised to what its dtype can tell from zero."""
    return tolerance.clip(25 * epsilon(tolerance))


def largest_miss(size: Array, spread: Array, tolerance: Array | np.floating) -> Array:
    """The largest miss of each raw moment that a finished solve may show."""
    varying, solved = varies(size, spread), 10 * attainable(tolerance) * spread
    # A constant's target is often its mean over many rows, with the rounding of that long sum.
    return varying * solved + ~varying * size * 1e-10 + 4 * allowance(size)


def distorted(whitener: Array) -> Flag:
    """Whether a Hessian with this factor is so unlike the identity as to need new whitening."""
    return ~(abs(whitener).max(initial=0) < epsilon(whitener) ** -0.25)
