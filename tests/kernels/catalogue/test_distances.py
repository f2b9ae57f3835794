"""The guarded product against the definition, and derivatives where two points coincide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as theirs

from expfam_jax import kernels
from expfam_jax.kernels import RBF, Matern12, Matern32, Matern52, RationalQuadratic, gram
from tests import shared

N, D = 96, 24


def point_sets():
    """One for each way through the guard: clear, a few entries mended, and all by differences."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((N, D))
    twins = np.tile(30 * x[: N // 2], (2, 1)) + 0.01 * x
    clusters = x + np.resize([1e4, -1e4], (N, 1))
    return [a.astype(np.float32).astype(float) for a in (x + 1e3, twins, clusters, 1e20 * x)]


@pytest.mark.parametrize(
    ("k", "peer"),
    [
        pytest.param(
            RBF(np.linspace(2, 6, D)), theirs.RBF(np.linspace(2, 6, D)), marks=pytest.mark.quick
        ),
        (Matern12(4), theirs.Matern(4, nu=0.5)),
        (Matern32(4), theirs.Matern(4, nu=1.5)),
        (Matern52(4), theirs.Matern(4, nu=2.5)),
        (RationalQuadratic(4, alpha=0.7), theirs.RationalQuadratic(4, 0.7)),
    ],
    ids=lambda k: type(k).__name__,
)
def test_every_path_agrees_with_the_pair_function_and_scikit_learn(k, peer, dtype):
    by_pairs = jax.jit(jax.vmap(jax.vmap(k, (None, 0)), (0, None)))
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    for x in point_sets():
        got = np.asarray(gram(k, x.astype(dtype)))
        assert_allclose(got, by_pairs(x.astype(dtype), x.astype(dtype)), atol=tolerance, rtol=0)
        assert_allclose(got, peer(x - x[0]), atol=tolerance, rtol=0)
        assert np.array_equal(got, got.T)
        assert np.all(np.diagonal(got) == 1)


@pytest.mark.parametrize("cls", [RBF, Matern12])
def test_gradients_on_every_path_are_those_of_the_pair_function(cls):
    weights = np.random.default_rng(1).standard_normal((N, N)).astype(np.float32)

    def slopes(matrix):
        return jax.jit(jax.grad(lambda k, x: jnp.sum(weights * matrix(k, x)), (0, 1)))

    fast = slopes(gram)
    slow = slopes(lambda k, x: jax.vmap(jax.vmap(k, (None, 0)), (0, None))(x, x))
    for x in point_sets()[:3]:
        arguments = cls(jnp.full(D, 4.0)), x.astype(np.float32)
        for got, want in zip(*(jax.tree.leaves(f(*arguments)) for f in (fast, slow)), strict=True):
            assert_allclose(got, want, atol=1e-4 * abs(want).max())


@pytest.mark.quick
@pytest.mark.parametrize("seed", [0, pytest.param(7, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_reference_cases(seed, dtype):
    reference = shared.module("gram_cases")
    classes = {name.lower(): getattr(kernels, name) for name in kernels.__all__}
    for case in reference.cases(seed):
        y = None if case.y is None else case.y.astype(dtype)
        got = gram(classes[case.kernel](case.lengthscale), case.x.astype(dtype), y)
        assert (verdict := reference.judge(case, got, dtype)).passed, (case.name, verdict)


@pytest.mark.parametrize(("cls", "curvature"), [(RBF, 1), (Matern32, 3), (Matern52, 5 / 3)])
@pytest.mark.slow
def test_second_derivative_at_coincident_points(cls, curvature):
    def through_gram(x, y):
        return gram(cls(0.7), x[None], y[None])[0, 0]

    for k, d in ((cls(0.7), 2), (through_gram, D)):
        x = jnp.linspace(3, 5, d)
        got = jax.jit(jax.jacfwd(jax.grad(k), 1))(x, x)
        assert_allclose(got, curvature / 0.7**2 * np.eye(d), rtol=1e-5)


@pytest.mark.parametrize("cls", [Matern12, Matern32, Matern52])
def test_a_coincident_pair_adds_nothing_to_a_gradient(cls):
    x = jnp.array([[0.5, -1], [0.5, -1], [2, 0.25]])
    got = jax.jit(jax.grad(lambda x: gram(cls(), x).sum()))(x)
    r = np.hypot(1.5, 1.25)
    slope = {
        Matern12: np.exp(-r) / r,
        Matern32: 3 * np.exp(-(3**0.5) * r),
        Matern52: 5 / 3 * (1 + 5**0.5 * r) * np.exp(-(5**0.5) * r),
    }[cls]
    assert_allclose(got, 2 * slope * np.outer([1, 1, -2], [1.5, 1.25]), rtol=1e-5)


def test_a_matrix_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="matvec"):
        gram(RBF(), np.zeros(3_000_000, np.float32))


@pytest.mark.quick
@pytest.mark.parametrize(("n", "d"), [(67, 2), (500, 1), (1031, 7), (1031, 10)])
@pytest.mark.slow
def test_symmetry_does_not_depend_on_where_a_vector_loop_ends(n, d, dtype):
    x = np.random.default_rng(0).standard_normal((n, d)).astype(dtype)
    for k in (RBF(2), Matern52(2), RationalQuadratic(2)):
        got = np.asarray(gram(k, x))
        assert np.array_equal(got, got.T)
