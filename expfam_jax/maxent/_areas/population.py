"""What `synthesize` returns."""

from typing import Any

import numpy as np

from expfam_jax._core.pickling import versioned
from expfam_jax._core.report import Report
from expfam_jax.maxent._areas.controls import Controls
from expfam_jax.maxent._areas.geography import Geography
from expfam_jax.maxent._areas.reports import fit_report


@versioned
class SyntheticPopulation:
    """Whole households, each a copy of a row of the sample, in the order of their areas."""

    def __init__(
        self,
        geography: Geography,
        controls: list[Controls],
        areas: np.ndarray,
        rows: np.ndarray,
        totals: list[np.ndarray],
        members: np.ndarray | None,
    ) -> None:
        self._geography, self._controls, self._totals = geography, controls, totals
        self._areas, self._rows, self._members = areas, rows, members

    def to_frame(self, backend: str = "pandas") -> Any:
        """A line for each household: its `row` in the sample, by position, and its areas.

        The backend is "pandas", "polars" or "pyarrow".
        """
        return self._frame({"row": self._rows.copy()}, self._areas, backend)

    def persons(self, backend: str = "pandas") -> Any:
        """A line for each person: its `household`, its `row` among the persons, and its areas.

        The first two are positions, in `to_frame` and in the table of persons.
        """
        if self._members is None:
            raise ValueError("The allocation had no `persons`. Pass them to `allocate`.")
        sizes = np.bincount(self._members, minlength=self._rows.max() + 1)
        own = sizes[self._rows]
        households = np.repeat(np.arange(len(own)), own)
        shifts = (sizes.cumsum() - sizes)[self._rows] - (own.cumsum() - own)
        rows = np.argsort(self._members, kind="stable")[
            np.arange(len(households)) + shifts[households]
        ]
        return self._frame({"household": households, "row": rows}, self._areas[households], backend)

    def balance_table(self) -> Report:
        """As that of the `Allocation`, for these households."""
        return fit_report(self._geography, self._controls, self._totals)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        smallest = self._geography.levels[self._geography.smallest]
        return f"Synthetic population of {len(self):,} households in {len(smallest.names):,} areas"

    def _frame(self, columns: dict[Any, np.ndarray], areas: np.ndarray, backend: str) -> Any:
        for name, (_, names) in self._geography.levels.items():
            if name is not None:
                labels = np.array(names, None if len(set(map(type, names))) == 1 else object)
                columns[f"{name}_" if name in columns else name] = labels[
                    self._geography.within(name)
                ][areas]
        return Report(columns).to_frame(backend)
