"""Ising fits: the exact one against Newton's method in NumPy, and pseudo-likelihood against
scikit-learn. Couplings count if they are within 1e-8 of ours, and 1e-4 for pseudo-likelihood.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from scipy import linalg, special
from sklearn.linear_model import LogisticRegression

from benchmarks.race import Race, race
from expfam_jax import families, models


def races(scale: float) -> Iterator[Race]:
    x = _draws(18, 20_000)
    yield race(
        "Exact Ising fit: 18 spins, 20,000 rows",
        {"Ising.fit": lambda: families.Ising.fit(x).couplings},
        {"NumPy Newton": partial(_newton, x)},
        partial(_judge, 1e-8),
        target=5,
        rounds=2,
    )
    many = _draws(200, int(100_000 * scale))
    yield race(
        f"Ising pseudo-likelihood: 200 spins, {len(many):,} rows",
        {"models.ising": lambda: models.ising(many).member.couplings},
        {"scikit-learn": partial(_regressions, many)},
        partial(_judge, 1e-4),
        target=5,
        rounds=1,
    )


def _draws(spins: int, rows: int) -> np.ndarray:
    """From a model in which a spin has about six neighbours."""
    rng = np.random.default_rng(0)
    upper = np.triu(
        rng.normal(0, 0.25, (spins, spins)) * (rng.random((spins, spins)) < 6 / spins), 1
    )
    member = families.Ising(rng.normal(0, 0.3, spins), upper + upper.T)
    return np.asarray(member.gibbs(jax.random.key(0), rows, chains=256, thin=3).draws, float)


def _judge(allowed: float, answer: np.ndarray, reference: np.ndarray) -> tuple[float, str]:
    error = float(abs(answer - reference).max())
    return error, "" if error < allowed else "has other couplings"


def _newton(x: np.ndarray) -> np.ndarray:
    n = x.shape[1]
    i, j = np.triu_indices(n, 1)
    states = 1.0 - 2 * (np.arange(2**n)[:, None] >> np.arange(n) & 1)
    phi = np.hstack([states, states[:, i] * states[:, j]])
    target = np.append(x.mean(axis=0), (x.T @ x)[i, j] / len(x))
    eta, couplings = np.zeros(len(target)), np.zeros((n, n))
    while abs(grad := (p := special.softmax(phi @ eta)) @ phi - target).max() > 1e-9:
        weighted, mean = phi * np.sqrt(p)[:, None], grad + target
        step = linalg.solve(weighted.T @ weighted - np.outer(mean, mean), grad, assume_a="pos")
        while np.log(p @ np.exp(-phi @ step)) + step @ target > 1e-12:
            step /= 2
        eta -= step
    couplings[i, j] = eta[n:]
    return couplings + couplings.T


def _regressions(x: np.ndarray) -> np.ndarray:
    n = x.shape[1]
    slopes = np.zeros((n, n))
    for i, others in enumerate(~np.eye(n, dtype=bool)):
        peer = LogisticRegression(C=np.inf, tol=1e-6, max_iter=1000)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # on `C`
            slopes[i, others] = peer.fit(x.compress(others, axis=1), x[:, i]).coef_[0] / 2
    return (slopes + slopes.T) / 2
