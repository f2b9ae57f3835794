"""Checking and converting the points and hyperparameters that a kernel is given."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import (
    as_float,
    as_numbers,
    float_dtype,
    is_traced,
    require,
    require_finite,
)
from expfam_jax._core.casts import require_spread
from expfam_jax._core.padding import can_pad


def as_point_pair(x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """Return two single points of one shape, () or (d,), and one dtype."""
    a, b = as_numbers("x", x), as_numbers("y", y)
    if a.ndim > 1 or a.size == 0 or a.shape != b.shape:
        raise ValueError(
            "`x` and `y` must be single points with the same features, at least one, but have "
            f"shapes {a.shape} and {b.shape}. For sets of points, use `gram(k, x, y)`."
        )
    require_finite("x", a)
    require_finite("y", b)
    dtype = float_dtype(x, y)
    return as_float("x", a, dtype, advice=None), as_float("y", b, dtype, advice=None)


def as_point_sets(x: Any, y: Any) -> tuple[jax.Array, jax.Array | None]:
    """Return sets of shape (n, d) and (m, d), or (n,) and (m,), in one dtype. `y` may be None."""
    a = checked_points("x", x)
    b = None if y is None else checked_points("y", y)
    if b is not None and a.shape[1:] != b.shape[1:]:
        raise ValueError(
            f"`x` and `y` must have the same columns, but have shapes {a.shape} and {b.shape}. "
            "Give one row per point; a single point `p` is `p[None]`."
        )
    dtype = float_dtype(x, y)

    def cast(name: str, points: Any) -> jax.Array:
        require_spread(name, points, dtype)
        return as_float(name, points, dtype, advice=None)

    return cast("x", a), None if b is None else cast("y", b)


def keeps_points(points: Any, kernel: Any = None) -> bool:
    """Whether float32 moves concrete points by little, beside their spread and a kernel's scale."""
    if points.dtype == np.float32:
        return True
    try:
        require_spread("x", np.asarray(points), np.float32)
        if kernel is not None:
            kernel._check_cast("x", np.asarray(points), np.float32)
    except ValueError:
        return False
    return True


def finite_rows(points: jax.Array) -> jax.Array:
    return jnp.isfinite(points).reshape(len(points), -1).all(axis=1)


def centre_of(points: jax.Array) -> jax.Array:
    """Their mean, with no derivative."""
    if not can_pad(points):
        return jax.lax.stop_gradient(points.mean(axis=0))
    return jax.device_put(np.asarray(points).mean(axis=0, dtype=np.float64).astype(points.dtype))


def checked_points(name: str, value: Any) -> Any:
    array = as_numbers(name, value)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"`{name}` must have shape (points, features) or (points,), but has shape "
            f"{array.shape}. Reshape it to one row per point."
        )
    if array.size == 0:
        raise ValueError(
            f"`{name}` is empty, with shape {array.shape}. Give at least one point and one feature."
        )
    require_finite(name, array)
    return array


class Domain(NamedTuple):
    """By default, one positive number."""

    name: str
    zero: bool = False
    per_feature: bool = False
    signed: bool = False

    def limits(self, dtype: Any) -> tuple[float, float]:
        # XLA flushes subnormal numbers to zero; inside these limits that costs less than eps.
        info = np.finfo(dtype)
        least = float(info.tiny / info.eps)
        return -1 / least if self.signed else 0.0 if self.zero else least, 1 / least

    def contains(self, value: Any, dtype: Any) -> Any:
        low, high = self.limits(dtype)
        return (value >= low) & (value <= high)

    def check(self, value: Any, dtype: Any, features: int | None = None) -> None:
        """Refuse a wrong shape, and a concrete value that `dtype` cannot compute with."""
        name, shape = self.name, np.shape(value)
        if shape and not (self.per_feature and len(shape) == 1 and shape[0] > 0):
            form = "a number, or a vector with one per feature" if self.per_feature else "a number"
            raise ValueError(
                f"`{name}` must be {form}, but has shape {shape}. Use `jax.vmap` to try several."
            )
        if shape and features not in (None, shape[0]):
            raise ValueError(
                f"`{name}` has {shape[0]} entries, but the points have {features} features. "
                "Give one per feature, or a single number."
            )
        if is_traced(value):
            return
        wide = np.asarray(value, np.float64)
        if not self.signed:
            good = np.isfinite(wide) & (wide >= 0 if self.zero else wide > 0)
            must = "be finite and not negative" if self.zero else "be finite and positive"
            require(name, good, must, value, "If it is being trained, train its logarithm.")
        low, high = self.limits(dtype)
        must = f"lie between {low:.3g} and {high:.3g} in {np.dtype(dtype)}"
        require(name, self.contains(wide, dtype), must, value, "Rescale the points.")
