"""From areas, their controls and the sample's features to the dual, and back."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import PASSES, padded_size
from expfam_jax.maxent._areas import dual as duals
from expfam_jax.maxent._areas.controls import Controls
from expfam_jax.maxent._areas.dual import WALL, Dual
from expfam_jax.maxent._areas.geography import Geography, describe
from expfam_jax.maxent._areas.tiles import Tiles
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.links import link_of
from expfam_jax.maxent._dual.penalty import Bounds, Proximal


class AreaCells(NamedTuple):
    """The distinct rows of the sample, in the order of their parts."""

    features: np.ndarray
    prior: np.ndarray
    parts: np.ndarray
    of_rows: np.ndarray
    shares: np.ndarray
    """Each row's share of its cell."""

    @classmethod
    def of(cls, features: list[np.ndarray], prior: np.ndarray, parts: np.ndarray) -> "AreaCells":
        """A row with no prior, or in a part that no area has (−1), gets a share of zero."""
        rows = np.flatnonzero((prior > 0) & (parts >= 0))
        codes = parts[rows].astype(np.int64)
        for column in features:
            values, inner = np.unique(column[rows], return_inverse=True)
            if codes.max() >= 2**62 // len(values):
                codes = np.unique(codes, return_inverse=True)[1]
            codes = codes * len(values) + inner
        _, first, codes = np.unique(codes, return_index=True, return_inverse=True)
        cells, shares, first = np.zeros(len(prior), np.intp), np.zeros(len(prior)), rows[first]
        mass = np.bincount(codes, prior[rows])
        cells[rows], shares[rows] = codes, prior[rows] / mass[codes]
        return cls(np.column_stack([f[first] for f in features]), mass, parts[first], cells, shares)


class Allotted(NamedTuple):
    """Lists have an array for each level, with a row for each area and a column for each term."""

    tiles: Tiles
    multipliers: np.ndarray
    """Of each place in the tiles, joined with its ancestors'."""
    places: np.ndarray
    """Of each smallest area."""
    sizes: np.ndarray
    """Of each place: its target if it has one, and else what the weights add up to."""
    totals: list[np.ndarray]
    misses: list[np.ndarray]
    """Zero where a target is met, or is soft."""
    counted: tuple[np.ndarray, ...]
    """In the rows and columns of the dual: 1 where there is a target, other than a size."""


