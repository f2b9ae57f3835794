"""Reading one level's long table of targets, and the sample's features that they are totals of."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._tables.spelling import Spellings, plain
from expfam_jax._tables.tables import Answers, Levels, Table, near_match, some
from expfam_jax.maxent._areas.geography import describe
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._survey.sheets import headers_in, is_blank
from expfam_jax.maxent._survey.totals import names_sum

_NUMBERS = "value", "lower", "upper", "standard_error"
_MOST_TARGETS = 500


class SampleTables(NamedTuple):
    """The sample, and the persons who belong to its rows."""

    table: Table
    persons: Table | None
    members: np.ndarray | None
    """Each person's row of the sample."""

    def variable(self, name: Any) -> tuple[Any, Table]:
        """A column as it is spelt in the table that has it, and that table."""
        tables = [table for table in (self.table, self.persons) if table is not None]
        found = [(own, table) for table in tables for own in Spellings(table.names).readings(name)]
        if not found:
            advice = near_match(name, (own for table in tables for own in table.names))
            raise ValueError(f"The sample has no column {name!r}. {advice}")
        if len(found) > 1:
            raise ValueError(
                f"More than one column of `sample` and `persons` is {name!r}. Rename one."
            )
        return found[0]

    def totals(self, table: Table, values: np.ndarray) -> np.ndarray:
        """For each row of the sample, its value or the sum of its persons'."""
        if table is self.table or self.members is None:
            return values.astype(float)
        return np.bincount(self.members, values, self.table.rows)


class Controls(NamedTuple):
    """Arrays have a row for each area of the level, and a column for each of the `terms`."""

    terms: list[tuple[Any, Any]]
    """A variable and its level, which is None for the total of a column of numbers."""
    bounds: Bounds[np.ndarray]
    margins: list[slice]
    """The runs of terms that count every household once."""

    @classmethod
    def none(cls, areas: int) -> "Controls":
        return cls([], Bounds(*np.zeros((3, areas, 0))), [])


def read_controls(
    given: Any, level: Any, areas: list[Any], sample: SampleTables, absent: str
) -> tuple[Controls, list[np.ndarray]]:
    """And each term's feature, for each row of the sample."""
    argument = f"targets[{level!r}]"
    table, columns = _without_empty_rows(given, argument, level)
    terms, features, margins = list[tuple[Any, Any]](), list[np.ndarray](), []
    variables, labels = table.levels(columns["variable"]), _labels(table, columns.get("level"))
    own = [sample.variable(name) for name in variables.names]
    places = np.empty(table.rows, np.intp)
    for name, source in dict.fromkeys(own):
        rows = np.isin(variables.codes, [i for i, pair in enumerate(own) if pair[0] == name])
        named, start = np.unique(labels.codes[rows]), len(terms)
        numbers = np.zeros(len(labels.names), np.intp)
        stated = {code: labels.names[code] for code in named if labels.names[code] is not None}
        if stated:
            codes, names = source.levels(name)
            spellings = Spellings(names)
            stated = {code: spellings.own(label) for code, label in stated.items()}
            _require_targets(argument, name, names, list(stated.values()), absent)
            every = {label: j for j, label in enumerate(dict.fromkeys([*names, *stated.values()]))}
            _require_few(argument, start + len(every))
            numbers[list(stated)] = [start + every[label] for label in stated.values()]
            terms += [(name, label) for label in every]
            features += [sample.totals(source, codes == j) for j in range(len(every))]
            margins += [slice(start, len(terms))] * (source is sample.table)
        if len(stated) < len(named):
            numbers[[code for code in named if code not in stated]] = len(terms)
            terms.append((name, None))
            features.append(sample.totals(source, source.numbers(name)))
        places[rows] = numbers[labels.codes[rows]]
    _require_few(argument, len(terms))

    def where(place: Any) -> str:
        area, term = divmod(place, len(terms))
        return f"{label_of(terms[term])} in {describe(level, areas[area])}"

    if level is not None:
        places += len(terms) * _areas(table, columns[plain(level)], level, areas)
    counts = np.bincount(places, minlength=len(areas) * len(terms))
    if counts.max() > 1:
        raise ValueError(
            f"`{argument}` gives {where(counts.argmax())} more than once. Give it one row."
        )
    if absent == "raise" and not counts.all():
        raise ValueError(
            f"`{argument}` has no row for {where(counts.argmin())}, and lacks "
            f'{np.sum(counts == 0):,} in all. Pass absent="zero" if those are zero, or '
            'absent="free" if they have no target.'
        )
    bounds = np.zeros((3, len(counts)))
    bounds[:2] = [[-np.inf], [np.inf]] if absent == "free" else 0
    bounds[:, places] = _bounds(
        table, columns, lambda row: f"`{argument}` has for {where(places[row])}"
    )
    is_count = np.tile([label is not None for _, label in terms], len(areas))
    if (negative := is_count & (bounds[1] < 0)).any():
        raise ValueError(f"`{argument}` has a negative count for {where(negative.argmax())}.")
    return Controls(terms, Bounds(*bounds.reshape(3, len(areas), -1)), margins), features


