"""A mixture's passes over the data, a block of rows at a time: the E step and its statistics.

Members here have the components along their first axis, and are `detached` from their family.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.devices import is_accelerated
from expfam_jax._core.sums import weighted_sum
from expfam_jax._core.xla import stored
from expfam_jax._special import HALF_LOG_TWO_PI, exact_difference
from expfam_jax._special.functions.matrices import diagonal, invert_lower, outer, symmetric
from expfam_jax.families import (
    Bernoulli,
    Distribution,
    Family,
    MultivariateNormal,
    MultivariateNormalDiag,
    Normal,
)
from expfam_jax.families._base import batch_of, trailing
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._fitting.moments import Deviation, Mean, Variety
from expfam_jax.families._fitting.summary import Summary, combine, summarize
from expfam_jax.models._mixture import gaps
from expfam_jax.models._mixture.parts import attached, has_matrix, with_trials
from expfam_jax.models._shared.bands import bands

# A block's size over all components: in cache on a CPU, and enough to fill an accelerator.
_CPU_BYTES, _ACCELERATOR_ENTRIES = 2**21, 2**24
_MIN_ROWS, _MAX_ROWS, _MATRIX_ROWS = 128, 2**16, 1024
# The most columns for which a normal's triangular product is written out.
_WRITTEN_OUT = 12
WIDE = 128
"""Above so many columns, a normal's products cost enough to be worth skipping their zeros."""
_BANDS = 4


class Rows(NamedTuple):
    """Points and weights, with axes (blocks, rows of a block, ...). Padding has no weight."""

    x: Array
    weights: Array
    seen: Array | None = None
    """Which entries are observed, if some row has only a few. The others hold typical values."""
    trials: Array | None = None
    """Of each point, if they vary by row."""


