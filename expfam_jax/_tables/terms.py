"""Terms: the recipe that turns a table's columns into features, for these rows or new ones."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._rows.sources import Coded, Columns, Factor, Joined, Product, Source
from expfam_jax._tables.levels import renumbered
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Levels, Table, near_match, some


class Term(NamedTuple):
    """The product of some numeric columns, once for each level of `factor` if there is one."""

    name: Any
    numeric: tuple[Any, ...] = ()
    factor: Any = None
    levels: tuple[Any, ...] = ()
    origins: tuple[float, ...] = ()
    """What is subtracted from each numeric column first, if anything."""

    @property
    def labels(self) -> list[str]:
        if self.factor is None:
            return [str(self.name)]
        names = self.factor if isinstance(self.factor, tuple) else (self.factor,)
        cells = self.levels if len(names) > 1 else [(level,) for level in self.levels]
        return [
            "*".join(
                [*(f"{n}={v}" for n, v in zip(names, cell, strict=True)), *map(str, self.numeric)]
            )
            for cell in cells
        ]


def features_of(
    table: Table, terms: Sequence[Term], known: dict[Any, Levels] | None = None
) -> Source:
    """`known` holds factors that have been read already."""
    needed = dict.fromkeys(name for term in terms for name in term.numeric)
    numbers = {name: table.numbers(name) for name in needed}
    dense, factors, is_dense = list[Any](), [], []
    for term in terms:
        columns = [numbers[name] for name in term.numeric]
        values: Any = columns[0] if columns else None
        if len(columns) > 1 or term.origins:
            values = Product(columns, term.origins)
        if term.factor is None:
            dense.append(values)
        else:
            found = (known or {}).get(term.factor) or table.levels(term.factor)
            factors.append(Factor(_recode(found, term, table), len(term.levels), values))
        is_dense += [True] if term.factor is None else [False] * len(term.levels)
    return _joined(Columns(dense, table.rows), factors, np.array(is_dense))


def without_factor(source: Any, start: int) -> tuple[Source, np.ndarray]:
    """Some `features_of` less the factor whose first column is at `start`, and its codes."""
    if isinstance(source, Coded):
        source = Joined(Columns([], source.shape[0]), source, np.zeros(source.shape[1], bool))
    factors = list(source.coded.factors)
    starts = list(accumulate((factor.levels for factor in factors), initial=0))
    codes, levels, _ = factors.pop(starts.index(np.count_nonzero(~source.is_dense[:start])))
    is_dense = np.delete(source.is_dense, slice(start, start + levels))
    return _joined(source.dense, factors, is_dense), codes


def _joined(dense: Source, factors: list[Factor], is_dense: np.ndarray) -> Source:
    if not factors:
        return dense
    return Joined(dense, Coded(factors), is_dense) if dense.shape[1] else Coded(factors)


def _recode(found: Levels, term: Term, table: Table) -> np.ndarray:
    """Codes that follow the order of the term's levels."""
    if tuple(found.names) == term.levels:
        return found.codes
    position = {level: i for i, level in enumerate(term.levels)}
    meant = matched(found, term.levels, term.factor, table)
    strays = [name for name in found.names if name not in meant]
    if strays:
        row = np.argmax(found.codes == found.names.index(strays[0]))
        taken = set(meant.values())
        spare = [level for level in term.levels if level not in taken]
        advice = near_match(strays[0], spare) if spare else ""
        raise ValueError(
            f"Column {term.factor!r} of `{table.argument}` has levels with no target: "
            f"{some(strays)} (first in row {row}). Recode or drop those rows, or in a margin "
            f"give each level a target, which may be zero. {advice}".rstrip()
        )
    return renumbered(found.codes, [position[meant[name]] for name in found.names])


def matched(found: Levels, levels: Iterable[Any], factor: Any, table: Table) -> dict[Any, Any]:
    """For each of a column's levels that is one of `levels`, however it is spelt, which one."""
    spellings, meant = Spellings(levels), {}
    for name in found.names:
        readings = spellings.readings(name)
        if len(readings) > 1:
            raise ValueError(
                f"Column {factor!r} of `{table.argument}` has the level {name!r}, which could be "
                f"any of {some(readings)}. Spell it as one of them."
            )
        if readings:
            meant[name] = readings[0]
    return meant
