"""What the registry leaves out for the families of trials: `probs`, sure outcomes, huge counts."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from expfam_jax import InfeasibleError
from expfam_jax.families import Bernoulli, Binomial, Categorical, Geometric, Multinomial, kl
from tests.families.entries.discrete import log_coefficient, multinomial_entropy
from tests.families.registry import to_mp

INF, KEY = np.inf, jax.random.key(0)


def assert_close(got, want, dtype):
    assert_allclose(got, np.array(want, float), rtol=1e-12 if dtype == np.float64 else 1e-5)


def exact_kl(p, q):
    p, q = p / sum(p), q / sum(q)
    return sum(a * mp.log(a / b) for a, b in zip(p, q, strict=True))


def test_one_probability_keeps_its_digits():
    p = np.array([1e-30, 1e-6, 0.3, 0.49999997, 1 - 1e-6, 1e-20], np.float32)
    r = np.array([1.001e-30, 3e-6, 0.3000001, 0.5000001, 1 - 2e-6, 0.9], np.float32)
    n, x = np.array([[5, 1e8, 1e8, 7, 1e7, 3], [1, 90, 30012000, 0, 1e7 - 12, 3]], np.float32)

    @jax.jit
    def run(p, r):
        (a, b), (c, d) = ([cls(probs=v) for v in (p, r)] for cls in (Bernoulli, Geometric))
        counts = Binomial(n, probs=p).log_prob(x)
        return jnp.stack(
            [a.logits, a.log_prob(0), a.entropy(), kl(a, b), c.entropy(), kl(c, d), counts], axis=1
        )

    def exact(p, r, n, x):
        entropy = -p * mp.log(p) - (1 - p) * mp.log1p(-p)
        gap = exact_kl(np.array([p, 1 - p]), np.array([r, 1 - r]))
        counts = log_coefficient([x, n - x], n) + x * mp.log(p) + (n - x) * mp.log1p(-p)
        return mp.log(p / (1 - p)), mp.log1p(-p), entropy, gap, entropy / p, gap / p, counts

    with mp.workdps(80):
        assert_close(run(p, r), list(map(exact, *map(to_mp, (p, r, n, x)))), np.float32)


@pytest.mark.quick
def test_class_probabilities_are_shares_of_their_sum():
    """x is a constant of the compiled function, whose entries XLA must not scramble."""
    p = np.array([[0.2, 0.3, 0.50005], [1, 1e-12, 1e-20]], np.float32)
    q = np.array([[0.200001, 0.3, 0.5], [1, 2e-12, 1e-9]], np.float32)
    x = np.array([[2e7, 3e7 + 8e3, 5e7 - 8e3], [1e8, 0, 0]], np.float32)

    @jax.jit
    def run(p, q):
        a, many = Categorical(probs=p), Multinomial(1e8, probs=p)
        values = a.log_prob(0), a.entropy(), kl(a, Categorical(probs=q)), many.log_prob(x)
        return jnp.stack(values, axis=1)

    def exact(p, q, x):
        logs = [mp.log(v / sum(p)) for v in p]
        counts = log_coefficient(x, sum(x)) + mp.fdot(x, logs)
        return logs[0], -mp.fdot(p, logs) / sum(p), exact_kl(p, q), counts

    with mp.workdps(80):
        assert_close(run(p, q), list(map(exact, *map(to_mp, (p, q, x)))), np.float32)


def test_sure_outcomes():
    @jax.jit
    def run(p):
        one, many, wait = Bernoulli(probs=p), Binomial(4, probs=p), Geometric(probs=p[1])
        x = jnp.array([[0], [1]])
        return {
            "logits": one.logits,
            "masses": [one.log_prob(x), many.log_prob(4 * x), jnp.diag(wait.log_prob(x[:, 0]))],
            "zeros": [
                one.entropy(),
                one.variance(),
                kl(many, many),
                wait.entropy(),
                kl(wait, wait),
            ],
            "draws": [one.sample(KEY, 99) - p, wait.sample(KEY, 99)],
            "to fair": [kl(one, Bernoulli(0.0)), kl(many, Binomial(4, probs=0.5)) / 4],
            "from fair": [kl(Bernoulli(0.0), one), kl(Bernoulli(probs=0.5), one)],
            "slope": jax.grad(lambda p: Binomial(4, probs=p).log_prob(4 * x[:, 0]).sum())(p),
        }

    got = run(np.array([0, 1], np.float32))
    assert_array_equal(got["logits"], [-INF, INF])
    assert_array_equal(got["masses"], [[[0, -INF], [-INF, 0]]] * 2 + [[[0, 0], [0, -INF]]])
    assert not any(np.any(value) for value in got["zeros"] + got["draws"])
    assert_allclose(got["to fair"], np.log(2), rtol=1e-6)
    assert_array_equal(got["from fair"], INF)
    assert_allclose(got["slope"], [-4, 4], rtol=1e-6)


def test_a_class_ruled_out_changes_nothing():
    def results(logits):
        d = Multinomial(jnp.array([6, 0]), logits)
        values = jnp.stack([*d.entropy(), *d.log_prob([[2, 4, 0], [0, 0, 0]])])
        return values.sum(), (values, d.log_prob([2, 3, 1]))

    logits = np.array([0, 0, -INF], np.float32)
    slope, (values, impossible) = jax.jit(jax.grad(results, has_aux=True))(logits)
    fair = stats.binom(6, 0.5)
    assert_allclose(values, [fair.entropy(), 0, fair.logpmf(2), 0], rtol=2e-6)
    assert_allclose(slope, [-1, 1, 0], atol=1e-5)
    assert_array_equal(impossible, -INF)


def test_binomial_entropy_on_both_sides_of_its_switch(dtype):
    switch = 32 if dtype == np.float64 else 10
    n = np.repeat([2 * switch + 1, 300, 1e8], 2)
    logits = special.logit(switch * np.tile([0.999, 1.001], 3) / n).astype(dtype)
    want = [multinomial_entropy(m, [v, 0]) for m, v in zip(to_mp(n), to_mp(logits), strict=True)]
    assert_close(Binomial(n.astype(dtype), logits).entropy(), want, dtype)


def test_geometric_where_its_probability_underflows():
    def results(logits):
        return jnp.stack([Geometric(logits).entropy(), kl(Geometric(logits), Geometric(-199.0))])

    run = jax.jit(jax.vmap(lambda t: (results(t), jax.jacrev(results)(t))))
    values, slopes = run(np.array([-200, 30], np.float32))
    assert_allclose(values[0], [201, np.e - 2], rtol=1e-6)
    assert_allclose(slopes[0], [-1, 1 - np.e], rtol=1e-5)
    assert_allclose(slopes[1, 0], -30 * np.exp(-30), rtol=1e-5)


def test_float32_draws_keep_rare_classes_beside_a_huge_count():
    p = np.array([2e-8, 0.7, 0, 0.3, 3e-8], np.float32)
    d = Multinomial(1e8, probs=p)
    x = np.asarray(d.sample(KEY, 5000))
    assert np.isfinite(d.log_prob(x)).all()
    assert not x[:, 2].any()
    rng = np.random.default_rng(0)
    for i in (0, 1, 3, 4):
        r, counts = stats.binom(10**8, p[i] / p.astype(float).sum()), x[:, i].astype(float)
        if r.mean() < 10:
            uniforms = r.cdf(counts) - rng.random(len(x)) * r.pmf(counts)
        else:  # normal to 1e-4, and SciPy's binomial cdf is slow there
            uniforms = stats.norm.cdf(counts, r.mean(), r.std())
        assert stats.kstest(uniforms, "uniform").pvalue > 1e-4


def test_errors_of_fitted_log_shares():
    result = Multinomial.fit_with_errors([[3, 7, 0], [1, 9, 0]], total_count=10)
    assert_allclose(result.member.probs, [0.2, 0.8, 0], rtol=1e-6)
    want = [np.sqrt(0.8 / 4), np.sqrt(0.2 / 16), INF]
    assert_allclose(result.standard_errors["logits"], want, rtol=1e-6)


def test_equal_counts_have_a_maximum_unless_at_an_end():
    x = np.array([[3, 0, 10]] * 2)
    result = Binomial.fit_with_errors(x, total_count=10)
    assert_array_equal(result.ok, [True, False, False])
    assert_allclose(result.member.probs[0], 0.3, rtol=1e-6)
    with pytest.raises(InfeasibleError, match="no maximum"):
        Geometric.fit([0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (Bernoulli, TypeError, "exactly one of `logits` and `probs`, but got neither"),
        (lambda: Binomial(3, 0.0, probs=0.5), TypeError, "but got both"),
        (lambda: Bernoulli(probs=[0.5, 1.5]), ValueError, r"probs\[1\] is 1.5"),
        (lambda: Geometric(probs=0), ValueError, r"lie in \(0, 1\]"),
        (lambda: Binomial(2.5, 0.0), ValueError, "`total_count` must be a whole number"),
        (lambda: Categorical(probs=[2, 3]), ValueError, "sum to 1"),
        (lambda: Multinomial(3, probs=[1.0]), ValueError, "`probs` must have at least two"),
        (lambda: Categorical.fit([0, 1], classes=2), TypeError, "`num_classes=`, not `classes`"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.quick
@pytest.mark.parametrize("classes", [3, 17])
def test_batches_of_few_and_of_many_classes(classes):
    """Newer versions of JAX write a short sum out, and reduce a long one."""
    logits = np.random.default_rng(0).normal(size=(2, 5, classes)).astype("f")
    p, q = special.softmax(logits.astype(float), axis=-1)

    @jax.jit
    def values(a, b):
        ours = Categorical(a)
        return ours.log_prob(1), ours.entropy(), kl(ours, Categorical(b))

    expected = np.array([np.log(p[:, 1]), stats.entropy(p, axis=1), stats.entropy(p, q, axis=1)])
    logits[0, 3], logits[0, 4, -1], expected[:, 3:] = -np.inf, np.nan, np.nan
    assert_allclose(values(*logits), expected, rtol=1e-5)
