"""Calibration, its replicates and estimates, and balancing. All of them run eagerly."""

import functools

import jax
import numpy as np
import pandas as pd
from scipy import stats

from expfam_jax import maxent
from tests.laws.call import Call, first_column

RNG, N = np.random.default_rng(0), 72
COLUMNS = {
    "x": RNG.normal(size=N),
    "y": RNG.normal(3, 1, N),
    "z": RNG.uniform(1, 2, N),
    "w": RNG.uniform(1, 3, N),
    "g": RNG.choice(["a", "b"], N),
    "h": RNG.choice(["u", "v", "w"], N),
    "t": RNG.integers(0, 2, N),
    "unit": np.arange(N) // 4,
    "layer": np.arange(N) // 24,
}
SHARES = {"a": 0.45, "b": 0.55}
Eager = functools.partial(Call, traced=False, pytree=False, tolerance=1e-8)


def pick(*names):
    return {name: COLUMNS[name] for name in names}


def figures(e):
    return e.estimate, e.standard_error, *e.interval()


def numbers(report):
    return [column for column in report.values() if isinstance(column, np.ndarray)]


def calibrated(x, z, g, w, mean):
    targets = {"x": mean, "z": maxent.Total(1500.0), "g": SHARES}
    return maxent.calibrate({"x": x, "z": z, "g": g}, targets, prior=w, population=1000)


def estimates(design):
    """The uses that a calibration and its replicates share."""

    def use(estimate):
        return lambda c, y, z, h, unit, layer: estimate(c, y, z, h, design(unit, layer))

    return {
        "mean": use(lambda c, y, z, h, d: c.mean(y, by=h, **d).estimate),
        "mean error": use(lambda c, y, z, h, d: c.mean(y, by=h, **d).standard_error),
        "total": use(lambda c, y, z, h, d: c.total(y, **d).standard_error),
        "quantile": use(lambda c, y, z, h, d: c.quantile(y, 0.4, **d).estimate),
        "quantile error": use(lambda c, y, z, h, d: c.quantile(y, 0.4, **d).standard_error),
        "ratio": use(lambda c, y, z, h, d: figures(c.ratio(y, z, **d))),
        "proportions": use(lambda c, y, z, h, d: figures(c.proportions(h, **d))),
        "counts": use(lambda c, y, z, h, d: figures(c.counts(h, where=z > 1.2, **d))),
        "test": use(lambda c, y, z, h, d: c.test(h, z > 1.5, **d).p_value),
        "glm": use(lambda c, y, z, h, d: slope(c.glm("normal", y, ["z", "g"], **d))),
    }


def stated(x, z, g, w, unit, layer):
    """Outcomes may be recoded in a survey's table, so it gets copies."""
    table = {"x": x.copy(), "z": z.copy(), "g": g.copy()}
    return maxent.survey(table, weights=w, cluster=unit, strata=layer)


def nested_fits(x, z, g, w, t, unit, layer):
    s = maxent.survey({"x": x, "z": z, "g": g}, weights=w, cluster=unit, strata=layer)
    return s.glm("bernoulli", t, ["x", "z", "g"]), s.glm("bernoulli", t, ["x"])


def f_tests(*tests):
    return [(t.statistic, t.p_value, stats.f(*t.degrees_of_freedom), 1) for t in tests]


def slope(fit):
    return np.asarray(fit.coefficients), np.asarray(fit.standard_errors)


def t_tests(c):
    fit = c.glm("normal", COLUMNS["y"], ["z", "g"])
    table = fit.table()
    return [(table["statistic"], table["p_value"], stats.t(table["degrees_of_freedom"]), 2)]


def moved(value, a, b):
    return a * value + b


def stretched(value, a, b):
    return a * value


