"""Softplus and log-sum-exp whose second derivatives survive a dominant logit."""

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.differences import exact_difference, expm1_gap


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


sigmoid.defjvps(lambda t, y, x: t * (y * sigmoid(-x)))  # JAX's y (1 − y) is 0 once y rounds to 1


@jax.custom_jvp
def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-abs(x)))


softplus.defjvps(lambda t, _, x: t * sigmoid(x))


def log_softmax(x: Array) -> Array:
    """Over the last axis. Entries may be −inf."""
    top = largest(x)
    # The largest entry is a constant zero, so no derivative has to cancel against its 1.
    shifted = jnp.where(top, 0, x - pick(top, x))
    return shifted - jnp.log1p(_total(jnp.where(top, 0, jnp.exp(shifted))))


@jax.custom_jvp
def logsumexp(x: Array) -> Array:
    """Over the last axis."""
    return jnp.max(x, axis=-1) - jnp.max(log_softmax(x), axis=-1)


logsumexp.defjvps(lambda t, _, x: jnp.sum(t * jnp.exp(log_softmax(x)), axis=-1))


def softmax_entropy(x: Array) -> Array:
    log_p = log_softmax(x)
    return -jnp.sum(jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0, log_p), axis=-1)


def softmax_kl(x: Array, y: Array) -> Array:
    """KL(softmax x ‖ softmax y), as a sum of the non-negative terms q − p − p log(q/p)."""
    x, y = jnp.broadcast_arrays(x, y)
    log_p, log_q = log_softmax(x), log_softmax(y)
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    in_p, in_q = x > -jnp.inf, y > -jnp.inf
    both, top = in_p & in_q, largest(x)

    # The change in each logit against p's largest, whatever offsets the two carry.
    moved, lost = exact_difference(jnp.where(both, y, 0), jnp.where(both, x, 0))
    change = jnp.where(top, 0, (moved - pick(top, moved)) + (lost - pick(top, lost)))

    # While q is near p, log(q/p) = change − log Σ p exp(change) keeps its relative accuracy.
    log_tilted = log_q - pick(top & both, log_q) + pick(top, log_p)
    near = jnp.all(log_tilted < 2, axis=-1, keepdims=True)
    slight = both & (abs(change) < 1)
    growth = jnp.where(
        slight,
        p * jnp.expm1(jnp.where(slight, change, 0)),
        jnp.exp(jnp.where(near, log_tilted, 0)) - p,
    )
    close = change - jnp.log1p(_total(jnp.where(near & ~top & (in_q | ~in_p), growth, 0)))
    log_ratio = jnp.where(both, jnp.where(near, close, log_q - log_p), 0)

    small = both & (abs(log_ratio) < 1)
    series = p * expm1_gap(jnp.where(small, log_ratio, 0))
    total = jnp.sum(jnp.where(small, series, q - p - p * log_ratio), axis=-1)
    return jnp.where(jnp.any(in_p & ~in_q, axis=-1), jnp.inf, total)


def largest(x: Array) -> Array:
    """A mask of the first largest entry along the last axis."""
    return jnp.arange(x.shape[-1]) == jnp.argmax(x, axis=-1, keepdims=True)


def pick(mask: Array, x: Array) -> Array:
    """The entry that `mask` marks along the last axis, which is kept."""
    return _total(jnp.where(mask, x, 0))


def _total(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)
