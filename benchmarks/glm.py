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
from expfam_jax import estimators

ACCURACY = 1e-6
# Each peer runs at the loosest of these tolerances that gives that accuracy. One that misses it
# in twice the time of an exact Newton fit is out of the running, and is tried no further.
TOLERANCES = [1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10]


def races(scale: float) -> Iterator[Race]:
    n, k, rng = int(1_000_000 * scale), 50, np.random.default_rng(1)
    for columns in ("correlated", "independent"):
        x = problem(n, k)[0] if columns == "correlated" else rng.standard_normal((n, k))
        eta = x @ rng.standard_normal(k)
        eta = (eta - eta.mean()) / eta.std()
        responses = {
            "bernoulli": rng.random(n) < expit(eta),
            "poisson": rng.poisson(np.exp(eta / 2)),
        }
        for family, y in responses.items():
            yield _one(family, columns, x, y.astype(float), 2.5 if scale == 1 else None)


def _one(family: str, columns: str, x: np.ndarray, y: np.ndarray, target: float | None) -> Race:
    def coefficients(model: Any) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.fit(x, y)
        return np.append(model.intercept_, model.coef_)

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
                if judge(fit(tol), None)[1] and time.perf_counter() - start < 2 * reference:
                    continue
            break
        return functools.partial(fit, tol)

    def work() -> Work:
        passes = estimators.GLM(family).fit(x, y).n_iter_ + 1
        return Work(passes * x.nbytes, x.size * (4 * passes + x.shape[1]))

    return race(
        f"{family.title()} GLM: {len(x):,} rows, {x.shape[1]} {columns} columns",
        {"estimators.GLM, with its errors": lambda: coefficients(estimators.GLM(family))},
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
        rounds=3,
        work=work,
    )
