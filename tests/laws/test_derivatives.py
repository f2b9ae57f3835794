"""Each derivative, in every floating argument, is that of finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.laws.call import assert_same
from tests.laws.table import each

STEP = 1e-3


def traceable(call):
    return call.floats(of_make=call.traced) if call.traced or call.pytree else {}


def projected(results, xp):
    """One number for each use: a fixed combination of its floating entries."""
    totals = []
    for _, arrays in sorted(results.items()):  # as JAX orders a dict
        floating = [xp.ravel(a) for a in arrays if a.dtype.kind == "f"]
        flat = xp.concatenate([xp.zeros(1), *floating])
        totals.append(xp.sum(flat * np.cos(1.0 + np.arange(len(flat))).astype(flat.dtype)))
    return xp.stack(totals)


def direction(value, rng):
    """In proportion to each entry, which keeps signs, zeros and symmetry."""
    noise = rng.uniform(-1, 1, np.shape(value))
    if noise.ndim > 1 and np.array_equal(value, np.swapaxes(value, -1, -2)):
        noise = (noise + np.swapaxes(noise, -1, -2)) / 2
    return np.where(np.isfinite(value), value, 0) * (noise if noise.ndim else 0.7)


def slope(call, name, move):
    def at(t):
        results = call.run(call.inputs | {name: call.inputs[name] + t * STEP * move})
        return projected(jax.tree.map(np.asarray, results), np)

    with jax.enable_x64(True):
        return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * STEP)


@each("transforms", "derivatives", where=traceable)
def test_gradients_are_finite_differences(call, dtype):
    floats, rng = traceable(call), np.random.default_rng(0)
    made = None if call.traced else call.build(call.inputs)

    def outputs(floats):
        inputs = call.inputs | floats
        results = call.run(inputs) if call.traced else call.use(made, inputs)
        return projected(results, jnp), results

    given = jax.tree.map(lambda a: jnp.asarray(a, dtype), floats)
    jacobians, results = jax.jit(jax.jacrev(outputs, has_aux=True))(given)
    assert_same(results, call.run(), call.allowed())
    sizes = np.array(
        [sum(np.abs(a).sum() for a in r if a.dtype.kind == "f") for r in results.values()]
    )
    for name, value in floats.items():
        move = direction(value, rng)
        terms = (np.asarray(jacobians[name], float) * move).reshape(len(results), -1)
        wanted = dict(zip(sorted(call.uses), slope(call, name, move), strict=True))
        share = max(10 * call.allowed(), 1e-6)
        noise = np.maximum(call.tolerance / STEP, share / 100) * sizes
        for use, row, floor in zip(results, terms, noise, strict=True):
            room = share * np.abs(row).sum() + floor
            assert abs(row.sum() - wanted[use]) <= room, (
                f"{use} in {name}: {row.sum()}, {wanted[use]}"
            )
