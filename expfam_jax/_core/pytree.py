"""The frozen-dataclass pytree that members, kernels and results are made of.

An object is its leaves and its structure, so a transform, a tree map or a checkpoint keeps it all.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import numpy as np

from expfam_jax._core.devices import has_x64, host_float64
from expfam_jax._core.pickling import versioned

CACHE = "_cache"
"""The attribute for what an object has worked out from its leaves. No copy or pickle has it."""


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, so hashable and never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


class Marks(NamedTuple):
    """The end of the structure of an object that has either."""

    labels: tuple[Hashable, ...] | None
    unheld: bool


@versioned
@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """Subclasses become frozen dataclasses and pytrees; they may write their own `__init__`.

    JAX's and chex's dataclasses run the constructor on unflatten, where leaves are tracers or
    placeholders. This one does not, so constructors are free to validate.
    """

    _leaf_names: ClassVar[tuple[str, ...]] = ()
    _labels: ClassVar[tuple[Hashable, ...] | None] = None
    """The names of the last axis of its points, if it was made from labelled input."""
    _unheld: ClassVar[bool] = False
    """Whether float32 is known not to hold it. That stays so when its leaves are rounded."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(
            cls
        )
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = tuple(f.name for f in fields if f.metadata.get("static"))
        leaves = cls._leaf_names = tuple(f.name for f in fields if f.name not in fixed)
        keys = tuple(map(jax.tree_util.GetAttrKey, leaves))

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            structure, unheld = tuple(getattr(node, n) for n in fixed), node._needs_float64()
            if unheld or node._labels is not None:
                structure = *structure, Marks(node._labels, unheld)
            return node._children(), structure

        def flatten_with_keys(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Pytree:
            node = cls._unchecked(**dict(zip(leaves, children, strict=False)))
            if structure and type(marks := structure[-1]) is Marks:
                node._set(_labels=marks.labels, _unheld=marks.unheld)
                structure = structure[:-1]
            # A pickled tree structure may lack the last fields, which then have their defaults.
            node._set(**dict(zip(fixed, structure, strict=False)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _unchecked(cls, **fields: Any) -> Self:
        """Build an instance without running its constructor."""
        node = object.__new__(cls)
        node._set(**fields)
        return node

    def _set(self, **fields: Any) -> None:
        """Assign fields; for constructors only."""
        vars(self).update(fields)
        vars(self).pop(CACHE, None)

    def _replace(self, **changes: Any) -> Self:
        return self._unchecked(**(vars(self) | changes))

    def _stored(self) -> dict[str, Any]:
        """The fields that are not static, as they are kept."""
        state = vars(self)
        return {n: state[n] if n in state else getattr(self, n) for n in self._leaf_names}

    def _children(self) -> list[Any]:
        return [getattr(self, name) for name in self._leaf_names]

    def _cached(self, name: str, compute: Callable[[], Any]) -> Any:
        cache = vars(self).setdefault(CACHE, {})
        if name not in cache:
            cache[name] = compute()
        return cache[name]

    def _is_held(self) -> bool:
        """Whether rounding its own float64 fields to float32 would leave its results as they are.

        It is asked once, with x64 on and concrete leaves. An object within it answers for itself.
        Use NumPy, since JAX would compile.
        """
        return True

    def _needs_float64(self) -> bool:
        """Whether it must not be used in float32. With x64 on, nothing is about to round it."""
        if self._unheld or type(self)._is_held is Pytree._is_held or has_x64():
            return self._unheld
        return bool(self._cached("unheld", self._is_lost_in_float32))

    def _is_lost_in_float32(self) -> bool:
        if not holds_float64(self._stored()):
            return False
        with host_float64():
            traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(self))
            return not (traced or self._is_held())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != CACHE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)
        if source := vars(self).pop("_source", None):
            source.restore(self)

    def __copy__(self) -> Self:
        return self._replace()

    def __repr__(self) -> str:
        names = [f.name for f in dataclasses.fields(self)]  # type: ignore[arg-type]
        shown = ", ".join(f"{n}={brief(getattr(self, n))}" for n in names if n[0] != "_")
        return f"{type(self).__name__}({shown})"


def brief(value: Any) -> str:
    if not hasattr(value, "shape") or isinstance(value, jax.core.Tracer):
        return repr(value)
    if value.size <= 8:
        return " ".join(str(value).split())
    return f"{value.dtype}{list(value.shape)}"


def holds_float64(value: Any) -> bool:
    """Of an array, or of a tuple or dict of them."""
    if isinstance(value, tuple | dict):
        return any(map(holds_float64, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray | np.float64 | jax.Array) and value.dtype == np.float64
