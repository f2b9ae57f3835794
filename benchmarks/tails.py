"""The `cdf` and `quantile` of gamma and beta members against SciPy's ufuncs, in float64.

Each value has shapes of its own, log-uniform from 0.5 to 50. Answers must agree to 1e-10.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from benchmarks.race import Race, race
from expfam_jax import families


def races(scale: float) -> Iterator[Race]:
    count, rng = int(1_000_000 * scale), np.random.default_rng(0)
    (a, b), p = 0.5 * 100 ** rng.random((2, count)), rng.random(count)
    for member, shapes, cdf, quantile in (
        (families.Gamma(a, 1.0), (a,), special.gammainc, special.gammaincinv),
        (families.Beta(a, b), (a, b), special.betainc, special.betaincinv),
    ):
        for name, peer, values in (("cdf", cdf, quantile(*shapes, p)), ("quantile", quantile, p)):
            yield race(
                f"{type(member).__name__}.{name}: {count:,} values",
                {name: partial(getattr(member, name), values)},
                {"SciPy": partial(peer, *shapes, values)},
                _judge,
                target=1.5,
            )


def _judge(answer: Any, reference: Any) -> tuple[float, str]:
    error = float(abs(answer / reference - 1).max())
    return error, "" if error < 1e-10 else "has other values"
