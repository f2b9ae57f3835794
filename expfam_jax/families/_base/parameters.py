"""What a member's arguments may be, stated once for eager errors and for traced NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    _own_float,
    as_float,
    as_numbers,
    float_dtype,
    is_traced,
    readable,
    require,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.labels import Labels, common_labels, labels_of, rows_of
from expfam_jax._core.memory import aligned
from expfam_jax._core.padding import can_pad
from expfam_jax._core.rounding import is_widened
from expfam_jax._core.xla import is_finite
from expfam_jax.families._base.batching import batch_of, broadcast_batches


class Constraint(NamedTuple):
    """`holds` takes NumPy and JAX arrays alike. One member's value has `ndim` axes."""

    must: str
    holds: Callable[[Any], Any]
    ndim: int = 0


REAL = Constraint("be finite", is_finite)
# XLA reads a subnormal number as zero.
POSITIVE = Constraint(
    "be positive and finite", lambda v: (v >= np.finfo(v.dtype).tiny) & is_finite(v)
)


def as_parameters(constraints: dict[str, Constraint], given: dict[str, Any]) -> dict[str, Array]:
    """Check the arguments, and give them one dtype and one batch shape."""
    for name, value in given.items():
        if as_numbers(name, value).ndim < constraints[name].ndim:
            raise ValueError(f"`{name}` must be an array with at least one axis, not a scalar.")
    dtype = float_dtype(*given.values())
    arrays = {name: as_float(name, value, dtype, advice=None) for name, value in given.items()}
    batches = {name: batch_of(array, constraints[name].ndim) for name, array in arrays.items()}
    batch = broadcast_batches(**batches)
    weak = has_no_precision(*given.values())
    for name, array in arrays.items():
        if array.size == 0:
            raise ValueError(f"`{name}` is empty, with shape {array.shape}. Give it an entry.")
        if not is_traced(array):
            host = readable(array)
            require(name, constraints[name].holds(host), constraints[name].must, host)
        arrays[name] = stored(array, batch + array.shape[len(batches[name]) :], weak=weak)
    return arrays


def of_unit_size(value: Any, power: int) -> Any:
    """Vectors in half precision whose sum of `power`s is 1 but for that rounding, made to be 1."""
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.name not in ("float16", "bfloat16"):
        return value
    return _rescaled(value, power) if value.ndim else value


@compiled(static_argnums=1)
def _rescaled(value: Array, power: int) -> Array:
    wide = value.astype(np.float32)
    size = jnp.sum(wide**power, axis=-1, keepdims=True) ** (1 / power)
    return wide / jnp.where(abs(size - 1) <= 4 * float(jnp.finfo(value.dtype).eps), size, 1)


def point_labels(
    constraints: dict[str, Constraint], given: dict[str, Any], event_ndim: int
) -> Labels:
    """The names that labelled arguments give to the last axis of x. They must agree."""
    event, last, before = [], [], []
    for name, value in given.items():
        if (labels := labels_of(value)) is None:
            continue
        axes, ndim = [(name, labels), (f"{name}.index", rows_of(value))], constraints[name].ndim
        classes = tuple(range(len(labels)))
        if ndim == 1 and not event_ndim and labels != classes and set(labels) == set(classes):
            raise ValueError(
                f"`{name}` is labelled with the classes out of order. Use `sort_index()`."
            )
        event += axes[:ndim]
        last += axes[ndim : ndim + 1]
        before += axes[ndim + 1 :]
    of_event, of_batch, _ = (common_labels(*axis) for axis in (event, last, before))
    labels = of_event if event_ndim else of_batch
    return labels if labels and len(labels) > 1 else None


def has_no_precision(*values: Any) -> bool:
    """True for Python numbers, lists and integers, which should follow the data's dtype."""
    return all(_own_float(value) is None for value in values)


def stored(array: Array, shape: Shape, *, weak: bool) -> Array:
    """Broadcast, so that every leaf can be mapped over, and weakly typed if asked."""
    # Without x64 there is only one precision.
    weak = weak and array.dtype == np.float64 and not is_widened()
    if array.shape == shape and not weak:
        return array
    if weak or not can_pad(array) or array.committed:
        return _stored(array, shape, weak)
    whole = aligned(shape, array.dtype)
    whole[...] = np.asarray(array)
    return jax.device_put(whole)


def require_key(key: Any) -> None:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and not (dtype == np.uint32 and np.ndim(key) == 1):
        raise TypeError(f"`key` must be one random key, such as jax.random.key(0), not {key!r}.")


@compiled(static_argnums=(1, 2))
def _stored(array: Array, shape: Shape, weak: bool) -> Array:
    # Writing into a Python zero is the public way to a weakly typed array.
    return (
        jnp.broadcast_to(0.0, shape).at[...].set(array) if weak else jnp.broadcast_to(array, shape)
    )
