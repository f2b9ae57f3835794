"""The compiled work behind a member's methods: cast it, call a hook, and mark what is invalid."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.names import stored_as
from expfam_jax._core.padding import can_pad, padded_size, unpadded
from expfam_jax._core.pickling import versioned
from expfam_jax._special.samplers.rejection import only_first
from expfam_jax.families._base import batching
from expfam_jax.families._base.batching import spoil_unless, trailing
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.rows import over_rows

# Padding must not take the number of entries past what 32 bits can count.
_MOST_PADDED = 2**27


class Member(Protocol):
    """The hooks of `Distribution` that are called here."""

    @property
    def batch_shape(self) -> Shape: ...
    @property
    def event_shape(self) -> Shape: ...
    def _draws_by_row(self) -> bool: ...
    def _own_family(self) -> Definition: ...
    def _dtype(self) -> np.dtype: ...
    def _cast(self, dtype: np.dtype) -> Self: ...
    def _valid(self) -> Array: ...
    def _safe_point(self, x: Array) -> Any: ...
    def _log_prob(self, x: Array, supported: Array) -> Array: ...
    def _sample(self, key: Array, shape: Shape) -> Array: ...


@stored_as("MonteCarloEstimate")
@versioned
class Estimate(NamedTuple):
    estimate: Array
    standard_error: Array


def evaluate(member: Member, hook: str) -> Array:
    return over_rows(lambda member: _evaluate(member, hook), member)


@compiled(static_argnums=1)
def _evaluate(member: Member, hook: str) -> Array:
    member = member._cast(member._dtype())
    value = getattr(member, hook)()
    batching.assert_shape(value, (*member.batch_shape, ...))
    return batching.spoil_invalid(member, value)


@compiled(static_argnums=2)
def log_prob(member: Member, x: Array, dtype: np.dtype) -> Array:
    member = member._cast(dtype)
    family = member._own_family()
    ndim = family._event_ndim(x.shape)
    batch = batching.broadcast_batches(member=member.batch_shape, x=batching.batch_of(x, ndim))
    supported, known = family._over(
        lambda f, x: (f._in_support(x, dtype), jnp.all(x == x)), (x, ndim)
    )
    x = jnp.where(trailing(supported, supported.ndim + ndim), x, member._safe_point(x))
    value, ok = member._log_prob(x, supported), member._valid() & known
    value = jnp.where(supported | ~ok, nan_unless(ok, value), -jnp.inf)  # NaN in the gradient too
    batching.assert_shape(value, batch)
    return value


def sample(member: Member, key: Array, shape: Shape) -> Array:
    whole = shape + member.batch_shape
    if not (
        whole
        and whole[0] > 1
        and 0 < math.prod(whole) < _MOST_PADDED
        and member._draws_by_row()
        and can_pad(member, key)
        and _counts(key)
    ):
        return _sample(member, key, shape, None)
    count = np.int32(whole[0])
    if not shape:
        return over_rows(lambda member: _sample(member, key, (), count), member, costly=True)
    size = padded_size(whole[0], max(math.prod(whole[1:] + member.event_shape), 1))
    return unpadded(_sample(member, key, (size, *shape[1:]), count), whole[0])


def _counts(key: Array) -> bool:
    """Whether the bits that JAX draws for an entry depend only on its place."""
    plain = key.dtype == np.uint32 and jax.config.jax_default_prng_impl == "threefry2x32"  # type: ignore[attr-defined]
    return (plain or str(key.dtype) == "key<fry>") and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


@compiled(static_argnums=2)
def _sample(member: Member, key: Array, shape: Shape, count: Array | None) -> Array:
    """The rows after `count`, if there is one, are padding."""
    member, shape = member._cast(member._dtype()), shape + member.batch_shape
    with only_first(count, shape[0] if shape else 1):
        x, valid = member._sample(key, shape), jnp.broadcast_to(member._valid(), shape)
    batching.assert_shape(x, (*shape, ...))
    if jnp.issubdtype(x.dtype, jnp.floating):
        return spoil_unless(valid, x)
    x = x if jnp.issubdtype(x.dtype, jnp.signedinteger) else x.astype(int)
    return jnp.where(trailing(valid, x.ndim), x, -1)


@compiled(static_argnums=3)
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


def plan_blocks(draws: int, numbers_per_draw: int) -> tuple[np.ndarray, int]:
    """The `counts` for `stream_mean`, and the block's size, which rarely changes with `draws`."""
    block = max(1, min(2**13 if draws < 2**19 else 2**16, 2**21 // numbers_per_draw))
    return np.array(divmod(draws, block), np.int32), block


def stream_mean(draw_block: Callable[[Array], Array], key: Array, counts: Array) -> Array:
    """The mean of the rows of `counts[0]` whole blocks and of `counts[1]` rows of one more.

    The counts are arrays, so a new number of blocks compiles nothing.
    """
    draw_block = jax.jit(draw_block)  # traced once, for its shape and for the loop
    block = jax.eval_shape(draw_block, key)
    size, (whole, rest) = block.shape[0], counts
    rows = whole.astype(block.dtype) * size + rest.astype(block.dtype)

    def add(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, lost = state  # Kahan's sum, as float32 would stall after many blocks
        wanted = trailing((i < whole) | (jnp.arange(size) < rest), block.ndim)
        values = jnp.where(wanted, draw_block(jax.random.fold_in(key, i)), 0)
        term = jnp.sum(values, axis=0) / rows + lost
        new = total + term
        return new, jnp.where(jnp.isfinite(new), term - (new - total), 0)

    zero = jnp.zeros(block.shape[1:], block.dtype)
    return jax.lax.fori_loop(jnp.int32(0), whole + (rest > 0), add, (zero, zero))[0]
