"""`allocate`: one sample, weighted to the targets of every area at once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status, warn
from expfam_jax._core.outcome import FAILURES, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Answers, Table, near_match, some
from expfam_jax.maxent import _targets
from expfam_jax.maxent._areas.allocation import Allocation
from expfam_jax.maxent._areas.controls import Controls, SampleTables, read_controls
from expfam_jax.maxent._areas.geography import Geography
from expfam_jax.maxent._areas.problem import AreaCells, allot
from expfam_jax.maxent._areas.sizes import sizes_of
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._feasibility.failure import require_reachable


def allocate(
    sample: Any,
    targets: Mapping[Any, Any],
    *,
    areas: Any = None,
    prior: Any = None,
    size: Any = None,
    within: Any = None,
    persons: Any = None,
    household: Any = None,
    ratio_bounds: Any = None,
    conflicts: str = "raise",
    absent: str = "raise",
    tolerance: float = 1e-9,
    max_steps: int = 500,
    progress: ProgressOption = False,
    throw: bool = True,
) -> Allocation:
    """Find, for every small area, the weights closest to the prior that meet all the targets.

    The sample is not copied for each area. All is computed in float64.

    Args:
        sample: A table with a row for each household, or for whatever is to be allocated.
        targets: For each level of area, such as "zone", a long table in counts. Its columns are
            that level, `variable`, `level` and `value`. With a blank `level`, the value is the
            total of a column of numbers. A `standard_error` makes a target soft, and `lower` and
            `upper` in place of `value` make it an interval. The key None is the whole population.
        areas: A table with a row for each smallest area, and a column for each level. It is not
            needed if there is only one level.
        prior: The sample's weights, or the name of their column. Only their ratios matter.
        size: A column of `areas` with each one's number of households. By default that is the total
            of its margins.
        within: A column of both `sample` and `areas`. An area draws only on the rows that share it.
        persons: A table of the households' members. A target on one of its columns counts persons.
        household: The column by which `persons` and `sample` name their households.
        ratio_bounds: (lower, upper) for the ratio of each weight to the prior, scaled to the area's
            size. A target of zero overrides the lower one.
        conflicts: If no weights meet all the targets, "raise" names those in conflict. "nearest"
            keeps each area's size, and makes the sum of the absolute misses least.
        absent: What a table of targets means if it has no row for an area's level of a variable:
            "raise", "zero", or "free" for no target.
        tolerance: On each target's miss, as a share of its area's size.
        max_steps: The most steps that the solver may take.
        progress: True shows each step on stderr; a function is called with (step, error).
        throw: If False, a failure gives a result that is not `ok`, and no error.

    Raises:
        InfeasibleError: Targets conflict. Its `constraints` are (level, area, term) for each miss
            of the nearest weights, and its `nearest` is that `Allocation`.
        ConvergenceError: The solver stopped short.
    """
    settings = Settings.checked(tolerance, max_steps)
    conflicts = as_choice("conflicts", conflicts, ("raise", "nearest"))
    absent = as_choice("absent", absent, ("raise", "zero", "free"))
    if ratio_bounds is not None:
        ratio_bounds = tuple(map(float, _targets.ratio_limits(ratio_bounds, _targets.as_float64)))
    table = Table(sample, "sample").paired_with(prior=prior)
    households = _households(table, persons, household)
    areas, targets = _areas(areas, targets)
    geography = Geography.of(areas, list(targets))
    order = np.argsort(geography.levels[geography.smallest].codes)

    controls, features = [], [np.ones(table.rows)]
    for level, (_, names) in geography.levels.items():
        own, columns = Controls.none(len(names)), list[np.ndarray]()
        if level in targets:
            own, columns = read_controls(targets[level], level, names, households, absent)
        controls.append(own)
        features += columns
    sizes, known = sizes_of(
        geography, controls, None if size is None else _sizes(areas, size)[order]
    )
    weights = table.weights(prior, "prior")
    weights = np.ones(table.rows) if weights is None else weights / weights.max()
    rows, parts = _parts(table, areas, within, weights, order)
    cells = AreaCells.of(features, weights, rows)

    try:
        if ratio_bounds is not None:
            require_reachable(*ratio_bounds)
        with reporting(progress) as on_step:
            given = parts, sizes, known, ratio_bounds, replace(settings, on_step=on_step)
            allotted, found = allot(geography, controls, cells, *given)
        if found.status != Status.OK:
            more = "Raise `max_steps`" if found.status == Status.MAX_STEPS else "Raise `tolerance`"
            raise ConvergenceError(
                f"The allocation stopped short of its targets after {found.steps} steps "
                f"({found.status.name}). {more}, or loosen the targets or `ratio_bounds`.",
                status=found.status,
                steps=found.steps,
            )
        result = Allocation(households, geography, controls, cells, allotted, found.steps)
        if conflicts == "raise" and (missed := result._missed()):
            bounds = " with `ratio_bounds`" * bool(ratio_bounds)
            raise InfeasibleError(
                f"The targets conflict{bounds}. The nearest weights miss {len(missed):,} of them: "
                f"{result._describe_misses()}. Correct or loosen the targets of those areas, or "
                'pass conflicts="nearest", whose `misses` lists them all.',
                constraints=missed,
                nearest=result,
            )
    except FAILURES as error:
        fail(error, throw)
        return Allocation._failed(error)
    return result


def _households(table: Table, persons: Any, household: Any) -> SampleTables:
    if (persons is None) != (household is None):
        raise TypeError(
            "`persons` and `household`, the column that ties them to `sample`, go together."
        )
    if persons is None:
        return SampleTables(table, None, None)
    people = Table(persons, "persons")
    codes, names = table.levels(household, "household")
    if len(names) < table.rows:
        repeated = names[np.bincount(codes).argmax()]
        raise ValueError(
            f"`sample` must have one row for each household, but repeats {repeated!r}."
        )
    members = _matched(people, household, names)
    if (empty := np.bincount(members, minlength=len(names)) == 0).any():
        warn(
            f"{empty.sum():,} households of `sample`, such as {names[empty.argmax()]!r}, have no "
            "row in `persons`, and count as having no members."
        )
    return SampleTables(table, people, np.argsort(codes)[members])


def _areas(areas: Any, targets: Any) -> tuple[Table, dict[Any, Any]]:
    """And the targets, by the levels as `areas` spells them."""
    if not isinstance(targets, Mapping) or not targets or "variable" in targets:
        raise TypeError(
            '`targets` must be a dict from each level to its table, as in {"zone": zones}.'
        )
    levels = [level for level in targets if level is not None]
    if areas is None:
        if len(levels) != 1:
            raise TypeError(
                "Pass `areas`: a row for each smallest area, and a column for each level."
            )
        own = Table(targets[levels[0]], f"targets[{levels[0]!r}]")
        areas = {
            levels[0]: np.array(Answers(own).levels(Spellings(own.names).own(levels[0])).names)
        }
    table = Table(areas, "areas")
    filled = ~np.all([table.missing(name) for name in table.names], axis=0)
    table, known = (
        table if filled.all() else table.take(np.flatnonzero(filled)),
        Spellings(table.names),
    )
    for level in levels:
        if known.own(level) not in table.names:
            raise ValueError(
                f"`targets` has the level {level!r}, but `areas` has no such column. For targets "
                f"of the whole population, use the key None. {near_match(level, table.names)}"
            )
    return table, {
        level if level is None else known.own(level): own for level, own in targets.items()
    }


def _sizes(areas: Table, size: Any) -> np.ndarray:
    sizes = areas.numbers(size, "size").astype(float)
    if sizes.min() < 0:
        raise ValueError(f"`size` must not be negative, but is in row {sizes.argmin()} of `areas`.")
    return sizes


def _parts(
    table: Table, areas: Table, within: Any, prior: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The part of the sample of each row, or −1 if no area has it; and of each smallest area."""
    if within is None:
        return np.zeros(table.rows, np.intp), np.zeros(areas.rows, np.intp)
    codes, names = table.levels(within, "within")
    used, parts = np.unique(_matched(areas, within, names)[order], return_inverse=True)
    if not (mass := np.bincount(codes, prior)[used]).all():
        name = names[used[mass.argmin()]]
        raise ValueError(f"No row of `sample` with {within} {name!r} has any `prior`.")
    numbers = np.full(len(names), -1)
    numbers[used] = range(len(used))
    return numbers[codes], parts


def _matched(table: Table, column: Any, names: list[Any]) -> np.ndarray:
    """Each row's place among the `names` that the same column has in the sample."""
    codes, own = table.levels(Spellings(table.names).own(column))
    spellings, places = Spellings(names), {name: i for i, name in enumerate(names)}
    if strays := [name for name in own if spellings.own(name) not in places]:
        raise ValueError(
            f"Column {column!r} of `{table.argument}` has {some(strays)}, which `sample` lacks."
        )
    return np.array([places[spellings.own(name)] for name in own])[codes]
