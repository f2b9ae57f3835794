"""Overlap weights, missing outcomes and hidden confounders. All of them run eagerly."""

import functools

import numpy as np

from expfam_jax import maxent
from tests.laws.call import Call, first_column

RNG, N = np.random.default_rng(0), 72
STUDY = {
    "x": RNG.normal(size=N),
    "g": RNG.choice(["a", "b"], N),
    "t": RNG.integers(0, 2, N),
    "w": RNG.uniform(1, 3, N),
}
STUDY["y"] = STUDY["x"] + 2 * STUDY["t"] + RNG.normal(size=N)
Eager = functools.partial(
    Call, traced=False, pytree=False, tolerance=1e-8, rows=tuple(STUDY), weights="w", rescales=True
)
SENSITIVITY = "maxent.Sensitivity"


def balance(x, g, t, w, estimand="ato"):
    data = {"x": x, "g": g}
    return maxent.balance(data, treatment=t, covariates=["x", "g"], prior=w, estimand=estimand)


def omitting(b, y):
    return b.effect(y + np.where(y > 3, np.nan, 0), missing="omit")


CALLS = [
    Eager(
        "maxent.balance with overlap weights",
        balance,
        STUDY,
        of="maxent.Balance",
        uses={
            "weights": lambda b: b.weights,
            "weigh": lambda b, x, g, t, w: b.weigh({"x": x, "g": g}, treatment=t, prior=w),
            "means": lambda b, y: b.means(y).estimate,
            "effect": lambda b, y: omitting(b, y).estimate,
            "effect interval": lambda b, y: omitting(b, y).interval(),
        },
        units=first_column("x"),
        per_row=("weights", "weigh"),
        repeats=True,
        exempt={"repeats": ("effect interval",)},
    ),
    Eager(
        "maxent.Balance.sensitivity",
        lambda x, g, t, w, y: balance(x, g, t, w, "att").sensitivity(y),
        STUDY | {"y": 1.0 * (STUDY["y"] > 1)},
        of=SENSITIVITY,
        covers=(SENSITIVITY,),
        uses={
            "robustness_value": lambda s: (s.robustness_value, s.interval_robustness_value),
            "e_value": lambda s: (s.e_value, s.interval_e_value),
            "benchmarks": lambda s: s.benchmarks["adjusted"],
            "adjusted": lambda s: s.adjusted(r2_treatment=0.1, r2_outcome=0.2),
        },
        units=first_column("x"),
    ),
]
