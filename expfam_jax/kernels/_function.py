"""A user's function of two points, as a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.pytree import static
from expfam_jax.kernels._captured import pin
from expfam_jax.kernels._kernel import Kernel


class Function(Kernel):
    """Any callable. If it is a pytree, its arrays and floats stay leaves and the rest is static."""

    parameters: list[Any]
    constants: tuple[Any, ...] = static()
    structure: Any = static()

    def __init__(self, function: Callable[..., Any]) -> None:
        leaves, structure = jax.tree.flatten(function)
        numeric = jax.Array | np.ndarray | np.floating | float
        pinned = [pin(leaf) if leaf is function else leaf for leaf in leaves]
        self._set(
            parameters=[leaf if isinstance(leaf, numeric) else None for leaf in pinned],
            constants=tuple(None if isinstance(leaf, numeric) else leaf for leaf in pinned),
            structure=structure,
        )

    @property
    def _symmetric(self) -> bool:
        return False

    def _pair(self, x: jax.Array, y: jax.Array) -> jax.Array:
        pairs = zip(self.parameters, self.constants, strict=True)
        function = self.structure.unflatten([c if p is None else p for p, c in pairs])
        try:
            value = function(x, y)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise TypeError(
                "`k` must be a function that JAX can trace. Use `jax.numpy` in place of `numpy` "
                "and `math`, and `jnp.where` in place of `if`."
            ) from error
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"`k` must return a real scalar, but returned {type(value).__name__}.")
        if jnp.iscomplexobj(value):
            raise TypeError("`k` must return a real scalar, but returned a complex one.")
        if jnp.ndim(value):
            raise ValueError(
                f"`k` must return a scalar, but returned shape {jnp.shape(value)} for two points "
                f"of shape {x.shape}. Reduce over the features, for example with `jnp.sum`."
            )
        return jnp.asarray(value, x.dtype)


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
