"""The layouts that margins come in, each turned into {column: {level: value}}."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from expfam_jax._rows.spelling import Spellings, plain
from expfam_jax._rows.tables import Table, as_frame, index_of, is_missing, is_name, is_table, some
from expfam_jax.maxent._targets import Sample

Columns = dict[Any, list[Any]]
Pairs = list[tuple[Any, Any]]

_COUNTS = re.compile(
    r"%|(?<![a-z])(n|len|size|counts?|freq|frequency|shares?|prop|proportion|pct|percent"
    r"|percentage|pop|population|total|target)(?![a-z])"
)
_LEVELS = ("level", "levels", "category", "label")
_NUMBER = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*%?\s*")


def as_dict(name: str, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A table may repeat a label, of which a dict would keep only the last."""
    pairs = list(pairs)
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"`{name}` has {some(repeated)} more than once. Give each one entry.")
    return dict(pairs)


def is_labelled(value: Any) -> bool:
    return hasattr(value, "items") or is_table(value) or _records(value) is not None


def by_column(table: Table, targets: Any, prior: Any) -> Any:
    """Labelled targets as a dict by column, or as a `Sample` if they are rows like the data's."""
    known = Spellings(table.names)
    targets = _records(targets) or targets
    if isinstance(targets, Mapping):
        columns = all(_is_column(v) and not _records(v) for v in targets.values())
        if not columns or all(key in known for key in targets):
            return targets
    if is_table(targets):
        return _from_table(table, targets, prior, known)
    if axes := list(getattr(getattr(targets, "index", None), "names", ())):
        if all(axis is not None and axis in known for axis in axes):
            return {_key(axes): targets}
        if len(axes) == 2:
            return _from_table(table, targets.to_frame("value"), prior, known)
    return targets


def split(name: str, frame: Any, by: Any) -> dict[Any, Columns]:
    """A table with a column for the groups of `by`, as the rest of it for each group."""
    columns = _columns(frame, with_index=False)
    headers, parts = Spellings(columns), list(by) if isinstance(by, tuple) else [by]
    if not all(is_name(part) and part in headers for part in parts):
        raise ValueError(
            f"`{name}` must be a dict by group, or a table with the column that `by` names, but it "
            f"has the columns {some(list(columns))}."
        )
    labels = zip(*(columns.pop(headers.own(part)) for part in parts), strict=True)
    groups: dict[Any, Any] = {}
    group: list[Any] = []
    for row, label in enumerate(labels):
        # A spreadsheet often names a group only in its first row.
        group = [group[i] if group and _is_blank(v) else v for i, v in enumerate(label)]
        own = groups.setdefault(_key(group), {header: [] for header in columns})
        for header, values in columns.items():
            own[header].append(values[row])
    return groups


def _key(names: list[Any]) -> Any:
    return names[0] if len(names) == 1 else tuple(names)


def _from_table(table: Table, frame: Any, prior: Any, known: Spellings) -> Any:
    headers = Table(frame, "targets").names
    if all(h in table.names or (is_name(prior) and h == prior) for h in headers):
        _refuse_counts_as_rows(table, frame, prior)
        return Sample(frame)
    columns = _columns(frame, with_index=False)
    named, rest = [h for h in columns if h in known], [h for h in columns if h not in known]
    across = _across(frame)
    if named and across and all(axis is not None and axis in known for axis in across):
        # The headers are levels, even one that is spelt like a column.
        return {_key(([h for h in named if h not in headers] or named[:1]) + across): frame}
    if named and len(rest) == 1 and _names_counts(rest[0]):
        return {_key(named): frame}
    hits = {
        header: sum(isinstance(v, str | tuple) and _is_key(v, known) for v in values)
        for header, values in columns.items()
    }
    if len(columns) == 2 and max(hits.values()) == len(next(iter(columns.values()))):
        columns[None] = [None] * max(hits.values())  # only means, whose levels are all blank
    if len(columns) > 2 and max(hits.values()) > 0:
        variables = columns.pop(max(hits, key=hits.__getitem__))
        return _from_long(table, variables, columns, known)
    if named:
        raise ValueError(
            f"`targets` has the columns {some(rest)}, which `data` lacks. If it holds rows like "
            "the data's, drop those. If it holds a margin, pass {column: table}."
        )
    raise ValueError(
        f"`targets` has the columns {some(list(columns))}. None is a column of `data`, and it is "
        "no long table (variable, level, value) whose variables are columns of `data`, which has "
        f"{some(table.names)}. If it was read from a file, check the header row and the separator."
    )


def _is_key(name: Any, known: Spellings) -> bool:
    return name in known or (isinstance(name, tuple) and all(part in known for part in name))


