"""Noticing that a function's globals, closure or attributes have changed since it was traced.

`jax.jit` keys on a function's identity alone, so it would go on using the old values in silence.
"""

import functools
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_DEPTH = 5


class Pinned:
    """A function together with the values that it reads. It compares by identity."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.state = _state(function)

    def __call__(self, *points: jax.Array) -> Any:
        result = self.function(*points)
        self.state = _state(self.function)  # its own writes, such as a call count, are no change
        return result


class _Identity:
    """Equal only for the same object, which it keeps alive so that the id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def pin(function: Callable[..., Any]) -> Pinned:
    """Return the same `Pinned` as last time, unless what `function` reads has changed."""
    # Each look-up of a bound method makes a new object, equal to the last.
    slot = _slot(function if isinstance(function, types.MethodType) else _Identity(function))
    if not slot or slot[0].state != _state(slot[0].function):
        slot[:] = [Pinned(function)]
    return slot[0]


@functools.lru_cache(maxsize=128)
def _slot(key: Any) -> list[Pinned]:
    return []


def _state(function: Callable[..., Any]) -> list[Any]:
    state: list[Any] = []
    seen: set[int] = set()
    level: list[Any] = [function]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, int | float | str | np.generic):
                state.append((type(value), value))
            elif isinstance(value, np.ndarray):
                state.append((value.shape, value.dtype, zlib.crc32(value.tobytes())))
            else:
                state.append(_Identity(value))
                if id(value) not in seen:
                    seen.add(id(value))
                    below.extend(_reachable(value))
        level = below
    return state


def _reachable(value: Any) -> Iterator[Any]:
    if isinstance(value, types.FunctionType):
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, types.CellType):
        if value != types.CellType():  # an empty cell cannot be read
            yield value.cell_contents
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple):
        yield from value
    elif not isinstance(value, types.ModuleType | jax.Array):
        yield from getattr(value, "__dict__", {}).values()
        yield vars(type(value)).get("__call__")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