def most_rows(components: int, width: int, dtype: Any, least: int = _MIN_ROWS) -> int:
    """Of a block, for rows that take `width` numbers a component."""
    entries = _ACCELERATOR_ENTRIES if is_accelerated() else _CPU_BYTES // jnp.dtype(dtype).itemsize
    return min(max(entries // (components * width), least), _MAX_ROWS)


def rows_at_once(family: Family, rows: Rows, components: int, dtype: Any) -> int:
    width = math.prod(rows.x.shape[1:])
    if not has_matrix(family):
        return most_rows(components, width, dtype)
    if rows.seen is not None:  # each row has a matrix of its own
        return most_rows(1, width**2, dtype, 64)
    # A block must outweigh its summary, which is a matrix.
    return most_rows(components, width, dtype, min(max(_MIN_ROWS, width), _MATRIX_ROWS))


def block_shape(rows: int, most: int) -> tuple[int, int]:
    """The number of equal blocks, and the rows of each."""
    blocks = -(-rows // most)
    return blocks, 64 * -(-rows // (64 * blocks))


def in_blocks(array: Array, most: int, filler: Array) -> Array:
    """Split the first axis into equal blocks."""
    blocks, size = block_shape(len(array), most)
    padding = jnp.broadcast_to(filler, (blocks * size - len(array), *array.shape[1:]))
    return jnp.concatenate([array, padding]).reshape(blocks, size, *array.shape[1:])


def as_rows(family: Family, rows: Rows, components: int) -> Rows:
    """In blocks, from rows along one axis."""
    weights = rows.weights
    most = rows_at_once(family, rows, components, weights.dtype)

    def cut(array: Array) -> Array:
        # A row without weight may be so far out that its score is not finite.
        filler = array[jnp.argmax(weights)]
        return in_blocks(jnp.where(trailing(weights > 0, array.ndim), array, filler), most, filler)

    blocks: Rows = jax.tree.map(cut, rows)
    return blocks._replace(weights=in_blocks(weights, most, jnp.zeros((), weights.dtype)))


def pool(family: Family, rows: Rows) -> Summary:
    """The summary of all rows."""
    summary, _ = gather(family, (rows,), lambda block: (block.weights[None], None))
    return jax.tree.map(lambda leaf: leaf[0], summary)


def expect(
    family: Family, rows: Rows, pooled: Summary, member: Distribution, shares: Array, costs: Any
) -> tuple[Summary, Array]:
    """Each component's summary, and the weighted means of the rows' log p and of its size."""
    score, log_shares = row_scorer(family, member, costs), jnp.log(shares)[:, None]

    def weigh(block: Rows) -> tuple[Array, Array]:
        scores, weights = stored(score(block) + log_shares), block.weights
        top = stored(jnp.max(scores, axis=0))
        odds = jnp.exp(scores - top)
        # What cannot change a row's sum is zero, so that a collapse is exact before it overflows.
        odds = stored(jnp.where(odds < jnp.finfo(odds.dtype).eps / 2, 0, odds))
        total = stored(jnp.sum(odds, axis=0))
        terms = stored(weights * (top + jnp.log(total)))
        return stored(odds * (weights / total)), jnp.stack([terms.sum(), abs(terms).sum()])

    summary, sums = gather(family, (rows,), weigh, member, pooled)
    return summary, sums.sum(axis=0) / rows.weights.sum()


def gather(
    family: Family,
    blocks: tuple[Any, ...],
    weigh: Callable[..., tuple[Array, Any]],
    member: Distribution | None = None,
    pooled: Summary | None = None,
) -> tuple[Summary, Any]:
    """Merge the summaries of blocks (rows, ...), whose weights for each component `weigh` gives.

    Without the `member` and the `pooled` summary, missing entries count as the values they hold.
    """
    gapped = member is not None and blocks[0].seen is not None

    @jax.jit  # traced once, for its shape and for the loop
    def one(block: Any) -> tuple[list[Summary], Any]:
        block = stored(block)
        rows, (weights, extra) = block[0], weigh(*block)
        if not gapped:
            return [_summaries(family, rows.x, weights, rows.trials)], (extra, None)
        columns = gaps.seen_summaries(family, member, rows, weights, _summaries)
        return columns, (extra, weights.sum(axis=1))

    def add(a: Summary, b: Summary) -> Summary:
        if a.count.ndim:
            return jax.vmap(add)(a, b)
        return jax.tree.map(lambda u, v: jnp.where(a.count == 0, u, v), b, combine(a, b))

    def step(total: list[Summary], block: Any) -> tuple[list[Summary], Any]:
        summaries, extra = one(block)
        return list(map(add, total, summaries)), extra

    first = jax.tree.map(lambda leaf: leaf[0], blocks)
    if len(blocks[0].x) == 1:
        total, extra = one(first)
        extra = jax.tree.map(lambda leaf: leaf[None], extra)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, first)[0])
        total, extra = jax.lax.scan(step, zeros, blocks)
    if not gapped:
        return total[0], extra[0]
    assert pooled is not None
    as_one = jax.vmap(gaps.as_one, (None, [own.count.ndim - 1 for own in total], None, 0))
    return as_one(family, total, pooled, extra[1].sum(axis=0)), extra[0]


def row_scorer(family: Family, member: Distribution, costs: Any) -> Callable[[Rows], Array]:
    """As `scorer`, for rows with gaps or trials, and less a prior's `costs` for each entry."""
    plain = scorer(family, member)

    def score(rows: Rows) -> Array:
        def one(own: Any) -> Array:
            member = with_trials(attached(own[0], family), rows.trials)
            if rows.seen is None:
                return _log_prob(member, rows.x).reshape(len(rows.x), -1).sum(axis=1)
            return gaps.seen_log_prob(family, member, rows.x, rows.seen, _log_prob, own[1])

        if rows.seen is not None:
            return jax.lax.map(one, (member, costs))  # type: ignore[no-any-return]
        scores = plain(rows.x) if rows.trials is None else jax.vmap(one)((member, None))
        for cost in costs or ():
            scores -= cost.reshape(len(cost), -1).sum(axis=1, keepdims=True)
        return scores

    return score


def scorer(family: Family, member: Distribution) -> Callable[[Array], Array]:
    """A function from a block to log p of shape (components, rows)."""
    if isinstance(member, MultivariateNormal) and member.loc.ndim == 2:
        return _normal_scorer(member)
    if isinstance(member, Bernoulli) and member._probs is None:
        ones, zeros = (chance.reshape(len(chance), -1) for chance in member._log_chances())
        return lambda x: (
            dot(ones, x.reshape(len(x), -1).T) + dot(zeros, 1 - x.reshape(len(x), -1).T)
        )

    def one(member: Distribution, x: Array) -> Array:
        return _log_prob(attached(member, family), x).reshape(len(x), -1).sum(axis=1)

    return lambda x: jax.vmap(one, (0, None))(member, x)


def _log_prob(member: Distribution, x: Array) -> Array:
    ndim = member._own_family()._event_ndim(x.shape[1:])
    return member._log_prob(x, jnp.ones(batch_of(x, ndim), bool))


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
        if size > WIDE:
            ends = bands(size, 1, _BANDS)

            def distances(own: Any) -> Array:
                centred = columns - own[1][:, None]
                parts = (dot(own[0][a:b, :b], centred[:b]) for a, b in ends)
                return sum(jnp.sum(z * z, axis=0) for z in parts)  # type: ignore[return-value]

            return -0.5 * jax.lax.map(distances, (whitener, member.loc)) - constant[:, None]  # type: ignore[no-any-return]
        z = dot(whitener, columns - member.loc[..., None])
        squares = sum(jnp.unstack(z * z, axis=1)) if size <= 32 else jnp.sum(z * z, axis=1)
        return -0.5 * squares - constant[:, None]

    return score


def _summaries(family: Family, x: Array, weights: Array, trials: Array | None) -> Summary:
    """One summary for each row of `weights`; by matrix products where the family allows."""
    dtype, count = weights.dtype, weights.sum(axis=1)
    batch = batch_of(x[0], family._event_ndim(x.shape[1:]))

    def of_row(point: Array, trials: Array | None = None) -> Any:
        own = family if trials is None else family._replace(_known={"total_count": trials})
        spread = own._spread(batch, dtype)
        return family._member._summarize(spread, point[None], jnp.ones(1, dtype))

    shares = weights / jnp.where(count > 0, count, 1)[:, None]
    blocks: tuple[Any, ...]
    if family._member in (Normal, MultivariateNormalDiag) and dtype == np.float64:
        blocks = (_deviation(x.astype(dtype), shares),)
    elif family._member is MultivariateNormal and not batch:
        blocks = ((_sparse_scatter if x.shape[1] > WIDE else _scatter)(x, shares),)
    elif all(type(block) is Mean for block in jax.eval_shape(of_row, x[0])):
        sums = jax.vmap(weighted_sum, (0, None))
        means = (sums(shares, block.value) for block in jax.vmap(of_row)(x, trials))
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


def _deviation(x: Array, shares: Array) -> Deviation:
    """`Deviation.of` for each row of `shares`, in fewer passes, as float64 can square."""
    rough = jnp.tensordot(shares, x, 1)
    unit = abs(x - x[0]).max(axis=0)
    unit = jnp.where(unit > 0, unit, 1)
    centred = stored((x - rough[:, None]) * (1 / unit))
    weighted = stored(centred * trailing(shares, centred.ndim))
    shift, second = weighted.sum(axis=1), jnp.sum(weighted * centred, axis=1)
    # Equal values must have a spread of exactly zero.
    differs = second - shift**2 > 256 * jnp.finfo(x.dtype).eps * second
    high, low = exact_difference(rough, -shift * unit)
    scale = jnp.sqrt(jnp.where(differs, second - shift**2, 0)) * unit
    return Deviation(Mean(high, jnp.where(differs, low, 0)), scale)


def _sparse_scatter(x: Array, shares: Array) -> Scatter:
    """`_scatter` over the rows with weight. In many dimensions, each has it in one component."""
    sizes = np.array([max(len(x) // 16, 1), max(len(x) // 4, 1), len(x)])

    def of_heaviest(size: int, own: Array) -> Scatter:
        own, rows = jax.lax.top_k(own, size)
        return jax.tree.map(lambda leaf: leaf[0], _scatter(x[rows], own[None]))  # type: ignore[no-any-return]

    ways = [partial(of_heaviest, size) for size in sizes.tolist()]
    return jax.lax.map(  # type: ignore[no-any-return]
        lambda own: jax.lax.switch(jnp.sum(jnp.count_nonzero(own) > sizes), ways, own), shares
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
