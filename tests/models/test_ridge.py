import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from expfam_jax import ConvergenceError, kernels, models
from expfam_jax._core.errors import Status
from expfam_jax.models._ridge import fit as _ridge
from expfam_jax.models._shared import gram_rows

RNG = np.random.default_rng(0)
X, NEW = RNG.standard_normal((200, 3)), RNG.standard_normal((30, 3))
Y = np.column_stack([np.sin(X[:, 0]), 1e3 * X[:, 1] ** 2, np.zeros(200)])
WEIGHTS = RNG.integers(0, 4, 200).astype(float)
ALPHA = np.array([0.1, 1.0, 1.0])
K = kernels.RBF(1.0)


def reference(alpha=ALPHA, lengthscale=1.0):
    model = KernelRidge(alpha, kernel="rbf", gamma=0.5 / lengthscale**2)
    return model.fit(X, Y, WEIGHTS).predict(NEW)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_weighted_outputs_match_scikit_learn(dtype, solver):
    options = {"alpha": ALPHA, "weights": WEIGHTS, "solver": solver, "rank": 40}
    fit = models.kernel_ridge(K, X.astype(dtype), Y, **options)
    predictions = fit.predict(NEW.astype(dtype))
    assert fit.ok and fit.solver == solver and predictions.dtype == dtype
    assert np.all(abs(predictions - reference()) <= 1e-4 * Y.std(axis=0))


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("alpha", [ALPHA, ALPHA[[1, 0, 2]], 0.5])
@pytest.mark.long
def test_a_traced_fit_is_the_eager_one(x64, solver, alpha):
    def coefficients(x, alpha):
        options = {"alpha": alpha, "weights": WEIGHTS, "solver": solver, "rank": 40, "tol": 1e-12}
        return models.kernel_ridge(K, x, Y + 1, **options).coefficients

    eager = coefficients(X, alpha)
    for traced in (jax.jit(coefficients)(X, alpha), jax.jit(lambda x: coefficients(x, alpha))(X)):
        assert np.all(abs(traced - eager) <= 1e-9 * abs(eager).max(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_the_gradient_matches_differences(x64, solver):
    def total(scale):
        options = {"alpha": ALPHA, "weights": WEIGHTS, "solver": solver, "tol": 1e-9, "rank": 40}
        return models.kernel_ridge(kernels.RBF(scale), X, Y, **options).predict(NEW).sum()

    slope = (reference(lengthscale=1 + 1e-5) - reference(lengthscale=1 - 1e-5)).sum() / 2e-5
    np.testing.assert_allclose(jax.jit(jax.grad(total))(1.0), slope, rtol=1e-6)


def test_running_out_of_steps_warns(x64, capsys):
    with pytest.warns(RuntimeWarning, match="did not converge in 1 steps"):
        fit = models.kernel_ridge(K, X, Y, solver="cg", rank=40, max_steps=1, progress=True)
    assert fit.status == Status.MAX_STEPS
    assert "step 1" in capsys.readouterr().err


def test_auto_turns_to_cholesky_when_steps_cost_more(x64, monkeypatch):
    monkeypatch.setattr(_ridge, "_DIRECT_POINTS", 100)
    fit = models.kernel_ridge(K, X, Y, rank=40)
    assert fit.ok and fit.solver == "cholesky"


@pytest.mark.parametrize("on_host", [True, False])
def test_a_singular_system_is_reported(x64, on_host, monkeypatch):
    monkeypatch.setattr(gram_rows, "is_on_host", lambda _: on_host)
    x, y = X[[0, 0, 1]], np.array([0.0, 2.0, 5.0])
    with pytest.warns(RuntimeWarning, match="singular"):
        fit = models.kernel_ridge(K, x, y, alpha=0)
    assert not fit.ok
    np.testing.assert_allclose(fit.predict(x), [1, 1, 5])
    traced = jax.jit(lambda: models.kernel_ridge(K, x, y, alpha=0))()
    assert traced.status == Status.STALLED and np.isnan(traced.coefficients).all()


@pytest.mark.long
def test_conjugate_gradients_refuse_an_indefinite_kernel():
    with pytest.raises(ConvergenceError, match="indefinite"):
        models.kernel_ridge(lambda a, b: -jnp.dot(a, b), X, Y[:, 1], solver="cg", rank=4)


@pytest.mark.parametrize(
    "bad",
    [{"alpha": -1}, {"alpha": [1, 2]}, {"weights": -WEIGHTS}, {"solver": "lu"}, {"rank": 0}],
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        models.kernel_ridge(K, X, Y, **bad)


def test_a_matrix_too_large_is_refused():
    x = np.zeros(2_000_000, np.float32)
    with pytest.raises(MemoryError, match='solver="cg"'):
        models.kernel_ridge(K, x, x, solver="cholesky")


def exact_ridge(x, y, alpha):
    return KernelRidge(alpha, kernel="rbf", gamma=0.5).fit(x.astype(float), y).predict


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("alpha", [1e-1, 1e-3, 1e-6])
def test_a_system_too_hard_for_float32_is_right_or_refused(alpha, solver):
    x, new = X[:, :1].astype(np.float32), NEW[:, :1].astype(np.float32)
    y = (Y[:, 0] + 0.3 * X[:, 2]).astype(np.float32)
    want = exact_ridge(x, y, alpha)(new)

    def fit(y):
        return models.kernel_ridge(K, x, y, alpha=alpha, solver=solver)

    eager, traced = fit(y), jax.jit(fit)(y)
    assert eager.ok and eager.predict(new).dtype == np.float32
    np.testing.assert_allclose(
        [eager.predict(new), jax.jit(eager.predict)(new)], [want] * 2, 0, 5e-4
    )
    if alpha > 0.01:
        np.testing.assert_allclose(jax.jit(type(eager).predict)(traced, new), want, atol=5e-4)
    else:
        assert not traced.ok
        assert traced.status == Status.MAX_STEPS or np.isnan(traced.coefficients).all()
        with pytest.raises(ValueError, match="jax_enable_x64"):
            jax.jit(type(eager).predict)(eager, new)


def test_an_intercept_is_solved_for_in_float64_too():
    x, y = X[:, :1], Y[:, 0] + 0.3 * X[:, 2] + 100
    found = models.kernel_ridge(K, x, y, alpha=1e-6, intercept=True).predict(NEW[:, :1])
    with jax.enable_x64(True):
        want = models.kernel_ridge(K, x, y, alpha=1e-6, intercept=True).predict(NEW[:, :1])
    np.testing.assert_allclose(found, want, atol=1e-3)


@pytest.mark.slow
def test_a_small_penalty_on_many_float32_rows_takes_few_steps():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((12_000, 4)).astype(np.float32)
    y = np.sin(x[:, 0]) + 0.1 * rng.standard_normal(len(x), np.float32)
    fit = models.kernel_ridge(kernels.RBF([1, 2, 8, 50]), x, y, alpha=0.002, solver="cg")
    assert fit.ok and fit.steps < 10
    np.testing.assert_allclose(y - fit.predict(x), 0.002 * fit.coefficients, atol=1e-3)
