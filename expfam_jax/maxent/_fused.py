"""The dual's value and gradient in one read of the features, as a Pallas kernel for Hopper GPUs.

XLA reads them twice, once for the scores and once for the moments. Here each thread takes a row at
a time, and keeps running sums in units of the largest weight that it has met.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.devices import is_hopper, mesh_of
from expfam_jax.maxent._dual import Tally

LANES = 128
"""The rows must be a multiple of this."""

# A thread holds its columns and their sums in registers. Two groups of threads may share a row;
# four were no faster than XLA.
_BYTES_PER_GROUP, _GROUPS = 208, 2
_MULTIPROCESSORS = 132
# Smaller features stay in cache, where a second read is cheap.
_LEAST_BYTES = 2**26


def applies(features: Array) -> bool:
    row = features.shape[1] * features.dtype.itemsize
    fits = (
        _BYTES_PER_GROUP // 2 < row <= _BYTES_PER_GROUP * _GROUPS
        and row * len(features) >= _LEAST_BYTES
    )
    return fits and mesh_of(features) is None and is_hopper()


@jax.custom_batching.sequential_vmap
def tally(columns: Array, base: Array, theta: Array) -> Tally:
    """The sums under the weights exp(base + θᵀ·columns), for `columns` of shape (k, rows)."""
    from jax.experimental.pallas import mosaic_gpu as plgpu  # late, since it is slow to import

    (k, _), dtype = columns.shape, columns.dtype
    groups = -(-k * dtype.itemsize // _BYTES_PER_GROUP)
    width = -(-k // groups)
    registers = 24 + width * dtype.itemsize // 2
    blocks = _MULTIPROCESSORS * max(1, min(16, 512 // registers) // groups)
    sums, scales = plgpu.kernel(
        functools.partial(_body, blocks, groups, width),
        out_type=[jax.ShapeDtypeStruct((n, blocks * LANES), dtype) for n in (groups * width, 2)],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=groups,
        thread_name="group",
        scratch_types=[
            plgpu.SMEM((2, groups, LANES), dtype),
            plgpu.Barrier(num_arrivals=groups, num_barriers=2),
        ],
    )(columns, base, jnp.pad(theta, (0, groups * width - k)))
    peak = scales[0].max()
    unit = jnp.exp(scales[0] - peak)
    return Tally(peak, jnp.sum(scales[1] * unit), jnp.zeros_like(peak), jnp.sum(sums[:k] * unit, 1))


def _body(blocks: int, groups: int, width: int, *refs: Any) -> None:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    columns_ref, base_ref, theta_ref, sums_ref, scales_ref, shared, barrier = refs
    (k, rows), dtype = columns_ref.shape, columns_ref.dtype
    block, group = lax.axis_index("block"), lax.axis_index("group")
    first = group * width if groups > 1 else np.int32(0)

    def full(value: Any) -> Array:
        return plgpu.layout_cast(
            jnp.full(LANES, value, dtype), plgpu.Layout.WG_STRIDED((LANES,), 1)
        )

    def visit(turn: Array, state: Any) -> Any:
        peak, mass, sums = state
        tile = pl.ds((turn * blocks + block) * LANES, LANES)
        # The last group may overhang; it then reads a column again, with a coefficient of zero.
        values = [columns_ref[lax.min(first + j, np.int32(k - 1)), tile] for j in range(width)]
        base = base_ref[tile]
        products = [value * theta_ref[first + j] for j, value in enumerate(values)]
        if groups > 1:
            slot = lax.rem(turn, np.int32(2))
            shared[slot, group] = sum(products[1:], products[0])
            plgpu.barrier_arrive(barrier.at[slot])
            plgpu.barrier_wait(barrier.at[slot])
            products = [shared[slot, other] for other in range(groups)]
        score = sum(products[1:], products[0]) + base
        top = jnp.maximum(peak, score)
        kept, weight = jnp.exp(peak - top), jnp.exp(score - top)
        sums = [total * kept + value * weight for total, value in zip(sums, values, strict=True)]
        return top, mass * kept + weight, sums

    turns = lax.div(rows // LANES - block + blocks - 1, np.int32(blocks))
    start = full(jnp.finfo(dtype).min), full(0), [full(0) for _ in range(width)]
    peak, mass, sums = lax.fori_loop(np.int32(0), turns, visit, start)
    lanes = pl.ds(block * LANES, LANES)
    scales_ref[0, lanes], scales_ref[1, lanes] = peak, mass
    for j, total in enumerate(sums):
        sums_ref[first + j, lanes] = total
