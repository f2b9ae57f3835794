"""The exact pairs, against textbook normalisers in mpmath, SciPy's compound laws and quadrature."""

import functools
import operator
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from expfam_jax import families as F
from tests.families.registry import to_mp

ROWS = 6
LG = mp.loggamma


def log_b(a):
    return sum(map(LG, a)) - LG(sum(a))


def textbook(name, prior, x, w, known):
    """The evidence and the posterior's arguments as the books give them, in mpmath."""
    n, a, k = sum(w), list(prior.values()), next(iter(known.values()), 0) + 0 * w
    lg = np.frompyfunc(LG, 1, 1)
    if "alpha" in prior or name in ("Categorical", "Multinomial"):
        a = np.array(a) if "alpha" in prior else a[0]
        counts, log_h = {
            "Bernoulli": lambda: (np.stack([x, 1 - x], 1), 0 * w),
            "Binomial": lambda: (np.stack([x, k - x], 1), lg(k + 1) - lg(x + 1) - lg(k - x + 1)),
            "Geometric": lambda: (np.stack([0 * x + 1, x], 1), 0 * w),
            "NegativeBinomial": lambda: (np.stack([x, k], 1), lg(x + k) - lg(k) - lg(x + 1)),
            "Categorical": lambda: (1 * (x[:, None] == np.arange(len(a))), 0 * w),
            "Multinomial": lambda: (x, lg(k + 1) - lg(x + 1).sum(1)),
        }[name]()
        new = a + w @ counts
        return w @ log_h + log_b(new) - log_b(a), list(new) if "alpha" in prior else [new]
    if name in ("Poisson", "Exponential"):
        new = [a[0] + w @ x, a[1] + n] if name == "Poisson" else [a[0] + n, a[1] + w @ x]
        z = [LG(shape) - shape * mp.log(rate) for shape, rate in (a, new)]
        return z[1] - z[0] - (w @ lg(x + 1) if name == "Poisson" else 0), new
    if "scale" in prior:
        precision = a[1] ** -2 + w @ k**-2
        loc = (a[0] / a[1] ** 2 + w @ (x / k**2)) / precision
        squares = w @ (x / k) ** 2 + (a[0] / a[1]) ** 2 - precision * loc**2
        logs = w @ [mp.log(2 * mp.pi * s**2) for s in k] + mp.log(precision * a[1] ** 2)
        return -(squares + logs) / 2, [loc, precision**-0.5]
    if name == "Normal":
        given = np.array([a[0]]), a[1], 2 * a[2], np.array([[0.5 / a[3]]])
        value, new = textbook("", dict(enumerate(given)), x[:, None], w, {})
        return value, [new[0][0], new[1], new[2] / 2, 0.5 / new[3][0, 0]]
    (m, kappa, nu, v), d = a, x.shape[1]
    loc, v = (kappa * m + w @ x) / (kappa + n), mp.matrix(v.tolist())
    added = (x.T * w) @ x + np.outer(m, m) * kappa - np.outer(loc, loc) * (kappa + n)
    new = (v**-1 + mp.matrix(added.tolist())) ** -1
    z = [
        sum(LG((f - j) / 2) for j in range(d)) + f / 2 * mp.log(mp.det(s)) - d * mp.log(c) / 2
        for f, s, c in ((nu, v, kappa), (nu + n, new, kappa + n))
    ]
    return z[1] - z[0] - n * d * mp.log(mp.pi) / 2, [loc, kappa + n, nu + n, np.array(new.tolist())]


class Case(NamedTuple):
    name: str
    prior: str
    regimes: list
    """(the prior's arguments, the rows, the known parameter); the first is ordinary."""

    def model(self, arguments, **known):
        return F.Conjugate(getattr(F, self.name), getattr(F, self.prior)(**arguments), **known)

    def each(self, dtype):
        for values, x, *known in self.regimes:
            names = getattr(F, self.prior)._constraints
            arguments = {n: np.asarray(v, dtype) for n, v in zip(names, values, strict=True)}
            key = "scale" if self.name == "Normal" else "total_count"
            yield (
                arguments,
                np.asarray(x, dtype),
                {key: np.asarray(known[0], dtype)} if known else {},
            )


