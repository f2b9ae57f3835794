"""The weights of areas by cells, which are only ever formed a tile of areas at a time.

A cell is a set of rows with the same features. An area's weights are its size times the softmax,
over its part's cells, of log q + λᵀf, where λ joins its own multipliers and its ancestors'.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Kind, dot
from expfam_jax._core.padding import PASSES, padded, padded_size
from expfam_jax._core.pytree import Pytree, static
from expfam_jax.maxent._dual.links import Distance

_ENTRIES, _MOST_AREAS = 2**21, 256


class Tile(NamedTuple):
    """Some areas that share a part of the sample, and a window of cells that holds that part."""

    start: jax.Array
    features: jax.Array
    log_prior: jax.Array
    allowed: jax.Array
    """Of shape (areas, cells)."""
    sizes: jax.Array
    link: Distance
    """Its leaves have the shape of `allowed`."""

    def log_partition(self, scores: jax.Array) -> jax.Array:
        """A, summed over the areas. Its gradient in the scores is the weights."""
        return dot(self.sizes, self._by_area(type(self.link).__call__, scores))  # type: ignore[return-value]

    def scores(self, multipliers: jax.Array) -> jax.Array:
        return dot(multipliers, self.features.T)  # type: ignore[return-value]

    def weights(self, multipliers: jax.Array) -> jax.Array:
        return jax.grad(self.log_partition)(self.scores(multipliers))

    def curvatures(self, multipliers: jax.Array) -> jax.Array:
        return self.sizes[:, None] * self._by_area(
            type(self.link).curvatures, self.scores(multipliers)
        )

    def _by_area(self, fn: Any, scores: jax.Array) -> jax.Array:
        def one(link: Distance, own: jax.Array, mask: jax.Array) -> jax.Array:
            return fn(link, own, (self.log_prior, 0.0), mask)

        return jax.vmap(one)(self.link, scores, self.allowed)


class Tiles(Pytree):
    """Arrays by area have a row for each place in a tile, some of which only pad."""

    features: Array
    """Of the cells, which are in the order of their parts."""
    log_prior: Array
    """Each cell's share of its part."""
    spans: Array
    """The first and the last cell of each tile's part."""
    sizes: Array
    ancestors: tuple[Array, ...]
    """For each level above the smallest areas, the one that each of those lies in."""
    link: Distance
    count: Any
    """Of the tiles that hold an area."""
    width: int = static()
    barred: Array | None = None
    """By area, the features whose target of zero rules out each cell that has them."""
    exempt: Array | None = None
    """Likewise, those that free a cell from the lower bound on its ratio."""

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        prior: np.ndarray,
        cell_parts: np.ndarray,
        area_parts: np.ndarray,
        link: Distance,
    ) -> tuple["Tiles", np.ndarray]:
        """With no sizes or ancestors yet; and each area's place."""
        ends = np.searchsorted(cell_parts, np.arange(area_parts.max() + 2))
        width = padded_size(int(np.diff(ends).max()), PASSES * _MOST_AREAS)
        each = np.bincount(area_parts)
        # Tiles of equal height waste the least on a part with the usual number of areas.
        usual = padded_size(-(-len(area_parts) // int(np.count_nonzero(each))), PASSES * width)
        most = min(max(_ENTRIES // width, 1), _MOST_AREAS)
        height = most if usual > 4 * most else -(-usual // -(-usual // most))
        tiles = -(-each // height)
        order = np.argsort(area_parts, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order)) + np.repeat(
            height * (tiles.cumsum() - tiles) - (each.cumsum() - each), each
        )
        spans = np.repeat(np.column_stack([ends[:-1], ends[1:]]), tiles, axis=0)
        room = padded_size(height * len(spans), PASSES * width) // height + 1
        cells = width if len(each) == 1 else padded_size(len(features) + width)
        with np.errstate(divide="ignore"):
            log_prior = np.log(prior / np.bincount(cell_parts, prior)[cell_parts])
        arrays = padded(features, cells, 0), padded(log_prior, cells, 0), padded(spans, room, 0)
        return cls(*arrays, np.zeros(room * height), (), link, np.int64(len(spans)), width), places

    def joined(self, multipliers: list[Kind]) -> Kind:
        """Each area's multipliers, beside those of its ancestors."""
        pairs: Any = zip(multipliers[1:], self.ancestors, strict=True)
        columns = [multipliers[0], *(own[codes] for own, codes in pairs)]
        return multipliers[0].__array_namespace__().concatenate(columns, axis=1)

    def tile(self, index: Any) -> Tile:
        start, end = self.spans[index]
        features, log_prior = (
            jax.lax.dynamic_slice_in_dim(a, start, self.width)
            for a in (self.features, self.log_prior)
        )
        sizes, barred, exempt = self.rows_of(index, (self.sizes, self.barred, self.exempt))
        allowed = jnp.broadcast_to(jnp.arange(self.width) < end - start, (len(sizes), self.width))
        link: Any = jax.tree.map(lambda bound: jnp.broadcast_to(bound, allowed.shape), self.link)

        def has_any(marked: jax.Array) -> Array:
            return dot(marked * 1.0, (features > 0).T * 1.0) > 0

        if barred is not None:
            allowed &= ~has_any(barred)
        if exempt is not None:
            link = link._replace(log_lower=jnp.where(has_any(exempt), -jnp.inf, link.log_lower))
        return Tile(start, features, log_prior, allowed, sizes, link)

    def rows_of(self, index: Any, arrays: Any) -> Any:
        height = len(self.sizes) // len(self.spans)
        return jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, index * height, height), arrays
        )

    def map(self, fn: Callable[..., Any], *arrays: Any) -> Any:
        """`fn` gets a tile and its rows of the arrays, and gives rows of other arrays by area."""
        one = jax.jit(lambda index: fn(self.tile(index), *self.rows_of(index, arrays)))
        shapes = one.eval_shape(np.int64(0))
        blank = jax.tree.map(lambda a: jnp.zeros((len(self.spans), *a.shape), a.dtype), shapes)

        def step(index: jax.Array, found: Any) -> Any:
            return jax.tree.map(lambda whole, part: whole.at[index].set(part), found, one(index))

        found = jax.lax.fori_loop(np.int64(0), self.count, step, blank)
        return jax.tree.map(lambda a: a.reshape(len(self.sizes), *a.shape[2:]), found)

    def map_over(self, wanted: jax.Array, fn: Callable[..., Any], *arrays: Any) -> Any:
        """`map`, in only as many tiles as the `wanted` areas fill. The others may get zeros."""
        height = len(self.sizes) // len(self.spans)
        is_padding = jnp.arange(len(self.spans)) >= self.count
        parts = jnp.where(is_padding, len(self.features), self.spans[:, 0]).repeat(height)
        order = jnp.argsort(2 * parts + ~wanted)
        own = {"sizes": self.sizes, "barred": self.barred, "exempt": self.exempt}
        own, given = jax.tree.map(lambda a: a[order], (own, (wanted, *arrays)))

        def if_wanted(tile: Tile, wanted: jax.Array, *rows: Any) -> Any:
            one = jax.jit(lambda: fn(tile, *rows))
            return jax.lax.cond(
                wanted.any(), one, lambda: jax.tree.map(jnp.zeros_like, one.eval_shape())
            )

        found = self._replace(**own).map(if_wanted, *given)
        return jax.tree.map(lambda a: jnp.zeros_like(a).at[order].set(a), found)
