"""The product of a Gram matrix with vectors, without the matrix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from expfam_jax._core.arrays import as_float, as_numbers, require_finite
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import mesh_of
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.labels import (
    require_same_rows,
)
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.padding import can_pad, padded, unpadded
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._core.sums import contract
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import pair_sizes
from expfam_jax.kernels._matrices.tiles import tile_shape
from expfam_jax.kernels._points import finite_rows


@computes_as_given
@on_any_mesh
def matvec(k: Callable[[Array, Array], Any], x: Any, v: Any, y: Any = None) -> Array:
    """Return `gram(k, x, y) @ v`, in memory linear in the points, under `grad` and `vmap` too.

    Args:
        k: A kernel, or any function of two points, as for `gram`.
        x: Points, of shape (n, d) or (n,). The result has their dtype.
        v: One number for each point of `y`, shape (m,); or several vectors as columns, (m, r).
        y: Points with the same columns; by default `x`, which halves the work.

    Raises:
        ValueError: As for `gram`, or `v` is misshapen or not finite. Traced, these give NaN.
    """
    require_same_rows(**({"x": x} if y is None else {"y": y}), v=v)
    kernel, x, y = prepare(k, x, y)
    name, count = ("x", len(x)) if y is None else ("y", len(y))
    vectors = as_numbers("v", v)
    if vectors.ndim not in (1, 2) or len(vectors) != count or vectors.size == 0:
        raise ValueError(
            f"`v` must have one row for each point of `{name}`, shape ({count},) or ({count}, r), "
            f"but has shape {vectors.shape}."
        )
    require_finite("v", vectors)
    return unpadded(
        padded_matvec(kernel, x, as_float("v", vectors, x.dtype, advice=None), y), len(x)
    )


def padded_matvec(kernel: Kernel, x: Any, v: Any, y: Any) -> Array:
    """The product, followed by the rows of any padding."""
    if not can_pad(kernel, x, v, y):
        return _matvec(kernel, x, v, y)
    height, width = pair_sizes(len(x), len(v))
    return _matvec(
        kernel, padded(x, height), padded(v, width, 0), y if y is None else padded(y, width)
    )


@compiled
def _matvec(kernel: Kernel, x: Array, v: Array, y: Array | None) -> Array:
    mesh = mesh_of(x, v, y)
    with jax.default_matmul_precision("highest"):  # for a user's products
        result = _local(kernel, x, v, y) if mesh is None else _sharded(mesh, kernel, x, v, y)
    columns = jnp.isfinite(x if y is None else y).all() & kernel._in_domain()
    rows = finite_rows(x) & columns
    return nan_unless(rows if v.ndim == 1 else rows[:, None], result)


def _sharded(mesh: AbstractMesh, kernel: Kernel, x: Array, v: Array, y: Array | None) -> Array:
    """Each device gets all of the columns, and computes its own rows."""
    rows, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    specs: Any = {"in_specs": (whole, rows, whole, whole), "out_specs": rows}
    run = jax.shard_map(_local, mesh=mesh, check_vma=False, **specs)
    even = in_blocks(x, mesh.size, "edge").reshape(-1, *x.shape[1:]) if len(x) % mesh.size else x
    return run(kernel, even, v, x if y is None else y)[: len(x)]


def _local(kernel: Kernel, x: Array, v: Array, y: Array | None) -> Array:
    if y is None and kernel._symmetric:
        return joined(_by_halves(kernel, x, v), len(x))
    return joined(_by_rows(kernel, x, v, x if y is None else y), len(x))


# Both loops run over stacks of blocks and are checkpointed, so that grad keeps no tile.


def _by_rows(kernel: Kernel, x: Array, v: Array, y: Array) -> Array:
    height, width = map(_whole_vectors, tile_shape(kernel, len(x), len(y), x.size // len(x)))
    columns = in_blocks(y, width, "edge"), in_blocks(v, width, "constant")

    @jax.checkpoint
    def strip(rows: Array) -> Array:
        @jax.checkpoint
        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            return total + contract("ij,j...->i...", kernel._block(rows, block[0]), block[1]), None

        return lax.scan(add, jnp.zeros((height, *v.shape[1:]), v.dtype), columns)[0]

    return lax.map(strip, in_blocks(x, height, "edge"))


def _by_halves(kernel: Kernel, x: Array, v: Array) -> Array:
    """Each tile serves its mirror image too. With an odd number of blocks, pairing each with the
    next half of them in a ring meets every pair once."""
    count = -(-len(x) // tile_shape(kernel, len(x), len(x), x.size // len(x))[0]) | 1
    size = _whole_vectors(-(-len(x) // count))
    blocks = in_blocks(x, size, "edge", count), in_blocks(v, size, "constant", count)

    @jax.checkpoint
    def both(pair: Any) -> tuple[Array, Array]:
        (rows, row_vectors), (columns, column_vectors) = pair
        tile = kernel._block(rows, columns)
        ours = contract("ij,j...->i...", tile, column_vectors)
        return ours, contract("...i,ij->...j", row_vectors.T, tile).T

    @jax.checkpoint
    def add(total: Array, offset: Array) -> tuple[Array, None]:
        partners = tuple(jnp.roll(stack, -offset, axis=0) for stack in blocks)
        ours, theirs = lax.map(both, (blocks, partners))
        return total + ours + jnp.where(offset > 0, jnp.roll(theirs, offset, axis=0), 0), None

    return lax.scan(add, jnp.zeros_like(blocks[1]), np.arange(count // 2 + 1, dtype=np.int32))[0]


def _whole_vectors(side: int) -> int:
    """A tile with an odd side can take half as long again."""
    return side + -side % 8 if side > 64 else side


def in_blocks(rows: Array, size: int, mode: str, count: int | None = None) -> Array:
    count = count or -(-len(rows) // size)
    padding = [(0, count * size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, mode).reshape(count, size, *rows.shape[1:])


def joined(blocks: Array, rows: int) -> Array:
    return blocks.reshape(-1, *blocks.shape[2:])[:rows]