Z = np.array([0.3, -1.2, 0.8, 1.9, -0.4, -0.9])
Z2 = np.stack([Z, np.roll(Z, 2) + 0.5 * Z], 1)
SMALL, BITS = np.array([3, 0, 7, 1, 2, 5]), np.array([1, 0, 0, 1, 1, 1])
LARGE, V = np.round(1e6 + 1e3 * Z), np.array([[2.0, 0.3], [0.3, 0.5]])
BETAS = [(2, 3.5), (1e8, 2e8), (1e8, 0.5), (1e-6, 1e-6), (0.5, 1e8)]
DIRICHLETS = [([2, 0.5, 1],), ([1e8, 1e8, 2e8],), ([1e8, 1e-3, 1],), ([1e-6] * 3,)]
GAMMAS = [(2, 0.5), (1e8, 4e7), (1e-6, 1e-6), (1e8, 100), (3, 1e8)]


def grid(priors, *data):
    return [(prior, *rest) for rest in data for prior in priors]


def shares_of(n, x, y):
    return np.stack([x, y, n - x - y], 1), n


CASES = [
    Case("Bernoulli", "Beta", grid(BETAS, [BITS], [0 * BITS], [0 * BITS + 1])),
    Case("Binomial", "Beta", grid(BETAS, (SMALL, 9), (LARGE, 3e6), (0 * SMALL, 4), (SMALL, 1e7))),
    Case("Geometric", "Beta", grid(BETAS, [SMALL], [SMALL * 1e7], [0 * SMALL])),
    Case("NegativeBinomial", "Beta", grid(BETAS, (SMALL, 2.5), (LARGE, 2e6), (SMALL, 1e-3))),
    Case("Categorical", "Dirichlet", grid(DIRICHLETS, [SMALL % 3], [0 * SMALL])),
    Case(
        "Multinomial",
        "Dirichlet",
        grid(
            DIRICHLETS,
            shares_of(9, SMALL, BITS),
            shares_of(4e6, LARGE, LARGE[::-1]),
            shares_of(5, 0 * SMALL + 5, 0 * SMALL),
        ),
    ),
    Case("Poisson", "Gamma", grid(GAMMAS, [SMALL], [LARGE], [0 * SMALL])),
    Case("Exponential", "Gamma", grid(GAMMAS, [Z**2], [1e-6 * Z**2], [0 * Z])),
    Case(
        "Normal",
        "Normal",
        grid([(0.5, 2), (1e6, 1e-4), (0, 1e7), (1e6, 1e20)], (Z, 1.5), (1e6 + Z, 0.7)),
    ),
    Case(
        "Normal",
        "NormalGamma",
        grid(
            [(0.5, 2, 3, 1.5), (1e6, 1e8, 1e8, 1e8), (1e6, 1, 2, 2), (0, 1e-6, 1e-6, 1e-6)],
            [Z],
            [1e6 + Z],
            [0 * Z + 3],
        ),
    ),
    Case(
        "MultivariateNormal",
        "NormalWishart",
        [
            ([[0.5, -1], 2, 3.5, V], Z2),
            ([[0.5, -1], 1e8, 1e8, V / 1e8], Z2),
            ([[1e6, 1e6], 1, 4, V], 1e6 + Z2),
            ([[0, 0], 1e-12, 1.001, 1e6 * V], 1e6 + Z2),
            ([[0, 0], 1, 4, V], Z2 + np.array([1e6, 0])),
        ],
    ),
]
WEIGHTS = np.array([1, 2.5, 0, 0.25, 1, 3])


def cases(*names):
    chosen = [case for case in CASES if case.name in names or not names]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: f"{case.name}-{case.prior}")


@jax.jit
def everything(model, x, w):
    """From rows, from merged summaries, and for each point."""
    family, early = model._family, w * (np.arange(ROWS) < 2)
    family = family._replace(_known={n: model._known[n] for n in model._likelihood._known})
    chunks = jax.vmap(lambda w: family.summarize(x, w)._replace(family=None))(
        jnp.stack([early, w - early])
    )
    first, second = (jax.tree.map(operator.itemgetter(i), chunks) for i in range(2))
    merged = first._replace(family=family).merge(second._replace(family=family))
    both = [(model.log_marginal_likelihood(*d), model.posterior(*d)) for d in ((x, w), (merged,))]
    return both, model.log_predictive(x)


