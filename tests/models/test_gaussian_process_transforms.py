"""With x64 off, a Gaussian process gives its float64 answer however it is asked."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax import Status, families, kernels, models
from tests.models.test_gaussian_process import branin

pytestmark = pytest.mark.filterwarnings("error")

X, Y = branin(60)
NEW = branin(5, seed=1)[0].astype(np.float32)


@functools.cache
def fitted():
    return models.gaussian_process(kernels.RBF(np.ones(2)), X, Y)


def answers(g, x):
    return g.predict(x), g.variance(x), g.covariance(x)


def assert_same(got, want, rtol=1e-6, of_largest=0.0):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_allclose(a, b, rtol=rtol, atol=of_largest * np.abs(b).max())


def pickled_across(g, writer):
    with jax.enable_x64(writer):
        stored = pickle.dumps(g)
    with jax.enable_x64(not writer):
        return pickle.loads(stored)


REBUILT = {
    "as it is": lambda g: g,
    "flattened": lambda g: jax.tree.unflatten(*reversed(jax.tree.flatten(g))),
    "device_put": jax.device_put,
    "asarray": lambda g: jax.tree.map(jnp.asarray, g),
    "through jit": jax.jit(lambda g: g),
    "written with x64": lambda g: pickled_across(g, True),
    "read with x64": lambda g: pickled_across(g, False),
}


@pytest.mark.parametrize("how", REBUILT)
def test_a_rebuilt_fit_is_the_same_fit(how):
    g, want = REBUILT[how](fitted()), answers(fitted(), NEW)
    assert_same(answers(g, NEW), want, rtol=1e-12)
    assert_array_equal(g.x, X)
    assert g.log_marginal_likelihood == fitted().log_marginal_likelihood
    assert_same(jax.jit(answers)(g, NEW), want, of_largest=1e-4)


def test_closed_over_mapped_and_scanned():
    g = fitted()
    want = answers(g, NEW)

    def one(g, point):
        return g.predict(point[None])[0], g.variance(point[None])[0]

    assert_same(jax.jit(lambda x: answers(g, x))(NEW), want, of_largest=1e-4)
    assert_same(jax.vmap(jax.jit(one), (None, 0))(g, NEW), want[:2], of_largest=1e-4)
    assert_same(jax.lax.scan(lambda g, p: (g, one(g, p)), g, NEW)[1], want[:2], of_largest=1e-4)
    stack = jax.tree.map(lambda a: jnp.stack([a, a]), g)
    assert_same(jax.vmap(lambda g: g.predict(NEW))(stack)[1], want[0])


@pytest.mark.parametrize("method", ["predict", "variance"])
def test_two_derivatives_are_the_eager_differences(method):
    g, at, step = fitted(), NEW[0], np.diag([0.1, 0.1])

    def fn(g, point):
        return getattr(g, method)(point[None])[0]

    def slopes(fn, point):
        def central(h):
            return np.array([fn(point + e) - fn(point - e) for e in h]) / (2 * h[0, 0])

        return (4 * central(step) - central(2 * step)) / 3

    eager = functools.partial(fn, g)
    first, second = slopes(eager, at), slopes(functools.partial(slopes, eager), at)
    assert_same(jax.grad(eager)(at), first, of_largest=2e-3)
    assert_same(jax.jit(jax.hessian(fn, 1))(g, at), second, of_largest=2e-2)
    with jax.enable_x64(True):
        second = jax.jit(jax.hessian(eager))(at.astype(float))
    assert_same(jax.jacrev(jax.grad(jax.jit(eager)))(at), second, of_largest=1e-4)


def test_two_reverse_passes_with_many_features():
    x = np.random.default_rng(0).normal(size=(60, 10))
    g = models.gaussian_process(kernels.Matern52(3.0), x, Y, noise=0.1, optimize=False)

    def variance(point):
        return g.variance(point[None])[0]

    got, want = (jax.jit(outer(jax.grad(variance)))(x[0]) for outer in (jax.jacrev, jax.jacfwd))
    assert_same(got, want, of_largest=1e-6)


def test_without_a_factor():
    g = models.gaussian_process(kernels.Matern52(3.0), X, Y, noise=0.1, optimize=False, solver="cg")
    exact = models.gaussian_process(kernels.Matern52(3.0), X, Y, noise=0.1, optimize=False)

    def both(g):
        return answers(g, NEW), jax.grad(lambda x: g.variance(x).sum())(NEW)

    assert_same(jax.jit(both)(g), jax.jit(both)(exact), of_largest=1e-5)


def test_members_as_points():
    members = families.Normal(X[:, 0] / 3, 1 + X[:, 1] / 15)
    g = models.gaussian_process(kernels.Bhattacharyya(), members, Y, noise=0.01, optimize=False)
    new = families.Normal(NEW[:, 0] / 3, np.float32(1.5))
    assert_same(jax.jit(lambda g, new: g.predict(new))(g, new), g.predict(new))


@pytest.mark.parametrize("unit", [1e-40, 1e40])
def test_numbers_beyond_the_range_of_float32_are_kept(unit):
    g = models.gaussian_process(unit**2 * kernels.RBF(3.0), X, unit * Y, noise=unit, optimize=False)
    want = models.gaussian_process(1.0 * kernels.RBF(3.0), X, Y, noise=1.0, optimize=False)
    assert_allclose(jax.device_put(g).variance(NEW) / unit**2, want.variance(NEW), rtol=1e-10)


@pytest.mark.parametrize("far", [X + 1e9, X + np.where(X[:, :1] > 2, 1e7, 0), 1e-5 * X + 10])
def test_points_that_float32_blurs_are_right_or_refused(far):
    def fit(x):
        k = kernels.RBF(2 * np.abs(far[0] - far[1:]).min(axis=0).max() + 1e-5)
        return models.gaussian_process(k, x, Y, noise=0.1, optimize=False)

    g = fit(far)
    assert_same(jax.jit(lambda g: g.predict(far[:5]))(g), g.predict(far[:5]))
    assert np.isnan(jax.jit(lambda g, x: g.predict(x))(g, far[:5])).all()
    with pytest.raises(ValueError, match="Subtract their offset"):
        jax.jit(g.variance)(far[:5])
    traced = jax.jit(fit)(far)
    assert traced.status == Status.INVALID_INPUT
    assert np.isnan(traced.log_marginal_likelihood)


def test_a_far_point_matters_only_if_the_kernel_reaches_it():
    far = np.array([[1.0, 1.0], [1e9 + 0.3, 1.0]])
    assert_same(jax.jit(fitted().variance)(far), fitted().variance(far), rtol=1e-3)
    g = models.gaussian_process(kernels.Periodic(period=7.0), X, Y, noise=1.0, optimize=False)
    assert_allclose(jax.jit(g.predict)(far), [g.predict(far)[0], np.nan], rtol=1e-6)


def test_traced_values_that_are_not_allowed_give_a_status():
    @jax.jit
    def status(y, noise):
        return models.gaussian_process(kernels.RBF(30.0), X, y, noise=noise, optimize=False).status

    assert status(Y, 0.1) == Status.OK
    assert status(Y, 0.0) == Status.STALLED
    for y, noise in (Y, -0.1), (Y * np.nan, 0.1), (Y + 1e9, 0.1):
        assert status(y, noise) == Status.INVALID_INPUT
    far = functools.partial(models.gaussian_process, kernels.RBF(), X, Y + 1e9, optimize=False)
    assert jax.jit(lambda mean: far(noise=1.0, mean=mean))(1e9 + 30).status == Status.INVALID_INPUT


def library_kernel(length):
    return 1e6 * kernels.RBF(length * np.array([1.0, 8.0]))


def closure_kernel(length):
    return lambda a, b: 1e6 * jnp.exp(-jnp.sum(((a - b) / np.array([1, 8]) / length) ** 2) / 2)


@pytest.mark.parametrize("kernel", [library_kernel, closure_kernel])
def test_a_traced_fit_has_the_eager_fits_derivatives(kernel):
    y = Y.astype(np.float32)

    def fit(v):
        return models.gaussian_process(kernel(v[0]), X, y + v[2] * y, noise=v[1], optimize=False)

    def figures(v):
        g = fit(v)
        return [g.log_marginal_likelihood, g.mean, g.predict(NEW)[0], g.variance(NEW)[0], g.noise]

    at = np.array([4.0, 0.125, 0.0], np.float32)
    steps = np.diag([2.0**-9, 2.0**-12, 2.0**-9])
    want = [np.subtract(figures(at + h), figures(at - h)) / (2 * h.sum()) for h in steps]
    got = jax.jit(jax.jacrev(lambda v: jnp.stack(figures(v))))(at)
    assert_allclose(got.T, want, rtol=2e-3, atol=1e-6)
    assert_allclose(jax.grad(lambda v: fit(v).predict(NEW)[0])(at), got[2], rtol=1e-4)
    assert_same(jax.jit(figures)(at), figures(at), rtol=1e-5)


def test_a_traced_fit_has_mixed_derivatives_and_can_be_a_carry(dtype):
    def fit(length):
        return models.gaussian_process(library_kernel(length), X, Y, noise=0.125, optimize=False)

    def slope(length):
        def last(x):
            def step(_, length):
                return (g := fit(length)), g.predict(x)[0]

            return jax.lax.scan(step, start, jnp.stack([length]))[1][0]

        return jax.grad(last)(NEW)[0, 0]

    def difference(length):
        ends = fit(length).predict(NEW[0] + np.array([[1e-3, 0], [-1e-3, 0]]))
        return (ends[0] - ends[1]) / 2e-3

    start = fit(1.0)
    want = (difference(4.01) - difference(3.99)) / 0.02
    assert_allclose(jax.jit(jax.grad(slope))(4.0), want, rtol=2e-3)


def test_the_slope_of_the_likelihood_with_little_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 1000).astype(np.float32)
    y = (np.sin(x) + 0.011 * rng.normal(size=1000)).astype(np.float32)

    def likelihood(length):
        g = models.gaussian_process(kernels.RBF(length), x, y, noise=0.011, optimize=False)
        return g.log_marginal_likelihood

    want = (likelihood(2.001) - likelihood(1.999)) / 0.002
    assert_allclose(jax.grad(likelihood)(2.0), want, rtol=1e-3)
