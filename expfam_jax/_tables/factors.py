"""The levels of a regression's factors: those to fit, and those that new rows may have."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Levels, Table, near_match, some

_NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)
_MOST_NUMBERED_LEVELS = 20

Factors = tuple[tuple[Any, tuple[Any, ...]], ...]
"""The name and the levels of each column that is a factor."""


def require_factor(found: Levels, table: Table, name: Any) -> Levels:
    """Refuse text that is more likely a mistake than a factor."""
    label = f"Column {name!r} of `{table.argument}`"
    if all(isinstance(level, datetime.date | datetime.timedelta) for level in found.names):
        table.numbers(name)
    numeric = sum(bool(_NUMBER.fullmatch(str(level))) for level in found.names)
    if numeric > _MOST_NUMBERED_LEVELS and not table.is_categorical(name):
        raise TypeError(
            f"{label} holds numbers as text, such as {some(found.names, 3)}. "
            "Convert it to numbers, or to a categorical type if they are the levels of a factor."
        )
    if len(found.names) == table.rows > 2:
        raise ValueError(f"{label} has another level in every row, as names do. Leave it out.")
    return found


def require_seen(found: Levels, levels: Sequence[Any], label: str) -> Levels:
    known = set(levels)
    if new := [level for level in found.names if level not in known]:
        row = np.argmax(found.codes == found.names.index(new[0]))
        raise ValueError(
            f"{label} has levels that the fit did not see: {some(new)}. "
            f"{near_match(new[0], levels)} The first is in row {row}."
        )
    return found


def level_named(given: Any, levels: Sequence[Any]) -> Any:
    """The level that a formula means, in the data's own spelling."""
    if len(readings := Spellings(levels).readings(given)) != 1:
        raise ValueError(f"No row has the level {given!r}. {near_match(given, levels)}")
    return readings[0]
