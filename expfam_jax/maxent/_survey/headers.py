"""What the headers of a table of margins say: which column holds the values, and in what unit."""

import enum
import re
from typing import Any


class Unit(enum.Enum):
    SHARES = "shares"
    PERCENTAGES = "percentages"
    COUNTS = "counts"
    SIZES = "sizes"
    """Counts, under a header such as "population" that people also put over percentages."""
    TOTALS = "totals"
    """Counts in a `Total`."""


# In order, since "percent of population" names two.
_WORDS = {
    Unit.PERCENTAGES: "% pct perc percent percents percentage percentages cent",
    Unit.SHARES: "share shares prop proportion proportions frac fraction relative rel",
    Unit.COUNTS: "n len size count counts number",
    Unit.SIZES: "freq frequency pop population total totals persons people",
}
_UNNAMED = re.compile(r"|Unnamed: \d+.*|_duplicated_\d+|column_\d+|index \d+|\d+")


class Margin(dict[Any, Any]):
    """Values by level, and the unit that was stated for them."""

    def __init__(self, cells: Any = (), unit: Unit | None = None) -> None:
        super().__init__(cells)
        self.unit = unit


def unit_of(header: Any) -> Unit | None:
    found = _words(header)
    return next((unit for unit, words in _WORDS.items() if found & {*words.split()}), None)


def names_values(header: Any) -> bool:
    return unit_of(header) is not None or "target" in _words(header)


def is_unnamed(header: Any) -> bool:
    """Whether a reader made the header up."""
    return header is None or bool(_UNNAMED.fullmatch(str(header).strip()))


def _words(header: Any) -> set[str]:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(header))
    return set(re.findall(r"%|[^\W\d_]+", parted.casefold()))
