"""Kernels in scikit-learn's spelling: by name, and with `__` paths to their fields."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax import kernels
from expfam_jax.kernels import Kernel

_NAMES = (
    "linear",
    "poly",
    "polynomial",
    "rbf",
    "sigmoid",
    "laplacian",
    "cosine",
    "chi2",
    "additive_chi2",
    "precomputed",
)


def named_kernel(name: str, gamma: Any, degree: Any, coef0: Any, x: np.ndarray) -> Kernel:
    """The kernel that scikit-learn means by these arguments, on the training points `x`."""
    if name not in _NAMES:
        raise ValueError(
            f"`kernel` must be one of {', '.join(map(repr, _NAMES))}, a kernel or a function of "
            f"two points, but it is {name!r}."
        )
    if name == "linear":
        return kernels.Linear()
    if name == "cosine":
        return kernels.Cosine()
    if name == "additive_chi2":
        return kernels.from_function(_additive_chi2)
    gamma = 1.0 if name == "chi2" and gamma is None else _gamma(gamma, x)
    if gamma == 0 and name in ("rbf", "laplacian", "chi2"):
        return kernels.Constant(1.0)
    if name == "rbf":
        return kernels.RBF(math.sqrt(0.5 / gamma))
    if name == "laplacian":
        return kernels.Laplacian(1 / gamma)
    if name == "chi2":
        return kernels.ChiSquared(gamma)
    if not (isinstance(coef0, numbers.Real) and math.isfinite(coef0)):
        raise ValueError(f"`coef0` must be a finite number, but it is {coef0!r}.")
    if name == "sigmoid":
        if gamma == 0:
            return kernels.from_function(Partial(_power, 0.0, math.tanh(coef0), 1.0))
        return kernels.Sigmoid(scale=gamma, offset=coef0)
    if not (isinstance(degree, numbers.Real) and 0 <= float(degree) < math.inf):
        raise ValueError(f"`degree` must be a number that is not negative, but it is {degree!r}.")
    if coef0 < 0 or gamma == 0 or degree == 0 or degree % 1:  # outside `Polynomial`'s domain
        return kernels.from_function(Partial(_power, gamma, float(coef0), float(degree)))
    return kernels.Polynomial(int(float(degree)), scale=gamma, offset=coef0)


def precomputed(matrix: np.ndarray) -> tuple[Kernel, np.ndarray]:
    """A kernel that looks up a Gram matrix, and its points: the numbers of the rows."""
    rows = np.arange(len(matrix), dtype=matrix.dtype)[:, None]
    return kernels.from_function(Partial(_entry, matrix)), rows


def _entry(matrix: Array, a: Array, b: Array) -> Array:
    return jnp.asarray(matrix)[a[0].astype(np.int32), b[0].astype(np.int32)]


def _power(gamma: float, coef0: float, degree: float, a: Array, b: Array) -> Array:
    return (gamma * (a @ b) + coef0) ** degree


def _additive_chi2(a: Array, b: Array) -> Array:
    total = -jnp.sum((a - b) ** 2 / jnp.where(a + b > 0, a + b, 1))
    return jnp.where((a >= 0).all() & (b >= 0).all(), total, jnp.nan)


def _gamma(gamma: Any, x: np.ndarray) -> float:
    if gamma is None or (isinstance(gamma, str) and gamma in ("auto", "scale")):
        variance = float(x.var(dtype=np.float64)) if gamma == "scale" else 1.0
        return 1 / (x.shape[1] * variance) if variance else 1.0
    if not (isinstance(gamma, numbers.Real) and 0 <= float(gamma) < math.inf):
        raise ValueError(
            f"`gamma` must be at least 0, 'scale', 'auto' or None, but it is {gamma!r}."
        )
    return float(gamma)


def kernel_params(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every field at or below `node`, by its path."""
    for name, value in _children(node).items():
        yield f"{path}__{name}", value
        yield from kernel_params(value, f"{path}__{name}")


def with_params(node: Any, path: str, changes: dict[str, Any]) -> Any:
    """A copy of `node` with the fields at these paths changed."""
    children = _children(node)
    below: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        name, _, rest = key.removeprefix(f"{path}__").partition("__")
        if name not in children:
            valid = [known for known, _ in kernel_params(node, path)]
            cure = f"Use one of {valid}." if valid else "It has no parameters of its own."
            raise ValueError(f"Invalid parameter {key!r} for {path}={node!r}. {cure}")
        if rest:
            below.setdefault(name, {})[key] = value
        else:
            children[name] = value
    for name, deeper in below.items():
        children[name] = with_params(children[name], f"{path}__{name}", deeper)
    if set(inspect.signature(type(node)).parameters) == set(children):
        return type(node)(**children)  # which checks the static fields too
    changed = node._replace(**children)
    changed._store(**children)
    return changed


def _children(node: Any) -> dict[str, Any]:
    if not isinstance(node, Kernel):
        return {}
    names = [field.name for field in dataclasses.fields(node)]
    return {name: getattr(node, name) for name in names if name[0] != "_"}
