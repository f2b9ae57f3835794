"""Float64 that survives every transform, tree map and checkpoint while x64 is off.

A `Split` holds a float64 array in float32 leaves, which nothing rounds. A function that
`in_float64_scope` calls can join them again, and may be traced.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree

T = TypeVar("T")

# Each part is in units of the last bit of the one before.
_STEP = 2.0**24
# An array whose largest entry lies beyond these powers of two is scaled back to them.
_LOWEST, _HIGHEST = -60, 120
_BLOCK = 2**14


class Split(Pytree):
    """The array (parts[0] + parts[1] / 2²⁴ + parts[2] / 2⁴⁸) · 2^exponent.

    Two parts would lose five bits, which show in a point near 1e9 or a sum that cancels.
    """

    parts: tuple[Array, ...]
    exponent: Array
    """Nearly always 0. It has the array's axes, so that a stack of splits is a split."""


def split(tree: Any) -> Any:
    """With a `Split` for each floating leaf. A traced one passes on no derivative."""
    return jax.tree.map(lambda leaf: _split(leaf) if is_floating(leaf) else leaf, tree)


def joined(tree: Any) -> Any:
    """With each `Split` and floating leaf in float64: NumPy's, unless it is traced."""
    return jax.tree.map(_joined, tree, is_leaf=lambda node: isinstance(node, Split))


def is_floating(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return jnp.issubdtype(leaf.dtype, jnp.floating) if is_array else isinstance(leaf, float)


def _split(array: Any) -> Split:
    traced = is_traced(array)
    xp: Any = jnp if traced else np
    whole = lax.stop_gradient(array).astype(np.float64) if traced else np.asarray(array, np.float64)
    options: Any = {"keepdims": True, "initial": 0}
    power = xp.frexp(xp.maximum(xp.max(whole, **options), -xp.min(whole, **options)))[1]
    exponent = power - xp.clip(power, _LOWEST, _HIGHEST)
    whole = xp.ldexp(whole, -exponent) if traced or exponent.any() else whole

    def parts(rest: Any) -> Iterator[Any]:
        for _ in range(2):
            # XLA may drop a cast that is undone, but not this.
            yield (part := lax.reduce_precision(rest, 8, 23) if traced else rest.astype(np.float32))
            rest = xp.where(xp.isfinite(part), rest - part, 0) * _STEP
        yield rest

    if traced:
        return Split._unchecked(
            parts=tuple(part.astype(np.float32) for part in parts(whole)),
            exponent=exponent.astype(np.float32),
        )
    found = tuple(np.empty(whole.shape, np.float32) for _ in range(3))
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in _blocks(whole):
            for out, part in zip(found, parts(whole[rows]), strict=True):
                out[rows] = part
    return Split._unchecked(parts=found, exponent=np.asarray(exponent, np.float32))


def _joined(leaf: Any) -> Any:
    def widened(array: Any) -> Any:
        return array.astype(np.float64) if is_traced(array) else np.asarray(array, np.float64)

    def total(high: Any, middle: Any, low: Any) -> Any:
        return (widened(low) * (1 / _STEP) + widened(middle)) * (1 / _STEP) + widened(high)

    if not isinstance(leaf, Split):
        return widened(leaf) if is_floating(leaf) else leaf
    if is_traced(leaf):
        power = jnp.round(leaf.exponent).astype(np.int32)
        return total(*leaf.parts) * jnp.ldexp(jnp.ones(power.shape, np.float64), power)
    parts, power = [*map(np.asarray, leaf.parts)], np.rint(np.asarray(leaf.exponent))
    out = np.empty(parts[0].shape)
    for rows in _blocks(out):
        out[rows] = total(*(part[rows] for part in parts))
    return np.ldexp(out, power.astype(np.int32), out=out) if power.any() else out


def _blocks(array: np.ndarray) -> list[Any]:
    """Indices of as many rows at a time as stay in the processor's cache."""
    if array.size <= _BLOCK:
        return [...]
    step = max(1, _BLOCK * len(array) // array.size)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def in_float64_scope(fn: Callable[[], T]) -> T:
    """`fn()` with x64 on, in its derivatives and batches too. It may close over tracers.

    With x64 off, it must return no float64. The bare scope is not enough, even with a `custom_jvp`:
    JAX transposes, batches and lowers a trace after the scope has closed, and then rounds. So the
    trace is one primitive, each of whose rules opens the scope again. It also hides the custom
    derivatives within it from an enclosing `scan`, where JAX 0.10 drops them after one use.
    """
    with jax.enable_x64(True), standard_promotion():
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr, captured = closed.jaxpr, closed.consts
    constants = [None if is_traced(c) else c for c in captured]

    def run(*given: Any) -> list[Any]:
        # Under vmap, a NumPy array is passed on as it is, and not as JAX has typed it.
        rest = iter(given)
        inputs = [
            lax.convert_element_type(next(rest), v.aval.dtype) if c is None else c
            for c, v in zip(constants, jaxpr.constvars, strict=True)
        ]
        return jax.core.eval_jaxpr(jaxpr, inputs)

    tracers = filter(is_traced, captured)
    results = _primitive().bind(*tracers, run=run, types=tuple(closed.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive  # late, since it is slow to import

    primitive = Primitive("in_float64_scope")
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(lambda *_, run, types: types)
    mlir.register_lowering(primitive, _lower)
    ad.primitive_jvps[primitive] = _differentiate
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    return primitive


def _evaluate(*args: Any, run: Any, types: Any) -> list[Any]:
    with jax.enable_x64(True), standard_promotion():
        return [jnp.asarray(result) for result in run(*args)]


def _lower(context: Any, *args: Any, run: Any, types: Any) -> Any:
    with jax.enable_x64(True), standard_promotion():
        return mlir.lower_fun(run, multiple_results=True)(context, *args)


def _batch(args: Any, axes: Any, *, run: Any, types: Any) -> tuple[list[Any], list[int]]:
    return in_float64_scope(lambda: jax.vmap(run, tuple(axes))(*args)), [0] * len(types)


def _differentiate(args: Any, tangents: Any, *, run: Any, types: Any) -> tuple[Any, Any]:
    """The tangents' call works out the values again, so that no float64 passes between the two."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    floating = [i for i, kind in enumerate(types) if jnp.issubdtype(kind.dtype, jnp.floating)]

    def slopes() -> list[Any]:
        at, along = (joined([given[i] for i in moving]) for given in (args, tangents))
        return jax.linearize(_restricted(run, args, moving, floating), *at)[1](*along)

    zeros = [ad.Zero(kind.to_tangent_aval()) for kind in types]
    values = _primitive().bind(*args, run=run, types=types)
    return values, _placed(zeros, floating, in_float64_scope(slopes))


def _transpose(cotangents: Any, *args: Any, run: Any, types: Any) -> list[Any]:
    unknown = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def pulled() -> Any:
        like = [jax.ShapeDtypeStruct(args[i].aval.shape, args[i].aval.dtype) for i in unknown]
        back = jax.linear_transpose(_restricted(run, args, unknown, used), *like)
        return back([lax.convert_element_type(cotangents[i], types[i].dtype) for i in used])

    return _placed([None] * len(args), unknown, in_float64_scope(pulled))


def _restricted(run: Any, args: Any, inputs: list[int], outputs: list[int]) -> Any:
    """`run` from the arguments at some positions to the results at some."""

    def part(*given: Any) -> list[Any]:
        results = run(*_placed(args, inputs, given))
        return [results[i] for i in outputs]

    return part


def _placed(values: Sequence[Any], positions: list[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]
