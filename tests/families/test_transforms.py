"""Every family under jit, vmap and grad, in both precisions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import families
from tests.families.registry import BATCH, each


def exact_gradients(entry, arguments, other, x):
    """Of log p(x) + KL(p ‖ q) + H(p), by central differences on SciPy's densities."""

    def objective(i, values):
        p, q = entry.scipy(*values), entry.scipy(*(a[i] for a in other))
        if entry.discrete:
            grid = np.arange(p.ppf(1 - 1e-15) + 1)
            cross = -np.sum(p.pmf(grid) * q.logpmf(grid))
            return p.logpmf(x[i]) + cross
        t = np.linspace(-8, 8, 401)  # E f(x) over normal scores, where the integrand is smooth
        grid = np.where(t < 0, p.ppf(stats.norm.cdf(t)), p.isf(stats.norm.sf(t)))
        cross = -np.trapezoid(stats.norm.pdf(t) * q.logpdf(grid), t)
        return p.logpdf(x[i]) + cross - (0 if entry.catalogued else p.entropy())

    gradients = [np.zeros_like(a) for a in arguments]
    for n, gradient in enumerate(gradients):
        for i, *rest in np.ndindex(gradient.shape):
            ends = []
            for step in (1e-5, -1e-5):
                moved = [a.copy() for a in arguments]
                moved[n][i, *rest] += step
                ends.append(objective(i, [a[i] for a in moved]))
            gradient[i, *rest] = (ends[0] - ends[1]) / 2e-5
    return gradients


@each(quick=True)
def test_jit_of_vmap_of_grad(entry, dtype):
    arguments, other = entry.draw_arguments(3), entry.draw_arguments(4)
    x = np.array(entry.points, float)

    def objective(arguments, q, x):
        p = entry.build(*arguments)
        return p.log_prob(x) + families.kl(p, q) + (p.entropy() if entry.catalogued else 0)

    chex.clear_trace_counter()
    run = jax.jit(jax.vmap(jax.value_and_grad(chex.assert_max_traces(objective, n=1))))
    q, cast = entry.member(dtype, 4), [a.astype(dtype) for a in arguments]
    value, gradients = run(cast, q, x.astype(dtype))
    assert value.dtype == dtype
    tolerance = 1e-6 if dtype == np.float64 else 1e-4
    for got, want in zip(gradients, exact_gradients(entry, arguments, other, x), strict=True):
        assert_allclose(got, want, rtol=tolerance, atol=tolerance)

    # A traced argument outside its domain spoils its own row and no other.
    cast[0] = cast[0].copy()
    cast[0][0] = np.nan
    spoilt, _ = run(cast, q, x.astype(dtype))
    assert np.isnan(spoilt[0])
    assert np.array_equal(spoilt[1:], value[1:])

    if entry.outside is not None:
        value, gradients = run(
            [a.astype(dtype) for a in arguments], q, np.full_like(value, entry.outside)
        )
        assert np.all(value == -np.inf)
        chex.assert_tree_all_finite(gradients)


@each()
def test_fit_under_jit_vmap_and_grad(entry):
    """Weights move the mean of φ linearly, which fixes the derivative of the fit exactly."""
    rng = np.random.default_rng(0)
    references = entry.references(entry.draw_arguments())
    x = np.stack([r.rvs(size=200, random_state=rng) for r in references]).astype(np.float32)
    weights = rng.uniform(0.5, 1.5, 200).astype(np.float32)
    f = entry.member(np.float32).family

    def run(x):
        def fitted_mean(weights):
            return f.mean_parameters(f.fit(x, weights).natural)

        return jax.jacrev(fitted_mean)(weights), f.statistic(x)

    jacobian, phi = map(np.asarray, jax.jit(jax.vmap(run))(x))
    centred = phi - np.average(phi, axis=1, weights=weights)[:, None]
    want = centred.swapaxes(1, 2) / weights.sum()
    assert_allclose(jacobian, want, atol=2e-4 * abs(want).max())


@each()
def test_float32_stays_float32_with_x64_on(entry, x64):
    def everything(d, x, key):
        f, eta = d.family, d.natural
        mu = f.mean_parameters(eta)
        results = [d.log_prob(x), families.kl(d, d), f.log_partition(eta), f.fisher(eta), mu]
        results += [f.statistic(x), f.log_base(x), f.natural_parameters(mu), f.from_natural(eta)]
        results += [f.fit(x), d.sample(key, 2), d.estimate_entropy(key)]
        results += [families.check_moments(d, key)]
        return results + ([d.mean(), d.variance(), d.entropy()] if entry.catalogued else [])

    x = jnp.asarray(entry.points, np.float32)
    jaxpr = jax.make_jaxpr(everything)(entry.member(np.float32), x, jax.random.key(0))
    assert {a.dtype.name for a in jaxpr.out_avals} <= {"float32", "bool", "int64"}
    assert jaxpr.out_avals[0].shape == (BATCH,)
