"""Every family against mpmath, on ordinary and hard members, and its draws against SciPy."""

import functools
import os

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from expfam_jax import families
from tests.families.registry import each, row, to_mp

pytestmark = pytest.mark.accuracy

SEED = int(os.environ.get("EXPFAM_TEST_SEED", 0))
ORDINARY, HARD, DRAWS = 4, 28, 4000
NAMES = "log_prob", "entropy", "kl"


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.slow)])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture(autouse=True)
def digits():
    with mp.workdps(120):
        yield


@functools.cache
def problem(entry):
    """Members and their neighbours, exact in float32."""
    rng = np.random.default_rng(SEED)
    ordinary, hard = entry.ordinary(rng, ORDINARY), entry.hard(rng, HARD)
    ours = {k: np.concatenate([ordinary[k], hard[k]]).astype(float) for k in ordinary}
    ours = {k: v.astype(np.float32).astype(float) for k, v in ours.items()}
    theirs, far = entry.neighbours(rng, ours), entry.hard(rng, HARD // 4)
    theirs = {k: np.array(v, float) for k, v in theirs.items()}
    for name in set(ours) - set(entry.known):
        theirs[name][-len(far[name]) :] = far[name]
    return ours, {k: v.astype(np.float32).astype(float) for k, v in theirs.items()}


def cast(arguments, dtype):
    return {name: value.astype(dtype) for name, value in arguments.items()}


@functools.cache
def draws(entry, dtype):
    d = entry.build(**cast(problem(entry)[0], dtype))
    x = np.asarray(d.sample(jax.random.key(SEED), (DRAWS,)))
    assert x.shape == (DRAWS, ORDINARY + HARD, *d.event_shape)
    assert x.dtype == dtype or x.dtype.kind == "i"
    return x.astype(float)


@functools.cache
def directions(entry):
    """Relative changes of each argument, which keep a symmetric matrix symmetric."""
    rng = np.random.default_rng(SEED + 1)

    def one(name, value):
        change = rng.normal(size=value.shape) * (name not in entry.known)
        return value * (change + change.mT if value.ndim == 3 else change)

    return [{k: one(k, v) for k, v in arguments.items()} for arguments in problem(entry)]


def exact(entry, i, x):
    """For member i, the three values, and their slopes along `directions`."""
    starts, moves = (
        [to_mp(row(a, i)) for a in pair] for pair in (problem(entry), directions(entry))
    )
    x, h = to_mp(x), mp.mpf(10) ** -30

    def at(t):
        p, q = ({k: a[k] + t * v[k] for k in a} for a, v in zip(starts, moves, strict=True))
        entropy = 0 if entry.make else entry.exact_entropy(p, x)
        return np.array([entry.exact_log_prob(p, x), entropy, entry.exact_kl(p, q)])

    up, down = at(h), at(-h)
    return np.array([(up + down) / 2, (up - down) / (2 * h)], float)


def worst(error, names, arguments):
    where = np.unravel_index(np.argmax(np.nan_to_num(error, nan=np.inf)), error.shape)
    return f"{names[where[1]]} is off by {error[where]:.1e} at {row(arguments, where[0])}"


@each()
def test_values_and_gradients(entry, dtype):
    ours, theirs = problem(entry)
    x = draws(entry, dtype)[0]

    def values(ours, theirs, x, weights):
        p, q = entry.build(**ours), entry.build(**theirs)
        entropy = jnp.zeros_like(weights[0]) if entry.make else p.entropy()
        results = jnp.stack([p.log_prob(x), entropy, families.kl(p, q)])
        return jnp.sum(jnp.where(weights > 0, results, 0)), results

    compiled = jax.jit(jax.vmap(jax.grad(values, (0, 1), has_aux=True), (0, 0, 0, None)))

    def run(ours, theirs, x, weights):
        found = compiled(
            cast(ours, dtype), cast(theirs, dtype), x.astype(dtype), weights.astype(dtype)
        )
        assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {dtype}
        return jax.tree.map(lambda leaf: np.asarray(leaf, float), found)

    want, want_slope = np.stack([exact(entry, i, point) for i, point in enumerate(x)], axis=1)
    size = np.maximum(abs(want), [1, 1, 1e-30])
    slope, bulk = np.zeros_like(want), np.zeros_like(want)
    for j, weights in enumerate(np.eye(3)):
        gradients, got = run(ours, theirs, x, weights)
        for gradient, direction in zip(gradients, directions(entry), strict=True):
            for name in set(ours) - set(entry.known):
                terms = (gradient[name] * direction[name]).reshape(len(x), -1)
                slope[:, j] += terms.sum(axis=1)
                bulk[:, j] += abs(terms).sum(axis=1)
    double = dtype == np.float64
    error = abs(got - want) / size
    assert error.max() <= (1e-11 if double else 3e-5), worst(error, NAMES, ours)
    assert got[:, 2].min() >= 0
    error = abs(slope - want_slope) / np.maximum(bulk, size)
    assert error.max() <= (1e-9 if double else 1e-3), "slope of " + worst(error, NAMES, ours)

    gradients, same = run(ours, ours, x, np.ones(3))
    assert not same[:, 2].any()
    assert all(
        np.isfinite(g[name]).all() for g in gradients for name in set(ours) - set(entry.known)
    )

    # A traced argument outside its domain spoils its own row and no other.
    name = next(iter(ours))
    bad = ours | {name: np.concatenate([np.nan * ours[name][:1], ours[name][1:]])}
    spoilt = run(bad, theirs, x, np.ones(3))[1]
    assert np.isnan(spoilt[0, [0, 2]]).all()
    assert np.array_equal(spoilt[1:], got[1:])

    if entry.outside is not None:
        gradients, got = run(ours, theirs, np.broadcast_to(entry.outside, x.shape), np.ones(3))
        assert np.all(got[:, 0] == -np.inf)
        assert all(
            np.isfinite(g[name]).all() for g in gradients for name in set(ours) - set(entry.known)
        )


@each()
def test_a_and_its_derivatives(entry, dtype):
    """At η as it is rounded. An error counts against what one rounding of η would change."""
    ours = problem(entry)[0]
    rows = [to_mp(row(ours, i)) for i in range(ORDINARY + HARD)]
    eta = np.array([entry.natural(**arguments) for arguments in rows], float).astype(dtype)

    @jax.jit
    def run(ours, eta):
        d = entry.build(**ours)
        f = d.family
        return d.natural, f.log_partition(eta), f.mean_parameters(eta), f.fisher(eta)

    natural, *got = (np.asarray(a, float) for a in run(cast(ours, dtype), eta))
    tolerance = 1e-11 if dtype == np.float64 else 1e-4
    assert np.all(
        abs(natural - eta) <= tolerance * np.maximum(abs(eta).max(1, keepdims=True), 1e-2)
    )
    rng, errors, h = np.random.default_rng(SEED), [], mp.mpf(10) ** -30
    for arguments, point, a, mu, fisher in zip(rows, eta.astype(float), *got, strict=True):
        spread = np.sqrt(np.diagonal(fisher))
        assert np.all(spread > 0), f"the Fisher matrix is {fisher} at η = {point}"
        v, known = rng.normal(size=len(point)) / spread, entry.known_of(arguments)
        down, here, up = (entry.along(to_mp(point), to_mp(v), known, t) for t in (-h, 0, h))
        want = np.array([here, (up - down) / (2 * h), (up - 2 * here + down) / h**2], float)
        scale = (
            max(abs(want[0]), abs(mu) @ abs(point), 1),
            abs(v) @ (abs(mu) + abs(fisher) @ abs(point)),
            abs(v) @ abs(fisher) @ abs(v),
        )
        errors.append(abs([a, v @ mu, v @ fisher @ v] - want) / scale)
    errors = np.array(errors)
    assert errors.max() <= tolerance, worst(errors, ("A", "its gradient", "its Hessian"), ours)


@each()
def test_draws_follow_the_distribution(entry, dtype):
    rng = np.random.default_rng(SEED)
    pooled = []
    for i in range(ORDINARY):
        x, arguments = draws(entry, dtype)[:, i], row(problem(entry)[0], i)
        if entry.uniforms:
            pooled.append(entry.uniforms(x, **arguments))
        else:
            r = entry.scipy(**arguments)
            pooled.append([r.cdf(x) - (rng.random(DRAWS) * r.pmf(x) if hasattr(r, "pmf") else 0)])
    for uniforms in np.array(pooled).swapaxes(0, 1):
        assert min(stats.kstest(u, "uniform").pvalue for u in (*uniforms, uniforms.ravel())) > 1e-5
    assert np.isfinite(draws(entry, dtype)).all()
