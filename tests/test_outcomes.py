"""Every iterative fit has `ok`, `status` and `steps`, and takes `throw` and `progress`."""

import inspect
import pickle

import jax
import numpy as np
import pytest

from expfam_jax import ConvergenceError, InfeasibleError, Status, maxent, models

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X = RNG.normal(size=(120, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * RNG.normal(size=120)
LABELS = (Y > 0).astype(int)
TABLE = {"a": X[:, 0], "b": X[:, 1], "y": Y, "arm": LABELS}
SPINS = (X[:, :1] + RNG.normal(size=(120, 3)) > 0).astype(int)


def calibrate(target=0.4, **options):
    return maxent.calibrate(TABLE, {"a": target}, **options)


def balance(**options):
    return maxent.balance(TABLE, treatment="arm", covariates=["a", "b"], **options)


def balance_dose(**options):
    return maxent.balance_dose(TABLE, treatment="y", covariates=["b"], **options)


def network(degrees=(1, 2, 2, 3, 1.5, 2.5), **options):
    return maxent.network(degrees, **options)


def crf(**options):
    return models.crf(X, LABELS, **options)


def ising(spins=2 * SPINS - 1, **options):
    return models.ising(spins, method="pseudolikelihood", **options)


def potts(spins=SPINS, **options):
    return models.potts(spins, method="pseudolikelihood", **options)


# Each fit, and a figure of its result.
FITS = {
    calibrate: lambda fit: fit.weights,
    balance: lambda fit: fit.weights,
    balance_dose: lambda fit: fit.weights,
    network: lambda fit: fit.error,
    crf: lambda fit: fit.weights,
    ising: lambda fit: fit.member.fields,
    potts: lambda fit: fit.member.fields,
}
KEEP_ITERATE = {ising, potts}
each_fit = pytest.mark.parametrize("fit", FITS, ids=lambda fit: fit.__name__)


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
    assert not result.ok and result.status == caught.value.status == Status.MAX_STEPS
    assert np.max(result.steps) == caught.value.steps > 0 and repr(result)
    assert (np.isfinite if fit in KEEP_ITERATE else np.isnan)(FITS[fit](result)).all()
    with pytest.raises(ConvergenceError):
        fit(**short)
    with pytest.raises(ValueError, match="max_"):
        fit(**dict.fromkeys(short, -1), throw=False)


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (calibrate, {"target": 9.0}),
        (calibrate, {"ratio_bounds": (2, 3)}),
        (balance, {"ratio_bounds": (0.99, 1.01)}),
        (balance, {"ratio_bounds": (2, 3)}),
        (balance_dose, {"ratio_bounds": (2, 3)}),
        (network, {"degrees": [5, 1, 1]}),
        (network, {"other_side": [1, 1]}),
        (ising, {"spins": 2 * SPINS[:, [0, 0, 1]] - 1}),
        (potts, {"num_values": 3}),
    ],
)
def test_throw_decides_what_an_impossible_problem_gives(fit, options):
    with pytest.raises(InfeasibleError):
        fit(**options)
    result = fit(**options, throw=False)
    assert not result.ok and result.status == Status.INFEASIBLE
    assert np.isnan(FITS[fit](result)).all()


@pytest.mark.parametrize("fit", [calibrate, balance, balance_dose, network, crf])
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
