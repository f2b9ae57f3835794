"""The rows that an estimate is about: those of a group that qualify and that answered."""

from functools import cached_property
from typing import Any

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._tables.levels import renumbered
from expfam_jax._tables.tables import OMIT, Answers, Levels, Table, is_name, refuse_missing_rows
from expfam_jax.maxent._survey.groups import rows_by_level


class Domains:
    """Other rows stay in the design, and count as zeros.

    Attributes:
        rows: A mask of those that `where` selects, and that have a group.
        names: For each group, a tuple with a level of each column of `by`.
    """

    def __init__(self, table: Table, by: Any, where: Any, missing: str) -> None:
        self._omit = as_choice("missing", missing, ("raise", "omit")) == "omit"
        self._table, self._answers, self.rows = table, Answers(table), np.ones(table.rows, bool)
        if where is not None:
            chosen, answered = self.numbers(where, "where")
            if not np.isin(chosen, (0, 1)).all():
                raise ValueError("`where` must be True or False in each row, as `age > 18` is.")
            self.rows = answered & (chosen == 1)
            if not self.rows.any():
                raise ValueError("`where` is False in every row, so there is nothing to estimate.")
        self.names: list[tuple[Any, ...]] = [()]
        self.headings: list[Any] = []
        if by is not None:
            (self._codes, names), self.rows = self.levels(by, "by")
            crossed = table.crossing(by)
            self.headings = list(crossed or [by if is_name(by) else "group"])
            self.names = names if len(self.headings) > 1 else [(name,) for name in names]

    def member(self, group: int) -> np.ndarray:
        return self.rows & (self._codes == group) if self.headings else self.rows

    def positions(self, group: int) -> np.ndarray:
        """Of a group's rows."""
        return self._by_group[group]

    @cached_property
    def _by_group(self) -> list[np.ndarray]:
        rows = np.flatnonzero(self.rows)
        if not self.headings:
            return [rows]
        return [rows[own] for own in rows_by_level(Levels(self._codes[rows], self.names))]

    def describe(self, group: int) -> str:
        name = self.names[group]
        return f"Group {name[0] if len(name) == 1 else name!r}" if name else "The sample"

    def numbers(self, name: Any, argument: str) -> tuple[np.ndarray, np.ndarray]:
        """A copy of a column, and a mask of the `rows` that answered."""
        answered = self.answered(name, argument)
        source = self._table if answered.all() else self._answers
        return source.numbers(name, argument).astype(np.float64), answered

    def levels(self, name: Any, argument: str) -> tuple[Levels, np.ndarray]:
        """Likewise. Only the levels that occur in those rows are kept."""
        answered = self.answered(name, argument)
        codes, names = self._answers.levels(name, argument)
        present = np.bincount(codes[answered], minlength=len(names)) > 0
        if present.sum() > max(1000, self._table.rows // 2):
            raise ValueError(
                f"`{argument}` has {len(names):,} levels in {self._table.rows:,} rows, too few for "
                "each to have an estimate. Merge its levels, or cut it into bands."
            )
        kept = [name for name, there in zip(names, present, strict=True) if there]
        codes = codes if present.all() else renumbered(codes, np.cumsum(present) - 1)
        return Levels(codes, kept), answered

    def answered(self, name: Any, argument: str) -> np.ndarray:
        missing = self._table.missing(name, argument) & self.rows
        label = f"Column {name!r} of `data`" if is_name(name) else f"`{argument}`"
        if not self._omit:
            refuse_missing_rows(missing, label, OMIT)
        if np.array_equal(missing, self.rows):
            raise ValueError(f"{label} is missing in every row, so there is nothing to estimate.")
        return self.rows & ~missing

    def are_columns(self, names: list[Any]) -> bool:
        return all(isinstance(name, str) for name in names) and set(names) <= set(self._table.names)
