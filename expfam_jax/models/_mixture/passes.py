"""A mixture's passes over the data, a block of rows at a time: the E step and its statistics.

Members here have the components along their first axis, and are `detached` from their family.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.devices import is_accelerated
from expfam_jax._core.sums import weighted_sum
from expfam_jax._core.xla import stored
from expfam_jax._special import HALF_LOG_TWO_PI, exact_difference
from expfam_jax._special.functions.matrices import diagonal, invert_lower, outer, symmetric
from expfam_jax.families import Bernoulli, Distribution, Family, MultivariateNormal, Product
from expfam_jax.families._base import batch_of, trailing
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._custom.product import parts_of
from expfam_jax.families._fitting.moments import Mean, Variety
from expfam_jax.families._fitting.summary import Summary, combine, summarize

# A block's size over all components: in cache on a CPU, and enough to fill an accelerator.
_CPU_BYTES, _ACCELERATOR_ENTRIES = 2**21, 2**24
_MIN_ROWS, _MAX_ROWS = 128, 2**16
# The most columns for which a normal's triangular product is written out.
_WRITTEN_OUT = 12


class Rows(NamedTuple):
    """Points and weights, with axes (blocks, rows of a block, ...). Padding has no weight."""

    x: Array
    weights: Array


def most_rows(components: int, width: int, dtype: Any) -> int:
    """Of a block, for rows that take `width` numbers a component."""
    entries = _ACCELERATOR_ENTRIES if is_accelerated() else _CPU_BYTES // jnp.dtype(dtype).itemsize
    return min(max(entries // (components * width), _MIN_ROWS), _MAX_ROWS)


def block_shape(rows: int, most: int) -> tuple[int, int]:
    """The number of equal blocks, and the rows of each."""
    blocks = -(-rows // most)
    return blocks, 64 * -(-rows // (64 * blocks))


def in_blocks(array: Array, components: int, width: int, filler: Array, dtype: Any) -> Array:
    """Split the first axis into equal blocks."""
    blocks, size = block_shape(len(array), most_rows(components, width, dtype))
    padding = jnp.broadcast_to(filler, (blocks * size - len(array), *array.shape[1:]))
    return jnp.concatenate([array, padding]).reshape(blocks, size, *array.shape[1:])


def as_rows(x: Array, weights: Array, components: int) -> Rows:
    # A row without weight may be so far out that its score is not finite.
    filler, width = x[jnp.argmax(weights)], math.prod(x.shape[1:])
    x = jnp.where(trailing(weights > 0, x.ndim), x, filler)
    weights = in_blocks(weights, components, width, jnp.zeros((), weights.dtype), weights.dtype)
    return Rows(in_blocks(x, components, width, filler, weights.dtype), weights)


def detached(member: Distribution) -> Distribution:
    """Without any user's family, so that every leaf has the batch axes."""
    if isinstance(member, Product):
        return member._replace(members=tuple(map(detached, member.members)))
    return member._attach(None)


def attached(member: Distribution, family: Family) -> Distribution:
    if isinstance(member, Product):
        return member._replace(members=tuple(map(attached, member.members, parts_of(family))))
    return member._attach(family)


def pool(family: Family, rows: Rows) -> Summary:
    """The summary of all rows."""
    summary, _ = gather(family, rows, lambda x, weights: (weights[None], None))
    return jax.tree.map(lambda leaf: leaf[0], summary)


def expect(
    family: Family, rows: Rows, member: Distribution, shares: Array
) -> tuple[Summary, Array]:
    """Each component's summary, and the weighted means of the rows' log p and of its size."""
    score, log_shares = scorer(family, member), jnp.log(shares)[:, None]

    def weigh(x: Array, weights: Array) -> tuple[Array, Array]:
        scores = stored(score(x) + log_shares)
        top = stored(jnp.max(scores, axis=0))
        odds = jnp.exp(scores - top)
        # What cannot change a row's sum is zero, so that a collapse is exact before it overflows.
        odds = stored(jnp.where(odds < jnp.finfo(odds.dtype).eps / 2, 0, odds))
        total = stored(jnp.sum(odds, axis=0))
        terms = stored(weights * (top + jnp.log(total)))
        return stored(odds * (weights / total)), jnp.stack([terms.sum(), abs(terms).sum()])

    summary, sums = gather(family, rows, weigh)
    return summary, sums.sum(axis=0) / rows.weights.sum()


