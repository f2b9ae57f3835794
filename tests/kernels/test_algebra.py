"""Sums, products, powers, columns and transforms of kernels."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax import kernels
from expfam_jax.kernels import RBF, ChiSquared, Linear, from_features, from_function, gram

X = np.random.default_rng(0).uniform(0.1, 1, (6, 3))


def dot(a, b):
    return jnp.dot(a, b)


def sine(a):
    return jnp.sin(a)


def stretch(factor, a):
    return factor * a


def test_a_composite_agrees_with_its_parts(dtype):
    k = np.float64(2) * RBF([1, 2]).on_columns([2, 0]) ** 2 + (1 + from_features(sine))
    k = dot + k * RBF().on_transformed(jnp.sum)
    x = X.astype(dtype)
    want = 2 * rbf_kernel(X[:, [2, 0]] / [1, 2], gamma=1) + 1 + np.sin(X) @ np.sin(X).T
    want = X @ X.T + want * rbf_kernel(X.sum(axis=1, keepdims=True), gamma=0.5)
    rtol = 16 * np.finfo(dtype).eps
    matrix = gram(k, x)
    assert isinstance(k, kernels.Kernel)
    assert matrix.dtype == dtype
    np.testing.assert_allclose(matrix, want, rtol=rtol)
    np.testing.assert_allclose(k(x[0], x[1]), want[0, 1], rtol=rtol)
    np.testing.assert_array_equal(gram(pickle.loads(pickle.dumps(k)), x), matrix)


def test_fast_paths_survive(monkeypatch):
    k = (2 * RBF().on_columns([0, 1]) + Linear()).on_transformed(jnp.cos) ** 2
    assert (k._lean, k._symmetric) == (True, True)
    assert ((k + dot)._lean, (dot * k)._symmetric) == (False, False)
    monkeypatch.setattr(RBF, "_pair", None)
    jax.eval_shape(k._prepared((3,), np.float32)._block, X, X)


def test_numbers_and_parameters_of_transforms_are_leaves(x64):
    k = 3 * from_features(Partial(stretch, 2.0))
    slope, total = jax.grad(lambda k: gram(k, X).sum())(k), (X @ X.T).sum()
    np.testing.assert_allclose(jax.tree.leaves(slope), [4 * total, 12 * total], rtol=1e-13)
    assert len(jax.tree.leaves(sum([RBF(), RBF()]))) == 2


def test_a_held_function_sees_a_changed_closure():
    factor = 1.0
    k = Linear() + from_function(lambda a, b: factor * a * b)
    assert k(1, 1) == 2
    factor = 2.0
    assert k(1, 1) == 3


def test_traced_faults_give_nan():
    assert np.isnan(jax.jit(lambda c: gram(Linear() + c * Linear(), X))(-1.0)).all()
    matrix = jax.jit(gram)(RBF().on_transformed(jnp.log), jnp.array([0.0, 1, 2]))
    np.testing.assert_array_equal(np.isnan(matrix[1]), [True, False, False])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: -1 * RBF(), ValueError, "must not be negative"),
        (lambda: RBF() + "a", TypeError, "not to str"),
        (lambda: RBF() + RBF, TypeError, "Pass an instance"),
        (lambda: RBF() ** 0.5, ValueError, "whole number"),
        (lambda: RBF().on_columns([0, 3]), ValueError, r"columns\[1\] is 3"),
        (lambda: RBF().on_columns([True, False, True]), ValueError, "flatnonzero"),
        (lambda: RBF([1, 1, 1]).on_columns([0, 1]), ValueError, "2 features"),
        (lambda: RBF([1, 1]).on_transformed(jnp.sin), ValueError, "3 features"),
        (lambda: from_features(jnp.diag), ValueError, "number or a vector"),
        (lambda: from_features(lambda a: jnp.log(-a)), ValueError, "row 0, column 0"),
        (lambda: 2 * ChiSquared().on_transformed(jnp.log), ValueError, "not be negative"),
    ],
)
def test_bad_input(build, error, message):
    with pytest.raises(error, match=message):
        gram(build(), X)
