"""The forward recursion, which is a chain's A, and the walks back along its messages.

Several sequences may lie end to end: `first` marks the steps that do not depend on the one before.
`pairwise` is (S, S), or (T, S, S) with entry t leading into step t.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import dot
from expfam_jax._core.xla import stored
from expfam_jax._special import log_or_minus_inf

# Sums run over this many steps at most, so that float32 does not drift.
_BLOCK = 256
# Up to so many states, a product with the transitions is written out.
_FEW = 16


class Expected(NamedTuple):
    """A, and its gradient: the chance of each state at each step, and of each transition."""

    value: Array
    unary: Array
    pairwise: Array


def idle(states: int, dtype: Any) -> np.ndarray:
    """The log potentials of a step that only pads. As a `first` step, it adds nothing to A."""
    return np.where(np.arange(states) == 0, 0, -np.inf).astype(dtype)


@jax.custom_jvp
def log_partition(unary: Array, pairwise: Array, first: Array) -> Array:
    return messages(unary, pairwise, first)[1].sum()


@log_partition.defjvp
def _log_partition_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    unary, pairwise, first = primals
    found = expected(unary[..., None], pairwise, first[:, None])
    slope = jnp.sum(found.unary[..., 0] * tangents[0]) + jnp.sum(found.pairwise * tangents[1])
    return log_partition(*primals), slope


def expected(unary: Array, pairwise: Array, first: Array | np.ndarray) -> Expected:
    """`jax.grad` of the recursion, for independent lanes along a last axis of `unary` and `first`.

    Rounding makes the gradient's scale wander along the chain, so each step's is set right.
    `in_chances` is quicker, and is exact where `is_scalable`.
    """
    steps, states, lanes = unary.shape
    size = next((n for n in range(_BLOCK, _BLOCK // 4, -1) if steps % n == 0), min(steps, _BLOCK))

    def cut(array: Array | np.ndarray, filler: Any) -> Array:
        padding = jnp.broadcast_to(filler, (-steps % size, *array.shape[1:])).astype(array.dtype)
        return jnp.concatenate([array, padding]).reshape(-1, size, *array.shape[1:])

    unary, first = cut(unary, idle(states, unary.dtype)[:, None]), cut(first, True)
    shared = pairwise.ndim == 2
    pairwise = (
        jnp.broadcast_to(pairwise, (len(unary), states, states)) if shared else cut(pairwise, 0)
    )
    value, (nodes, pairs) = jax.value_and_grad(_in_logarithms, (1, 2))(first, unary, pairwise)
    scale = nodes.sum(axis=2, keepdims=True)
    if shared:
        pairs = jnp.sum(pairs / scale.mean(axis=(1, 3))[..., None], axis=0)
    else:
        pairs = (pairs / scale.mean(axis=3, keepdims=True)).reshape(-1, states, states)[:steps]
    return Expected(value, (nodes / scale).reshape(-1, states, lanes)[:steps], pairs)


def in_chances(
    unary: Array, pairwise: Array, first: Any, before: Any = None, after: Any = None
) -> Expected:
    """`expected` with products for sums, so that a step needs no exponential.

    The recursion is then linear, so its gradient is the same recursion from the other end. If the
    lanes are parts of a longer chain, `before` and `after` are the messages that reach their ends.
    """
    (unary, peaks), (pairwise, top) = _levelled(unary, 1), _levelled(pairwise, (0, 1))
    own, moves, ones = stored(jnp.exp(unary)), jnp.exp(pairwise), jnp.ones_like(unary[0])
    before = ones if before is None else before
    ahead = _sweep(_moved(moves, before, first[0]), own, moves, jnp.roll(first, -1, 0), False)
    behind = _sweep(ones if after is None else after, own, moves.T, first, True)
    totals = stored(_total(own * ahead, 1))
    later = stored(own * behind * stored(1 / _total(own * behind * ahead, 1))[:, None])
    earlier = jnp.concatenate(
        [(before / _total(before))[None], (own * ahead * (1 / totals)[:, None])[:-1]]
    )
    pairs = _outer_sum(stored(jnp.where(first[:, None], 0, earlier)), later)
    value = jnp.sum(jnp.log(totals) + peaks[:, 0] + top[0, 0] * ~first)
    return Expected(value, stored(ahead * later), moves * pairs)


def _moved(moves: Array, chances: Array, first: Array) -> Array:
    """Those of the next step's states, before its own potentials, for chances (states, lanes)."""
    if chances.shape[1] == 1:  # XLA compiles a loop of such small steps as one kernel
        following: Any = jnp.sum(chances * moves, axis=0)[:, None]
    elif len(moves) <= _FEW:
        following = sum(row[:, None] * chance for row, chance in zip(moves, chances, strict=True))
    else:
        following = dot(moves.T, chances)
    return jnp.where(first, 1, following * (1 / _total(chances)))


def is_scalable(pairwise: Any) -> Any:
    """Whether no transition is so rare that a chance which underflows could come to matter."""
    limits = np.finfo(pairwise.dtype)
    return pairwise.max() - pairwise.min() < np.log(limits.eps / limits.tiny) / 2 - 4