def check_digits(case, dtype):
    tolerance = 100 * np.finfo(dtype).eps
    for arguments, x, known in case.each(dtype):
        model, w = case.model(arguments, **known), WEIGHTS.astype(dtype)
        both, points = everything(model, x, w)
        with mp.workdps(90):
            exact = functools.partial(textbook, case.name, to_mp(arguments), known=to_mp(known))
            want, posterior = exact(to_mp(x), to_mp(w))
            each = [float(exact(to_mp(row[None]), to_mp([1]))[0]) for row in x]
        note = f"{model} at {x[0]}"
        assert points.dtype == dtype
        assert_allclose(points, each, tolerance, tolerance / 10, err_msg=note)
        for value, member in both:
            assert_allclose(value, float(want), tolerance, tolerance / 10, err_msg=note)
            assert type(member) is type(model.prior)
            for name, entry in zip(arguments, posterior, strict=True):
                entry = np.asarray(entry, float)
                unit = abs(entry)
                if entry.ndim == 2:  # an entry off the diagonal may be zero
                    unit = np.sqrt(np.outer(unit.diagonal(), unit.diagonal()))
                assert np.all(abs(getattr(member, name) - entry) <= tolerance * unit), (note, name)


@cases()
@pytest.mark.slow
def test_float32_keeps_its_digits_where_the_normalisers_cancel(case):
    check_digits(case, np.dtype("float32"))


@pytest.mark.slow
@cases("Binomial", "Normal", "MultivariateNormal")
def test_float64_keeps_its_digits_where_the_normalisers_cancel(case, x64):
    check_digits(case, np.dtype("float64"))


@cases()
def test_two_batches_equal_one_and_no_weight_changes_nothing(case):
    arguments, x, known = next(case.each(np.float32))
    model, w = case.model(arguments, **known), WEIGHTS.astype(np.float32)
    early = w * (np.arange(ROWS) < 3)

    def step(model, w):
        value, member = everything(model, x, w)[0][0]
        return value, case.model(member._arguments(), **known)

    (whole, end), (first, middle), (nothing, same) = (step(model, v) for v in (w, early, 0 * w))
    second, again = step(middle, w - early)
    assert_allclose([first + second, nothing], [whole, 0], rtol=2e-6, atol=1e-7)
    for name, value in arguments.items():
        assert_allclose(getattr(again.prior, name), getattr(end.prior, name), rtol=5e-6)
        assert_allclose(getattr(same.prior, name), value, rtol=1e-6)


@cases()
def test_predictives_are_scipys_compound_distributions(case):
    arguments, x, known = next(case.each(np.float32))
    a, k = [v.astype(float) for v in arguments.values()], float(next(iter(known.values()), 1))
    want = {
        "Bernoulli": lambda: stats.betabinom.logpmf(x, 1, *a),
        "Binomial": lambda: stats.betabinom.logpmf(x, k, *a),
        "Geometric": lambda: stats.betanbinom.logpmf(x, 1, *a),
        "NegativeBinomial": lambda: np.log(
            [stats.beta(*a).expect(lambda p, v=v: stats.nbinom.pmf(v, k, 1 - p)) for v in x]
        ),
        "Categorical": lambda: np.log(a[0] / a[0].sum())[x.astype(int)],
        "Multinomial": lambda: stats.dirichlet_multinomial.logpmf(x, a[0], k),
        "Poisson": lambda: stats.nbinom.logpmf(x, a[0], a[1] / (1 + a[1])),
        "Exponential": lambda: stats.lomax.logpdf(x, a[0], scale=a[1]),
        "Normal": lambda: (
            stats.norm.logpdf(x, a[0], np.hypot(a[1], k))
            if known
            else stats.t.logpdf(x, 2 * a[2], a[0], np.sqrt(a[3] * (1 + 1 / a[1]) / a[2]))
        ),
        "MultivariateNormal": lambda: stats.multivariate_t.logpdf(
            x, a[0], np.linalg.inv(a[3]) * (1 + 1 / a[1]) / (a[2] - 1), a[2] - 1
        ),
    }[case.name]()
    got = everything(case.model(arguments, **known), x, WEIGHTS.astype(np.float32))[1]
    assert_allclose(got, want, rtol=5e-6)


@pytest.mark.slow
@cases("Categorical", "NegativeBinomial", "Poisson", "Normal", "MultivariateNormal")
def test_gradients_in_the_prior_and_the_weights(case):
    """Each argument is scaled as a whole, as a gradient in its logarithm would."""

    @jax.jit
    def slopes(arguments, x, known):
        def evidence(scales, w):
            scaled = {name: scales[name] * value for name, value in arguments.items()}
            return case.model(scaled, **known).log_marginal_likelihood(x, w)

        return jax.grad(evidence, (0, 1))(dict.fromkeys(arguments, 1.0), WEIGHTS)

    for number, (arguments, x, known) in enumerate(list(case.each(np.float32))[:4]):
        in_prior, in_weights = slopes(arguments, x, known)
        with mp.workdps(90):
            a, w, h = to_mp(arguments), to_mp(WEIGHTS), mp.mpf(10) ** -35
            exact = functools.partial(textbook, case.name, x=to_mp(x), known=to_mp(known))
            start = exact(a, w=w)[0]
            want = [(exact(a | {n: a[n] * (1 + h)}, w=w)[0] - start) / h for n in a]
            rows = [(exact(a, w=w + row * h)[0] - start) / h for row in np.eye(ROWS)]
        got = [in_prior[name] for name in a]
        assert_allclose(got, np.array(want, float), rtol=1e-4, atol=2e-5, err_msg=str(arguments))
        if number == 0:
            assert_allclose(in_weights, np.array(rows, float), rtol=1e-4)


