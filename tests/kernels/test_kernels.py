"""The kernels as functions of two points."""

import pickle

import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest

from expfam_jax.kernels import RBF, Linear, Polynomial, gram

X, Y = [0.5, -1.0], [2.0, 0.25]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("k", "want"),
    [
        (Linear(), 0.75),
        (Polynomial(3, scale=2, offset=0.5), 8.0),
        (RBF([3, 0.625]), float(mpmath.exp(-2.125))),
    ],
)
def test_a_pair_scores_by_the_formula(k, want, dtype):
    for got in (k(X, Y), pickle.loads(pickle.dumps(k))(Y, X)):
        assert (got.shape, got.dtype) == ((), dtype)
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("features", [2, 9])
def test_rbf_derivatives_at_coincident_points(features, dtype):
    scales = np.linspace(0.3, 2, features)
    k, x = RBF(scales), (1000 + np.arange(features)).astype(dtype)

    @jax.jit
    def derivatives(x, y):
        return jax.grad(k)(x, y), jax.hessian(k)(x, y), jax.jacrev(jax.grad(k), 1)(x, y)

    slope, curvature, mixed = derivatives(x, x)
    np.testing.assert_array_equal(slope, 0)
    np.testing.assert_allclose(mixed, np.diag(scales**-2), rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(curvature, -np.diag(scales**-2), rtol=8 * np.finfo(dtype).eps)


def test_the_slope_in_the_lengthscale_survives_extreme_units(dtype):
    units = np.array([1e-24, 1, 1e24], dtype)
    slope = jax.jit(jax.vmap(jax.grad(lambda s, x: RBF(s)(x, -x))))(units, units)
    np.testing.assert_allclose(slope * units, 4 * np.exp(-2), rtol=8 * np.finfo(dtype).eps)


def test_a_kernel_built_without_x64_keeps_its_digits():
    with jax.enable_x64(False):
        k = RBF(0.1)
        jax.jit(lambda k: k(0.0, 0.3))(k)
    with jax.enable_x64(True):
        np.testing.assert_allclose(k(0.0, 0.3), np.exp(-4.5), rtol=1e-14)


def test_a_kernel_does_not_follow_the_callers_array():
    scales = np.array([1.0, 2.0])
    k = RBF(scales)
    scales[:] = 5
    np.testing.assert_array_equal(k.lengthscale, [1, 2])


def test_optax_trains_the_hyperparameters():
    x = np.linspace(0, 3, 6)
    target, optimizer = np.exp(-np.square(x[:, None] - x) / 8), optax.sgd(5.0)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(k, state):
        slope = jax.grad(lambda k: jnp.mean((gram(k, x) - target) ** 2))(k)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(k, updates), state

    k = jax.device_put(RBF(1))
    state = optimizer.init(k)
    for _ in range(60):
        k, state = step(k, state)
    np.testing.assert_allclose(k.lengthscale, 2, rtol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(0), "`lengthscale` must be finite and positive, but it is 0"),
        (lambda: RBF([1, np.nan]), r"lengthscale\[1\] is nan"),
        (lambda: RBF(np.inf), "finite"),
        (lambda: RBF([]), r"shape \(0,\)"),
        (lambda: RBF(np.eye(2)), r"shape \(2, 2\)"),
        (lambda: RBF([1, 2, 3])(X, Y), "3 entries, but the points have 2 features"),
        (lambda: RBF(1e-40)(np.float32(X), Y), "between .* in float32"),
        (lambda: jax.tree.map(np.negative, RBF(2))(X, Y), "it is -2"),
        (lambda: Polynomial(0), "`degree`"),
        (lambda: Polynomial(2.5), "`degree`"),
        (lambda: Polynomial(offset=-1), "`offset` must be finite and not negative"),
        (lambda: Polynomial(scale=[1, 2]), "`scale` must be a number"),
        (lambda: Linear()([X], [Y]), "use `gram"),
        (lambda: Linear()(X, [1.0]), r"\(2,\) and \(1,\)"),
        (lambda: RBF()(X, [0, np.inf]), r"y\[1\] is inf"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_input_gives_nan_values_and_slopes(dtype):
    score = jax.jit(jax.vmap(jax.value_and_grad(lambda s, x: RBF(s)(x, 0.0))))
    for got in score(np.array([1, -1, np.inf, 1], dtype), np.array([1, 1, 1, np.inf], dtype)):
        np.testing.assert_array_equal(np.isnan(got), [False, True, True, True])
