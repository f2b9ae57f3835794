"""Noticing that a cast to float32 would show. `rounding` then repeats the call in float64."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced
from expfam_jax._core.errors import RoundedError, nan_unless

VISIBLE = 1e-3
"""The share of a scale, or of a column's spread, by which a cast may move a point."""


def require_resolved(
    name: str, points: Any, dtype: Any, unit_name: str, unit: Any, *, centre: bool = False
) -> Any:
    """Refuse a cast that moves the points by a visible share of their `unit`.

    If the unit is traced, that is not known yet, and the result is a mask for `spoil_if`.
    """
    if (exact := narrowed_by(name, points, dtype)) is None:
        return None
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        error = np.nan_to_num(rounding_of(exact, centre=centre), posinf=0)
        if is_traced(unit):
            moved = error.astype(dtype) > VISIBLE * unit if error.any() else None
            return None if moved is None else (moved & (unit > 0)).any()
        shares = np.where(np.asarray(unit) > 0, error / np.asarray(unit), 0)
    if (worst := shares.max()) > VISIBLE:
        what = "it, or points near it," if centre else "it"
        raise RoundedError(
            f"Casting `{name}` to {np.dtype(dtype)} moves {what} by up to "
            f"{worst:.3g} times {unit_name}. Subtract any offset first, or use float64 with "
            "jax_enable_x64."
        )
    return None


def rounding_of(exact: np.ndarray, *, centre: bool = False) -> np.ndarray:
    """How far float32 moves these numbers. Even an exact `centre` has points near it that move.

    They move by up to half a step of float32, and may move ten times as far as the centre.
    """
    rounded = as_read(exact)
    moved = np.abs(rounded - exact)
    return np.maximum(moved, np.spacing(np.abs(rounded)) / 20) if centre else moved


def spoil_if(moved: Any, value: Any) -> Any:
    """NaN if `require_resolved` would have refused, had the unit been concrete."""
    return value if moved is None else nan_unless(~moved, value)


def require_spread(name: str, points: Any, dtype: Any, share: float = 1.0) -> None:
    """`require_resolved`, with a `share` of each column's standard deviation as the unit."""
    if (exact := narrowed_by(name, points, dtype)) is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            spread = (exact - exact[0]).std(axis=0)
        unit_name = "a column's spread" if share == 1 else f"{share:g} of a column's spread"
        require_resolved(name, exact, dtype, unit_name, share * spread)


def require_clear_of(name: str, points: Any, dtype: Any, edge: float, share: float = 1.0) -> None:
    """`require_resolved`, with a `share` of each point's distance from `edge` as the unit."""
    if (exact := narrowed_by(name, points, dtype)) is not None:
        unit_name = f"{f'{share:g} times ' * (share != 1)}its distance from {edge}"
        require_resolved(name, exact, dtype, unit_name, share * abs(exact - edge))


def narrowed_by(name: str, points: Any, dtype: Any) -> np.ndarray | None:
    """The points in float64, if they are concrete and `dtype` may not hold them."""
    if np.dtype(dtype) == np.float64:
        return None
    array = as_numbers(name, points)
    wide = isinstance(array, np.ndarray) and array.dtype != dtype and array.dtype.itemsize >= 4
    return array.astype(np.float64, copy=False) if wide else None


def as_read(exact: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
    """XLA reads a subnormal number as zero."""
    with np.errstate(over="ignore"):
        return np.where(abs(exact) < np.finfo(dtype).tiny, 0, exact.astype(dtype))
