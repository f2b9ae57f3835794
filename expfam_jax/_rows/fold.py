"""What the solvers need of their rows, and the loop over blocks that both kinds of rows share."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from expfam_jax._core.arrays import Array
from expfam_jax._rows.blocks import Block, Chunk, Dense
from expfam_jax.optimize._drivers import Driver

Pass = Callable[..., tuple[Any, Any]]
"""A pure function of (block, data, mask, *arguments), where `data` is a pytree with one entry per
row, and `mask` marks the rows that count. It returns sums, and a pytree with one entry per row."""

Stage = Callable[..., tuple[Any, Any]]
"""A pure function of (rows, data, *arguments, **flags), which may make many passes, and returns
as a `Pass` does. It reads `data` only through `fold`. The flags are constants of its program."""

Merge = Callable[[Any, Any], Any]


class Rows(Driver, Protocol):
    """The rows of F − origin. Their type picks the driver: `Resident` or `Streamed`."""

    count: int
    columns: int
    """May include columns of zeros, which keep the number of compiled shapes small."""
    dtype: np.dtype
    whole: bool
    """Whether they are one block, whose whitened copy costs little."""
    dense: bool

    @property
    def origin(self) -> Array | float: ...

    def fold(self, fn: Pass, merge: Merge, data: Any, *arguments: Any) -> tuple[Any, Any]:
        """The merged sums of `fn` over the blocks, and what it gives for each row."""

    def stage(self, fn: Stage, data: Any, *arguments: Any, **flags: Any) -> tuple[Any, Any]:
        """Call `fn`, as one compiled program if the rows lie in one chunk."""

    def take(self, index: np.ndarray) -> "Rows":
        """A sample of many rows."""

    def project(self, centre: Any, basis: Any) -> "Rows":
        """The rows (F − centre)·basis, for a square basis. Both are of the driver's kind."""

    def bare(self) -> "Rows":
        """The same rows with no columns, for a pass that needs only their data."""

    def full(self, value: float) -> Array:
        """This value in each row that counts, and zero in any other."""


def add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def projected(
    block: Block, mask: jax.Array, projection: tuple[jax.Array, jax.Array] | None
) -> Block:
    if projection is None:
        return block
    return Dense(jnp.where(mask[:, None], block.project(*projection), 0))


def fold_blocks(
    fn: Pass,
    merge: Merge,
    size: int,
    room: int,
    chunk: Chunk,
    span: tuple[jax.Array | np.int32 | int, jax.Array | int],
    mask: jax.Array | None,
    projection: tuple[jax.Array, jax.Array] | None,
    data: Any,
    arguments: tuple[Any, ...],
) -> tuple[Any, Any]:
    """Fold over a `span` of rows in a chunk with `room` for so many, `size` rows at a time.

    In `data`, one number may stand for the same in every row.
    """
    begin, end = span

    @jax.jit  # so that the shapes of its results and the loop share one trace
    def one(first: jax.Array) -> tuple[jax.Array, Any, Any]:
        start = jnp.minimum(first, room - size)  # the last block may overlap the one before
        own, marked = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, start, size) if a.ndim else jnp.full(size, a),
            (data, mask),
        )
        index = start + lax.iota(np.int32, size)
        kept = (index < end) if marked is None else marked
        block = projected(chunk.block(start, size), kept, projection)
        return start, *fn(block, own, kept & (index >= jnp.maximum(first, begin)), *arguments)

    def step(i: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        start, sums, each = one(jnp.asarray(i * size, np.int32))
        merged = jax.tree.map(partial(jnp.where, i == begin // size), sums, merge(carry[0], sums))

        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            if room % size:  # the rows of an overlap were masked, so their earlier results stand
                new = lax.broadcasted_iota(np.int32, part.shape, 0) >= i * size - start
                part = jnp.where(new, part, lax.dynamic_slice_in_dim(whole, start, size))
            return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return merged, jax.tree.map(put, carry[1], each)

    _, sums, each = one.eval_shape(np.int32(0))
    sums = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), sums)
    each = jax.tree.map(lambda a: jnp.zeros((room, *a.shape[1:]), a.dtype), each)
    return lax.fori_loop(begin // size, (end + size - 1) // size, step, (sums, each))


def block_rows(columns: int) -> int:
    """A dense block stays in cache between two products, and outweighs its Gram matrix."""
    return int(np.clip(1 << (2**15 // max(columns, 1)).bit_length() >> 1, 256, 4096))
