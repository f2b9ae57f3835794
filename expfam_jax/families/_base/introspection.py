"""What can be learnt about a user's functions by tracing them, without running them."""

import contextlib
import operator
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax

from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.tracing import call_afresh, fingerprint

Function = Callable[..., Any]
Probes = tuple[tuple[Shape, Any], ...]
"""The shapes and dtypes that an argument may have. The first that traces is taken."""
_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class UserFunction(Pytree):
    """A function that `jit` knows by what it traced to when it was passed in."""

    function: Function
    probes: Probes = static()
    draws: bool = static()
    """Whether a random key comes before the argument."""
    trace: Hashable = static()

    @classmethod
    def of(cls, function: Function, probes: Probes, draws: bool) -> Self:
        call: Function = draw_one if draws else operator.call
        for probe in probes:
            # Whatever stops the trace is raised when the function is called, if it ever is.
            with contextlib.suppress(Exception):
                trace = fingerprint(call, function, jax.ShapeDtypeStruct(*probe))
                return cls(function, probes, draws, trace)
        return cls(function, probes, draws, object())

    def __call__(self, *arguments: Any) -> Any:
        return call_afresh(self.function, *arguments)

    def __reduce__(self) -> Any:
        return type(self).of, (self.function, self.probes, self.draws)


def without_traces(tree: Any) -> Any:
    """With the bare function in place of each `UserFunction`."""
    return jax.tree.map(
        lambda node: node.function if isinstance(node, UserFunction) else node,
        tree,
        is_leaf=lambda node: isinstance(node, UserFunction),
    )


def draw_one(sampler: Function, eta: jax.Array) -> jax.Array:
    return sampler(jax.random.key(0), eta)


def accepts(statistic: Function, size: int, shape: Shape, dtype: Any) -> bool:
    """Whether a point of this shape and dtype gives `size` numbers."""
    try:
        found = output_shape(statistic, shape, dtype)
    except (TypeError, ValueError, IndexError):
        return False
    return found == (size,) or (found == () and size == 1)


def raise_own_error(statistic: Function, shapes: list[Shape], dtype: Any) -> None:
    """Raise what the function raises at the likeliest shape of a point. `shapes` grow from ()."""
    errors: dict[Shape, Exception] = {}
    for shape in shapes:
        try:
            output_shape(statistic, shape, dtype)
        except (TypeError, ValueError, IndexError) as error:
            errors[shape] = error
    untraceable = [shape for shape in errors if isinstance(errors[shape], _UNTRACEABLE)]
    for shape in untraceable or shapes[1:2] or shapes:
        if shape in errors:
            errors[shape].add_note(f"`statistic` raised this for a traced point of shape {shape}.")
            raise errors[shape]


def output_shape(fn: Function, shape: Shape, dtype: Any) -> Shape:
    return jax.eval_shape(_call, fn, jax.ShapeDtypeStruct(shape, dtype)).shape


def ignores_argument(fn: Function, shape: Shape, dtype: Any) -> bool:
    jaxpr = jax.make_jaxpr(lambda x: fn(x))(jax.ShapeDtypeStruct(shape, dtype)).jaxpr
    used = [*jaxpr.outvars, *(variable for step in jaxpr.eqns for variable in step.invars)]
    return not any(variable is jaxpr.invars[0] for variable in used)


@compiled
def _call(fn: Function, x: jax.Array) -> jax.Array:
    return jax.numpy.asarray(fn(x))
