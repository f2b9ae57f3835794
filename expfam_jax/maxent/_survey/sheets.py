"""A small table as people type or save it: its cells, and which column holds what."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from numbers import Real
from typing import Any

from expfam_jax._core.labels import index_of
from expfam_jax._tables.columns import is_missing
from expfam_jax._tables.spelling import Spellings, plain
from expfam_jax._tables.tables import Table, as_frame, some
from expfam_jax.maxent._survey.headers import Margin, Unit, is_unnamed, names_values
from expfam_jax.maxent._survey.totals import names_sum

Columns = dict[Any, list[Any]]
Pairs = list[tuple[Any, Any]]

LEVELS = ("level", "levels", "category", "label")
_NUMBER = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*%?\s*")


def columns_in(frame: Any, *, with_index: bool) -> Columns:
    """A small table as lists, without empty rows and columns. An index of labels comes first."""
    if isinstance(frame, Mapping):
        columns = {header: list(values) for header, values in frame.items()}
    elif (index := index_of(frame)) is None:
        columns = as_frame(frame).to_dict(as_series=False)
        if len(columns) == 1:
            columns = records_in(*columns.values()) or columns
    else:
        columns = {}
        if with_index or index.names != [None] or index.dtype.kind not in "iu":
            for i, axis in enumerate(index.names):
                columns[f"index {i}" if axis is None else axis] = index.get_level_values(i).tolist()
        columns |= {header: values.tolist() for header, values in frame.items()}
    filled = [not all(map(is_blank, row)) for row in zip(*columns.values(), strict=True)]
    return {
        header: list(itertools.compress(values, filled))
        for header, values in columns.items()
        if not all(map(is_blank, values))
    }


def records_in(value: Any) -> Columns | None:
    """The columns of a list of dicts, or of the structs that Arrow and Polars count into."""
    if str(getattr(value, "type", getattr(value, "dtype", ""))).lower().startswith("struct"):
        value = value.to_pylist() if hasattr(value, "to_pylist") else value.to_list()
    if not (isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value)):
        return None
    headers = dict.fromkeys(header for row in value for header in row)
    return {header: [row.get(header) for row in value] for header in headers}


def headers_in(name: str, frame: Any) -> list[Any]:
    """Without the empty columns that a spreadsheet leaves beside a table."""
    table = Table(frame, name)

    def is_filled(header: Any) -> bool:
        return not (isinstance(header, str) and is_unnamed(header) and table.missing(header).all())

    return list(filter(is_filled, table.names)) or table.names


@contextmanager
def naming_cause(name: str, frame: Any) -> Iterator[None]:
    """A title or an empty column is the cause of whatever goes wrong in reading the table."""
    try:
        yield
    except ValueError as error:
        columns = columns_in(frame, with_index=False)
        if cause := _title(columns):
            raise ValueError(f"`{name}` has {cause}") from None
        empty = [h for h in Table(frame, name).names if h not in columns and not is_unnamed(h)]
        if empty and len(columns) < 3:
            raise ValueError(f"The column {some(empty)} of `{name}` is empty. {error}") from None
        raise


def _title(columns: Columns) -> str | None:
    rows = list(zip(*columns.values(), strict=True))
    full = next((i for i, row in enumerate(rows) if not any(map(is_blank, row))), None)
    if full is None or len(columns) < 2 or not any(map(is_unnamed, columns)):
        return None
    words = [isinstance(cell, str) and not re.match(r"\W*\d", cell) for cell in rows[full]]
    first, *others = map(is_unnamed, columns)
    if not (all(words) or (not first and len(others) > 1 and all(others))):
        return None
    above = itertools.chain(itertools.filterfalse(is_unnamed, columns), *rows[:full])
    header = some(list(rows[full]))
    if title := [cell for cell in above if not is_blank(cell)]:
        cure = "Skip the lines above the header when reading the file"
        return f"the title {some(title)} above its header, {header}. {cure}."
    return f"its header, {header}, in a row of its own. Read the file with that as the header."


def value_column(name: str, columns: Columns, among: list[Any], for_levels: int) -> Any:
    """Going by the headers, then by which column holds numbers, then by position."""
    numeric = [h for h in among if all(is_blank(v) or _is_number(v) for v in columns[h])]
    counts = [h for h in among if names_values(h) and (h in numeric or not numeric)]
    last = among[-1:] if len(among) == for_levels + 1 else []
    for found in (
        counts,
        [] if counts else [h for h in among if plain(h) == "value"],
        numeric,
        last,
    ):
        if len(found) == 1 and len(among) > for_levels:
            return found[0]
    raise ValueError(
        f"`{name}` must have its levels and one column of values, but has the columns "
        f"{some(list(columns))}. Keep just one column of shares, percentages or counts."
    )


def level_columns(name: str, columns: Columns, among: list[Any], count: int) -> list[Any]:
    titled = [header for header in among if plain(header) in LEVELS]
    varying = [header for header in among if len(set(map(str, columns[header]))) > 1]
    for found in (among, titled, varying) if count else ([],):
        if len(found) == count:
            return found
    raise ValueError(
        f"`{name}` could have its levels in any of the columns {some(among)}. Drop the others."
    )


def as_margin(name: str, pairs: Pairs, unit: Unit | None) -> Margin:
    cells = []
    for key, given in pairs:
        level = key[0] if isinstance(key, tuple) and len(key) == 1 else key
        if is_blank(given) and names_sum(level):
            continue
        if isinstance(given, str) and "%" in given:
            unit = Unit.PERCENTAGES
        value = as_number(f"{name}[{level!r}]", given)
        if not any(map(is_missing, as_tuple(level))):
            cells.append((level, value))
        elif not (isinstance(value, Real) and value == 0):
            raise ValueError(
                f"`{name}` gives {given!r} to a missing level. Name the level or drop it. (pandas "
                "reads the text NA or None as missing, unless keep_default_na=False.)"
            )
    return Margin(as_dict(name, cells), unit)


def as_dict(name: str, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A table may repeat a label, of which a dict would keep only the last."""
    pairs = list(pairs)
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"`{name}` has {some(repeated)} more than once. Give each one entry.")
    return dict(pairs)


def as_number(name: str, value: Any) -> Any:
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value)):
        return float(match[1])
    if is_blank(value):
        raise ValueError(f"`{name}` must be finite, but it is missing. Fill it in, or write 0.")
    if isinstance(value, str):
        raise ValueError(
            f"`{name}` must be a number, but it is {value!r}. If it has a decimal comma or a "
            "separator of thousands, name that when reading the file."
        )
    return value


def as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_key(name: Any, known: Spellings) -> bool:
    return name in known or (isinstance(name, tuple) and all(part in known for part in name))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not getattr(value, "ndim", 0) and is_missing(value)


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_NUMBER.fullmatch(value))
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)
