"""For code that is written once, and runs eagerly in NumPy or traced in JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def host_float64(enabled: bool = True) -> Iterator[None]:
    """Have JAX compute at once, in float64 and on the CPU, for this thread and block only."""
    if not enabled:
        yield
        return
    with jax.enable_x64(True), jax.core.eval_context(), jax.default_device(_processor()):
        yield


@functools.cache
def _processor() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS can rule the CPU out
        return None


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
