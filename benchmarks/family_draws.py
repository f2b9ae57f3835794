"""A million draws, each with parameters of its own, against `jax.random`, with NumPy beside it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import special

from benchmarks.family_members import arguments, in_each_precision
from benchmarks.limits import one_pass
from benchmarks.race import Race, race
from expfam_jax import families

_JAX = {
    "Gamma": lambda key, concentration, rate: (
        jax.random.gamma(key, concentration, dtype=rate.dtype) / rate
    ),
    "Beta": lambda key, alpha, beta: jax.random.beta(key, alpha, beta, dtype=alpha.dtype),
    "Dirichlet": lambda key, concentration: jax.random.dirichlet(
        key, concentration, dtype=concentration.dtype
    ),
    "Poisson": lambda key, rate: jax.random.poisson(key, rate),
    "Binomial": lambda key, total_count, logits: jax.random.binomial(
        key, total_count, jax.nn.sigmoid(logits), dtype=logits.dtype
    ),
}


def _numpy_dirichlet(rng: np.random.Generator, concentration: np.ndarray) -> np.ndarray:
    draws = rng.standard_gamma(concentration, dtype=concentration.dtype)
    return draws / draws.sum(axis=-1, keepdims=True)


_NUMPY = {
    "Gamma": lambda rng, concentration, rate: (
        rng.standard_gamma(concentration, dtype=rate.dtype) / rate
    ),
    "Beta": lambda rng, alpha, beta: rng.beta(alpha, beta),
    "Dirichlet": _numpy_dirichlet,
    "Poisson": lambda rng, rate: rng.poisson(rate),
    "Binomial": lambda rng, total_count, logits: rng.binomial(
        total_count.astype(int), special.expit(logits)
    ),
}


def races(scale: float) -> Iterator[Race]:
    size = int(1e6 * scale)
    return in_each_precision(lambda dtype: (_race(name, size, dtype) for name in _JAX))


def _race(name: str, size: int, dtype: str) -> Race:
    host, cls, key = arguments(name, size, dtype), getattr(families, name), jax.random.key(0)
    given = jax.device_put(host)
    mean, variance = np.asarray(cls(**given).mean()), np.asarray(cls(**given).variance())

    def judge(draws: Any, _: Any) -> tuple[float, str]:
        """The standardised draws' mean and variance, against 0 and 1."""
        z = (np.asarray(draws, float) - mean) / np.sqrt(variance)
        error = max(abs(z.mean()), abs(z.var() - 1))
        return error, "" if error < 20 / size**0.5 else "has wrong moments"

    return race(
        f"{name} draws, {size:,} values, {dtype}",
        {"expfam_jax": functools.partial(jax.jit(lambda k, a: cls(**a).sample(k)), key, given)},
        {"jax.random": functools.partial(jax.jit(_JAX[name]), key, **given)},
        judge,
        target=5 if name in ("Poisson", "Binomial") else 10,
        rounds=3,
        beside={"NumPy": functools.partial(_NUMPY[name], np.random.default_rng(0), **host)},
        pause=0,
        work=one_pass(host, mean),
    )
