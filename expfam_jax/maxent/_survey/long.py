"""A long table of (variable, level, value), which holds all the targets at once."""

import itertools
import math
from decimal import Decimal
from numbers import Real
from typing import Any

from expfam_jax._tables.spelling import Spellings, plain
from expfam_jax._tables.tables import Table, some
from expfam_jax.maxent._survey.headers import Unit, unit_of
from expfam_jax.maxent._survey.sheets import (
    LEVELS,
    Columns,
    Pairs,
    as_margin,
    as_number,
    is_blank,
    is_key,
    level_columns,
    value_column,
)
from expfam_jax.maxent._survey.totals import is_sum, names_sum

_UNITS = ("unit", "units", "type", "kind", "measure", "statistic")


def from_long(
    table: Table, variables: list[Any], columns: Columns, known: Spellings
) -> dict[Any, Any]:
    value = value_column("targets", columns, list(columns), 1)
    others = [header for header in columns if header != value]
    stated = [header for header in others if len(others) > 1 and _holds_units(header, columns)]
    (level,) = level_columns("targets", columns, [h for h in others if h not in stated[:1]], 1)
    labels = columns[stated[0]] if stated else [None] * len(variables)
    groups: dict[Any, Pairs] = {}
    units: dict[Any, Unit] = {}
    variable, rows = None, list(zip(variables, columns[level], columns[value], labels, strict=True))
    for i, (own, *pair, label) in enumerate(rows):
        if groups and _is_total(own, pair, groups, known, last=i == len(rows) - 1):
            continue
        # A spreadsheet often names a variable only in its first row.
        variable = variable if is_blank(own) else known.own(own)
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
        if len(pairs) == 1 and is_blank(pairs[0][0]) and table.is_numeric(key):
            if isinstance(mean := pairs[0][1], str) and "%" in mean:
                raise ValueError(
                    f"`{name}` is {mean!r}, but the mean of a column of numbers is in its own "
                    "units. Write it without the %, as a share if the column holds 0 and 1."
                )
            targets[key] = as_number(name, mean)
        else:
            targets[key] = as_margin(name, pairs, units.get(key) or unit_of(value))
    return targets


def _holds_units(header: Any, columns: Columns) -> bool:
    labels = [label for label in columns[header] if not is_blank(label) and plain(label) != "mean"]
    is_unit = (isinstance(x, str) and len(x.split()) == 1 and unit_of(x) for x in labels)
    # Under another header, an N may be a region or a "no".
    is_plain = plain(header) in _UNITS or "n" not in map(plain, labels)
    return plain(header) not in LEVELS and is_plain and all(is_unit)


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
    named = not is_blank(variable)
    if named and (is_key(variable, known) or not names_sum(variable, known)):
        return False
    if not named and not (last and (is_blank(level) or names_sum(level))):
        return False
    if is_blank(given):
        return named
    total = as_number(f"targets[{variable if named else level!r}]", given)
    each = [[as_number(f"targets[{k!r}][{c!r}]", v) for c, v in own] for k, own in groups.items()]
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
