"""What holds for every family: SciPy's values, the forms from A, fitting, indexing and pickling."""

import functools
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax import families
from expfam_jax.families import Distribution
from tests.families.registry import each, row, to_mp

BATCH, ROWS = 3, 200


def ordinary(entry, dtype=float):
    arguments = entry.ordinary(np.random.default_rng(1), BATCH)
    return {name: np.asarray(value, dtype) for name, value in arguments.items()}


@functools.cache
def data(entry):
    return np.asarray(entry.build(**ordinary(entry)).sample(jax.random.key(0), ROWS), float)


@each()
@pytest.mark.slow
def test_agrees_with_scipy(entry, x64):
    arguments, x = ordinary(entry), data(entry)

    @jax.jit
    def run(d, x):
        moments = (
            {} if entry.make else {"mean": d.mean(), "var": d.variance(), "entropy": d.entropy()}
        )
        return d.log_prob(x), d.family.statistic(x), d.family.log_base(x), moments

    log_prob, phi, log_h, moments = jax.device_get(run(entry.build(**arguments), x))
    for i in range(BATCH):
        r, known = entry.scipy(**row(arguments, i)), entry.known_of(to_mp(row(arguments, i)))
        reference = r.logpmf if hasattr(r, "logpmf") else r.logpdf
        for n, point in enumerate(x[:8, i]):
            assert_allclose(log_prob[n, i], reference(point), rtol=1e-10, atol=1e-11)
            want = [*entry.statistic(to_mp(point), **known), entry.log_base(to_mp(point), **known)]
            assert_allclose(
                [*phi[n, i], log_h[n, i]], np.array(want, float), rtol=1e-11, atol=1e-12
            )
        for name, value in moments.items():
            if hasattr(r, name):
                want = getattr(r, name)
                assert_allclose(value[i], want() if callable(want) else want, rtol=1e-9, atol=1e-11)


@pytest.mark.slow
@each()
def test_fits_match_the_mean_of_the_statistic(entry, x64):
    """Whole or merged. Weights move that mean linearly, which fixes the fit's derivative too."""
    rng, x = np.random.default_rng(0), data(entry)
    weights = rng.exponential(size=ROWS) * (rng.random(ROWS) < 0.8)
    d = entry.build(**ordinary(entry))
    f, summarize = d.family, jax.jit(d.family.summarize)
    early, late = (weights * (np.arange(ROWS) // 60 == 0) * 3, weights * (np.arange(ROWS) >= 60))
    phi = np.asarray(f.statistic(x))
    direction = rng.normal(size=phi.shape[1:])

    @jax.jit
    def inspect(summary):
        result = summary.fit_with_errors()
        member, eta = result.member, result.member.natural
        mu = f.mean_parameters(eta)
        generic = Distribution._unit_errors(member)
        return result, generic, mu, eta, f.from_natural(f.natural_parameters(mu)).natural

    merged = summarize(x, early).merge(summarize(x, 0 * late)).merge(summarize(x, late))
    result, generic, mu, eta, again = inspect(merged)
    assert type(result.member) is type(d)
    assert np.all(result.ok)
    assert_allclose(mu, np.average(phi, axis=0, weights=early + late), rtol=1e-10, atol=1e-12)
    assert_allclose(again, eta, rtol=1e-9, atol=1e-10)
    assert generic.keys() == result.standard_errors.keys()
    # Fitted classes have log shares for logits, where `from_natural` sets the last one to zero.
    classes = isinstance(d, families.Categorical | families.Multinomial)
    for name, error in {}.items() if classes else generic.items():
        want = error / np.sqrt(np.sum(early + late))
        assert_allclose(result.standard_errors[name], want, rtol=1e-7, atol=1e-12)

    slope = jax.jit(jax.grad(lambda w: (f.fit(x, w).natural * direction).sum()))(early + late)
    fisher = np.asarray(f.fisher(eta))
    pull = np.linalg.solve(fisher, direction[..., None])[..., 0]
    want = np.einsum("nbk,bk->n", phi - mu, pull) / np.sum(early + late)
    assert_allclose(slope, want, atol=1e-8 * abs(want).max())


@each()
@pytest.mark.long
def test_check_moments_passes(entry):
    report = families.check_moments(entry.build(**ordinary(entry, np.float32)), jax.random.key(0))
    assert report.ok, report
    assert report.judged.any()


@pytest.mark.long
@each()
def test_no_float64_on_the_float32_path(entry, x64):
    def everything(d, x, key):
        f, eta = d.family, d.natural
        results = [d.log_prob(x), families.kl(d, d), f.fisher(eta), f.log_base(x), d.sample(key)]
        results += [f.natural_parameters(eta), f.from_natural(eta), f.fit_with_errors(x)]
        return results + ([] if entry.make else [d.mean(), d.variance(), d.entropy()])

    d = entry.build(**ordinary(entry, np.float32))
    jaxpr = jax.make_jaxpr(everything)(d, data(entry).astype(np.float32), jax.random.key(0))
    assert {a.dtype.name for a in jaxpr.out_avals} <= {"float32", "int32", "int64"}
    if not entry.make:  # in the general solver, optax's line search has float64 step sizes
        assert not [a for a in arrays_in(jaxpr.jaxpr) if a.dtype == np.float64 and not a.weak_type]


def arrays_in(jaxpr):
    for step in jaxpr.eqns:
        if step.primitive.name not in (
            "broadcast_in_dim",
            "select_n",
            "jit",
        ):  # of Python's constants
            yield from (v.aval for v in step.outvars if hasattr(v.aval, "dtype"))
        for inner in jax.tree.leaves(list(step.params.values())):
            inner = getattr(inner, "jaxpr", inner)
            if hasattr(inner, "eqns"):
                yield from arrays_in(inner)


@each(lambda entry: not entry.make)
def test_members_index_print_and_pickle(entry, x64):
    arguments = ordinary(entry)
    d = pickle.loads(pickle.dumps(entry.build(**arguments)))
    assert d.batch_shape == (BATCH,)
    assert d[None, 1:].batch_shape == (1, BATCH - 1)
    for name, value in arguments.items():
        assert np.array_equal(getattr(d[..., 2], name), value[2])
        assert f"{name}=" in repr(d)
    assert repr(pickle.loads(pickle.dumps(d.family))) == repr(d.family)
    with pytest.raises(IndexError, match="batch shape"):
        d[BATCH]
