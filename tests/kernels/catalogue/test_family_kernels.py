"""The Bhattacharyya kernel on members, and the Fisher kernel on data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from expfam_jax import PrecisionWarning, families, kernels, models
from tests.families import user

RNG = np.random.default_rng(0)
LOC = (1e4 + RNG.normal(size=12)).astype(np.float32)
SCALE = RNG.uniform(0.5, 2, 12).astype(np.float32)
LABELS = (np.median(SCALE) < SCALE).astype(int)


def normal_overlaps(loc=LOC, scale=SCALE):
    loc, scale = loc.astype(float), scale.astype(float)
    total = scale[:, None] ** 2 + scale**2
    shift = (loc[:, None] - loc) ** 2 / (4 * total)
    return np.sqrt(2 * np.outer(scale, scale) / total) * np.exp(-shift)


@pytest.mark.quick
def test_normals_far_from_zero_keep_their_digits_in_float32():
    matrix = kernels.gram(kernels.Bhattacharyya(), families.Normal(LOC, SCALE))
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(matrix, normal_overlaps(), atol=5e-7)
    assert kernels.check_psd(matrix).ok


@pytest.mark.slow
def test_a_users_family_as_members_and_as_natural_parameters(x64):
    scales = [0.5, 1.0, 3.0]
    eta, pdfs = -0.5 / np.square(scales), [stats.rayleigh(scale=s).pdf for s in scales]
    want = [
        [integrate.quad(lambda x, p=p, q=q: (p(x) * q(x)) ** 0.5, 0, 40)[0] for q in pdfs]
        for p in pdfs
    ]
    members, k = user.rayleigh().from_natural(eta[:, None]), kernels.Bhattacharyya(user.rayleigh())
    np.testing.assert_allclose(kernels.gram(kernels.Bhattacharyya(), members, members), want, 1e-8)
    np.testing.assert_allclose(kernels.gram(k, members, eta[:, None]), want, 1e-8)


def test_a_users_family_keeps_its_digits_where_a_is_large():
    poisson = families.Family(
        log_partition=lambda eta: jnp.exp(eta[0]), statistic=jnp.ravel, init=0
    )
    eta = np.float32(12 + np.arange(4) / 500)
    roots = np.exp(eta.astype(float) / 2)
    want = np.exp(-((roots[:, None] - roots) ** 2) / 2)
    got = kernels.gram(kernels.Bhattacharyya(poisson), eta, eta)
    np.testing.assert_allclose(got, want, atol=2e-6)


def test_classes_that_cannot_occur_in_a_product():
    probs = np.array([[0.5, 0.5, 0], [0, 0, 1], [0.25, 0.25, 0.5]])
    with np.errstate(divide="ignore"):
        classes = families.Categorical(np.log(probs))
    members = families.Product(classes, families.Normal(LOC[:3], SCALE[:3]))
    want = probs**0.5 @ probs.T**0.5 * normal_overlaps()[:3, :3]
    np.testing.assert_allclose(kernels.gram(kernels.Bhattacharyya(), members), want, atol=1e-6)


def test_the_models_take_members():
    from sklearn.svm import SVC

    k, members, matrix = kernels.Bhattacharyya(), families.Normal(LOC, SCALE), normal_overlaps()
    old, new, inner, outer = members[:8], members[8:], matrix[:8, :8], matrix[8:, :8]
    fit = pickle.loads(pickle.dumps(models.svm(k, old, LABELS[:8], C=10.0, tol=1e-5)))
    peer = SVC(kernel="precomputed", C=10, tol=1e-7).fit(inner, LABELS[:8])
    np.testing.assert_allclose(fit.decision_function(new), peer.decision_function(outer), atol=1e-3)
    np.testing.assert_array_equal(fit.predict(new), peer.predict(outer))
    np.testing.assert_array_equal(models.perceptron(k, old, LABELS[:8]).predict(old), LABELS[:8])

    ridge = models.kernel_ridge(k, old, SCALE[:8], alpha=0.1)
    want = outer @ np.linalg.solve(inner + 0.1 * np.eye(8), SCALE[:8])
    np.testing.assert_allclose(ridge.predict(new), want, 1e-4)
    np.testing.assert_allclose(jax.jit(lambda m, d: m.predict(d))(ridge, new), want, 1e-4)

    pca, centring = models.kernel_pca(k, old, components=2), np.eye(8) - 1 / 8
    values = np.linalg.eigvalsh(centring @ inner @ centring)
    np.testing.assert_allclose(pca.eigenvalues, values[:-3:-1], 1e-5)
    np.testing.assert_allclose(pca.transform(old), pca.scores, atol=1e-5)

    want = (inner.sum() - 8) / 56 + (matrix[8:, 8:].sum() - 4) / 12 - 2 * outer.mean()
    assert models.mmd(k, old, new).statistic == pytest.approx(want, abs=1e-6)

    np.testing.assert_allclose(kernels.matvec(k, members, SCALE), matrix @ SCALE, 1e-5)

    for predict in fit.predict, ridge.predict:
        with pytest.raises(TypeError, match="must be a batch of members"):
            predict(np.asarray(new.natural))
        with pytest.raises(TypeError, match="one family"):
            predict(families.LogNormal(SCALE, SCALE))


def test_algebra_single_pairs_and_gradients():
    k, p, q = kernels.Bhattacharyya(), families.Poisson(1.0), families.Poisson(4.0)
    # exp(−(√a − √b)² / 2)
    assert (1 + 2 * k**2)(p, q) == pytest.approx(1 + 2 / np.e, 1e-6)
    slopes = jax.grad(lambda rate: kernels.gram(k, families.Poisson(rate)).sum())(
        jnp.array([1.0, 4])
    )
    np.testing.assert_allclose(slopes, np.exp(-0.5) * np.array([1, -0.5]), 1e-5)


def test_an_estimator_takes_natural_parameters():
    from sklearn.base import clone

    from expfam_jax import estimators

    loc, scale = LOC.astype(float) - 1e4, SCALE.astype(float)
    eta, matrix = np.column_stack([loc, np.full(12, -0.5)]) / scale[:, None] ** 2, normal_overlaps()
    k = kernels.Bhattacharyya(families.Normal(0.0, 1.0).family)
    model = pickle.loads(pickle.dumps(clone(estimators.KernelRidge(kernel=k)).fit(eta, scale)))
    want = matrix @ np.linalg.solve(matrix + np.eye(12), scale)
    np.testing.assert_allclose(model.predict(eta), want, 1e-10)


def test_what_is_not_one_family_is_refused():
    k, members = kernels.Bhattacharyya(), families.Exponential([1.0, 2.0])
    natural, counts = kernels.Bhattacharyya(members.family), families.Binomial([3, 4], 0.0)
    logits, probs = families.Bernoulli([0.0]), families.Bernoulli(probs=[0.5])
    for error, match, arguments in [
        (TypeError, "one family", (k, members, families.Poisson([1.0]))),
        (TypeError, "kernel's family", (natural, families.Poisson([1.0]))),
        (ValueError, r"same `total_count`.*x\[1\]", (k, counts)),
        (ValueError, "same `total_count`", (kernels.Bhattacharyya(counts[0].family), counts)),
        (TypeError, "one form", (k, logits, probs)),
        (ValueError, "one batch axis", (k, members[0])),
        (TypeError, "takes a batch of members", (k, [1.0, 2.0])),
        (TypeError, "`y` must be a batch of members", (k, members, [[1.0]])),
        (TypeError, "cannot compare", (kernels.RBF(1.0), members)),
        (TypeError, "cannot compare", (k + kernels.RBF(1.0), members)),
        (ValueError, r"domain, but x\[1\]", (natural, [-1.0, 2.0])),
        (ValueError, "the 1 natural parameters", (natural, -np.ones((2, 2)))),
    ]:
        with pytest.raises(error, match=match):
            kernels.gram(*arguments)
    with pytest.raises(TypeError, match="must be a Family"):
        kernels.Bhattacharyya(members)
    with pytest.raises(ValueError, match="one `total_count`"):
        kernels.Bhattacharyya(counts.family)
    for arguments in (k, counts), (natural, np.array([-1.0, 2.0])):
        spoilt = np.isnan(jax.jit(kernels.gram)(*arguments))
        np.testing.assert_array_equal(spoilt, [[False, True], [True, True]])


def hermite(x, loc, scale):
    z = (x.astype(float) - loc) / scale
    return np.outer(z, z) + np.outer(z**2 - 1, z**2 - 1) / 2


def test_fisher_of_a_normal_far_from_zero(dtype):
    matrix = kernels.gram(kernels.Fisher(families.Normal(1e4, 1.5)), LOC.astype(dtype))
    assert matrix.dtype == dtype
    np.testing.assert_allclose(matrix, hermite(LOC, 1e4, 1.5), atol=20 * np.finfo(dtype).eps)
    assert kernels.check_psd(matrix).ok


@pytest.mark.slow
def test_fisher_of_a_users_family_in_a_model_and_under_grad(x64):
    x, y = SCALE.astype(float), LABELS.astype(float)
    k, matrix = kernels.Fisher(user.normal().from_natural([0.25, -0.125])), hermite(x, 1, 2)
    want = matrix @ np.linalg.solve(matrix + np.eye(12), y)
    np.testing.assert_allclose(models.kernel_ridge(k, x, y).predict(x), want, 1e-10)
    slope = jax.grad(lambda k: k(0.3, 2.5))(kernels.Fisher(families.Normal(1.0, 2.0))).member
    up, down = (hermite(np.array([0.3, 2.5]), 1 + h, 2 + 3 * h)[0, 1] for h in (1e-6, -1e-6))
    assert slope.loc + 3 * slope.scale == pytest.approx((up - down) / 2e-6, 1e-7)


def test_fisher_of_classes_is_the_chi_square_kernel():
    probs = np.array([0.2, 0.3, 0.5])
    matrix = kernels.gram(kernels.Fisher(families.Categorical(probs=probs)), [0, 1, 2])
    np.testing.assert_allclose(matrix, np.diag(1 / probs) - 1, atol=1e-5)


@pytest.mark.slow
def test_fisher_takes_a_matrix_flattened():
    # For a Wishart with n degrees and scale I, k(X, Y) = d(X)d(Y)/v + tr((X − nI)(Y − nI))/2n,
    # where d is log det X less its regression on X, and v is the variance of that.
    n, x = 4.0, np.array([[[3.0, 1], [1, 2]], [[5, -1], [-1, 6]]])
    halves, centred = np.array([n, n - 1]) / 2, (x - n * np.eye(2)).reshape(2, 4)
    rest = np.linalg.slogdet(x / 2)[1] - special.digamma(halves).sum() - centred[:, ::3].sum(1) / n
    variance = special.polygamma(1, halves).sum() - 4 / n
    want = np.outer(rest, rest) / variance + centred @ centred.T / (2 * n)
    got = kernels.gram(kernels.Fisher(families.Wishart(n, np.eye(2))), x.reshape(2, 4))
    np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.slow
def test_no_factorisation_in_a_divergence_takes_the_whole_batch():
    """The deadlock below is rare, but its cause shows in the program."""
    members = families.MultivariateNormal(np.zeros((100, 6)), np.eye(6))
    program = jax.jit(lambda p: families.bhattacharyya(p[:, None], p)).lower(members).as_text()
    assert not [line for line in program.splitlines() if "lapack" in line and "100x6x6" in line]


@pytest.mark.slow
def test_many_large_covariances_are_taken_in_turns():
    """All at once, their factorisations would deadlock on two cores."""
    draws = np.random.default_rng(0).normal(size=(100, 30, 6))
    loc, cov = (np.float32(a) for a in (draws.mean(axis=1) + 1e3, draws.mT @ draws / 30))
    members = families.MultivariateNormal(loc, cov)
    loc, cov = loc.astype(float), cov.astype(float)
    step, middle, own = loc[:, None] - loc, (cov[:, None] + cov) / 2, np.linalg.slogdet(cov)[1]
    want = np.einsum("...i,...ij,...j", step, np.linalg.inv(middle), step) / 8
    want += np.linalg.slogdet(middle)[1] / 2 - (own[:, None] + own) / 4
    np.testing.assert_allclose(families.bhattacharyya(members[:, None], members), want, 1e-5, 1e-12)
    matrix = kernels.gram(kernels.Bhattacharyya(), members, members)
    np.testing.assert_allclose(matrix, np.exp(-want), atol=1e-6)


def test_fisher_refuses_what_it_cannot_score():
    k, x = kernels.Fisher(families.Gamma(2.0, 1.0)), np.array([1.0, -1.0])
    with pytest.raises(ValueError, match=r"support, but x\[1\] is -1"):
        kernels.gram(k, x)
    spoilt = np.isnan(jax.jit(kernels.gram)(k, x))
    np.testing.assert_array_equal(spoilt, [[False, True], [True, True]])
    with pytest.raises(ValueError, match="have 3 features"):
        kernels.gram(k, np.ones((2, 3)))
    with pytest.raises(ValueError, match="one member"):
        kernels.Fisher(families.Gamma([1.0, 2.0], 1.0))
    with pytest.raises(TypeError, match="must be a member"):
        kernels.Fisher(families.Gamma)
    narrow = np.abs(x).astype(np.float32)
    with jax.enable_x64(True), pytest.raises(ValueError, match="can be inverted in float32"):
        kernels.gram(kernels.Fisher(families.Gamma(1e7, 1e7)), narrow)
    with jax.enable_x64(True), pytest.warns(PrecisionWarning, match="may be off"):
        kernels.gram(kernels.Fisher(families.Gamma(1e4, 1e4)), narrow)
    traced = jax.jit(lambda x: kernels.gram(kernels.Fisher(families.Gamma(1e4, 1e4)), x))
    assert np.isnan(traced(narrow)).all()
