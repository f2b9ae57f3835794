"""The name under which a program is stored: a digest of all that could make it differ.

Only what is listed in `_Walk.describe` has a name. So a program with anything else in it, such as
a user's function or class, or an array that a closure holds, is never stored.
"""

import enum
import functools
import hashlib
import importlib.util
import os
import platform
import sys
import types
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Layout

from expfam_jax._core import IMPORTED, internals
from expfam_jax._core.devices import cores

_PACKAGE = Path(__file__).parents[1]
# The libraries whose functions may be traced by name, and the files that hold their versions.
_VERSIONS = {"optax": "__init__.py", "chex": "__init__.py", "scipy": "version.py"}
_TRUSTED = {"expfam_jax", "jax", "optax", "numpy", "_operator"}
_PLAIN = (type(None), bool, int, float, str, type(...))
_KEYS = ("key<fry>", "key<rbg>", "key<urbg>")
_CONTAINERS = (tuple, list, dict)


class Identity(NamedTuple):
    digest: str
    parts: list[Any]
    """The call's static values. A stored program refers to them by position, and holds none."""


class Foreign(Exception):
    """Something that no list here allows."""


def identify(request: Any, device: Any) -> Identity | None:
    """None if this program must not be stored."""
    walk = _Walk()
    try:
        call = walk.describe(tuple(request))
    except Foreign:
        return None
    if (source := _source(len(sys.modules))) is None:
        return None
    key = source, _versions(), _machine(device), internals.settings_as_text(), call
    return Identity(hashlib.sha256(repr(key).encode()).hexdigest(), walk.parts)


def is_source_unchanged() -> bool:
    """After an edit, what this process runs may be the old code or the new."""
    try:
        return all(os.stat(path).st_ctime_ns <= IMPORTED for path in _files())
    except OSError:
        return False


@functools.lru_cache(maxsize=1)
def _source(imports: int) -> str | None:
    """Only another import can bring edited code into this process."""
    try:
        digest = _digest_of_files()
    except OSError:
        return None
    return digest if _files() and is_source_unchanged() else None


@functools.cache
def _files() -> list[str]:
    walked = os.walk(_PACKAGE)
    return sorted(os.path.join(d, n) for d, _, names in walked for n in names if n.endswith(".py"))


@functools.cache
def _digest_of_files() -> str:
    digest = hashlib.sha256()
    for path in _files():
        with open(path, "rb", buffering=0) as file:
            digest.update(path.removeprefix(str(_PACKAGE)).encode() + b"\0" + file.read() + b"\0")
    return digest.hexdigest()


@functools.cache
def _versions() -> tuple[Any, ...]:
    """Importing a library, or `importlib.metadata`, would take longer than loading a program."""
    specs: Any = {name: importlib.util.find_spec(name) for name in _VERSIONS}
    files = [Path(specs[name].origin).with_name(file) for name, file in _VERSIONS.items()]
    stated = sys.version, jax.__version__, jax.lib.__version__, np.__version__
    return *stated, hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@functools.cache
def _machine(device: Any) -> tuple[Any, ...]:
    """XLA cuts a loop into as many parts as there are cores."""
    runtime = device.platform, device.device_kind, device.id, device.client.platform_version
    flags, hardware = internals.compiler_of(device)
    system = sys.platform, platform.machine(), cores(), os.environ.get("LIBTPU_INIT_ARGS")
    return *runtime, *system, hardware, hashlib.sha256(flags).hexdigest()


class _Walk:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self._open: list[Any] = []

    def describe(self, value: Any) -> Any:
        """Nested tuples of plain values, which are equal only for values that trace alike."""
        self.parts.append(value)
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.dtype | np.number | np.bool_):
            return repr(value)
        if isinstance(value, enum.Enum):
            return _name(kind), value.name
        if kind is dict:
            return "dict", *map(self.describe, value.items())
        if isinstance(value, tuple | list):
            return _name(kind), *map(self.describe, value)
        if isinstance(value, jax.tree_util.PyTreeDef):
            return "tree", self.describe(value.node_data()), *map(self.describe, value.children())
        if getattr(kind, "__dataclass_params__", None) and not isinstance(value, type):
            return _name(kind), *(self.describe(getattr(value, f.name)) for f in fields(value))
        if kind is functools.partial or kind is jax.tree_util.Partial:
            return _name(kind), self.describe((value.func, value.args, value.keywords))
        if kind is types.MethodType:
            return "method", self.describe((value.__self__, value.__func__))
        if kind is types.FunctionType and value.__code__.co_filename.startswith(
            f"{_PACKAGE}{os.sep}"
        ):
            return self._function(value)
        if (function := internals.unwrapped(value)) is not value:
            return "wrapped", self.describe(function)
        known_key = kind.__name__ == "KeyTy" and repr(value) in _KEYS
        if known_key or isinstance(value, Layout | jax.sharding.Sharding):
            return repr(value)
        return _name(value)

    def _function(self, fn: Any) -> Any:
        """One of ours, which may be a lambda or a closure: its place, and what it has captured."""
        if fn in self._open:
            return "recursion", self._open.index(fn)
        if _is_named(fn):
            return _name(fn)
        code = fn.__code__
        place = code.co_filename.removeprefix(str(_PACKAGE)), tuple(code.co_positions())
        self._open.append(fn)
        cells = [cell.cell_contents for cell in fn.__closure__ or ()]
        captured = self.describe((cells, fn.__defaults__, fn.__kwdefaults__))
        self._open.pop()
        return place, captured


def _name(value: Any) -> str:
    """That of a class or a function at the top of a module of ours, or of a versioned library."""
    if any(value is own for own in (*_PLAIN, *_CONTAINERS, functools.partial)):
        return str(value.__name__)
    if not _is_named(value):
        raise Foreign
    return f"{value.__module__}.{value.__name__}"


def _is_named(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return False
    return (
        module.partition(".")[0] in _TRUSTED
        and getattr(sys.modules.get(module), name, None) is value
    )
