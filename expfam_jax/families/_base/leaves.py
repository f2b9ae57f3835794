"""The leaves of a member that have batch axes, as against the arrays of a user's family."""

from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape


class Batched(Protocol):
    @property
    def batch_shape(self) -> Shape: ...
    def _map(self, fn: Callable[[Array], Array]) -> Self: ...


Member = TypeVar("Member", bound=Batched)


def batch_leaves(member: Batched) -> list[Array]:
    leaves: list[Array] = []

    def note(leaf: Array) -> Array:
        leaves.append(leaf)
        return leaf

    member._map(note)
    return leaves


def with_leaves(member: Member, leaves: Iterable[Array]) -> Member:
    """A member like this one, with these in place of its `batch_leaves`."""
    remaining = iter(leaves)
    return member._map(lambda _: next(remaining))


def broadcast_member(member: Member, batch: Shape) -> Member:
    ndim = len(member.batch_shape)
    return member._map(lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape[ndim:]))
