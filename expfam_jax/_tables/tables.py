"""Reading columns from pandas, Polars, Arrow or a dict, with errors that name them."""

import contextlib
import difflib
import re
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from decimal import Decimal
from itertools import starmap
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers, require_weights
from expfam_jax._core.labels import index_of
from expfam_jax._core.names import stored_as
from expfam_jax._core.public import Late
from expfam_jax._tables.columns import (
    Glimpse,
    are_equal,
    as_column,
    glimpse_of,
    holds_times,
    is_arrow_dictionary,
    is_missing,
    missing_in,
    unwrapped,
    varies,
)
from expfam_jax._tables.levels import Levels, crossed, encode
from expfam_jax._tables.spelling import plain

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
else:
    nw = Late("narwhals.stable.v2")

_DROP = "Drop or fill such rows first."
OMIT = 'Pass missing="omit" to use the rows that answered, or drop or fill the others.'
MOST_STAGES = 8
"""Of a design. A longer list is a column's values."""


def is_table(data: Any) -> bool:
    if isinstance(data, Mapping):
        return not hasattr(data, "tocsr")  # SciPy's dok_array is a dict
    return as_frame(data) is not None


def as_frame(data: Any) -> Any:
    """The narwhals frame of a pandas, Polars or Arrow table, or else None."""
    if isinstance(data, np.ndarray | jax.Array | dict | list | tuple | str | Real | None):
        return None  # without an import
    if (arrow := sys.modules.get("pyarrow")) and isinstance(data, arrow.RecordBatch | arrow.Table):
        # Arrow reads several blank headers as they are, which narwhals refuses.
        data, names = arrow.table(data), data.column_names
        if names.count("") > 1:
            data = data.rename_columns([name or f"Unnamed: {i}" for i, name in enumerate(names)])
    frame = nw.from_native(data, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame | nw.LazyFrame) else None


def near_match(name: Any, known: Iterable[Any], lead: str = "There are") -> str:
    """A sentence that suggests what was meant, or else lists what there is."""
    options = {str(option).strip().casefold(): option for option in known}
    close = difflib.get_close_matches(str(name).strip().casefold(), list(options), n=1)
    if close:
        return f"Did you mean {options[close[0]]!r}?"
    return f"{lead}: {some(list(options.values()))}." if options else ""


