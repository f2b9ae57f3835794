"""Batch axes: they come first, and broadcast as in NumPy."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import nan_unless


def batch_of(array: Any, core_ndim: int) -> Shape:
    return tuple(array.shape[: array.ndim - core_ndim])


def assert_shape(value: Array, shape: tuple[Any, ...]) -> None:
    """For what a hook returns, while it is traced: a wrong shape would broadcast in silence."""
    import chex  # late, since it is slow to import

    chex.assert_shape(value, shape)


def broadcast_batches(**shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"Batch shapes must broadcast, but {listed}. Add axes of length 1 to pair each with "
            "each."
        ) from None


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(ours in (1, theirs) for ours, theirs in sizes)


def over_batch(fn: Callable[..., Any], *arguments: tuple[Array, int]) -> Any:
    """Apply a function of single points to (array, axes in one point) pairs."""
    batch = np.broadcast_shapes(*(batch_of(*argument) for argument in arguments))
    for _ in batch:
        fn = jax.vmap(fn)
    return fn(*(jnp.broadcast_to(a, batch + a.shape[a.ndim - n :]) for a, n in arguments))


def as_index(index: Any, batch: Shape) -> tuple[Any, ...]:
    """Check an index into batch axes. JAX would clamp one that is out of range."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(np.asarray(part) if isinstance(part, list) else part for part in parts)
    try:
        np.broadcast_to(False, batch)[tuple(0 if is_traced(part) else part for part in parts)]
    except IndexError as error:
        raise IndexError(f"The batch shape is {batch}: {error}") from None
    return parts


def trailing(array: Any, ndim: int) -> Array:
    """Append axes of length 1, up to `ndim`."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def spoil_unless(ok: Array, value: Array) -> Array:
    """`nan_unless`, with `ok` running over the leading axes of `value`."""
    return nan_unless(trailing(ok, value.ndim), value)


def spoil_invalid(member: Any, value: Array) -> Array:
    """NaN for an invalid member, even in the slope in an argument that `value` ignores."""
    valid = member._valid()
    return _spoil_slopes(valid, spoil_unless(valid, value), batch_leaves(member))


@jax.custom_jvp
def _spoil_slopes(valid: Array, value: Array, leaves: list[Array]) -> Array:
    return value


@_spoil_slopes.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (valid, value, _), (_, slope, moves) = primals, tangents
    moved = sum(move.reshape(*valid.shape, -1).sum(axis=-1) for move in moves)
    extra = jnp.where(valid, 0, moved) * jnp.where(valid, 0, jnp.nan)
    return _spoil_slopes(*primals), slope + trailing(extra.astype(value.dtype), value.ndim)


def average(weights: Array, values: Array) -> Array:
    """Over the first axis, for weights that sum to one along it and may have batch axes too."""
    return jnp.sum(trailing(weights, values.ndim) * values, axis=0)


class Batched(Protocol):
    @property
    def batch_shape(self) -> Shape: ...
    def _map(self, fn: Callable[[Array], Array]) -> Self: ...


Member = TypeVar("Member", bound=Batched)


def batch_leaves(member: Batched) -> list[Array]:
    leaves: list[Array] = []

    def note(leaf: Array) -> Array:
        leaves.append(leaf)
        return leaf

    member._map(note)
    return leaves


def with_leaves(member: Member, leaves: Iterable[Array]) -> Member:
    """A member like this one, with these in place of its `batch_leaves`."""
    remaining = iter(leaves)
    return member._map(lambda _: next(remaining))


def broadcast_member(member: Member, batch: Shape) -> Member:
    ndim = len(member.batch_shape)
    return member._map(lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape[ndim:]))
