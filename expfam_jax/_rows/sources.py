"""Features as they lie on the host, and how some of their rows become a chunk for JAX."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from expfam_jax._core.memory import ALIGNMENT, aligned
from expfam_jax._core.names import stored_as
from expfam_jax._rows import blocks

Index = slice | np.ndarray

# A subset up to this many entries is copied, and a larger one is gathered on each pass.
_COPIED_ENTRIES = 2_000_000
# With fewer entries, rows are copied even where they could be read in place.
_VIEWED = 2**17
_TILE_ROWS = 2048


class Room(NamedTuple):
    """Chunks have room for a fixed number of rows, so that a new row count compiles nothing."""

    rows: int
    block: int
    """The rows of a block. Only the blocks that hold data are read."""
    kept: bool = False
    """Whether a chunk serves many passes, which repays a copy of columns into rows."""

    def buffer(self, used: int, shape: tuple[int, ...], dtype: Any = float, axis: int = 0) -> Any:
        """An aligned array with the rows along `axis`, zero from row `used` to its block's end."""
        out = aligned((*shape[:axis], self.rows, *shape[axis:]), dtype)
        out.swapaxes(0, axis)[used : used + -used % self.block] = 0
        return out


def _whole_lines(flat: np.ndarray) -> tuple[np.ndarray, int]:
    """A view widened to the aligned addresses at its ends, and where its own entries start.

    What it gains lies on the same pages of memory, and is never used.
    """
    step, line = flat.itemsize, ALIGNMENT // flat.itemsize
    offset = flat.ctypes.data % ALIGNMENT // step
    start = as_strided(flat, (offset + 1,), (-step,))[-1:]
    size = offset + len(flat)
    return as_strided(start, (size + -size % line,), (step,), writeable=False), offset


class Source:
    """All rows of F. They are read, and never changed."""

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """How many numbers a row takes to store."""
        return self.shape[1]

    def take(self, rows: Index) -> "Source":
        raise NotImplementedError

    def write(self, out: np.ndarray) -> None:
        """Write F, as a dense matrix."""
        self.take(slice(None)).write(out)

    def chunk(self, rows: slice, room: Room) -> Any:
        part = self.take(rows)
        if room.kept:
            return widened(part, room, self.width)
        out = room.buffer(part.shape[0], (self.width,), axis=1)
        part.write(out[:, : part.shape[0]].T)
        return blocks.ColumnMajor(out)


def widened(source: Source, room: Room, columns: int) -> blocks.RowMajor:
    """All of a source as one dense chunk, with columns of zeros added."""
    rows, k = source.shape
    out = room.buffer(rows, (columns,))
    out[:rows, k:] = 0
    if isinstance(source, Dense) and source.in_place:
        out[:rows, :k] = source.values
        return blocks.RowMajor(out.reshape(-1), 0, columns)
    # A tile at a time, since writing a column across all rows would miss the cache.
    tile = np.empty((min(rows, _TILE_ROWS), k), order="F")
    for start in range(0, rows, _TILE_ROWS):
        part = source.take(slice(start, start + _TILE_ROWS))
        part.write(tile[: part.shape[0]])
        out[start : start + part.shape[0], :k] = tile[: part.shape[0]]
    return blocks.RowMajor(out.reshape(-1), 0, columns)


