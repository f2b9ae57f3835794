"""Compiling for a call on few numbers, where the wait for the compiler is nearly all the time."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from expfam_jax._core.arrays import is_staging, is_traced
from expfam_jax._core.devices import is_accelerated
from expfam_jax._core.xla import quick_to_compile

# On arrays up to this size, a call costs more than its arithmetic, which is not worth optimising.
_SLIGHT = 5000


def is_slight(*trees: Any) -> bool:
    return all(getattr(leaf, "size", 1) <= _SLIGHT for leaf in jax.tree.leaves(trees))


def jit_by_size(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit`, less the optimiser for an eager call on slight arrays. That saves a third."""

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        full = jax.jit(fn, **options)
        quick = jax.jit(fn, **options, compiler_options=quick_to_compile(optimised=False))

        @functools.wraps(fn)
        def call(*args: Any, **named: Any) -> Any:
            # Only the outermost program may have options.
            eager = not is_traced(args) and not is_staging()
            slight = eager and is_slight(args) and not is_accelerated()
            return (quick if slight else full)(*args, **named)

        return call

    return decorate
