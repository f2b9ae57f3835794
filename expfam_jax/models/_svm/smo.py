"""The dual of a two-class SVM, by decomposition into working sets that SMO solves.

With β = yα, it minimises ½βᵀKβ − yᵀβ over low ≤ β ≤ high and Σβ = 0. The residual y − Kβ is the
negative gradient. At the optimum no β that can rise has a larger residual than one that can fall;
the violation is the largest such excess.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._core.padding import padded
from expfam_jax.models._shared.gram_rows import Stored, aligned_square

WORKING_SET = 512
# A problem of up to this size is its own working set.
WHOLE = 1024
# A working set is left when its violation falls to this share of what it was.
_REDUCTION = 0.1
# The compiled loop hands back after this many steps, which also lets an interrupt through.
_ROUND_STEPS = 5000


class Dual(NamedTuple):
    beta: np.ndarray
    bias: float
    gap: float
    steps: int
    status: Status


def solve_dual(
    gram: Any,
    y: np.ndarray,
    cost: np.ndarray,
    diagonal: np.ndarray,
    tol: float,
    max_steps: int,
    report: Callable[[float, int], None],
    targets: np.ndarray | None = None,
) -> Dual:
    """Solve for labels ±1, both present, and positive costs. `diagonal` sets the dtype.

    `report` gets the violation, and the steps taken since its last call.
    In a regression, `targets` take the place of y in the linear term.
    """
    n, dtype = len(y), diagonal.dtype
    low, high = np.minimum(y * cost, 0), np.maximum(y * cost, 0)
    beta, residual, steps = np.zeros(n), np.array(y if targets is None else targets, float), 0
    unit = abs(residual).max()
    whole = n <= (WHOLE if isinstance(gram, Stored) else WORKING_SET)
    size = max(128, 1 << (n - 1).bit_length()) if whole else WORKING_SET
    norms = np.sqrt(np.abs(diagonal, dtype=np.float64))
    rows, fresh, block, taken = np.arange(n), np.arange(0), None, 0
    while True:
        rising = np.where(beta < high, residual, -np.inf)
        falling = np.where(beta > low, residual, np.inf)
        violation = rising.max() - falling.min()
        report(violation, int(taken))
        # What the rounding of the kernel's entries does to a residual.
        magnitude = unit + norms.max() * np.sqrt(np.sum((beta * norms) ** 2))
        noise = float(np.finfo(dtype).eps) * magnitude
        if violation < max(tol, noise):
            status = Status.OK if noise <= tol else Status.STALLED
            break
        if steps >= max_steps:
            status = Status.MAX_STEPS
            break
        if not whole:
            rows, fresh = _working_set(rising, falling, fresh, size)
        if whole and isinstance(gram, Stored) and gram.padded is not None:
            block, size = jax.device_put(gram.padded), len(gram.padded)
        elif block is None or not whole:
            block = _on_device(gram.block(rows), size)
        down, up = (low - beta)[rows].astype(dtype), (high - beta)[rows].astype(dtype)
        vectors = padded(np.column_stack([residual[rows], down, up]).astype(dtype), size, 0).T
        target = max(0.9 * tol, 0.9 * noise, 0 if whole else _REDUCTION * violation)
        limit = np.int32(min(_ROUND_STEPS, max_steps - steps))
        move, taken = jax.device_get(_smo(block, vectors, dtype.type(target), limit))
        steps += int(taken)
        moved = np.flatnonzero(move)
        changed, move = rows[moved], move[moved]
        # Land on a bound exactly, whatever the cast did to its distance.
        at_bound = [move <= down[moved], move >= up[moved]]
        new = np.select(at_bound, [low[changed], high[changed]], beta[changed] + move)
        if np.array_equal(new, beta[changed]):
            status = Status.STALLED
            break
        residual -= gram.product(changed, new - beta[changed])
        beta[changed] = new

    free = (beta > low) & (beta < high)
    bias = residual[free].mean() if free.any() else (rising.max() + falling.min()) / 2
    excess = residual - bias
    gap = np.sum((np.where(excess > 0, high, low) - beta) * excess)  # no term is negative
    return Dual(beta, float(bias), float(gap), steps, status)


def _working_set(
    rising: np.ndarray, falling: np.ndarray, kept: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The last round's newcomers, which stops zigzagging, and the worst violators of each side."""
    taken = np.zeros(len(rising), bool)
    taken[kept] = True
    each = (size - len(kept)) // 2
    for priority in (-rising, falling):
        order = np.where(taken, np.inf, priority)
        worst = np.argpartition(order, each - 1)[:each]
        taken[worst[order[worst] < np.inf]] = True
    rows = np.flatnonzero(taken)
    fresh = np.setdiff1d(rows, kept, assume_unique=True)
    return rows, fresh[:: 2 if len(fresh) > size // 2 else 1]


def _on_device(block: np.ndarray, size: int) -> Array:
    padded = aligned_square(size, block.dtype)
    padded[: len(block), : len(block)] = block
    return jax.device_put(padded)


@compiled
def _smo(gram: Array, vectors: Array, target: Array, limit: Array) -> tuple[Array, Array]:
    """Move β by between `down` and `up`, a pair at a time: the worst violator, and the partner
    that promises the largest fall of the objective. Padding has no room, so is never chosen."""
    start, down, up = vectors
    diagonal, index = jnp.diagonal(gram), jnp.arange(len(gram), dtype=np.int32)
    limits = jnp.finfo(gram.dtype)
    # Duplicates and indefinite kernels have no positive curvature; their step runs to a bound.
    flat = limits.eps * jnp.abs(diagonal) + limits.tiny / limits.eps

    def at(array: Array, i: Array) -> Array:
        return lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)

    def select(move: Array, residual: Array) -> tuple[Array, Array]:
        i = lax.argmax(jnp.where(move < up, residual, -np.inf), 0, np.int32)
        return i, jnp.where(move > down, at(residual, i) - residual, 0)

    def step(state: Any) -> Any:
        move, residual, i, excess, count = state
        curvature = jnp.maximum(at(diagonal, i) + diagonal - 2 * at(gram, i), flat)
        j = lax.argmax(jnp.where(excess > 0, excess * excess / curvature, -1), 0, np.int32)
        room_i, room_j = at(up, i) - at(move, i), at(move, j) - at(down, j)
        length = jnp.minimum(at(excess, j) / at(curvature, j), jnp.minimum(room_i, room_j))
        raised = jnp.where(length < room_i, move + length, up)
        lowered = jnp.where(length < room_j, move - length, down)
        move = jnp.where(index == i, raised, jnp.where(index == j, lowered, move))
        residual = residual - length * (at(gram, i) - at(gram, j))
        return move, residual, *select(move, residual), count + 1

    def unfinished(state: Any) -> Array:
        move, _, i, excess, count = state
        return (jnp.max(excess) >= target) & (at(move, i) < at(up, i)) & (count < limit)

    zero = jnp.zeros_like(start)
    end = lax.while_loop(unfinished, step, (zero, start, *select(zero, start), jnp.int32(0)))
    return end[0], end[-1]