@stored_as("DenseSource")
@dataclass(frozen=True, eq=False)
class Dense(Source):
    """A matrix in any layout and dtype, or a memory map of one."""

    values: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def take(self, rows: Index) -> "Dense":
        if self.in_place and not isinstance(rows, slice):
            return Dense(self.values.take(rows, axis=0))  # several times quicker than an index
        return Dense(self.values[rows])

    def write(self, out: np.ndarray) -> None:
        out[...] = self.values

    @property
    def in_place(self) -> bool:
        """Whether JAX can read the rows where they lie."""
        flags = self.values.flags
        return flags.c_contiguous and flags.aligned and self.values.dtype in (np.float32, float)

    def chunk(self, rows: slice, room: Room) -> blocks.Chunk:
        values, k = self.values, self.width
        if abs(values.strides[0]) < abs(values.strides[1]):
            return super().chunk(rows, room)
        dtype = np.dtype(np.float32 if values.dtype == np.float32 else float)
        line, part = ALIGNMENT // dtype.itemsize, values[rows]
        size, half = room.rows * k + line, room.rows // 2
        if self.in_place and room.block <= half < len(part) == len(values) and part.size > _VIEWED:
            whole = (len(part) - 1) // room.block * room.block
            starts, lengths = np.array([0, whole - half, whole], np.int32), (half, half, room.block)
            pieces = [
                self.chunk(slice(start, start + length), Room(length, room.block))
                for start, length in zip(starts.tolist(), lengths, strict=True)
            ]
            return blocks.Pieces(*pieces, starts)  # type: ignore[call-arg, arg-type]
        if self.in_place and len(part) == room.rows:
            flat, offset = _whole_lines(values.reshape(-1))
            offset += rows.start * k
            if (first := min(offset // line * line, len(flat) - size)) >= 0:
                return blocks.RowMajor(flat[first : first + size], offset - first, k)
        flat = aligned((size,), dtype)
        flat[: part.size].reshape(part.shape)[...] = part
        flat[part.size : part.size + -len(part) % room.block * k] = 0
        return blocks.RowMajor(flat, 0, k)


@stored_as("ProductSource")
class Product:
    """A product of columns less their origins, formed only for the rows asked for."""

    def __init__(self, columns: Sequence[Any], origins: Sequence[float]) -> None:
        self._parts: list[Any] = list(zip_longest(columns, origins, fillvalue=0.0))

    def __getitem__(self, rows: Index) -> Any:
        with np.errstate(over="ignore"):  # the first pass finds what is not finite
            return math.prod(np.asarray(column[rows], float) - at for column, at in self._parts)


@stored_as("ColumnsSource")
@dataclass(frozen=True, eq=False)
class Columns(Source):
    """The columns of a table, left where they are."""

    columns: Sequence[Any]
    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.columns)

    def take(self, rows: Index) -> "Columns":
        count = len(range(self.rows)[rows] if isinstance(rows, slice) else rows)
        return Columns([column[rows] for column in self.columns], count)

    def write(self, out: np.ndarray) -> None:
        for j, column in enumerate(self.columns):
            out[:, j] = column[:]


@dataclass(frozen=True, eq=False)
class Subset(Source):
    """The rows of `features` that `index` lists. See `subset`."""

    features: Source
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.features.shape[1]

    @property
    def width(self) -> int:
        return self.features.width

    def take(self, rows: Index) -> Source:
        return self.features.take(self.index[rows])

    def chunk(self, rows: slice, room: Room) -> blocks.Chunk:
        return self.take(rows).chunk(slice(0, room.rows), room)


class Factor(NamedTuple):
    """One column per level, which holds `values` (or one) in that level's rows and else zero."""

    codes: np.ndarray
    levels: int
    values: Any = None


@stored_as("CodedSource")
@dataclass(frozen=True, eq=False)
class Coded(Source):
    """The indicator columns of some factors, never formed."""

    factors: Sequence[Factor]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factors[0].codes), sum(f.levels for f in self.factors)

    @property
    def width(self) -> int:
        return len(self.factors)

    def take(self, rows: Index) -> "Coded":
        return Coded([Factor(c[rows], n, v if v is None else v[rows]) for c, n, v in self.factors])

    def write(self, out: np.ndarray, places: np.ndarray | None = None) -> None:
        out[...] = 0
        for (codes, _, values), own in zip(self.factors, self._places(places), strict=True):
            out[np.arange(len(out)), own[codes]] = 1 if values is None else values[:]

    def chunk(self, rows: slice, room: Room, places: Any = None, k: int = 0) -> blocks.Coded:
        """Among k columns, those of the factors may be put at other `places`."""
        part, k = self.take(rows), k or self.shape[1]
        used, valued = part.shape[0], any(f.values is not None for f in self.factors)
        column = room.buffer(used, (self.width,), np.uint16 if k < 2**16 else np.int32, axis=1)
        values = room.buffer(used, (self.width,), axis=1) if valued else None
        for i, (factor, own) in enumerate(zip(part.factors, self._places(places), strict=True)):
            np.add(factor.codes, own[0], out=column[i, :used], dtype=column.dtype, casting="unsafe")
            if values is not None:
                values[i, :used] = 1 if factor.values is None else factor.values
        return blocks.Coded(k, column, values)

    def by_factor(self, array: np.ndarray) -> list[np.ndarray]:
        ends = accumulate((f.levels for f in self.factors), initial=0)
        return [array[start:end] for start, end in pairwise(ends)]

    def _places(self, places: np.ndarray | None) -> list[np.ndarray]:
        return self.by_factor(np.arange(self.shape[1]) if places is None else places)


