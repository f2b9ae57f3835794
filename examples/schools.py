"""A whole survey study: California's schools, from CSV files to a table of estimates.

    python examples/schools.py apiclus1.csv apipop.csv

The sample is every school in 15 of the 757 districts. It is calibrated to the population's types
of school and its scores of 1999. The data are the California Department of Education's Academic
Performance Index, as `data(api)` in R's survey package has them. Needs pandas.
"""

import sys
from pathlib import Path

import pandas as pd

from expfam_jax import maxent


def main(sample: str | Path, population: str | Path) -> pd.DataFrame:
    schools, everyone = pd.read_csv(sample), pd.read_csv(population)
    targets = {"stype": everyone["stype"].value_counts(), "api99": everyone["api99"].mean()}
    c = maxent.calibrate(schools, targets, prior="pw")
    design = {"cluster": "dnum", "fpc": "fpc"}

    by_type = c.mean("api00", by="stype", **design)
    estimates = {
        "mean score": c.mean("api00", **design),
        "total enrolment": c.total("enroll", **design),
        "median score": c.quantile("api00", 0.5, **design),
        "score over that of 1999": c.ratio("api00", "api99", **design),
        "share with awards": c.proportions("awards", **design),
        "mean score by type": by_type,
        "elementary less high": by_type["E"] - by_type["H"],
        "regression of the score": c.glm("normal", "api00", ["ell", "meals"], **design),
        "mean score, by jackknife": c.replicates("jackknife", **design).mean("api00"),
    }
    frames = [
        estimate.to_frame()
        .rename(columns=dict.fromkeys(["awards", "stype", "term"], "of"))
        .assign(statistic=name)
        for name, estimate in estimates.items()
    ]
    columns = ["statistic", "of", "estimate", "standard_error", "lower", "upper"]
    table = pd.concat(frames, ignore_index=True)[columns].fillna({"of": ""})
    print(table.to_string(index=False, float_format="{:.6g}".format))
    return table


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
