"""The two ways to run an iteration: inside one compiled program, or from Python.

The solvers are written once, against `Driver`. Between its calls they only do arithmetic on
short vectors, with operators that NumPy's and JAX's arrays share.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import host_float64

T = TypeVar("T")


class Driver(Protocol):
    def loop(self, going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T: ...

    def branch(self, test: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T: ...

    def run(self, fn: Callable[..., T], *arguments: Any) -> T:
        """Apply a pure function of pytrees, compiled."""


class Traced:
    """Stages everything, so the result works under jit, vmap and grad, and on any device."""

    def loop(self, going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
        return jax.lax.while_loop(going, body, state)

    def branch(self, test: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        if isinstance(test, bool | np.bool_):
            return then() if test else otherwise()
        return jax.lax.cond(test, then, otherwise)

    def run(self, fn: Callable[..., T], *arguments: Any) -> T:
        return fn(*arguments)


class Eager:
    """Loops in Python over compiled calls, in float64 on the CPU, so data may lie anywhere."""

    def loop(self, going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
        with np.errstate(all="ignore"):
            while going(state):
                state = body(state)
        return state

    def branch(self, test: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if test else otherwise()

    def run(self, fn: Callable[..., T], *arguments: Any) -> T:
        with host_float64():
            return jax.tree.map(np.asarray, compiled(fn, effort="least")(*arguments))
