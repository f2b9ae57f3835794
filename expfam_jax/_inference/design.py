"""A sampling design, and the variance under it of a sum with one term per row."""

import copy
import functools
import itertools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.errors import warn
from expfam_jax._core.names import stored_as
from expfam_jax._inference.estimate import Figure, length
from expfam_jax._inference.intervals import Share, Tally, Uncertainty
from expfam_jax._tables.tables import MOST_STAGES, Levels, Table, is_name, near_match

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
        terms, corrected = self.terms - other.terms, self.corrected - other.corrected
        return Influence(terms, corrected, self.load + other.load, self.strain + other.strain)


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


@stored_as("SurveyDesign")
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
        self._sampled: list[np.ndarray] = []
        outer = first.codes
        for name, size, by in itertools.zip_longest(clusters, sizes, [None, *layers[1:]]):
            above, owners = (outer, None) if by is None else _nested(table, by, "strata", outer)
            units, parents = _nested(table, name, "cluster", above)
            drawn, named = np.bincount(parents), None if self.stages else first.names
            sampled = _sampled_share(table, size, above, named, drawn)
            self._sampled.append(sampled)
            self.stages.append(_Stage(units, parents, drawn, 1 - sampled, owners))
            outer = units
        self.units, self.strata, self.drawn, self.left, _ = self.stages[0]
        self.count = len(self.strata)
        self.counts_all = len(sizes) == len(clusters) and all(size is not None for size in sizes)
        """Whether every stage has an `fpc`, so that the `weights` estimate the population."""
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
        return cls(table.paired_with(**options), **options)

    @property
    def checksum(self) -> int:
        """Equal for two designs that give the same errors."""
        arrays = (part for stage in self.stages for part in stage[:4])
        start = zlib.crc32(self.lonely.encode() * bool(self.alone.any()))
        return functools.reduce(lambda crc, a: zlib.crc32(a.tobytes(), crc), arrays, start)

    def weights(self) -> np.ndarray:
        """One over each row's chance of being drawn, as far as `fpc` gives it."""
        pairs = zip(self.stages, self._sampled, strict=True)
        chances = [sampled[stage.parents][stage.units] for stage, sampled in pairs if sampled.any()]
        return 1 / functools.reduce(np.multiply, chances, np.ones(len(self.units)))

    def require_prior(self, groups: Iterable[Any]) -> None:
        """For weights that were fitted with none, and so took the rows of each group as alike."""
        weights = self.weights()
        if any(np.ptp(weights[rows]) > 1e-12 * weights.max() for rows in groups):
            raise ValueError(
                "`fpc` says that the rows had unequal chances of being drawn, but they were "
                "balanced with no `prior`. Pass the design weights as `prior`: in each stratum, "
                "its units in the population over its units in the sample."
            )

    def within(self, rows: np.ndarray) -> "Design":
        """For sums over these rows alone, at a cost that follows their number."""
        return self if len(rows) == len(self.units) else _Subdesign(self, rows)

    def by_finest_unit(self) -> tuple[np.ndarray, "Design"]:
        """Each row's unit at the last stage that has a variance, and the design of those units."""
        finest, other = self.stages[self._depth - 1], copy.copy(self)
        rows = np.empty(len(finest.parents), np.intp)
        rows[finest.units] = np.arange(len(finest.units))
        other.stages = [stage._replace(units=stage.units[rows]) for stage in self.stages]
        other.units = other.stages[0].units
        return finest.units, other

    def unpack(self, deviations: np.ndarray) -> np.ndarray:
        """With an entry for each unit of the whole design."""
        return deviations

    @property
    def sample_freedom(self) -> int:
        return self.count - len(self.drawn)

    @property
    def is_finite(self) -> bool:
        """Whether the units were drawn without replacement."""
        return bool((self.left < 1).any())

    @property
    def _is_census(self) -> bool:
        return not any(stage.left.any() for stage in self.stages)

    @property
    def _depth(self) -> int:
        """A stage adds to the variance only if the one before it has an `fpc`."""
        corrected = ((stage.left < 1).any() for stage in self.stages[:-1])
        return 1 + len(list(itertools.takewhile(bool, corrected)))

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
        return max(len(units) - int(np.count_nonzero(np.bincount(self.strata[units]))), 1)

    def unless_single(self, rows: np.ndarray, what: str, *, refuse: bool = False) -> float:
        """Zero; or NaN, with a warning, if these rows lie in one unit and so show no variance."""
        units = self.units[rows]
        if units.min() < units.max() or self.left[self.strata[units[0]]] == 0:
            return 0.0
        unit = self._unit
        message = f"{what} has its weight in a single {unit}, so the standard error is unknown"
        if refuse:
            raise ValueError(f"{message}. Use smaller clusters.")
        warn(f"{message} (NaN).")
        return np.nan

    def reached(self, rows: np.ndarray | None) -> np.ndarray:
        """A mask of the strata that stand in for a lonely one: those that a domain lies in."""
        if rows is None or not self.alone.any():
            return np.ones(len(self.drawn), bool)
        return np.bincount(self.strata[self.units[rows]], minlength=len(self.drawn)) > 0

    def unless_lonely(self, reached: np.ndarray) -> float:
        """Zero; or NaN, with a warning, if no other stratum was `reached` to stand in."""
        if self.lonely == "certainty" or not reached.any() or not self.alone[reached].all():
            return 0.0
        if self.lonely == "adjust" and reached.sum() > 1:
            return 0.0
        warn(
            f"An estimate rests only on strata with a single {self._unit}, such as "
            f"{self.names[reached.argmax()]!r}, so its standard error is unknown (NaN)."
        )
        return np.nan

    def deviations(self, terms: np.ndarray, reached: np.ndarray) -> np.ndarray:
        """Numbers whose squares add up to the variance of the sum of one term per row.

        A stage adds what the `fpc` before it took away.
        """
        found, reach, widening = list[np.ndarray](), np.ones(len(self.drawn)), 1.0
        if self.lonely == "average":
            widening = reached.sum() / max(np.count_nonzero(reached & ~self.alone), 1)
        fallback = reached * terms.sum() / max(self.drawn[reached].sum(), 1)
        for units, parents, drawn, left, owners in self.stages[: self._depth]:
            if owners is not None:
                reach, fallback = reach[owners], fallback[owners]
            sums = np.bincount(units, terms)
            means = np.bincount(parents, sums) / drawn
            # A lone unit is measured from the mean of all, or later of its parent's peers.
            if self.lonely == "adjust" or (found and self.lonely != "certainty"):
                means = np.where(drawn > 1, means, fallback)
            factor = widening * reach * left * drawn / np.maximum(drawn - 1, 1)
            found.append(np.sqrt(factor)[parents] * (sums - means[parents]))
            found += self._absent(parents, drawn, np.sqrt(factor) * means)
            reach, fallback, widening = (reach * (1 - left))[parents], means[parents], 1.0
        return np.concatenate(found)

    def _absent(
        self, parents: np.ndarray, drawn: np.ndarray, means: np.ndarray
    ) -> list[np.ndarray]:
        """The deviations of the units that hold none of the rows."""
        return []

    def influence(
        self, terms: np.ndarray, weights: np.ndarray, leverage: Any, *, centred: bool = True
    ) -> Influence:
        """Of residuals under these weights, `centred` on their own mean or else on the sample's."""
        mass = np.bincount(self.units, weights, len(self.strata))
        mass = mass / (mass.sum() or 1)
        # The variance formula allows for the mean of equal units already.
        kept = np.broadcast_to(np.clip(1 - leverage, 0, 1), mass.shape)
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
        return max(min(max(influence.load.sum() ** 2 / strain, 2), self.sample_freedom), 1)

    def figure(
        self,
        value: float,
        influence: Influence,
        *,
        outside: Any = (),
        share: Share | None = None,
        shift: float = 0.0,
        rows: np.ndarray | None = None,
    ) -> Figure:
        """`outside` are deviations that do not come from the sample.

        `rows` is a mask of a domain, if no other row has a term.
        """
        reached = self.reached(rows)
        deviations = self.deviations(influence.terms, reached)
        widened = self.deviations(influence.corrected, reached)
        corrected, passed_on = np.maximum(length(deviations), length(widened)), length(outside)
        if not np.isnan(corrected):
            unknown = self.unless_lonely(reached)
            deviations, corrected = deviations + unknown, corrected + unknown
        freedom = self.effective_freedom(influence)
        if passed_on > 0:
            freedom /= max(corrected / np.hypot(corrected, passed_on), 1e-3) ** 4
        if self._is_census:
            share = None
        own = Uncertainty(float(np.hypot(corrected, passed_on)), float(freedom), share, shift)
        deviations = np.append(deviations, outside) if len(outside) else deviations
        most, error = max(self.sample_freedom, 1), length(deviations)
        tally = Tally(most, most, error=error)
        return Figure(float(value), deviations, own._replace(tally=tally))


