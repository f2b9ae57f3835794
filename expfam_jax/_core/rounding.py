"""With x64 off, an eager call on numbers that float32 cannot hold is worked in float64.

Where a cast would visibly change the answer, it raises `RoundedError`, and the decorators here
repeat the call. Under a transform they cannot, and the error reaches the user.

An object that keeps float64 has NumPy arrays as its leaves, which `jit` will round. If its
`_is_held` says that this would show, its structure says so too, and the decorators refuse it
wherever it turns up rounded.
"""

import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, Self, TypeVar, cast

import jax
import numpy as np

from expfam_jax._core.arrays import is_staging, is_traced
from expfam_jax._core.casts import as_read
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import RoundedError
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.names import stored_as
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree, holds_float64

P = ParamSpec("P")
T = TypeVar("T")

# A longer array counts as rounded without a look.
_INSPECTED = 2**16

_ARRAYS = jax.Array, np.ndarray

_widened = contextvars.ContextVar("widened", default=False)


class Unrounded(Pytree):
    """It keeps the float64 that it was given or worked out in, even with x64 off.

    A field then reads as float32, as the results of its methods do.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in set(cls._leaf_names) & set(vars(cls).get("__annotations__", ())):
            if name not in vars(cls):  # one with a default holds no array of its own
                setattr(cls, name, _Field(name))

    def _children(self) -> list[Any]:
        """A transform may index them by a tracer, which NumPy does not allow."""
        stored = self._stored()
        if is_transforming() and holds_float64(stored):
            stored = _mapped(stored, _for_jax, lambda node: node)
        return list(stored.values())

    def _after_float64(self) -> Self:
        """As the result of work in float64, for a caller with x64 off."""
        return self

    def _in_float32(self) -> Self:
        if not any(map(holds_float64, _parts(self))):
            return self
        return cast(Self, self._cached("float32", lambda: _with_fields(self, _narrowed)))


class _Field:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, node: Unrounded | None, _: type) -> Any:
        if node is None or self._name not in vars(node):
            raise AttributeError(self._name)
        value = vars(node)[self._name]
        if type(value) in (np.ndarray, np.float64) and value.dtype == np.float64 and not has_x64():
            return vars(node._in_float32())[self._name]
        return value

    def __set__(self, node: Unrounded, value: Any) -> None:
        vars(node)[self._name] = value


def computes_as_given(fn: Callable[P, T]) -> Callable[P, T]:
    """For a public function. After work in float64, its result is still float32."""
    return _repeating(fn, _rounded, lambda given: False)


def fits_as_given(fn: Callable[P, T]) -> Callable[P, T]:
    """For one whose result holds points. After work in float64, it keeps them in NumPy arrays."""

    def finish(result: Any) -> Any:
        return _mapped(_on_host(result), lambda leaf: leaf, lambda n: n._replace(_unheld=True))

    return _repeating(fn, finish, lambda given: False)


def prefers_float64(fn: Callable[P, T]) -> Callable[P, T]:
    """As `computes_as_given`, but any rounding is cause enough, unless float32 is passed in.

    For families, in which the rounding of an argument may be magnified without limit.
    """
    return _repeating(fn, _rounded, lambda given: _is_wide(given) and _is_inexact(given))


def keeps_float64(fn: Callable[P, T]) -> Callable[P, T]:
    """As `prefers_float64`, even for exact numbers: the result will meet others that are not."""
    return _repeating(fn, _rounded, _is_wide)


def keeps_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """`keeps_float64`, for the constructor of an `Unrounded` class."""

    @keeps_float64
    def made(cls: type[Pytree], *args: Any, **options: Any) -> Pytree:
        node = cls._unchecked()
        init(node, *args, **options)
        return node

    @functools.wraps(init)
    def construct(self: Pytree, *args: Any, **options: Any) -> None:
        self._set(**vars(made(type(self), *args, **options)))

    return construct


def in_float64(fn: Callable[..., T], *args: Any) -> T:
    """An eager call with each pytree in `args` widened to float64. The result is NumPy's."""
    return cast(T, _on_host(_in_float64(fn, args, {})))


def in_float32(value: T) -> T:
    """With x64 off, each `Unrounded` object in `value` as its fields read."""
    return value if has_x64() else cast(T, _mapped(value, lambda leaf: leaf, _node_in_float32))


def is_widened() -> bool:
    """Whether x64 is on only for this call, whose caller has it off."""
    return _widened.get()


def _repeating(
    fn: Callable[P, T], finish: Callable[[Any], Any], at_once: Callable[[list[Any]], bool]
) -> Callable[P, T]:
    @functools.wraps(fn)
    def call(*args: P.args, **options: P.kwargs) -> T:
        with standard_promotion():
            if has_x64():
                objects = [value for value in args if isinstance(value, Pytree)]
                _refuse_rounded(_parts(tuple(objects)))
                return fn(*args, **options)
            parts = list(_parts((args, options)))
            nodes = [part for part in parts if isinstance(part, Pytree)]
            _refuse_rounded(nodes)
            if not (at_once(parts) and not is_staging()):
                try:
                    _refuse_unheld(nodes)
                    given, named = in_float32((args, options)) if nodes else (args, options)
                    return fn(*given, **named)
                except RoundedError:
                    if is_staging() or any(isinstance(p, jax.core.Tracer) for p in parts):
                        raise
            result = _in_float64(fn, args, options)
            if is_traced(result):  # a function's closure may hold a tracer
                _refuse_unheld(nodes)
                return fn(*args, **options)
            return cast(T, finish(result))

    return call


