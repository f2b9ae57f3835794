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


def sizes(strata, samples):
    rng = np.random.default_rng(0)
    found = [p_values(*draw(rng, strata)) for _ in range(samples)]
    return {name: float(np.mean([each[name] < 0.05 for each in found])) for name in found[0]}


def test_no_default_test_rejects_too_often():
    """The limit is three standard errors of the simulation above 5%."""
    found = sizes(15, 300)
    limit = 0.05 + 3 * (0.05 * 0.95 / 300) ** 0.5
    assert all(0 < size < limit for name, size in found.items() if "R's" not in name), found


if __name__ == "__main__":
    for count in (8, 30):
        print(f"{2 * count} clusters", sizes(count, 500))