class _Subdesign(Design):
    """Only the units and strata that some rows lie in.

    A parent's other units all have a sum of zero, so one deviation stands for them together.
    """

    sample_freedom, is_finite, _is_census, _depth = 0, False, False, 1

    def __init__(self, whole: Design, rows: np.ndarray) -> None:
        vars(self).update(vars(whole), stages=[])
        self.sample_freedom, self.is_finite = whole.sample_freedom, whole.is_finite
        self._is_census, self._depth = whole._is_census, whole._depth
        self._whole, self._places = whole, list[tuple[np.ndarray, np.ndarray]]()
        for units, parents, drawn, left, owners in whole.stages:
            present, units = numbered(units[rows])
            kept, parents = numbered(parents[present])
            if owners is not None:
                owners = np.searchsorted(self._places[-1][0], owners[kept])
            self.stages.append(_Stage(units, parents, drawn[kept], left[kept], owners))
            self._places.append((present, kept))
        self.units, self.strata, self.drawn, self.left, _ = self.stages[0]
        self.alone = whole.alone[self._places[0][1]]
        if self.alone.any():
            self.names = [whole.names[i] for i in self._places[0][1]]

    def _absent(
        self, parents: np.ndarray, drawn: np.ndarray, means: np.ndarray
    ) -> list[np.ndarray]:
        return [-np.sqrt(drawn - np.bincount(parents)) * means]

    def unpack(self, deviations: np.ndarray) -> np.ndarray:
        found = []
        for i, (present, kept) in enumerate(self._places[: self._depth]):
            whole, own = self._whole.stages[i], self.stages[i]
            units, others, deviations = np.split(deviations, np.cumsum([len(present), len(kept)]))
            each = np.zeros(len(whole.drawn))
            each[kept] = others / np.sqrt(np.maximum(own.drawn - np.bincount(own.parents), 1))
            found.append(each[whole.parents])
            found[-1][present] = units
        return np.concatenate(found)


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and each one's place among them. Counting beats a sort."""
    if keys.max(initial=0) > 16 * len(keys):
        return np.unique(keys, return_inverse=True)
    there = np.bincount(keys) > 0
    return np.flatnonzero(there), (np.cumsum(there) - 1)[keys]


def _nested(table: Table, name: Any, argument: str, above: np.ndarray) -> tuple[Any, Any]:
    """Each row's unit, and each unit's parent. A name that recurs in another parent is another."""
    if name is None:
        return np.arange(table.rows), above
    codes, names = table.levels(name, argument)
    cells, units = numbered(above.astype(np.intp) * len(names) + codes)
    return units, cells // len(names)


def _by_stage(table: Table, given: Any) -> list[Any]:
    """A list or a tuple gives one column for each stage, unless it is itself a column."""
    if not isinstance(given, list | tuple) or not given:
        return [given]
    if isinstance(given, tuple) and all(map(is_name, given)) and given in table.names:
        return [given]
    one_per_row = len(given) == table.rows and np.ndim(given[0]) == 0
    return [given] if one_per_row or len(given) > MOST_STAGES else list(given)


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