def _refuse_rounded(parts: Iterable[Any]) -> None:
    for part in parts:
        if isinstance(part, Pytree) and part._unheld and not any(map(holds_float64, _parts(part))):
            raise _lost(part)


def _refuse_unheld(nodes: list[Pytree]) -> None:
    for node in nodes:
        if node._needs_float64():
            raise _lost(node)


def _lost(node: Pytree) -> RoundedError:
    return RoundedError(
        f"Casting this {type(node).__name__.lstrip('_')} to float32, as a transform or "
        "`jax.device_put` does, would change its results. Use it eagerly and as it was made, "
        "subtract any offset from the data first, or use float64 with jax_enable_x64."
    )


def _in_float64(fn: Callable[..., T], args: Any, options: Any) -> T:
    def widened(node: Pytree) -> Pytree:
        wide = _with_fields(node, lambda value: _mapped(value, _upcast, widened))
        vars(wide).pop("_unheld", None)
        return wide

    args, options = _mapped((args, options), _upcast, widened)
    token = _widened.set(is_widened() or not has_x64())
    try:
        with jax.enable_x64(True):
            return fn(*args, **options)
    finally:
        _widened.reset(token)


def _parts(value: Any) -> Iterator[Any]:
    """The objects, numbers and arrays in some arguments."""
    if isinstance(value, Pytree):
        yield value
        yield from _parts(value._stored())
    elif isinstance(value, list) and {*map(type, value)} <= {int, float, bool, str}:
        yield value  # not one by one, since there may be millions
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parts(each)
    elif isinstance(value, int | float | jax.Array) or hasattr(type(value), "__array__"):
        yield value
    elif not (value is None or isinstance(value, type)):
        yield from (leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array))


def _is_wide(parts: list[Any]) -> bool:
    """Whether nothing asks for float32. A user's functions and tables may be written for it."""

    def asks(part: Any) -> bool:
        if isinstance(part, Pytree):
            return bool(getattr(part, "_user_defined", False))
        if isinstance(part, jax.core.Tracer | list):
            return not isinstance(part, list)
        return _array(part).dtype.name in ("float32", "float16", "bfloat16")

    return not any(map(asks, parts))


def _is_inexact(parts: list[Any]) -> bool:
    def rounds(array: Any) -> bool:
        if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "fiuO":
            return False
        if array.size > _INSPECTED or array.dtype.kind == "O":
            return isinstance(array, np.ndarray)
        exact = np.asarray(array, np.float64)
        return bool(np.any((as_read(exact) != exact) & (exact == exact)))

    return any(rounds(_array(part)) for part in parts if not isinstance(part, Pytree))


def _array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _mapped(value: Any, leaf: Callable[[Any], Any], node: Callable[[Pytree], Any]) -> Any:
    """Unlike `jax.tree.map`, it leaves lists whole, and enters none of a user's pytrees."""
    if isinstance(value, Pytree):
        return node(value)
    if type(value) is dict:
        return {name: _mapped(each, leaf, node) for name, each in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_mapped(each, leaf, node) for each in value)
    return leaf(value)


def _with_fields(node: Pytree, fn: Callable[[Any], Any]) -> Any:
    return node._replace(**{name: fn(value) for name, value in node._stored().items()})


@stored_as("float64_on_host")
def _on_host(result: Any) -> Any:
    def leaf(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, jax.Array) else value

    return _mapped(result, leaf, lambda node: _with_fields(node, _on_host))


def _rounded(result: Any) -> Any:
    """In float32, but for the leaves of `Unrounded` objects."""

    def node(wide: Pytree) -> Pytree:
        if not isinstance(wide, Unrounded):
            return cast(Pytree, _with_fields(wide, _rounded))
        kept: Unrounded = _with_fields(wide, lambda value: _mapped(value, _kept, node))
        return kept._after_float64()

    return _mapped(result, lambda v: _for_jax(v) if isinstance(v, _ARRAYS) else v, node)


def _kept(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _node_in_float32(node: Pytree) -> Any:
    if isinstance(node, Unrounded):
        return node._in_float32()
    inner = any(isinstance(part, Unrounded) for part in _parts(node))
    return _with_fields(node, in_float32) if inner else node


def _narrowed(value: Any) -> Any:
    return _mapped(value, _for_jax, _node_in_float32)


def _for_jax(value: Any) -> Any:
    """As a concrete JAX array in the present precision, even under `jit`."""
    if not isinstance(value, np.ndarray | np.float64 | jax.Array) or is_traced(value):
        return value
    dtype: Any = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    with np.errstate(over="ignore"), jax.core.eval_context():
        return jax.device_put(np.asarray(value, dtype))


def _upcast(value: Any) -> Any:
    return np.asarray(value, np.float64) if getattr(value, "dtype", None) == np.float32 else value


@stored_as("Float64Recipe")
class _Source:
    """In pickles of 011c9be: how to make in float64 the object that float32 leaves stood for."""

    leaves: list[Any]
    _recipe: Any

    def restore(self, node: Pytree) -> None:
        """A copy with other leaves had it too. Objects within this one are restored already."""
        narrow = [part for part in _parts(node) if isinstance(part, jax.Array)]
        if isinstance(node, Unrounded) and {*map(id, narrow)} <= {*map(id, self.leaves)}:
            node._set(**(vars(_on_host(_in_float64(*self._recipe))) | {"_labels": node._labels}))
