"""A sampling design, and the variance under it of a sum with one term per row."""

import functools
import itertools
import zlib
from typing import Any, NamedTuple, TypedDict

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.errors import warn
from expfam_jax._rows.tables import Levels, Table, is_name, near_match
from expfam_jax.maxent._inference.estimate import Figure
from expfam_jax.maxent._inference.intervals import Share, Uncertainty

# A longer list is taken for a column's values.
_MOST_STAGES = 8
_LONELY = ("raise", "certainty", "adjust", "average")


class DesignOptions(TypedDict, total=False):
    cluster: Any
    strata: Any
    fpc: Any
    lonely: str


class Influence(NamedTuple):
    """How an estimate depends on the sample."""

    terms: np.ndarray
    """Each row's share of its error."""
    corrected: np.ndarray
    """The same, scaled up for leverage."""
    load: np.ndarray
    """Each unit's part in its variance, judged by the weights alone."""
    strain: np.ndarray
    """The load, over the degree of freedom that is left to the unit."""

    def plus(self, terms: np.ndarray) -> "Influence":
        return self._replace(terms=self.terms + terms, corrected=self.corrected + terms)

    def times(self, factor: float) -> "Influence":
        squared = factor**2 * self.load, factor**2 * self.strain
        return Influence(factor * self.terms, factor * self.corrected, *squared)

    def less(self, other: "Influence") -> "Influence":
        return Influence(
            self.terms - other.terms,
            self.corrected - other.corrected,
            self.load + other.load,
            self.strain + other.strain,
        )


class _Stage(NamedTuple):
    """Units drawn within parents: the strata at first, and then the units of the stage before."""

    units: np.ndarray
    """Of each row."""
    parents: np.ndarray
    """Of each unit."""
    drawn: np.ndarray
    """In each parent."""
    left: np.ndarray
    """The share of each parent's units that was not drawn."""
    owners: np.ndarray | None
    """If a later stage has strata, which are then the parents: the unit that each lies in."""


class Design:
    """Stages of clusters drawn within strata, with replacement unless there is an `fpc`."""

    def __init__(
        self,
        table: Table,
        cluster: Any = None,
        strata: Any = None,
        fpc: Any = None,
        lonely: str = "raise",
    ) -> None:
        self.lonely = as_choice("lonely", lonely, _LONELY)
        clusters, sizes = _by_stage(table, cluster), _by_stage(table, fpc)
        staged = len(clusters) > 1 and isinstance(strata, list)
        layers = _by_stage(table, strata) if staged else [strata]
        for argument, given in (("fpc", sizes), ("strata", layers)):
            if len(given) > len(clusters):
                raise ValueError(
                    f"`{argument}` lists {len(given)} stages, but `cluster` only {len(clusters)}. "
                    "Give one cluster for each stage, outermost first."
                )
        single = Levels(np.zeros(table.rows, np.intp), [None])
        first = single if layers[0] is None else table.levels(layers[0], "strata")
        self._unit, self.names = "row" if cluster is None else "cluster", first.names
        self._table, self._cluster = table, clusters[0]
        self.stages: list[_Stage] = []
        outer = first.codes
        for name, size, layer in itertools.zip_longest(clusters, sizes, [None, *layers[1:]]):
            above, owners = (
                _nested(table, layer, "strata", outer) if layer is not None else (outer, None)
            )
            units, parents = _nested(table, name, "cluster", above)
            drawn, named = np.bincount(parents), None if self.stages else first.names
            left = 1 - _sampled_share(table, size, above, named, drawn)
            self.stages.append(_Stage(units, parents, drawn, left, owners))
            outer = units
        self.units, self.strata, self.drawn, self.left, _ = self.stages[0]
        self.count = len(self.strata)
        self.alone = (self.drawn == 1) & (self.left > 0)
        """The strata whose variance the sample does not show."""
        adjusted = self.lonely == "adjust" and len(self.drawn) > 1
        if self.alone.any() and (self.lonely == "raise" or (self.alone.all() and not adjusted)):
            where = f"Stratum {first.names[np.argmax(self.alone)]!r}"
            raise ValueError(
                f"{'The sample' if strata is None else where} has only one {self._unit}, so its "
                "variance is unknown. Merge it with a similar stratum, or use smaller clusters. "
                'If other strata have more, lonely="adjust", "average" or "certainty" will do.'
            )

    @classmethod
    def of(cls, table: Table, options: DesignOptions) -> "Design":
        for name in options.keys() - DesignOptions.__annotations__:
            advice = near_match(name, DesignOptions.__annotations__)
            raise TypeError(f"`{name}` is no option, and no part of a design. {advice}")
        return cls(table, **options)

    @property
    def checksum(self) -> int:
        """Equal for two designs that give the same errors."""
        arrays = (part for stage in self.stages for part in stage[:4])
        start = zlib.crc32(self.lonely.encode() * bool(self.alone.any()))
        return functools.reduce(lambda crc, a: zlib.crc32(a.tobytes(), crc), arrays, start)

    def describe(self, unit: int) -> str:
        row = int(np.argmax(self.units == unit))
        if self._cluster is None:
            return f"row {row}"
        codes, names = self._table.levels(self._cluster, "cluster")
        stratum = self.names[self.strata[unit]]
        return f"cluster {names[codes[row]]!r}" + f" of stratum {stratum!r}" * (stratum is not None)

    def freedom(self, rows: np.ndarray) -> int:
        """The units that these rows lie in, less their strata."""
        units = np.flatnonzero(np.bincount(self.units[rows]))
        return max(len(units) - len(np.unique(self.strata[units])), 1)

    def unless_single(self, rows: np.ndarray, what: str, *, refuse: bool = False) -> float:
        """Zero; or NaN, with a warning, if these rows lie in one unit and so show no variance."""
        units = self.units[rows]
        if units.min() < units.max() or self.left[self.strata[units[0]]] == 0:
            return 0.0
        message = (
            f"{what} has its weight in a single {self._unit}, so the standard error is unknown"
        )
        if refuse:
            raise ValueError(f"{message}. Use smaller clusters.")
        warn(f"{message} (NaN).")
        return np.nan

    def deviations(self, terms: np.ndarray) -> np.ndarray:
        """Numbers whose squares add up to the variance of the sum of one term per row.

        A stage adds what the `fpc` before it took away.
        """
        found, reach = list[np.ndarray](), np.ones(len(self.drawn))
        if self.lonely == "average":
            reach = reach * len(self.drawn) / np.count_nonzero(~self.alone)
        fallback = np.full(len(self.drawn), terms.sum() / self.count)
        for units, parents, drawn, left, owners in self.stages:
            if owners is not None:
                reach, fallback = reach[owners], fallback[owners]
            if not reach.any():
                break
            sums = np.bincount(units, terms)
            means = np.bincount(parents, sums) / drawn
            # A lone unit is measured from the mean of all, or later of its parent's peers.
            if self.lonely == "adjust" or (found and self.lonely != "certainty"):
                means = np.where(drawn > 1, means, fallback)
            factor = reach * left * drawn / np.maximum(drawn - 1, 1)
            found.append(np.sqrt(factor)[parents] * (sums - means[parents]))
            reach, fallback = (reach * (1 - left))[parents], means[parents]
        return np.concatenate(found)

    def influence(
        self, terms: np.ndarray, weights: np.ndarray, leverage: Any, *, centred: bool = True
    ) -> Influence:
        """Of residuals under these weights, `centred` on their own mean or else on the sample's."""
        mass = np.bincount(self.units, weights, self.count)
        mass = mass / (mass.sum() or 1)
        # The variance formula allows for the mean of equal units already.
        kept = np.clip(1 - leverage, 0, 1)
        if centred and self.count > 1:
            kept = kept * (1 - mass) / (1 - 1 / self.count)
        corrected = terms / np.sqrt(np.maximum(kept, 0.05))[self.units]
        load = mass**2 * (self.left[self.strata] if len(self.stages) == 1 else 1)
        free = np.maximum(kept * (1 - 1 / self.drawn[self.strata]), 0.5)
        return Influence(terms, corrected, load, load / free)

    def effective_freedom(self, influence: Influence) -> float:
        """Satterthwaite's degrees of freedom."""
        if not (strain := influence.load @ influence.strain) > 0:
            return np.inf
        return max(min(max(influence.load.sum() ** 2 / strain, 2), self.count - len(self.drawn)), 1)

    def figure(
        self,
        value: float,
        influence: Influence,
        *,
        outside: Any = (),
        share: Share | None = None,
        shift: float = 0.0,
    ) -> Figure:
        """`outside` are deviations that do not come from the sample."""
        deviations, passed_on = self.deviations(influence.terms), np.sum(np.square(outside))
        corrected = np.maximum(
            deviations @ deviations, np.sum(self.deviations(influence.corrected) ** 2)
        )
        freedom = self.effective_freedom(influence)
        if passed_on > 0:
            freedom /= max(corrected / (corrected + passed_on), 1e-6) ** 2
        if not any(stage.left.any() for stage in self.stages):  # a census
            share = None
        own = Uncertainty(float(np.sqrt(corrected + passed_on)), float(freedom), share, shift)
        return Figure(float(value), np.append(deviations, outside), own)


