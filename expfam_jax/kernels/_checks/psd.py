"""Whether a matrix is positive semidefinite up to rounding, with a proof when it is not."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import (
    HIGHEST,
    as_float,
    as_numbers,
    is_traced,
    require,
    require_finite,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.pytree import Pytree

# The rounding errors, in units of eps, that computing one entry may have cost.
_ROUNDINGS = 8


class PSDReport(Pytree):
    """The result of `check_psd`. Its truth value is `ok`.

    Attributes:
        ok: Whether the matrix is positive semidefinite up to rounding.
        min_eigenvalue: Its least eigenvalue, which may be slightly negative when `ok`.
        witness: A unit vector v with vᵀKv < 0, or zeros when `ok`.
        tolerance: How far below zero an eigenvalue may fall once the matrix is scaled to a unit
            diagonal.
    """

    ok: Any
    min_eigenvalue: Any
    witness: Any
    tolerance: Any

    def __bool__(self) -> bool:
        return bool(self.ok)


def check_psd(matrix: Any, *, atol: Any = 0.0) -> PSDReport:
    """Test whether a symmetric matrix is positive semidefinite, up to its dtype's rounding.

    The matrix is scaled to a unit diagonal, so that large rows cannot hide a fault in small ones.
    The scaled matrix C passes if no eigenvalue is below −8 · eps · ‖C‖, in the Frobenius norm.
    A concrete matrix is judged in float64 on the host, and the report holds NumPy values.

    Args:
        matrix: Of shape (n, n).
        atol: Added to the diagonal for the verdict. It allows for a matrix with more error than
            its entries suggest, such as the difference of two larger ones.

    Raises:
        ValueError: The matrix is empty, not square, not finite, or not symmetric up to rounding,
            or `atol` is negative. For traced values, `ok` is False and the rest is NaN instead.
    """
    array, atol = as_numbers("matrix", matrix), as_numbers("atol", atol)
    if array.ndim != 2 or array.shape[0] != array.shape[1] or array.size == 0:
        raise ValueError(
            f"`matrix` must be square and not empty, but has shape {array.shape}. Build it with "
            "`gram(k, x)`, and use `jax.vmap` for a stack of matrices."
        )
    if atol.ndim:
        raise ValueError(f"`atol` must be a number, but has shape {atol.shape}.")
    require_finite("matrix", array)
    if not is_traced(atol):
        require("atol", 0 <= float(atol) < np.inf, "be finite and not negative", atol)
    if not is_traced(array, atol):
        return _check_on_host(np.asarray(array), float(atol))
    cast = as_float("matrix", array, advice=None)
    shift = as_float("atol", atol, cast.dtype)
    return _check_traced(cast, shift, _entry_error(array.dtype, cast.dtype))


def _check_on_host(given: np.ndarray, atol: float) -> PSDReport:
    narrow = jnp.issubdtype(given.dtype, jnp.floating) and given.dtype.itemsize <= 4
    dtype = np.dtype(np.float32 if narrow else np.float64)
    matrix = given.astype(np.float64)
    error = _entry_error(given.dtype, dtype)
    scaled, scale, tolerance = _equilibrate(np, matrix, atol, error, dtype)
    symmetric = abs(scaled - scaled.T) <= tolerance
    cure = "A kernel needs k(x, y) = k(y, x). To test the symmetric part, pass (K + K.T) / 2."
    require("matrix", symmetric, "equal its transpose up to rounding", given, cure)
    matrix, scaled = matrix / 2 + matrix.T / 2, (scaled + scaled.T) / 2
    least = np.linalg.eigvalsh(matrix)[0]
    ok, witness = True, np.zeros(len(matrix))
    try:  # a factor settles it, at a fraction of the cost of eigenvectors
        np.linalg.cholesky(scaled + tolerance * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        ok, least, witness = _refute(np, matrix, least, scaled, scale, tolerance)
    return PSDReport(bool(ok), dtype.type(least), witness.astype(dtype), dtype.type(tolerance))


@compiled(static_argnames="error")
def _check_traced(matrix: jax.Array, atol: jax.Array, error: float) -> PSDReport:
    fixed, atol = jax.lax.stop_gradient((matrix, atol))
    scaled, scale, tolerance = _equilibrate(jnp, fixed, atol, error, matrix.dtype)
    # A NaN or an infinity anywhere fails the first comparison too.
    valid = (abs(scaled - scaled.T) <= tolerance).all() & (atol >= 0)
    ok, *numbers = _refute(jnp, matrix, jnp.linalg.eigvalsh(matrix)[0], scaled, scale, tolerance)
    return PSDReport(ok & valid, *(nan_unless(valid, v) for v in (*numbers, tolerance)))


def _entry_error(stored: Any, computed: Any) -> float:
    """An entry's relative error. Half precision is taken to be rounded once, from float32."""
    own = jnp.finfo(stored).eps if jnp.issubdtype(stored, jnp.floating) else 0.0
    return max(float(own), _ROUNDINGS * float(np.finfo(computed).eps))


def _equilibrate(xp: Any, matrix: Any, atol: Any, error: float, dtype: Any) -> tuple[Any, Any, Any]:
    """Return C = S (K + atol·I) S with a unit diagonal, the diagonal of S, and C's tolerance."""
    underflow = len(matrix) * float(np.finfo(dtype).tiny)  # each entry may have been flushed to 0
    shifted = matrix + (atol + underflow) * xp.eye(len(matrix), dtype=matrix.dtype)
    magnitude = abs(shifted)
    # The floor keeps C finite where a diagonal entry is zero and its row or column is not.
    floor = error * xp.maximum(magnitude.max(axis=0), magnitude.max(axis=1))
    size = xp.maximum(magnitude.diagonal(), floor + underflow)
    # Rows of zeros stay out, or their rounding noise would swamp the witness.
    scale = (matrix.any(axis=0) | matrix.any(axis=1)) / xp.sqrt(size)
    scaled = shifted * scale[:, None] * scale
    return scaled, scale, error * xp.sqrt((scaled * scaled).sum())


def _refute(
    xp: Any, matrix: Any, least: Any, scaled: Any, scale: Any, tolerance: Any
) -> tuple[Any, Any, Any]:
    """Return the verdict, the least eigenvalue and the witness."""
    dot = np.dot if xp is np else functools.partial(jnp.dot, precision=HIGHEST)
    direction = xp.linalg.eigh(scaled)[1][:, 0]
    # Judge the vector itself: the solver's eigenvalue can be off by more than the tolerance.
    ok = dot(direction, dot(scaled, direction)) >= -tolerance
    witness = xp.where(ok, 1, direction * scale)
    witness = witness / abs(witness).max()
    witness = xp.where(ok, 0, witness / xp.sqrt(dot(witness, witness)))
    # Beside much larger rows, rounding can give a negative eigenvalue the wrong sign.
    least = xp.where(~ok & (least >= 0), dot(witness, dot(matrix, witness)), least)
    return ok, least, witness
