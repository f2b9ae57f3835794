"""Turning what users pass into floating arrays, and refusing values that are not allowed."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_accelerated, is_on_host
from expfam_jax._core.errors import RoundedError, Status
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.memory import aligned
from expfam_jax._core.padding import FETCHED, can_pad

HIGHEST = jax.lax.Precision.HIGHEST
"""For every product: a GPU otherwise multiplies float32 with ten bits."""

X64_ADVICE = "Turn on jax_enable_x64, or subtract the offset and rescale first."

# A cast is refused when its error passes this share of a column's spread.
_SPREAD_LOST = 1e-3

_NO_NUMBER = str, type(None), np.timedelta64, np.datetime64

Array = jax.Array | np.ndarray
"""A JAX array, or a NumPy array between two compiled calls."""

Scalar = Array | np.number | float
Flag = Array | np.bool_

Kind = TypeVar("Kind", jax.Array, np.ndarray, Array)
"""The same kind of array wherever one signature or record names it."""


@overload
def dot(a: jax.Array, b: Array) -> jax.Array: ...
@overload
def dot(a: np.ndarray, b: jax.Array) -> jax.Array: ...
@overload
def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray: ...
def dot(a: Array, b: Array) -> Array:
    if b.dtype == np.float64:  # it needs no precision, and with one JAX 0.12 is three times slower
        return a @ b
    with jax.default_matmul_precision("highest"):
        return a @ b


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_staging() -> bool:
    """Whether an enclosing `jit` records even the work on concrete arrays."""
    return is_transforming() and is_traced(jax.device_put(np.False_))


def as_numbers(name: str, value: Any) -> Any:
    """Return a real NumPy or JAX array, in its own dtype and without a copy where possible."""
    if isinstance(value, jax.Array):
        array: Any = value
    elif isinstance(value, list | tuple) and _holds_tracer(value):
        array = jnp.asarray(value)
    else:
        if np.ma.is_masked(value):
            require(name, ~np.ma.getmaskarray(value), "be unmasked", cure="Fill such entries.")
        try:
            array = np.asarray(value)
            if array.dtype == object and not any(isinstance(v, _NO_NUMBER) for v in array.flat):
                gaps = np.reshape([type(v).__name__ == "NAType" for v in array.flat], array.shape)
                array = np.where(gaps, np.nan, array).astype(np.float64)  # pandas' NA is no float
        except (TypeError, ValueError) as error:
            raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    if isinstance(array.dtype, np.dtype) and array.dtype.kind in "mM":  # NaT would pass as a number
        raise TypeError(
            f"`{name}` must hold real numbers, but has dtype {array.dtype}. Convert it to numbers "
            "in a unit of your choice, as by dividing durations by np.timedelta64(1, 'D')."
        )
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"`{name}` must hold real numbers, but it is {type(value).__name__} with dtype "
            f"{array.dtype}. Convert it to numbers, with no None, text or dates."
        )
    return array


def float_dtype(*values: Any) -> np.dtype:
    """The dtype to compute in: that of the floating arrays among `values`, at least float32.

    Python numbers, lists, integers and booleans follow the others, or else JAX's default.
    """
    found = [_own_float(value) for value in values]
    strong = [dtype for dtype in found if dtype is not None]
    wide = not strong or any(dtype.itemsize > 4 for dtype in strong)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def as_float(
    name: str,
    value: Any,
    dtype: Any = None,
    *,
    advice: str | None = X64_ADVICE,
    first_row: int | None = None,
    to_pad: bool = False,
) -> jax.Array:
    """Convert to a JAX array of `dtype`, by default `float_dtype(value)`.

    Raises `RoundedError`, ending with `advice`, if the cast loses the spread of a column along the
    first axis. Pass `advice=None` where that axis does not run over data. An array `to_pad` may
    stay the caller's own, in NumPy, since `padded` copies it.
    """
    dtype = float_dtype(value) if dtype is None else np.dtype(dtype)
    array = as_numbers(name, value)
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not array.weak_type else jnp.asarray(array, dtype)
    if to_pad and array.dtype == dtype and array.size > FETCHED and not is_accelerated():
        return array
    cast = aligned(array.shape, dtype)  # a copy, since the caller may write to theirs
    with np.errstate(over="ignore"):
        cast[...] = array
    if dtype == np.float32 and array.dtype.itemsize >= 4 and array.dtype != dtype:
        fits = np.isfinite(cast) | ~np.isfinite(array)
        require(name, fits, "fit in float32", array, advice or X64_ADVICE, first_row)
        if advice is not None and (lost := _lost_spread(name, array, cast)):
            raise RoundedError(f"{lost} {advice}")
    with jax.ensure_compile_time_eval():  # a constant stays concrete, and so checkable, under jit
        return jax.device_put(cast)


def readable(value: Any) -> Any:
    """Concrete data as a NumPy array, unless they are too many to fetch from where they lie."""
    if is_on_host(value) or (value.is_fully_replicated and value.size <= FETCHED):
        return np.asarray(value)
    # An enclosing jit would stage the checks, and so hide their outcome.
    return np.asarray(value) if value.is_fully_addressable and is_staging() else value


def as_jax(array: Any) -> jax.Array:
    """`jnp.asarray` would compile, and `jax.device_put` would tie a gradient to one device."""
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def on_host(fn: Callable[..., Any], *arrays: Any) -> Any:
    """A little work in operators that NumPy and JAX share, which eagerly compiles nothing.

    The result is a JAX array if any of the arrays is.
    """
    if not any(isinstance(a, jax.Array) for a in arrays) or not can_pad(arrays):
        return fn(*arrays)
    return jax.device_put(fn(*map(np.asarray, arrays)))


def is_ok(status: Any) -> Any:
    return on_host(lambda status: status == Status.OK, status)


def require(
    name: str, good: Any, must: str, value: Any = None, cure: str = "", first_row: int | None = None
) -> None:
    """Raise ValueError at the first False in `good`; do nothing if it is traced.

    The message reads "`name` must <must>, but name[i, j] is <value>. <cure>". Give
    `first_row` if `good` covers only a block of the rows of `name`.
    """
    if is_traced(good):
        return
    good = readable(good)
    if good.all():
        return
    if isinstance(good, jax.Array) and good.is_fully_addressable:
        good = np.asarray(good)
    index = tuple(int(i) for i in np.unravel_index(int(good.argmin()), good.shape))
    place = (index[0] + first_row, *index[1:]) if first_row else index
    where = f"{name}[{', '.join(map(str, place))}]" if index else "it"
    if len(index) == 2:
        where += f" (row {place[0]}, column {place[1]})"
    found = "is not" if value is None or is_traced(value) else f"is {readable(value)[index]}"
    count = int((~good.astype(bool)).sum())
    least = "" if first_row is None else "at least "
    more = f" ({least}{count:,} entries are at fault)" if count > 1 else ""
    raise ValueError(f"`{name}` must {must}, but {where} {found}{more}. {cure}".rstrip())


def require_finite(name: str, value: Any, first_row: int | None = None) -> None:
    """Refuse NaN and infinities, unless `value` is traced."""
    if not is_traced(value):
        data = readable(value)
        if isinstance(data, np.ndarray) or not _all_finite(data):
            finite = np.isfinite(data) if isinstance(data, np.ndarray) else jnp.isfinite(data)
            require(name, finite, "be finite", data, "Drop or fill such entries first.", first_row)


@compiled
def _all_finite(value: jax.Array) -> jax.Array:
    return jnp.isfinite(value).all()


def require_weights(name: str, weights: Any, rows: int) -> None:
    """Refuse anything but one finite, non-negative weight per row, not all of them zero."""
    if weights.shape != (rows,):
        raise ValueError(
            f"`{name}` must have one entry per row, shape ({rows},), but has shape {weights.shape}."
        )
    if is_traced(weights):
        return
    host = readable(weights)
    require_finite(name, host)
    require(name, host >= 0, "not be negative", host, "Use zero to leave a row out.")
    if not host.any():
        raise ValueError(f"`{name}` is zero in every row. Give at least one row a positive value.")


def as_weights(name: str, value: Any, dtype: np.dtype, rows: int) -> jax.Array:
    """Check and convert weights of which only the ratios matter."""
    weights = as_numbers(name, value)
    require_weights(name, weights, rows)
    if isinstance(weights, np.ndarray) and weights.dtype.itemsize > dtype.itemsize:
        weights = weights / weights.max()
        lost = np.flatnonzero((weights > 0) & (weights < rows * np.finfo(dtype).tiny))
        if lost.size:
            raise RoundedError(
                f"{name}[{lost[0]}] is so far below the largest that it is zero in {dtype}. "
                "Set it to zero, or turn on jax_enable_x64 to keep it."
            )
    return as_float(name, weights, dtype, advice=None)


def as_counts(name: str, value: Any, dtype: np.dtype, rows: int) -> jax.Array:
    """Check and convert weights whose scale matters, and which may all be zero."""
    weights = as_numbers(name, value)
    if weights.shape != (rows,) or is_traced(weights) or readable(weights).any():
        require_weights(name, weights, rows)
        if not is_traced(weights):
            given, limits = readable(weights), np.finfo(dtype)
            total = float(given.sum(dtype=np.float64 if isinstance(given, np.ndarray) else dtype))
            fits = float(limits.tiny / limits.eps) < total < float(limits.max * limits.eps)
            require(name, fits, f"have a sum well within the range of {dtype}", total, "Rescale.")
    return as_float(name, weights, dtype, advice=None)


def _holds_tracer(nested: Any) -> bool:
    return any(
        _holds_tracer(v) if isinstance(v, list | tuple) else isinstance(v, jax.core.Tracer)
        for v in nested
    )


def _own_float(value: Any) -> np.dtype | None:
    if isinstance(value, list | tuple):
        found = [d for d in map(_own_float, value[:1]) if d is not None]
        return found[0] if found else None
    if value is None or type(value) in (bool, int, float) or getattr(value, "weak_type", False):
        return None
    dtype = value.dtype if isinstance(value, jax.Array) else np.asarray(value).dtype
    return dtype if jnp.issubdtype(dtype, jnp.floating) else None


def _lost_spread(name: str, exact: np.ndarray, cast: np.ndarray) -> str:
    """A sentence on the first column whose spread the cast rounds away, or nothing."""
    if exact.ndim == 0 or exact.shape[0] < 2 or exact.size == 0:
        return ""
    with np.errstate(invalid="ignore", over="ignore"):
        spread = (exact.astype(np.float64, copy=False) - exact[0]).std(axis=0)
        error = np.abs(cast - exact).max(axis=0)
        lost = np.flatnonzero((error > _SPREAD_LOST * spread) & (spread > 0))
    if not lost.size:
        return ""
    j = lost[0]
    where = f"`{name}`" if exact.ndim == 1 else f"column {j} of `{name}`"
    return (
        f"Casting {where} to float32 moves its values by up to {error.flat[j]:.3g}, against a "
        f"spread of {spread.flat[j]:.3g}."
    )
