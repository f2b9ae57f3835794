"""One column, from any library: its type, its missing values, and whether it was edited."""

import datetime
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from expfam_jax._core.public import Late

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
else:
    nw = Late("narwhals.stable.v2")

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def as_column(column: Any) -> Any:
    column = _as_series(column)
    if isinstance(column, nw.Series | np.ndarray):
        return column
    values = np.asarray(column)
    # NumPy would turn a NaN or a number among strings into text.
    return np.array(column, object) if values.dtype.kind == "U" else values


def _as_series(column: Any) -> Any:
    """A narwhals series, wherever that keeps a type, an order or nulls that NumPy would lose."""
    if type(column) is np.ndarray:
        return column
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if arrow and isinstance(column, arrow.Array):
        column = arrow.chunked_array([column])
    if pandas and isinstance(column, pandas.Index | pandas.api.extensions.ExtensionArray):
        column = pandas.Series(column)
    if not isinstance(column, nw.Series):
        column = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(column, nw.Series):
        return column
    native = column.to_native()
    if pandas and isinstance(getattr(native, "dtype", None), pandas.SparseDtype):
        return _as_series(native.sparse.to_dense())
    return column.to_numpy() if column.dtype == nw.Object else column


def unwrapped(column: Any) -> Any:
    """The NumPy numbers behind a pandas column, which are five times as quick to check."""
    native: Any = column.to_native() if isinstance(column, nw.Series) else None
    dtype = getattr(native, "dtype", None)
    return native.to_numpy() if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else column


def holds_times(column: Any) -> bool:
    if isinstance(column, nw.Series):
        return column.dtype.is_temporal()
    if column.dtype == object:
        first = next((v for v in column if not is_missing(v)), None)
        # A timedelta64 among numbers would be cast like one of them.
        return isinstance(first, _TIMES) or np.timedelta64 in set(map(type, column))
    return column.dtype.kind in "mM"


def is_arrow_dictionary(column: Any) -> bool:
    if not isinstance(column, nw.Series) or column.dtype not in (nw.Categorical, nw.Enum):
        return False
    dtype = getattr(column.to_native(), "dtype", None)
    return column.implementation.is_pyarrow() or hasattr(dtype, "pyarrow_dtype")


def missing_in(column: Any) -> np.ndarray | None:
    """None if the column's type shows that no row is."""
    if isinstance(column, nw.Series):
        nulls = column.is_null().to_numpy() if column.null_count() else None
        if not column.dtype.is_float():
            return nulls
        return np.isnan((column if nulls is None else column.fill_null(0)).to_numpy()) | (
            False if nulls is None else nulls
        )
    if type(column) is np.ndarray and column.dtype.kind in "biuU":
        return None
    if column.dtype == object or hasattr(column.dtype, "na_object"):
        null = getattr(column.dtype, "na_object", None)  # that of a StringDType may be text
        missing = np.array(list(map(is_missing, column.tolist())))
        return missing | (column == null) if isinstance(null, str) else missing
    return np.ma.getmaskarray(column) | np.asarray(column != column)


def is_missing(value: Any) -> bool:
    # pandas' NA has no truth value, so it cannot be compared with itself.
    return value is None or type(value).__name__ == "NAType" or (value == value) not in (True,)


class Glimpse(NamedTuple):
    """A copy of a few hundred of a column's rows, in which to notice an edit."""

    values: np.ndarray


def glimpse_of(column: Any) -> Glimpse:
    column = column if isinstance(column, np.ndarray | list) else as_column(column)
    step = -(-len(column) // 256)
    is_plain = isinstance(column, np.ndarray | list)
    some = column[::step] if is_plain else column.gather_every(step)
    return Glimpse(np.array(some, None if isinstance(some, np.ndarray) else object))


def are_equal(old: Glimpse, new: Glimpse) -> bool:
    a, b = old.values, new.values
    if a.dtype == b.dtype and a.dtype.kind not in "OT" and a.tobytes() == b.tobytes():
        return True
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return all(is_missing(a) if is_missing(b) else not is_missing(a) and a == b for a, b in pairs)


def varies(glimpse: Glimpse) -> bool:
    return not are_equal(Glimpse(glimpse.values[1:]), Glimpse(glimpse.values[:-1]))
