"""What can be learnt about a user's functions by tracing them, without running them."""

from collections.abc import Callable
from typing import Any

import jax

from expfam_jax._core.counts import Shape


def accepts(statistic: Callable[..., Any], size: int, shape: Shape, dtype: Any) -> bool:
    """Whether a point of this shape and dtype gives `size` numbers."""
    try:
        found = output_shape(statistic, shape, dtype)
    except (TypeError, ValueError, IndexError):
        return False
    return found == (size,) or (found == () and size == 1)


def output_shape(fn: Callable[..., Any], shape: Shape, dtype: Any) -> Shape:
    return _call.eval_shape(fn, jax.ShapeDtypeStruct(shape, dtype)).shape


def ignores_argument(fn: Callable[..., Any], shape: Shape, dtype: Any) -> bool:
    jaxpr = jax.make_jaxpr(lambda x: fn(x))(jax.ShapeDtypeStruct(shape, dtype)).jaxpr
    used = [*jaxpr.outvars, *(variable for step in jaxpr.eqns for variable in step.invars)]
    return not any(variable is jaxpr.invars[0] for variable in used)


@jax.jit
def _call(fn: Callable[..., Any], x: jax.Array) -> jax.Array:
    return jax.numpy.asarray(fn(x))
