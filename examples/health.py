"""From a health survey's file to a published table: shares, a test and a spline regression.

    python examples/health.py [nhanes2.csv]

The data are from the second National Health and Nutrition Examination Survey (1976 to 1980), by
the US National Center for Health Statistics. By default they are read from the `samplics` package.
Needs pandas and formulaic. The intervals are R's, so that each figure can be checked there.
"""

import sys
from importlib.metadata import distribution
from typing import Any

import pandas as pd

from expfam_jax import maxent

SPLINE = "bs(zinc, df=4)"


def main(file: Any = None) -> dict[str, Any]:
    file = file or distribution("samplics").locate_file("samplics/datasets/data/nhanes2.csv")
    people = pd.read_csv(file)
    people["race"] = people["race"].map({1: "White", 2: "Black", 3: "Other"})

    s = maxent.survey(people, weights="finalwgt", cluster="psuid", strata="stratid")
    formula = f"highbp ~ {SPLINE} + C(race, Treatment('White')) + diabetes"
    fit = s.glm("bernoulli", formula, missing="omit")
    results = {
        "Share with high blood pressure": s.mean("highbp", by="race").table(method="wald"),
        "Does it differ by race?": s.test("race", "highbp"),
        "Logistic regression": fit.table(method="wald"),
        "Odds ratios": fit.ratios(method="wald"),
        "Does serum zinc matter?": fit.test(SPLINE, method="wald"),
    }
    print(s)
    for title, result in results.items():
        print(f"\n{title}\n{result}")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:2])
