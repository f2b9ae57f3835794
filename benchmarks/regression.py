"""A GLM with factors against glum, a lasso path against glum and skglm, and a Gaussian process's
likelihood with its gradient against tinygp and scikit-learn.

Coefficients count if they are within 1e-4 of the optimum. Ours have their default tolerance, and
each peer one that ends near 1e-5 from it. Only our GLM's time includes standard errors.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import glum
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import skglm
import tinygp
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

from benchmarks.race import Race, race
from expfam_jax import kernels, models

ALPHAS = 30


def races(scale: float) -> Iterator[Race]:
    with warnings.catch_warnings(action="ignore"):
        yield _factors(int(1_000_000 * scale))
        yield _path(int(100_000 * scale))
        yield _process(int(4000 * scale**0.5))


def _judge(allowed: float, answer: Any, reference: Any) -> tuple[float, str]:
    error = float(abs(answer - reference).max())
    return error, "" if error < allowed else "has another answer"


def _near(optimum: Callable[[], Any]) -> Any:
    """The optimum is found only after the first call has been timed."""
    found = cache(optimum)
    return lambda answer, _: _judge(1e-4, answer, found())


def _factors(rows: int) -> Race:
    rng = np.random.default_rng(0)
    common, eta, columns = rng.normal(size=rows), np.zeros(rows), {}
    for j, levels in enumerate([2, 3, 5, 8, 12, 20, 30, 50, 80, 100]):
        number = rng.normal(size=rows) + common / 2
        codes = rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 4.0)))
        columns |= {f"x{j}": number, f"f{j}": pd.Categorical(codes)}
        eta += 0.1 * rng.normal() * number + 0.2 * rng.normal(size=levels)[codes]
    table, y = pd.DataFrame(columns), rng.poisson(np.exp(eta))
    peer = glum.GeneralizedLinearRegressor(
        family="poisson", alpha=0, drop_first=True, gradient_tol=1e-4
    )
    return race(
        f"Poisson GLM: {rows:,} rows, 10 numeric columns, 10 factors with 310 levels",
        {"models.glm": lambda: models.glm("poisson", table, y).coefficients},
        {"glum": lambda: peer.fit(table, y).coef_},
        _near(lambda: models.glm("poisson", table, y, tolerance=1e-12).coefficients),
        target=2,
        rounds=2,
    )


def _path(rows: int) -> Race:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 500))
    x += rng.normal(size=(rows, 10)) @ rng.normal(size=(10, 500)) / 5
    y = (rng.logistic(x[:, :50] @ rng.normal(0, 0.2, 50)) > 0) * 1.0
    alphas, by_column = (
        abs((y - y.mean()) @ x).max() / rows * np.geomspace(1, 1e-2, ALPHAS),
        np.asfortranarray(x),
    )

    def with_glum() -> np.ndarray:
        options = {"alpha": list(alphas), "alpha_search": True, "l1_ratio": 1, "gradient_tol": 1e-5}
        return (
            glum.GeneralizedLinearRegressor(family="binomial", **options)
            .fit(by_column, y)
            .coef_path_
        )

    def with_skglm() -> np.ndarray:
        peer = skglm.SparseLogisticRegression(tol=1e-6, warm_start=True)
        return np.array(
            [peer.set_params(alpha=a).fit(by_column, y).coef_[0].copy() for a in alphas]
        )

    return race(
        f"Logistic lasso: {rows:,} × 500, {ALPHAS} penalties",
        {"models.glm_path": lambda: models.glm_path("bernoulli", x, y, alphas=alphas).coefficients},
        {"glum": with_glum, "skglm": with_skglm},
        _near(
            lambda: models.glm_path("bernoulli", x, y, alphas=alphas, tolerance=1e-10).coefficients
        ),
        target=1.5,
        rounds=1,
    )


def _process(rows: int) -> Race:
    rng = np.random.default_rng(0)
    x, logs = rng.normal(size=(rows, 4)), np.log([1.5, 1.2, 0.05])
    y = np.sin(x.sum(axis=1)) + 0.2 * rng.normal(size=rows)

    def ours(logs: Any, x: Any, y: Any) -> Any:
        amplitude, length, variance = jnp.exp(logs)
        options = {"noise": variance**0.5, "mean": 0.0, "optimize": False}
        return models.gaussian_process(
            amplitude * kernels.RBF(length), x, y, **options
        ).log_marginal_likelihood

    def with_tinygp(logs: Any, x: Any, y: Any) -> Any:
        amplitude, length, variance = jnp.exp(logs)
        kernel = amplitude * tinygp.kernels.ExpSquared(length)
        return tinygp.GaussianProcess(kernel, x, diag=variance).log_probability(y)

    def both(fn: Any) -> Any:
        compiled = jax.jit(jax.value_and_grad(fn))
        return lambda: np.append(*compiled(logs, x, y))

    peer = GaussianProcessRegressor(1.0 * RBF() + WhiteKernel(), alpha=0, optimizer=None).fit(x, y)
    return race(
        f"A Gaussian process's likelihood and gradient: {rows:,} × 4",
        {"models.gaussian_process": both(ours)},
        {
            "tinygp": both(with_tinygp),
            "scikit-learn": lambda: np.append(*peer.log_marginal_likelihood(logs, True)),
        },
        partial(_judge, 1e-6),
        target=1.5,
        rounds=2,
    )
