"""Whole households from an allocation's weights.

A systematic sample gives each area its size, and each cell its weight, rounded up or down. Then
`exchange` mends the misses. Last, each cell's households share out its rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import dot
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import padded_size
from expfam_jax.maxent._areas.exchanges import Draw, exchange
from expfam_jax.maxent._areas.problem import Allotted, AreaCells
from expfam_jax.maxent._areas.tiles import Tiles
from expfam_jax.optimize._drivers import Eager

_GOLDEN = (5**0.5 - 1) / 2


def draw_households(
    cells: AreaCells, allotted: Allotted, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Each household's area and row, and the totals that they give at each level."""
    tiles, multipliers, places, *_ = allotted
    ancestors = [np.arange(len(tiles.sizes)), *tiles.ancestors]
    order = np.lexsort(ancestors)
    sizes = _whole_sizes(allotted.sizes, order)
    drawn = exchange(tiles, multipliers, _first_draw(allotted, sizes, rng), rng)[: sizes.sum()]
    rows = _rows(cells, drawn, np.repeat(np.argsort(order), sizes), rng)

    numbers = np.empty(len(sizes), np.intp)
    numbers[places] = np.arange(len(places))
    features, totals = iter(cells.features.T[1:]), []
    for codes, own in zip([numbers, *tiles.ancestors], allotted.totals, strict=True):
        within = np.repeat(codes, sizes)
        sums = [np.bincount(within, next(features)[drawn], len(own)) for _ in own.T]
        totals.append(np.reshape(sums, own.shape[::-1]).T)
    by_area = np.argsort(areas := np.repeat(numbers, sizes), kind="stable")
    return areas[by_area], rows[by_area], totals


def _whole_sizes(sizes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Rounding a running total of the fractions keeps the size of each larger area too."""
    whole = np.floor(sizes)
    whole[order] += np.diff(np.floor(np.cumsum((sizes - whole)[order]) + 0.5), prepend=0)
    if not whole.any():
        raise ValueError("The areas hold less than one household in all. Give targets in counts.")
    cure = "Allocate one region at a time."
    require_room("The households", (int(whole.sum()),), np.int64, cure, copies=12, host=True)
    return whole.astype(np.int64)


def _first_draw(allotted: Allotted, sizes: np.ndarray, rng: np.random.Generator) -> Draw:
    tiles, multipliers, *_ = allotted
    starts, drawn = sizes.cumsum() - sizes, np.zeros(padded_size(int(sizes.sum())), np.int32)
    misses, expected = np.zeros_like(multipliers), np.zeros(len(tiles.features))
    height = len(sizes) // len(tiles.spans)
    for index in np.arange(tiles.count):
        own, first = slice(index * height, (index + 1) * height), tiles.spans[index, 0]
        given = tiles, multipliers, sizes, rng.random(height), index
        counts, misses[own], weights = Eager().run(_systematic, *given)
        expected[first : first + tiles.width] += weights
        chosen = np.repeat(np.tile(np.arange(tiles.width), height), counts.ravel())
        drawn[starts[own.start] :][: len(chosen)] = first + chosen

    ends, by_level = np.cumsum([each.shape[1] for each in allotted.counted[:-1]], dtype=int), []
    ancestors = np.arange(len(sizes)), *map(np.asarray, tiles.ancestors)
    for codes, counted, part in zip(
        ancestors, allotted.counted, np.split(misses, ends, axis=1), strict=True
    ):
        by_level.append(np.zeros_like(counted))
        np.add.at(by_level[-1], codes, part * counted[codes])
    excess = np.bincount(drawn[: sizes.sum()], minlength=len(expected)) - expected
    return Draw(drawn, starts, sizes, allotted.counted, tuple(by_level), expected, excess)


def _systematic(
    tiles: Tiles, multipliers: Any, sizes: Any, offsets: jax.Array, index: jax.Array
) -> tuple[Any, ...]:
    """One tile's households by area and cell, their misses, and its weights by cell."""
    tile, (multipliers, sizes) = tiles.tile(index), tiles.rows_of(index, (multipliers, sizes))
    weights = tile.weights(multipliers)
    # A parallel sum need not rise, nor stand still at a weight of zero.
    running = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, axis=1), 0), axis=1)
    shares = running / jnp.where(running[:, -1:] > 0, running[:, -1:], 1)
    reached = jnp.floor(shares * sizes[:, None] + offsets[:, None])
    counts = jnp.diff(jnp.where(running == running[:, -1:], sizes[:, None], reached), prepend=0)
    return counts.astype(np.int32), dot(counts - weights, tile.features), weights.sum(axis=0)


def _rows(
    cells: AreaCells, drawn: np.ndarray, ranks: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Steps of the golden ratio spread any run of a cell's households evenly over its rows."""
    order = np.lexsort([ranks, drawn])
    points = (rng.random(len(cells.prior))[drawn[order]] + _GOLDEN * np.arange(len(order))) % 1
    rows = np.flatnonzero(cells.shares)
    rows = rows[np.lexsort([rng.random(len(rows)), cells.of_rows[rows]])]
    ends = np.searchsorted(cells.of_rows[rows], np.arange(len(cells.prior) + 1))
    found, own = np.empty_like(order), drawn[order]
    places = np.searchsorted(np.cumsum(cells.shares[rows]), own + points)
    found[order] = rows[places.clip(ends[own], ends[own + 1] - 1)]
    return found