def _refuse_counts_as_rows(table: Table, frame: Any, prior: Any) -> None:
    """Counts may bear the name of a column of the data, as sums of its weights do."""
    other = Table(frame, "targets")
    numeric = [name for name in other.names if other.is_numeric(name)]
    factors = [name for name in other.names if name not in numeric]
    if len(numeric) != 1 or not factors:
        return
    counts = _names_counts(numeric[0]) or (is_name(prior) and numeric[0] == prior)
    counts = counts or other.numbers(numeric[0]).min() > table.numbers(numeric[0]).max()
    if counts and len(other.levels(tuple(factors)).names) == other.rows:
        raise ValueError(
            f"`targets` could be rows like the data's, or a margin with its counts in "
            f"{numeric[0]!r}. Pass maxent.Sample(table) or {{{_key(factors)!r}: table}}."
        )


def _from_long(
    table: Table, variables: list[Any], columns: Columns, known: Spellings
) -> dict[Any, Any]:
    value = _value_column("targets", columns, list(columns), 1)
    (level,) = _level_columns("targets", columns, [h for h in columns if h != value], 1)
    groups: dict[Any, Pairs] = {}
    variable = None
    for own, *pair in zip(variables, columns[level], columns[value], strict=True):
        # A spreadsheet often names a variable only in its first row.
        variable = variable if _is_blank(own) else known.own(own)
        if variable is None:
            raise ValueError(f"`targets` names no variable for its first level, {pair[0]!r}.")
        groups.setdefault(variable, []).append((pair[0], pair[1]))
    targets = dict[Any, Any]()
    for key, pairs in groups.items():
        name = f"targets[{key!r}]"
        if len(pairs) == 1 and _is_blank(pairs[0][0]) and table.is_numeric(key):
            targets[key] = _number(name, pairs[0][1])
        else:
            targets[key] = _cleaned(name, pairs)
    return targets


def by_level(name: str, margin: Any, parts: list[Any], levels: list[Spellings]) -> dict[Any, Any]:
    """One margin as {level: value}. It crosses the columns `parts`, which have `levels`."""
    margin = _records(margin) or margin
    if isinstance(margin, Mapping) and not any(map(_is_column, margin.values())):
        pairs = _flattened(margin, len(parts))
    elif is_table(margin):
        pairs = _from_frame(name, margin, parts, levels)
    else:
        pairs = list(margin.items())
        axes = list(getattr(getattr(margin, "index", None), "names", ()))
        if len(axes) == len(parts) > 1:
            pairs = _oriented(name, pairs, axes, parts, levels, ordered=True)
    if len(parts) == 1:
        pairs = [(k[0] if isinstance(k, tuple) and len(k) == 1 else k, v) for k, v in pairs]
    return _cleaned(name, pairs)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _flattened(margin: Any, depth: int) -> Pairs:
    """A dict of dicts crosses columns from the outside in."""
    if depth == 1 or not all(hasattr(inner, "items") for inner in margin.values()):
        return list(margin.items())
    return [
        ((outer, *_as_tuple(key)), value)
        for outer, inner in margin.items()
        for key, value in _flattened(dict(inner.items()), depth - 1)
    ]


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _from_frame(name: str, frame: Any, parts: list[Any], levels: list[Spellings]) -> Pairs:
    def is_level(header: Any) -> bool:
        return all(any(label in known for known in levels) for label in _as_tuple(header))

    headers = Table(frame, name).names
    crossed, wanted = len(parts) > 1, Spellings(parts)
    columns = _columns(frame, with_index=len(headers) == 1 or (crossed and is_level(headers[0])))
    named = [header for header in columns if header in wanted]
    if crossed and len(named) < len(parts):
        across = _across(frame) or [None]
        down = list(columns)[: len(parts) - len(across)]
        if any(is_level(header) for header in columns if header not in down):
            rows = list(zip(*(columns.pop(header) for header in down), strict=True))
            pairs = [
                ((*row, *_as_tuple(header)), value)
                for header, values in columns.items()
                for row, value in zip(rows, values, strict=True)
                if not _is_blank(value)
            ]
            return _oriented(name, pairs, down + across, parts, levels, ordered=False)
    one_row = all(len(values) == 1 for values in columns.values())
    if not crossed and one_row and all(map(is_level, columns)):
        return [(header, values[0]) for header, values in columns.items()]
    others = [header for header in columns if header not in named]
    value = _value_column(name, columns, others, len(parts) - len(named))
    others = _level_columns(
        name, columns, [h for h in others if h != value], len(parts) - len(named)
    )
    axes = [header for header in columns if header in named or header in others]
    keys = zip(*(columns[header] for header in axes), strict=True)
    pairs = list(zip(keys, columns[value], strict=True))
    return _oriented(name, pairs, axes, parts, levels, ordered=True)


