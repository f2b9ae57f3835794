"""Rows of which only some entries are `seen`: their marginal density, and their statistics.

An independent entry that is missing drops out, so each column has a total weight of its own. Within
a full covariance it is replaced by its law given the rest of its row, which is the exact E step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special import HALF_LOG_TWO_PI
from expfam_jax._special.functions import matrices
from expfam_jax.families import (
    Distribution,
    Family,
    MultivariateNormal,
    MultivariateNormalIsotropic,
    Normal,
    Summary,
)
from expfam_jax.families._base import spoil_unless, trailing
from expfam_jax.families._base.batching import over_batch
from expfam_jax.families._fitting.moments import Variety, _root_mean_square
from expfam_jax.families._fitting.summary import summarize
from expfam_jax.models._mixture.parts import DIAGONAL, counted, each_part, joined


def seen_log_prob(
    family: Family,
    member: Any,
    x: Array,
    seen: Array,
    density: Callable[[Distribution, Array], Array],
    costs: Any = None,
) -> Array:
    """Of each row under one component, less the `costs` of the entries that it has."""
    total: Any = 0
    for i, (part, own, points, marks) in enumerate(each_part(family, member, x, seen)):
        if part._member in DIAGONAL:
            scale = jnp.broadcast_to(own._scales(), own.loc.shape)
            value = density(Normal._unchecked(loc=own.loc, scale=scale), points)
        elif part._member is MultivariateNormal:
            given = (own.loc, 1), (own._dense(), 2), (points, 1), (marks, 1)
            value, marks = over_batch(_marginal, *given), marks.any(axis=-1)
        else:
            event = tuple(range(-part._event_ndim(points.shape[1:]), 0))
            value, marks = spoil_unless(marks.all(event), density(own, points)), marks.any(event)
        value = value if costs is None else value - costs[i]
        total += jnp.where(marks, value, 0).reshape(len(x), -1).sum(axis=1)
    return total  # type: ignore[no-any-return]


def seen_summaries(
    family: Family, members: Any, block: Any, weights: Array, plain: Callable[..., Summary]
) -> list[Summary]:
    """For each part, summaries with axes (columns, ..., components). `plain` takes whole rows."""

    def column(family: Family, x: Array, seen: Array, trials: Array | None = None) -> Summary:
        return plain(family, x, weights * seen.reshape(len(x), -1).all(axis=1), trials)

    def completed(family: Family, loc: Array, covariance: Array, x: Array, seen: Array) -> Any:
        given = loc, covariance, weights * seen.any(axis=1)
        return jax.lax.map(lambda own: _completed(family, x, seen, *own), given)

    def inner(array: Array, ndim: int) -> tuple[Array, int]:
        return jnp.moveaxis(array, 0, -1 - ndim), ndim + 1

    found = []
    for part, own, x, seen in each_part(family, members, block.x, block.seen):
        if part._member is MultivariateNormal:
            given = inner(own.loc, 1), inner(own._dense(), 2), inner(x, 1), inner(seen, 1)
            found.append(part._over(completed, *given))
            continue
        unit = Normal._sized_family() if part._member in DIAGONAL else part
        ndim = unit._event_ndim(x.shape[1:])
        trials = () if block.trials is None else (inner(block.trials, 0),)
        found.append(unit._over(column, inner(x, ndim), inner(seen, ndim), *trials))
    return found


def as_one(family: Family, columns: list[Summary], pooled: Summary, count: Array) -> Summary:
    """One component's `seen_summaries` over all rows, as if no entry had been missing.

    A column in which it has no weight is fitted as well by any value, and takes the pooled one.
    """
    parts = []
    for (part, whole), own in zip(each_part(family, pooled), columns, strict=True):
        weights, blocks, variety = own.count, own._blocks, own._variety
        if part._member in DIAGONAL:
            scale = jnp.where(variety.varies, blocks[0].scale, 0)
            blocks = (blocks[0]._replace(scale=scale),)
            variety = Variety(variety.example, variety.varies.any(axis=-1))
        blocks = _where_weighed(weights, blocks, whole._blocks)
        some = weights.sum(axis=-1) if part._member in DIAGONAL else weights
        if part._member is MultivariateNormalIsotropic:
            shares = weights / jnp.where(some > 0, some, 1)[..., None]
            shared = over_batch(_root_mean_square, (shares, 1), (scale, 1))[..., None]
            scale = _where_weighed(some, jnp.broadcast_to(shared, scale.shape), blocks[0].scale)
            blocks = (blocks[0]._replace(scale=scale),)
        variety = _where_weighed(some, variety, whole._variety)
        parts.append(whole._replace(_blocks=blocks, _variety=variety))
    return counted(joined(family, pooled, parts), count)


def _where_weighed(weights: Array, ours: Any, theirs: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(trailing(weights > 0, a.ndim), a, b), ours, theirs)


def _factor(covariance: Array, seen: Array) -> Array:
    """Of the covariance of the entries that are seen, with the identity in the other places."""
    both = seen[..., None] & seen[..., None, :]
    return matrices.cholesky(jnp.where(both, covariance, matrices.identity(covariance)))


def _marginal(loc: Array, covariance: Array, x: Array, seen: Array) -> Array:
    lower = _factor(covariance, seen)
    z = matrices._solve_lower(lower, jnp.where(seen, x - loc, 0)[:, None])[:, 0]
    terms = 0.5 * z * z + jnp.log(matrices.diagonal(lower)) + HALF_LOG_TWO_PI
    return -jnp.sum(jnp.where(seen, terms, 0))


def _completed(
    family: Family, x: Array, seen: Array, loc: Array, covariance: Array, weights: Array
) -> Summary:
    """The expected summary of the whole rows, under one normal."""
    solve = partial(matrices._solve_lower, _factor(covariance, seen))
    cross = solve(jnp.where(seen[..., None], covariance, 0)).mT
    z = solve(jnp.where(seen, x - loc, 0)[..., None])[..., 0]
    x = jnp.where(seen | (weights == 0)[:, None], x, loc + matrices.apply(cross, z))
    unsure = jnp.where(seen[..., None] | seen[:, None], 0, covariance - matrices.gram(cross))
    summary: Summary = summarize(family, x, weights, weights.dtype, False)[0]
    shares = weights / jnp.where(summary.count > 0, summary.count, 1)
    (scatter,), spread = summary._blocks, jnp.sum(shares[:, None, None] * unsure, axis=0)
    return summary._replace(_blocks=(scatter._replace(value=scatter.value + spread),))
