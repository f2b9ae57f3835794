"""Rows that lie on the host, and are handed to compiled calls a chunk at a time.

Rows of an everyday size are one chunk, as are all that fit on an accelerator. A whole `stage` of a
solve is then one program. More rows are read by several threads, with Python between the passes.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from expfam_jax._core.devices import in_threads, is_accelerated, sent, threads
from expfam_jax._core.memory import device_memory
from expfam_jax._core.padding import padded_size
from expfam_jax._rows import sources
from expfam_jax._rows.blocks import Chunk
from expfam_jax._rows.fold import Merge, Pass, Stage, block_rows, fold_blocks
from expfam_jax._rows.sources import Coded, Columns, Dense, Joined, Room, Source, Sparse
from expfam_jax._rows.staged import Layout, Staged, for_projection
from expfam_jax.optimize._drivers import Eager, OnStep

MANY_COLUMNS = 2000
"""With more levels or sparse columns than this, no matrix over the columns is formed."""

# Any table this small becomes dense, with one of a few widths, so that all share their programs.
_SMALL_ROWS, _SMALL_WIDTHS = 8192, (0, 16, 24, 32, 40, 48, 56, 64)
# Threads win once their number times the entries passes this. A row's own terms count as `_ROW`.
_THREADED, _ROW = 2**26, 16
# The entries of one chunk among many: if it is read in place, and if it is copied in each pass.
_VIEW_ENTRIES, _COPY_ENTRIES, _COPY_ROWS = 2**23, 2**21, 2**16
_ACCELERATED_BLOCK = 2**26
# Rows that must be copied are kept between passes if they have no more entries than this.
_KEPT_ENTRIES = 2**24

_sent: ContextVar[Any] = ContextVar("sent", default=None)


@contextlib.contextmanager
def sending_once() -> Iterator[None]:
    """Within this, all readers of a source share its chunks. Called, it serves as a decorator.

    They are not kept for longer, since the caller may then edit the data.
    """
    token = _sent.set(weakref.WeakKeyDictionary())
    try:
        yield
    finally:
        _sent.reset(token)


class Streamed(Eager):
    """See `Rows`. Everything is computed in float64, on JAX's default device.

    If `padded`, a small table gains columns of zeros. `block` is how many rows to sum in one run.
    """

    dtype, whole = np.dtype(np.float64), False
    origin: np.ndarray | float = 0.0

    def __init__(self, source: Source, *, padded: bool = True, block: int = 0) -> None:
        self.source = source
        self._projection: tuple[np.ndarray, np.ndarray] | None = None
        self.on_step: OnStep = None
        self.count, k = source.shape
        self.small = padded and self.count <= _SMALL_ROWS and k <= _SMALL_WIDTHS[-1]
        self.columns = next(w for w in _SMALL_WIDTHS if w >= k) if self.small else k
        self.dense = self.small or not isinstance(source, Coded | Joined | Sparse)
        numeric = source.dense.width if isinstance(source, Joined) else 0
        self.wide = not self.dense and k - numeric > MANY_COLUMNS

        self._room = Room(_SMALL_ROWS, 512)
        if not self.small:
            self._room = _room_for(source, block or self.dense * block_rows(k), self.wide)
        self._is_one_chunk = self.count <= self._room.rows
        self._room = self._room._replace(kept=self._is_one_chunk or _may_keep(source))
        shared = {} if _sent.get() is None else _sent.get().setdefault(source, {})
        self._kept: dict[int, Chunk] = shared.setdefault((self._room, self.columns), {})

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
        program = _pass_program(fn, merge, room)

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
        for start, (sums, each) in zip(starts, in_threads(one, starts), strict=True):
            total = self.run(merge, total, sums) if start and sums is not None else sums
            if not start:
                out = jax.tree.map(lambda a: np.empty_like(a, shape=(n, *a.shape[1:])), each)
            for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(each), strict=True):
                whole[start : start + room.rows] = part
        return total, out

    def stage(self, fn: Stage, data: Any, *arguments: Any, **flags: Any) -> tuple[Any, Any]:
        if not self._is_one_chunk or self.on_step is not None:
            return fn(self, data, *arguments, **flags)
        program = _stage_program(fn, Layout(self._room, self.columns, self.dense), **flags)
        rows = self._chunk(0), np.int32(self.count), self.origin, self._projection
        found, each = self.run(program, rows, jax.tree.map(self._filled, data), arguments)
        return found, jax.tree.map(lambda a: a[: self.count], each)

    def take(self, index: np.ndarray) -> "Streamed":
        rows = self._likewise(Streamed(sources.Subset(self.source, index), padded=False))
        rows.origin = self.origin
        return rows

    def project(self, centre: np.ndarray, basis: np.ndarray) -> "Streamed":
        rows = copy.copy(self)
        rows._projection, rows._room = (centre, basis), for_projection(self._room, self.columns)
        if isinstance(self.source, Sparse) and not self.small:  # whose chunks are single blocks
            size = block_rows(self.columns)
            rows._room, rows._kept = Room(size, size), {}
            rows._is_one_chunk = self.count <= rows._room.rows
        return rows

    def bare(self) -> "Streamed":
        return self._likewise(Streamed(Columns([], self.count)))

    def full(self, value: float) -> np.ndarray:
        return np.ndarray(self.count, float, np.float64(value), strides=(0,))  # one number

    def pad(self, vector: Any) -> np.ndarray:
        """An array with one entry per column of the source, and zeros for the added columns."""
        out = np.zeros((self.columns, *np.shape(vector)[1:]), np.asarray(vector).dtype)
        out[: self.source.shape[1]] = vector
        return out

    def _likewise(self, part: "Streamed") -> "Streamed":
        """A part of rows that are worth threads is read in the same way, and shares programs."""
        if not (self._is_one_chunk or part.small):
            part._room = _chunk_room(part.source, part._room.block)._replace(kept=part._room.kept)
            part._is_one_chunk, part._kept = False, {}
        return part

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
            chunk: Chunk = sources.widened(self.source, self._room, self.columns)
        else:
            chunk = self.source.chunk(slice(start, start + self._room.rows), self._room)
        if self._room.kept:
            self._kept[start] = chunk = sent(chunk)
        return chunk


def _may_keep(source: Source) -> bool:
    """Views and codes take little memory."""
    slight = isinstance(source, Coded) or (isinstance(source, Dense) and source.in_place)
    return not is_accelerated() and (slight or source.shape[0] * source.width <= _KEPT_ENTRIES)


def _room_for(source: Source, block: int, wide: bool) -> Room:
    """There are few sizes, so that few programs are compiled."""
    (count, k), width = source.shape, max(source.width, 1)
    if is_accelerated() and 8 * count * (width + _ROW) < device_memory() / 3:
        size = padded_size(count)
        most = min(max(count // 8, _SMALL_ROWS), _ACCELERATED_BLOCK // (width if wide else k + 1))
        block = size if isinstance(source, Sparse) else 1 << most.bit_length() >> 1
        return Room(size + -size % block, block)
    # A block of levels makes its own sums, so it must be long beside them.
    block = block or (4096 if k <= 256 else 1 << min(max(count, 512), 2**14).bit_length() >> 1)
    many = threads() * count * (width + _ROW) > _THREADED
    if many or not _may_keep(source) or isinstance(source, Sparse):
        return _chunk_room(source, block)
    return Room(max(1 << (count - 1).bit_length(), block), block)


def _chunk_room(source: Source, block: int) -> Room:
    """For one chunk among many."""
    most, width = 0, max(source.width, 1)
    if isinstance(source, Dense) and source.in_place:
        most = min(_VIEW_ENTRIES // width, source.shape[0] // 6)
    elif not isinstance(source, Sparse):  # whose chunks are single blocks
        # A table's chunks are larger, since each has the cost of gathering its columns.
        small = isinstance(source, Dense) and not _may_keep(source)
        most = min(_COPY_ENTRIES // (4 if small else 1) // width, _COPY_ROWS)
    return Room(max(1 << most.bit_length() >> 1, block), block)


@functools.lru_cache(maxsize=1024)
def _pass_program(fn: Pass, merge: Merge, room: Room) -> Any:
    return functools.partial(fold_blocks, fn, merge, room.block, room.rows)


@functools.lru_cache(maxsize=1024)
def _stage_program(fn: Stage, layout: Layout, **flags: Any) -> Any:
    return functools.partial(_staged, fn, layout, flags)


def _staged(fn: Stage, layout: Layout, flags: Any, rows: Any, data: Any, arguments: Any) -> Any:
    return fn(Staged(layout, *rows), data, *arguments, **flags)
