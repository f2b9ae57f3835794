"""The two ways to run an iteration: inside one compiled program, or from Python.

The solvers are written once, against `Driver`, and do their mathematics in functions given to
`run`. Between two such calls they use only the operators that NumPy's and JAX's arrays share.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Flag, Scalar
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64

T = TypeVar("T")
OnStep = Callable[[Scalar], None] | None


class Driver(Protocol):
    on_step: OnStep
    """Is told the error after each of Newton's steps."""

    def loop(self, going: Callable[[T], Flag | bool], body: Callable[[T], T], state: T) -> T: ...

    def repeat(
        self, going: Callable[[T], Flag | bool], body: Callable[[T], tuple[T, Any]], state: T
    ) -> tuple[T, Any]:
        """A loop that runs at least once, and also returns what else its last turn gave."""

    def branch(self, test: Flag | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T: ...

    def run(self, fn: Callable[..., T], *arguments: Any) -> T:
        """Apply a pure function of pytrees, compiled."""


class Traced:
    """Stages everything, so the result works under jit, vmap and grad."""

    on_step: OnStep = None

    def loop(self, going: Callable[[T], Flag | bool], body: Callable[[T], T], state: T) -> T:
        return jax.lax.while_loop(going, body, state)

    def repeat(
        self, going: Callable[[T], Flag | bool], body: Callable[[T], tuple[T, Any]], state: T
    ) -> tuple[T, Any]:
        turn = jax.jit(body)  # so that the shapes of its results and the loop share one trace
        blank = jax.tree.map(jnp.zeros_like, turn.eval_shape(state)[1])
        return jax.lax.while_loop(lambda c: going(c[0]), lambda c: turn(c[0]), (state, blank))

    def branch(self, test: Flag | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        if isinstance(test, bool | np.bool_):
            return then() if test else otherwise()
        return jax.lax.cond(test, then, otherwise)

    def run(self, fn: Callable[..., T], *arguments: Any) -> T:
        return fn(*arguments)


class Eager:
    """Loops in Python over compiled calls, which have float64 and give NumPy's arrays."""

    def __init__(self, on_step: OnStep = None) -> None:
        self.on_step = on_step

    def loop(self, going: Callable[[T], Flag | bool], body: Callable[[T], T], state: T) -> T:
        with np.errstate(all="ignore"):
            while going(state):
                state = body(state)
        return state

    def repeat(
        self, going: Callable[[T], Flag | bool], body: Callable[[T], tuple[T, Any]], state: T
    ) -> tuple[T, Any]:
        with np.errstate(all="ignore"):
            first = body(state)
        return self.loop(lambda c: going(c[0]), lambda c: body(c[0]), first)

    def branch(self, test: Flag | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if test else otherwise()

    def run(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        tree: Any  # JAX's stubs lack its class
        with in_float64():
            leaves, tree = jax.tree.flatten(_compiled(fn)(*arguments))
        jax.block_until_ready(leaves[:1])  # unlike a conversion, this heeds Ctrl-C
        return tree.unflatten(map(np.asarray, leaves))


@functools.lru_cache(maxsize=1024)
def _compiled(fn: Callable[..., Any]) -> Any:
    return compiled(fn, effort="least")
