"""Choosing the centres: by pivoted Cholesky on a sample of the rows, or as the user gives them."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.labels import Labels, columns_by_name
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import can_pad, padded, padded_size
from expfam_jax.families._base import require_key
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._features.nystrom import pivoted_cholesky
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._members import reads_members
from expfam_jax.kernels._points import checked_points
from expfam_jax.models._inducing.passes import Observed
from expfam_jax.models._shared.expansion import require_columns
from expfam_jax.models._shared.wide import as_wide_points

# A sample has three rows a centre, and more within so many entries and products in its factor.
_PER_CENTRE, _ENTRIES, _PRODUCTS = 3, 2**26, 2**35
# How many centres × centres matrices a fit may hold.
_COPIES = 16


class Centres(NamedTuple):
    """The points after `count` only fill the array."""

    points: Any
    count: Any

    def first(self, count: Any) -> "Centres":
        """So many of concrete centres, in an array of one of a few sizes."""
        count = max(1, int(count))
        size = min(len(self.points), padded_size(count, degree=3))
        return Centres(padded(np.asarray(self.points)[:count], size), np.int32(count))


def as_inducing(inducing: Any, kernel: Kernel, x: Any, columns: Labels) -> int | Centres:
    """The most centres to choose, or the user's own. `kernel` and `x` are checked already."""
    if isinstance(inducing, bool | np.bool_):
        raise ValueError(
            "`inducing` must be a number of centres, such as 500, their points, or None."
        )
    if isinstance(inducing, numbers.Number | str) or getattr(inducing, "shape", None) == ():
        count = min(as_count("inducing", inducing), len(x))
        found: int | Centres = count
    else:
        points = columns_by_name("inducing", inducing, columns)
        require_columns(kernel, points, x, "inducing")
        points = points if reads_members(kernel, points) else checked_points("inducing", points)
        points = prepare(kernel, as_wide_points(points))[1]
        count, found = len(points), Centres(points, np.int32(len(points)))
    cure = "Lower `inducing`."
    require_room("The centres' Gram matrix", (count, count), np.float64, cure, _COPIES)
    return found


def as_seed(key: Any) -> Array:
    """The bits of a key, which pass through any scope. Without one, every call gets the same."""
    if key is None:
        return np.zeros(2, np.uint32)  # type: ignore[return-value]
    require_key(key)
    return _bits(key)


def key_of(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def sampled(rows: Observed, centres: int, seed: Array, products: int = _PRODUCTS) -> Observed:
    """Rows that stand for all: one from each stretch of equal weight."""
    size = max(_PER_CENTRE * centres, min(_ENTRIES // centres, products // centres**2))
    if len(rows.x) <= size:
        return rows
    places = _places(seed, size)
    xp: Any = np if can_pad(rows, places) else jnp
    x, scale, columns = map(xp.asarray, rows)
    totals = xp.cumsum(scale**2)
    index = xp.searchsorted(totals, xp.asarray(places) * totals[-1])
    return Observed(x[index], xp.full(size, xp.sqrt(totals[-1] / size)), columns[index])


def chosen(kernel: Kernel, sample: Observed, most: int, seed: Array) -> tuple[Centres, Any]:
    """Also the weighted trace that the first centre leaves, and the first two, and so on."""
    x, scale, _ = sample
    if can_pad(kernel, sample, seed):
        size = padded_size(len(x), most)
        x, scale = padded(x, size), padded(scale, size, 0)
    centres, left = _chosen(kernel, x, scale, seed, most)
    return centres if is_traced(centres) else centres.first(centres.count), left


@compiled
def _bits(key: Array) -> Array:
    return jax.random.bits(key, (2,), np.uint32)


@compiled(static_argnums=1)
def _places(seed: Array, size: int) -> Array:
    return (jnp.arange(1.0, size + 1) - jax.random.uniform(key_of(seed), (size,))) / size


@compiled(static_argnums=4)
def _chosen(
    kernel: Kernel, x: Array, scale: Array, seed: Array, most: int
) -> tuple[Centres, Array]:
    x = x.astype(np.float64)
    found = pivoted_cholesky(*lax.stop_gradient((kernel, x, scale)), key_of(seed), most, most)
    left = found.diagonal.sum() - jnp.cumsum(jnp.sum(found.factor**2, axis=1))
    count = jnp.maximum(jnp.sum(found.pivots >= 0, dtype=np.int32), 1)
    return Centres(x[jnp.maximum(found.pivots, 0)], count), left
