"""Float64 in float32 leaves, and the scope in which it is joined."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax._core.split import in_float64_scope, joined, split

pytestmark = pytest.mark.filterwarnings("error")

X = np.random.default_rng(0).normal(size=(200, 100))


@pytest.mark.parametrize("array", [X, X + 1e9, X * 1e200, X * 1e-200, 0.0, np.inf, np.nan, X[:0]])
def test_three_parts_hold_every_bit(array):
    parts = jax.device_put(split(array))
    again = jax.jit(lambda parts: in_float64_scope(lambda: split(joined(parts))))(parts)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((parts, again))} == {"float32"}
    assert_array_equal(joined(parts), array)
    assert_array_equal(joined(again), array)


def cube(z):
    """z³, whose value and derivatives cancel to nothing in float32."""

    def wide():
        both = jnp.stack([z.astype(np.float64) ** 3] * 2)
        return (both @ np.array([1e9 + 1, -1e9])).astype(np.float32)

    return in_float64_scope(wide)


def scanned(fn):
    return lambda z: jax.lax.scan(lambda total, z: (total + fn(z), None), 0.0, z[None])[0]


def mapped(fn):
    return lambda z: jax.vmap(fn)(z[None])[0]


@pytest.mark.parametrize("outer", [jax.jit, mapped, scanned, jax.checkpoint])
@pytest.mark.parametrize("inner", [jax.jit, mapped, scanned])
def test_every_transform_keeps_the_scope(inner, outer):
    fn, z = outer(inner(cube)), jnp.asarray(1.5)
    twice = [jax.grad(jax.grad(fn)), jax.jacfwd(jax.grad(fn)), jax.grad(jax.jacfwd(fn))]
    found = [each(z) for each in (fn, jax.grad(fn), *twice)]
    assert_allclose(found, [1.5**3, 3 * 1.5**2, 9, 9, 9], rtol=1e-6)
    assert not jax.config.jax_enable_x64
