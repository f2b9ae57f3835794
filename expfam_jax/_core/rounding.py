"""With x64 off, an eager call on numbers that float32 cannot hold is worked in float64.

Where a cast would visibly change the answer, it raises `RoundedError`, and the decorators here
repeat the call. Under a transform they cannot, and the error reaches the user.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers, is_staging, is_traced
from expfam_jax._core.errors import RoundedError, nan_unless
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree

P = ParamSpec("P")
T = TypeVar("T")

# The share of a scale, or of a column's spread, by which a cast may move a point.
_VISIBLE = 1e-3
# A longer array counts as rounded without a look.
_INSPECTED = 2**16


def require_resolved(name: str, points: Any, dtype: Any, unit_name: str, unit: Any) -> Any:
    """Refuse a cast that moves the points by a visible share of their `unit`.

    If the unit is traced, that is not known yet, and the result is a mask for `spoil_if`.
    """
    if (exact := narrowed_by(name, points, dtype)) is None:
        return None
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        error = np.nan_to_num(np.abs(_as_read(exact, dtype) - exact), posinf=0)
        if is_traced(unit):
            moved = error.astype(dtype) > _VISIBLE * unit if error.any() else None
            return None if moved is None else (moved & (unit > 0)).any()
        shares = np.where(np.asarray(unit) > 0, error / np.asarray(unit), 0)
    if (worst := shares.max()) > _VISIBLE:
        raise RoundedError(
            f"Casting `{name}` to {np.dtype(dtype)} moves it by up to {worst:.3g} times "
            f"{unit_name}. Subtract any offset first, or use float64 with jax_enable_x64."
        )
    return None


def spoil_if(moved: Any, value: Any) -> Any:
    """NaN if `require_resolved` would have refused, had the unit been concrete."""
    return value if moved is None else nan_unless(~moved, value)


def require_spread(name: str, points: Any, dtype: Any, share: float = 1.0) -> None:
    """`require_resolved`, with a `share` of each column's standard deviation as the unit."""
    if (exact := narrowed_by(name, points, dtype)) is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            spread = (exact - exact[0]).std(axis=0)
        unit_name = "a column's spread" if share == 1 else f"{share:g} of a column's spread"
        require_resolved(name, exact, dtype, unit_name, share * spread)


def require_clear_of(name: str, points: Any, dtype: Any, edge: float, share: float = 1.0) -> None:
    """`require_resolved`, with a `share` of each point's distance from `edge` as the unit."""
    if (exact := narrowed_by(name, points, dtype)) is not None:
        unit_name = f"{f'{share:g} times ' * (share != 1)}its distance from {edge}"
        require_resolved(name, exact, dtype, unit_name, share * abs(exact - edge))


def narrowed_by(name: str, points: Any, dtype: Any) -> np.ndarray | None:
    """The points in float64, if they are concrete and `dtype` may not hold them."""
    if np.dtype(dtype) == np.float64:
        return None
    array = as_numbers(name, points)
    wide = isinstance(array, np.ndarray) and array.dtype != dtype and array.dtype.itemsize >= 4
    return array.astype(np.float64, copy=False) if wide else None


def computes_as_given(fn: Callable[P, T]) -> Callable[P, T]:
    """For a public function. After work in float64, its result is still float32."""
    return _repeating(fn, _rounded, lambda given: False)


def fits_as_given(fn: Callable[P, T]) -> Callable[P, T]:
    """For one whose result holds points. After work in float64, it keeps them in NumPy arrays."""
    return _repeating(fn, _on_host, lambda given: False)


def prefers_float64(fn: Callable[P, T]) -> Callable[P, T]:
    """As `computes_as_given`, but any rounding is cause enough, unless float32 is passed in.

    For families, in which the rounding of an argument may be magnified without limit.
    """
    return _repeating(fn, _rounded, lambda given: _is_wide(given) and _is_inexact(given))


def keeps_float64(fn: Callable[P, T]) -> Callable[P, T]:
    """As `prefers_float64`, even for exact numbers: the result will meet others that are not."""
    return _repeating(fn, _rounded, _is_wide)


def remembers_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """For a constructor whose float32 leaves should not be all that is known of its arguments."""

    @functools.wraps(init)
    def construct(self: Pytree, *args: Any, **options: Any) -> None:
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return init(self, *args, **options)
        try:
            init(self, *args, **options)
        except RoundedError as error:
            if is_traced(args, options) or is_staging():
                raise
            wide = _in_float64(type(self), args, options)
            self._set(**vars(_rounded(wide)))
            vars(self)["_source"].damage = str(error)
            return None
        given = list(_parts((args, options)))
        if _is_wide(given) and not is_traced(self):
            args, options = _mapped((args, options), _copied, lambda node: node)
            source = _Source(self, type(self), args, options, rounded=_is_inexact(given))
            self._set(_source=source)
        return None

    return construct


class _Source:
    """How to make in float64 the pytree that a float32 one stands for."""

    damage: str | None = None
    """Why the float32 leaves will not do, if that is so."""

    def __init__(self, node: Pytree, make: Any, args: Any, options: Any, *, rounded: bool) -> None:
        self.leaves, self.rounded = jax.tree.leaves(node), rounded
        self._recipe = make, args, options

    @functools.cached_property
    def node(self) -> Any:
        return _on_host(_in_float64(*self._recipe))

    @staticmethod
    def of(node: Any) -> "_Source | None":
        """`_replace` copies the attribute, so it only counts beside the leaves that it is for."""
        source = vars(node).get("_source") if isinstance(node, Pytree) else None
        same = source and list(map(id, source.leaves)) == list(map(id, jax.tree.leaves(node)))
        return source if same else None


