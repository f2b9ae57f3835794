"""How often the default 95% interval holds the truth, on designs that are hard for it."""

import numpy as np
import pandas as pd
import pytest

from examples import lalonde
from expfam_jax import maxent
from tests import shared

pytestmark = pytest.mark.slow


def require_coverage(draw, truth, samples=1000):
    rng = np.random.default_rng(0)
    lower, upper = np.array([draw(rng).interval() for _ in range(samples)]).T
    covered = np.mean((lower <= truth) & (truth <= upper))
    print(f"covers {covered:.3f}")
    assert 0.92 <= covered < 0.995


def clustered(rng, cluster):
    return rng.normal(0, 0.5, cluster.max() + 1)[cluster] + rng.normal(size=len(cluster))


@pytest.mark.parametrize("sizes", [[30] * 4, [30] * 6, [5, 10, 10, 20, 40, 100]])
def test_a_mean_of_few_clusters(sizes):
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    c = maxent.calibrate(np.random.default_rng(1).normal(size=len(cluster)), 0.0)
    require_coverage(lambda rng: c.mean(clustered(rng, cluster), cluster=cluster), 0)


def test_a_rare_share():
    g = np.random.default_rng(1).choice(3, 500, p=[0.6, 0.3, 0.1])
    c = maxent.calibrate({"g": g}, {"g": {0: 0.3, 1: 0.4, 2: 0.3}})
    require_coverage(lambda rng: c.mean(rng.random(500) < 0.02), 0.02)


@pytest.mark.parametrize("count", [10, 20])
def test_treatment_of_whole_clusters(count):
    cluster, rng = np.arange(30 * count) // 30, np.random.default_rng(1)
    table = {"arm": cluster % 2, "x": clustered(rng, cluster)}
    b = maxent.balance(table, treatment="arm", covariates=["x"])
    require_coverage(lambda rng: b.effect(clustered(rng, cluster), cluster=cluster), 0)


def test_few_rows_carry_an_arm():
    nsw, psid = (pd.read_csv(shared.path(f"data/lalonde_{n}.csv")) for n in ("nsw", "psid1"))
    men = pd.concat([nsw[nsw["treat"] == 1], psid[psid["treat"] == 0]], ignore_index=True)
    b = maxent.balance(men, treatment="treat", covariates=lalonde.COVARIATES, moments=2)
    require_coverage(lambda rng: b.effect(rng.normal(size=len(men))), 0)


def test_covariates_left_unbalanced():
    def draw(rng):
        x = rng.normal(size=(3, 1000))
        arm = rng.random(1000) < 1 / (1 + np.exp(-x.sum(axis=0) / 2))
        table = dict(zip("abc", x, strict=True))
        b = maxent.balance(table, treatment=arm, covariates=list(table), within=0.1)
        return b.effect(x.sum(axis=0) + rng.normal(size=1000))

    require_coverage(draw, 0, samples=400)