def gather(
    family: Family, blocks: Any, weigh: Callable[..., tuple[Array, Any]]
) -> tuple[Summary, Any]:
    """Merge the summaries of blocks (x, ...), whose weights for each component `weigh` gives."""

    @jax.jit  # traced once, for its shape and for the loop
    def one(block: Any) -> tuple[Summary, Any]:
        block = stored(block)
        weights, extra = weigh(*block)
        return _summaries(family, block[0], weights), extra

    def add(a: Summary, b: Summary) -> Summary:
        return jax.tree.map(lambda u, v: jnp.where(a.count == 0, u, v), b, combine(a, b))

    def step(total: Summary, block: Any) -> tuple[Summary, Any]:
        summary, extra = one(block)
        return jax.vmap(add)(total, summary), extra

    first = jax.tree.map(lambda leaf: leaf[0], blocks)
    if len(blocks[0]) == 1:
        summary, extra = one(first)
        return summary, jax.tree.map(lambda leaf: leaf[None], extra)
    return jax.lax.scan(step, jax.tree.map(jnp.zeros_like, jax.eval_shape(one, first)[0]), blocks)


def scorer(family: Family, member: Distribution) -> Callable[[Array], Array]:
    """A function from a block to log p of shape (components, rows)."""
    if isinstance(member, MultivariateNormal) and member.loc.ndim == 2:
        return _normal_scorer(member)
    if isinstance(member, Bernoulli):
        ones, zeros = (chance.reshape(len(chance), -1) for chance in member._log_chances())
        return lambda x: (
            dot(ones, x.reshape(len(x), -1).T) + dot(zeros, 1 - x.reshape(len(x), -1).T)
        )

    def one(member: Distribution, x: Array) -> Array:
        supported = jnp.ones(batch_of(x, family._event_ndim(x.shape[1:])), bool)
        return attached(member, family)._log_prob(x, supported).reshape(len(x), -1).sum(axis=1)

    return lambda x: jax.vmap(one, (0, None))(member, x)


def _normal_scorer(member: MultivariateNormal) -> Callable[[Array], Array]:
    """About each component's own mean, since ηᵀφ cancels wherever one is narrow or far out."""
    scale = member._scale()
    whitener = invert_lower(scale.lower())
    constant = 0.5 * scale.log_det() + scale.size * HALF_LOG_TWO_PI

    def score(x: Array) -> Array:
        columns, size = stored(x.T), scale.size
        # Written out, short sums vectorise along the rows, and the product skips its zeros.
        if size <= _WRITTEN_OUT:
            centred = [columns[j] - member.loc[:, j, None] for j in range(size)]
            rows = (
                sum(whitener[:, i, j, None] * centred[j] for j in range(i + 1)) for i in range(size)
            )
            return -0.5 * sum(z * z for z in rows) - constant[:, None]
        z = dot(whitener, columns - member.loc[..., None])
        squares = sum(jnp.unstack(z * z, axis=1)) if size <= 32 else jnp.sum(z * z, axis=1)
        return -0.5 * squares - constant[:, None]

    return score


def _summaries(family: Family, x: Array, weights: Array) -> Summary:
    """One summary for each row of `weights`; by matrix products where the family allows."""
    dtype, count = weights.dtype, weights.sum(axis=1)
    batch = batch_of(x[0], family._event_ndim(x.shape[1:]))

    def of_row(point: Array) -> Any:
        spread = family._spread(batch, dtype)
        return family._member._summarize(spread, point[None], jnp.ones(1, dtype))

    shares = weights / jnp.where(count > 0, count, 1)[:, None]
    blocks: tuple[Any, ...]
    if family._member is MultivariateNormal and not batch:
        blocks = (_scatter(x, shares),)
    elif all(type(block) is Mean for block in jax.eval_shape(of_row, x[0])):
        sums = jax.vmap(weighted_sum, (0, None))
        means = (sums(shares, block.value) for block in jax.vmap(of_row)(x))
        blocks = tuple(map(Mean.plain, means))
    else:
        return jax.vmap(lambda w: summarize(family, x, w, dtype, False)[0])(weights)
    # These blocks tell by themselves whether they lie on the boundary.
    yes = jnp.ones((len(weights), *batch), bool)
    return Summary._unchecked(
        family=None,
        _blocks=blocks,
        _count=(count, jnp.zeros_like(count)),
        _variety=Variety(jnp.zeros((len(weights), *x.shape[1:]), dtype), yes),
        _usable=yes,
        _evidence=(),
    )


def _scatter(x: Array, shares: Array) -> Scatter:
    """`Scatter.of` for each row of `shares`."""
    rough = dot(shares, x)
    # One array is both factors of the product, and its row of ones gives the first moments.
    columns = stored(jnp.pad(stored(x.T), ((0, 1), (0, 0)), constant_values=1))
    centred = columns - jnp.pad(rough, ((0, 0), (0, 1)))[..., None]
    root = stored(centred * stored(jnp.sqrt(shares))[:, None])
    moments = dot(root, root.mT)
    shift, second = moments[:, -1, :-1], symmetric(moments[:, :-1, :-1])
    value = second - outer(shift, shift)
    # Equal values must have a spread of exactly zero.
    differs = diagonal(value) > 256 * jnp.finfo(value.dtype).eps * diagonal(second)
    high, low = exact_difference(rough, -shift)
    mean = Mean(high, jnp.where(differs, low, 0))
    return Scatter(mean, jnp.where(differs[..., None] & differs[:, None], value, 0))
