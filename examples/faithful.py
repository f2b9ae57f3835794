"""Held-out likelihood on Old Faithful: the kernel exponential family beside Gaussian KDEs.

Run `python examples/faithful.py faithful.csv`. The file has a header and two columns, the length
of each eruption and the wait after it, in minutes. R writes it with
`write.csv(faithful, "faithful.csv", row.names = FALSE)`. The data are from Härdle (1991); see also
Azzalini and Bowman (1990).

Every method has the same folds. For each held-out fold, its settings are chosen by
cross-validation over the other folds alone.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy import stats

from expfam_jax import kernels, models

Method = Callable[[Sequence[Any], np.ndarray, np.ndarray], Any]
"""From settings, training points and test points to log densities, a row for each setting."""

# Lengthscales and bandwidths are in standard deviations of the training points.
KERNEL_GRID = list(itertools.product([0.5, 1.0, 2.0], [1.0, 0.1, 0.01, 0.001]))
BANDWIDTHS = np.geomspace(0.05, 0.8, 17)


def normal(grid: Sequence[None], train: np.ndarray, test: np.ndarray) -> Any:
    return [stats.multivariate_normal(train.mean(axis=0), np.cov(train.T, ddof=0)).logpdf(test)]


def kde(grid: Sequence[Any], train: np.ndarray, test: np.ndarray) -> Any:
    """SciPy's estimate, whose bumps have the shape of the data's covariance."""
    return [stats.gaussian_kde(train.T, bandwidth).logpdf(test.T) for bandwidth in grid]


def product_kde(grid: Sequence[Any], train: np.ndarray, test: np.ndarray) -> Any:
    """Bumps along the axes, with a bandwidth for each."""
    scales = np.multiply(grid, train.std(axis=0))
    squares = np.tensordot(scales**-2, (test[:, None] - train) ** 2, (1, 2))
    volumes = len(train) * np.prod(np.sqrt(2 * np.pi) * scales, axis=1, keepdims=True)
    nearest = squares.min(axis=2)
    return np.log(np.exp((nearest[..., None] - squares) / 2).sum(axis=2) / volumes) - nearest / 2


def kernel_family(grid: Sequence[Any], train: np.ndarray, test: np.ndarray) -> Any:
    """NaN where a fit fails its check of the normaliser, so that no such setting is chosen."""
    return [_kernel_family(*setting, train, test) for setting in grid]


@jax.jit
def _kernel_family(lengthscale: Any, alpha: Any, train: Any, test: Any) -> jax.Array:
    k, key = kernels.RBF(lengthscale * train.std(axis=0)), jax.random.key(0)
    return models.kernel_family(k, train, key=key, alpha=alpha, rank=64, nodes=4096).log_prob(test)


METHODS: dict[str, tuple[Method, Sequence[Any]]] = {
    "Kernel exponential family": (kernel_family, KERNEL_GRID),
    "KDE, Scott's rule": (kde, ["scott"]),
    "KDE, cross-validated bandwidth": (kde, list(BANDWIDTHS)),
    "KDE, cross-validated per column": (product_kde, list(itertools.product(BANDWIDTHS, repeat=2))),
    "Normal": (normal, [None]),
}


def held_out(
    method: Method, grid: Sequence[Any], x: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, list[Any]]:
    """Each point's log density under a model that never saw its fold, and each fold's setting."""
    count = fold.max() + 1
    inner = np.zeros((count, len(grid)))
    # A fit without folds i and j scores j for the choice in i, and i for the choice in j.
    for i, j in itertools.combinations(range(count), 2) if len(grid) > 1 else ():
        out = (fold == i) | (fold == j)
        scores = np.asarray(method(grid, x[~out], x[out]))
        inner[i] += scores[:, fold[out] == j].sum(axis=1)
        inner[j] += scores[:, fold[out] == i].sum(axis=1)
    chosen, result = [grid[best] for best in np.nanargmax(inner, axis=1)], np.empty(len(x))
    for i, setting in enumerate(chosen):
        result[fold == i] = method([setting], x[fold != i], x[fold == i])[0]
    return result, chosen


def compare(x: np.ndarray, methods: dict[str, Any], folds: int) -> dict[str, np.ndarray]:
    fold = np.random.default_rng(0).permutation(len(x)) % folds
    print(f"Mean held-out log density of {len(x)} points in {folds} folds, in nats")
    print(f"{'':32}{'mean':>7}  {'less the first':16} commonest setting")
    scores = {}
    for name, (method, grid) in methods.items():
        scores[name], chosen = held_out(method, grid, x, fold)
        gap = scores[name] - next(iter(scores.values()))
        shown = f"{gap.mean():+.3f} ± {stats.sem(gap):.3f}" if len(scores) > 1 else ""
        setting = np.round(max(chosen, key=chosen.count), 4).tolist() if len(grid) > 1 else ""
        print(f"{name:32}{scores[name].mean():7.3f}  {shown:16} {setting}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", help="the path of faithful.csv")
    compare(np.loadtxt(parser.parse_args().csv, delimiter=",", skiprows=1), METHODS, folds=4)
