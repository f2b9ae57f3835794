"""A user's function as a kernel, or as a part of one."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.pytree import static
from expfam_jax.kernels._captured import Pinned, pin
from expfam_jax.kernels._kernel import Kernel


class Holder(Kernel):
    """Holds a callable. If that is a pytree, its arrays and floats stay leaves."""

    parameters: list[Any]
    constants: tuple[Any, ...] = static()
    structure: Any = static()

    @property
    def function(self) -> Callable[..., Any]:
        """The callable, with the present values of its leaves."""
        return self._assembled(_unpinned(self.constants))

    def _assembled(self, constants: tuple[Any, ...]) -> Callable[..., Any]:
        pairs = zip(self.parameters, constants, strict=True)
        return self.structure.unflatten([c if p is None else p for p, c in pairs])

    def _hold(self, function: Callable[..., Any]) -> None:
        leaves, structure = jax.tree.flatten(function)
        numeric = jax.Array | np.ndarray | np.floating | float
        pinned = [pin(leaf) if leaf is function else leaf for leaf in leaves]
        self._set(
            parameters=[leaf if isinstance(leaf, numeric) else None for leaf in pinned],
            constants=tuple(None if isinstance(leaf, numeric) else leaf for leaf in pinned),
            structure=structure,
        )

    def _prepared(self, features: int | None, dtype: Any) -> Self:
        # What the function reads may have changed since this kernel was built.
        held = self._replace()
        held._hold(self.function)
        return held

    def _evaluate(self, name: str, returns: str, *points: jax.Array) -> jax.Array:
        try:
            with jax.default_matmul_precision("highest"):
                value = self._assembled(self.constants)(*points)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise TypeError(
                f"`{name}` must be a function that JAX can trace. Use `jax.numpy` in place of "
                "`numpy` and `math`, and `jnp.where` in place of `if`."
            ) from error
        except IndexError as error:
            error.add_note(
                f"`{name}` is given single points, of shape {points[0].shape}, not rows."
            )
            raise
        must = f"`{name}` must return a real {returns}, but returned"
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{must} {type(value).__name__}.")
        if jnp.iscomplexobj(value):
            raise TypeError(f"{must} a complex one.")
        return jnp.asarray(value, points[0].dtype)

    def __getstate__(self) -> dict[str, Any]:
        # A pin refers to all that the function reads, modules included, and cannot be pickled.
        return vars(self) | {"constants": _unpinned(self.constants)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)
        self._hold(self.function)


class Function(Holder):
    """Any callable of two points."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._hold(function)

    def __repr__(self) -> str:
        return f"from_function({name_of(self.function)})"

    @property
    def _symmetric(self) -> bool:
        return False

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        value = self._evaluate("k", "scalar", x, y)
        if value.ndim:
            raise ValueError(
                f"`k` must return a scalar, but returned shape {value.shape} for two points "
                f"of shape {x.shape}. Reduce over the features, for example with `jnp.sum`."
            )
        return value


def from_function(k: Callable[[jax.Array, jax.Array], Any]) -> Kernel:
    """Make a `Kernel` of a function of two points, so that it has the operators and methods.

    Args:
        k: Returns a real scalar, and can be traced by JAX. If it is a pytree, such as a
            `jax.tree_util.Partial`, its arrays and floats are the kernel's leaves.
    """
    return as_kernel(k)


def as_kernel(k: Any) -> Kernel:
    if isinstance(k, Kernel):
        return k
    if isinstance(k, type):
        raise TypeError(f"`k` is the class {k.__name__}. Pass an instance: `{k.__name__}()`.")
    if not callable(k):
        raise TypeError(
            f"`k` must be a kernel or a function of two points, but it is {type(k).__name__}. "
            "Pass, for example, `RBF(1.0)`."
        )
    return Function(k)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", None) or repr(function)


def _unpinned(constants: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(c.function if isinstance(c, Pinned) else c for c in constants)
