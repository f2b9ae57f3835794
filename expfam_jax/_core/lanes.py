"""vmap over a whole solver, a group of lanes at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from expfam_jax._core.devices import is_accelerated

# The entries that a group may work on: in cache on a CPU, and enough to fill an accelerator.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 100_000, 2**26


def group_size(entries: int) -> int:
    """How many lanes run side by side, if each works on so many entries."""
    return max(1, (_ACCELERATOR_ENTRIES if is_accelerated() else _CPU_ENTRIES) // max(entries, 1))


def in_groups(fn: Callable[..., Any], twin: Callable[..., Any], entries: int) -> Callable[..., Any]:
    """`fn`, whose working arrays have so many `entries`, with a rule of its own for vmap.

    In one batch, every lane loops as long as the slowest, and the working memory is multiplied by
    the lanes. Groups halve the time of a bootstrap on a CPU, and keep the memory flat.
    Such a rule has no reverse mode, so derivatives are those of `twin`, which has the same values.
    """
    size = group_size(entries)
    fn = jax.jit(fn)  # traced once, for the plain call and for the rule
    grouped = jax.custom_batching.custom_vmap(fn)

    @grouped.def_vmap
    def _(lanes: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(arguments)
        flags = jax.tree.leaves(batched)
        run = jax.vmap(
            lambda *leaves: fn(*jax.tree.unflatten(tree, leaves)),
            [0 if flag else None for flag in flags],
        )
        if size == 1:  # with no vmap at all, a branch that is not taken costs nothing
            pairs = list(zip(leaves, flags, strict=True))
            out = jax.lax.map(
                lambda i: fn(*jax.tree.unflatten(tree, [a[i] if f else a for a, f in pairs])),
                jnp.arange(lanes),
            )
        elif lanes <= size:
            out = run(*leaves)
        else:
            groups = -(-lanes // size)
            # The last lane is repeated to fill the last group.
            index = jnp.minimum(jnp.arange(groups * -(-lanes // groups)), lanes - 1)
            out = jax.lax.map(
                lambda own: run(*(a[own] if f else a for a, f in zip(leaves, flags, strict=True))),
                index.reshape(groups, -1),
            )
            out = jax.tree.map(lambda a: a.reshape(index.size, *a.shape[2:])[:lanes], out)
        return out, jax.tree.map(lambda _: True, out)

    wrapped = jax.custom_jvp(lambda *arguments: grouped(*arguments))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return wrapped