def label_of(term: tuple[Any, Any]) -> str:
    return str(term[0]) if term[1] is None else f"{term[0]}={term[1]}"


def _without_empty_rows(given: Any, argument: str, level: Any) -> tuple[Table, dict[Any, Any]]:
    """And its headers, by their plain spelling."""
    table, columns = (
        Table(given, argument),
        {plain(name): name for name in headers_in(argument, given)},
    )
    needed = [*[plain(level)] * (level is not None), "variable"]
    odd = [columns[name] for name in columns if name not in (*needed, "level", *_NUMBERS)]
    if odd or set(needed) - set(columns) or not columns.keys() & set(_NUMBERS[:3]):
        wanted = [*[level] * (level is not None), "variable", "level", "value"]
        raise ValueError(
            f"`{argument}` must be a long table with the columns {some(wanted)}, and may have "
            f"'lower', 'upper' and 'standard_error'. It has {some(list(columns.values()))}."
        )
    filled = ~np.all([table.missing(name) for name in columns.values()], axis=0)
    return table if filled.all() else table.take(np.flatnonzero(filled)), columns


def _labels(table: Table, column: Any) -> Levels:
    """A blank is None."""
    if column is None or (missing := table.missing(column)).all():
        return Levels(np.zeros(table.rows, np.intp), [None])
    codes, names = Answers(table).levels(column)
    return Levels(
        np.where(missing, len(names), codes), [*(None if is_blank(n) else n for n in names), None]
    )


def _areas(table: Table, column: Any, level: Any, areas: list[Any]) -> np.ndarray:
    (codes, names), spellings = table.levels(column), Spellings(areas)
    places = {name: i for i, name in enumerate(areas)}
    if strays := [name for name in names if spellings.own(name) not in places]:
        raise ValueError(
            f"`{table.argument}` has {level} {some(strays)}, which `areas` lacks. Add it there, or "
            "drop its targets."
        )
    return np.array([places[spellings.own(name)] for name in names])[codes]


def _bounds(table: Table, columns: dict[Any, Any], where: Any) -> np.ndarray:
    def numbers(name: str) -> np.ndarray:
        if name not in columns or (missing := table.missing(columns[name])).all():
            return np.full(table.rows, np.nan)
        return np.where(missing, np.nan, Answers(table).numbers(columns[name]))

    value, lower, upper, error = map(numbers, _NUMBERS)
    exact, ranged = ~np.isnan(value), ~(np.isnan(lower) & np.isnan(upper))
    for wrong, what in [
        (~exact & ~ranged, 'a blank value. Fill it in, or drop the row and pass absent="free"'),
        (exact & ranged, "a value and a bound. Give either `value`, or `lower` and `upper`"),
        (lower > upper, "a lower bound above its upper one"),
        (
            (error < 0) | (ranged & (error > 0)),
            "a standard error that is negative, or has no value",
        ),
    ]:
        if wrong.any():
            raise ValueError(f"{where(wrong.argmax())} {what}.")
    ends = np.where(
        exact, value, [np.nan_to_num(lower, nan=-np.inf), np.nan_to_num(upper, nan=np.inf)]
    )
    return np.array([*ends, np.nan_to_num(error)])


def _require_targets(
    argument: str, name: Any, levels: list[Any], stated: list[Any], absent: str
) -> None:
    lacking, strays = [x for x in levels if x not in stated], [x for x in stated if x not in levels]
    if sums := list(filter(names_sum, strays)):
        raise ValueError(
            f"`{argument}` has the level {sums[0]!r} of {name!r}, which no row has. If it is the "
            "sum of the others, drop its rows."
        )
    known = Spellings(stated)
    twins = [(level, known.readings(level)[0]) for level in lacking if level in known]
    if twins:
        raise ValueError(
            f"Column {name!r} has {twins[0][0]!r} beside {twins[0][1]!r}. Spell them alike, or "
            f"give each its rows in `{argument}`."
        )
    if lacking and (absent == "raise" or strays):
        cure = 'Add them, or pass absent="zero" or "free".'
        advice = near_match(lacking[0], strays, "It has instead") if strays else cure
        raise ValueError(
            f"Column {name!r} has levels with no row in `{argument}`: {some(lacking)}. {advice}"
        )


def _require_few(argument: str, count: int) -> None:
    if count > _MOST_TARGETS:
        raise ValueError(
            f"`{argument}` has {count:,} targets for each area, and the limit is {_MOST_TARGETS}. "
            "Merge levels. For the total of a column of numbers, leave its `level` blank."
        )
