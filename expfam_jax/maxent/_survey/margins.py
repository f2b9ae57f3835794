"""Reading a table's targets: means, totals and margins by name, or another table's rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Scalar
from expfam_jax._core.names import stored_as
from expfam_jax._rows import passes
from expfam_jax._rows.sources import Coded, Factor, Source
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Levels, Table, is_name, is_table, near_match, some
from expfam_jax._tables.terms import Term, features_of, matched
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._survey import layouts
from expfam_jax.maxent._survey.headers import Margin, Unit
from expfam_jax.maxent._survey.sheets import as_dict
from expfam_jax.maxent._survey.totals import Open, read_totals, without_sums
from expfam_jax.maxent._targets import (
    RELAXED,
    Interval,
    Sample,
    Total,
    array_bounds,
    as_float64,
    bounds_of,
)

_NUMBERS = {int, float, np.float64, np.int64}


@stored_as("MarginsRequest")
class Request(NamedTuple):
    """What a table was asked to meet."""

    terms: list[Term]
    features: Source
    bounds: Bounds[np.ndarray]
    population: float | None
    units: list[float]
    """For each term, what its shares or its mean were multiplied by in the user's targets."""
    counted: frozenset[Any] = frozenset()
    """The margins that were in counts."""
    doubt: str | None = None
    """Why the `population` may be none."""

    def as_targets(self, moments: np.ndarray) -> dict[Any, Any]:
        values, out = iter(moments.tolist()), dict[Any, Any]()
        for term, unit in zip(self.terms, self.units, strict=True):
            if term.factor is not None:
                own = {level: next(values) * unit for level in term.levels}
                out[term.name] = Margin(own, Unit.TOTALS) if term.name in self.counted else own
            else:
                out[term.name] = next(values) if unit == 1 else Total(next(values) * unit)
        return out


def read_targets(
    table: Table, targets: Any, prior: Any, population: float | None, rescale: bool
) -> Request:
    targets = _by_column(table, targets, prior)
    if not hasattr(targets, "items"):  # one target per column, in order
        terms = [Term(n, (n,)) for n in table.names if not (is_name(prior) and n == prior)]
        bounds = array_bounds(targets, len(terms), as_float64, population)
        return Request(terms, features_of(table, terms), bounds, population, [1.0] * len(terms))

    known = {key: table.levels(key) for key, target in targets.items() if _is_labelled(target)}
    margins = {key: _cells(table, key, targets[key], found) for key, found in known.items()}
    totals, counted, population, doubt = read_totals(margins, rescale, table.rows, population)

    terms, parts, units = [], list[Any](), []
    for key, target in targets.items():
        if key in margins:
            terms.append(Term(key, (), key, tuple(margins[key])))
            parts += [end / totals[key] for cell in margins[key].values() for end in cell]
            units.append(totals[key])
        else:
            if doubt and isinstance(target, Total):
                raise ValueError(doubt)
            parts += bounds_of(f"targets[{key!r}]", target, (), as_float64, population)
            terms.append(Term(key, (key,)))
            units.append(population or 1.0 if isinstance(target, Total) else 1.0)
    for key, cells in margins.items():
        _require_levels(table, key, cells, known[key])
    bounds = Bounds(*np.array(parts, float).reshape(-1, 3).T)
    return Request(
        terms, features_of(table, terms, known), bounds, population, units, counted, doubt
    )


def _is_labelled(target: Any) -> bool:
    if isinstance(target, (*RELAXED, Total)):
        return any(map(_is_labelled, vars(target).values()))
    return layouts.is_labelled(target)


