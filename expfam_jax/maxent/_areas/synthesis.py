"""Whole households from an allocation's weights.

A systematic sample gives each area its size, and each cell its weight, rounded up or down. Then
households are exchanged for others wherever that lowers the sum of the squared misses, with each
newcomer drawn by weight from those that help alike. Last, each cell's households share its rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import padded_size
from expfam_jax.maxent._areas.geography import Geography
from expfam_jax.maxent._areas.problem import Allotted, AreaCells
from expfam_jax.maxent._areas.tiles import Tile, Tiles
from expfam_jax.optimize._drivers import Eager

# Each round tries so many of an area's households. The search ends after so many with little gain.
_TRIED, _PATIENCE, _MOST_ROUNDS = 8, 10, 300
# In squared households, what one unit of a newcomer's log weight is worth.
_TEMPERATURE = 0.05
_GOLDEN = (5**0.5 - 1) / 2


class _Search(NamedTuple):
    cells: Array
    """Of each household. Those of an area lie together, from its `start`."""
    starts: Array
    sizes: Array
    counted: tuple[Array, ...]
    """For each level, by area and feature: 1 if there is a target."""
    misses: tuple[Array, ...]
    """Likewise, the households' total less that of the weights."""


def draw_households(
    geography: Geography, cells: AreaCells, allotted: Allotted, seed: list[int]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Each household's area and row, and the totals that they give at each level."""
    rng, driver, (tiles, multipliers, places, *_) = np.random.default_rng(seed), Eager(), allotted
    expected = driver.run(_totals, tiles, multipliers)
    ancestors = [np.arange(len(expected)), *tiles.ancestors]
    # Rounding a running total keeps the size of each larger area too.
    order, sizes = np.lexsort(ancestors), np.zeros(len(expected), np.int64)
    near = np.where(
        abs(expected[:, 0] - expected[:, 0].round()) < 1e-6 * (1 + expected[:, 0]) ** 0.5,
        expected[:, 0].round(),
        expected[:, 0],
    )
    sizes[order] = np.diff(np.floor(np.cumsum(near[order]) + 0.5), prepend=0)
    count, starts = int(sizes.sum()), sizes.cumsum() - sizes
    if not count:
        raise ValueError(
            "The areas hold less than one household in all. Give the targets in counts."
        )
    require_room(
        "The households", (count,), np.int64, "Allocate one region at a time.", 12, host=True
    )

    drawn, height = np.zeros(padded_size(count), np.int32), len(sizes) // len(tiles.spans)
    totals = np.zeros_like(expected)
    for index in range(tiles.count):
        own = slice(index * height, (index + 1) * height)
        counts, totals[own] = driver.run(
            _systematic, tiles, multipliers, sizes, rng.random(height), np.int64(index)
        )
        chosen = np.repeat(np.tile(np.arange(tiles.width), height), counts.ravel())
        drawn[starts[own.start] :][: len(chosen)] = tiles.spans[index, 0] + chosen

    ends = np.cumsum([0, *(each.shape[1] for each in allotted.counted)])
    misses = tuple(
        np.array([np.bincount(codes, each, len(counted)) for each in (totals - expected).T[a:b]])
        .reshape(b - a, len(counted))
        .T
        * counted
        for codes, counted, a, b in zip(
            ancestors, allotted.counted, ends[:-1], ends[1:], strict=True
        )
    )
    search, losses = _Search(drawn, starts, sizes, allotted.counted, misses), [np.inf] * _PATIENCE
    while len(losses) < _MOST_ROUNDS and 1e-6 < losses[-1] <= 0.98 * losses[-_PATIENCE]:
        random = rng.random((len(sizes), _TRIED)), rng.integers(2**32, size=2, dtype=np.uint32)
        search, loss = driver.run(_exchange, tiles, multipliers, search, *random)
        losses.append(float(loss))

    areas = np.empty(len(sizes), np.intp)
    areas[places] = np.arange(len(places))
    areas, drawn = np.repeat(areas, sizes), search.cells[:count]
    rows = _rows(cells, drawn, np.repeat(np.argsort(order), sizes), rng)
    by_area, totals = np.argsort(areas, kind="stable"), []
    features = iter(cells.features.T[1:])
    for codes, own in zip(ancestors, allotted.totals, strict=True):
        within = areas if codes is ancestors[0] else np.repeat(codes, sizes)
        sums = [np.bincount(within, next(features)[drawn], len(own)) for _ in range(own.shape[1])]
        totals.append(np.reshape(sums, own.shape[::-1]).T)
    return areas[by_area], rows[by_area], totals


def _totals(tiles: Tiles, multipliers: jax.Array) -> jax.Array:
    return tiles.map(lambda tile, own: dot(tile.weights(own), tile.features), multipliers)


def _systematic(
    tiles: Tiles, multipliers: Any, sizes: Any, offsets: jax.Array, index: jax.Array
) -> Any:
    """One tile's counts of households by area and cell, and their totals."""
    tile, (multipliers, sizes) = tiles.tile(index), tiles.rows_of(index, (multipliers, sizes))
    weights = tile.weights(multipliers)
    running = jnp.cumsum(weights, axis=1)
    # A parallel sum need not rise, nor stand still at a weight of zero.
    running = jax.lax.cummax(jnp.where(weights > 0, running, 0), axis=1)
    shares = running / jnp.where(running[:, -1:] > 0, running[:, -1:], 1)
    reached = jnp.where(
        shares > 1 - 1e-15, sizes[:, None], jnp.floor(shares * sizes[:, None] + offsets[:, None])
    )
    counts = jnp.diff(reached * (running > 0), prepend=0)
    return counts.astype(np.int32), dot(counts, tile.features)


def _exchange(
    tiles: Tiles, multipliers: jax.Array, search: _Search, draws: jax.Array, bits: jax.Array
) -> Any:
    """One round. All areas propose their best exchange, and then each in turn makes it if it still helps."""
    tried = search.starts[:, None] + (draws * search.sizes[:, None]).astype(int)
    counted, misses = (tiles.joined(list(each)) for each in (search.counted, search.misses))

    def propose(
        tile: Tile, multipliers: Any, counted: Any, misses: Any, leaving: Any, place: Any
    ) -> Any:
        """The change of the squared misses is 2m·(g − f) + |g − f|², if g takes the place of f."""
        old, new = tiles.features[leaving] * counted[:, None], tile.features
        weights = tile.weights(multipliers)
        noise = jax.random.uniform(
            jax.random.fold_in(bits, place[0]), weights.shape, np.float32, 1e-9
        )
        appeal = jnp.where(
            weights > 1e-6, jnp.log(weights.astype(np.float32) / -jnp.log(noise)), -jnp.inf
        )
        arriving = (
            2 * dot(misses, new.T)
            + dot(counted, (new**2).T)
            - _TEMPERATURE * (appeal - appeal.max(axis=1, keepdims=True))
        )
        changes = (
            arriving[:, None]
            - 2 * dot(old, new.T)
            + jnp.sum(old * (old - 2 * misses[:, None]), axis=-1)[..., None]
        )
        least = jnp.min(changes, axis=2)
        first = jnp.argmin(least, axis=1)
        second = jnp.argmin(jnp.take_along_axis(changes, first[:, None, None], 1)[:, 0], axis=1)
        return first, tile.start + second, jnp.isfinite(least.min(axis=1))

    places = jnp.arange(len(tried))
    first, arriving, possible = tiles.map(
        propose, multipliers, counted, misses, search.cells[tried], places
    )
    household = tried[places, first]
    moves = (tiles.features[arriving] - tiles.features[search.cells[household]]) * counted
    moves = jnp.split(moves, np.cumsum([each.shape[1] for each in search.misses[:-1]]), axis=1)

    def make(misses: tuple[jax.Array, ...], proposal: Any) -> Any:
        areas, moves, possible = proposal
        each = list(zip(misses, areas, moves, strict=True))
        helps = possible & (
            sum(jnp.sum(move * (2 * own[area] + move)) for own, area, move in each) < -1e-6
        )
        return tuple(own.at[area].add(move * helps) for own, area, move in each), helps

    proposals = (places, *tiles.ancestors), moves, possible & (search.sizes > 0)
    misses, made = jax.lax.scan(make, search.misses, proposals)
    cells = search.cells.at[jnp.where(made, household, len(search.cells))].set(
        arriving.astype(np.int32), mode="drop"
    )
    return search._replace(cells=cells, misses=misses), sum(jnp.sum(each**2) for each in misses)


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
