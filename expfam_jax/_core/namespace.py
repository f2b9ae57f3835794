"""For code that is written once, and runs eagerly in NumPy or traced in JAX."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import HIGHEST

T = TypeVar("T")

Array = Any
"""A NumPy array on the host, or a JAX array on a device."""


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def dot(a: Array, b: Array) -> Array:
    if namespace(a) is np and namespace(b) is np:
        return a @ b
    return jnp.matmul(a, b, precision=HIGHEST)


def branch(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if namespace(condition) is np:
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


def loop(xp: Any, condition: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` if `xp` is JAX's namespace, and else a Python loop."""
    if xp is not np:
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state
