"""`matvec` in few dimensions as one Pallas kernel, for Hopper GPUs.

Each thread keeps some rows in registers and meets every column once. XLA's own loop loads the
column again for each pair; docs/gpu.md has both times.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROWS = 8 * 128
# Columns are summed in runs of this length, which keeps float32's digits.
_RUN = 128
_UNROLLED = 4
# About this many blocks keep every multiprocessor busy to the end.
_BLOCKS = 3000


def fused_matvec(
    profile: Callable[[Array], Array], x: Array, v: Array, y: Array, scale: Array
) -> Array:
    """Σⱼ profile(‖(xᵢ − yⱼ) / scale‖²)·vⱼ, for float32 points of shape (n, d)."""
    from jax.experimental import pallas as pl  # late, since it is slow to import
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (n, d), strips = x.shape, -(-len(x) // _ROWS)
    runs = -(-len(y) // (_RUN * -(-_BLOCKS // strips)))
    parts = -(-len(y) // (_RUN * runs))

    def body(x_ref: Any, columns_ref: Any, unit_ref: Any, out_ref: Any) -> None:
        rows, part = pl.ds(lax.axis_index("strip") * _ROWS, _ROWS), lax.axis_index("part")
        ours, units = [x_ref[c, rows] for c in range(d)], [unit_ref[c] for c in range(d)]
        zero = plgpu.layout_cast(jnp.zeros(_ROWS, x.dtype), plgpu.Layout.WG_STRIDED((_ROWS,), 4))

        def add_run(run: Array, total: Array) -> Array:
            def add(step: Array, partial: Array) -> Array:
                for extra in range(_UNROLLED):
                    j = (part * runs + run) * _RUN + step * _UNROLLED + extra
                    first, *rest = ((ours[c] - columns_ref[j, c]) * units[c] for c in range(d))
                    squared = sum((gap * gap for gap in rest), first * first)
                    partial += profile(squared) * columns_ref[j, d]
                return partial

            return total + lax.fori_loop(np.int32(0), np.int32(_RUN // _UNROLLED), add, zero)

        out_ref[part, rows] = lax.fori_loop(np.int32(0), np.int32(runs), add_run, zero)

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((parts, strips * _ROWS), x.dtype),
        grid=(strips, parts),
        grid_names=("strip", "part"),
        # The hardware's exponential, which is right to two units in the last place.
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )
    points = jnp.pad(x, ((0, strips * _ROWS - n), (0, 0))).T
    columns = jnp.pad(jnp.column_stack([y, v]), ((0, parts * runs * _RUN - len(y)), (0, 0)))
    return kernel(points, columns, 1 / scale).sum(axis=0)[:n]
