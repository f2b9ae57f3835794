"""Rows that lie in one JAX array, which may be traced or sharded."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.devices import is_accelerated, mesh_of
from expfam_jax._rows.blocks import Dense
from expfam_jax._rows.fold import Merge, Pass, Stage, block_rows, fold_blocks, projected
from expfam_jax.optimize._drivers import Traced

# The most entries that count as one block: on a CPU, and on an accelerator.
_WHOLE, _WHOLE_ACCELERATED = 2**21, 2**28


@dataclass
class Resident(Traced):
    """See `Rows`. Only the rows in `mask` count, and the others may hold any finite number."""

    values: jax.Array
    mask: jax.Array | None = None
    projection: tuple[jax.Array, jax.Array] | None = None

    def __post_init__(self) -> None:
        self.count = len(self.values)
        self.columns, self.dtype = self.values.shape[1], self.values.dtype
        self.origin, self.dense = 0.0, True
        most = _WHOLE_ACCELERATED if is_accelerated() else _WHOLE
        # Cutting sharded rows into blocks would gather them.
        self.whole = self.values.size <= most or mesh_of(self.values) is not None

    def fold(self, fn: Pass, merge: Merge, data: Any, *arguments: Any) -> tuple[Any, Any]:
        if self.whole:
            return fn(Dense(self.values), data, self._mask(), *arguments)
        rows = _WHOLE_ACCELERATED // 4 // self.columns if is_accelerated() else 0
        size, n = min(rows or block_rows(self.columns), self.count), self.count
        given = Dense(self.values), (0, n), self.mask, self.projection, data, arguments
        return fold_blocks(fn, merge, size, n, *given)

    def stage(self, fn: Stage, data: Any, *arguments: Any, **flags: Any) -> tuple[Any, Any]:
        return fn(self, data, *arguments, **flags)

    def take(self, index: np.ndarray) -> "Resident":
        some = Resident(self.values[index], None if self.mask is None else self.mask[index])
        some.whole = False  # they are summed as all the rows are, with no whitened copy
        return some

    def project(self, centre: jax.Array, basis: jax.Array) -> "Resident":
        if not self.whole:
            return replace(self, projection=(centre, basis))
        block: Any = projected(Dense(self.values), self._mask(), (centre, basis))
        return replace(self, values=block.values)

    def bare(self) -> "Resident":
        return Resident(self.values[:, :0], self.mask)

    def full(self, value: float) -> jax.Array:
        return jnp.where(self._mask(), jnp.asarray(value, self.dtype), 0)

    def _mask(self) -> jax.Array:
        return jnp.ones(self.count, bool) if self.mask is None else self.mask
