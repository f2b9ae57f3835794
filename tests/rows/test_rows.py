"""Every kind of rows gives the sums that the dense matrix gives, for every objective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose
from scipy import sparse

from expfam_jax import families, maxent
from expfam_jax._glm.design import Ridge
from expfam_jax._glm.response import response_of
from expfam_jax._glm.terms import Cases, Likelihood
from expfam_jax._rows import passes, resident, sources, streamed
from expfam_jax._rows.objective import Coordinates, Objective, Terms
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.streamed import Streamed
from expfam_jax.maxent._dual.links import BoundedLink, Link

# More than one chunk, and no multiple of a block.
N, K = 70_001, 7
RNG = np.random.default_rng(0)
NUMBERS, A, B = RNG.normal(size=(N, 2)), RNG.integers(0, 2, N), RNG.integers(0, 3, N)
F = np.column_stack([np.eye(2)[A], NUMBERS[:, 0], np.eye(3)[B] * NUMBERS[:, 1:], NUMBERS[:, 1]])
PRIOR, Y = RNG.dirichlet(np.ones(N)), RNG.integers(0, 3, N)
SOURCES = {
    "rows": lambda: sources.Dense(F),
    "columns": lambda: sources.Dense(np.asfortranarray(F)),
    "sparse": lambda: sources.Sparse(sparse.csr_array(F)),
    "joined": lambda: sources.Joined(
        sources.Columns(list(NUMBERS.T), N),
        sources.Coded([sources.Factor(A, 2), sources.Factor(B, 3, NUMBERS[:, 1])]),
        np.isin(np.arange(K), [2, 6]),
    ),
}


@pytest.fixture
def threaded(monkeypatch):
    monkeypatch.setattr(streamed, "_THREADED", 0)


@pytest.fixture(params=["one chunk", "threaded"])
def either_way(request):
    if request.param == "threaded":
        request.getfixturevalue("threaded")


def objective_named(name):
    """A loss, its data, the shape of a row's scores, and the same function written out."""
    if name == "exponential":
        return Link(), (np.log(PRIOR), 0 * PRIOR), (), lambda s: jax.nn.logsumexp(s, b=PRIOR)
    if name == "bounded":

        def potential(s):
            clipped = jnp.clip(s, -0.3, 0.4)
            return PRIOR @ (jnp.exp(clipped) * (1 + s - clipped))

        return BoundedLink(-0.3, 0.4), (np.log(PRIOR), 0 * PRIOR), (), potential
    cases = Cases(Y.astype(float), PRIOR, None, {})
    if name == "poisson":
        loss = Likelihood(response_of(families.Poisson(1.0).family), np.eye(1), 1.0)
        return loss, cases, (), lambda s: PRIOR @ (jnp.exp(s) - Y * s)

    def cross_entropy(s):
        return -PRIOR @ jax.nn.log_softmax(jnp.pad(s, ((0, 0), (0, 1))))[np.arange(N), Y]

    response = response_of(families.Categorical(np.full(3, 1 / 3)).family)
    return Likelihood(response, np.eye(2), 1.0), cases, (2,), cross_entropy


@pytest.mark.parametrize("name", ["exponential", "bounded", "poisson", "categorical"])
def test_the_hessian_is_that_of_jax(name, x64, monkeypatch, either_way):
    monkeypatch.setattr(resident, "_WHOLE", 1000)
    loss, data, shape, written = objective_named(name)
    rng = np.random.default_rng(1)
    centre, basis, x = rng.random(K), rng.normal(size=(K, K)) / 3, rng.normal(size=(K + 1, *shape))
    x, z = x.ravel() / 5, np.column_stack([np.ones(N), (F - centre) @ basis])

    def whole(x, z):
        return written(z @ x.reshape(K + 1, *shape))

    def evaluate(rows, projected=False):
        coordinates, none = Coordinates(centre, basis, True), Ridge(np.zeros((x.size, x.size)))
        terms = Terms(loss, coordinates, none, None, shape)
        return Objective(rows, terms, data, projected)(x, True)[:3]

    expected = jax.jit(lambda *a: (*jax.value_and_grad(whole)(*a), jax.hessian(whole)(*a)))(x, z)
    found = {kind: evaluate(Streamed(source())) for kind, source in SOURCES.items()}
    found["projected"] = evaluate(Streamed(SOURCES["joined"]()), True)
    found["resident"] = jax.jit(lambda f: evaluate(Resident(f)))(F)
    for kind, parts in found.items():
        for ours, theirs in zip(parts, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12, err_msg=kind)


@pytest.mark.parametrize("kind", SOURCES)
def test_summaries_match_numpy(kind, either_way):
    source, v = SOURCES[kind](), np.arange(K) - 2.5
    assert_allclose(sources.as_array(source), F)
    assert_allclose(passes.total(source, PRIOR), PRIOR @ F, atol=1e-14)
    assert_allclose(passes.scores(source, F[0], v), (F - F[0]) @ v, atol=1e-13)
    assert_allclose(passes.spread(source), F.std(axis=0))
    assert_allclose(passes.extent(source), (F.min(axis=0), F.max(axis=0)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_are_read_in_place_at_any_alignment(dtype, either_way):
    """What lies beside the array is NaN, and must not get in."""
    for shift in range(17):
        memory = np.full(N * K + 40, np.nan, dtype)
        values = memory[shift + 1 :][: N * K].reshape(N, K)
        values[:] = F
        rows = Streamed(sources.Dense(values))
        assert_allclose(passes.total_of(rows, PRIOR), PRIOR @ values.astype(float), atol=1e-14)
        views = rows._kept[0][:2] if len(rows._kept) == 1 else rows._kept.values()
        assert all(np.shares_memory(view.flat, values) for view in views)


def test_an_error_in_a_worker_reaches_the_caller(threaded):
    class Failing:
        def __getitem__(self, rows):
            return np.ones(N)[rows] if not rows.start else 1 / 0

    with pytest.raises(ZeroDivisionError):
        passes.total(sources.Columns([Failing()], N), PRIOR)


def test_blas_keeps_its_threads_during_a_solve():
    before, during = threadpoolctl.threadpool_info(), []
    maxent.calibrate(
        F, PRIOR @ F, progress=lambda *_: during.append(threadpoolctl.threadpool_info())
    )
    assert during and all(seen[: len(before)] == before for seen in during)
