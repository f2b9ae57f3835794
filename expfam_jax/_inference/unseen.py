"""The part of a coefficient's variance that a sandwich cannot see.

Where a parameter is fitted to one cluster or one row alone, the residuals there add up to zero, so
the scores show none of its noise. Such a part of the information is a matrix like the Hessian.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.errors import warn

SHARE = 1e-3
"""A coefficient has no standard error if more than this share of its variance is unseen."""

_MATCH = 1e-7


def without_scores(hessian: Array, meat: Array, idle: Array, usual: Array) -> tuple[Array, Array]:
    """The information along which the scores vanish, and how near to that they come anywhere.

    `idle` is the curvature that no row gives, and `usual` what `meat` is as a multiple of the
    Hessian if the model is right.
    """
    hessian, meat, idle, usual = jax.lax.stop_gradient((hessian, meat, idle, usual))
    factor = jnp.linalg.cholesky(hessian)
    half = solve_triangular(factor, meat + usual * idle, lower=True)
    white = solve_triangular(factor, half.T, lower=True)
    sizes, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(white), white, 0))
    sizes = sizes / jnp.maximum(sizes[-1], usual)
    along = dot(factor, vectors * (sizes < max(1e-9, 64 * jnp.finfo(meat.dtype).eps)))
    return dot(along, along.T), sizes[0]


def within_one_cluster(
    information: Callable[[np.ndarray], np.ndarray], clusters: np.ndarray, sampled: Any = True
) -> np.ndarray:
    """The information along which a single cluster, of those `sampled`, has all of it.

    `information` is the Hessian with a factor on each row. With a random factor for each cluster,
    such a direction is an eigenvector whose eigenvalue is its cluster's factor. A second set of
    factors rules out chance.
    """
    marks = 1 + np.random.default_rng(0).random((2, clusters.max() + 1))
    whole = information(np.ones(len(clusters)))
    sizes, axes = np.linalg.eigh(whole)
    kept = sizes > 1e-12 * sizes[-1]
    white = axes[:, kept] / np.sqrt(sizes[kept])
    first, vectors = np.linalg.eigh(white.T @ information(marks[0, clusters]) @ white)
    vectors = white @ vectors
    second = np.sum(vectors * (information(marks[1, clusters]) @ vectors), axis=0)
    ranked = np.where(sampled, marks, 0)
    ranked = ranked[:, np.argsort(ranked[0])]
    nearest = ranked[:, np.searchsorted((ranked[0, 1:] + ranked[0, :-1]) / 2, first)]
    along = whole @ vectors[:, np.all(abs(nearest - [first, second]) < _MATCH, axis=0)]
    return along @ along.T


def is_unseen(influence: Any, hessian: Any, unseen: Any) -> Any:
    """For each coefficient, whose change with the gradient is a row of `influence`."""
    lost, whole = ((dot(influence, m) * influence).sum(axis=1) for m in (unseen, hessian))
    return lost > SHARE * whole


def warn_of(terms: str, unit: str, category: type[Warning]) -> None:
    warn(
        f"The standard errors of {terms} are unknown (NaN). They rest on a single {unit}, or on "
        "residuals that cancel, so the scores show none of their variance. This happens where a "
        f"level of a factor lies within one {unit}. The other errors stand. To test these terms, "
        "merge such levels, or use smaller clusters.",
        category,
    )
