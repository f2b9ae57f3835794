import jax
import numpy as np

from expfam_jax import families as F
from tests.laws.call import Call, first_column

RNG, KEY = np.random.default_rng(0), jax.random.key(0)

CALLS = [
    Call(
        "families.Distribution.fit",
        lambda x, w: F.MultivariateNormal.fit(x, w),
        {"x": RNG.normal(size=(12, 2)), "w": RNG.uniform(1, 2, 12), "new": RNG.normal(size=(3, 2))},
        of="families.Distribution",
        uses={
            "log_prob": lambda d, new: d.log_prob(new),
            "entropy": lambda d: d.entropy(),
            "sample": lambda d: d.sample(KEY),
        },
        draws=("sample",),
        units=first_column("x", "new"),
        in_units={
            "log_prob": lambda value, a, b: value - np.log(a),
            "entropy": lambda value, a, b: value + np.log(a),
        },
        rows=("x", "w"),
        columns=("x", "new"),
        weights="w",
        repeats=True,
        rescales=True,
    ),
]
