"""Rows from the host, as one compiled program sees them: in a chunk with room to spare."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.devices import is_accelerated
from expfam_jax._rows.blocks import Chunk, Dense, Sparse
from expfam_jax._rows.fold import Merge, Pass, Stage, add, block_rows, fold_blocks
from expfam_jax._rows.sources import Room
from expfam_jax.optimize._drivers import Traced

# Up to so many entries, rows are projected once, and not again in each pass.
_PROJECTED = 2**22


class Layout(NamedTuple):
    """What a program is compiled for."""

    room: Room
    columns: int
    dense: bool


@dataclass
class Staged(Traced):
    """See `Rows`. The `count` is traced, and arrays with an entry for each row fill the room."""

    layout: Layout
    chunk: Chunk
    count: jax.Array
    origin: jax.Array
    projection: tuple[jax.Array, jax.Array] | None

    dtype, whole = np.dtype(np.float64), False

    def __post_init__(self) -> None:
        _, self.columns, self.dense = self.layout

    def fold(self, fn: Pass, merge: Merge, data: Any, *arguments: Any) -> tuple[Any, Any]:
        room, span = self.layout.room, (np.int32(0), self.count)
        given = self.chunk, span, None, self.projection, data, arguments
        return fold_blocks(fn, merge, room.block, room.rows, *given)

    def stage(self, fn: Stage, data: Any, *arguments: Any, **flags: Any) -> tuple[Any, Any]:
        return fn(self, data, *arguments, **flags)

    def project(self, centre: jax.Array, basis: jax.Array) -> "Staged":
        room = self.layout.room
        room = room if isinstance(self.chunk, Sparse) else for_projection(room, self.columns)
        rows = replace(self, layout=self.layout._replace(room=room), projection=(centre, basis))
        if room.rows * self.columns > _PROJECTED:
            return rows
        return replace(rows, chunk=Dense(rows.fold(_values, add, None)[1]), projection=None)

    def bare(self) -> "Staged":
        return replace(self, chunk=Dense(jnp.zeros((self.layout.room.rows, 0))), projection=None)

    def full(self, value: float) -> jax.Array:
        return jnp.asarray(value, self.dtype)


def for_projection(room: Room, columns: int) -> Room:
    """A projected block is dense, whatever its rows were."""
    return room if is_accelerated() else room._replace(block=min(room.block, block_rows(columns)))


def _values(block: Dense, data: None, mask: jax.Array) -> tuple[None, Array]:
    return None, block.values
