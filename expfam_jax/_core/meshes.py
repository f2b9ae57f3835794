"""Meshes with explicit axes, which `jax.make_mesh` gives by default.

The solvers leave their sharding to the compiler. So a call moves its arguments to the same mesh
with automatic axes, and its results back. That changes their type, and copies no rows.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from expfam_jax._core.arrays import is_staging, is_traced

P = ParamSpec("P")
T = TypeVar("T")


def on_any_mesh(fn: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(fn)
    def call(*args: P.args, **options: P.kwargs) -> T:
        # Lists and dicts are a user's data, which may be long or have keys that do not sort.
        leaves, tree = jax.tree.flatten(
            (args, tuple(options.values())), lambda node: isinstance(node, list | dict)
        )
        explicit = [leaf for leaf in leaves if _lies_on(leaf, AxisType.Explicit)]
        if not explicit:
            return fn(*args, **options)

        def run(convert: Callable[[jax.Array], jax.Array]) -> T:
            moved = [convert(a) if _lies_on(a, AxisType.Explicit) else a for a in leaves]
            positional, values = jax.tree.unflatten(tree, moved)
            return fn(*positional, **dict(zip(options, values, strict=True)))

        return (_traced if is_traced(leaves) or is_staging() else _eager)(run, explicit)

    return call


def _eager(run: Callable[..., T], explicit: list[Any]) -> T:
    mesh = explicit[0].sharding.mesh

    def move(array: Any, to: Any) -> jax.Array:
        parts = [shard.data for shard in array.addressable_shards]
        sharding = NamedSharding(to, array.sharding.spec)
        return jax.make_array_from_single_device_arrays(array.shape, sharding, parts)

    with jax.set_mesh(None):
        result = run(lambda array: move(array, _automatic(array.sharding.mesh)))
        return jax.tree.map(lambda a: move(a, mesh) if _lies_on(a, AxisType.Auto) else a, result)


def _traced(run: Callable[..., T], explicit: list[Any]) -> T:
    """The compiler's choice is not known yet, so results with a row for each input's follow it."""
    mesh = jax.typeof(explicit[0]).sharding.mesh
    specs = {len(a): jax.typeof(a).sharding.spec[:1] for a in explicit[::-1] if a.ndim}

    def back(array: Any) -> Any:
        if not _lies_on(array, AxisType.Auto):
            return array
        spec = specs.get(len(array), ()) if array.ndim else ()
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))

    def whole() -> T:
        with jax.sharding.use_abstract_mesh(_automatic(mesh)):
            result = run(lambda array: jax.sharding.reshard(array, PartitionSpec()))
        return jax.tree.map(back, result)

    return whole() if is_staging() else jax.jit(whole)()


def _automatic(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _lies_on(value: Any, kind: AxisType) -> bool:
    return isinstance(value, jax.Array) and kind in jax.typeof(value).sharding.mesh.axis_types
