"""Workarounds for XLA. Each has a test that fails once it is no longer needed."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.compiling import compiled

Tree = TypeVar("Tree")
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def stored(tree: Tree) -> Tree:
    """The same arrays, computed once. Copies of a fused expression need not round alike."""
    return lax.platform_dependent(tree, cpu=_through_branch, default=lax.optimization_barrier)


def _through_branch(tree: Tree) -> Tree:
    """JAX 0.10 drops a barrier on a CPU before it fuses, but nothing fuses across a branch."""
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))


def opaque(tree: Tree) -> Tree:
    """The same arrays, which XLA can neither fold as constants nor cancel from (x + c) − c."""
    return lax.optimization_barrier(tree)


def is_finite(x: Any) -> Any:
    """For NumPy and JAX arrays. LLVM turns tests against ∞ and 0 into a dozen integer steps."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x == x
    return abs(x) <= jnp.finfo(x.dtype).max


def reinterpret(x: Array, dtype: Any) -> Array:
    """The same bits as another type, with no derivative.

    XLA folds this wrongly for a transposed constant, and scrambles its entries.
    """
    return lax.bitcast_convert_type(lax.stop_gradient(x) * opaque(jnp.ones((), x.dtype)), dtype)


@compiled
def threefry(seed: Array, a: Any, b: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).

    It is JAX's generator, unrolled. On a CPU JAX loops over the rounds, which in 0.12 takes five
    times as long, and more than all the rest of a gamma draw.
    """
    keys = seed[0], seed[1], seed[0] ^ seed[1] ^ np.uint32(0x1BD11BDA)
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for shift in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = a ^ ((b << shift) | (b >> (32 - shift)))
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b
