"""Reading a table's targets: means, totals and margins by name, or another table's rows."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._rows import passes
from expfam_jax._rows.sources import Coded, Factor, Source
from expfam_jax._rows.tables import Levels, Table, is_name, is_table, near_match, some
from expfam_jax._rows.terms import Term, features_of
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._targets import (
    Interval,
    Sample,
    Soft,
    Total,
    Within,
    array_bounds,
    as_float64,
    bounds_of,
)

# Totals that agree this closely differ only by the rounding of their sums.
_SAME = 1e-10


class Request(NamedTuple):
    """What a table was asked to meet."""

    terms: list[Term]
    features: Source
    bounds: Bounds
    population: float | None
    units: list[float]
    """For each term, what its shares or its mean were multiplied by in the user's targets."""

    def as_targets(self, moments: np.ndarray) -> dict[Any, Any]:
        values, out = iter(moments.tolist()), dict[Any, Any]()
        for term, unit in zip(self.terms, self.units, strict=True):
            if term.factor is not None:
                out[term.name] = {level: next(values) * unit for level in term.levels}
            else:
                out[term.name] = next(values) if unit == 1 else Total(next(values) * unit)
        return out


def read_targets(
    table: Table, targets: Any, prior: Any, population: float | None, rescale: bool
) -> Request:
    if is_table(targets) and not isinstance(targets, Mapping):
        targets = Sample(targets)
    if isinstance(targets, Sample) and is_table(targets.rows):
        targets = _from_rows(table, targets, prior)
    if not hasattr(targets, "items"):  # one target per column, in order
        terms = [Term(n, (n,)) for n in table.names if not (is_name(prior) and n == prior)]
        bounds = array_bounds(targets, len(terms), as_float64, population)
        return Request(terms, features_of(table, terms), bounds, population, [1.0] * len(terms))

    targets = _as_dict("targets", targets)
    margins = {key: cells for key, t in targets.items() if (cells := _cells(key, t)) is not None}
    totals = _totals(margins, rescale, table.rows, population)
    counted = [total for total in totals.values() if not _is_shares(total, table.rows)]
    if population is None and counted:
        population = counted[0]

    terms, parts, units, known = [], [], [], {}
    for key, target in targets.items():
        if key in margins:
            known[key] = table.levels(key)
            terms.append(Term(key, (), key, tuple(margins[key])))
            parts += list(np.array(list(margins[key].values()), float) / totals[key])
            units.append(totals[key])
        else:
            parts.append(
                np.array(bounds_of(f"targets[{key!r}]", target, (), as_float64, population))
            )
            terms.append(Term(key, (key,)))
            units.append(population or 1.0 if isinstance(target, Total) else 1.0)
    for key, cells in margins.items():
        _require_levels(key, cells, known[key])
    bounds = Bounds(*np.reshape(parts, (-1, 3)).T)
    return Request(terms, features_of(table, terms, known), bounds, population, units)


def _as_dict(name: str, mapping: Any) -> dict[Any, Any]:
    """A pandas Series may repeat a label, of which a dict would keep only the last."""
    pairs = list(mapping.items())
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"`{name}` has {some(repeated)} more than once. Give each one entry.")
    return dict(pairs)


def _cells(key: Any, target: Any) -> dict[Any, Bounds] | None:
    """A margin's bounds by level, in its own units; None if the target is not a margin."""
    name = f"targets[{key!r}]"
    if isinstance(target, Total) and hasattr(target.value, "items"):
        target = target.value
    if isinstance(target, Within | Soft) and hasattr(target.target, "items"):
        width = target.tolerance if isinstance(target, Within) else target.standard_error
        levels = _as_dict(name, target.target)
        widths = _as_dict(name, width) if hasattr(width, "items") else dict.fromkeys(levels, width)
        if widths.keys() != levels.keys():
            odd = some(list(widths.keys() ^ levels.keys()))
            raise ValueError(
                f"`{name}` must give a width for just its levels, but differs in {odd}."
            )
        target = {level: type(target)(value, widths[level]) for level, value in levels.items()}
    if not hasattr(target, "items"):
        return None
    cells = {}
    for level, value in _as_dict(name, target).items():
        if (
            isinstance(key, tuple)
            and len(key) > 1
            and not (isinstance(level, tuple) and len(level) == len(key))
        ):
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
        # An interval has no value of its own to add to the margin's total.
        cells[level] = _Open(*cell) if isinstance(value, Interval) else cell
    return cells


