"""What margins add up to, and whether they hold shares, percentages or counts.

A margin is in the unit that it states. One that states none holds shares if it adds up to 1,
percentages if it adds up to 100, and otherwise counts.
"""

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Scalar
from expfam_jax._core.errors import warn
from expfam_jax._tables.spelling import Spellings, plain
from expfam_jax._tables.tables import some
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._survey.headers import Margin, Unit

# Totals that agree this closely differ only by the rounding of their sums.
_SAME = 1e-10
_FLOAT32 = 2e-7
_SUMS = ("total", "totals", "all", "sum", "grand total", "subtotal")
_WHOLES = {Unit.SHARES: 1.0, Unit.PERCENTAGES: 100.0}
_CURE = "Correct them, or pass rescale_margins=True to divide each by its own total."
_AS_COUNTS = "wrap them in maxent.Total, or pass their total as `population`"


class Open(Bounds):
    """The bounds of a level that was given as an `Interval`, which adds nothing to a total."""


class Totals(NamedTuple):
    divisors: dict[Any, float]
    counted: frozenset[Any]
    """The margins that are in counts."""
    population: float | None
    doubt: str | None
    """Why the `population` may be none, if its margins could as well be percentages."""


def _values(cells: dict[Any, Bounds[Scalar]]) -> list[float] | None:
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


def _are_integers(values: Sequence[float]) -> bool:
    return all(value == round(value) for value in values)


def names_sum(label: Any, variables: Container[Any] = ()) -> bool:
    """Whether a label is a word such as "Total", alone or beside one of the `variables`."""
    text = label.strip(" :") if isinstance(label, str) else ""
    pairs = text.partition(" ")[::2], text.rpartition(" ")[::-2]
    return plain(text) in _SUMS or any(plain(a) in _SUMS and b in variables for a, b in pairs)


def is_sum(total: float, terms: Sequence[float]) -> bool:
    rounding = (len(terms) + 1) * _last_place(terms, 1.0 if total > 10 else 0.01) / 2
    return abs(math.fsum(terms) - total) <= rounding + _FLOAT32 * abs(total)


def without_sums(
    key: Any, cells: dict[Any, Bounds[Scalar]], levels: list[Spellings]
) -> dict[Any, Bounds[Scalar]]:
    """Leave out a table's "Total" rows and columns, once they prove to be its sums."""

    def labels(level: Any) -> tuple[Any, ...]:
        return level if len(levels) > 1 else (level,)

    def summed(level: Any) -> list[bool]:
        pairs = zip(labels(level), levels, strict=True)
        return [x not in known and (names_sum(x) or plain(x) == "") for x, known in pairs]

    sums = {level: over for level in cells if any(over := summed(level))}
    kept = {level: cell for level, cell in cells.items() if level not in sums}
    values, stated = _values(kept), _values({level: cells[level] for level in sums})
    if not sums or not values or stated is None:
        return cells
    for (level, over), total in zip(sums.items(), stated, strict=True):
        fixed = [i for i, is_total in enumerate(over) if not is_total]
        terms = [
            value
            for other, value in zip(kept, values, strict=True)
            if all(labels(other)[i] == labels(level)[i] for i in fixed)
        ]
        if not is_sum(total, terms):
            raise ValueError(
                f"`targets[{key!r}]` gives {total:.12g} for {level!r}, which no row has and which "
                f"is not the sum of the other levels, {math.fsum(terms):.12g}. Correct or drop it."
            )
    return kept


def read_totals(
    margins: dict[Any, Margin], rescale: bool, rows: int, population: float | None
) -> Totals:
    """What to divide each margin by, and the population's size if it is given or counted."""
    values = {key: v for key, cells in margins.items() if (v := _values(cells)) is not None}
    totals = {key: math.fsum(v) for key, v in values.items()}
    for key, total in totals.items():
        if not total > 0:
            raise ValueError(f"`targets[{key!r}]` adds up to {total:g}. Give it positive shares.")
    _refuse_shares_within_groups(margins, values, population)
    wholes = {key: _whole(v) for key, v in values.items()}
    counted = {k: totals[k] for k, v in values.items() if _states_counts(margins[k].unit, v)}
    sizes = [population or 0, *counted.values()]
    for key, own in values.items():
        if margins[key].unit is wholes[key] is None and not _misses_whole(own, rows, sizes):
            counted[key] = totals[key]
    if not rescale:
        odd = [key for key in values if wholes[key] is None and key not in counted]
        _require_totals(margins, totals, counted, odd)
    size, doubt = population or max(counted.values(), default=None), None
    if size is None and _could_be_counts(margins, values, rows):
        size = next(iter(totals.values()))
        doubt = (
            f"The size of the population is in doubt, since {_listed(totals)}, as counts or "
            f"rounded percentages may. If they are counts, {_AS_COUNTS}. Otherwise give shares."
        )
    elif population is None:
        _warn_of_percentages(margins, {key: values[key] for key in counted})
    used = [total if key in counted else wholes[key] or total for key, total in totals.items()]
    for key, cells in margins.items():
        if key not in totals:
            totals[key] = _total_of_intervals(key, cells, used, size)
            counted |= {key: size or 0} if totals[key] == size else {}
    return Totals(totals, frozenset(counted), size, doubt)


