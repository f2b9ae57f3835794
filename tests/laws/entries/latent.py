"""What mixtures and hidden Markov models do beyond a sound fit to whole rows."""

import numpy as np

from expfam_jax import families as F
from expfam_jax import models as M
from tests.laws.call import Call, first_column
from tests.laws.entries.models import CLUSTERED, KEY


def ahead(fit, new):
    return fit.forecast(new, [1, 3])


def by_place(fit):
    """Components of equal weight may come in either order."""
    return fit.components.loc.argsort()


CALLS = [
    Call(
        "models.hmm forecasts",
        lambda x: M.hmm(F.Normal, x, 2, key=KEY),
        {"x": CLUSTERED, "new": np.array([0.4, 4.8, 2.9])},
        {
            "filter": lambda fit, new: fit.filter(new),
            "forecast": lambda fit, new: ahead(fit, new).weights,
            "models.Forecast.mean": lambda fit, new: ahead(fit, new).mean(),
            "models.Forecast.variance": lambda fit, new: ahead(fit, new).variance(),
            "models.Forecast.log_prob": lambda fit, new: ahead(fit, new).log_prob(new[:2]),
            "models.Forecast.cdf": lambda fit, new: ahead(fit, new).cdf(new[:2]),
            "models.Forecast.sample": lambda fit, new: ahead(fit, new).sample(KEY, 3),
        },
        of="models.HMMFit",
        traced=False,
        tolerance=1e-5,
        draws=("models.Forecast.sample",),
        units=first_column("x", "new"),
        in_units={
            "models.Forecast.mean": lambda value, a, b: a * value + b,
            "models.Forecast.variance": lambda value, a, b: a**2 * value,
            "models.Forecast.log_prob": lambda value, a, b: value - np.log(a),
        },
    ),
    Call(
        "models.mixture on the prior",
        lambda x, weights: M.mixture(F.Normal, x, 2, key=KEY, weights=weights),
        {"x": np.where(CLUSTERED > 2.5, 9.0, CLUSTERED), "weights": np.linspace(1, 2, 16)},
        {
            "on_prior": lambda fit: fit.on_prior[by_place(fit)],
            "components": lambda fit: fit.components.scale[by_place(fit)],
        },
        of="models.MixtureFit",
        traced=False,
        tolerance=1e-5,
        units=first_column("x"),
        in_units={"components": lambda value, a, b: a * value},
        rows=("x", "weights"),
        weights="weights",
        repeats=True,
        rescales=True,
    ),
]
