"""What `allocate` returns."""

import itertools
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import dot
from expfam_jax._core.errors import Status
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.pickling import versioned
from expfam_jax._core.report import Report
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Current, is_name, near_match
from expfam_jax.families._base.parameters import require_key
from expfam_jax.maxent._areas.controls import Controls, SampleTables
from expfam_jax.maxent._areas.geography import Geography, describe
from expfam_jax.maxent._areas.population import SyntheticPopulation
from expfam_jax.maxent._areas.problem import Allotted, AreaCells
from expfam_jax.maxent._areas.reports import fit_report
from expfam_jax.maxent._areas.synthesis import draw_households
from expfam_jax.maxent._areas.tiles import Tile, Tiles
from expfam_jax.optimize._drivers import Eager


@versioned
class Allocation(Outcome):
    """The weights of one sample in every area. They are computed when you ask for them.

    A `level` is any column of `areas`. The default is the smallest.

    Attributes:
        status: A `Status`. Unless it is OK, the methods raise an error.
        steps: How many steps the solver took.
    """

    status = Status.OK
    _table = Current()

    def __init__(
        self,
        households: SampleTables,
        geography: Geography,
        controls: list[Controls],
        cells: AreaCells,
        allotted: Allotted,
        steps: int,
    ) -> None:
        self._table, self._persons, self._members = households
        self._geography, self._controls, self._cells = geography, controls, cells
        self._allotted, self.steps = allotted, steps

    def weights(self, area: Any, *, level: Any = None) -> np.ndarray:
        """How many of an area's households each row of the sample stands for."""
        self._require_ok()
        (level, names), (tiles, multipliers, places, *_) = (
            self._geography.level(level),
            self._allotted,
        )
        if (area := Spellings(names).own(area)) not in names:
            advice = near_match(area, names)
            raise KeyError(
                f"There is no {level} {area!r}. {advice} For a larger area, pass `level`."
            )
        chosen = np.zeros(len(tiles.sizes))
        chosen[places] = self._geography.within(level) == names.index(area)
        height, found = len(chosen) // len(tiles.spans), np.zeros(len(tiles.features))
        for index in np.unique(np.flatnonzero(chosen) // height):
            start = tiles.spans[index, 0]
            found[start : start + tiles.width] += Eager().run(
                _weights, tiles, multipliers, chosen, index
            )
        return found[self._cells.of_rows] * self._cells.shares

    def total(self, outcome: Any, *, level: Any = None) -> Report:
        """A table of each area's `total` of a column of the sample or of the persons.

        The outcome may also be one value for each row of the sample.
        """
        labels, sums, _ = self._sums(level, outcome, by_level=False)
        return Report(labels, total=sums[:, 1])

    def mean(self, outcome: Any, *, level: Any = None) -> Report:
        """Likewise its `mean`, over persons for a column of theirs. An empty area has NaN."""
        labels, sums, _ = self._sums(level, outcome, by_level=False)
        with np.errstate(invalid="ignore"):
            return Report(labels, mean=sums[:, 1] / sums[:, 0])

    def counts(self, outcome: Any, *, level: Any = None) -> Report:
        """A long table of each area's `count` and `share` of each `level` of a column."""
        labels, sums, names = self._sums(level, outcome, by_level=True)
        labels = {name: [area for area in areas for _ in names] for name, areas in labels.items()}
        with np.errstate(invalid="ignore"):
            shares = sums[:, 1:] / sums[:, :1]
        return Report(
            labels, level=names * len(sums), count=sums[:, 1:].ravel(), share=shares.ravel()
        )

    def balance_table(self) -> Report:
        """A line for each target: its `geography`, `area` and `term`, and the `target` itself.

        Then come what the weights have `fitted`, and the `miss`, which is that less the target. For
        an interval, the target is its nearest point.
        """
        self._require_ok()
        return fit_report(self._geography, self._controls, self._allotted.totals)

    def misses(self) -> Report:
        """The lines of `balance_table` whose exact target or interval is missed."""
        self._require_ok()
        missed = [each != 0 for each in self._allotted.misses]
        return fit_report(self._geography, self._controls, self._allotted.totals, missed)

    def synthesize(self, key: Any) -> SyntheticPopulation:
        """Whole households, as near to the targets as a search by exchanges can bring them.

        Each area gets exactly its size, rounded if it is no whole number. The same key gives the
        same population.
        """
        self._require_ok()
        require_key(key)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())
        areas, rows, totals = draw_households(self._cells, self._allotted, rng)
        return SyntheticPopulation(
            self._geography, self._controls, areas, rows, totals, self._members
        )

    def __repr__(self) -> str:
        if not self.ok:
            return self._describe_failure()
        levels = self._geography.levels
        areas = ", ".join(
            f"{len(own.names):,} of {name}" for name, own in levels.items() if name is not None
        )
        missed = (
            f"{len(self._missed()):,} missed: {self._describe_misses()}"
            if self._missed()
            else "all met"
        )
        rows = len(self._cells.shares)
        return f"Allocation of {rows:,} rows\n  areas    {areas}\n  targets  {missed}"

    @property
    def _households(self) -> SampleTables:
        persons = self._persons and self._persons.current()
        return SampleTables(self._table, persons, self._members)

    def _missed(self) -> list[tuple[Any, Any, str]]:
        misses = self.misses()
        return list(zip(misses["geography"], misses["area"], misses["term"], strict=True))

    def _describe_misses(self, most: int = 8) -> str:
        misses = self.misses()
        worst = np.argsort(-abs(misses["miss"]), kind="stable")[:most]
        each = (
            f"{misses['term'][i]} in {describe(misses['geography'][i], misses['area'][i])} "
            f"by {misses['miss'][i]:+.3g}"
            for i in worst
        )
        more = len(misses["miss"]) - most
        return ", ".join(each) + f" and {more:,} more" * (more > 0)

    def _sums(
        self, level: Any, outcome: Any, *, by_level: bool
    ) -> tuple[Any, np.ndarray, list[Any]]:
        """The areas; their totals of 1, and of the outcome or of its levels; and those levels."""
        self._require_ok()
        (level, areas), sample, cells = self._geography.level(level), self._households, self._cells
        outcome, source = sample.variable(outcome) if is_name(outcome) else (outcome, sample.table)
        codes, names = source.levels(outcome, "outcome") if by_level else (None, [])
        if len(names) > 1000:
            raise ValueError(f"`outcome` has {len(names):,} levels, and the limit is 1,000.")
        columns: Any = (
            (codes == j for j in range(len(names)))
            if by_level
            else [source.numbers(outcome, "outcome")]
        )
        tiles, multipliers, places, *_ = self._allotted
        means = [
            np.bincount(
                cells.of_rows, cells.shares * sample.totals(source, each), len(tiles.features)
            )
            for each in itertools.chain([np.ones(source.rows)], columns)
        ]
        sums = Eager().run(_totals, tiles, multipliers, np.column_stack(means))[places]
        sums = np.column_stack(
            [np.bincount(self._geography.within(level), each) for each in sums.T]
        )
        return {level: areas}, sums, names


def _weights(tiles: Tiles, multipliers: jax.Array, chosen: jax.Array, index: jax.Array) -> Any:
    multipliers, chosen = tiles.rows_of(index, (multipliers, chosen))
    return dot(chosen, tiles.tile(index).weights(multipliers))


def _totals(tiles: Tiles, multipliers: jax.Array, values: jax.Array) -> Any:
    def own(tile: Tile, multipliers: jax.Array) -> Any:
        return dot(
            tile.weights(multipliers), jax.lax.dynamic_slice_in_dim(values, tile.start, tiles.width)
        )

    return tiles.map(own, multipliers)
