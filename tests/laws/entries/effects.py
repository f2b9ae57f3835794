import numpy as np

from expfam_jax import models
from tests.laws.call import Call, first_column
from tests.laws.entries.glm import COUNTS, GROUPS, ROWS, TABLE, W, X, per_unit


def figures(found):
    return found.estimate, found.standard_error, *found.interval()


def on_own_rows(kind):
    """No copy of a fit has its rows, so `make` gives the estimates."""

    def make(x, y, w):
        fit = models.glm("binomial", x, y, total_count=20, weights=w, weight_kind=kind)
        return fit.marginal_effects(), fit.predicted_means()

    return Call(
        f"models.GLMFit.marginal_effects with {kind} weights",
        make,
        {"x": X, "y": COUNTS, "w": W},
        uses={"models.GLMFit.marginal_effects": lambda found: figures(found[0])}
        | {"models.GLMFit.predicted_means": lambda found: figures(found[1])},
        tolerance=1e-8,
        exempt={"transforms": ("*",)},
        traced=False,
        pytree=False,
        units=first_column("x"),
        in_units={"models.GLMFit.marginal_effects": per_unit},
        repeats=kind == "frequency",
        rescales=kind == "sampling",
        hard=({"x": X * [1, np.inf]}, {"w": 0 * W}),
        **ROWS | {"columns": ()},
    )


def on_other_rows(method):
    def use(fit, table, years, w, town):
        found = getattr(fit, method)(table, at={"u": [0, 1]}, by=town, weights=w, exposure=years)
        return figures(found)

    return use


def with_an_interaction():
    return models.glm("poisson", TABLE, "y", exposure=W, interactions=[("u", "band")])


CALLS = [
    on_own_rows("frequency"),
    on_own_rows("sampling"),
    Call(
        "models.glm and its effects on a table",
        with_an_interaction,
        {"table": TABLE.assign(years=W, w=W[::-1], town=(GROUPS % 2).astype(str))}
        | {"years": "years", "w": "w", "town": "town"},
        of="models.GLMFit",
        uses={method: on_other_rows(method) for method in ("marginal_effects", "predicted_means")},
        tolerance=1e-8,
        exempt={"transforms": ("*",)},
        traced=False,
        rows=("table",),
        named=dict.fromkeys(("years", "w", "town"), "table"),
    ),
]
