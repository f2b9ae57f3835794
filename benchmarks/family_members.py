"""Ordinary members to race on: a million numbers, each member with parameters of its own."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from benchmarks.family_peers import Arguments

ENTRIES = 10
"""The length of a vector family's point, which has a tenth as many members."""

# For each argument, the range of a log-uniform draw, or of a uniform one if it includes zero.
_SHAPE, _SCALE, _REAL = (0.3, 50.0), (0.1, 10.0), (-3.0, 3.0)
SPECIAL = {
    "Gamma": {"concentration": _SHAPE, "rate": _SCALE},
    "InverseGamma": {"concentration": _SHAPE, "scale": _SCALE},
    "ChiSquare": {"df": (1.0, 50.0)},
    "Chi": {"df": (1.0, 50.0)},
    "Beta": {"alpha": (1.0, 50.0), "beta": (1.0, 50.0)},
    "Dirichlet": {"concentration": _SHAPE},
    "Poisson": {"rate": (0.3, 1000.0)},
    "Binomial": {"total_count": (5.0, 1000.0), "logits": _REAL},
    "NegativeBinomial": {"total_count": (1.0, 50.0), "logits": _REAL},
    "Multinomial": {"total_count": (5.0, 1000.0), "logits": _REAL},
    "VonMises": {"loc": _REAL, "concentration": _SHAPE},
    "VonMisesFisher": {"direction": _REAL, "concentration": _SHAPE},
}
ELEMENTARY = {
    "Normal": {"loc": _REAL, "scale": _SCALE},
    "LogNormal": {"loc": _REAL, "scale": (0.1, 2.0)},
    "Exponential": {"rate": _SCALE},
    "InverseGaussian": {"loc": _SCALE, "concentration": _SCALE},
    "Bernoulli": {"logits": _REAL},
    "Categorical": {"logits": _REAL},
    "Geometric": {"logits": _REAL},
    "ContinuousBernoulli": {"logits": _REAL},
}
_VECTORS = {
    "Dirichlet": "concentration",
    "Multinomial": "logits",
    "Categorical": "logits",
    "VonMisesFisher": "direction",
}


def arguments(name: str, size: int, dtype: str, seed: int = 0) -> Arguments:
    """A count is the same for every seed, as KL needs."""
    members, drawn = size // ENTRIES if name in _VECTORS else size, {}
    for i, (key, (low, high)) in enumerate((SPECIAL | ELEMENTARY)[name].items()):
        rng = np.random.default_rng([i, 0 if key == "total_count" else seed])
        u = rng.random((members, ENTRIES) if _VECTORS.get(name) == key else members)
        value = low * (high / low) ** u if low > 0 else low + (high - low) * u
        if key == "direction":
            value /= np.linalg.norm(value, axis=-1, keepdims=True)
        drawn[key] = (np.round(value) if key == "total_count" else value).astype(dtype)
    return drawn


def in_each_precision(make: Callable[[str], Iterator]) -> Iterator:
    """With x64 off for float32, or some peers would widen it."""
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            yield from make(dtype)
