"""How often a test at 5% rejects a hypothesis that holds, in clustered and weighted samples."""

import numpy as np
import pytest

from expfam_jax import maxent, models

pytestmark = pytest.mark.slow


def draw(rng, strata):
    """Two clusters of 25 rows in each stratum. No column depends on another."""
    cluster = np.arange(50 * strata) // 25

    def clustered():
        return rng.normal(0, 0.5, 2 * strata)[cluster] + rng.normal(size=len(cluster))

    table = {"x": clustered(), "y": clustered() > 0, "pay": clustered(), "cluster": cluster}
    table["g"] = np.array(list("abcd"))[np.digitize(clustered(), [-0.7, 0, 0.7])]
    weights = rng.lognormal(0, 0.5, len(cluster))
    return table, maxent.survey(table, weights=weights, cluster=cluster, strata=cluster // 2)


def p_values(table, s):
    pay, halves = s.mean("pay", by="g"), s.replicates("brr", fay=0.5)
    fit = s.glm("bernoulli", "y", ["x", "g"])
    clustered = models.glm("bernoulli", table, "y", predictors=["x", "g"], cluster="cluster")
    return {
        "a difference": (pay["a"] - pay["d"]).p_value,
        "a mean, by half-samples": halves.mean("pay").p_value,
        "a mean, after trimming": s.trim(upper=2).mean("pay").p_value,
        "independence": s.test("g", "y").p_value,
        "a term": fit.test("g").p_value,
        "a term, with clusters alone": clustered.test("g").p_value,
        "nested fits": fit.compare(s.glm("bernoulli", "y", ["x"])).p_value,
        "R's difference": (pay["a"] - pay["d"]).table(method="wald")["p_value"][0],
        "R's test of a term": fit.test("g", method="wald").p_value,
    }


@pytest.mark.parametrize("strata", [8, 30])
def test_sizes(strata):
    rng = np.random.default_rng(0)
    found = [p_values(*draw(rng, strata)) for _ in range(500)]
    sizes = {name: float(np.mean([each[name] < 0.05 for each in found])) for name in found[0]}
    print(sizes)
    assert all(0.01 < size < 0.08 for name, size in sizes.items() if "R's" not in name), sizes
