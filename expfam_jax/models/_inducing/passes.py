"""Sums over rows, each of which meets every centre. No more than a block of such pairs is held."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_threads, is_accelerated, mesh_of
from expfam_jax._core.padding import PASSES, can_pad, padded, padded_size
from expfam_jax.kernels._matrices.matvec import in_blocks

# The host hands over this many rows at a time, so that a mapped file is never copied whole.
_CHUNK = 8192


class Observed(NamedTuple):
    """Points, the roots of their weights, and columns of numbers. Padding has no weight."""

    x: Any
    scale: Any
    columns: Any


def summed(fn: Callable[..., Any], height: int, rows: Observed, *shared: Any) -> Any:
    """The sum of `fn(block, *shared)` over blocks of `height` rows, in float64."""
    if not can_pad(rows, shared):
        return _on_devices(fn, height, rows, shared)
    rows, chunks = Observed(*map(np.asarray, rows)), 2 * -(-len(rows.x) // (2 * _CHUNK))
    # A few chunks are made equal, so that two cores share them and little is padding.
    size = _CHUNK if chunks > 8 else padded_size(-(-len(rows.x) // chunks), PASSES)

    def chunk(start: int) -> Any:
        x, scale, columns = (a[start : start + size] for a in rows)
        part = Observed(padded(x, size), padded(scale, size, 0), padded(columns, size))
        return jax.tree.map(np.asarray, _on_devices(fn, height, part, shared))

    parts = in_threads(chunk, range(0, len(rows.x), size))
    return functools.reduce(functools.partial(jax.tree.map, operator.add), parts)


@compiled(static_argnums=(0, 1))
def _on_devices(fn: Callable[..., Any], height: int, rows: Observed, shared: Any) -> Any:
    """Each device of a mesh sums its own rows."""
    mesh = mesh_of(*rows)
    if mesh is None or len(rows.x) % mesh.size:
        return _by_blocks(fn, height, rows, shared)

    def own(rows: Observed, shared: Any) -> Any:
        return jax.tree.map(lambda a: a[None], _by_blocks(fn, height, rows, shared))

    split = PartitionSpec(mesh.axis_names)
    specs: Any = {"in_specs": (split, PartitionSpec()), "out_specs": split}
    parts = jax.shard_map(own, mesh=mesh, check_vma=False, **specs)(rows, shared)
    return jax.tree.map(lambda a: a.sum(axis=0), parts)


def _by_blocks(fn: Callable[..., Any], height: int, rows: Observed, shared: Any) -> Any:
    count = -(-len(rows.x) // (_CHUNK if is_accelerated() else height))
    height = 8 * -(-len(rows.x) // (8 * count))
    modes = Observed("edge", "constant", "edge")
    blocks = jax.tree.map(lambda a, mode: in_blocks(a, height, mode), rows, modes)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # so that grad keeps no block
    def one(block: Observed) -> Any:
        return fn(jax.tree.map(lambda a: a.astype(np.float64), block), *shared)

    def add(total: Any, block: Observed) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, one(block)), None

    shapes = jax.eval_shape(one, jax.tree.map(lambda a: a[0], blocks))
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]
