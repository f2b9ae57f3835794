"""The layouts that margins come in, each turned into {column: {level: value}}."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from expfam_jax._rows.spelling import Spellings, plain
from expfam_jax._rows.tables import Table, as_frame, index_of, is_missing, is_name, is_table, some
from expfam_jax.maxent._survey.headers import Margin, Unit, is_unnamed, names_values, unit_of
from expfam_jax.maxent._survey.totals import is_sum, names_sum
from expfam_jax.maxent._targets import Sample

Columns = dict[Any, list[Any]]
Pairs = list[tuple[Any, Any]]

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
        with _naming_cause("targets", targets):
            return _from_table(table, targets, prior, known)
    if axes := list(getattr(getattr(targets, "index", None), "names", ())):
        if all(axis is not None and axis in known for axis in axes):
            return {_key(axes): targets}
        if len(axes) == 2:
            return _from_table(table, targets.to_frame(_header(targets)), prior, known)
    return targets


def split(name: str, frame: Any, by: Any) -> dict[Any, Columns]:
    """A table with a column for the groups of `by`, as the rest of it for each group."""
    columns = _columns(frame, with_index=False)
    headers, parts = Spellings(columns), list(by) if isinstance(by, tuple) else [by]
    if not all(is_name(part) and part in headers for part in parts):
        with _naming_cause(name, frame):
            raise ValueError(
                f"`{name}` must be a dict by group, or a table with the column that `by` names, "
                f"but it has the columns {some(list(columns))}."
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


def _header(series: Any) -> Any:
    return series.name if names_values(series.name) else "value"


@contextmanager
def _naming_cause(name: str, frame: Any) -> Iterator[None]:
    """A title or an empty column is the cause of whatever goes wrong in reading the table."""
    try:
        yield
    except ValueError as error:
        columns = _columns(frame, with_index=False)
        if cause := _title(columns):
            raise ValueError(f"`{name}` has {cause}") from None
        empty = [h for h in Table(frame, name).names if h not in columns and not is_unnamed(h)]
        if empty and len(columns) < 3:
            raise ValueError(f"The column {some(empty)} of `{name}` is empty. {error}") from None
        raise


def _title(columns: Columns) -> str | None:
    rows = list(zip(*columns.values(), strict=True))
    full = next((i for i, row in enumerate(rows) if not any(map(_is_blank, row))), None)
    if full is None or len(columns) < 2 or not any(map(is_unnamed, columns)):
        return None
    words = [isinstance(cell, str) and not re.match(r"\W*\d", cell) for cell in rows[full]]
    first, *others = map(is_unnamed, columns)
    if not (all(words) or (not first and len(others) > 1 and all(others))):
        return None
    above = itertools.chain(itertools.filterfalse(is_unnamed, columns), *rows[:full])
    header = some(list(rows[full]))
    if title := [cell for cell in above if not _is_blank(cell)]:
        cure = "Skip the lines above the header when reading the file"
        return f"the title {some(title)} above its header, {header}. {cure}."
    return f"its header, {header}, in a row of its own. Read the file with that as the header."


def _key(names: list[Any]) -> Any:
    return names[0] if len(names) == 1 else tuple(names)


def _from_table(table: Table, frame: Any, prior: Any, known: Spellings) -> Any:
    headers = _headers("targets", frame)
    if all(h in table.names or (is_name(prior) and h == prior) for h in headers):
        _refuse_counts_as_rows(table, frame, headers, prior)
        _refuse_unused_weights(frame, prior)
        return Sample(frame, columns=[h for h in headers if not (is_name(prior) and h == prior)])
    columns = _columns(frame, with_index=False)
    named, rest = [h for h in columns if h in known], [h for h in columns if h not in known]
    across = _across(frame)
    if named and across and all(axis is not None and axis in known for axis in across):
        # The headers are levels, even one that is spelt like a column.
        return {_key(([h for h in named if h not in headers] or named[:1]) + across): frame}
    if named and len(rest) == 1 and names_values(rest[0]):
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


def _refuse_counts_as_rows(table: Table, frame: Any, headers: list[Any], prior: Any) -> None:
    """Counts may bear the name of a column of the data, as sums of its weights do."""
    other = Table(frame, "targets")
    axes = [axis for axis in getattr(index_of(frame), "names", ()) if axis in table.names]
    numeric = [name for name in headers if other.is_numeric(name)]
    for value in numeric:
        factors = [name for name in headers if name != value]
        counts = names_values(value) or (is_name(prior) and value == prior)
        if not factors:
            is_margin, factors = counts and bool(axes), axes
        elif len(numeric) == 1:
            counts = counts or other.numbers(value).min() > table.numbers(value).max()
            is_margin = counts and len(other.levels(tuple(factors)).names) == other.rows
        else:  # numbers are levels only if they are all that the data have, once each
            counts = counts and other.rows < table.rows
            is_margin = counts and len(cells := other.levels(tuple(factors)).names) == other.rows
            is_margin = is_margin and set(table.levels(tuple(factors)).names) <= set(cells)
        if is_margin:
            raise ValueError(
                f"`targets` could be rows like the data's, or a margin with its counts in "
                f"{value!r}. Pass maxent.Sample(table) or {{{_key(factors)!r}: table}}."
            )


def _refuse_unused_weights(frame: Any, prior: Any) -> None:
    other = Table(frame, "targets")
    if is_name(prior) and prior in other.names and np.ptp(other.numbers(prior)) > 0:
        raise ValueError(
            f"`targets` has weights of its own in {prior!r}. To use them, pass "
            f"maxent.Sample(table, weights={prior!r}). To count its rows alike, drop that column."
        )


def _from_long(
    table: Table, variables: list[Any], columns: Columns, known: Spellings
) -> dict[Any, Any]:
    value = _value_column("targets", columns, list(columns), 1)
    others = [header for header in columns if header != value]
    stated = [header for header in others if len(others) > 1 and _holds_units(header, columns)]
    (level,) = _level_columns("targets", columns, [h for h in others if h not in stated[:1]], 1)
    labels = columns[stated[0]] if stated else [None] * len(variables)
    groups: dict[Any, Pairs] = {}
    units: dict[Any, Unit] = {}
    variable, rows = None, list(zip(variables, columns[level], columns[value], labels, strict=True))
    for i, (own, *pair, label) in enumerate(rows):
        if groups and _is_total(own, pair, groups, known, last=i == len(rows) - 1):
            continue
        # A spreadsheet often names a variable only in its first row.
        variable = variable if _is_blank(own) else known.own(own)
        if variable is None:
            raise ValueError(
                f"`targets` names no variable in its first row, {some(pair)}. Name it, or drop "
                "the row if it holds only units or notes."
            )
        groups.setdefault(variable, []).append((pair[0], pair[1]))
        if (unit := unit_of(label)) and units.setdefault(variable, unit) != unit:
            raise ValueError(f"`targets` gives {variable!r} in more than one unit. Convert to one.")
    targets = dict[Any, Any]()
    for key, pairs in groups.items():
        name = f"targets[{key!r}]"
        if len(pairs) == 1 and _is_blank(pairs[0][0]) and table.is_numeric(key):
            targets[key] = _number(name, pairs[0][1])
        else:
            targets[key] = _cleaned(name, pairs, units.get(key) or unit_of(value))
    return targets


def _holds_units(header: Any, columns: Columns) -> bool:
    labels = [label for label in columns[header] if not _is_blank(label) and plain(label) != "mean"]
    is_unit = (isinstance(x, str) and len(x.split()) == 1 and unit_of(x) for x in labels)
    return plain(header) not in _LEVELS and all(is_unit)


def _is_total(
    variable: Any,
    pair: list[Any],
    groups: dict[Any, Pairs],
    known: Spellings,
    *,
    last: bool,
) -> bool:
    """Whether a long table's row only sums those above it: all of them, or one variable's."""
    level, given = pair
    named = not _is_blank(variable)
    if named and (_is_key(variable, known) or not names_sum(variable, known)):
        return False
    if not named and not (last and (_is_blank(level) or names_sum(level))):
        return False
    if _is_blank(given):
        return named
    total = _number(f"targets[{variable if named else level!r}]", given)
    each = [[_number(f"targets[{k!r}][{c!r}]", v) for c, v in own] for k, own in groups.items()]
    if not all(isinstance(v, Real | Decimal) for v in itertools.chain([total], *each)):
        return False
    everything = list(map(float, itertools.chain(*each)))
    if is_sum(float(total), everything):
        return named or len(each) > 1
    if named and not any(is_sum(float(total), list(map(float, own))) for own in each):
        raise ValueError(
            f"`targets` has a row {variable!r} of {total:.12g}, which is the sum neither of the "
            f"rows above it, {math.fsum(everything):.12g}, nor of one variable's. Correct or drop "
            "it. If it is the size of the population, pass it as `population`."
        )
    return named


def by_level(name: str, margin: Any, parts: list[Any], levels: list[Spellings]) -> Margin:
    """One margin as {level: value}. It crosses the columns `parts`, which have `levels`."""
    margin = _records(margin) or margin
    if isinstance(margin, Mapping) and not any(map(_is_column, margin.values())):
        pairs, unit = _flattened(margin, len(parts)), getattr(margin, "unit", None)
    elif is_table(margin):
        with _naming_cause(name, margin):
            return _cleaned(name, *_from_frame(name, margin, parts, levels))
    else:
        pairs, header = list(margin.items()), getattr(margin, "name", None)
        unit = None if header in Spellings(parts) else unit_of(header)
        axes = list(getattr(index_of(margin), "names", ()))
        if len(axes) == len(parts) > 1:
            pairs = _oriented(name, pairs, axes, parts, levels, ordered=True)
    return _cleaned(name, pairs, unit)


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


def _from_frame(
    name: str, frame: Any, parts: list[Any], levels: list[Spellings]
) -> tuple[Pairs, Unit | None]:
    def is_level(header: Any) -> bool:
        return all(any(label in known for known in levels) for label in _as_tuple(header))

    headers = _headers(name, frame)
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
            return _oriented(name, pairs, down + across, parts, levels, ordered=False), None
    one_row = all(len(values) == 1 for values in columns.values())
    if not crossed and one_row and all(map(is_level, columns)):
        return [(header, values[0]) for header, values in columns.items()], None
    others = [header for header in columns if header not in named]
    value = _value_column(name, columns, others, len(parts) - len(named))
    others = _level_columns(
        name, columns, [h for h in others if h != value], len(parts) - len(named)
    )
    axes = [header for header in columns if header in named or header in others]
    keys = zip(*(columns[header] for header in axes), strict=True)
    pairs = list(zip(keys, columns[value], strict=True))
    return _oriented(name, pairs, axes, parts, levels, ordered=True), unit_of(value)


def _value_column(name: str, columns: Columns, among: list[Any], for_levels: int) -> Any:
    """Going by the headers, then by which column holds numbers, then by position."""
    numeric = [h for h in among if all(_is_blank(v) or _is_number(v) for v in columns[h])]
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


def _headers(name: str, frame: Any) -> list[Any]:
    """Without the empty columns that a spreadsheet leaves beside a table."""
    table = Table(frame, name)

    def is_filled(header: Any) -> bool:
        return not (isinstance(header, str) and is_unnamed(header) and table.missing(header).all())

    return list(filter(is_filled, table.names)) or table.names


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


def _cleaned(name: str, pairs: Pairs, unit: Unit | None) -> Margin:
    cells = []
    for key, given in pairs:
        level = key[0] if isinstance(key, tuple) and len(key) == 1 else key
        if _is_blank(given) and names_sum(level):
            continue
        if isinstance(given, str) and "%" in given:
            unit = Unit.PERCENTAGES
        value = _number(f"{name}[{level!r}]", given)
        if not any(map(is_missing, _as_tuple(level))):
            cells.append((level, value))
        elif not (isinstance(value, Real) and value == 0):
            raise ValueError(
                f"`{name}` gives {given!r} to a missing level. Name the level or drop it. (pandas "
                "reads the text NA or None as missing, unless keep_default_na=False.)"
            )
    return Margin(as_dict(name, cells), unit)
