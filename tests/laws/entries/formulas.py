from expfam_jax import models
from tests.laws.call import Call
from tests.laws.entries.glm import TABLE, W


def in_other_units(inputs, a, b):
    return {"table": inputs["table"].assign(u=a * inputs["table"].u + b)}


CALLS = [
    Call(
        "models.glm with a formula",
        lambda table, exposure: models.glm(
            "poisson", table, "y ~ ns(u, df=2) + C(band, Treatment('b'))", exposure=exposure
        ),
        {"table": TABLE.assign(years=W), "exposure": "years"},
        of="models.GLMFit",
        uses={
            "coefficients": lambda fit: (fit.coefficients, fit.standard_errors),
            "predict": lambda fit, table, exposure: fit.predict(table, exposure=exposure),
        },
        tolerance=1e-8,
        exempt={"transforms": ("*",)},
        traced=False,
        units=in_other_units,
        rows=("table",),
        per_row=("predict",),
        named={"exposure": "table"},
    )
]
