"""The one way to compile: `jax.jit` under a transform, and else a program that is kept.

An eager call looks for its program in this process, then in the `store`, and only then traces.
"""

import functools
import itertools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax

from expfam_jax._core import internals, store
from expfam_jax._core.devices import default_device, is_accelerated
from expfam_jax._core.identity import identify

Effort = Literal["full", "by size", "quick", "least"]
"""Of a CPU's compiler. "by size" skips the optimiser for slight arrays, "quick" takes JAX 0.10's
older and quicker emitters, and "least" does both, and optimises the other arrays' loops lightly."""

# On arrays up to this size, a call costs more than its arithmetic, which is not worth optimising.
_SLIGHT = 6000
# Each 1.5 kB of a program may hold a memory map, and Linux ends a process at 65,530 of them.
_HELD_BYTES, _LEAST_BYTES = 2**25, 2**15
# A compilation leaves some hundred kilobytes of traces behind, which are dropped after so many.
_TRACED = 512

_compilations = itertools.count(1)
_log = logging.getLogger("expfam_jax")


def compiled(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | tuple[int, ...] = (),
    static_argnames: str | tuple[str, ...] = (),
    effort: Effort = "full",
) -> Any:
    """A decorator like `jax.jit`. The function may read only its arguments and constants."""
    if fn is None:
        options: Any = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(compiled, **options, effort=effort)
    positions, names = _static(fn, static_argnums, static_argnames)
    jitted = functools.cache(lambda: jax.jit(fn, static_argnums=positions, static_argnames=names))

    def call(*args: Any, **named: Any) -> Any:
        if internals.is_transforming():
            return jitted()(*args, **named)
        fixed: list[tuple[int | str, Any]] = [(i, args[i]) for i in positions if i < len(args)]
        fixed += [(name, named[name]) for name in names if name in named]
        given: dict[Any, Any] = dict(enumerate(args)) | named
        for place, _ in fixed:
            del given[place]
        leaves, tree = jax.tree.flatten(tuple(given.values()))
        if internals.is_debugging() or any(isinstance(a, jax.core.Tracer) for a in leaves):
            return jitted()(*args, **named)
        request = Request(fn, tuple(fixed), tuple(given), tree, tuple(map(_type, leaves)), effort)
        return _held[request, internals.settings()].run(request, leaves)

    return functools.update_wrapper(call, fn) if hasattr(fn, "__name__") else call


class Request(NamedTuple):
    """All that a call tells the compiler."""

    fn: Callable[..., Any]
    fixed: tuple[tuple[int | str, Any], ...]
    """The static arguments, by position or name."""
    places: tuple[int | str, ...]
    """Where the others go."""
    tree: Any
    types: tuple[Any, ...]
    effort: Effort

    def __call__(self, leaves: Any) -> Any:
        given = dict(zip(self.places, self.tree.unflatten(leaves), strict=True)) | dict(self.fixed)
        named: Any = {place: given.pop(place) for place in list(given) if isinstance(place, str)}
        return self.fn(*(given[i] for i in range(len(given))), **named)


class _Program:
    """Made by the first thread that needs it, while the others wait."""

    def __init__(self) -> None:
        self.size = _LEAST_BYTES
        self._code: store.Code | None = None
        self._making = threading.RLock()

    def run(self, request: Request, leaves: list[Any]) -> Any:
        if self._code is None:
            with self._making:
                if self._code is None:
                    self._code = _obtain(request, leaves)
                    self.size = max(self._code.size, _LEAST_BYTES)
                    _held.trim()
        return self._code.outputs.unflatten(self._code.executable(*leaves))


class _Held:
    """The programs of this process. Those unused for longest make room for new ones."""

    def __init__(self) -> None:
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._lock = threading.RLock()

    def __getitem__(self, key: Hashable) -> _Program:
        with self._lock:
            program = self._programs.pop(key, None)
            self._programs[key] = found = program or _Program()
            if program is None:
                self.trim()
        return found

    def trim(self) -> None:
        with self._lock:
            excess = sum(program.size for program in self._programs.values()) - _HELD_BYTES
            while excess > 0 and len(self._programs) > 1:
                excess -= self._programs.popitem(last=False)[1].size

    def cache_clear(self) -> None:
        with self._lock:
            self._programs.clear()


_held = _Held()
internals.clear_with_jax(_held)


def _obtain(request: Request, leaves: list[Any]) -> store.Code:
    placed = {d for a in leaves if getattr(a, "committed", False) for d in a.sharding.device_set}
    device = next(iter(placed or [default_device()]))
    folder = store.folder() if len(placed) <= 1 and jax.process_count() == 1 else None
    identity = None if folder is None else identify(request, device)
    if folder and identity and (code := store.read(folder, identity, device)):
        return code
    if next(_compilations) % _TRACED == 0:
        internals.forget_traces()
    name, outputs = _name(request.fn), []
    _log.info("Compiling %s%s", name, "" if identity else ", which will not be stored")

    def flat(*leaves: Any) -> list[Any]:
        results, tree = jax.tree.flatten(request(leaves))
        outputs.append(tree)
        return results

    # JAX's own caches let go of the program with this function, and know it by this name.
    flat.__name__ = flat.__qualname__ = f"stored_{name}" if identity else name
    with internals.compiling_to_store(bool(identity)):
        executable = jax.jit(flat).lower(*leaves).compile(_options(request.effort, leaves))
    size = store.write(folder, identity, executable, outputs[0]) if folder and identity else None
    return store.Code(executable, outputs[0], size or len(executable.as_text() or ""))


def _options(effort: Effort, leaves: list[Any]) -> dict[str, Any]:
    """Each shortens the wait for the compiler."""
    options: dict[str, Any] = {}
    if effort == "full" or is_accelerated():
        return options
    slight = effort != "quick" and all(getattr(leaf, "size", 1) <= _SLIGHT for leaf in leaves)
    if slight:
        options |= {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    elif effort == "least":
        options["xla_backend_optimization_level"] = 1  # passes over rows gain nothing from more
    if (slight or effort != "by size") and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False  # later versions have no others
    return options


def _type(leaf: Any) -> Any:
    """What `jax.jit` tells apart."""
    if not hasattr(leaf, "dtype"):
        return type(leaf)
    where = internals.placement(leaf) if getattr(leaf, "committed", False) else None
    return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), where


def _static(fn: Any, positions: Any, names: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Both ways in which each static argument may be passed."""
    if positions == () and names == ():
        return (), ()
    code = getattr(fn, "__wrapped__", fn).__code__
    ordered = code.co_varnames[: code.co_argcount]
    positions = (positions,) if isinstance(positions, int) else positions
    names = (*((names,) if isinstance(names, str) else names), *(ordered[i] for i in positions))
    return tuple(i for i, name in enumerate(ordered) if name in names), names


def _name(fn: Any) -> str:
    return _name(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", "core")
