"""Proportional fitting that keeps only each margin's factors, and never writes the table."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Scalar
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._core.xla import stored
from expfam_jax.maxent._table.margins import Margins, joined, split, summed
from expfam_jax.optimize._anderson import MIXED, is_slow, to_mix
from expfam_jax.optimize._stopping import RUNNING

# Slices of at least so many cells are added in a loop, so many at a time, if they are not so
# many that the sum would lose digits.
_WIDE, _SLICES, _MANY = 2**12, 8, 2**12


class Sweeps(NamedTuple):
    """A sweep begins with the first margin, whose factors thus need no history."""

    factors: Margins
    multipliers: Any
    """The logs of the other margins' factors, after each recent sweep, the latest first."""
    misses: Any
    gap: Any
    """A bound on the relative gap in any entry of a margin."""
    steps: Any
    status: Any
    """STALLED leaves the rest to Newton's method."""

    @classmethod
    def start(cls, margins: Margins) -> "Sweeps":
        dtype = margins[0].dtype
        blank = np.zeros((MIXED, sum(margin.size for margin in margins[1:])), dtype)
        factors = tuple((margin > 0).astype(dtype) for margin in margins)
        return cls(factors, blank, blank, dtype.type(np.inf), np.int32(0), np.int32(RUNNING))


@compiled
def sweeps(
    seed: Array, margins: Margins, state: Sweeps, tolerance: Scalar, max_steps: Scalar, turn: Scalar
) -> Sweeps:
    """Up to so many in one `turn`."""
    first = state.steps
    return jax.lax.while_loop(
        lambda state: (state.status == RUNNING) & (state.steps - first < turn),
        lambda state: _sweep(seed, margins, state, tolerance, max_steps),
        state,
    )


def _sweep(
    seed: Array, margins: Margins, state: Sweeps, tolerance: Scalar, max_steps: Scalar
) -> Sweeps:
    def rest(parts: Any) -> jax.Array:
        return joined(parts)[margins[0].size :]

    start = state.multipliers[0] + to_mix(state.multipliers, state.misses)
    targets = rest(margins)
    factors = [state.factors[0], *split(jnp.exp(start) * (targets > 0), margins[1:])]
    for m, margin in enumerate(margins):
        # Each sum has its own copies, or XLA would write out the broadcasts that they share.
        sums = _summed_product([seed, *stored(factors[:m] + factors[m + 1 :])], margin.shape)
        factors[m] = jnp.where(margin > 0, margin / sums, 0)
    multipliers = jnp.log(jnp.where(targets > 0, rest(factors), 1))
    moves, steps = multipliers - start, state.steps + 1
    # Each margin was met in its turn, and only the later moves have disturbed it.
    gap = jnp.expm1(sum(abs(move).max() for move in split(moves, margins[1:]))).astype(seed.dtype)
    misses = jnp.vstack([moves * jnp.sqrt(targets / margins[0].sum()), state.misses[:-1]])
    status = jnp.where(is_slow(misses, steps), Status.STALLED, RUNNING)
    status = jnp.where(steps >= max_steps, Status.MAX_STEPS, status)
    status = jnp.where(gap <= tolerance, Status.OK, status)
    # Larger factors might take a cell that matters out of the dtype's range, and back.
    sizes = [
        jnp.where(m > 0, jnp.maximum(f, 1 / f), 1) for m, f in zip(margins, factors, strict=True)
    ]
    safe = math.prod(size.max() for size in sizes) < jnp.finfo(seed.dtype).max ** 0.5
    return Sweeps(
        tuple(jnp.where(safe, *pair) for pair in zip(factors, state.factors, strict=True)),
        jnp.vstack([multipliers, state.multipliers[:-1]]),
        misses,
        gap,
        steps,
        jnp.where(safe, status, Status.STALLED).astype(np.int32),
    )


def _summed_product(arrays: list[Any], shape: tuple[int, ...]) -> jax.Array:
    """XLA's own sum over the first axis strides through memory, and is 3 to 20 times slower."""
    seed = arrays[0]
    if not (shape[:1] == (1,) and _SLICES < len(seed) < _MANY and math.prod(shape) >= _WIDE):
        return summed(math.prod(arrays[1:], start=seed), shape)

    def added(total: jax.Array, first: Any, count: int) -> jax.Array:
        def at(i: Any) -> Any:
            return math.prod(
                a if len(a) == 1 else jax.lax.dynamic_slice_in_dim(a, i, 1) for a in arrays
            )

        return total + summed(sum((at(first + i) for i in range(1, count)), at(first)), shape)

    turns, left = divmod(len(seed) - 1, _SLICES)
    total = added(jnp.zeros(shape, seed.dtype), turns * _SLICES, left + 1)
    return jax.lax.fori_loop(0, turns, lambda i, total: added(total, i * _SLICES, _SLICES), total)