def sizes_of(
    geography: Geography, controls: list[Controls], given: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each smallest area's households, and whether that is a target and no mere prior."""
    sizes = np.full(len(controls[0].bounds.lower), np.nan) if given is None else given
    known = ~np.isnan(sizes := np.where(np.isnan(sizes), _size(controls[0], exact=True), sizes))
    smallest = geography.levels[geography.smallest]
    for own, level in zip(controls, geography.levels.values(), strict=True):
        codes, unknown = level.codes[np.argsort(smallest.codes)], np.isnan(sizes)
        rest = _size(own, exact=False) - np.bincount(codes, np.nan_to_num(sizes))
        shares = rest.clip(0) / np.maximum(np.bincount(codes, unknown), 1)
        sizes = np.where(unknown, shares[codes], sizes)
    if np.isnan(sizes).any():
        area = describe(geography.smallest, smallest.names[np.isnan(sizes).argmax()])
        raise ValueError(
            f"Nothing says how many households {area} has. Give it a margin of a household's "
            "column, with a value for each level, or name a column of `areas` as `size`."
        )
    if not sizes.any():
        raise ValueError("Every area has a size of zero, so there is nothing to allocate.")
    return sizes, known


def _size(controls: Controls, *, exact: bool) -> np.ndarray:
    """The lower median of the margins' totals, which leaves the least sum of misses."""
    lower, upper, error = controls.bounds
    with np.errstate(invalid="ignore"):
        middle = (
            np.where((lower < upper) | (error > 0), np.nan, lower) if exact else (lower + upper) / 2
        )
        totals = [middle[:, margin].sum(axis=1) for margin in controls.margins]
    totals = np.column_stack([*totals, np.full(len(lower), np.nan)])
    ordered = np.sort(np.where(np.isfinite(totals), totals, np.nan), axis=1)
    return ordered[np.arange(len(lower)), (np.isfinite(ordered).sum(axis=1) - 1) // 2]


def allot(
    geography: Geography,
    controls: list[Controls],
    cells: AreaCells,
    parts: np.ndarray,
    sizes: np.ndarray,
    known: np.ndarray,
    ratio_bounds: Any,
    settings: Settings,
) -> tuple[Allotted, duals.Solution]:
    """The cells' first feature is 1, and the smallest areas have their size as its target."""
    count = cells.features.shape[1]
    cure = "Use fewer targets, or allocate one region at a time."
    require_room("The Hessian's blocks", (len(sizes), count, count), float, cure, copies=3)
    first = np.where(known, sizes, [[-np.inf], [np.inf]])
    bounds = [each.bounds for each in controls]
    bounds[0] = Bounds(
        *(np.column_stack(pair) for pair in zip((*first, 0 * sizes), bounds[0], strict=True))
    )
    splits = np.cumsum([each.lower.shape[1] for each in bounds])[:-1]
    is_count = np.array([True, *(term[1] is not None for each in controls for term in each.terms)])

    # A column of numbers is measured from a bound of its own, so that no offset costs digits.
    low, high = cells.features.min(axis=0), cells.features.max(axis=0)
    centre = np.where(is_count | ~known.all(), 0, np.clip(0, low, high))
    features = cells.features - centre
    units = cells.prior @ abs(features) / np.maximum(cells.prior @ (features != 0), 1e-300)
    units = np.where(is_count | (units == 0), 1, units)
    limits = ratio_bounds or (None if known.all() else (0.0, np.inf))
    tiles, places = Tiles.of(
        features / units, cells.prior, cells.parts, parts, link_of("exponential", limits)
    )

    parents, rows = (
        geography.parents(),
        [places, *(np.arange(len(each.lower)) for each in bounds[1:])],
    )
    rooms = [len(tiles.sizes), *(padded_size(len(own), PASSES * count**2) for own in rows[1:])]
    level_sizes, ancestors = [sizes], [np.arange(len(sizes))]
    for codes in parents:
        level_sizes.append(np.bincount(codes, level_sizes[-1]))
        ancestors.append(codes[ancestors[-1]])

    def spread_out(level: int, values: np.ndarray) -> np.ndarray:
        out = np.zeros((rooms[level], *values.shape[1:]), values.dtype)
        out[rows[level]] = values
        return out

    def flat(each: Any) -> np.ndarray:
        whole = (np.broadcast_to(v, b.lower.shape) for v, b in zip(each, bounds, strict=True))
        return np.concatenate([spread_out(i, values).ravel() for i, values in enumerate(whole)])

    shift = flat(
        size[:, None] * own for size, own in zip(level_sizes, np.split(centre, splits), strict=True)
    )
    unit = flat(np.split(units, splits))
    unit, (lower, upper, error) = np.where(unit, unit, 1), map(flat, zip(*bounds, strict=True))
    scale = flat(size[:, None] for size in level_sizes)
    scale = np.maximum(scale, min(1, sizes[sizes > 0].min()))
    is_size = flat([np.arange(splits[0] if len(splits) else count) == 0, *[False] * len(splits)])
    active = flat([True] * len(bounds)) & (np.isfinite(lower) | np.isfinite(upper))
    active &= ~(is_size & tiles.link.normalised)
    lower, upper, error = (
        np.where(active, v / unit, 0) for v in (lower - shift, upper - shift, error)
    )
    is_zero = active & (upper == 0) & (error == 0) & flat(np.split(low >= centre, splits))

    tiles = tiles._replace(
        sizes=spread_out(0, sizes), ancestors=tuple(spread_out(0, a) for a in ancestors[1:])
    )
    targets = Bounds(lower, upper, error)
    problem = Dual(
        tiles, tuple(spread_out(i, codes) for i, codes in enumerate(parents)),
        tuple(np.zeros((room, each.lower.shape[1], 0)) for room, each in zip(rooms, bounds, strict=True)),
        Proximal(targets, targets.nearest(0 * scale), 3 * np.sqrt(scale), np.sqrt(scale)),
        active, active & (error == 0) & ~is_size, scale, np.float64(sizes.sum()),
    )  # fmt: skip

    def joined(vector: np.ndarray) -> np.ndarray:
        own, *above = problem.by_level(vector)
        return np.hstack(
            [own, *(v[codes] for v, codes in zip(above, tiles.ancestors, strict=True))]
        )

    if ratio_bounds is not None and ratio_bounds[0] > 0:  # which a count of zero overrides
        problem = problem._replace(tiles=tiles._replace(barred=joined(is_zero)))
    found, misses = _nearest(problem, np.where(is_zero, -WALL / 2, 0), settings, is_count.all())
    met = is_zero & (misses == 0)
    tiles = tiles._replace(barred=joined(met))

    def by_area(vector: np.ndarray) -> list[np.ndarray]:
        each = [own[at] for own, at in zip(problem.by_level(vector), rows, strict=True)]
        return [each[0][:, 1:], *each[1:]]

    totals = by_area(np.where(met, 0, found.totals) * unit + shift)
    sizes = np.where(spread_out(0, known), tiles.sizes, problem.by_level(found.totals)[0][:, 0])
    counted = tuple(problem.by_level((active & ~is_size) * 1.0))
    return Allotted(
        tiles, joined(found.x), places, sizes, totals, by_area(misses * unit), counted
    ), found


def _nearest(
    problem: Dual, x: np.ndarray, settings: Settings, only_counts: bool
) -> tuple[duals.Solution, np.ndarray]:
    """And the misses. If a higher price for them makes them no smaller, they are a true conflict."""
    last, steps = np.inf, 0
    while True:
        found = duals.solve(
            problem, x, Settings(settings.tolerance, settings.max_steps - steps, settings.on_step)
        )
        problem, steps = found.dual, steps + found.steps
        misses = (found.totals - problem.targets.bounds.nearest(found.totals)) * problem.has_slack
        misses[abs(misses) <= 10 * settings.tolerance * problem.sizes] = 0
        total = abs(misses).sum()
        if found.status or only_counts or not 0 < total < 0.99 * last:
            return found._replace(steps=steps), misses
        problem, x, last = problem._replace(wall=4 * problem.wall), found.x, total
