"""Calibrating each group of rows to its own targets."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from expfam_jax._core.devices import in_threads
from expfam_jax._core.errors import Status
from expfam_jax._rows import rounding
from expfam_jax._rows.whitening import whiten_source
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Levels, Table, is_name, is_table, near_match, some
from expfam_jax.maxent._dual import batch
from expfam_jax.maxent._dual.fit import Fit
from expfam_jax.maxent._dual.links import link_of
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._dual.problem import Problem
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._survey import layouts
from expfam_jax.maxent._survey.households import heads
from expfam_jax.maxent._survey.margins import read_alike
from expfam_jax.maxent._survey.part import (
    Options,
    Part,
    as_population,
    new_rows,
    relative_bounds,
    size_of,
    solve_part,
    with_shares,
    within,
)
from expfam_jax.maxent._survey.sheets import as_dict
from expfam_jax.maxent._weighting import Weighting

# A batch is worth compiling from this many groups, for those with at most this many rows.
_MANY, _LARGEST = 32, 2**14
_BATCH_ROWS = 2**15


def solve_groups(
    table: Table,
    by: Any,
    targets: Any,
    prior: np.ndarray | None,
    population: Any,
    options: Options,
    members: np.ndarray | None,
    household_targets: Any,
    logs: np.ndarray | None = None,
) -> list[Part]:
    groups = table.levels(by, "by")
    names, rows = groups.names, rows_by_level(groups)
    targets = _by_group("targets", targets, by, names)
    sizes = (
        [None] * len(names)
        if population is None
        else _by_group("population", population, by, names)
    )
    homes = [None] * len(names)
    if household_targets is not None:
        homes = _by_group("household_targets", household_targets, by, names)
    totals = None if prior is None else np.bincount(groups.codes, prior)
    if totals is not None and not totals.all():
        fault = "`prior` is zero" if logs is None else "`log_prior` is -inf"
        raise ValueError(f"{fault} in all of group {names[totals.argmin()]!r}. Drop its rows.")

    if members is not None:
        split = groups.codes != groups.codes[heads(members)[members]]
        if split.any():
            raise ValueError(
                f"The household of row {split.argmax()} lies in more than one group of `by`, so it "
                "cannot have one weight. If its name recurs in each group, cross the two columns, "
                'as in household=("wave", "id").'
            )

    parts: list[Any] = [None] * len(names)
    if len(names) >= _MANY and members is None and logs is None and not options.omit:
        parts = _together(table, names, rows, targets, prior, totals, sizes, options)
    for i in (i for i, part in enumerate(parts) if part is None):
        own = rows[i]
        households = None if members is None else np.unique(members[own], return_inverse=True)[1]
        given = targets[i], None if prior is None else prior[own], sizes[i], options, households
        with within(f"group {names[i]!r}, whose rows are counted by themselves"):
            parts[i] = solve_part(
                table.take(own), *given, homes[i], None if logs is None else logs[own]
            )
            size_of(parts[i : i + 1])  # it sets the group's share

    known = [part.size_is_known for part in parts]
    if any(known) and not all(known):
        raise ValueError(
            f"The population of group {names[known.index(True)]!r} is known, but not that of "
            f"{names[known.index(False)]!r}. Give counts, or `population`, for all groups or none."
        )
    each = zip(with_shares(parts), rows, names, strict=True)
    return [part._replace(rows=own, group=name) for part, own, name in each]


def rows_by_level(levels: Levels) -> list[np.ndarray]:
    order, ends = np.argsort(levels.codes, kind="stable"), np.cumsum(np.bincount(levels.codes))
    return [order[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]


def _by_group(argument: str, given: Any, by: Any, names: list[Any]) -> list[Any]:
    """One entry for each group, in their order."""
    if is_table(given) and not isinstance(given, dict):
        given = layouts.split(argument, given, by)
    if not hasattr(given, "items"):
        raise TypeError(
            f"With `by`, `{argument}` must be a dict with an entry for each of the groups "
            f"{some(names)}, but it is {type(given).__name__}."
        )
    spellings = Spellings(names)
    entries = as_dict(argument, ((spellings.own(k), v) for k, v in given.items()))
    spare = [key for key in entries if key not in spellings]
    if lacking := [name for name in names if entries.get(name) is None]:
        advice = near_match(lacking[0], spare) or "Add it, or drop the group's rows."
        raise ValueError(f"`{argument}` has no entry for the group {some(lacking)}. {advice}")
    if spare:
        column = f"column {by!r}" if is_name(by) else "`by`"
        raise ValueError(f"`{argument}` has groups that {column} lacks: {some(spare)}. Drop them.")
    return [entries[name] for name in names]


def _together(
    table: Table,
    names: list[Any],
    rows: list[np.ndarray],
    targets: list[Any],
    prior: np.ndarray | None,
    totals: Any,
    sizes: list[Any],
    options: Options,
) -> list[Part | None]:
    """Solve in batches the groups that are alike and small. The others are None."""
    parts: list[Part | None] = [None] * len(rows)
    alike = read_alike(table, targets, [as_population(size) for size in sizes])
    if alike is None or not 0 < alike[0].features.shape[1] <= batch.MOST_COLUMNS:
        return parts
    request, goals, populations = alike
    source, (terms, k), limits = request.features, (request.terms, goals.shape[1]), []
    for i, name in enumerate(names):
        with within(f"group {name!r}"):
            limits.append(
                relative_bounds(options, populations[i], None if prior is None else totals[i])
            )
    # A direction that this sample lacks shows in a group's raw moments, which are checked.
    sample = np.random.default_rng(0).choice(table.rows, min(table.rows, 8192), replace=False)
    frame = whiten_source(source.take(sample), np.ones(len(sample)), np.ones(k, bool))
    mean, naming, scale = frame.mean[:k], Naming.of(terms), frame.scale
    allowed = rounding.largest_miss(
        frame.size, frame.spread, np.float64(options.settings.tolerance)
    )
    active, errors = np.ones(k, bool), np.zeros(k)

    def solve(chosen: list[int]) -> None:
        size = _room(len(rows[chosen[0]]))
        padded = np.resize(chosen, max(_BATCH_ROWS // size, 1))
        index, log_prior = (
            np.zeros((len(padded), size), np.intp),
            np.full((len(padded), size), -np.inf),
        )
        shares: list[Any] = [None if prior is None else prior[rows[i]] / totals[i] for i in padded]
        for lane, i in enumerate(padded):
            count = len(rows[i])
            index[lane, :count], index[lane, count:] = rows[i], rows[i][0]
            with np.errstate(divide="ignore"):
                log_prior[lane, :count] = np.log(1 / count if prior is None else shares[lane])
        link = batch.stacked([link_of(options.distance, limits[i]) for i in padded])
        lanes = batch.Lanes(log_prior, (goals[padded] - mean) @ frame.basis, link)
        taken = source.take(index.ravel())
        found, moments = batch.solve_on_own_rows(taken, mean, frame.basis, lanes, options.settings)
        ok = found.ok & (abs(moments - goals[padded]) <= allowed).all(axis=1)
        multipliers = found.x[:, 1:] @ frame.basis.T
        for lane, i in enumerate(chosen):
            count, own = len(rows[i]), shares[lane]
            if not ok[lane] or (own is not None and not own.all()):
                continue
            features = taken.take(slice(lane * size, lane * size + count))
            weights, bounds = found.weights[lane, :count], Bounds(goals[i], goals[i], errors)
            fit: Fit = Fit(
                Status.OK, int(found.steps[lane]), weights, multipliers[lane],
                float(found.x[lane, 0]), goals[i], moments[lane], active, frame.size, scale, False,
            )  # fmt: skip
            problem = Problem(features, bounds, own, limits[i], options.distance)
            total = None if prior is None else float(totals[i])
            parts[i] = Part(
                Weighting(features, own, weights, problem, fit, []), naming,
                partial(new_rows, terms, (count, k), options.prior, total),
                populations[i] or total, populations[i] is not None, total,
            )  # fmt: skip

    by_size: dict[int, list[int]] = {}
    for i, own in enumerate(rows):
        if len(own) <= _LARGEST:
            by_size.setdefault(_room(len(own)), []).append(i)
    batches = [
        each[start : start + step]
        for size, each in by_size.items()
        if len(each) >= _MANY  # each size is compiled anew
        for step in [max(_BATCH_ROWS // size, 1)]
        for start in range(0, len(each), step)
    ]
    list(in_threads(solve, batches))
    return parts


def _room(rows: int) -> int:
    """Two sizes for each doubling, since only groups of one size are solved side by side."""
    step = max(1 << max(rows - 1, 1).bit_length() >> 2, 64)
    return -(-rows // step) * step
