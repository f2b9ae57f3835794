"""A long chain cut into pieces that run side by side, each between two exact messages.

The message that leaves a piece is the one that enters it, times the product of its steps' matrices.
Most chains forget: that product has rank one, to rounding, long before the piece ends, and further
factors cannot change the message. If not, the whole product is formed.

Steps here have the axes (steps of a piece, ..., pieces). All of it needs `is_scalable`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.xla import stored

# The rank of a product is tested after every so many steps, to so many roundings.
_STRETCH, _ROUNDINGS = 16, 64

Potentials = Callable[[Any], tuple[Array, Array]]
"""From some steps of the data to their `unary` and `first`."""


def product(potentials: Potentials, data: Any, pairwise: Array, *, backward: bool) -> Array:
    """Each piece's matrix, up to a factor, with the axes (entering state, leaving state, pieces).

    The product is taken from the far end: the last steps first, unless it is for going `backward`.
    """
    steps, lanes = jax.tree.leaves(data)[0].shape[:2]
    moves, states = jnp.exp(pairwise - pairwise.max()), len(pairwise)

    def step(matrix: Array, given: Any) -> tuple[Array, None]:
        own, first, fresh = given
        into = jnp.where(first, 1, moves[..., None])
        if backward:
            new = own[:, None] * sum(into[i, :, None] * matrix[i] for i in range(states))
        else:
            new = sum(into[:, j, None] * (own[j] * matrix[j]) for j in range(states))
        total = sum(sum(matrix[1:], matrix[0]))  # written out, so that the loop is one kernel
        return jnp.where(fresh, new * (1 / total), matrix), None

    def extend(state: Any) -> Any:
        matrix, done = state
        start = jnp.minimum(done, steps - _STRETCH)
        index, place = start + np.arange(_STRETCH), start if backward else steps - _STRETCH - start
        unary, first = potentials(
            jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, place, _STRETCH), data)
        )
        own = stored(jnp.exp(unary - unary.max(axis=1, keepdims=True)))
        fresh = (index if backward else index[::-1]) >= done
        return lax.scan(step, matrix, (own, first, fresh), reverse=not backward)[0], done + _STRETCH

    def remembers(state: Any) -> Array:
        matrix, done = state
        rank_one = matrix.sum(axis=1, keepdims=True) * (
            matrix.sum(axis=0) / matrix.sum(axis=(0, 1))
        )
        limits = jnp.finfo(matrix.dtype)
        differs = (
            abs(matrix - rank_one) > _ROUNDINGS * limits.eps * rank_one + limits.tiny / limits.eps
        )
        return (done < steps) & differs.any()

    identity = jnp.broadcast_to(
        jnp.eye(states, dtype=moves.dtype)[..., None], (states, states, lanes)
    )
    return lax.while_loop(remembers, extend, (identity, np.int32(0)))[0]


def messages(products: Array, *, backward: bool) -> Array:
    """For the `product` of each group of pieces, the message that enters each piece."""
    groups, states, _, lanes = products.shape

    def step(message: Array, matrix: Array) -> tuple[Array, Array]:
        following = jnp.sum(message[:, None] * matrix, axis=0)
        return following / following.sum(), message

    matrices = jnp.moveaxis(products, 3, 1).reshape(-1, states, states)
    start = jnp.full(states, 1 / states, products.dtype)
    found = lax.scan(step, start, matrices, reverse=backward)[1]
    return found.reshape(groups, lanes, states).mT
