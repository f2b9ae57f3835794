"""Rejection sampling that tries again only where a proposal was refused."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.padding import own_rows
from expfam_jax._special.samplers.bits import as_threefry

_GROUP = 32
_wanted: ContextVar[tuple[Array, int] | None] = ContextVar("wanted", default=None)


@contextmanager
def only_first(count: Array | None, rows: int) -> Iterator[None]:
    """Within this trace, shapes start with so many `rows`, and those after `count` are padding.

    The first rows get the draws that they would get without it.
    """
    token = _wanted.set(None if count is None else (count, rows))
    try:
        yield
    finally:
        _wanted.reset(token)


def first_accepted(
    key: Array,
    propose: Callable[..., tuple[Array, Array]],
    *parameters: Array,
    shape: tuple[int, ...] | None = None,
    paired: bool = False,
) -> Array:
    """For each entry, the first value that `propose(key, *parameters)` accepts.

    `propose` is elementwise and returns floats, which are not NaN where accepted, and a mask. The
    parameters broadcast to `shape`. After one round over all entries, each group of 32 keeps its
    refusals as the bits of a word and retries one per round, which needs no sort or running sum.
    If `paired`, the shape has an axis of two before its rows.
    """
    shape = np.broadcast_shapes(*(p.shape for p in parameters)) if shape is None else shape
    key, size = as_threefry(key), math.prod(shape)
    lanes, wanted = -(-size // _GROUP), _wanted.get()
    own = size if wanted is None else wanted[0] * (size // wanted[1])
    stride = -(-own // _GROUP)
    flat = [
        p.reshape(()) if p.size == 1 else jnp.broadcast_to(p, shape).ravel() for p in parameters
    ]
    paired = paired and wanted is not None
    if paired:  # the second half follows the first half's own entries
        flat = [
            jax.lax.dynamic_update_slice_in_dim(p, p[size // 2 :], own // 2, 0) if p.ndim else p
            for p in flat
        ]

    def attempt(key: Array, count: int, values: list[Array]) -> Array:
        value, accepted = propose(key, *(jnp.broadcast_to(v, (count,)) for v in values))
        return jnp.where(accepted, value, jnp.nan)  # one result, so that XLA makes one loop of it

    def again(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        draws, waiting, rounds = state
        lowest = waiting & -waiting
        place = jax.lax.population_count(lowest - 1).astype(jnp.int32)
        index = place * stride + jnp.arange(lanes, dtype=jnp.int32)  # past the end once done
        values = [p if p.ndim == 0 else p.at[index].get(mode="clip") for p in flat]
        fresh = attempt(jax.random.fold_in(key, rounds), lanes, values)
        draws = draws.at[index].set(fresh, mode="drop", unique_indices=True)
        return draws, jnp.where(fresh == fresh, waiting ^ lowest, waiting), rounds + 1

    draws = attempt(jax.random.fold_in(key, 0), size, flat)
    if size == 0:
        return draws.reshape(shape)
    refused = jnp.pad(draws != draws, (0, lanes * _GROUP - size))
    if wanted is None:
        refused = refused.reshape(_GROUP, lanes)
    else:
        refused &= own_rows(len(refused), own)
        group = functools.partial(jax.lax.dynamic_slice_in_dim, refused, slice_size=lanes)
        refused = jax.vmap(group)(stride * jax.lax.iota(np.int32, _GROUP)) & own_rows(lanes, stride)
    flags = refused.astype(np.uint32) << np.arange(_GROUP, dtype=np.uint32)[:, None]
    start = draws, jnp.sum(flags, axis=0, dtype=np.uint32), np.uint32(1)
    draws = jax.lax.while_loop(lambda state: jnp.any(state[1] != 0), again, start)[0]
    if paired:
        draws = draws.at[size // 2 :].set(jax.lax.dynamic_slice_in_dim(draws, own // 2, size // 2))
    return draws.reshape(shape)
