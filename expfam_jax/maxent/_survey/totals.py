"""What margins add up to, and so whether they hold shares, percentages or counts."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from expfam_jax._rows.spelling import Spellings, plain
from expfam_jax._rows.tables import some
from expfam_jax.maxent._dual.penalty import Bounds

Cells = dict[Any, Bounds]

# Totals that agree this closely differ only by the rounding of their sums.
_SAME = 1e-10
_FLOAT32 = 2e-7
_SUMS = ("total", "all", "sum", "grand total", "")
_CURE = "Correct them, or pass rescale_margins=True to divide each by its own total."


class Open(Bounds):
    """The bounds of a level that was given as an `Interval`, which adds nothing to a total."""


def _values(cells: Cells) -> list[float] | None:
    if any(isinstance(cell, Open) for cell in cells.values()):
        return None
    return [float(cell.lower + cell.upper) / 2 for cell in cells.values()]


def _last_place(values: Sequence[float], coarsest: float) -> float:
    """The unit that the values were rounded to, as far as their digits show."""
    unit, array = coarsest, np.array(values)
    while not np.allclose(np.round(array / unit) * unit, array, rtol=_FLOAT32, atol=1e-14):
        unit /= 10
    return unit


def _rounds_to(values: Sequence[float], whole: float) -> bool:
    """Whether rounding, to whole percentages at the coarsest, explains the total."""
    gap = abs(math.fsum(values) - whole)
    if gap > whole / 10:
        return False
    gap -= _FLOAT32 * whole
    return gap <= 0 or gap <= len(values) * _last_place(values, whole / 100) / 2


def _whole(values: Sequence[float]) -> float | None:
    return next((whole for whole in (1.0, 100.0) if _rounds_to(values, whole)), None)


def without_sums(key: Any, cells: Cells, levels: list[Spellings]) -> Cells:
    """Leave out a table's "Total" rows and columns, once they prove to be its sums."""

    def labels(level: Any) -> tuple[Any, ...]:
        return level if len(levels) > 1 else (level,)

    def summed(level: Any) -> list[bool]:
        pairs = zip(labels(level), levels, strict=True)
        return [label not in known and plain(label) in _SUMS for label, known in pairs]

    sums = {level: over for level in cells if any(over := summed(level))}
    kept = {level: cell for level, cell in cells.items() if level not in sums}
    values, stated = _values(kept), _values({level: cells[level] for level in sums})
    if not sums or not values or stated is None:
        return cells
    unit = _last_place(values, 1.0)
    for (level, over), total in zip(sums.items(), stated, strict=True):
        fixed = [i for i, is_sum in enumerate(over) if not is_sum]
        terms = [
            value
            for other, value in zip(kept, values, strict=True)
            if all(labels(other)[i] == labels(level)[i] for i in fixed)
        ]
        if abs(math.fsum(terms) - total) > (len(terms) + 1) * unit / 2 + _FLOAT32 * total:
            raise ValueError(
                f"`targets[{key!r}]` gives {total:.12g} for {level!r}, which no row has and which "
                f"is not the sum of the other levels, {math.fsum(terms):.12g}. Correct or drop it."
            )
    return kept


def read_totals(
    margins: dict[Any, Cells], rescale: bool, rows: int, population: float | None
) -> tuple[dict[Any, float], float | None]:
    """What to divide each margin by, and the population's size if it is given or counted."""
    values = {key: v for key, cells in margins.items() if (v := _values(cells)) is not None}
    totals = {key: math.fsum(v) for key, v in values.items()}
    for key, total in totals.items():
        if not total > 0:
            raise ValueError(f"`targets[{key!r}]` adds up to {total:g}. Give it positive shares.")
    _refuse_shares_within_groups(margins, values, population)
    wholes = {key: _whole(v) for key, v in values.items()}
    if _are_small_counts(values, rows, population):
        counted = totals
    else:
        odd = {key: total for key, total in totals.items() if wholes[key] is None}
        counted = {k: t for k, t in odd.items() if not _misses_whole(values[k], rows, population)}
        if not rescale and len(counted) < len(odd):
            raise ValueError(
                f"Shares must add up to 1 and percentages to 100, but {_listed(totals)}. For "
                f"{some([key for key in odd if key not in counted])}, rounding cannot explain "
                f"that. {_CURE} If they are counts, pass their total as `population`."
            )
    if not rescale and not _agree(list(counted.values())):
        raise ValueError(
            f"All margins in counts must have the same total, but {_listed(counted)}. {_CURE}"
        )
    units = [total if key in counted else wholes[key] or total for key, total in totals.items()]
    for key, cells in margins.items():
        if key not in totals:
            totals = totals | {key: _total_of_intervals(key, cells, units, population)}
    return totals, population or next(iter(counted.values()), None)