@stored_as("JoinedSource")
@dataclass(frozen=True, eq=False)
class Joined(Source):
    """Dense columns where `is_dense`, and elsewhere the factors, each with its levels together."""

    dense: Source
    coded: Coded
    is_dense: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.coded.shape[0], len(self.is_dense)

    @property
    def width(self) -> int:
        return self.dense.width + self.coded.width

    def take(self, rows: Index) -> "Joined":
        return Joined(self.dense.take(rows), self.coded.take(rows), self.is_dense)

    def write(self, out: np.ndarray) -> None:
        self.coded.write(out, np.flatnonzero(~self.is_dense))
        out[:, self.is_dense] = as_array(self.dense)

    def chunk(self, rows: slice, room: Room) -> blocks.Chunk:
        coded = self.coded.chunk(rows, room, np.flatnonzero(~self.is_dense), len(self.is_dense))
        return blocks.Joined(self.dense.chunk(rows, room), coded, np.flatnonzero(self.is_dense))


@stored_as("SparseSource")
@dataclass(frozen=True, eq=False)
class Sparse(Source):
    """A SciPy array in CSR form."""

    values: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def width(self) -> int:
        return max(1, self.values.nnz // self.values.shape[0])

    def take(self, rows: Index) -> "Sparse":
        return Sparse(self.values[rows])

    def write(self, out: np.ndarray) -> None:
        out[...] = self.values.astype(float).toarray()

    def chunk(self, rows: slice, room: Room) -> blocks.Chunk:
        part = self.values[rows].astype(float)
        part.sum_duplicates()
        lengths = np.diff(part.indptr)
        spare = (1 << max(part.nnz - 1, 1023).bit_length()) - part.nnz  # few sizes, few programs
        row = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        row = np.pad(row, (0, spare), constant_values=room.rows)
        column, values = (np.pad(a, (0, spare)) for a in (part.indices.astype(np.int32), part.data))
        return blocks.Sparse(self.shape[1], column, values, row, lengths.max(), room.rows)


def as_sparse(name: str, data: Any) -> Sparse | None:
    """None unless `data` is a SciPy sparse matrix."""
    sparse = sys.modules.get("scipy.sparse")  # whoever has such a matrix has imported it
    if sparse is None or not sparse.issparse(data):
        return None
    if data.ndim != 2 or not data.shape[0] or data.dtype.kind not in "biuf":
        raise ValueError(f"`{name}` must be a real matrix with rows, but it is {data!r}.")
    return Sparse(sparse.csr_array(data))


def as_csr(source: Source) -> Any:
    from scipy import sparse  # late, since it is slow to import

    if isinstance(source, Sparse):
        return source.values
    if isinstance(source, Joined):
        both = sparse.hstack([as_csr(source.dense), as_csr(source.coded)], "csr")
        return both[:, np.argsort(np.argsort(~source.is_dense, kind="stable"))]
    if not isinstance(source, Coded):
        return sparse.csr_array(as_array(source))
    rows = np.arange(source.shape[0])
    parts = [
        sparse.csr_array((np.ones(len(rows)) if v is None else v[:], (rows, c)), (len(rows), n))
        for c, n, v in source.factors
    ]
    return sparse.hstack(parts, "csr")


def from_csr(values: Any) -> Source:
    """Dense where that takes little more memory."""
    size = math.prod(values.shape)
    dense = size <= max(_COPIED_ENTRIES, 4 * values.nnz) and values.shape[1] <= 1000
    return Dense(values.toarray()) if dense else Sparse(values)


def as_array(source: Source) -> np.ndarray:
    out = np.empty(source.shape, order="F")
    source.write(out)
    return out


def shifted(table: Any, origin: np.ndarray) -> Source:
    """`Columns`, or a `Subset` of them, less an origin."""
    if isinstance(table, Subset):
        return Subset(shifted(table.features, origin), table.index)
    pairs = zip(table.columns, origin, strict=True)
    return Columns([Product([column], [at]) if at else column for column, at in pairs], table.rows)


def subset(source: Source, index: np.ndarray) -> Source:
    """Some rows of a source, with no copy of many dense ones."""
    if isinstance(source, Joined):
        return Joined(subset(source.dense, index), source.coded.take(index), source.is_dense)
    if isinstance(source, Coded | Sparse) or len(index) * source.width <= _COPIED_ENTRIES:
        return source.take(index)
    return Subset(source, index)
