"""Areas at nested levels, such as zones within tracts."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Levels, Table, near_match


class Geography(NamedTuple):
    """For each level, smallest first, the area of it that each smallest area lies in.

    The level None is the whole population, as one area.
    """

    levels: dict[Any, Levels]
    others: dict[Any, Levels]
    """The other columns of the areas, by which estimates may be grouped too."""

    @classmethod
    def of(cls, areas: Table, names: list[Any]) -> "Geography":
        """With these columns, and the one that tells the rows apart."""
        found = {name: areas.levels(name) for name in names if name is not None}
        whole = (name for name in areas.names if not areas.missing(name).any())
        others = {name: areas.levels(name) for name in whole if name not in found}
        if all(len(each.names) < areas.rows for each in found.values()):
            unique = next(
                (pair for pair in others.items() if len(pair[1].names) == areas.rows), None
            )
            if unique is None:
                raise ValueError(
                    "`areas` must have one row for each smallest area, and a column that names it, "
                    "but each of its columns has a repeat. Drop repeated rows."
                )
            found |= [unique]
        found = dict(sorted(found.items(), key=lambda pair: -len(pair[1].names)))
        for (inner, small), (outer, large) in itertools.pairwise(found.items()):
            if (split := _parents(small, large)[small.codes] != large.codes).any():
                name = small.names[small.codes[split.argmax()]]
                raise ValueError(
                    f"The levels must be nested, but {inner} {name!r} lies in more than one "
                    f"{outer} of `areas`. Give it a name of its own in each."
                )
        if None in names:
            found[None] = Levels(np.zeros(areas.rows, np.intp), [None])
        return cls(found, {name: own for name, own in others.items() if name not in found})

    @property
    def smallest(self) -> Any:
        return next(iter(self.levels))

    def within(self, level: Any) -> np.ndarray:
        """The area of this level that each smallest area lies in."""
        return _parents(self.levels[self.smallest], (self.levels | self.others)[level])

    def parents(self) -> list[np.ndarray]:
        return list(itertools.starmap(_parents, itertools.pairwise(self.levels.values())))

    def level(self, name: Any) -> tuple[Any, list[Any]]:
        """As it is spelt here, and its areas. By default, the smallest."""
        every = self.levels | self.others
        name = self.smallest if name is None else Spellings(every).own(name)
        if name not in every:
            named = (level for level in every if level is not None)
            raise ValueError(f"There is no level {name!r}. {near_match(name, named)}")
        return name, every[name].names


def describe(level: Any, area: Any) -> str:
    return "the whole population" if level is None else f"{level} {area!r}"


def _parents(small: Levels, large: Levels) -> np.ndarray:
    parents = np.empty(len(small.names), np.intp)
    parents[small.codes] = large.codes
    return parents
