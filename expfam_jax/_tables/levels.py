"""A categorical column as integer codes."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from expfam_jax._core.names import stored_as
from expfam_jax._core.public import Late
from expfam_jax._tables.columns import is_arrow_dictionary

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
else:
    nw = Late("narwhals.stable.v2")


@stored_as("ColumnLevels")
class Levels(NamedTuple):
    """A categorical column: row i holds `names[codes[i]]`, and every name occurs."""

    codes: np.ndarray
    names: list[Any]


def encode(column: Any) -> Levels:
    if not isinstance(column, nw.Series):
        return _encode_array(np.asarray(column))
    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        return _encode_array(column.to_numpy())
    if is_arrow_dictionary(column):
        return _encode_dictionary(column.to_native())
    if column.implementation.is_pandas_like():  # its own codes are many times quicker
        native = column.to_native()
        if hasattr(native.dtype, "categories"):
            return _occurring(native.cat.codes.to_numpy(), native.cat.categories.tolist())
        codes, names = native.factorize()
        return _sorted(codes, names.tolist())
    if column.implementation.is_pyarrow():
        encoded = column.to_arrow().dictionary_encode()
        return _sorted(*_occurring(encoded.indices.to_numpy(), encoded.dictionary.to_pylist()))
    if column.dtype.is_temporal():
        codes, names = _encode_array(column.to_numpy())
        own = column.unique().sort().to_list()  # with their time zone, but without nanoseconds
        return Levels(codes, own if len(set(own)) == len(names) else names)
    ordered = isinstance(column.dtype, nw.Enum)
    names = (column.cat.get_categories() if ordered else column.unique()).to_list()
    codes = column.replace_strict(names, list(range(len(names))), return_dtype=nw.Int32)
    return (_occurring if ordered else _sorted)(codes.to_numpy(), names)


def crossed(parts: list[Levels]) -> Levels:
    if len(parts) == 1:
        return parts[0]
    codes, names = np.zeros(len(parts[0].codes), np.intp), [()]
    for part in parts:
        count = len(part.names)
        codes, cells = _encode_array(codes.astype(np.intp) * count + part.codes)
        names = [(*names[cell // count], part.names[cell % count]) for cell in cells]
    return Levels(codes, list(names))


def renumbered(codes: np.ndarray, numbers: Any) -> np.ndarray:
    return np.asarray(numbers).astype(_code_dtype(np.max(numbers) + 1)).take(codes)


def _encode_dictionary(native: Any) -> Levels:
    """Each chunk has a dictionary of its own."""
    column = native if hasattr(native, "chunks") else native.array.__arrow_array__()
    seen: dict[Any, int] = {}
    parts = []
    for chunk in column.chunks:
        numbers = [seen.setdefault(name, len(seen)) for name in chunk.dictionary.to_pylist()]
        parts.append(np.array(numbers, np.intp)[chunk.indices.to_numpy()])
    found = _occurring(np.concatenate(parts), list(seen))
    return found if column.type.ordered else _sorted(*found)


def _encode_array(values: np.ndarray) -> Levels:
    if values.dtype.kind == "b":
        return _occurring(values.view(np.uint8), [False, True])
    if values.dtype.kind in "iu":
        low, high = int(values.min()), int(values.max())
        if high - low <= len(values) and high < 2**62:
            return _occurring(
                np.subtract(values, low, dtype=np.intp, casting="unsafe") if low else values,
                range(low, high + 1),
            )
    if values.dtype.kind in "OT":
        seen: dict[Any, int] = {}
        codes = np.array([seen.setdefault(v, len(seen)) for v in values.tolist()])
        return _sorted(codes, list(seen))
    names, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] == "ns":
        coarse = names.astype(f"{values.dtype.kind}8[us]")  # Python would make integers of these
        return Levels(codes, coarse.tolist() if np.array_equal(coarse, names) else list(names))
    return Levels(codes, names.tolist())


def _occurring(codes: np.ndarray, names: Any) -> Levels:
    """Leave out the names that no row has. The first rows usually show that there are none."""
    codes = codes.astype(_code_dtype(len(names)), copy=False)
    for part in (codes[:50_000], codes):
        present = np.bincount(part, minlength=len(names)) > 0
        if present.all():
            return Levels(codes, list(names))
    kept = [names[i] for i in np.flatnonzero(present).tolist()]
    return Levels(renumbered(codes, np.cumsum(present) - 1), kept)


def _code_dtype(levels: int) -> type:
    return np.int16 if levels <= 2**15 else np.intp


def _sorted(codes: np.ndarray, names: list[Any]) -> Levels:
    try:
        order = sorted(range(len(names)), key=names.__getitem__)
    except TypeError:
        order = list(range(len(names)))
    return Levels(renumbered(codes, np.argsort(order)), [names[i] for i in order])