def _repeating(
    fn: Callable[P, T], finish: Callable[[Any], Any], at_once: Callable[[list[Any]], bool]
) -> Callable[P, T]:
    @functools.wraps(fn)
    def call(*args: P.args, **options: P.kwargs) -> T:
        with standard_promotion():
            if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
                return fn(*args, **options)
            given = list(_parts((args, options)))
            damage = [part.damage for part in given if isinstance(part, _Source) and part.damage]
            if not (at_once(given) and not is_staging()):
                try:
                    if damage:
                        raise RoundedError(damage[0])
                    return fn(*args, **options)
                except RoundedError:
                    if is_staging() or any(isinstance(p, jax.core.Tracer) for p in given):
                        raise
            result = _in_float64(fn, args, options)
            # A function's closure may hold a tracer.
            return fn(*args, **options) if is_traced(result) else finish(result)

    return call


def in_float64(fn: Callable[..., T], *args: Any) -> T:
    """An eager call with each pytree in `args` widened to float64. The result is NumPy's."""
    return cast(T, _on_host(_in_float64(fn, args, {})))


def _in_float64(fn: Callable[..., T], args: Any, options: Any) -> T:
    def widened(node: Pytree) -> Any:
        source = _Source.of(node)
        if source is None:
            return _with_fields(node, lambda value: _mapped(value, _upcast, widened))
        return source.node._replace(**{k: v for k, v in vars(node).items() if k == "_labels"})

    args, options = _mapped((args, options), _upcast, widened)
    with jax.enable_x64(True):
        return fn(*args, **options)


def _parts(value: Any) -> Iterator[Any]:
    """The sources, numbers and arrays in some arguments, and any pytree of a user's functions."""
    if source := _Source.of(value):
        yield source
    elif isinstance(value, Pytree):
        yield from [value] if getattr(value, "_user_defined", False) else []
        yield from _parts([getattr(value, f.name) for f in dataclasses.fields(value)])  # type: ignore[arg-type]
    elif isinstance(value, list) and {*map(type, value)} <= {int, float, bool, str}:
        yield value  # not one by one, since there may be millions
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parts(each)
    elif isinstance(value, int | float | jax.Array) or hasattr(type(value), "__array__"):
        yield value
    elif not isinstance(value, type):
        yield from (leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array))


def _is_wide(given: list[Any]) -> bool:
    """Whether nothing asks for float32. A user's functions and tables may be written for it."""
    if any(isinstance(part, Pytree | jax.core.Tracer) for part in given):
        return False
    dtypes = (_array(part).dtype for part in given if not isinstance(part, _Source | list))
    return not any(dtype.name in ("float32", "float16", "bfloat16") for dtype in dtypes)


def _is_inexact(given: list[Any]) -> bool:
    def rounds(array: Any) -> bool:
        if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "fiuO":
            return False
        if array.size > _INSPECTED or array.dtype.kind == "O":
            return isinstance(array, np.ndarray)
        exact = np.asarray(array, np.float64)
        return bool(np.any((_as_read(exact, np.float32) != exact) & (exact == exact)))

    return any(p.rounded if isinstance(p, _Source) else rounds(_array(p)) for p in given)


def _array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _as_read(exact: np.ndarray, dtype: Any) -> np.ndarray:
    """XLA reads a subnormal number as zero."""
    with np.errstate(over="ignore"):
        return np.where(abs(exact) < np.finfo(dtype).tiny, 0, exact.astype(dtype))


def _mapped(value: Any, leaf: Callable[[Any], Any], node: Callable[[Pytree], Any]) -> Any:
    """Unlike `jax.tree.map`, it keeps what is no field, such as a member's labels."""
    if isinstance(value, Pytree):
        return node(value)
    if type(value) is dict:
        return {name: _mapped(each, leaf, node) for name, each in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_mapped(each, leaf, node) for each in value)
    return leaf(value)


def _with_fields(node: Pytree, fn: Callable[[Any], Any]) -> Any:
    fields = [f.name for f in dataclasses.fields(node) if not f.metadata]  # type: ignore[arg-type]
    return node._replace(**{name: fn(getattr(node, name)) for name in fields})


def _on_host(result: Any) -> Any:
    def leaf(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, jax.Array) else value

    return _mapped(result, leaf, lambda node: _with_fields(node, _on_host))


def _rounded(result: Any) -> Any:
    """In float32. Each pytree remembers what it was."""

    def leaf(value: Any) -> Any:
        if not isinstance(value, jax.Array | np.ndarray):
            return value
        with np.errstate(over="ignore"):
            return jax.device_put(np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype)))

    def node(wide: Pytree) -> Pytree:
        if not jax.tree.leaves(wide):
            return wide
        narrow = _with_fields(wide, _rounded)
        getattr(narrow, "_require_held", lambda _: None)(wide)
        if not any(isinstance(part, Pytree) for part in _parts(narrow)):
            source = _Source(narrow, _on_host, (_on_host(wide),), {}, rounded=True)
            narrow._set(_source=source)
        return narrow

    return _mapped(result, leaf, node)


def _upcast(value: Any) -> Any:
    return np.asarray(value, np.float64) if getattr(value, "dtype", None) == np.float32 else value


def _copied(value: Any) -> Any:
    return (
        np.array(value) if isinstance(value, list) or hasattr(type(value), "__array__") else value
    )
