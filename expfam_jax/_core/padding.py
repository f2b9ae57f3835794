"""Eager calls add rows up to one of a few sizes, so that similar data share a program.

Rows are added and cut on the host, since doing so in JAX would compile for each size again.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from expfam_jax._core.devices import is_on_host
from expfam_jax._core.internals import is_debugging, is_transforming
from expfam_jax._core.memory import aligned

PASSES = 32
"""A factor on the `width` of an iterative fit, which passes over its rows many times."""

# The sizes in each factor of ten, and up to how many entries so few will do.
_COARSE = (2, 35_000), (6, 150_000)
_LEAST = 16
FETCHED = 2**18
"""Up to so many entries, fetching an array from an accelerator is quicker than compiling for it."""


def padded_size(rows: int, width: float = 1, degree: int = 1) -> int:
    """For work that grows as `width` · rows^`degree`. If that is large, it gains under a quarter.

    The sizes are evenly spaced in their logarithm, and lie well away from the round numbers
    about which people's samples vary.
    """
    return padded_sizes(*[rows] * min(degree, 2), width=width, degree=degree)[0]


def padded_sizes(*counts: int, width: float = 1, degree: int = 2) -> list[int]:
    """For work that grows as the product of the counts."""
    for steps, entries in _COARSE:
        sizes = [_next_size(max(count, _LEAST), steps, 64) for count in counts]
        if width * math.prod(sizes) <= entries:
            return sizes
    return [_next_size(count, 10 * degree + 3, 64 if degree == 1 else 8) for count in counts]


@functools.lru_cache(maxsize=256)
def _next_size(rows: int, steps: int, most_unit: int) -> int:
    """A long one is a multiple of `most_unit`, so that it is cut into whole vectors."""
    step = math.floor(steps * math.log10(rows)) - 1
    while True:
        exact = 10 ** ((step + 0.5) / steps)
        unit = min(1 << (int(exact) // 64).bit_length(), most_unit)
        if (size := unit * round(exact / unit)) >= rows:
            return size
        step += 1


def can_pad(*trees: Any) -> bool:
    """Whether the call is eager, and the host can read its arrays at little cost."""
    return not (is_transforming() or is_debugging()) and all(map(_is_near, jax.tree.leaves(trees)))


def _is_near(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array):
        return True
    if isinstance(leaf, jax.core.Tracer):
        return False
    return is_on_host(leaf) or (len(leaf.sharding.device_set) == 1 and leaf.size <= FETCHED)


def size_for(rows: Any, *others: Any, width: float = 1, degree: int = 1) -> int:
    """The `padded_size` of an array, or its own length if it or the `others` cannot be padded."""
    if not can_pad(rows, others):
        return len(rows)
    width *= math.prod(rows.shape[1:]) if degree == 1 else 1
    return padded_size(len(rows), width, degree)


def padded(rows: Any, size: int, fill: Any = None) -> Any:
    """With rows of `fill`, or else copies of its own, which lie in any domain that it does."""
    if len(rows) == size and not isinstance(rows, np.ndarray):  # which may be the caller's own
        return rows
    given = np.asarray(rows)
    out = aligned((size, *given.shape[1:]), given.dtype)
    out[: len(given)] = given
    if fill is None:
        fill = given[: size - len(given)] if size <= 2 * len(given) else given[0]
    out[len(given) :] = fill
    return placed_as(rows, out)


def with_weights(x: Any, weights: Any, *others: Any) -> tuple[Any, Any]:
    """Rows of no weight are added. Without `weights`, the number of rows stands for them."""
    size = size_for(x, weights, others)
    if weights is None:
        return padded(x, size), np.int32(len(x)) if can_pad(x, others) else None
    return padded(x, size), padded(weights, size, 0)


def own_rows(size: int, count: Any) -> jax.Array:
    """Within a compiled function: which of so many rows come before the padding."""
    return jax.lax.iota(np.int32, size) < count


def first_rows(array: Any, count: int) -> Any:
    """For use within the library: in NumPy, if there are rows to cut."""
    if len(array) == count:
        return array
    return np.asarray(array)[:count] if can_pad(array) else array[:count]


def unpadded(array: Any, count: int, batch: tuple[int, ...] | None = None) -> Any:
    """`first_rows` as a JAX array, which on a CPU shares their memory. They may form a `batch`."""
    cut = first_rows(array, count)
    if batch not in (None, (count,)):
        cut = reshaped(cut, (*batch, *array.shape[1:]))
    return cut if isinstance(cut, jax.Array) else jax.device_put(placed_as(array, cut))


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """In NumPy where possible."""
    return (
        placed_as(array, np.asarray(array).reshape(shape))
        if can_pad(array)
        else array.reshape(shape)
    )


def placed_as(original: Any, array: np.ndarray) -> Any:
    """On the device to which the `original` is committed, if any."""
    committed = getattr(original, "committed", False)
    return jax.device_put(array, original.sharding) if committed else array
