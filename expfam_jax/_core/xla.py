"""Workarounds for XLA. Each has a test that fails once it is no longer needed."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


def stored(tree: Tree) -> Tree:
    """The same arrays, computed once. Copies of a fused expression need not round alike."""
    return lax.platform_dependent(tree, cpu=_through_branch, default=lax.optimization_barrier)


def _through_branch(tree: Tree) -> Tree:
    """JAX 0.10 drops a barrier on a CPU before it fuses, but nothing fuses across a branch."""
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))
