"""Every iterative fit has `ok`, `status` and `steps`, and takes `throw` and `progress`."""

import inspect
import pickle

import jax
import numpy as np
import pytest

from expfam_jax import ConvergenceError, InfeasibleError, Status, families, kernels, maxent, models
from tests.test_surface import exported

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X = RNG.normal(size=(120, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * RNG.normal(size=120)
LABELS = (Y > 0).astype(int)
K = kernels.RBF(1.0)
TABLE = {"a": X[:, 0], "b": X[:, 1], "y": Y, "arm": LABELS}
SPINS = (X[:, :1] + RNG.normal(size=(120, 3)) > 0).astype(int)


def calibrate(target=0.4, **options):
    return maxent.calibrate(TABLE, {"a": target}, **options)


def solve(target=0.4, **options):
    return maxent.solve(X[:, 0], target, **options)


def balance(**options):
    return maxent.balance(TABLE, treatment="arm", covariates=["a", "b"], **options)


def balance_dose(**options):
    return maxent.balance_dose(TABLE, treatment="y", covariates=["b"], **options)


def allocate(total=4.0, **options):
    zones = {"zone": [0, 1], "variable": ["a", "a"], "value": [total, 1.0]}
    areas = {"zone": [0, 1], "homes": [10, 20]}
    return maxent.allocate(TABLE, {"zone": zones}, areas=areas, size="homes", **options)


def network(degrees=(1, 2, 2, 3, 1.5, 2.5), **options):
    return maxent.network(degrees, **options)


def fit_table(rows=(1, 2), **options):
    return maxent.fit_table([[1, 2], [3, 1]], {0: rows, 1: [2, 1]}, **options)


def crf(**options):
    return models.crf(X, LABELS, **options)


def ising(spins=2 * SPINS - 1, **options):
    return models.ising(spins, method="pseudolikelihood", **options)


def potts(spins=SPINS, **options):
    return models.potts(spins, method="pseudolikelihood", **options)


def svm(**options):
    return models.svm(K, X, LABELS + (Y > 1), **options)


def svr(**options):
    return models.svr(K, X, Y, **options)


def perceptron(max_steps=1000, **options):
    return models.perceptron(kernels.RBF(0.3), X, LABELS, max_epochs=max_steps, **options)


def mixture(x=Y, **options):
    return models.mixture(families.Normal, x, 2, key=KEY, restarts=2, **options)


def hmm(x=Y, **options):
    return models.hmm(families.Normal, x, 2, init=families.Normal([-1, 1], 1), **options)


def gaussian_process(k=K, **options):
    return models.gaussian_process(k, X, Y, **options)


def kernel_ridge(k=K, **options):
    return models.kernel_ridge(k, X, Y, solver="cg", rank=4, **options)


def kernel_pca(k=K, **options):
    return models.kernel_pca(k, X, components=2, solver="lanczos", **options)


def kernel_family(k=K, max_steps=1024, **options):
    """It has no limit on steps, and falls short for lack of nodes."""
    return models.kernel_family(k, Y, key=KEY, rank=8, nodes=16 * max_steps, **options)


def glm(**options):
    return models.glm("bernoulli", X, LABELS, **options)


def glm_path(**options):
    return models.glm_path("bernoulli", X, LABELS, alphas=[0.001], **options)


# Each fit, and a figure of its result.
FITS = {
    solve: lambda fit: fit.weights,
    calibrate: lambda fit: fit.weights,
    balance: lambda fit: fit.weights,
    balance_dose: lambda fit: fit.weights,
    allocate: lambda fit: fit.weights(0) if fit.ok else np.nan,
    network: lambda fit: fit.error,
    fit_table: lambda fit: fit.table,
    crf: lambda fit: fit.weights,
    ising: lambda fit: fit.member.fields,
    potts: lambda fit: fit.member.fields,
    svm: lambda fit: fit.decision_function(X),
    svr: lambda fit: fit.predict(X),
    perceptron: lambda fit: fit.decision_function(X),
    mixture: lambda fit: fit.log_prob(Y),
    hmm: lambda fit: fit.log_prob(Y),
    gaussian_process: lambda fit: fit.predict(X),
    kernel_ridge: lambda fit: fit.predict(X),
    kernel_pca: lambda fit: fit.transform(X),
    kernel_family: lambda fit: fit.log_prob(Y),
    glm: lambda fit: fit.coefficients,
    glm_path: lambda fit: fit.coefficients,
}
WARN = {svm, svr, perceptron, mixture, hmm, gaussian_process, kernel_ridge, kernel_pca}
KEEP_ITERATE = WARN | {ising, potts}
each_fit = pytest.mark.parametrize("fit", FITS, ids=lambda fit: fit.__name__)


def test_every_function_with_a_step_limit_is_here_and_takes_both_options():
    functions = {f.__name__: f for f in exported().values() if inspect.isfunction(f)}
    taken = {name: set(inspect.signature(f).parameters) for name, f in functions.items()}
    limited = {name for name in taken if taken[name] & {"max_steps", "max_epochs"}}
    tested = {fit.__name__ for fit in FITS}
    assert limited <= tested
    assert [name for name in tested if not {"throw", "progress"} <= taken[name]] == []


@each_fit
def test_progress_follows_a_fit_that_succeeds(fit, capsys):
    heard = []
    result = fit(progress=lambda *report: heard.append(report), throw=True)
    assert result.ok and result.status == Status.OK and np.isfinite(FITS[fit](result)).all()
    assert not capsys.readouterr().err
    steps, errors = zip(*heard, strict=True)
    assert (np.diff([0, *steps]) > 0).all() and steps[-1] >= np.max(result.steps) > 0
    assert {*map(type, steps)} == {int} and {*map(type, errors)} == {float}

    fit(progress=True)
    assert f"step {steps[-1]:,}: error" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        fit(progress=lambda step, error: 1 / 0, throw=False)
    with pytest.raises(TypeError, match="`progress` must be True, False or a function"):
        fit(progress="yes", throw=False)


@each_fit
def test_throw_decides_what_too_few_steps_give(fit):
    short = {"max_steps": 1}
    with pytest.raises(ConvergenceError) as caught:
        fit(**short, throw=True)
    result = pickle.loads(pickle.dumps(fit(**short, throw=False)))
    status = Status.STALLED if fit is kernel_family else Status.MAX_STEPS
    assert not result.ok and result.status == caught.value.status == status
    assert np.max(result.steps) == caught.value.steps > 0 and repr(result)
    assert (np.isfinite if fit in KEEP_ITERATE else np.isnan)(FITS[fit](result)).all()
    with pytest.warns(RuntimeWarning) if fit in WARN else pytest.raises(ConvergenceError):
        np.testing.assert_array_equal(FITS[fit](fit(**short)), FITS[fit](result))
    with pytest.raises(ValueError, match=r"max_|nodes"):
        fit(**dict.fromkeys(short, -1), throw=False)


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (solve, {"target": 9.0}),
        (calibrate, {"target": 9.0}),
        (calibrate, {"ratio_bounds": (2, 3)}),
        (balance, {"ratio_bounds": (0.99, 1.01)}),
        (balance, {"ratio_bounds": (2, 3)}),
        (balance_dose, {"ratio_bounds": (2, 3)}),
        (allocate, {"total": 900.0}),
        (network, {"degrees": [5, 1, 1]}),
        (network, {"other_side": [1, 1]}),
        (fit_table, {"rows": [1, 1]}),
        (ising, {"spins": 2 * SPINS[:, [0, 0, 1]] - 1}),
        (potts, {"num_values": 3}),
        (mixture, {"x": np.ones(120), "prior": None}),
        (hmm, {"x": np.ones(120), "prior": None}),
    ],
)
def test_throw_decides_what_an_impossible_problem_gives(fit, options):
    with pytest.raises(InfeasibleError):
        fit(**options)
    result = fit(**options, throw=False)
    assert not result.ok and result.status == Status.INFEASIBLE
    assert np.isnan(FITS[fit](result)).all()


