"""The compiled work behind a member's methods: cast it, call a hook, and mark what is invalid."""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import nan_unless
from expfam_jax.families._base.batching import (
    assert_shape,
    batch_of,
    broadcast_batches,
    spoil_unless,
    trailing,
)
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.streaming import stream_mean


class Member(Protocol):
    """The hooks of `Distribution` that are called here."""

    @property
    def batch_shape(self) -> Shape: ...
    def _own_family(self) -> Definition: ...
    def _dtype(self) -> np.dtype: ...
    def _cast(self, dtype: np.dtype) -> Self: ...
    def _valid(self) -> Array: ...
    def _safe_point(self, x: Array) -> Any: ...
    def _log_prob(self, x: Array, supported: Array) -> Array: ...
    def _sample(self, key: Array, shape: Shape) -> Array: ...


class Estimate(NamedTuple):
    estimate: Array
    standard_error: Array


@jax.jit(static_argnums=1)
def evaluate(member: Member, hook: str) -> Array:
    member = member._cast(member._dtype())
    value = getattr(member, hook)()
    assert_shape(value, (*member.batch_shape, ...))
    return spoil_unless(member._valid(), value)


@jax.jit(static_argnums=2)
def log_prob(member: Member, x: Array, dtype: np.dtype) -> Array:
    member = member._cast(dtype)
    family = member._own_family()
    ndim = family._event_ndim(x.shape)
    batch = broadcast_batches(member=member.batch_shape, x=batch_of(x, ndim))
    supported, known = family._over(
        lambda f, x: (f._in_support(x, dtype), jnp.all(x == x)), (x, ndim)
    )
    x = jnp.where(trailing(supported, supported.ndim + ndim), x, member._safe_point(x))
    value = jnp.where(supported, member._log_prob(x, supported), -jnp.inf)
    assert_shape(value, batch)
    return nan_unless(member._valid() & known, value)


@jax.jit(static_argnums=2)
def sample(member: Member, key: Array, shape: Shape) -> Array:
    member, shape = member._cast(member._dtype()), shape + member.batch_shape
    x, valid = member._sample(key, shape), jnp.broadcast_to(member._valid(), shape)
    assert_shape(x, (*shape, ...))
    if jnp.issubdtype(x.dtype, jnp.floating):
        return spoil_unless(valid, x)
    x = x if jnp.issubdtype(x.dtype, jnp.signedinteger) else x.astype(int)
    return jnp.where(trailing(valid, x.ndim), x, -1)


@jax.jit(static_argnums=3)
def estimate_entropy(member: Member, key: Array, counts: Array, block: int) -> Estimate:
    member = member._cast(member._dtype())
    dtype = member._dtype()

    def surprise(key: Array) -> Array:
        x = sample(member, key, (block,))
        return -log_prob(member, x if member._own_family()._indexed else x.astype(dtype), dtype)

    pilot_key, key = jax.random.split(key)
    centre = jnp.mean(surprise(pilot_key), axis=0)

    def powers(key: Array) -> Array:
        centred = surprise(key) - centre
        return jnp.stack([centred, centred**2], axis=-1)

    first, second = jnp.unstack(stream_mean(powers, key, counts), axis=-1)
    total = counts[0].astype(dtype) * block + counts[1].astype(dtype)
    return Estimate(centre + first, jnp.sqrt(jnp.maximum(second - first**2, 0) / (total - 1)))
