"""What the registry cannot say of the vector and matrix families."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import families
from expfam_jax._core.errors import Status
from expfam_jax._special.functions.multigamma import inverse_log_det_gap
from expfam_jax.families import (
    InverseWishart,
    MultivariateNormal,
    MultivariateNormalDiag,
    NormalGamma,
    NormalWishart,
    Wishart,
)
from tests.families.entries.matrix import matrices, multivariate_normal
from tests.families.registry import to_mp

EYE, ZERO = np.eye(2), np.zeros(2)


@pytest.mark.slow
def test_the_three_forms_agree_beyond_the_small_sizes(x64):
    rng = np.random.default_rng(0)
    s, loc, x = matrices(rng, 1, 5)[0], rng.normal(size=5), rng.normal(size=(3, 5))
    forms = {
        "covariance_matrix": s,
        "precision_matrix": np.linalg.inv(s),
        "scale_tril": np.linalg.cholesky(s),
    }
    members = [MultivariateNormal(loc, **{name: m}) for name, m in forms.items()]

    @jax.jit
    def run(members, wide):
        return [
            (d.log_prob(x), families.kl(d, wide), *(getattr(d, name) for name in forms))
            for d in members
        ]

    wide = MultivariateNormal(loc, precision_matrix=forms["precision_matrix"] / 2)
    want = stats.multivariate_normal(loc, s).logpdf(x), 2.5 * (np.log(2) - 0.5), *forms.values()
    for results in run(members, wide):
        for got, value in zip(results, want, strict=True):
            assert_allclose(got, value, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("form", ["precision_matrix", "scale_tril"])
def test_close_members_keep_their_divergence_in_every_form(form):
    entry, rng = multivariate_normal(form, 2), np.random.default_rng(0)
    p = entry.hard(rng, 12)
    p, q = ({k: v.astype(np.float32) for k, v in a.items()} for a in (p, entry.near(rng, p)))
    got = jax.jit(lambda p, q: families.kl(entry.build(**p), entry.build(**q)))(p, q)
    with mp.workdps(90):
        rows = [[to_mp({k: v[i] for k, v in a.items()}) for a in (p, q)] for i in range(12)]
        assert_allclose(got, [float(entry.exact_kl(*pair)) for pair in rows], rtol=3e-5)


def test_one_member_factors_its_matrix_once():
    d, x = MultivariateNormal(np.zeros(8), np.eye(8)), np.zeros((1000, 8), np.float32)
    text = jax.jit(MultivariateNormal.log_prob).lower(d, x).compile().as_text()
    (call,) = (line for line in text.splitlines() if "potrf" in line and "custom-call(" in line)
    assert "1000" not in call


def merged_fit(cls, x):
    """Of two unequal chunks, with one compiled summary for both."""
    early = np.arange(len(x)) < len(x) // 3
    summarize = jax.jit(cls.summarize)
    return summarize(x, early).merge(summarize(x, ~early)).fit_with_errors()


def test_normal_fits_keep_their_digits_and_tell_a_singular_scatter():
    z = np.random.default_rng(0).normal(size=(3000, 2))
    line, flat = z[:, :1] * [1, 0.3], z * [1, 0] + 0.1
    x = np.stack([1e4 + z @ [[1, 0.5], [0, 1]], line, flat], axis=1).astype(np.float32)
    result, exact = merged_fit(MultivariateNormal, x), x[:, 0].astype(float)
    assert list(result.status) == [Status.OK, Status.INFEASIBLE, Status.INFEASIBLE]
    assert_allclose(result.member.covariance_matrix[0], np.cov(exact.T, bias=True), rtol=2e-6)
    result = merged_fit(MultivariateNormalDiag, x)
    assert list(result.status) == [Status.OK, Status.OK, Status.INFEASIBLE]
    assert_allclose(result.member.scale_diag[0], exact.std(axis=0), rtol=2e-6)


def test_an_inverse_wishart_fit_keeps_its_digits():
    noise = np.random.default_rng(0).normal(size=(90, 2, 2))
    x = (1e4 * np.array([[2, 0.7], [0.7, 1]]) + noise + noise.mT).astype(np.float32)
    result = merged_fit(InverseWishart, np.stack([x, x[[0] * 90]], axis=1))
    assert list(result.status) == [Status.OK, Status.INFEASIBLE]
    w = np.linalg.inv(x.astype(float))
    gap = np.linalg.slogdet(w.mean(axis=0))[1] - np.linalg.slogdet(w)[1].mean()
    assert_allclose(result.member.concentration[0], 3 / gap, rtol=1e-5)  # right to O(gap)


def test_a_normal_gamma_fit_needs_both_parts_to_vary():
    mean, tau = (1e4 + np.random.default_rng(0).normal(size=(2, 90))).astype(np.float32)
    same = np.full_like(tau, 0.1)
    x = NormalGamma.join(np.stack([mean, same, mean], 1), np.stack([tau, tau, same], 1))
    result, mean, tau = merged_fit(NormalGamma, x), mean.astype(float), tau.astype(float)
    assert list(result.status) == [Status.OK, Status.INFEASIBLE, Status.INFEASIBLE]
    spread = np.mean(tau * (mean - np.average(mean, weights=tau)) ** 2)
    assert_allclose(result.member.precision_scale[0], 1 / spread, rtol=1e-5)
    gap = -np.mean(np.log(tau / tau.mean()))
    assert_allclose(result.member.concentration[0], 0.5 / gap, rtol=1e-5)


def test_the_concentration_is_found_in_high_dimension(x64):
    d = 300
    a = (d - 1) / 2 + np.geomspace(1e-4, 1e5, 60)
    gap = np.sum(np.log(a[:, None]) - special.digamma(a[:, None] - np.arange(d) / 2), axis=1)
    assert_allclose(jax.jit(inverse_log_det_gap, static_argnums=1)(gap, d), a, rtol=1e-10)


@pytest.mark.slow
def test_nearly_singular_draws_stay_in_the_support():
    d = InverseWishart([1.001, 1.2, 2.0], [[1.0, 0.9], [0.9, 1.0]])
    x = np.asarray(d.sample(jax.random.key(0), 5000), float)
    assert np.isfinite(x).all()
    assert np.all(x[..., 0, 1] ** 2 < (1 - 2e-7) * x[..., 0, 0] * x[..., 1, 1])
    assert np.isinf(d.variance()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MultivariateNormal(ZERO, [[1, 0.5], [0, 1]]), r"symmetric.*matrix\[0, 1\]"),
        (lambda: Wishart(3, rate_matrix=[EYE, 1 + 0 * EYE]), r"definite.*rate_matrix\[1\]"),
        (lambda: MultivariateNormal(ZERO, scale_tril=1 + EYE), r"triangular.*scale_tril\[0, 1\]"),
        (lambda: MultivariateNormal(ZERO, np.ones((2, 3))), "`covariance_matrix` must have shape"),
        (lambda: MultivariateNormal(np.zeros(3), EYE), r"`loc` must have shape \(..., 2\)"),
        (lambda: MultivariateNormalDiag(ZERO, [1.0]), "`scale_diag` must have shape"),
        (lambda: MultivariateNormal(ZERO), "exactly one"),
        (lambda: InverseWishart(3, EYE, EYE), "exactly one"),
        (lambda: Wishart(1, EYE), "`concentration` must exceed"),
        (lambda: NormalWishart(ZERO, 1, 0.5, EYE), "`concentration` must exceed"),
        (lambda: Wishart.fit(np.ones((5, 2, 3))), "square"),
        (lambda: NormalWishart.split(EYE), "join"),
        (lambda: NormalGamma.fit(np.ones((5, 3))), "join"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_kl_of_many_large_covariances_does_not_deadlock():
    """jaxlib's batched factorisations, several at once, wait for each other's threads."""
    roots = np.random.default_rng(0).normal(size=(2, 30_000, 6, 12)).astype(np.float32)
    ours, theirs = roots @ roots.mT
    p, q = (families.MultivariateNormal(np.zeros(6, np.float32), a) for a in (ours, theirs))
    ratio = np.linalg.solve(theirs.astype(float), ours)
    expected = (np.trace(ratio, axis1=1, axis2=2) - 6 - np.linalg.slogdet(ratio)[1]) / 2
    for _ in range(4):
        np.testing.assert_allclose(families.kl(p, q), expected, rtol=1e-3)