def messages(
    unary: Array, pairwise: Array, first: Array, *, best: bool = False
) -> tuple[Array, Array]:
    """Each step's log chances given the steps so far, and what it adds to A.

    With `best`, maxima take the place of sums.
    """
    reduce = jnp.max if best else _log_sum

    def step(message: Array, given: Any) -> tuple[Array, Any]:
        own, into, first = given
        into = pairwise if into is None else into
        following, shift = _advance(message, own[:, None], into, first, reduce)
        # The shift has no derivative, but these two sums have just the one that it lacks.
        added = shift + reduce(following, axis=0) - reduce(message, axis=0)
        # After an impossible sequence, the next one starts afresh.
        dead = jnp.all(following == -jnp.inf)
        return jnp.where(dead, start, following), (following[:, 0], added[0])

    unary, peaks = _levelled(unary, 1)
    given = unary, pairwise if pairwise.ndim == 3 else None, first
    start: Any = idle(unary.shape[1], unary.dtype)[:, None]
    found, added = lax.scan(step, start, given)[1]
    return found, added + peaks[:, 0]


def out_of(pairwise: Array, first: Array) -> tuple[Array, Array]:
    """The same by the step that each transition leaves, with a mark for each `last` step."""
    return jnp.roll(pairwise, -1, 0) if pairwise.ndim == 3 else pairwise, jnp.roll(first, -1)


def walk_back(
    found: Array, pairwise: Array, first: Array, choose: Callable[[Array, Any], Array], noise: Any
) -> Array:
    """Paths (T, paths), where `choose` picks each state from its log odds given the next one."""
    pairwise, last = out_of(pairwise, first)

    def step(following: Array, given: Any) -> tuple[Array, Array]:
        message, own, last, noise = given
        links = (pairwise if own is None else own)[:, following]
        state = choose(message[:, None] + jnp.where(last, 0, links), noise).astype(np.int32)
        return state, state

    start = jnp.zeros(1 if noise is None else noise.shape[1], np.int32)
    given = found, pairwise if pairwise.ndim == 3 else None, last, noise
    return lax.scan(step, start, given, reverse=True)[1]


def best_path(unary: Array, pairwise: Array, first: Array) -> Array:
    """Viterbi's algorithm. If no path is possible, all states are −1."""
    found, added = messages(unary, pairwise, first, best=True)
    path = walk_back(found, pairwise, first, lambda odds, _: jnp.argmax(odds, axis=0), None)
    return jnp.where(jnp.isfinite(added).all(), path[:, 0], -1)


def pick(log_odds: Array, uniform: Array) -> Array:
    """A draw along the first axis, from a uniform on (0, 1]."""
    if len(log_odds) == 2:  # several times quicker
        return (uniform * (1 + jnp.exp(log_odds[1] - log_odds[0])) > 1).astype(int)
    sums = jnp.cumsum(jnp.exp(log_odds - log_odds.max(axis=0)), axis=0)
    return jnp.sum(sums[:-1] < uniform * sums[-1], axis=0)


def _log_sum(x: Array, axis: int) -> Array:
    """Unlike `logsumexp`, it has finite derivatives where every entry is −inf."""
    x, peak = _levelled(x, axis)
    return log_or_minus_inf(jnp.exp(x).sum(axis)) + peak.squeeze(axis)


def _levelled(x: Array, axis: Any) -> tuple[Array, Array]:
    peak = jnp.max(lax.stop_gradient(x), axis, keepdims=True, initial=jnp.finfo(x.dtype).min)
    return x - peak, peak


def _advance(message: Array, unary: Array, into: Array, first: Array, reduce: Any) -> Any:
    following = unary + reduce(message[:, None] + jnp.where(first, 0, into[..., None]), axis=0)
    shift = reduce(lax.stop_gradient(following), axis=0)
    return following - jnp.where(shift > -jnp.inf, shift, 0), shift


def _in_blocks(step: Any, start: Array, unary: Array, pairwise: Array, first: Array) -> Any:
    def block(message: Array, given: Any) -> Any:
        own, into, first = given
        if into.ndim == 3:
            return lax.scan(lambda m, a: step(m, *a), message, given)
        return lax.scan(lambda m, a: step(m, a[0], into, a[1]), message, (own, first))

    return lax.scan(
        block, jnp.broadcast_to(start[:, None], unary.shape[2:]), (unary, pairwise, first)
    )


def _in_logarithms(first: Array, unary: Array, pairwise: Array) -> Array:
    (unary, peaks), start = _levelled(unary, 2), idle(unary.shape[2], unary.dtype)
    step = jax.checkpoint(partial(_advance, reduce=_log_sum), prevent_cse=False)
    end, shifts = _in_blocks(step, jnp.asarray(start), unary, pairwise, first)
    return jnp.sum(shifts + peaks[:, :, 0]) + _log_sum(end, 0).sum()


def _sweep(start: Array, own: Array, moves: Array, ends: Array, reverse: bool) -> Array:
    """The message that reaches each step. No message leaves a step that `ends` a sequence."""

    def step(message: Array, given: Any) -> tuple[Array, Array]:
        return _moved(moves, message * given[0], given[1]), message

    return lax.scan(step, start, (own, ends), reverse=reverse)[1]


def _total(chances: Array, axis: int = 0) -> Array:
    """Over the states. Written out, a short sum vectorises along the lanes."""
    few = chances.shape[axis] <= _FEW and chances.shape[-1] > 1
    return sum(jnp.unstack(chances, axis=axis)) if few else chances.sum(axis=axis)  # type: ignore[return-value]


def _outer_sum(a: Array, b: Array) -> Array:
    """Over steps and lanes, by runs, so that float32 does not drift."""
    if a.shape[2] == 1:
        a, b = (jnp.pad(each[..., 0], ((0, -len(a) % _BLOCK), (0, 0))) for each in (a, b))
        a, b = (each.reshape(-1, _BLOCK, each.shape[1]).mT for each in (a, b))
    return dot(a, b.mT).sum(axis=0)