SURVEY = pick("x", "y", "z", "w", "g", "h", "unit", "layer")
OUTCOME = {
    "units": first_column("y"),
    "in_units": dict.fromkeys(["mean", "quantile"], moved)
    | dict.fromkeys(["mean error", "quantile error", "total", "glm"], stretched),
    "exempt": {"units": ("ratio",)},
    "rows": tuple(SURVEY),
    "weights": "w",
    "rescales": True,
}
STUDY = pick("x", "y", "z", "w", "g", "t", "unit")
NAMES = {"prior": "w", "outcome": "y", "cluster": "unit"}


def arithmetic(e):
    return {
        "u": figures(1 + e["u"] + 2 * e["v"] * e["w"] ** 2),
        "each": [figures(part) for (_, part), _ in zip(e.items(), e, strict=True)],
    }


CALLS = [
    Eager(
        "maxent.calibrate",
        calibrated,
        pick("x", "y", "z", "g", "w") | {"mean": 0.2},
        of="maxent.Calibration",
        covers=("maxent.Total",),
        uses={
            "weights": lambda c: (c.weights, c.population_weights),
            "log_weights": lambda c: np.exp(c.log_weights),
            "kl": lambda c: c.kl,
            "weigh": lambda c, x, z, g, w: c.weigh({"x": x, "z": z, "g": g}, prior=w),
            "balance_table": lambda c: [c.balance_table()[n][1:] for n in ("before", "after")],
            "mean": lambda c, y: c.mean(y).estimate,
            "mean interval": lambda c, y: figures(c.mean(y)),
        },
        units=first_column("x", "mean"),
        rows=("x", "y", "z", "g", "w"),
        per_row=("weights", "log_weights", "weigh"),
        weights="w",
        repeats=True,
        rescales=True,
        exempt={"repeats": ("mean interval",)},
    ),
    Eager(
        "maxent.calibrate an array",
        lambda x, w, other: maxent.calibrate(
            x, maxent.Sample(other), prior=w, distance="logit", ratio_bounds=(0.1, 5)
        ),
        {"x": np.c_[COLUMNS["x"], COLUMNS["y"]], "other": RNG.normal([0, 3], 0.5, (9, 2))}
        | pick("w", "z"),
        of="maxent.Calibration",
        uses={"weights": lambda c: c.weights, "mean": lambda c, z: figures(c.mean(z))},
        units=first_column("x", "other"),
        rows=("x", "w", "z"),
        per_row=("weights",),
    ),
    Eager(
        "maxent.calibrate and estimate",
        calibrated,
        SURVEY | {"mean": 0.2},
        of="maxent.Calibration",
        uses=estimates(lambda unit, layer: {"cluster": unit, "strata": layer, "fpc": 20}),
        **OUTCOME,
    ),
    Eager(
        "maxent.Calibration.replicates",
        lambda x, z, g, w, unit, layer: calibrated(x, z, g, w, 0.2).replicates(
            "jackknife", cluster=unit, strata=layer
        ),
        SURVEY,
        of="maxent.Replicates",
        uses=estimates(lambda unit, layer: {}),
        **OUTCOME,
    ),
    *(
        Eager(
            f"maxent.{name}",
            lambda x, z, g, w, unit, layer, then=then: then(
                stated(x, z, g, w, unit, layer), w.mean()
            ),
            SURVEY,
            of=f"maxent.{of}",
            uses=estimates(lambda unit, layer: {})
            | {"mean of x": lambda s: s.mean(["x", "z"]).estimate}
            | more,
            covers=covers,
            **OUTCOME | {"exempt": {"rescales": scaled, "units": ("ratio", *scaled)}},
        )
        for name, of, then, more, covers, scaled in [
            ("survey", "Survey", lambda s, _: s, {}, ("maxent.Survey",), ("total", "counts")),
            (
                "Survey.calibrate",
                "CalibratedSurvey",
                lambda s, mean: s.calibrate({"x": 0.2, "g": SHARES}, population=1000),
                {
                    "trim": lambda c, z: c.trim(upper=20).mean(z).standard_error,
                    "replicates": lambda c, z: c.replicates("jackknife").mean(z).standard_error,
                    "calibrate": lambda c, z: c.calibrate({"x": 0.1}).mean(z).standard_error,
                    "balance_table": lambda c: c.balance_table()["before"],
                    "weigh": lambda c, x, g, w: np.sort(c.weigh({"x": x, "g": g}, prior=w)),
                },
                ("maxent.CalibratedSurvey",),
                (),
            ),
            (
                "Survey.trim",
                "Survey",
                lambda s, mean: s.trim(upper=1.3 * mean),
                {},
                (),
                ("total", "counts"),
            ),
            (
                "Survey.replicates",
                "Replicates",
                lambda s, _: s.replicates("jackknife"),
                {},
                (),
                ("total", "counts"),
            ),
        ]
    ),
    Eager(
        "maxent.survey by name",
        lambda data, prior, cluster: maxent.survey(data, weights=prior, cluster=cluster),
        {"data": pd.DataFrame(SURVEY)} | NAMES,
        of="maxent.Survey",
        uses={"mean": lambda s, outcome: numbers(s.mean(outcome, by="h").table(method="wald"))},
        rows=("data",),
        named=dict.fromkeys(NAMES, "data"),
        tests=lambda s: f_tests(s.test("g", "h")),
    ),
    Eager(
        "maxent.Survey.quantile rescaled",
        lambda y, w: 100 * maxent.survey({"w": w}, weights="w").quantile(y, 0.5),
        pick("y", "w"),
        uses={"maxent.Estimate.interval": figures},
        rows=("y", "w"),
        weights="w",
        rescales=True,
    ),
    Eager(
        "maxent.Survey.mean in percent",
        lambda y, w: 100 * maxent.survey({"w": w}, weights="w").mean((y > 3) + 0 * y),
        pick("y", "w"),
        uses={"maxent.Estimate.interval": figures},
        rows=("y", "w"),
    ),
    Eager(
        "maxent.Survey.glm",
        nested_fits,
        SURVEY | pick("t"),
        of="models.GLMFit",
        uses={
            "test": lambda fits: fits[0].test(["x", "g"]).p_value,
            "compare": lambda fits: fits[0].compare(fits[1]).p_value,
            "ratios": lambda fits: [column[1:] for column in numbers(fits[0].ratios())],
        },
        covers=("maxent.HypothesisTest",),
        units=first_column("x"),
        rows=(*SURVEY, "t"),
        weights="w",
        rescales=True,
        exempt={"storage": ("compare",)},
        tests=lambda fits: f_tests(fits[0].compare(fits[1]), fits[0].test(["x", "g"])),
    ),
    Eager(
        "maxent.calibrate margins alone",
        lambda g, y, w: maxent.calibrate({"g": g, "y": y}, {"g": SHARES}, prior=w),
        pick("g", "y", "w"),
        of="maxent.Calibration",
        uses={"mean": lambda c: figures(c.mean("y"))},
        rows=("g", "y", "w"),
    ),
    Eager(
        "maxent.calibrate groups of households, by name",
        lambda data, prior, by, household: maxent.calibrate(
            data,
            {layer: {"x": 0.0, "g": SHARES} for layer in range(3)},
            prior=prior,
            by=by,
            household=household,
        ),
        {"data": pd.DataFrame(SURVEY).assign(home=np.arange(N) // 2)}
        | NAMES
        | {"by": "layer", "household": "home"},
        of="maxent.Calibration",
        uses={"total": lambda c, outcome, cluster: figures(c.total(outcome, cluster=cluster))},
        rows=("data",),
        named=dict.fromkeys([*NAMES, "by", "household"], "data"),
    ),
    Eager(
        "maxent.Calibration.mean",
        lambda y, h, w: maxent.calibrate({"h": h}, {}, prior=w).mean(y, by="h"),
        pick("y", "h", "w"),
        of="maxent.Estimate",
        covers=tuple(
            f"maxent.Estimate.{name}"
            for name in ("__radd__", "__mul__", "__rmul__", "__pow__", "__iter__", "items")
        ),
        uses={
            "__add__": arithmetic,
            "__getitem__": lambda e: figures(e["u"] - e["v"]),
            "apply": lambda e: figures(e.apply(lambda m: m[0] - m[2])),
            "interval": lambda e: e.interval(0.9),
            "keys": lambda e: np.array(e.keys()),
            "table": lambda e: e.table()["upper"],
            "to_frame": lambda e: e.to_frame()["lower"].to_numpy(),
        },
        units=first_column("y"),
        in_units=dict.fromkeys(["interval", "table", "to_frame"], moved)
        | dict.fromkeys(["__getitem__", "apply"], stretched),
        exempt={"units": ("__add__",)},
        rows=("y", "h", "w"),
        weights="w",
        rescales=True,
    ),
    *(
        Eager(
            f"maxent.balance {name}",
            lambda x, z, g, t, w, options=options: maxent.balance(
                {"x": x, "z": z, "g": g}, treatment=t, covariates=["x", "g"], prior=w, **options
            ),
            STUDY,
            of="maxent.Balance",
            uses={
                "weights": lambda b: b.weights,
                "weigh": lambda b, x, g, t, w: b.weigh({"x": x, "g": g}, treatment=t, prior=w),
                "balance_table": lambda b: b.balance_table()["before"][1:3],
                "result of maxent.Balance.balance_table.to_frame": lambda b: (
                    b.balance_table().to_frame()["before"][1:3]
                ),
                "compare": lambda b: np.array(numbers(b.compare())),
                "effect": lambda b, y, unit: figures(b.effect(y, cluster=unit, adjust=["z"])),
                "contrasts": lambda b, y: figures(b.contrasts(y, scale="risk_ratio")),
                "means": lambda b, y: b.means(y).estimate,
            },
            units=first_column("x"),
            rows=tuple(STUDY),
            per_row=("weights", "weigh"),
            weights="w",
            repeats=name != "with a kernel",
            rescales=True,
            exempt={"repeats": ("compare", "effect", "contrasts")},
        )
        for name, options in {
            "on moments": {"estimand": "ate", "moments": 2, "interactions": True},
            "loosely": {"within": 0.02},
            "with a kernel": {"kernel": True, "key": jax.random.key(0)},
        }.items()
    ),
    Eager(
        "maxent.balance by name",
        lambda data, treatment, prior: maxent.balance(
            data, treatment=treatment, covariates=["x", "g"], prior=prior
        ),
        {"data": pd.DataFrame(STUDY), "treatment": "t"} | NAMES,
        of="maxent.Balance",
        uses={"effect": lambda b, outcome, cluster: figures(b.effect(outcome, cluster=cluster))},
        rows=("data",),
        named=dict.fromkeys([*NAMES, "treatment"], "data"),
    ),
    Eager(
        "maxent.Balance.effect",
        lambda x, t, y: maxent.balance({"x": x}, treatment=t, covariates=["x"]).effect(y),
        pick("x", "t", "y"),
        uses={"maxent.Estimate.interval": figures},
        units=first_column("y"),
        in_units={"maxent.Estimate.interval": stretched},
    ),
    *(
        Eager(
            f"maxent.balance_dose in units of {changed}",
            lambda x, z, w: maxent.balance_dose({"x": x}, treatment=z, covariates=["x"], prior=w),
            pick("x", "y", "z", "w") | {"at": np.array([1.3, 1.6])},
            of="maxent.DoseResponse",
            uses={
                "weights": lambda d: d.weights,
                "balance_table": lambda d: d.balance_table()["before"],
                "curve": lambda d, y, at: d.curve(y, at).estimate,
                "curve error": lambda d, y, at: d.curve(y, at).standard_error,
            },
            units=first_column(*changed.split(" and ")),
            in_units={"curve": moved, "curve error": stretched} if changed == "y" else {},
            rows=("x", "y", "z", "w"),
            per_row=("weights",),
            weights="w",
            repeats=True,
            rescales=True,
            exempt={"repeats": ("curve error",)},
        )
        for changed in ("x", "y", "z and at")
    ),
]
