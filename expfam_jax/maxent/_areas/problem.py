"""From areas, their controls and the sample's features to the dual, and back."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat, starmap
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import PASSES, padded_size
from expfam_jax.maxent._areas import dual as duals
from expfam_jax.maxent._areas.controls import Controls
from expfam_jax.maxent._areas.dual import WALL, Dual
from expfam_jax.maxent._areas.geography import Geography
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


class _Rows(NamedTuple):
    """Where each level's areas lie among the rows, some of which only pad, that the dual has."""

    places: list[np.ndarray]
    shapes: list[tuple[int, int]]

    def of(self, level: int, values: np.ndarray) -> np.ndarray:
        out = np.zeros((self.shapes[level][0], *values.shape[1:]), values.dtype)
        out[self.places[level]] = values
        return out

    def flat(self, each: Iterable[Any]) -> np.ndarray:
        """From each level's values by area and term, or whatever broadcasts to that."""
        shapes = ((len(own), k) for own, (_, k) in zip(self.places, self.shapes, strict=True))
        whole = map(np.broadcast_to, each, shapes)
        return np.concatenate([self.of(i, values).ravel() for i, values in enumerate(whole)])

    def by_term(self, values: np.ndarray) -> np.ndarray:
        return self.flat(np.split(values, np.cumsum([k for _, k in self.shapes])[:-1]))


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
    """The cells' first feature is 1, whose target is the size of a smallest area if `known`."""
    count = cells.features.shape[1]
    cure = "Use fewer targets, or allocate one region at a time."
    require_room("The Hessian's blocks", (len(sizes), count, count), float, cure, copies=3)
    is_count = np.array([True, *(term[1] is not None for own in controls for term in own.terms)])
    centre, units = _scales(cells, is_count, centred=bool(known.all()))
    link = link_of("exponential", ratio_bounds or (None if known.all() else (0.0, np.inf)))
    features = (cells.features - centre) / units
    tiles, places = Tiles.of(features, cells.prior, cells.parts, parts, link)

    size = *np.where(known, sizes, [[-np.inf], [np.inf]]), 0 * sizes
    first = Bounds(*map(np.column_stack, zip(size, controls[0].bounds, strict=True)))
    bounds, within = (
        [first, *(own.bounds for own in controls[1:])],
        list(map(geography.within, geography.levels)),
    )
    above = [own.lower.shape for own in bounds[1:]]
    shapes = [(padded_size(areas, PASSES * count**2), k) for areas, k in above]
    rows = _Rows(
        [places, *(np.arange(areas) for areas, _ in above)],
        [(len(tiles.sizes), first.lower.shape[1]), *shapes],
    )
    tiles = tiles._replace(
        sizes=rows.of(0, sizes), ancestors=tuple(rows.of(0, own) for own in within[1:])
    )

    scale = rows.flat(np.bincount(codes, sizes)[:, None] for codes in within)
    shift, unit = scale * rows.by_term(centre), rows.by_term(units)
    scale, is_size = (
        np.maximum(scale, min(1, sizes[sizes > 0].min())),
        rows.by_term(np.arange(count) == 0),
    )
    lower, upper, error = map(rows.flat, zip(*bounds, strict=True))
    active = (unit > 0) & (np.isfinite(lower) | np.isfinite(upper)) & ~(is_size & link.normalised)
    ends = lower - shift, upper - shift, error
    targets = Bounds(*(np.divide(v, unit, out=np.zeros_like(v), where=active) for v in ends))
    problem = Dual(
        tiles, tuple(starmap(rows.of, enumerate(geography.parents()))),
        tuple(np.zeros((*shape, 0)) for shape in rows.shapes),
        Proximal(targets, targets.nearest(0 * scale), 3 * np.sqrt(scale), np.sqrt(scale)),
        active, active & (error == 0) & ~is_size, scale, np.float64(sizes.sum()),
    )  # fmt: skip

    def joined(vector: np.ndarray) -> np.ndarray:
        return tiles.joined(problem.by_level(vector))

    def by_area(vector: np.ndarray) -> list[np.ndarray]:
        own, *others = map(np.take, problem.by_level(vector), rows.places, repeat(0))
        return [own[:, 1:], *others]

    is_zero = problem.has_slack & (targets.upper == 0) & rows.by_term(features.min(axis=0) >= 0)
    if ratio_bounds is not None and ratio_bounds[0] > 0:  # which a count of zero overrides
        problem = problem._replace(tiles=(tiles := tiles._replace(exempt=joined(is_zero))))
    # Halfway to the wall, a zero is met already, and its cells can still come back in a conflict.
    found, misses = _nearest(
        problem, np.where(is_zero, -WALL / 2, 0), settings, bool(is_count.all())
    )
    met = is_zero & (misses == 0)
    sizes = np.where(rows.of(0, known), tiles.sizes, problem.by_level(found.totals)[0][:, 0])
    return Allotted(
        tiles._replace(barred=joined(met)), joined(found.x), places, sizes,
        by_area(np.where(met, 0, found.totals) * unit + shift), by_area(misses * unit),
        tuple(problem.by_level((active & ~is_size) * 1.0)),
    ), found  # fmt: skip


def _scales(
    cells: AreaCells, is_count: np.ndarray, *, centred: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Numbers are measured from their end nearest zero, in units of a typical household."""
    ends = cells.features.min(axis=0), cells.features.max(axis=0)
    centre = np.where(is_count | (not centred), 0, np.clip(0, *ends))
    sizes = abs(cells.features - centre)
    units = cells.prior @ sizes / np.maximum(cells.prior @ (sizes > 0), 1e-300)
    return centre, np.where(is_count | (units == 0), 1, units)


def _nearest(
    problem: Dual, x: np.ndarray, settings: Settings, only_counts: bool
) -> tuple[duals.Solution, np.ndarray]:
    """And the misses. If a higher price makes them no smaller, they are a true conflict."""
    last, steps = np.inf, 0
    while True:
        found = duals.solve(problem, x, replace(settings, max_steps=settings.max_steps - steps))
        problem, steps = found.dual, steps + found.steps
        misses = (found.totals - problem.targets.bounds.nearest(found.totals)) * problem.has_slack
        misses[abs(misses) <= 2 * settings.tolerance * problem.sizes] = 0
        total = abs(misses).sum()
        if found.status or only_counts or not 0 < total < 0.99 * last:
            return found._replace(steps=steps), misses
        problem, x, last = problem._replace(wall=4 * problem.wall), found.x, total
