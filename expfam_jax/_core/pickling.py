"""What a pickle holds: a version, stored names in place of private paths, and NumPy's arrays.

Pickle lets an object choose only its own form. So a `versioned` object hands it a `_Proxy` in place
of each part that would be written in the terms of a private file, ours or JAX's.
"""

import contextlib
import copy
import copyreg
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial, PyTreeDef

from expfam_jax._core import internals
from expfam_jax._core.devices import has_x64
from expfam_jax._core.names import find, stored_as, stored_name
from expfam_jax._core.public import is_ours, is_private

T = TypeVar("T", bound=type)
Fields = dict[str, Any]

VERSION = 1

UPGRADES: dict[tuple[int, str], Callable[[Fields], Fields]] = {}
"""By the version that changed a class and its stored name, how to get its fields from the last."""

_PLAIN = {type(None), bool, int, float, str, bytes, np.ndarray, np.float64, np.int64, np.str_}


def restore(version: int, name: str) -> Any:
    """What a pickle calls to find a private class or function. You need not call it yourself.

    Args:
        version: That of the format in which the pickle was written.
        name: The name under which the class or function is stored.

    Raises:
        ValueError: If the format is newer than this release.
    """
    if version > VERSION:
        raise ValueError(
            f"This pickle has format version {version}, but this release of expfam_jax reads only "
            f"versions up to {VERSION}. Upgrade expfam_jax to open it."
        )
    return find(name)


def versioned(cls: T) -> T:
    """For a class whose instances a user holds. Its subclasses, and what they hold, need none."""
    cls.__reduce_ex__ = _reduce  # type: ignore[assignment]
    # `copy` would call that too, and move every array through the host.
    cls.__deepcopy__ = _copy  # type: ignore[attr-defined]
    cls.__copy__ = getattr(cls, "__copy__", _copy)  # type: ignore[attr-defined]
    return cls


def _copy(self: Any, memo: dict[int, Any] | None = None) -> Any:
    return copy._reconstruct(self, memo, *object.__reduce_ex__(self, 4))  # type: ignore[attr-defined]


def _reduce(self: Any, protocol: int) -> Any:
    """As `__reduce_ex__`, but with proxies."""
    if isinstance(reduction := _reduction(self), str):
        return reduction
    return tuple(map(_stable, r) if isinstance(r, Iterator) else _stable(r) for r in reduction)


def _reduction(value: Any) -> Any:
    """What rebuilds a value from its parts."""
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return _keys, (jax.random.key_data(value), jax.random.key_impl(value))
        return jax_array, (np.asarray(value), value.weak_type)
    if isinstance(value, PyTreeDef):
        return _structure, (value.node_data(), value.children())
    if (function := internals.unwrapped(value)) is not value:
        return _partial_function, (function,)
    if reference := _reference(value):
        return reference
    reduction: Any = object.__reduce_ex__(value, 4)
    kind = type(value)
    if reduction[0] is not copyreg.__newobj__:  # type: ignore[attr-defined]
        return reduction
    if hasattr(value, "_asdict") and is_private(kind):
        return _named_tuple, (kind, _Call(_upgraded, VERSION, kind, value._asdict()))
    _, arguments, state, *contents = reduction
    state = _Call(_upgraded, VERSION, kind, state) if type(state) is dict else state
    return _new, arguments, state, *contents


def _reference(value: Any) -> tuple[Any, ...] | None:
    """What finds a private class or function again. None for anything else."""
    path = getattr(value, "__qualname__", "<none>") if callable(value) else "<none>"
    if "<" in path or isinstance(value, types.MethodType) or not is_private(value):
        return None
    owner, _, attribute = path.rpartition(".")
    if owner:
        return getattr, (operator.attrgetter(owner)(sys.modules[value.__module__]), attribute)
    with contextlib.suppress(LookupError, ImportError):  # as when the source cannot be read
        if find(name := stored_name(value)) is value:
            return restore, (VERSION, name)
    return None


class _Proxy:
    """Is pickled in place of a value, and loads as that value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _reduce(self.value, protocol)

    def __call__(self, *arguments: Any) -> Any:
        """Pickle insists that what rebuilds an object is callable."""
        return self.value(*arguments)


class _Call:
    """Loads as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


# A pickler keeps what it has written alive. So while it runs, a value has one proxy, and shared
# references and cycles survive.
_proxies: weakref.WeakValueDictionary[int, _Proxy] = weakref.WeakValueDictionary()


def _stable(value: Any) -> Any:
    if not _needs_proxy(value, set()):
        return value
    if type(value) is tuple:
        return tuple(map(_stable, value))
    return _proxies.setdefault(id(value), _Proxy(value))


def _needs_proxy(value: Any, seen: set[int]) -> bool:
    kind = type(value)
    if kind in _PLAIN or kind.__reduce_ex__ is _reduce or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, jax.Array | PyTreeDef) or internals.unwrapped(value) is not value:
        return True
    if is_private(kind) or _reference(value):
        return True
    parts = _parts(value)
    return not set(map(type, parts)) <= _PLAIN and any(_needs_proxy(part, seen) for part in parts)


def _parts(value: Any) -> Collection[Any]:
    """What Python's own containers hold. Other libraries' objects, and a user's, are left shut."""
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    return value if isinstance(value, tuple | list | set | frozenset) else ()


# The rest is called on loading. Having given names, it is found without reading the source.


@stored_as("new")
def _new(cls: Any, *arguments: Any) -> Any:
    return cls.__new__(cls, *arguments)


@stored_as("upgraded")
def _upgraded(version: int, cls: type, fields: Fields) -> Fields:
    for step, name in sorted(key for key in UPGRADES if key[0] > version):
        if any(is_ours(base) and stored_name(base) == name for base in cls.__mro__):
            fields = UPGRADES[step, name](fields)
    return fields


@stored_as("named_tuple")
def _named_tuple(cls: type, fields: Fields) -> Any:
    return cls(**fields)


@stored_as("jax_array")
def jax_array(values: np.ndarray, weak_type: bool) -> Any:
    """A reader with x64 off gets NumPy's array in place of float64, which JAX would round."""
    if values.dtype == np.float64 and not has_x64():
        values.setflags(write=False)
        return values
    with jax.core.eval_context():
        return internals.weak_array(values) if weak_type else jax.device_put(values)


@stored_as("random_keys")
def _keys(data: jax.Array, kind: Any) -> jax.Array:
    with jax.core.eval_context():
        return jax.random.wrap_key_data(data, impl=kind)


@stored_as("tree_structure")
def _structure(node: Any, children: list[Any]) -> Any:
    return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, children)


@stored_as("partial_function")
def _partial_function(function: Callable[..., Any]) -> Any:
    """As a `Partial` holds it."""
    return Partial(function).func
