"""Monte Carlo means in blocks, so that memory does not grow with the number of draws."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.families._base.batching import trailing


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
