"""The layouts that margins come in, each turned into {column: {level: value}}."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from expfam_jax._core.labels import index_of
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Table, is_name, is_table, some
from expfam_jax.maxent._survey.headers import Margin, Unit, names_values, unit_of
from expfam_jax.maxent._survey.long import from_long
from expfam_jax.maxent._survey.sheets import (
    Columns,
    Pairs,
    as_margin,
    as_tuple,
    columns_in,
    headers_in,
    is_blank,
    is_key,
    level_columns,
    naming_cause,
    records_in,
    value_column,
)
from expfam_jax.maxent._targets import Sample


def is_labelled(value: Any) -> bool:
    return hasattr(value, "items") or is_table(value) or records_in(value) is not None


def by_column(table: Table, targets: Any, prior: Any) -> Any:
    """Labelled targets as a dict by column, or as a `Sample` if they are rows like the data's."""
    known = Spellings(table.names)
    targets = records_in(targets) or targets
    if isinstance(targets, Mapping):
        columns = all(_is_column(v) and not records_in(v) for v in targets.values())
        if not columns or all(key in known for key in targets):
            return targets
    if is_table(targets):
        with naming_cause("targets", targets):
            return _from_table(table, targets, prior, known)
    if axes := list(getattr(getattr(targets, "index", None), "names", ())):
        if all(axis is not None and axis in known for axis in axes):
            return {_key(axes): targets}
        if len(axes) == 2:
            return _from_table(table, targets.to_frame(_header(targets)), prior, known)
    return targets


def split(name: str, frame: Any, by: Any) -> dict[Any, Columns]:
    """A table with a column for the groups of `by`, as the rest of it for each group."""
    columns = columns_in(frame, with_index=False)
    headers, parts = Spellings(columns), list(by) if isinstance(by, tuple) else [by]
    if not all(is_name(part) and part in headers for part in parts):
        with naming_cause(name, frame):
            raise ValueError(
                f"`{name}` must be a dict by group, or a table with the column that `by` names, "
                f"but it has the columns {some(list(columns))}."
            )
    labels = zip(*(columns.pop(headers.own(part)) for part in parts), strict=True)
    groups: dict[Any, Any] = {}
    group: list[Any] = []
    for row, label in enumerate(labels):
        # A spreadsheet often names a group only in its first row.
        group = [group[i] if group and is_blank(v) else v for i, v in enumerate(label)]
        own = groups.setdefault(_key(group), {header: [] for header in columns})
        for header, values in columns.items():
            own[header].append(values[row])
    return groups


def _header(series: Any) -> Any:
    return series.name if names_values(series.name) else "value"


def _key(names: list[Any]) -> Any:
    return names[0] if len(names) == 1 else tuple(names)


def _from_table(table: Table, frame: Any, prior: Any, known: Spellings) -> Any:
    headers = headers_in("targets", frame)
    if all(h in table.names or (is_name(prior) and h == prior) for h in headers):
        _refuse_counts_as_rows(table, frame, headers, prior)
        _refuse_unused_weights(frame, prior)
        return Sample(frame, columns=[h for h in headers if not (is_name(prior) and h == prior)])
    columns = columns_in(frame, with_index=False)
    named, rest = [h for h in columns if h in known], [h for h in columns if h not in known]
    across = _across(frame)
    if named and across and all(axis is not None and axis in known for axis in across):
        # The headers are levels, even one that is spelt like a column.
        return {_key(([h for h in named if h not in headers] or named[:1]) + across): frame}
    if named and len(rest) == 1 and names_values(rest[0]):
        return {_key(named): frame}
    hits = {
        header: sum(isinstance(v, str | tuple) and is_key(v, known) for v in values)
        for header, values in columns.items()
    }
    if len(columns) == 2 and max(hits.values()) == len(next(iter(columns.values()))):
        columns[None] = [None] * max(hits.values())  # only means, whose levels are all blank
    if len(columns) > 2 and max(hits.values()) > 0:
        variables = columns.pop(max(hits, key=hits.__getitem__))
        return from_long(table, variables, columns, known)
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


def by_level(name: str, margin: Any, parts: list[Any], levels: list[Spellings]) -> Margin:
    """One margin as {level: value}. It crosses the columns `parts`, which have `levels`."""
    margin = records_in(margin) or margin
    if isinstance(margin, Mapping) and not any(map(_is_column, margin.values())):
        pairs, unit = _flattened(margin, len(parts)), getattr(margin, "unit", None)
    elif is_table(margin):
        with naming_cause(name, margin):
            return as_margin(name, *_from_frame(name, margin, parts, levels))
    else:
        pairs, header = list(margin.items()), getattr(margin, "name", None)
        unit = None if header in Spellings(parts) else unit_of(header)
        axes = list(getattr(index_of(margin), "names", ()))
        if len(axes) == len(parts) > 1:
            pairs = _oriented(name, pairs, axes, parts, levels, ordered=True)
    return as_margin(name, pairs, unit)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _flattened(margin: Any, depth: int) -> Pairs:
    """A dict of dicts crosses columns from the outside in."""
    if depth == 1 or not all(hasattr(inner, "items") for inner in margin.values()):
        return list(margin.items())
    return [
        ((outer, *as_tuple(key)), value)
        for outer, inner in margin.items()
        for key, value in _flattened(dict(inner.items()), depth - 1)
    ]


def _from_frame(
    name: str, frame: Any, parts: list[Any], levels: list[Spellings]
) -> tuple[Pairs, Unit | None]:
    def is_level(header: Any) -> bool:
        return all(any(label in known for known in levels) for label in as_tuple(header))

    headers = headers_in(name, frame)
    crossed, wanted = len(parts) > 1, Spellings(parts)
    columns = columns_in(frame, with_index=len(headers) == 1 or (crossed and is_level(headers[0])))
    named = [header for header in columns if header in wanted]
    if crossed and len(named) < len(parts):
        across = _across(frame) or [None]
        down = list(columns)[: len(parts) - len(across)]
        if any(is_level(header) for header in columns if header not in down):
            rows = list(zip(*(columns.pop(header) for header in down), strict=True))
            pairs = [
                ((*row, *as_tuple(header)), value)
                for header, values in columns.items()
                for row, value in zip(rows, values, strict=True)
                if not is_blank(value)
            ]
            return _oriented(name, pairs, down + across, parts, levels, ordered=False), None
    one_row = all(len(values) == 1 for values in columns.values())
    if not crossed and one_row and all(map(is_level, columns)):
        return [(header, values[0]) for header, values in columns.items()], None
    others = [header for header in columns if header not in named]
    value = value_column(name, columns, others, len(parts) - len(named))
    others = level_columns(
        name, columns, [h for h in others if h != value], len(parts) - len(named)
    )
    axes = [header for header in columns if header in named or header in others]
    keys = zip(*(columns[header] for header in axes), strict=True)
    pairs = list(zip(keys, columns[value], strict=True))
    return _oriented(name, pairs, axes, parts, levels, ordered=True), unit_of(value)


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


def _across(frame: Any) -> list[Any]:
    """The names that pandas gives to the axis of a table's headers."""
    return list(getattr(getattr(frame, "columns", None), "names", ()))
