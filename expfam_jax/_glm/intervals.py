"""Intervals for a GLM's mean at new rows, and for new observations there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._glm.predictors import Predictors
from expfam_jax._glm.response import Response
from expfam_jax._glm.terms import Cases, over_rows
from expfam_jax._rows import sources
from expfam_jax._special import log1p
from expfam_jax._special.roots import bisect
from expfam_jax.families._base.batching import trailing

_ENTRIES, _NODES = 2**20, 25


def errors_of_eta(
    x: Predictors, intercept: bool, covariance: Any, basis: Any, white: Any
) -> np.ndarray:
    """NaN for a row that involves a coefficient with no finite variance."""
    source, fitted = x.source, x.fitted(intercept)
    step, parts = max(_ENTRIES // (len(fitted) + 1), 1), []
    unknown = ~np.isfinite(np.diagonal(covariance))
    if basis is None:
        basis, white = np.eye(len(unknown)), np.where(unknown | unknown[:, None], 0, covariance)
    basis, white = np.asarray(basis, float), np.asarray(white, float)
    for start in range(0, source.shape[0], step):
        rows = sources.as_array(source.take(slice(start, start + step)))[:, fitted]
        rows = np.column_stack([np.full(len(rows), float(intercept)), rows])
        whitened = rows @ basis
        variances = np.sum(whitened @ white * whitened, axis=1)
        parts.append(np.where(rows[:, unknown].any(axis=1), np.nan, variances))
    return np.sqrt(np.concatenate(parts).clip(0))


def of_observations(
    _: Any,
    data: tuple[Cases, Array, Array, Array],
    mask: Array,
    response: Response,
    chance: Array,
) -> tuple[None, Array]:
    """Quantiles of the mixture of the members over the normal error of each row's η."""
    cases, eta, error, dispersion = jax.tree.map(
        lambda a: jnp.where(trailing(mask, a.ndim), a, a[0]), data
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)

    def member_at(node: Any) -> Any:
        def one(response: Response, eta: Array, dispersion: Array) -> Any:
            return response.member(eta, dispersion)._attach(None), response.inside(eta)

        return over_rows(one, response, cases._replace(y=dispersion), eta + node * error[:, None])

    members, inside = jax.vmap(member_at)(nodes)
    central = jax.tree.map(lambda a: a[_NODES // 2], members)
    members = jax.tree.map(lambda a, b: jnp.where(trailing(inside, a.ndim), a, b), members, central)
    weights = weights[:, None] * inside / jnp.sum(weights[:, None] * inside, axis=0)
    tails = members._attach(response.family)._tails()
    goals = jnp.stack([chance, 1 - chance])[:, None, None] + 0 * weights
    each = tails.quantile(jnp.log(goals), log1p(-goals))

    def is_reached(y: Array) -> Array:
        below = jnp.exp(tails.at(y[:, None] + 0 * weights)[0])
        return jnp.sum(weights * below, axis=1) >= goals[:, 0]

    low, high = each.min(axis=1) - tails.discrete, each.max(axis=1)
    return None, bisect(is_reached, low, high, whole=tails.discrete)[1].T