def _names_counts(header: Any) -> bool:
    return bool(_COUNTS.search(str(header).casefold()))


def _value_column(name: str, columns: Columns, among: list[Any], for_levels: int) -> Any:
    """Going by the headers, then by which column holds numbers, then by position."""
    numeric = [h for h in among if all(_is_blank(v) or _is_number(v) for v in columns[h])]
    counts = [h for h in among if _names_counts(h) and (h in numeric or not numeric)]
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


def _level_columns(name: str, columns: Columns, among: list[Any], count: int) -> list[Any]:
    titled = [header for header in among if plain(header) in _LEVELS]
    varying = [header for header in among if len(set(map(str, columns[header]))) > 1]
    for found in (among, titled, varying) if count else ([],):
        if len(found) == count:
            return found
    raise ValueError(
        f"`{name}` could have its levels in any of the columns {some(among)}. Drop the others."
    )


def _oriented(
    name: str,
    pairs: Pairs,
    axes: list[Any],
    parts: list[Any],
    levels: list[Spellings],
    *,
    ordered: bool,
) -> Pairs:
    """Put each key in the order of `parts`: by the axes' names, or else by their levels.

    Where neither tells, keys that are `ordered` stay as they are.
    """
    wanted = Spellings(parts)
    titles = [wanted.own(axis) if axis is not None and axis in wanted else None for axis in axes]
    labels = [{key[i] for key, _ in pairs} for i in range(len(axes))]
    fits = {
        order: sum(label in levels[j] for j, i in enumerate(order) for label in labels[i])
        for order in itertools.permutations(range(len(axes)))
        if all(titles[i] is None or titles[i] == parts[j] for j, i in enumerate(order))
    }
    best = [order for order, fit in fits.items() if fit == max(fits.values())]
    if not best or (len(best) > 1 and not ordered):
        raise ValueError(
            f"`{name}` could have any of {some(parts)} along its rows, since they have the same "
            "levels. Name its index, or its first column, after the one that it holds."
        )
    return [(tuple(key[i] for i in best[0]), value) for key, value in pairs]


def _records(value: Any) -> Columns | None:
    """The columns of a list of dicts, or of the structs that Arrow and Polars count into."""
    if str(getattr(value, "type", getattr(value, "dtype", ""))).lower().startswith("struct"):
        value = value.to_pylist() if hasattr(value, "to_pylist") else value.to_list()
    if not (isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value)):
        return None
    headers = dict.fromkeys(header for row in value for header in row)
    return {header: [row.get(header) for row in value] for header in headers}


def _across(frame: Any) -> list[Any]:
    """The names that pandas gives to the axis of a table's headers."""
    return list(getattr(getattr(frame, "columns", None), "names", ()))


def _columns(frame: Any, *, with_index: bool) -> Columns:
    """A small table as lists, without empty rows and columns. An index of labels comes first."""
    if isinstance(frame, Mapping):
        columns = {header: list(values) for header, values in frame.items()}
    elif (index := index_of(frame)) is None:
        columns = as_frame(frame).to_dict(as_series=False)
        if len(columns) == 1:
            columns = _records(*columns.values()) or columns
    else:
        columns = {}
        if with_index or index.names != [None] or index.dtype.kind not in "iu":
            for i, axis in enumerate(index.names):
                columns[f"index {i}" if axis is None else axis] = index.get_level_values(i).tolist()
        columns |= {header: values.tolist() for header, values in frame.items()}
    filled = [not all(map(_is_blank, row)) for row in zip(*columns.values(), strict=True)]
    return {
        header: list(itertools.compress(values, filled))
        for header, values in columns.items()
        if not all(map(_is_blank, values))
    }


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not getattr(value, "ndim", 0) and is_missing(value)


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_NUMBER.fullmatch(value))
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _number(name: str, value: Any) -> Any:
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value)):
        return float(match[1])
    if _is_blank(value):
        raise ValueError(f"`{name}` must be finite, but it is missing. Fill it in, or write 0.")
    if isinstance(value, str):
        raise ValueError(
            f"`{name}` must be a number, but it is {value!r}. If it has a decimal comma or a "
            "separator of thousands, name that when reading the file."
        )
    return value


def _cleaned(name: str, pairs: Pairs) -> dict[Any, Any]:
    cells = []
    for level, given in pairs:
        value = _number(f"{name}[{level!r}]", given)
        if not any(map(is_missing, _as_tuple(level))):
            cells.append((level, value))
        elif not (isinstance(value, Real) and value == 0):
            raise ValueError(
                f"`{name}` gives {given!r} to a missing level. Name the level or drop it. (pandas "
                "reads the text NA or None as missing, unless keep_default_na=False.)"
            )
    return as_dict(name, cells)
