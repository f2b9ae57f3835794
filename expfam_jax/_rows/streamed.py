"""Rows that lie on the host, and are handed to compiled calls a chunk at a time."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from expfam_jax._core.devices import threads
from expfam_jax._rows import sources
from expfam_jax._rows.blocks import Chunk
from expfam_jax._rows.fold import Merge, Pass, add, block_rows, fold_blocks
from expfam_jax._rows.sources import Coded, Columns, Dense, Joined, Room, Source, Sparse
from expfam_jax.optimize._drivers import Eager

MANY_COLUMNS = 2000
"""With more levels or sparse columns than this, no matrix over the columns is formed."""

# Any table this small becomes dense, with one of a few widths, so that all share their programs.
_SMALL_ROWS, _SMALL_WIDTHS = 8192, (0, 16, 32, 64)
# The entries of a chunk: if it is the only one, if it is read in place, and if it is copied.
_ONLY_ENTRIES, _VIEW_ENTRIES, _COPY_ENTRIES = 2**21, 2**22, 2**19
_CHUNK_ROWS = 2**16
# Rows that must be copied are kept between passes if they have no more entries than this.
_KEPT_ENTRIES = 2**22


class Streamed(Eager):
    """See `Rows`. Everything is computed in float64.

    If `padded`, a small table gains columns of zeros. `block` is how many rows to sum in one run,
    and `projection` a centre and a basis to apply to each block.
    """

    dtype, whole = np.dtype(np.float64), False
    origin: Any = 0.0

    def __init__(
        self, source: Source, *, padded: bool = True, block: int = 0, projection: Any = None
    ) -> None:
        self.source, self._projection = source, projection
        self.count, k = source.shape
        self.small = padded and self.count <= _SMALL_ROWS and k <= _SMALL_WIDTHS[-1]
        self.columns = next(w for w in _SMALL_WIDTHS if w >= k) if self.small else k
        self.dense = self.small or not isinstance(source, Coded | Joined | Sparse)
        numeric = source.dense.width if isinstance(source, Joined) else 0
        self.wide = not self.dense and k - numeric > MANY_COLUMNS

        block = block or (self.dense or projection is not None) * block_rows(k)
        self._room = Room(_SMALL_ROWS, 512) if self.small else _room_for(source, block)
        # Views and codes take little memory.
        slight = isinstance(source, Coded) or (isinstance(source, Dense) and source.in_place)
        self._keeps = slight or self.count * source.width <= _KEPT_ENTRIES
        self._kept: dict[int, Chunk] = {}

    @classmethod
    def near_zero(cls, source: Source) -> "Streamed":
        """Shift the dense columns beside factors that lie far from zero, as timestamps do.

        Whitening each block would cope with them too, but would make the factors dense.
        """
        rows = cls(source)
        if rows.small or not isinstance(source, Joined):
            return rows
        first = sources.as_array(source.dense.take(slice(0, 1000)))
        low, high = first.min(axis=0), first.max(axis=0)
        with np.errstate(all="ignore"):
            origin = np.where((low < high) & (abs(low) > 2 * (high - low)), low, 0)
        if origin.any():
            rows = cls(Joined(sources.shifted(source.dense, origin), source.coded, source.is_dense))
            rows.origin = np.zeros(rows.columns)
            rows.origin[source.is_dense] = origin
        return rows

    def fold(self, fn: Pass, merge: Merge, data: Any, *arguments: Any) -> tuple[Any, Any]:
        room = self._room
        program = _program(fn, merge, room)

        def one(first: int) -> tuple[Any, Any]:
            start = max(0, min(first, self.count - room.rows))  # the last chunk overlaps
            span = np.int32(first - start), np.int32(min(room.rows, self.count))
            own = jax.tree.map(lambda a: self._filled(a[start : start + room.rows]), data)
            given = self._chunk(start), span, None, self._projection, own, arguments
            sums, each = self.run(program, *given)
            return sums, jax.tree.map(lambda a: a[span[0] : span[1]], each)

        if self.count <= room.rows:
            return one(0)
        starts, total, out = range(0, n := self.count, room.rows), None, None
        # XLA keeps one call on one core, so calls from several threads use the rest.
        with ThreadPoolExecutor(threads()) as pool:
            for start, (sums, each) in zip(starts, pool.map(one, starts), strict=True):
                total = self.run(merge, total, sums) if start and sums is not None else sums
                if not start:
                    out = jax.tree.map(lambda a: np.empty_like(a, shape=(n, *a.shape[1:])), each)
                for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(each), strict=True):
                    whole[start : start + room.rows] = part
        return total, out

    def take(self, index: np.ndarray, *, keep: bool) -> "Streamed":
        rows = Streamed(sources.Subset(self.source, index), padded=False)
        rows._keeps, rows._room = keep, _room_for(rows.source, rows._room.block, alone=False)
        return rows

    def project(self, centre: np.ndarray, basis: np.ndarray) -> "Streamed":
        rows = Streamed(self.source, padded=self.small, projection=(centre, basis))
        if self.count * self.columns > _KEPT_ENTRIES:
            return rows
        return Streamed(Dense(rows.fold(_values, add, None)[1]), padded=self.small)

    def bare(self) -> "Streamed":
        return Streamed(Columns([], self.count))

    def full(self, value: Any) -> np.ndarray:
        return np.broadcast_to(np.float64(value), self.count)

    def pad(self, vector: Any) -> np.ndarray:
        """An array with one entry per column of the source, and zeros for the added columns."""
        out = np.zeros((self.columns, *np.shape(vector)[1:]), np.asarray(vector).dtype)
        out[: self.source.shape[1]] = vector
        return out

    def _filled(self, values: np.ndarray) -> np.ndarray:
        if values.strides == (0,) and not self.small:
            return np.array(values[0], float)
        if len(values) == self._room.rows:
            return np.asarray(values, float)[:]
        out = self._room.buffer(len(values), values.shape[1:])
        out[: len(values)] = values
        return out

    def _chunk(self, start: int) -> Chunk:
        if start in self._kept:
            return self._kept[start]
        if self.small:
            chunk: Chunk = sources.densified(self.source, self._room, self.columns)
        else:
            chunk = self.source.chunk(slice(start, start + self._room.rows), self._room)
        if self._keeps:
            self._kept[start] = chunk
        return chunk


def _room_for(source: Source, block: int, *, alone: bool = True) -> Room:
    """Sizes are powers of two, so that there are few of them."""
    (count, k), width = source.shape, max(source.width, 1)
    most = _COPY_ENTRIES // width
    if isinstance(source, Dense) and source.in_place:
        most = min(_VIEW_ENTRIES // width, count // 8)
    rows = 1 << min(most, _CHUNK_ROWS).bit_length() >> 1
    if alone and count * width <= _ONLY_ENTRIES and count <= _CHUNK_ROWS:
        rows = 4 ** -(-(count - 1).bit_length() // 2)
    # A block of levels makes its own sums, so it must be long beside them.
    block = block or (4096 if k <= 256 else int(np.clip(rows, 512, 16384)))
    return Room(block if isinstance(source, Sparse) else max(rows, block), block)


@functools.lru_cache(maxsize=1024)
def _program(fn: Pass, merge: Merge, room: Room) -> Any:
    return functools.partial(fold_blocks, fn, merge, room.block, room.rows)


def _values(block: Any, data: None, mask: Any) -> tuple[None, jax.Array]:
    return None, block.values
