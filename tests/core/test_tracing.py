"""A compiled program is reused when a function traces alike, and only then."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from expfam_jax._core.tracing import call_afresh, fingerprint, trace

X = np.array([1.0, 2.0], np.float32)


@jax.jit
def run(traced, x):
    return traced(x)


def scaled_slope(gain):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda tangent, _, x: gain * tangent)
    return f


def scaled_pullback(gain):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, cotangent: (gain * cotangent,))
    return f


MAKERS = {
    "literal": lambda c: lambda x: c * x,
    "power": lambda c: lambda x: x ** int(c),
    "array": lambda c: lambda x: jnp.dot(np.full(2, c), x),
    "key": lambda c: lambda x, key=jax.random.key(int(c)): jax.random.normal(key) * x,  # noqa: B008
    "branch": lambda c: lambda x: jax.lax.cond(x[0] > 0, lambda: c * x, lambda: x),
    "loop": lambda c: lambda x: jax.lax.while_loop(lambda y: y[0] < c, jax.nn.softplus, x),
    "inner jit": lambda c: lambda x: jax.jit(lambda y: np.full(2, c) * y)(x),
    "library rules": lambda c: lambda x: (jax.nn.relu(c * x), jnp.logaddexp(x, 1), x > 0),
    "solve": lambda c: lambda x: jnp.linalg.solve(c * jnp.eye(2), x),
    "custom_jvp": scaled_slope,
    "custom_vjp": scaled_pullback,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_fingerprints_are_equal_just_if_the_traces_are(make):
    first, again, other = (fingerprint(make(c), X) for c in (2.0, 2.0, 3.0))
    assert first == again
    assert hash(first) == hash(again)
    assert first != other


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("make", [scaled_slope, scaled_pullback])
def test_a_custom_derivative_is_not_stale(make, wrap):
    for gain in (2.0, 3.0):
        traced = trace(wrap(make(gain)), X)
        np.testing.assert_array_equal(jax.grad(lambda x, f=traced: run(f, x).sum())(X), gain)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_an_array_edited_in_place_is_an_argument(kind, dtype):
    weights, x, seen = np.ones(2, kind), X.astype(dtype), []
    for value in (1, 5):
        weights[0] = value
        seen.append(trace(lambda x: jax.nn.relu(x * weights).sum(), x))
        assert run(seen[-1], x) == value + 2
    assert seen[0].program == seen[1].program
    assert run(seen[0], x) == 3


def test_the_leaves_of_a_pytree_are_arguments():
    def f(gain, power, x):
        return gain * x**power

    assert fingerprint(Partial(f, 2.0, 2), X) == fingerprint(Partial(f, 3.0, 2), X)
    assert fingerprint(Partial(f, 2.0, 2), X) != fingerprint(Partial(f, 2.0, 3), X)
    np.testing.assert_array_equal(run(trace(Partial(f, 3.0, 2), X), X), [3, 12])


def test_a_captured_tracer_is_an_argument():
    def total(c):
        return run(trace(lambda x: c * jax.nn.relu(x), X), X).sum()

    assert jax.jit(jax.grad(total))(2.0) == 3
    np.testing.assert_array_equal(jax.vmap(total)(X), [3, 6])


@pytest.mark.parametrize("afresh", [False, True])
def test_jax_keeps_a_stale_cast_unless_the_call_is_afresh(afresh):
    """Once the first case fails, `call_afresh` is no longer needed."""
    weights = np.ones(2)

    def f(x):
        return jax.nn.relu(x * weights).sum()

    compiled = jax.jit(lambda x: call_afresh(f, x) if afresh else f(x))
    jax.grad(compiled)(X)
    before = fingerprint(f, X)
    weights[0] = 5
    assert (fingerprint(f, X) != before) == afresh