def some(names: list[Any], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


@stored_as("DataTable")
class Table:
    """Columns by name. Wherever a column is asked for, its values may be given in its place."""

    _origin: Any = None
    """The caller's own table, which may since have gained or replaced columns."""
    _read: dict[Any, Any] | None = None
    """The columns that have been read from it by name, or a `Glimpse` of each."""
    _frozen = False
    """Whether the fit is over, so that what is read now is no part of it."""
    _added: Mapping[Any, Any] = MappingProxyType({})
    _cure = _DROP
    """For a missing value."""
    _indexes: tuple[tuple[str, Any], ...] = ()
    """The pandas indexes of the arguments that go with its rows, and what to call them."""

    def __init__(self, data: Any, argument: str, rows: int | None = None) -> None:
        self.argument, self._origin, self._read = argument, data, {}
        if (frame := as_frame(data)) is None and not is_table(data):
            raise TypeError(
                f"`{argument}` must be a pandas, Polars or Arrow table or a dict of columns, but "
                f"it is {type(data).__name__}."
            )
        self._index = None
        if frame is None:
            self._require_one_order(data)
        else:
            self._index = index_of(data)
            if isinstance(frame, nw.LazyFrame):
                raise TypeError(f"`{argument}` is lazy. Collect it first.")
            data, rows = {name: frame.get_column(name) for name in frame.columns}, len(frame)
        self._columns = dict(data)
        lengths = {name: _length(column) for name, column in self._columns.items()}
        self.rows = rows or max((sum(length) for length in lengths.values()), default=0)
        for name, length in lengths.items():
            if length != (self.rows,):
                raise ValueError(
                    f"The columns of `{argument}` must have one length, {self.rows}, but "
                    f"{name!r} has {sum(length)}."
                )
        if not self.rows:
            raise ValueError(f"`{argument}` has no rows.")

    @property
    def names(self) -> list[Any]:
        return list(self._columns)

    def is_numeric(self, name: Any) -> bool:
        """Whether a column holds quantities. Times do, though `numbers` asks for their unit."""
        column, _ = self._find(name, "")
        if holds_times(column):
            return True
        if isinstance(column, nw.Series):
            return column.dtype.is_numeric() or column.dtype == nw.Boolean
        if column.dtype == object:
            return all(v is None or isinstance(v, Real | Decimal | np.bool_) for v in column)
        return column.dtype.kind in "biuf"

    def is_categorical(self, name: Any) -> bool:
        column, _ = self._find(name, "")
        return isinstance(column, nw.Series) and column.dtype in (nw.Categorical, nw.Enum)

    def numbers(self, name: Any, argument: str = "") -> np.ndarray:
        """A column of finite numbers in its own dtype, without a copy where possible."""
        column, label = self._find(name, argument)
        column = unwrapped(column)
        refuse_missing_rows(missing_in(column), label, self._cure)
        if is_arrow_dictionary(column):
            codes, names = self.levels(name, argument)
            column = np.array(names)[codes]
        if holds_times(column):
            raise TypeError(
                f"{label} holds dates or times. Convert them to numbers first, or to text if they "
                "are the levels of a factor."
            )
        if isinstance(column, nw.Series):
            column = (column.cast(nw.Float64) if column.dtype == nw.Decimal else column).to_numpy()
        try:
            values = as_numbers(argument, column)
        except (TypeError, ValueError):
            cells = column.tolist()
            row = next((i for i, cell in enumerate(cells) if isinstance(plain(cell), str)), 0)
            raise TypeError(
                f"{label} must hold numbers, but has {cells[row]!r} in row {row}. Convert it. In "
                "a calibration, a categorical column takes a target as {level: share}."
            ) from None
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            row = int(np.argmin(np.isfinite(values)))
            raise ValueError(f"{label} is {values[row]} in row {row}. {_DROP}")
        return values

    def levels(self, name: Any, argument: str = "") -> Levels:
        """A column as codes; a tuple of names that is not itself a name crosses those columns."""
        if parts := self.crossing(name):
            return crossed([self.levels(part, argument) for part in parts])
        column, label = self._find(name, argument)
        refuse_missing_rows(missing_in(column), label, self._cure)
        found = encode(column)
        # An Arrow dictionary can hold a null of its own, which its column does not count.
        if is_arrow_dictionary(column):
            nulls = np.array(list(map(is_missing, found.names)))
            refuse_missing_rows(nulls[found.codes], label, self._cure)
        return found

    def weights(self, name: Any, argument: str) -> np.ndarray | None:
        if name is None:
            return None
        values = self.numbers(name, argument).astype(np.float64, copy=False)
        require_weights(argument, values, self.rows)
        return values

    def name_of(self, weights: Any, argument: str) -> Any:
        """The name of some weights, even if they were given as a column's values; or else None."""
        if weights is None or is_name(weights):
            return weights
        return self.name_holding(self.numbers(weights, argument))

    def name_holding(self, values: np.ndarray) -> Any:
        """That of the first column with these numbers, if there is one."""
        table = self._with(_frozen=True)
        whole = (n for n in self.names if table.is_numeric(n) and not table.missing(n).any())
        return next((n for n in whole if np.array_equal(table.column(n), values)), None)

    def missing(self, name: Any, argument: str = "") -> np.ndarray:
        """The rows in which a column, or any of a tuple of crossed ones, has no value."""
        if parts := self.crossing(name):
            return np.any([self.missing(part, argument) for part in parts], axis=0)
        column = self._find(name, argument)[0]
        missing = missing_in(column)
        if is_arrow_dictionary(column) and missing is None:
            codes, names = encode(column)
            missing = np.array(list(map(is_missing, names)))[codes]
        return np.zeros(self.rows, bool) if missing is None else missing

    def column(self, name: Any, argument: str = "") -> Any:
        """In a form that a dict of columns may hold."""
        column = self._find(name, argument)[0]
        return column.to_native() if isinstance(column, nw.Series) else column

    def take(self, rows: np.ndarray) -> "Table":
        """Some rows. A column is only gathered when it is read."""
        part = Table.__new__(Table)
        part.argument, part.rows, part._index = self.argument, len(rows), None
        part._columns = {name: _Gathered(self, name, rows) for name in self._columns}
        return part

    def with_columns(self, columns: Mapping[Any, Any]) -> "Table":
        added = {**self._added, **columns}
        return self._with(_columns=self._columns | added, _added=added)

    def without(self, names: Collection[Any]) -> "Table":
        return self._with(_columns={n: c for n, c in self._columns.items() if n not in names})

    def advising_omit(self) -> "Table":
        """For the columns that missing="omit" applies to."""
        return self._with(_cure=OMIT)

    def paired_with(self, **arguments: Any) -> "Table":
        """This table, once the pandas arguments that go with its rows agree with each other.

        Those that are read later are held to them too. A list may hold one for each stage.
        """
        table = self
        for name, given in arguments.items():
            for value in given[:MOST_STAGES] if isinstance(given, list | tuple) else [given]:
                if (index := index_of(value)) is not None:
                    table._require_order(index, f"`{name}`")
                    table = table._with(_indexes=(*table._indexes, (f"`{name}`", index)))
        return table

    def current(self) -> "Table":
        """The caller's table as it is now, provided that the columns which were read still are."""
        if self._origin is None or not self._columns:
            return self
        now = Table(self._origin, self.argument).with_columns(self._added)

        def same(name: Any, old: Any) -> bool:
            if name not in now._columns or (new := now._columns[name]) is old:
                return True
            return are_equal(old if isinstance(old, Glimpse) else glimpse_of(old), glimpse_of(new))

        if now.rows != self.rows:
            unchanged = False
        elif self._read or len(self._columns) < 2:
            unchanged = all(starmap(same, (self._read or {}).items()))
        else:  # any column may be recoded, but a sort changes all that vary
            each = (same(n, c) for n, c in self._columns.items() if varies(glimpse_of(c)))
            unchanged = next(each, True) or any(each)
        if not unchanged:
            raise ValueError(
                f"`{self.argument}` has been changed in place since the weights were fitted: its "
                "rows, or a column that they depend on. Fit them again, or change a copy."
            )
        others = tuple(pair for pair in self._indexes if not pair[1].equals(self._index))
        columns = self._columns | now._columns
        return self._with(_columns=columns, _index=now._index, _indexes=others, _frozen=True)

    def __getstate__(self) -> dict[str, Any]:
        table = self
        with contextlib.suppress(ValueError):
            table = self.current()
        state = {n: v for n, v in vars(table).items() if n not in ("_origin", "_read")}
        # A narwhals series would be stored by that library's private names.
        native = {n: c.to_native() for n, c in table._columns.items() if _is_narwhals(c)}
        return state | {"_columns": table._columns | native}

    def _with(self, **changes: Any) -> "Table":
        other = Table.__new__(Table)
        vars(other).update(vars(self), **changes)
        return other

    def crossing(self, name: Any) -> tuple[Any, ...] | None:
        """The columns that `name` crosses, if it is no single one."""
        if isinstance(name, list) and len(name) != self.rows and all(map(is_name, name)):
            name = tuple(name) if set(name) <= set(self._columns) else name
        return name if isinstance(name, tuple) and name not in self._columns else None

    def _find(self, name: Any, argument: str) -> tuple[Any, str]:
        """The column as a narwhals series or a NumPy vector, and what to call it."""
        if is_name(name):
            if name not in self._columns:
                advice = self._misread(name) or near_match(name, self._columns)
                advice = advice or "Pass the values themselves."
                raise ValueError(f"`{self.argument}` has no column {name!r}. {advice}")
            column, label = self._columns[name], f"Column {name!r} of `{self.argument}`"
            if self._read is not None and not self._frozen and name not in self._read:
                is_editable = isinstance(column, np.ndarray | list)
                self._read[name] = glimpse_of(column) if is_editable else column
            if isinstance(column, _Gathered):
                column = column.table._find(column.name, argument)[0][column.rows]
        else:
            column, label = name, f"`{argument}`"
        if not is_name(name):
            self._require_order(index_of(column), label)
        column = as_column(column)
        if column.shape != (self.rows,):
            raise ValueError(
                f"{label} must have one entry per row, shape ({self.rows},), but has shape "
                f"{column.shape}."
            )
        return column, label

    def _misread(self, name: Any) -> str:
        """How the reading of a file lost the header `name`, if that shows."""
        if not isinstance(name, str) or not self._columns:
            return ""
        first = str(self.names[0])
        if len(self._columns) == 1 and name in re.split(r"\s*[,;|\t]\s*", first):
            return f"Its only column is {first!r}. Name the separator when reading the file."
        top = [as_column(c)[:10] for c in self._columns.values() if not isinstance(c, _Gathered)]
        if self._index is not None:
            top += [self._index[:10].get_level_values(i) for i in range(self._index.nlevels)]
        if any(
            isinstance(cell, str) and cell == name for cells in top for cell in np.asarray(cells)
        ):
            return (
                f"A row holds that name, as if the title {first!r} stood above the header. Skip "
                "the lines above the header when reading the file."
            )
        return ""

    def _require_one_order(self, columns: Mapping[Any, Any]) -> None:
        """The first pandas Series in a dict gives the table its index."""
        for name, column in columns.items():
            index = index_of(column)
            self._require_order(index, f"Column {name!r} of `{self.argument}`")
            if index is not None and not any(index.equals(known) for _, known in self._indexes):
                self._indexes += ((f"column {name!r}", index),)
                self._index = index if self._index is None else self._index

    def _require_order(self, index: Any, label: str) -> None:
        """Values go by position, which must not contradict a pandas index of the same labels."""
        for owner, ours in (*self._indexes, (f"`{self.argument}`", self._index)):
            if index is not None and ours is not None and _contradicts(index, ours):
                raise ValueError(
                    f"{label} has the index of {owner}, but in another order. Reindex it, or pass "
                    "its `.to_numpy()` to go by position."
                )


def require_one_order(**arguments: Any) -> None:
    """For arguments that are paired row by row, and of which none is a `Table`."""
    if any(index_of(value) is not None for value in arguments.values()):
        Table({}, "", 1).paired_with(**arguments)


class Current:
    """An attribute of a result that holds a `Table`, and gives it as it is now."""

    def __get__(self, result: Any, _: Any = None) -> Table:
        return self if result is None else vars(result)["_table"].current()  # type: ignore[return-value]

    def __set__(self, result: Any, table: Table) -> None:
        vars(result)["_table"] = table


def as_names(argument: str, names: Any) -> list[Any]:
    """One name or several. A table would give its names, and its values would go unused."""
    if is_name(names) and not isinstance(names, tuple):
        return [names]
    if hasattr(names, "items") or is_table(names) or not all(map(is_name, names := list(names))):
        raise TypeError(
            f"`{argument}` must be a list of the names of columns. Add any new values to the "
            "table first."
        )
    return list(dict.fromkeys(names))


@stored_as("GatheredColumn")
class _Gathered(NamedTuple):
    table: Table
    name: Any
    rows: np.ndarray


class Answers(Table):
    """A table whose missing values read as those of a row that answered, and are noted."""

    def __init__(self, table: Table) -> None:
        vars(self).update(vars(table))
        self._table = table
        self.absent: dict[Any, np.ndarray] = {}
        """For each name that was read and has missing values, the rows that lack one."""

    def numbers(self, name: Any, argument: str = "") -> np.ndarray:
        return Table.numbers(*self._filled(name, argument), argument)

    def levels(self, name: Any, argument: str = "") -> Levels:
        return Table.levels(*self._filled(name, argument), argument)

    def _filled(self, name: Any, argument: str) -> tuple[Table, Any]:
        table, missing = self._table, self._table.missing(name, argument)
        if not missing.any():
            return table, name
        if missing.all():
            what = f"Column {name!r} of `{self.argument}`" if is_name(name) else f"`{argument}`"
            raise ValueError(f"{what} is missing in every row, so nothing is left to use.")
        rows = np.where(missing, np.argmin(missing), np.arange(self.rows))
        if is_name(name):
            self.absent[name] = missing
        elif not self.crossing(name):
            return table.take(rows), table._find(name, argument)[0][rows]
        return table.take(rows), name


def _is_narwhals(column: Any) -> bool:
    return "narwhals" in sys.modules and isinstance(column, nw.Series)


def _length(column: Any) -> tuple[int, ...]:
    # An Arrow array has no shape, and NumPy would convert it to find one.
    return (len(column),) if hasattr(column, "null_count") else np.shape(column)[:1]


def _contradicts(index: Any, other: Any) -> bool:
    if len(index) != len(other) or index.equals(other) or index.nlevels != other.nlevels:
        return False
    shared = index.isin(other)
    # An index that only counts the rows says nothing, unless the other rearranges it.
    if not shared.all() and (_counts_rows(index) or _counts_rows(other)):
        return False
    return bool(index[shared].tolist() != other[shared].tolist())


def _counts_rows(index: Any) -> bool:
    """Whether a pandas index is 0, 1, 2 and so on."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def is_name(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(part, Hashable) for part in value)
    return isinstance(value, str | int | np.integer)


def refuse_missing_rows(missing: np.ndarray | None, label: str, cure: str = _DROP) -> None:
    if missing is not None and missing.any():
        count = np.count_nonzero(missing)
        more = f" and {count - 1:,} more" if count > 1 else ""
        raise ValueError(
            f"{label} is missing (null or NaN) in row {np.argmax(missing)}{more}. {cure}"
        )