def _nested(table: Table, name: Any, argument: str, above: np.ndarray) -> tuple[Any, Any]:
    """Each row's unit, and each unit's parent. A name that recurs in another parent is another."""
    if name is None:
        return np.arange(table.rows), above
    codes, names = table.levels(name, argument)
    cells, units = np.unique(above.astype(np.intp) * len(names) + codes, return_inverse=True)
    return units, cells // len(names)


def _by_stage(table: Table, given: Any) -> list[Any]:
    """A list or a tuple gives one column for each stage, unless it is itself a column."""
    if not isinstance(given, list | tuple) or not given:
        return [given]
    if isinstance(given, tuple) and all(map(is_name, given)) and given in table.names:
        return [given]
    one_per_row = len(given) == table.rows and np.ndim(given[0]) == 0
    return [given] if one_per_row or len(given) > _MOST_STAGES else list(given)


def _sampled_share(
    table: Table, fpc: Any, parents: np.ndarray, names: list[Any] | None, drawn: np.ndarray
) -> np.ndarray:
    """`fpc` is each parent's number of clusters in the population or, up to 1, the share drawn."""
    if fpc is None:
        return np.zeros(len(drawn))
    constant = isinstance(fpc, int | float | np.number) and fpc not in table.names
    values = table.numbers(np.full(table.rows, fpc) if constant else fpc, "fpc")
    each = np.empty(len(drawn))
    each[parents] = values

    def refuse(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            if names is None:
                where = f"the cluster of row {np.argmax(bad[parents])}"
            else:
                name = names[np.argmax(bad)]
                where = "the sample" if name is None else f"stratum {name!r}"
            raise ValueError(
                f"`fpc` {problem} in {where}. It is the number of clusters (or rows) that there "
                "were to draw from, or the share of them that was drawn."
            )

    refuse(np.bincount(parents, each[parents] != values) > 0, "varies")
    refuse(each <= 0, "is not positive")
    if each.max() <= 1:
        return each
    refuse(each < drawn, "is less than the number drawn")
    return drawn / each