class _Open(Bounds):
    """The bounds of a level that was given as an `Interval`."""


def _totals(
    margins: dict[Any, dict[Any, Bounds]], rescale: bool, rows: int, population: float | None
) -> dict[Any, float]:
    """What each margin adds up to, once that is known to be consistent."""
    totals = {
        key: math.fsum((cell.lower + cell.upper) / 2 for cell in cells.values())
        for key, cells in margins.items()
        if not any(isinstance(cell, _Open) for cell in cells.values())
    }
    for key, total in totals.items():
        if not total > 0:
            raise ValueError(f"`targets[{key!r}]` adds up to {total:g}. Give it positive shares.")
    cure = "Correct them, or pass rescale_margins=True to divide each by its own total."
    first = next(iter(totals.values()), 1.0)
    if not rescale:
        if not all(math.isclose(total, first, rel_tol=_SAME) for total in totals.values()):
            listed = ", ".join(f"{key!r} adds up to {total:.12g}" for key, total in totals.items())
            raise ValueError(f"All margins must have the same total, but {listed}. {cure}")
        if _is_shares(first, rows) and not any(
            math.isclose(first, w, rel_tol=_SAME) for w in (1, 100)
        ):
            raise ValueError(
                f"The margins {some(list(totals))} add up to {first:.12g}, but shares must add up "
                f"to 1 and percentages to 100. {cure}"
            )
    if totals:
        return {key: totals.get(key, first) for key in margins}
    return {key: _total_of_intervals(key, cells, population) for key, cells in margins.items()}


def _total_of_intervals(key: Any, cells: dict[Any, Bounds], population: float | None) -> float:
    """Shares if no limit is above one; counts of the population if they cannot be percentages."""
    if not any(cell.lower > 1 or 1 < cell.upper < np.inf for cell in cells.values()):
        return 1.0
    if population is not None and sum(max(cell.lower, 0) for cell in cells.values()) > 100:
        return population
    raise ValueError(
        f"`targets[{key!r}]` holds intervals, so its total is unknown. Give it as shares, or add "
        "a margin without intervals in the same units."
    )


def _is_shares(total: float, rows: int) -> bool:
    """Whether a margin with this total is in shares or percentages, rounded or not."""
    could_be_counts = abs(total - round(total)) < 1e-9 and round(total) != 100 and total >= rows
    return total < 1.5 or (abs(total - 100) < 3 and not could_be_counts)


def _require_levels(key: Any, cells: dict[Any, Bounds], found: Levels) -> None:
    present = set(found.names)
    absent = [level for level, cell in cells.items() if level not in present and cell.lower > 0]
    if absent:
        spare = [name for name in found.names if name not in cells]
        advice = near_match(absent[0], spare) if spare else "Merge it with another level."
        if isinstance(absent[0], tuple) and absent[0][::-1] in present:
            advice = "The levels in a key must be in the order of the columns."
        raise ValueError(f"`targets[{key!r}]` has levels that no row has: {some(absent)}. {advice}")


def _from_rows(table: Table, sample: Sample, prior: Any) -> dict[Any, Any]:
    """The means and the shares of another table, as targets by name."""
    other = Table(sample.rows, "targets")
    weights = other.weights(sample.weights, "targets.weights")
    weights = np.ones(other.rows) if weights is None else weights / weights.max()
    weights /= weights.sum()
    skipped = [name for name in (sample.weights, prior) if is_name(name)]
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