@pytest.mark.quick
def test_counts_that_vary_by_row_against_quadrature():
    trials, prior = np.array([5, 0, 30, 1, 12, 5]), stats.beta(2, 3.5)

    def joint(p):
        return prior.pdf(p) * stats.binom.pmf(SMALL, trials, p).prod()

    evidence = integrate.quad(joint, 0, 1, epsabs=0)[0]
    model = F.Conjugate(F.Binomial, F.Beta(2, 3.5), total_count=trials)
    assert_allclose(model.log_marginal_likelihood(SMALL), np.log(evidence), rtol=1e-6)
    after = F.Conjugate(F.Binomial, F.Beta(2, 3.5)).update(SMALL, total_count=trials)
    assert_allclose(after.prior.log_prob(0.3), np.log(joint(0.3) / evidence), rtol=1e-5)
    want = stats.betabinom.logpmf(3, [2, 10], 2 + SMALL.sum(), 3.5 + (trials - SMALL).sum())
    assert_allclose(after.log_predictive(3, total_count=[2, 10]), want, rtol=1e-6)
    assert want[0] == -np.inf


def test_scales_that_vary_by_row_and_batches_of_priors():
    scale, x = 0.5 + SMALL[:, None] / 4, Z2
    loc, spread = np.array([[0.0], [1.0], [-2.0]]), 1.5
    model = F.Conjugate(F.Normal, F.Normal(loc, spread), scale=scale)
    covariance = np.diag(scale[:, 0] ** 2) + spread**2
    want = [stats.multivariate_normal.logpdf(x.T, m + 0 * Z, covariance) for m in loc]
    assert_allclose(model.log_marginal_likelihood(x), want, rtol=1e-6)
    gain = spread**2 * np.linalg.solve(covariance, np.ones(ROWS))
    posterior = model.posterior(x)
    assert_allclose(posterior.loc, loc + gain @ x - gain.sum() * loc, rtol=1e-5)
    assert_allclose(posterior.scale, np.full((3, 2), spread * np.sqrt(1 - gain.sum())), rtol=1e-5)


def test_normal_gamma_against_quadrature():
    mean, precision = np.linspace(-8, 8, 801), np.geomspace(1e-4, 30, 400)[:, None]
    sd = precision**-0.5
    joint = stats.gamma.pdf(precision, 3, scale=1 / 1.5) * stats.norm.pdf(mean, 0.5, sd / 2**0.5)
    joint *= np.prod([stats.norm.pdf(z, mean, sd) for z in Z], axis=0)
    want = np.trapezoid(np.trapezoid(joint * precision, mean), np.log(precision[:, 0]))
    model = F.Conjugate(F.Normal, F.NormalGamma(0.5, 2, 3, 1.5))
    assert_allclose(model.log_marginal_likelihood(Z), np.log(want), rtol=1e-6)


@pytest.mark.slow
def test_larger_matrices_in_batches():
    rng, d = np.random.default_rng(0), 5
    x, v = rng.normal(size=(3, 2, d)).astype(np.float32), np.eye(d) + 0.25
    freedom = np.array([[4.5], [9.0], [30.0]])
    model = F.Conjugate(F.MultivariateNormal, F.NormalWishart(np.ones(d), 2.0, freedom, v))
    value, posterior = model.log_marginal_likelihood(x), model.posterior(x)
    assert value.shape == posterior.batch_shape == (3, 2)
    prior = to_mp(dict(enumerate((np.ones(d), 2.0, 9.0, v))))
    want, new = textbook("", prior, to_mp(x[:, 0]), to_mp(np.ones(3)), {})
    assert_allclose(value[1, 0], float(want), rtol=2e-6)
    assert_allclose(posterior.scale_matrix[1, 0], new[3].astype(float), atol=2e-6)
    t = stats.multivariate_t(np.ones(d), np.linalg.inv(v) * 1.5 / 5, 5)
    assert_allclose(model.log_predictive(x[:, :, None, None])[..., 1, 0], t.logpdf(x), rtol=2e-6)


