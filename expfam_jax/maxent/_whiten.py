"""Whitening that counts rounding as noise, for NumPy and JAX alike.

A covariance matrix resolves only half the digits of its data. So the basis W is found in rounds:
form (F − mean)·W, take its covariance, and `sharpen` W by it. Each column's rounding is added as
a variance of its own. That keeps the sum positive definite, and the directions in which it
dominates, where the rows do not really vary, are the ones that `signal` leaves out.
"""

from expfam_jax._core.namespace import Array, dot, loop, namespace
from expfam_jax.optimize._factor import inverse_factor

MAX_ROUNDS = 5


def varies(size: Array, spread: Array) -> Array:
    """Whether columns of this size and spread are more than rounded constants."""
    return spread > 3 * namespace(size).finfo(size.dtype).eps * size


def noise(size: Array, spread: Array = None) -> Array:
    """The rounding of columns derived from others. It never hides a column that `varies`."""
    xp = namespace(size)
    derived = 8 * xp.finfo(size.dtype).eps * size
    if spread is None:
        return derived
    return xp.where(varies(size, spread), xp.minimum(derived, spread / 3), derived)


def leeway(size: Array) -> Array:
    """How far a target may lie outside what is possible, and still count as rounded."""
    return max(2 * float(namespace(size).finfo(size.dtype).eps), 1e-13) * size


def scale(size: Array, spread: Array) -> Array:
    """The unit in which a column's misses are measured: its spread, or its size if constant."""
    return namespace(size).where(varies(size, spread), spread, size)


def attainable(tolerance: Array) -> Array:
    """A whitened tolerance, raised to what the dtype can tell from zero."""
    xp = namespace(tolerance)
    return xp.maximum(tolerance, 25 * xp.finfo(tolerance.dtype).eps)


def slack(size: Array, spread: Array, tolerance: Array) -> Array:
    """The largest miss of each raw moment that a finished solve may show."""
    xp = namespace(size)
    solved = 10 * attainable(xp.asarray(tolerance, size.dtype)) * spread
    # A constant's target is often its mean over many rows, with the rounding of that long sum.
    return xp.where(varies(size, spread), solved, 1e-10 * size) + 4 * leeway(size)


def distorted(whitener: Array) -> Array:
    """Whether the weights have made the Hessian so unlike the identity that W must be renewed."""
    xp = namespace(whitener)
    return ~(xp.abs(whitener).max(initial=0) < float(xp.finfo(whitener.dtype).eps) ** -0.25)


def sharpen(basis: Array, covariance: Array, extra: Array) -> tuple[Array, Array]:
    """Whiten `covariance`, taken in `basis`, plus a variance `extra`² for each raw column.

    Returns the new basis, and whether the covariance had the digits to make it final.
    """
    added = extra[:, None] * basis
    total = covariance + dot(added.T, added)
    factor = inverse_factor(total)
    lengths = namespace(total).sqrt(namespace(total).abs(total.diagonal()))
    return dot(basis, factor), ~distorted(lengths[:, None] * factor)


def signal(basis: Array, rounding: Array) -> tuple[Array, Array]:
    """Rotate a whitening basis to part signal from `rounding`, and mark the signal's columns."""
    xp = namespace(basis)

    def part(carry: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        added = rounding[:, None] * carry[0]  # from the carry, or XLA hoists this out of the loop
        share, vectors = xp.linalg.eigh(dot(added.T, added))
        return dot(basis, vectors), share < 0.5, xp.zeros((), bool)

    # Mostly the rounding is negligible everywhere. Unlike a branch, a loop is skipped under vmap.
    start = basis, xp.ones(basis.shape[1], bool), ((rounding[:, None] * basis) ** 2).sum() > 1e-3
    return loop(xp, lambda carry: carry[2], part, start)[:2]
