"""Calibrations and regressions over a grid of everyday sizes, so that no valley is missed."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import glm
from benchmarks import maxent_peers as peers
from benchmarks.maxent_dense import moment_judge, problem
from benchmarks.race import Race, race
from expfam_jax import maxent

# Rows and columns, and the target if there is one.
CALIBRATIONS = {
    (2000, 10): 0.25,
    (2000, 50): None,
    (8000, 20): None,
    (9000, 20): None,
    (20_000, 10): None,
    (20_000, 50): 1.5,
    (50_000, 100): None,
    (100_000, 20): 2.0,
    (100_000, 50): None,
    (300_000, 10): None,
    (300_000, 30): 2.5,
    (1_000_000, 10): None,
}
REGRESSIONS = [(1000, 10), (1000, 50), (10_000, 10), (10_000, 50), (100_000, 10), (100_000, 50)]


def races(scale: float) -> Iterator[Race]:
    for (n, k), target in CALIBRATIONS.items():
        yield _calibration(max(int(n * scale), 20 * k), k, target if scale == 1 else None)
    for n, k in REGRESSIONS:
        x = problem(max(int(n * scale), 20 * k), k)[0]
        for family, y in glm.responses(x, np.random.default_rng(1)).items():
            yield glm.one(family, "correlated", x, y, 1.5 if scale == 1 else None, rounds=20)


def _calibration(n: int, k: int, target: float | None) -> Race:
    x, targets = problem(n, k)
    frame = pd.DataFrame({f"x{j}": column.copy() for j, column in enumerate(x.T)})
    named = dict(zip(frame, targets, strict=True))
    return race(
        f"calibrate, {n:,} × {k}",
        {
            "an array": lambda: maxent.calibrate(x, targets).weights,
            "a table": lambda: maxent.calibrate(frame, named).weights,
        },
        {"NumPy Newton": lambda: peers.numpy_newton(x, targets)},
        moment_judge(x, targets),
        target=target,
        rounds=int(np.clip(4e7 / x.size, 8, 200)),
    )