def indefinite(a, b):
    return 1 + ((a - b) ** 2).sum()


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (kernel_ridge, {}),
        (gaussian_process, {"noise": 0.1, "optimize": False}),
        (gaussian_process, {"noise": 0.1, "optimize": False, "solver": "cg"}),
    ],
)
def test_a_breakdown_leaves_no_iterate(fit, options):
    with pytest.raises(ConvergenceError, match="check_psd"):
        fit(indefinite, **options)
    result = fit(indefinite, **options, throw=False)
    assert result.status == Status.STALLED and np.isnan(FITS[fit](result)).all()
    if result.solver == "cholesky":
        assert np.isnan(result.variance(X)).all()
    elif fit is gaussian_process:
        with pytest.raises(ConvergenceError):
            result.variance(X)


def test_throw_returns_nothing_that_is_not_ok():
    with pytest.raises(ConvergenceError, match="indefinite"):
        kernel_pca(indefinite, throw=True)
    with pytest.raises(InfeasibleError, match="collapsed"):
        mixture(np.append(Y[1:], 50), throw=True, prior=None)


@pytest.mark.parametrize("fit", [mixture, kernel_ridge, kernel_family])
def test_a_traced_fit_reports_nothing_and_raises_nothing(fit):
    heard, options = [], {"max_steps": 1, "throw": True}
    given = Y if fit is mixture else K
    result = jax.jit(lambda a: fit(a, progress=lambda *r: heard.append(r), **options))(given)
    assert not result.ok and not heard


def test_work_of_a_known_length_reports_the_share_that_is_left():
    heard = []
    families.Normal.fit(Y, progress=lambda *report: heard.append(report))
    models.mmd(K, X, X + 1, key=KEY, permutations=128, progress=lambda *r: heard.append(r))
    assert heard == [(120, 0), (64, 0.5), (128, 0)]


@pytest.mark.parametrize("fit", [calibrate, balance, balance_dose, allocate, network, crf])
def test_nothing_follows_from_a_failed_fit(fit):
    result, arguments = fit(max_steps=1, throw=False), {"other": network(), "graph": np.eye(6)}
    arguments |= {"i": 0, "j": 1, "x": X, "y": LABELS, "key": KEY, "probability": 0.5}
    described = {"ok", "status", "steps", "arms", "estimand", "boundary", "kind", "edges", "shape"}
    for name in {n for n in dir(result) if n[0] != "_"} - described - {"labels", "feature_names"}:
        if callable(value := getattr(result, name)):
            parameters = inspect.signature(value).parameters.values()
            needed = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
            with pytest.raises(ConvergenceError, match=r"failed \(MAX_STEPS\)"):
                value(*(arguments.get(p.name, "y") for p in needed))
        else:
            assert np.isnan(list(value.values()) if isinstance(value, dict) else value).all(), name
