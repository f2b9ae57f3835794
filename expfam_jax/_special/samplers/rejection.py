"""Rejection sampling that tries again only where a proposal was refused."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special.samplers.bits import as_threefry

_GROUP = 32


def first_accepted(
    key: Array,
    propose: Callable[..., tuple[Array, Array]],
    *parameters: Array,
    shape: tuple[int, ...] | None = None,
) -> Array:
    """For each entry, the first value that `propose(key, *parameters)` accepts.

    `propose` is elementwise and returns floats, which are not NaN where accepted, and a mask. The
    parameters broadcast to `shape`. After one round over all entries, each group of 32 keeps its
    refusals as the bits of a word and retries one per round, which needs no sort or running sum.
    """
    shape = np.broadcast_shapes(*(p.shape for p in parameters)) if shape is None else shape
    key, size = as_threefry(key), math.prod(shape)
    lanes = -(-size // _GROUP)
    flat = [
        p.reshape(()) if p.size == 1 else jnp.broadcast_to(p, shape).ravel() for p in parameters
    ]

    def attempt(key: Array, count: int, values: list[Array]) -> Array:
        value, accepted = propose(key, *(jnp.broadcast_to(v, (count,)) for v in values))
        return jnp.where(accepted, value, jnp.nan)  # one result, so that XLA makes one loop of it

    def again(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        draws, waiting, rounds = state
        lowest = waiting & -waiting
        place = jax.lax.population_count(lowest - 1).astype(jnp.int32)
        index = place * lanes + jnp.arange(lanes, dtype=jnp.int32)  # past the end once done
        values = [p if p.ndim == 0 else p.at[index].get(mode="clip") for p in flat]
        fresh = attempt(jax.random.fold_in(key, rounds), lanes, values)
        draws = draws.at[index].set(fresh, mode="drop", unique_indices=True)
        return draws, jnp.where(fresh == fresh, waiting ^ lowest, waiting), rounds + 1

    draws = attempt(jax.random.fold_in(key, 0), size, flat)
    if size == 0:
        return draws.reshape(shape)
    refused = jnp.pad(draws != draws, (0, lanes * _GROUP - size)).reshape(_GROUP, lanes)
    flags = refused.astype(np.uint32) << np.arange(_GROUP, dtype=np.uint32)[:, None]
    start = draws, jnp.sum(flags, axis=0, dtype=np.uint32), np.uint32(1)
    return jax.lax.while_loop(lambda state: jnp.any(state[1] != 0), again, start)[0].reshape(shape)