def _states_counts(unit: Unit | None, values: list[float]) -> bool:
    """Counts keep their header when they are divided by their sum, but then count no one."""
    if unit is None or unit in _WHOLES:
        return False
    wholes = {Unit.TOTALS: (), Unit.COUNTS: (1,), Unit.SIZES: (1, 100)}[unit]
    return _whole(values) not in wholes or _are_integers(values)


def _warn_of_percentages(margins: dict[Any, Margin], counts: dict[Any, list[float]]) -> None:
    if counts and all(
        margins[key].unit is Unit.COUNTS and not _are_integers(own) and _whole(own) == 100
        for key, own in counts.items()
    ):
        warn(
            f"The header of {some(list(counts))} says that it holds counts, so the population is "
            'about 100. If it holds percentages, rename it "percent". If not, pass `population`.'
        )


def _require_totals(
    margins: dict[Any, Margin], totals: dict[Any, float], counted: dict[Any, float], odd: list[Any]
) -> None:
    if odd:
        unit = margins[odd[0]].unit
        if unit is None:
            otherwise = f"If they are counts, {_AS_COUNTS}."
        else:
            otherwise = f'{odd[0]!r} is labelled as {unit.value}; for counts, label it "count".'
        raise ValueError(
            f"Shares must add up to 1 and percentages to 100, but {_listed(totals)}. For "
            f"{some(odd)}, rounding cannot explain that. {_CURE} {otherwise}"
        )
    if not _agree(list(counted.values())):
        raise ValueError(
            f"All margins in counts must have the same total, but {_listed(counted)}. {_CURE}"
        )


def _listed(totals: dict[Any, float]) -> str:
    return ", ".join(f"{key!r} adds up to {total:.12g}" for key, total in totals.items())


def _agree(totals: list[float]) -> bool:
    return all(math.isclose(total, totals[0], rel_tol=_SAME) for total in totals)


def _could_be_counts(margins: dict[Any, Margin], values: dict[Any, list[float]], rows: int) -> bool:
    """Whether margins that round to 100, and state no unit, might count the rows' population."""
    totals = [math.fsum(v) for v in values.values()]
    if not totals or not _agree(totals) or totals[0] == 100 or totals[0] < max(rows, 2):
        return False
    return all(margins[key].unit is None and _are_integers(v) for key, v in values.items())


def _misses_whole(values: list[float], rows: int, sizes: list[float]) -> bool:
    """Whether a total that is neither 1 nor 100 may be a slip in shares or percentages."""
    total, integers = math.fsum(values), _are_integers(values)
    if any(_agree([size, total]) for size in sizes):
        return False
    if total < 1.5 or (max(values) <= 1 and not integers):
        return True
    return 50 <= total <= 150 and (total < rows or not integers)


def _refuse_shares_within_groups(
    margins: dict[Any, Margin], values: dict[Any, list[float]], population: float | None
) -> None:
    """Row percentages say nothing of the rows' sizes, and would pass for equal counts."""
    suspects = {
        key: found
        for key, own in values.items()
        if isinstance(key, tuple)
        and not (_states_counts(margins[key].unit, own) and _are_integers(own))
        and (found := _groups_of_one_whole(key, list(margins[key]), own))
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


def _total_of_intervals(key: Any, cells: Margin, used: list[float], size: float | None) -> float:
    """The one of 1, 100 and `size` that they can add up to. The other margins have those `used`."""
    name, unit = f"`targets[{key!r}]`", cells.unit
    least = sum(max(cell.lower, 0) for cell in cells.values())
    most = sum(cell.upper for cell in cells.values())
    largest = max((end for cell in cells.values() for end in cell[:2] if end < np.inf), default=0)

    def can_meet(total: float) -> bool:
        return least * (1 - _SAME) <= total <= most * (1 + _SAME)

    # A limit far above a whole is in another unit.
    wholes = [w for w in (1.0, 100.0) if largest <= w or (least > w / 2 and largest < 2 * w)]
    possible = list(filter(can_meet, wholes))
    if unit in _WHOLES:
        return _WHOLES[unit] if can_meet(_WHOLES[unit]) or not possible else possible[0]
    if unit is None:
        rivals = [total for total in used if can_meet(total) and total in (*wholes, size)]
        # A population alone is no reason to read limits of at most 1 as counts.
        if not rivals and possible[:1] != [1] and size is not None and can_meet(size):
            rivals = [size]
        readings = sorted({*possible[:1], *rivals})
        if len(readings) == 1 or (1 in rivals and 1 in possible):
            return readings[0]
        if readings:
            raise ValueError(
                f"{name} holds intervals that could add up to any of {some(readings)}, so its unit "
                'is unclear. Give it as a Series named "share", "percent" or "count", or wrap '
                "counts in maxent.Total."
            )
        if wholes:  # no unit can be met, and the solver will say why
            return wholes[0]
    if size is not None:
        return size
    raise ValueError(
        f"{name} holds intervals, so its total is unknown. If they are counts, pass `population`. "
        "Otherwise give them as shares or percentages."
    )
