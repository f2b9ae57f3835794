"""Exchanging households for others, wherever that lowers the sum of the squared misses.

Among exchanges that help alike, the newcomer is drawn by its weight, and cells that have too few
households in all are favoured. So what is no target stays close to the weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.xla import stored
from expfam_jax.maxent._areas.tiles import Tile, Tiles
from expfam_jax.optimize._drivers import Eager

# A round tries so many households of each area. The search ends after so many with little gain.
_TRIED, _PATIENCE, _MOST_ROUNDS = 8, 10, 300
# In squared households, the worth of a unit of log weight, and of a cell's standardised excess.
_TEMPERATURE, _EVENNESS = 0.05, 0.2


class Draw(NamedTuple):
    cells: Array
    """Of each household. Those of an area lie together, from its start."""
    starts: Array
    sizes: Array
    counted: tuple[Array, ...]
    """For each level, by area and feature: 1 if there is a target."""
    misses: tuple[Array, ...]
    """Likewise, the households' total less that of the weights."""
    expected: Array
    """Each cell's weight in all areas."""
    excess: Array
    """Its households, less that."""


def exchange(tiles: Tiles, multipliers: Array, search: Draw, rng: np.random.Generator) -> Any:
    """The households' cells."""
    losses = [np.inf] * _PATIENCE
    while len(losses) < _MOST_ROUNDS and 1e-6 < losses[-1] <= 0.98 * losses[-_PATIENCE]:
        draws = rng.random((len(search.sizes), _TRIED)), rng.random(len(search.sizes) + tiles.width)
        search, loss = Eager().run(_round, tiles, multipliers, search, *draws)
        losses.append(float(loss))
    return search.cells


def _round(tiles: Tiles, multipliers: Array, search: Draw, draws: Array, noise: Array) -> Any:
    """All areas propose their best exchange, and each in turn makes it if it still helps."""
    places = jnp.arange(len(draws))
    tried = search.starts[:, None] + (draws * search.sizes[:, None]).astype(int)
    counted, misses = (tiles.joined(list(each)) for each in (search.counted, search.misses))
    crowding = _EVENNESS * jnp.clip(search.excess / jnp.sqrt(1 + search.expected), -3, 3)
    gumbel = -jnp.log(-jnp.log(noise))

    def propose(
        tile: Tile, multipliers: Any, counted: Any, misses: Any, leaving: Any, at: Any
    ) -> Any:
        """If g takes the place of f, the squared misses m change by 2m·(g − f) + |g − f|²."""
        weights = tile.weights(multipliers) / tile.sizes[:, None]
        luck = jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(gumbel, i, tiles.width))(at)
        old, new = tiles.features[leaving] * counted[:, None], tile.features
        arriving = dot(jnp.hstack([2 * misses, counted]), jnp.hstack([new, new**2]).T)
        arriving += jax.lax.dynamic_slice_in_dim(crowding, tile.start, len(new))
        arriving -= _TEMPERATURE * (jnp.log(weights.astype(np.float32)) + luck)
        arriving = jnp.where(weights > 1e-9, arriving, jnp.inf)
        shared = dot(old.reshape(-1, old.shape[2]).astype(np.float32), new.T.astype(np.float32))
        changes = stored(arriving.astype(np.float32))[:, None] - 2 * shared.reshape(
            len(old), _TRIED, -1
        )
        least = changes.min(axis=2) + jnp.sum(old * (old - 2 * misses[:, None]), axis=2)
        first = jnp.argmin(least - crowding[leaving], axis=1)
        second = jnp.argmin(arriving - 2 * dot(old[jnp.arange(len(old)), first], new.T), axis=1)
        return first, tile.start + second, jnp.isfinite(least[:, 0])

    wanted = jnp.any(abs(misses) > 1e-6, axis=1) & (search.sizes > 0)
    given = multipliers, counted, misses, search.cells[tried], places
    first, new, possible = tiles.map_over(wanted, propose, *given)
    old = search.cells[household := tried[places, first]]
    ends = np.cumsum([each.shape[1] for each in search.misses[:-1]], dtype=int)
    moves = jnp.split((tiles.features[new] - tiles.features[old]) * counted, ends, axis=1)

    def make(misses: Any, proposal: Any) -> Any:
        areas, moves, possible = proposal
        each = list(zip(misses, areas, moves, strict=True))
        change = sum(jnp.sum(move * (2 * own[area] + move)) for own, area, move in each)
        helps = possible & (change < -1e-6)
        return tuple(own.at[area].add(move * helps) for own, area, move in each), helps

    proposals = (places, *tiles.ancestors), moves, possible & (search.sizes > 0)
    left, made = jax.lax.scan(make, search.misses, proposals)
    changed = jnp.where(made, household, len(search.cells))
    cells = jnp.asarray(search.cells).at[changed].set(new.astype(np.int32), mode="drop")
    excess = jnp.asarray(search.excess).at[new].add(made * 1.0).at[old].add(made * -1.0)
    loss = sum(jnp.sum(each**2) for each in left)
    return search._replace(cells=cells, misses=left, excess=excess), loss
