"""No two pandas arguments are paired by position against their indexes."""

import numpy as np
import pandas as pd
import pytest

from expfam_jax import maxent

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": RNG.normal(size=40), "w": RNG.uniform(1, 3, 40), "t": np.arange(40) % 2},
    index=np.arange(100, 140),
)
X, W, T = FRAME["x"], FRAME["w"], FRAME["t"]
BARE = {"x": X.to_numpy(), "z": RNG.normal(size=40)}
ENDS = pd.Series({"a": -0.1, "b": 0.1})


def bare(**options):
    return maxent.calibrate(BARE, {"x": 0.0}, **options)


def balanced(**options):
    return maxent.balance(BARE, covariates=["x"], **{"treatment": T.to_numpy()} | options)


CALLS = {
    "solve": lambda s: maxent.solve(X, 0.0, prior=s(W)),
    "soft": lambda s: maxent.solve(FRAME[["x"]], maxent.Soft(0.0, 1.0), prior=s(W)),
    "family": lambda s: maxent.family(X, prior=s(W)),
    "sample": lambda s: maxent.solve(X, maxent.Sample(X, weights=s(W))),
    "density": lambda s: maxent.density(1, maxent.Sample(X, weights=s(W)), support=(-9, 9)),
    "ends": lambda s: maxent.calibrate(np.c_[X, W - 2], maxent.Interval(ENDS, s(ENDS + 1))),
    "calibrate": lambda s: maxent.calibrate(X, 0.0, prior=s(W)),
    "household": lambda s: bare(prior=W, household=s(T + X.index // 2 * 2)),
    "outcome": lambda s: maxent.calibrate(X, 0.0).mean(s(W)),
    "outcome and prior": lambda s: bare(prior=W).total(s(X)),
    "by": lambda s: bare().mean(W, by=s(T)),
    "where": lambda s: bare().quantile(W, 0.5, where=s(T == 1)),
    "ratio": lambda s: bare().ratio(X, s(W)),
    "strata": lambda s: bare().mean(W, strata=s(T)),
    "stages": lambda s: bare().mean("z", cluster=[T, s(W)]),
    "replicates": lambda s: bare().replicates("jackknife", strata=T).mean(s(W)),
    "new rows": lambda s: maxent.calibrate(X, 0.0, prior=W).weigh(X, prior=s(W)),
    "balance": lambda s: balanced(treatment=T, prior=s(W)),
    "effect": lambda s: balanced(treatment=T).effect(s(W)),
    "effect's clusters": lambda s: balanced().effect(W, cluster=s(X)),
    "new arms": lambda s: balanced(prior=W).weigh(BARE, treatment=T, prior=s(W)),
    "curve": lambda s: maxent.balance_dose(BARE, treatment=W, covariates=["x"]).curve(s(X)),
    "network": lambda s: maxent.network([1, 1, 1]).probability(T, s(1 - T)),
}


@pytest.mark.parametrize("call", CALLS)
def test_another_order_is_refused(call):
    CALLS[call](lambda series: series)
    with pytest.raises(ValueError, match="in another order"):
        CALLS[call](lambda series: series[::-1])


def test_row_labels_are_no_column_names():
    weights = maxent.solve(X, maxent.Sample(X[:20])).weights
    assert np.asarray(weights) @ X == pytest.approx(X[:20].mean(), abs=1e-6)


def test_a_table_may_be_renumbered_later():
    frame = FRAME.set_axis(RNG.permutation(40))
    c = maxent.calibrate(frame, {"x": 0.0}, prior=frame["w"])
    frame.index = np.arange(40)
    assert c.mean(frame["t"]).estimate == c.mean("t").estimate
