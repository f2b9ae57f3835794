"""Working through a batch of members a few at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.matrices import _SMALL
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._leaves import batch_leaves

# Matrices times the cube of their size, well below where jaxlib shares a batch among threads.
_INLINE_WORK = 2**14


def most_at_once(member: Distribution) -> int | None:
    """How many such members may be factorised side by side, if there is a limit.

    On a CPU, a LAPACK call on a large batch holds one of XLA's threads while it waits for the
    others. As many such calls as there are threads wait for ever, and a divergence makes a dozen.
    """
    shapes = [leaf.shape[len(member.batch_shape) :] for leaf in batch_leaves(member)]
    size = max((shape[0] for shape in shapes if len(shape) == 2), default=0)
    if size <= _SMALL or jax.default_backend() != "cpu":
        return None
    return max(1, _INLINE_WORK // size**3)


def in_turns(fn: Callable[[Array], Any], count: int, limit: int) -> Any:
    """`fn(arange(count))`, for results along their first axis, at most `limit` indices a turn."""
    turns = -(-count // limit)
    size = -(-count // turns)
    indices = jnp.minimum(jnp.arange(turns * size), count - 1).reshape(turns, size)
    results = jax.lax.map(jax.checkpoint(fn), indices)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], results)
