import warnings

import numpy as np
import pandas as pd
from scipy import stats

from expfam_jax import maxent, models
from tests.laws.call import Call, first_column

RNG = np.random.default_rng(0)
X, NEW, W = RNG.normal(size=(24, 2)), RNG.normal(size=(3, 2)), RNG.uniform(1, 2, 24)
SIZES, COUNTS = RNG.gamma(9, np.exp(X[:, 0] / 3) / 9), RNG.poisson(3 * W)
GROUPS = np.arange(24) % 8
TABLE = pd.DataFrame({"u": X[:, 0], "band": np.resize(list("abc"), 24), "y": COUNTS})
ROWS = {"rows": ("x", "y", "w"), "columns": ("x", "new"), "weights": "w"}


def per_unit(value, a, b):
    return value / [a, 1]


def t_tests(fit):
    table = fit.table()
    t = stats.t(table.get("degrees_of_freedom", fit.degrees_of_freedom))
    return [(table["statistic"], table["p_value"], t, 2)]


def slopes_tests(fit):
    return [fit.table()[name][1:] for name in ("statistic", "p_value")]


def weighted(kind, family, uses, **options):
    return Call(
        f"models.glm {kind}",
        lambda x, y, w: models.glm(family, x, y, weights=w, weight_kind=kind, **options),
        {"x": X, "y": SIZES, "w": W, "new": NEW},
        of="models.GLMFit",
        uses={
            "coefficients": lambda fit: (fit.coefficients, fit.standard_errors),
            "predict": lambda fit, new: fit.predict(new),
            "table": slopes_tests,
            "interval": lambda fit, new: fit.interval(new),
        }
        | uses,
        tolerance=1e-8,
        exempt={"transforms": ("interval", "table")},
        units=first_column("x", "new"),
        in_units={"coefficients": per_unit},
        repeats=kind == "frequency",
        rescales=kind != "frequency",
        hard=({"x": X * [1, np.inf]}, {"y": 1e300 * SIZES}, {"w": 0 * W}),
        tests=t_tests,
        **ROWS,
    )


def by_name(table, y, exposure, weights, cluster):
    with warnings.catch_warnings(action="ignore", category=models.DesignWarning):  # of a Series y
        rows = {"exposure": exposure, "weights": weights, "cluster": cluster}
        return models.glm("poisson", table, y, weight_kind="sampling", **rows)


def surveyed(source):
    def make(x, y, w, groups):
        table = {"a": np.asarray(x)[:, 0], "b": np.asarray(x)[:, 1], "y": y, "w": w, "g": groups}
        index = {"index": pd.Series(0, x.index)} if hasattr(x, "index") else {}
        c, design = maxent.calibrate(index | table, {}, prior="w"), {"cluster": "g"}
        if source == "Replicates":
            c, design = c.replicates("jackknife", **design), {}
        return c.glm("normal", "y", ["a", "b"], **design)

    return Call(
        f"maxent.{source}.glm",
        make,
        {"x": X, "y": SIZES, "w": W, "groups": GROUPS},
        of="models.GLMFit",
        uses={
            "coefficients": lambda fit: (fit.coefficients, fit.standard_errors),
            "table": slopes_tests,
        },
        exempt={"transforms": ("table",)},
        traced=False,
        units=first_column("x"),
        in_units={"coefficients": per_unit},
        rows=("x", "y", "w", "groups"),
        weights="w",
        rescales=True,
        tests=t_tests,
    )


CALLS = [
    weighted(
        "frequency",
        "normal",
        {
            "distribution": lambda fit, new: fit.distribution(new).log_prob(1.0),
            "aic": lambda fit: (fit.aic, fit.deviance, fit.dispersion, fit.degrees_of_freedom),
        },
    ),
    weighted("precision", "gamma", {"aic": lambda fit: (fit.aic, fit.count)}, link="log"),
    weighted("sampling", "quasipoisson", {"deviance": lambda fit: (fit.deviance, fit.dispersion)}),
    Call(
        "models.glm in the units of y",
        lambda x, y, w: models.glm("normal", x, y, weights=w, weight_kind="precision"),
        {"x": X, "y": SIZES, "w": W},
        of="models.GLMFit",
        uses={
            "standard_errors": lambda fit: (fit.coefficients, fit.standard_errors),
            "predict": lambda fit, x: fit.predict(x),
            "distribution": lambda fit, x, y, w: fit.distribution(x, weights=w).log_prob(y),
            "interval": lambda fit, x, w: fit.interval(x, observation=True, weights=w),
            "residuals": lambda fit, x, y, w: fit.residuals(x, y, weights=w),
        },
        tolerance=1e-8,
        exempt={"transforms": ("interval", "residuals")},
        units=first_column("y"),
        in_units=dict.fromkeys(("standard_errors", "residuals"), lambda value, a, b: a * value)
        | dict.fromkeys(("predict", "interval"), lambda value, a, b: a * value + b)
        | {"distribution": lambda value, a, b: value - np.log(a)},
        rows=("x", "y", "w"),
        per_row=("predict", "distribution", "interval", "residuals"),
    ),
    Call(
        "models.glm with an exposure and a ridge",
        lambda x, y, years, alpha: models.glm("poisson", x, y, exposure=years, alpha=alpha),
        {"x": X, "y": COUNTS, "years": W, "alpha": 0.1},
        of="models.GLMFit",
        uses={
            "predict": lambda fit, x, years: fit.predict(x, exposure=years),
            "residuals": lambda fit, x, y, years: fit.residuals(x, y, exposure=years),
            "to_frame": lambda fit: fit.to_frame().drop(columns="term"),
        },
        tolerance=1e-8,
        exempt={"transforms": ("residuals", "to_frame")},
        rows=("x", "y", "years"),
        per_row=("predict", "residuals"),
    ),
    Call(
        "models.glm on a table",
        by_name,
        {"table": TABLE.assign(years=W, w=W[::-1], town=GROUPS.astype(str))}
        | {"y": "y", "exposure": "years", "weights": "w", "cluster": "town"},
        of="models.GLMFit",
        uses={"table": lambda fit: dict(fit.table())},
        tolerance=1e-8,
        exempt={"transforms": ("*",)},
        traced=False,
        rows=("table",),
        named=dict.fromkeys(("y", "exposure", "weights", "cluster"), "table"),
        tests=t_tests,
    ),
    Call(
        "models.glm_path",
        lambda x, y, w: models.glm_path(
            "normal", x, y, alphas=3, weights=w, weight_kind="precision", tolerance=1e-10
        ),
        {"x": X, "y": SIZES, "w": W, "new": NEW},
        of="models.GLMPath",
        uses={
            "__getitem__": lambda path, new: path[1].predict(new),
            "__len__": lambda path: (len(path), path.alphas, path.coefficients),
        },
        tolerance=1e-8,
        traced=False,
        units=first_column("x", "new"),
        scales=False,
        repeats=True,
        rescales=True,
        **ROWS,
    ),
    surveyed("Calibration"),
    surveyed("Replicates"),
]
