"""A traced call gives the eager answer. On numbers that float32 cannot hold it may refuse."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from tests.laws.call import assert_same, rebuilt
from tests.laws.entries.families import CATALOGUE
from tests.laws.table import each


def ways(call, result, inputs, floats):
    """Of using a result. The `floats` are traced."""
    return {
        "closed over": lambda: jax.jit(lambda v: call.use(result, inputs | v))(floats),
        "passed in": lambda: jax.jit(lambda r, v: call.use(r, inputs | v))(result, floats),
        "put on a device": lambda: call.use(jax.device_put(result), inputs),
    }


# The catalogue's members run under `vmap` in their accuracy tests.
BATCHED_ELSEWHERE = {call.name for call in CATALOGUE}


@each("transforms", where=lambda call: call.traced and call.name not in BATCHED_ELSEWHERE)
def test_a_batched_call_is_the_eager_one(call):
    """With x64 off. A plain `jit` is tested with the derivatives, in both precisions."""
    floats, eager = call.floats(), call.run()
    pair = jax.tree.map(lambda a: jnp.stack([jnp.asarray(a, np.float32)] * 2), floats)
    both = jax.jit(jax.vmap(lambda v: call.run(call.inputs | v), axis_size=2))(pair)
    assert_same(jax.tree.map(lambda a: np.asarray(a)[1], both), eager, call.allowed())


@each("transforms", where=lambda call: call.pytree)
def test_an_object_is_the_same_under_a_transform(call, dtype):
    result = call.build(call.inputs)
    eager = call.use(result, call.inputs)
    for way in ways(call, result, call.inputs, call.floats(of_make=False)).values():
        assert_same(way(), eager, call.allowed())


@each(where=lambda call: call.pytree)
def test_an_object_is_its_leaves(call, dtype):
    for inputs in call.near_and_far():
        result = call.build(inputs)
        assert_same(call.use(rebuilt(result), inputs), call.use(result, inputs), 1e-6)


@each("transforms", "units", where=lambda call: call.units and call.shifts and call.pytree)
def test_far_from_zero_a_transform_gives_no_other_number(call):
    """With x64 off. The inputs stay concrete, since `jit` would round its own arguments."""
    inputs = call.in_other_units(1, 1e9)
    result = call.build(inputs)
    eager, tried = call.use(result, inputs), ways(call, result, inputs, {})
    if call.traced:
        tried["constant"] = jax.jit(lambda: call.run(inputs))
    for way in tried.values():
        with refused_for_rounding():
            assert_same(way(), eager, 1e-2, or_nan=True)


@contextlib.contextmanager
def refused_for_rounding():
    try:
        yield
    except ValueError as error:
        if "x64" not in str(error):
            raise
