"""Logistic and Poisson regression, with all coefficients within 1e-6 of the optimum."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from benchmarks.limits import Work
from benchmarks.maxent_dense import problem
from benchmarks.race import Race, race
from expfam_jax import models

ACCURACY = 1e-6
# Each peer runs at the loosest of these tolerances that gives that accuracy. One that misses it
# in twice the time of an exact Newton fit is out of the running, and is tried no further.
TOLERANCES = [1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10]


def races(scale: float) -> Iterator[Race]:
    n, k, rng = int(1_000_000 * scale), 50, np.random.default_rng(1)
    for columns in ("correlated", "independent"):
        x = problem(n, k)[0] if columns == "correlated" else rng.standard_normal((n, k))
        for family, y in responses(x, rng).items():
            yield one(family, columns, x, y, 2.5 if scale == 1 else None, rounds=3)


def responses(x: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    eta = x @ rng.standard_normal(x.shape[1])
    eta = (eta - eta.mean()) / eta.std()
    return {
        "bernoulli": 1.0 * (rng.random(len(x)) < expit(eta)),
        "poisson": 1.0 * rng.poisson(np.exp(eta / 2)),
    }


def one(
    family: str, columns: str, x: np.ndarray, y: np.ndarray, target: float | None, rounds: int
) -> Race:
    def coefficients(model: Any) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.fit(x, y)
        return np.append(model.intercept_, model.coef_)

    def ours() -> np.ndarray:
        fit = models.glm(family, x, y)
        return np.append(fit.intercept, fit.coefficients)

    def scikit_learn(solver: str, tol: float) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression, PoissonRegressor

        options = {"solver": solver, "tol": tol, "max_iter": 1000}
        if family == "poisson":
            return coefficients(PoissonRegressor(alpha=0, **options))
        return coefficients(LogisticRegression(C=np.inf, **options))

    def glum(tol: float) -> np.ndarray:
        from glum import GeneralizedLinearRegressor

        name = "poisson" if family == "poisson" else "binomial"
        return coefficients(GeneralizedLinearRegressor(family=name, alpha=0, gradient_tol=tol))

    def statsmodels() -> np.ndarray:
        import statsmodels.api as sm

        model = sm.Poisson if family == "poisson" else sm.Logit
        return model(y, with_constant, check_rank=False).fit(disp=0, tol=ACCURACY).params

    start, optimum = time.perf_counter(), scikit_learn("newton-cholesky", 1e-13)
    reference, with_constant = time.perf_counter() - start, np.insert(x, 0, 1, axis=1)

    def judge(answer: np.ndarray, _: Any) -> tuple[float, str]:
        error = float(np.max(np.abs(answer - optimum)))
        return error, "" if error <= ACCURACY else "missed the optimum"

    def loosest(fit: Callable[[float], np.ndarray]) -> Callable[[], np.ndarray]:
        for tol in TOLERANCES:
            start = time.perf_counter()
            with contextlib.suppress(ImportError):  # the race reports that
                if judge(fit(tol), None)[1] and time.perf_counter() - start < 2 * reference + 0.2:
                    continue
            break
        return functools.partial(fit, tol)

    def work() -> Work:
        passes = int(models.glm(family, x, y).steps) + 1
        return Work(passes * x.nbytes, x.size * (4 * passes + x.shape[1]))

    return race(
        f"{family.title()} GLM: {len(x):,} rows, {x.shape[1]} {columns} columns",
        {"models.glm, with its errors": ours},
        {
            "scikit-learn newton-cholesky": loosest(
                functools.partial(scikit_learn, "newton-cholesky")
            ),
            "scikit-learn lbfgs": loosest(functools.partial(scikit_learn, "lbfgs")),
            "glum": loosest(glum),
            "statsmodels": statsmodels,
        },
        judge,
        target=target,
        rounds=rounds,
        work=work,
    )
