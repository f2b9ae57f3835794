"""Points that float32 would visibly move are worked on in float64, or else refused."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers, is_staging, is_traced
from expfam_jax._core.promotion import standard_promotion

P = ParamSpec("P")
T = TypeVar("T")

# The share of a lengthscale, or of a column's spread, by which a cast may move a point.
_VISIBLE = 1e-3


class RoundedError(ValueError):
    """It reaches the user only where the call cannot be repeated in float64."""


def require_resolved(name: str, points: Any, dtype: Any, unit_name: str, unit: Any) -> None:
    """Refuse a cast that moves the points by a visible share of their `unit`."""
    exact = _narrowed(name, points, dtype)
    if exact is None or is_traced(unit):
        return
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        error, unit = np.abs(exact.astype(dtype) - exact), np.asarray(unit)
        shares = np.where((unit > 0) & np.isfinite(error), error / unit, 0)
    if (worst := shares.max()) > _VISIBLE:
        raise RoundedError(
            f"Casting `{name}` to {np.dtype(dtype)} moves it by up to {worst:.3g} times "
            f"{unit_name}. Subtract the offset first, or use float64 with jax_enable_x64."
        )


def require_spread(name: str, points: Any, dtype: Any, share: float = 1.0) -> None:
    """`require_resolved`, with a `share` of each column's standard deviation as the unit."""
    if (exact := _narrowed(name, points, dtype)) is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            spread = (exact - exact[0]).std(axis=0)
        unit_name = "a column's spread" if share == 1 else f"{share:g} of a column's spread"
        require_resolved(name, exact, dtype, unit_name, share * spread)


def computes_as_given(fn: Callable[P, T]) -> Callable[P, T]:
    """For a public function of points. After work in float64, its result is still float32."""
    return _repeating(fn, jax.numpy.asarray)


def fits_as_given(fn: Callable[P, T]) -> Callable[P, T]:
    """For one whose result holds points. After work in float64, it keeps them in NumPy arrays."""
    return _repeating(fn, lambda array: array)


def _repeating(fn: Callable[P, T], convert: Callable[[np.ndarray], Any]) -> Callable[P, T]:
    @functools.wraps(fn)
    def call(*args: P.args, **options: P.kwargs) -> T:
        with standard_promotion():
            try:
                return fn(*args, **options)
            except RoundedError:
                data = [a for a in (*args, *options.values()) if not isinstance(a, dict)]
                if is_staging() or is_traced(data):
                    raise
            with jax.enable_x64(True):
                result = fn(*args, **options)
            if is_traced(result):  # through a function's closure
                return fn(*args, **options)
            moved = jax.tree.map(
                lambda a: convert(np.asarray(a)) if isinstance(a, jax.Array) else a, result
            )
            labels = getattr(result, "_labels", None)  # which are not part of the tree
            return moved if labels is None else moved._replace(_labels=labels)

    return call


def _narrowed(name: str, points: Any, dtype: Any) -> np.ndarray | None:
    """The points in float64, if they are on the host and `dtype` may not hold them."""
    if np.dtype(dtype) == np.float64:
        return None
    array = as_numbers(name, points)
    wide = isinstance(array, np.ndarray) and array.dtype != dtype and array.dtype.itemsize >= 4
    return array.astype(np.float64, copy=False) if wide else None