def _entries(name: str, target: Any, read: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
    """A labelled target by label. A wrapper around the whole goes around each entry."""
    if not isinstance(target, (*RELAXED, Total)):
        return read(target)
    fields = {f: _entries(name, v, read) for f, v in vars(target).items() if _is_labelled(v)}
    first, *others = fields.values()
    for other in others:
        if odd := list(first.keys() ^ other.keys()):
            raise ValueError(
                f"`{name}` must give a width for just its levels, but differs in {some(odd)}."
            )
    entries = {
        label: target._replace(**{field: values[label] for field, values in fields.items()})
        for label in first
    }
    return Margin(entries, getattr(first, "unit", None))


def _by_column(table: Table, targets: Any, prior: Any) -> Any:
    """A dict whose keys are spelt as the table's columns are, unless the targets have no labels."""
    columns = Spellings(table.names)

    def own(key: Any) -> Any:
        crossed = isinstance(key, tuple) and key not in columns
        return tuple(map(columns.own, key)) if crossed else columns.own(key)

    def read(given: Any) -> dict[Any, Any]:
        given = layouts.by_column(table, given, prior)
        named = _from_rows(table, given, prior) if isinstance(given, Sample) else given
        return as_dict("targets", ((own(key), value) for key, value in named.items()))

    if isinstance(targets, Sample) and is_table(targets.rows):
        return _from_rows(table, targets, prior)
    if _is_labelled(targets):
        return _entries("targets", targets, read)
    if isinstance(targets, list | tuple) and targets and all(map(_is_labelled, targets)):
        each = (_entries("targets", part, read).items() for part in targets)
        return as_dict("targets", (pair for pairs in each for pair in pairs))
    return targets


def _cells(table: Table, key: Any, target: Any, found: Levels) -> Margin:
    """A margin's bounds by level, in its own units."""
    name = f"targets[{key!r}]"
    as_named = type(target) is dict and target.keys() == {*found.names}
    if as_named and all(type(v) in _NUMBERS and 0 <= v < math.inf for v in target.values()):
        return Margin({level: Bounds(value, value, 0.0) for level, value in target.items()})
    parts = list(key) if isinstance(key, tuple) and key not in table.names else [key]
    labels = zip(*found.names, strict=True) if len(parts) > 1 else [found.names]
    levels = [Spellings(names) for names in labels]
    stated, target = (Unit.TOTALS, target.value) if isinstance(target, Total) else (None, target)
    entries = _entries(name, target, lambda given: layouts.by_level(name, given, parts, levels))
    cells: dict[Any, Bounds[Scalar]] = {}
    cell: Bounds[Scalar]
    for level, value in entries.items():
        if len(parts) > 1 and not (isinstance(level, tuple) and len(level) == len(parts)):
            raise ValueError(
                f"`{name}` crosses {len(key)} columns, so its keys must be tuples of {len(key)} "
                f"levels, but one is {level!r}."
            )
        if isinstance(value, int | float) and math.isfinite(value):  # by far the commonest
            cell = Bounds(value, value, 0.0)
        else:
            cell = bounds_of(f"{name}[{level!r}]", value, (), as_float64, None)
        if cell.upper < 0:
            raise ValueError(f"`{name}[{level!r}]` must not be negative, but it is {cell.upper}.")
        cells[level] = Open(*cell) if isinstance(value, Interval) else cell
    return Margin(without_sums(key, cells, levels), stated or getattr(entries, "unit", None))


def _require_levels(table: Table, key: Any, cells: Margin, found: Levels) -> None:
    if cells.keys() == {*found.names}:
        return
    meant = matched(found, cells, key, table)
    present = set(meant.values())
    absent = [level for level, cell in cells.items() if level not in present and cell.lower > 0]
    if absent:
        spare = [name for name in found.names if name not in meant]
        lead = "The levels in the data with no target are"
        advice = near_match(absent[0], spare, lead) if spare else "Merge it with another level."
        if twins := Spellings(present).readings(absent[0]):
            advice = f"It also has {twins[0]!r}. If they are one level, give it one entry."
        elif isinstance(absent[0], tuple) and absent[0][::-1] in Spellings(found.names):
            advice = "The levels in a key must be in the order of the columns."
        raise ValueError(f"`targets[{key!r}]` has levels that no row has: {some(absent)}. {advice}")


def _from_rows(table: Table, sample: Sample, prior: Any) -> dict[Any, Any]:
    """The means and the shares of another table, as targets by name."""
    other = Table(sample.rows, "targets")
    weights = other.weights(sample.weights, "targets.weights")
    weights = np.ones(other.rows) if weights is None else weights / weights.max()
    weights /= weights.sum()
    own = other.name_of(sample.weights, "targets.weights") if sample.columns is None else None
    skipped = [name for name in (own, prior) if is_name(name)]
    columns = (
        [n for n in other.names if n not in skipped] if sample.columns is None else sample.columns
    )
    targets = dict[Any, Any]()
    for key in columns:
        if isinstance(key, tuple) or not (table.is_numeric(key) and other.is_numeric(key)):
            codes, names = other.levels(key)
            shares = passes.mean(Coded([Factor(codes, len(names))]), weights)
            targets[key] = dict(zip(names, shares.tolist(), strict=True))
        else:
            values = other.numbers(key).astype(np.float64)
            origin = values[weights.argmax()]
            targets[key] = origin + np.sum(weights * (values - origin))
    return targets


def read_alike(
    table: Table, each: list[Any], populations: list[float | None]
) -> tuple[Request, np.ndarray, list[float | None]] | None:
    """Read many groups' targets at once: a request, a row of goals for each, and their populations.

    None unless they are dicts of plain numbers with the same keys, whose totals leave no doubt.
    """
    first = each[0]
    if not all(type(targets) is dict and targets.keys() == first.keys() for targets in each):
        return None
    goals, counted = [], []
    for key, margin in first.items():
        given = [targets[key] for targets in each]
        if type(margin) is dict:
            if not all(type(own) is dict and own.keys() == margin.keys() for own in given):
                return None
            given = [own[level] for own in given for level in margin]
        if not {*map(type, given)} <= _NUMBERS:
            return None
        values = np.array(given, float).reshape(len(each), -1)
        if type(margin) is dict:
            totals = values.sum(axis=1)
            if totals.min() > 150 and not isinstance(key, tuple):
                counted.append(totals)
            elif not np.all(np.minimum(abs(totals - 1), abs(totals / 100 - 1)) < 1e-9):
                return None
            values = np.where(values < 0, np.nan, values) / totals[:, None]
        goals.append(values)
    if not goals or not np.isfinite(joined := np.hstack(goals)).all():
        return None
    if counted:
        if not np.allclose(counted, counted[0], rtol=1e-10, atol=0):
            return None
        populations = [a or b for a, b in zip(populations, counted[0].tolist(), strict=True)]
    # The mean shares stand in for them all, to match names and levels with the table's.
    pooled = {
        key: dict(zip(margin, goal.mean(axis=0).tolist(), strict=True))
        if type(margin) is dict
        else 0.0
        for (key, margin), goal in zip(first.items(), goals, strict=True)
    }
    try:
        request = read_targets(table, pooled, None, None, False)
    except ValueError:  # each group by itself will tell which is at fault
        return None
    return (request, joined, populations) if len(request.bounds.lower) == joined.shape[1] else None
