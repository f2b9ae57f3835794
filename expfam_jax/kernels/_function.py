"""Holding a user's function in a pytree, so that `jit` never runs a stale version of it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import is_traced, require
from expfam_jax._core.counts import Shape
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.tracing import call_afresh, fingerprint, is_numeric


class Holder(Pytree):
    """Holds a callable. If that is a pytree, its arrays and floats stay leaves."""

    _parameters: list[Any]
    _constants: tuple[Any, ...] = static()
    _structure: Any = static()
    _fingerprint: Any = static()
    """Its trace at the points of the present call, on which `jit` is keyed."""

    @property
    def function(self) -> Callable[..., Any]:
        """The callable, with the present values of its leaves."""
        pairs = zip(self._parameters, _unwrapped(self._constants), strict=True)
        return self._structure.unflatten([c if p is None else p for p, c in pairs])

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)

    def _hold(self, function: Callable[..., Any]) -> None:
        leaves, structure = jax.tree.flatten(function)
        leaves = [_ByIdentity(leaf) if leaf is function else leaf for leaf in leaves]
        # The caller may write to their own arrays.
        leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        self._set(
            _parameters=[leaf if is_numeric(leaf) else None for leaf in leaves],
            _constants=tuple(None if is_numeric(leaf) else leaf for leaf in leaves),
            _structure=structure,
            _fingerprint=None,
        )

    def _traced(self, name: str, shapes: list[Shape], dtype: Any) -> tuple[Self, Shape]:
        """A copy that is keyed on what the function does now, and the shape of its result."""
        for leaf in self._parameters:
            if (
                leaf is not None
                and not is_traced(leaf)
                and jnp.issubdtype(jnp.result_type(leaf), np.floating)
            ):
                values = np.asarray(leaf)
                require(name, values == values, "hold no NaN among its arrays", values)
        points = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        program, _ = key = fingerprint(Partial(_checked, name, self.function), *points)
        return self._replace(_fingerprint=key), program.shapes[0]

    def _evaluate(self, name: str, *points: Array) -> Array:
        return call_afresh(functools.partial(_checked, name, self.function), *points)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_constants": _unwrapped(self._constants), "_fingerprint": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        hidden = ("parameters", "constants", "structure")  # older pickles have no underscores
        self._set(**{f"_{name}" if name in hidden else name: v for name, v in state.items()})
        self._hold(self.function)


class _ByIdentity:
    """A static field must compare and hash, which a callable object need not."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        # Each look-up of a bound method makes a new object, equal to the last.
        self._key = function if inspect.ismethod(function) else id(function)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self._key == other._key


def _unwrapped(constants: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(c.function if isinstance(c, _ByIdentity) else c for c in constants)


def _checked(name: str, function: Callable[..., Any], *points: Array) -> Array:
    try:
        with jax.default_matmul_precision("highest"):
            value = function(*points)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            f"`{name}` must be a function that JAX can trace. Use `jax.numpy` in place of "
            "`numpy` and `math`, and `jnp.where` in place of `if`."
        ) from error
    except IndexError as error:
        error.add_note(f"`{name}` is given single points, of shape {points[0].shape}, not rows.")
        raise
    returns = "scalar" if len(points) == 2 else "number or vector"
    must = f"`{name}` must return a real {returns}, but returned"
    if not isinstance(value, Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{must} {type(value).__name__}.")
    if jnp.iscomplexobj(value):
        raise TypeError(f"{must} a complex one.")
    return jnp.asarray(value, points[0].dtype)