def _listed(totals: dict[Any, float]) -> str:
    return ", ".join(f"{key!r} adds up to {total:.12g}" for key, total in totals.items())


def _agree(totals: list[float]) -> bool:
    return all(math.isclose(total, totals[0], rel_tol=_SAME) for total in totals)


def _are_small_counts(values: dict[Any, list[float]], rows: int, population: float | None) -> bool:
    """Whether margins with one total count a population, though that total may be near 100."""
    totals = [math.fsum(v) for v in values.values()]
    if not totals or not _agree(totals) or totals[0] < 1.5 or _agree([100, totals[0]]):
        return False
    if population is not None and _agree([population, totals[0]]):
        return True
    return totals[0] >= rows and all(v == round(v) for v in itertools.chain(*values.values()))


def _misses_whole(values: list[float], rows: int, population: float | None) -> bool:
    """Whether a margin whose total is neither 1 nor 100 looks meant as shares or percentages."""
    total, integers = math.fsum(values), all(v == round(v) for v in values)
    if population is not None and _agree([population, total]):
        return False
    if total < 1.5 or (max(values) <= 1 and not integers):
        return True
    return 50 <= total <= 150 and (total < rows or not integers)


def _refuse_shares_within_groups(
    margins: dict[Any, Cells], values: dict[Any, list[float]], population: float | None
) -> None:
    """Row percentages say nothing of the rows' sizes, and would pass for equal counts."""
    suspects = {
        key: found
        for key, own in values.items()
        if isinstance(key, tuple) and (found := _groups_of_one_whole(key, list(margins[key]), own))
    }
    sizes = [math.fsum(own) for key, own in values.items() if key not in suspects]
    for key, (groups, whole) in suspects.items():
        if not any(_agree([size, math.fsum(values[key])]) for size in [population or 0, *sizes]):
            raise ValueError(
                f"`targets[{key!r}]` adds up to {whole:g} within each level of {some(groups)}, so "
                "it does not say how large those groups are. Multiply each by its group's share. "
                "If they are counts, pass their total as `population`."
            )


def _groups_of_one_whole(
    key: tuple[Any, ...], levels: list[Any], values: list[float]
) -> tuple[list[Any], float] | None:
    if _whole(values) is not None:
        return None
    for count in range(1, len(key)):
        for axes in itertools.combinations(range(len(key)), count):
            groups: dict[Any, list[float]] = {}
            for level, value in zip(levels, values, strict=True):
                groups.setdefault(tuple(level[i] for i in axes), []).append(value)
            filled = [group for group in groups.values() if any(group)]
            whole = _whole(filled[0])
            if whole and len(filled) > 1 and all(_rounds_to(group, whole) for group in filled):
                return [key[i] for i in axes], whole
    return None


def _total_of_intervals(
    key: Any, cells: Cells, units: list[float], population: float | None
) -> float:
    """That of the other margins, if just one of theirs can be met; else shares, or counts."""
    least = sum(max(cell.lower, 0) for cell in cells.values())
    most = sum(cell.upper for cell in cells.values())
    possible = [unit for unit in units if least * (1 - _SAME) <= unit <= most * (1 + _SAME)]
    if possible and _agree(possible):
        return possible[0]
    if not any(cell.lower > 1 or 1 < cell.upper < np.inf for cell in cells.values()):
        return 1.0
    if units and not possible:
        return 100.0 if least <= 100 <= most else units[0]
    if population is not None and least > 100:
        return population
    raise ValueError(
        f"`targets[{key!r}]` holds intervals, so its total is unknown. Give it as shares, or give "
        "the margins without intervals, at least one, in its units."
    )
