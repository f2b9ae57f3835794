"""A mixture's start: k-means on standardised statistics of a sample of the rows."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax import families
from expfam_jax._core.arrays import dot
from expfam_jax._core.counts import Shape
from expfam_jax._core.padding import own_rows
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._special import samplers
from expfam_jax.families import Family, Summary
from expfam_jax.families._base import average, trailing
from expfam_jax.families._fitting import Deviation
from expfam_jax.models._mixture.passes import Rows, block_shape, gather, most_rows

_SAMPLE, _SAMPLE_PER_COMPONENT = 4096, 64
_CANDIDATES = 4
_LLOYD_STEPS = 10
# A sample with no more entries over all components is one block, which compiles faster.
_ONE_BLOCK = 2**21
# Their squares would make the start depend on the origin.
_BY_POINT = (
    families.Normal,
    families.MultivariateNormal,
    families.MultivariateNormalDiag,
    families.MultivariateNormalIsotropic,
)


class Sample(Pytree):
    """The rows that a start looks at. They depend on the data's own rows, and not on padding."""

    count: Array | np.int32
    room: int | None = static()
    """The most that are drawn from any number of rows, or None if all rows are used."""

    @classmethod
    def of(cls, shape: Shape, components: int, dtype: Any) -> Self:
        """A whole number of the blocks that rows of this shape would fill."""
        most = most_rows(components, math.prod(shape[1:]), dtype)
        blocks, size = block_shape(shape[0], most)
        least = max(_SAMPLE, _SAMPLE_PER_COMPONENT * components)
        count = size * min(blocks, -(-least // size))
        longest = block_shape(most, most)[1]
        room = longest if most >= 2 * least else least + longest
        return cls(np.int32(count), room if count < blocks * size else None)


def start(
    family: Family, rows: Rows, sample: Sample, components: int, key: Array, by_rank: Array
) -> Summary:
    """The summaries of clusters. Ranks suit skewed statistics, whose small values run together."""
    size, dtype = rows.x.shape[1], rows.weights.dtype
    rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), rows._replace(seen=None))
    sample_key, key = jax.random.split(key)
    if sample.room is not None:
        drawn = jax.random.choice(sample_key, len(rows.x), (sample.room,), p=rows.weights)
        rows = jax.tree.map(lambda a: a[drawn], rows)
        rows = rows._replace(weights=own_rows(sample.room, sample.count).astype(dtype))
    features = x = rows.x
    weights = rows.weights
    if rows.trials is not None:  # as shares, drawn by one trial towards those of all rows
        trials = trailing(rows.trials, x.ndim)
        features = (x + average(weights, x) / jnp.maximum(average(weights, trials), 1)) / (
            trials + 1
        )
    elif family._member not in _BY_POINT:
        features = family._over(lambda f, x: f._phi(x, dtype), (x, family._event_ndim(x.shape[1:])))
    features = features.reshape(len(x), -1)
    ranks = jax.vmap(_ranks, (1, None), 1)
    features = jax.lax.cond(
        by_rank, ranks, lambda features, _: features, features.astype(dtype), weights
    )
    spread = Deviation.of(weights / weights.sum(), features)
    features = spread.mean.offset(features) / jnp.where(spread.scale > 0, spread.scale, 1)
    labels = _k_means(features, weights, sample.count, components, key)

    def weigh(block: Rows, labels: Array) -> tuple[Array, None]:
        return _memberships(labels, block.weights, components), None

    size = len(x) if x.size * components <= _ONE_BLOCK else size

    def cut(a: Array) -> Array:
        spare = [(0, -len(x) % size)] + [(0, 0)] * (a.ndim - 1)
        whole = jnp.pad(a, spare, "constant" if a is weights else "edge")
        return whole.reshape(-1, size, *a.shape[1:])

    return gather(family, jax.tree.map(cut, (rows, labels)), weigh)[0]


def _ranks(column: Array, weights: Array) -> Array:
    """The number of rows with weight that have smaller values."""
    ordered = jnp.sort(jnp.where(weights > 0, column, jnp.inf), stable=False)
    return jnp.searchsorted(ordered, column).astype(weights.dtype)


def _memberships(labels: Array, weights: Array, components: int) -> Array:
    return jnp.where(labels == jnp.arange(components)[:, None], weights, 0)


def _k_means(
    points: Array, weights: Array, count: Array | np.int32, components: int, key: Array
) -> Array:
    """Greedy k-means++, then a few of Lloyd's steps."""

    def distances(centres: Array) -> Array:
        return jax.lax.map(lambda centre: jnp.sum((points - centre) ** 2, axis=1), centres)

    def seed(nearest: Array, key: Array) -> tuple[Array, Array]:
        first = jnp.isinf(nearest[0])
        # Each candidate has `count` of these, however many points follow as padding.
        waits = samplers.exponential(key, (_CANDIDATES * 2 * len(points),), weights.dtype)
        waits = jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(waits, i * count, len(points)))(
            jax.lax.iota(np.int32, _CANDIDATES)
        )
        candidates = points[jnp.argmax(weights * jnp.where(first, 1, nearest) / waits, axis=1)]
        after = jnp.minimum(nearest, distances(candidates))
        best = jnp.where(first, 0, jnp.argmin(dot(after, weights)))
        return after[best], candidates[best]

    def lloyd(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = jnp.argmin(distances(state[0]), axis=0).astype(jnp.int32)
        members = _memberships(labels, weights, components)
        mass = members.sum(axis=1, keepdims=True)
        means = dot(members, points) / jnp.where(mass > 0, mass, 1)
        return jnp.where(mass > 0, means, state[0]), labels

    keys, labels = jax.random.split(key, components), jnp.zeros(len(points), jnp.int32)
    _, centres = jax.lax.scan(seed, jnp.full_like(weights, jnp.inf), keys)
    return jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd, (centres, labels))[1]
