"""The leaves of a member that have batch axes, as against the arrays of a user's family."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax.families._distribution import Distribution


def batch_leaves(member: Distribution) -> list[Array]:
    leaves: list[Array] = []

    def note(leaf: Array) -> Array:
        leaves.append(leaf)
        return leaf

    member._map(note)
    return leaves


def with_leaves(member: Distribution, leaves: Iterable[Array]) -> Distribution:
    """A member like this one, with these in place of its `batch_leaves`."""
    remaining = iter(leaves)
    return member._map(lambda _: next(remaining))


def broadcast_member(member: Distribution, batch: Shape) -> Distribution:
    ndim = len(member.batch_shape)
    return member._map(lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape[ndim:]))
