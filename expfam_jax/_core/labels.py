"""The labels of tables and Series. Columns are matched by name; rows must agree in their index.

An array has no labels, and goes by position.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

Labels = tuple[Hashable, ...] | None

_BY_POSITION = "or pass `.to_numpy()` to go by position."


def columns_of(table: Any) -> Labels:
    """The column names of a pandas, Polars or Arrow table."""
    kind = type(table)  # a table's own attributes include its columns
    for attribute in ("column_names", "columns"):
        if hasattr(kind, attribute):
            return tuple(getattr(table, attribute))
    return None


def labels_of(value: Any) -> Labels:
    """The labels of the last axis: a table's columns, or the index of a Series."""
    columns, index = columns_of(value), index_of(value)
    return columns if columns is not None or index is None else tuple(index.tolist())


def rows_of(table: Any) -> Labels:
    """The index of a pandas table."""
    index = None if columns_of(table) is None else index_of(table)
    return None if index is None else tuple(index.tolist())


def by_name(name: str, value: Any, wanted: Labels) -> Any:
    """`value`, with its last axis in the order of `wanted`."""
    given = None if wanted is None else labels_of(value)
    if given is None or wanted is None or _agree(given, wanted):
        return value
    position = {label: i for i, label in enumerate(given)}
    if len(position) != len(given) or len(given) != len(wanted) or set(position) != set(wanted):
        raise ValueError(
            f"`{name}` must have the {'labels' if columns_of(value) is None else 'columns'} "
            f"{_shown(wanted)}, each once and in any order, but has {_shown(given)}. Select or "
            f"rename them, {_BY_POSITION}"
        )
    return np.asarray(value)[..., [position[label] for label in wanted]]


def columns_by_name(name: str, points: Any, wanted: Labels) -> Any:
    """`by_name` for rows of points, where the index of a Series names rows and not features."""
    return points if columns_of(points) is None else by_name(name, points, wanted)


def common_labels(*named: tuple[str, Labels]) -> Labels:
    """The labels that several arguments give to one axis, which must be the same, in order."""
    known = [(name, labels) for name, labels in named if labels is not None]
    known.sort(key=lambda pair: _is_numbering(pair[1]))
    for name, labels in known[1:]:
        first, wanted = known[0]
        if len(labels) == len(wanted) > 1 and not _agree(labels, wanted):
            raise ValueError(
                f"`{name}` is labelled {_shown(labels)}, but `{first}` is labelled "
                f"{_shown(wanted)}. Give both the same labels in one order, {_BY_POSITION}"
            )
    return known[0][1] if known else None


def require_same_rows(*, renumbered: bool = False, **arguments: Any) -> None:
    """Refuse pandas arguments that are paired row by row, but differ in their index.

    With `renumbered`, an index 0, 1, 2, ... may go with any but a shuffle of itself.
    """
    found = [(n, i) for n, value in arguments.items() if (i := index_of(value)) is not None]
    for at, (name, index) in enumerate(found):
        for first, wanted in found[:at]:
            if len(index) != len(wanted) or index.equals(wanted):
                continue
            shuffled = set(index) == set(wanted)
            if renumbered and not shuffled and any(map(_is_numbering, (index, wanted))):
                continue
            fault = "the index of `{}` in another order" if shuffled else "another index than `{}`"
            raise ValueError(
                f"`{name}` has {fault.format(first)}, so their rows do not pair up. Use "
                f"`{name}.loc[{first}.index]`, {_BY_POSITION}"
            )


def index_of(value: Any) -> Any:
    """The index of a pandas table or Series, or else None."""
    return value.index if hasattr(type(value), "iloc") else None


def _is_numbering(labels: Any) -> bool:
    return tuple(labels) == tuple(range(len(labels)))


def _agree(a: tuple[Hashable, ...], b: tuple[Hashable, ...]) -> bool:
    """pandas numbers an axis that has no names, and that contradicts no names."""
    return a == b or ((_is_numbering(a) or _is_numbering(b)) and set(a).isdisjoint(b))


def _shown(labels: tuple[Hashable, ...]) -> str:
    return f"[{', '.join(map(repr, labels[:8]))}{', ...' * (len(labels) > 8)}]"
