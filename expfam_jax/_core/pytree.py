"""The frozen-dataclass pytree that members, kernels and results are made of."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, so hashable and never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """Subclasses become frozen dataclasses and pytrees; they may write their own `__init__`.

    JAX's and chex's dataclasses run the constructor on unflatten, where leaves are tracers or
    placeholders. This one does not, so constructors are free to validate.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(
            cls
        )
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = tuple(f.name for f in fields if f.metadata.get("static"))
        leaves = tuple(f.name for f in fields if f.name not in fixed)
        keys = tuple(map(jax.tree_util.GetAttrKey, leaves))

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, n) for n in leaves], tuple(getattr(node, n) for n in fixed)

        def flatten_with_keys(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Pytree:
            # A pickled tree structure may lack the last fields, which then have their defaults.
            pairs = *zip(fixed, structure, strict=False), *zip(leaves, children, strict=False)
            return cls._unchecked(**dict(pairs))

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

    def _replace(self, **changes: Any) -> Self:
        return self._unchecked(**(vars(self) | changes))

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
