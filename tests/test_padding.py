"""Similar sizes share their programs, and give what a traced call gives, which has no padding."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax import families as F
from expfam_jax import kernels, maxent, models
from expfam_jax._core.padding import padded_size
from tests.families import registry

KEY, K = jax.random.PRNGKey, kernels.RBF(1.5)


def data(n, dtype=float):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 2)) + 3 * (np.arange(n) // 20 % 2)[:, None]
    y = np.sin(x[:, 0]) + 0.2 * rng.normal(size=n)
    return x.astype(dtype), y.astype(dtype), rng.gamma(3.0, size=n).astype(dtype)


def latent(fit, x):
    return fit.history, fit.components, fit.log_prob(x), fit.responsibilities(x), fit.predict(x)


def process(fit, x):
    figures = fit.log_marginal_likelihood, fit.mean, fit.coefficients
    return *figures, fit.predict(x), fit.variance(x), fit.covariance(x)


# Each takes a key, points, a response and positive numbers.
TRACEABLE = {
    "fit": lambda key, x, y, w: F.Gamma.fit(w),
    "weighted fit": lambda key, x, y, w: F.MultivariateNormal.fit(x, w),
    "errors": lambda key, x, y, w: F.Normal.fit_with_errors(x),
    "censored": lambda key, x, y, w: F.Exponential.fit(w, w, right_censored=y > 0),
    "known": lambda key, x, y, w: F.Conjugate(F.Normal, F.Normal(0.0, 1.0)).posterior(y, scale=w),
    "methods": lambda key, x, y, w: [
        f(x) for d in (F.Normal(1.0, 2.0), F.Normal(y[:, None], 1.0)) for f in (d.log_prob, d.cdf)
    ],
    "batch": lambda key, x, y, w: [
        (d := F.Gamma(w, 2.0)).entropy(), F.kl(d, F.Gamma(1.0, w)), F.hellinger(d, F.Gamma(2, 1))
    ],
    "maps": lambda key, x, y, w: [
        (f := F.Poisson(1.0).family).fisher(y[:, None]), f.from_natural(y[:, None]),
        f.natural_parameters(w[:, None]), F.multiply(F.Normal(y, w), F.Normal(0.0, 1.0)),
    ],
    "solve": lambda key, x, y, w: maxent.solve(x, np.array([1.0, 1.2])).weights,
    "mixture": lambda key, x, y, w: latent(models.mixture(F.Normal, x, 2, key=key, max_steps=2), x),
    "hmm": lambda key, x, y, w: latent(
        models.hmm(F.Normal, x, 2, key=key, columns=True, max_steps=2), x
    ),
    "gram": lambda key, x, y, w: (kernels.gram(K, x), kernels.gram(K, x[:7], x)),
    "centred": lambda key, x, y, w: kernels.gram_centred_on_feature_mean(K, x, x[1:]),
    "matvec": lambda key, x, y, w: (kernels.matvec(K, x, y), kernels.matvec(K, x[:3], x, x)),
    "nystrom": lambda key, x, y, w: kernels.nystrom(K, x, key, rank=9).transform(x),
    "ridge": lambda key, x, y, w: models.kernel_ridge(
        K, x, y, solver="cg", intercept=True, tol=1e-10
    ).predict(x),
    "process": lambda key, x, y, w: process(
        models.gaussian_process(K, x, y, noise=w, optimize=False), x
    ),
    "ridge on centres": lambda key, x, y, w: models.kernel_ridge(
        K, x, y, weights=w, inducing=9, key=key
    ).predict(x),
    "process on centres": lambda key, x, y, w: process(
        models.gaussian_process(K, x, y, noise=w, optimize=False, inducing=9, key=key), x
    ),
    "mmd": lambda key, x, y, w: models.mmd(K, x, x[::3] + 0.2, key=key, permutations=9),
    "hsic": lambda key, x, y, w: models.hsic(K, x, y, key=key, permutations=9),
}  # fmt: skip
ZONES = {
    "zone": [0, 0, 0],
    "variable": ["up", "up", "w"],
    "level": [0, 1, None],
    "value": [9, 8, 50],
}
EAGER = {
    "draws": lambda key, x, y, w: F.Gamma(2.0, 3.0).sample(key, len(x)),
    "fitted process": lambda key, x, y, w: process(models.gaussian_process(K, x, y), x),
    "glm": lambda key, x, y, w: [
        str(f := models.glm("gamma", jax.device_put(x), w, link="log", offset=y)),
        f.predict(jax.device_put(x), offset=y),
        f.distribution(x, offset=y),
    ],
    "estimates": lambda key, x, y, w: (c := maxent.calibrate(x, [1, 1])).mean(y) / c.mean(w),
    "areas": lambda key, x, y, w: maxent.allocate(
        {"up": y > 0, "w": w}, {"zone": ZONES}, prior="w"
    ).synthesize(key),
    "svm": lambda key, x, y, w: ((f := models.svm(K, x, y > 0)).ok, f.predict(x)),
    "svr": lambda key, x, y, w: models.svr(K, x, y).predict(x),
    "pca": lambda key, x, y, w: models.kernel_pca(K, x, components=2).transform(x),
    "crf": lambda key, x, y, w: models.crf(x, y > 0).predict(x),
    "network": lambda key, x, y, w: maxent.network(w),
    "ising": lambda key, x, y, w: models.ising(np.sign(np.c_[x - 1, y])),
}
ignore_steps = pytest.mark.filterwarnings("ignore:The .* did not converge")


@pytest.fixture(scope="module")
def compilations():
    found = []

    def note(name, *_, **__):
        found.extend([name] * ("backend_compile" in name))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@ignore_steps
@pytest.mark.parametrize("name", [*TRACEABLE, *EAGER])
def test_a_similar_size_compiles_nothing_and_padding_changes_nothing(name, x64, compilations):
    call, key = (TRACEABLE | EAGER)[name], KEY(1)
    call(key, *data(97))
    before, given = len(compilations), data(103)
    eager = call(key, *given)
    assert len(compilations) == before
    if name in TRACEABLE:
        traced = jax.jit(call)(key, *given)
        for ours, theirs in zip(*map(jax.tree.leaves, (eager, traced)), strict=True):
            assert ours.dtype == theirs.dtype
            assert_allclose(ours, theirs, rtol=1e-8, atol=1e-9)


@ignore_steps
def test_a_mixture_of_many_rows_starts_from_the_same_sample(x64):
    def history(x):
        return models.mixture(F.Normal, x, 8, key=KEY(0), restarts=2, max_steps=1).history

    x = data(40_000)[0]
    assert_allclose(history(x), jax.jit(history)(x), rtol=1e-10)


@registry.each()
def test_padding_changes_no_draw(entry, x64):
    rng = np.random.default_rng(0)
    plain, hard = entry.ordinary(rng, 30), entry.hard(rng, 30)
    member = entry.build(**hard if entry.known else plain)
    # The batch is padded if there is no `shape`, and else that is.
    for shape in (), (70,):
        unpadded = jax.jit(lambda d, key, shape=shape: d.sample(key, shape))(member, KEY(2))
        assert_allclose(member.sample(KEY(2), shape), unpadded, rtol=1e-9)


def test_permutations_are_those_of_jax(x64):
    x, y, _ = data(1700)  # which takes two rounds of sorting
    test = models.hsic(kernels.Linear(), x[:, 0], y, key=KEY(3), permutations=2)
    orders = [jax.random.permutation(key, len(y)) for key in jax.random.split(KEY(3), 2)]
    assert_allclose(test.null, [np.cov(x[:, 0], y[i], ddof=0)[0, 1] ** 2 for i in orders])


@pytest.mark.parametrize(("n", "m"), [(2100, None), (2100, 2000), (5, 900_000), (15_000, 300)])
def test_a_large_gram_matrix_is_put_together_from_tiles(n, m, x64):
    points = np.random.default_rng(0).normal(size=(max(n, m or 0), 9))
    x, y = points[:n], None if m is None else points[:m] + 0.5
    matrix = np.asarray(kernels.gram(K, x, y))
    assert_allclose(matrix, rbf_kernel(x, y, gamma=1 / 4.5), atol=1e-12)
    if y is None:
        assert_array_equal(matrix, matrix.T)
        assert_array_equal(matrix.diagonal(), 1)


def test_a_prediction_s_gradient_is_tied_to_no_device():
    x, y, _ = data(20, np.float32)
    fit = models.kernel_ridge(K, x, y)
    assert not jax.grad(lambda z: fit.predict(z).sum())(x).committed


def test_a_family_s_own_table_is_not_cut_with_the_batch():
    points = np.arange(9.0)
    family = F.Product(F.on_points(lambda x: x, points).from_natural([0.0]), F.Poisson(1.0)).family
    eta = np.array([[0.1, 0], [0.2, 0], [-0.3, 0]], np.float32)
    weights = np.exp(eta[:, :1] * points)
    means = family.from_natural(eta).mean()[:, 0]
    assert_allclose(means, weights @ points / weights.sum(axis=1), rtol=1e-5)


def test_an_error_counts_only_the_caller_s_rows():
    with pytest.raises(ValueError, match=r"x\[0\] is -1.0 \(2 entries are at fault"):
        F.Gamma.fit([-1.0, 2.0, -3.0])


def test_the_caller_may_write_to_a_large_array_at_once():
    x = np.zeros(padded_size(500_000), np.float32)
    values = F.Normal(0.0, 1.0).log_prob(x)
    x[:] = 5
    assert np.ptp(np.asarray(values)) == 0 and values[0] == pytest.approx(-0.9189385)


@pytest.mark.parametrize(("degree", "least"), [(1, 150_000), (2, 1000), (3, 1000)])
def test_a_large_size_gains_under_a_quarter_of_its_work(degree, least):
    rows = np.geomspace(least, 1e8, 3000).astype(int)
    sizes = np.array([padded_size(int(n), degree=degree) for n in rows])
    assert (sizes >= rows).all() and ((sizes / rows) ** degree).max() < 1.25