def test_many_rows_of_large_counts_in_many_chunks():
    x = np.random.default_rng(0).poisson(1e6, 20_000).astype(np.float32)
    summary = functools.reduce(F.Summary.merge, map(F.Poisson.summarize, np.split(np.sort(x), 100)))
    model = pickle.loads(pickle.dumps(F.Conjugate(F.Poisson, F.Gamma(1, 1e-6))))
    exact = x.astype(float)
    # Bayes' rule at one rate, in float64.
    rate, posterior = exact.mean(), stats.gamma(1 + exact.sum(), scale=1 / (len(x) + 1e-6))
    want = stats.poisson.logpmf(exact, rate).sum() + stats.expon.logpdf(rate, scale=1e6)
    for data in (x, pickle.loads(pickle.dumps(summary))):
        assert_allclose(model.log_marginal_likelihood(data), want - posterior.logpdf(rate), 1e-6)


def test_traced_failure_is_nan_for_that_entry_alone():
    def run(alpha, x, w, n):
        model = F.Conjugate(F.Binomial, F.Beta(alpha, 1.0), total_count=n)
        return model.log_marginal_likelihood(x, w), model.posterior(x, w).beta

    alpha, n = np.array([1.0, -1, 1, 1, 1]), np.array([4, 4, 4, 4, 4.5])
    x, w = np.ones((5, 2)), np.ones((5, 2))
    x[2, 0], w[3, 1] = 5, -1
    for value in jax.jit(jax.vmap(run))(alpha, x, w, n):
        assert np.isnan(value).tolist() == [False, True, True, True, True]
    predict = jax.jit(lambda a, x: F.Conjugate(F.Poisson, F.Gamma(a, 1.0)).log_predictive(x))
    assert_allclose(
        predict(1.0, jnp.array([0, -1, 0.5, np.nan])), [-np.log(2), *[-np.inf] * 2, np.nan]
    )
    assert np.isnan(predict(-1.0, jnp.zeros(4))).all()


def test_bad_input_is_named():
    beta, coins = F.Beta(2, 3.5), F.Conjugate(F.Binomial(9, 0.0).family, F.Beta(2, 3.5))
    three = F.Conjugate(F.Categorical, F.Dirichlet([1, 1, 1]))
    plane = F.Conjugate(F.MultivariateNormal, F.NormalWishart([0, 0], 1, 3, 1e9 * np.eye(2)))
    summary = F.Binomial.summarize(SMALL, total_count=8)
    for error, message, call in [
        (TypeError, "Poisson with Gamma.*ConjugatePrior", lambda: F.Conjugate(F.Poisson, beta)),
        (TypeError, "`likelihood` must be a class", lambda: F.Conjugate(F.Poisson(1), beta)),
        (TypeError, "`prior` must be a member", lambda: F.Conjugate(F.Bernoulli, F.Beta)),
        (TypeError, "given `scale`", lambda: F.Conjugate(F.Binomial, beta, scale=1)),
        (TypeError, "NormalGamma", lambda: F.Conjugate(F.Normal, F.Normal(0, 1)).posterior(Z)),
        (TypeError, "needs `total", lambda: F.Conjugate(F.Binomial, beta).log_predictive(1)),
        (ValueError, "whole number", lambda: F.Conjugate(F.Binomial, beta, total_count=1.5)),
        (ValueError, "classes", lambda: F.Conjugate(F.Categorical([0, 0]).family, three.prior)),
        (ValueError, r"support.*x\[2\] is 10", lambda: coins.posterior(SMALL + 3)),
        (ValueError, "not be NaN", lambda: coins.log_predictive(np.nan)),
        (ValueError, "not be negative", lambda: coins.posterior(SMALL, -WEIGHTS)),
        (ValueError, r"shape \(6,\)", lambda: coins.posterior(SMALL, total_count=[9, 9])),
        (ValueError, "must broadcast", lambda: coins.log_predictive(SMALL, total_count=[9, 9])),
        (ValueError, "same as in the summary", lambda: coins.posterior(summary)),
        (TypeError, "Pass them to `summarize`", lambda: coins.posterior(summary, WEIGHTS)),
        (TypeError, "num_classes", lambda: three.posterior(F.Categorical.summarize(BITS))),
        (ValueError, "singular", lambda: plane.log_marginal_likelihood(np.float32([Z, Z]).T)),
        (ValueError, "not fit in float32", lambda: plane.log_predictive(np.float32([1e30, 0]))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert F.Conjugate(F.Binomial, beta).posterior(summary).beta == pytest.approx(3.5 + 48 - 18)
