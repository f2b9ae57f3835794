"""Average marginal effects with their errors, from a logistic regression that is fitted already."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit

from benchmarks.race import Race, race
from expfam_jax import models

ACCURACY = 1e-6


def races(scale: float) -> Iterator[Race]:
    for booleans in (0, 3):
        yield _effects(max(int(1_000_000 * scale), 2000), 10, booleans, 5.0 if scale == 1 else None)


def _effects(rows: int, columns: int, booleans: int, target: float | None) -> Race:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns))
    table = pd.DataFrame({f"x{j}": v > 0.5 if j < booleans else v for j, v in enumerate(x.T)})
    x = table.to_numpy(float)
    y = 1.0 * (rng.random(rows) < expit(x @ np.linspace(-0.6, 0.5, columns)))
    fit = models.glm("bernoulli", table, y)
    theirs = sm.Logit(y, np.insert(x, 0, 1, axis=1), check_rank=False).fit(disp=0)

    def ours() -> np.ndarray:
        found = fit.marginal_effects()
        return np.array([found.estimate, found.standard_error])

    def statsmodels() -> np.ndarray:
        found = theirs.get_margeff(dummy=bool(booleans))
        return np.array([found.margeff, found.margeff_se])

    def judge(answer: np.ndarray, reference: np.ndarray) -> tuple[float, str]:
        error = float(np.max(abs(answer / reference - 1)))
        return error, "" if error <= ACCURACY else "gave other effects or errors"

    return race(
        f"Marginal effects with errors: {rows:,} rows, {columns} columns"
        + f", {booleans} of them boolean" * bool(booleans),
        {"GLMFit.marginal_effects": ours},
        {"statsmodels get_margeff": statsmodels},
        judge,
        target=target,
        rounds=3,
    )
