"""`MultivariateNormal.fit` from a NumPy array, against `numpy.cov`, in float64."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.limits import Work
from benchmarks.maxent_dense import problem
from benchmarks.race import Race, race
from expfam_jax import families


def races(scale: float) -> Iterator[Race]:
    x = problem(int(1_000_000 * scale), 50)[0]
    yield race(
        f"MultivariateNormal.fit, {len(x):,} × {x.shape[1]}",
        {"fit": lambda: families.MultivariateNormal.fit(x).covariance_matrix},
        {"numpy.cov": lambda: np.cov(x, rowvar=False, bias=True)},
        _judge,
        target=1,
        work=Work(x.nbytes, x.size * x.shape[1]),
    )


def _judge(answer: Any, reference: Any) -> tuple[float, str]:
    error = float(abs(answer - reference).max())
    return error, "" if error < 1e-12 else "has another covariance"
