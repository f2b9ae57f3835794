"""Conjugate priors on the components: what they add to a summary, and take from the objective.

A prior of so many `rows` is merged into each component's summary. The other kind gives each row a
`share` of prior to bring to its component. With a fixed number of rows, a variance of zero would
become one that falls as its component grows, and on a hundred constant columns the largest
component would swallow the others.

For a normal, a row's score then falls by ½ tr(RΣ⁻¹), and the M step adds R to Σ, where R is the
share of the columns' variances. Otherwise it falls by the share of KL(pooled ‖ component), and the
M step blends in the pooled summary.
"""

import math
import numbers
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._special.functions.matrices import diagonal, identity, invert_lower
from expfam_jax.families import (
    Binomial,
    Distribution,
    Family,
    Multinomial,
    MultivariateNormal,
    MultivariateNormalIsotropic,
    Summary,
)
from expfam_jax.families._base import same_values, trailing
from expfam_jax.families._fitting.summary import _solve, combine, summarize
from expfam_jax.models._mixture.parts import (
    DIAGONAL,
    NORMALS,
    attached,
    counted,
    detached,
    each_part,
    has_matrix,
    joined,
)
from expfam_jax.models._mixture.zeros import CHANCES

_SHARE = 1e-6
WIDENING = 1 / 8
"""By how much the diagonal of a pooled covariance is raised."""


class Spread(NamedTuple):
    """For each column of a normal: the root of its entry of R, and whether it is constant."""

    scale: Array
    constant: Array


class Prior(NamedTuple):
    """`summary` is fitted by `member`, and `spreads` has an entry for each part."""

    summary: Summary
    member: Distribution
    spreads: list[Spread | None]
    share: Array | None
    """None for a prior of so many rows, which is the count of its `summary`."""
    rescues: Array | None
    """Not None if a component gets the prior only once it has collapsed."""


def as_prior(prior: Any) -> Any:
    if prior is None or isinstance(prior, Summary) or (isinstance(prior, str) and prior == "auto"):
        return prior
    if isinstance(prior, bool) or not isinstance(prior, numbers.Real):
        raise TypeError(
            '`prior` must be "auto", None, a number that is not traced, or the Summary of imagined '
            f"rows that the family's `summarize` gives, but it is {prior!r}."
        )
    if not 0 <= float(prior) < np.inf:
        raise ValueError(f"`prior` must be finite and at least 0, but it is {prior}.")
    return float(prior) or None


def default_share(family: Family, dtype: np.dtype, widens: bool) -> float:
    """Float32 cannot factor a nearly singular matrix, unless the fit `widens` to float64."""
    if dtype != np.float32 or widens or not has_matrix(family):
        return _SHARE
    size = math.prod(family._event_shape or ())
    return max(1e-3, 16 * size**1.5 * float(np.finfo(dtype).eps))


@compiled(static_argnums=4)
def weak_prior(
    family: Family, pooled: Summary, example: Array, share: Array, rescues: bool
) -> tuple[Prior, Array]:
    """And the status of its member, which exists even if columns are constant at `example`."""
    parts, spreads = [], []
    for part, own, point in each_part(family, pooled, example):
        spread = _spread(part, own, share) if part._member in NORMALS else None
        parts.append(_varied(part, own, point) if spread is None else _widen(own, spread, False))
        spreads.append(spread)
    pooled = joined(family, pooled, parts)
    member, status = _solve(pooled._replace(family=family))
    return Prior(pooled, detached(member), spreads, share, share if rescues else None), status


@compiled
def prior_of_rows(family: Family, given: Summary, weights: Array) -> tuple[Prior, Array, Array]:
    """The prior in the units of `prepare`'s weights, whether it is of this family, and proper."""
    same = jnp.all(same_values(given.family, family))
    summary = jax.tree.map(
        lambda a: a.astype(weights.dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a,
        given._replace(family=None, _evidence=()),
    )
    summary = counted(summary, summary.count / weights.max())
    member, status = _solve(summary._replace(family=family))
    spreads: Any = [None for _ in each_part(family)]
    return Prior(summary, detached(member), spreads, None, None), same, jnp.all(status == Status.OK)


def regularized(family: Family, prior: Prior, summary: Summary, on: Array) -> Summary:
    """What one component is fitted to. If the prior is not `on`, only constant columns get it."""
    if prior.share is None:
        return combine(summary, prior.summary)  # type: ignore[no-any-return]
    parts, one = [], jnp.ones_like(prior.share)
    for (part, own, whole), spread in zip(
        each_part(family, summary, prior.summary), prior.spreads, strict=True
    ):
        if spread is not None:
            own = _widen(
                _settled(own, whole, spread) if part._member is MultivariateNormal else own,
                spread,
                on,
            )
        elif _is_blended(part, prior):
            own = counted(combine(counted(own, one), counted(whole, prior.share * on)), own.count)
        parts.append(own)
    return joined(family, summary, parts)  # type: ignore[no-any-return]


def costs(family: Family, prior: Prior, member: Distribution, on: Array) -> tuple[list[Any], Array]:
    """What each entry of a row pays, by part, and the sum over those that are not constant.

    For a prior of so many rows, it is the component as a whole that pays.
    """
    found, total = [], jnp.zeros_like(prior.summary.count)
    given = each_part(family, member, prior.member, prior.summary)
    for (part, own, centre, whole), spread in zip(given, prior.spreads, strict=True):
        if spread is not None:
            scale = _applied(spread, on)
            if part._member is MultivariateNormal:
                cost = jnp.sum((invert_lower(own._lower()) * scale[..., None, :]) ** 2, -2) / 2
            else:
                cost = (scale / (own._scales() if part._member in DIAGONAL else own.scale)) ** 2 / 2
            total += jnp.where(spread.constant, 0, cost).sum()
            found.append(cost.sum(axis=-1) if part._member is MultivariateNormal else cost)
        elif _is_blended(part, prior):
            if part._member in (Binomial, Multinomial):  # whose trials may vary by row
                trials: Any = sum(block.value for block in whole._blocks)
                trials = trials.sum(axis=-1) if part._member is Multinomial else trials
                centre = centre._replace(total_count=trials)
            weight = prior.summary.count if prior.share is None else prior.share
            found.append(jnp.where(on, weight * attached(centre, part)._kl(attached(own, part)), 0))
            total += found[-1].sum()
        else:
            found.append(jnp.zeros_like(total))
    return found, total


def constant_columns(prior: Prior) -> Any:
    """How many columns of normals are constant."""
    return sum(spread.constant.sum() for spread in prior.spreads if spread is not None)


def _is_blended(part: Family, prior: Prior) -> bool:
    """The likelihood of chances is bounded, so they need no rescue."""
    return prior.rescues is None or part._member not in CHANCES


def _spread(part: Family, pooled: Summary, share: Array) -> Spread:
    """A constant column has no unit to go by, so there it is 1."""
    (block,) = pooled._blocks
    if part._member is MultivariateNormal:
        scale = jnp.sqrt(diagonal(block.value) / (1 + WIDENING))
    elif part._member is MultivariateNormalIsotropic:
        shared = part._member._from_summary(part, (block,), pooled._variety.varies)[0]._scales()
        scale = jnp.broadcast_to(shared, block.scale.shape)
    else:
        scale = jnp.where(trailing(pooled._variety.varies, block.scale.ndim), block.scale, 0)
    return Spread(jnp.sqrt(share) * jnp.where(scale > 0, scale, 1), ~(scale > 0))


def _applied(spread: Spread, on: Any) -> Array:
    return jnp.where(spread.constant | on, spread.scale, 0)


def _settled(summary: Summary, pooled: Summary, spread: Spread) -> Summary:
    """A constant column has no spread, though the law that fills its gaps has the prior's."""
    (block,), constant = summary._blocks, spread.constant
    mean = jax.tree.map(partial(jnp.where, constant), pooled._blocks[0].mean, block.mean)
    value = jnp.where(constant[..., None] | constant[..., None, :], 0, block.value)
    return summary._replace(_blocks=(block._replace(mean=mean, value=value),))


def _widen(summary: Summary, spread: Spread, on: Any) -> Summary:
    (block,), variety, scale = summary._blocks, summary._variety, _applied(spread, on)
    if hasattr(block, "scale"):
        block = block._replace(scale=jnp.hypot(block.scale, scale))
    else:
        block = block._replace(value=block.value + scale[..., None] ** 2 * identity(block.value))
    varies = variety.varies | jnp.any(scale > 0, axis=range(variety.varies.ndim, scale.ndim))
    return summary._replace(_blocks=(block,), _variety=variety._replace(varies=varies))


def _varied(part: Family, pooled: Summary, point: Array) -> Summary:
    """A column of single numbers that no member fits stands for its value and two beside it."""
    dtype = pooled.count.dtype
    if part._event_ndim(point.shape):
        return pooled
    is_whole = part._member._discrete or part._indexed or part._discrete
    x = jnp.stack([point, point - 1, point + 1] if is_whole else [point, point / 2, point * 2])
    if part._member is Binomial:  # its trials may vary by row
        x = jnp.stack([0 * point, 0 * point, 0 * point + 1])
    x = jnp.where(part._over(lambda f, x: f._in_support(x, dtype), (x, 0)), x, point)
    near = summarize(part, x, jnp.ones(3, dtype), dtype, False)[0]
    solved = _solve(pooled._replace(family=part))[1] == Status.OK
    blocks, variety = jax.tree.map(
        lambda a, b: jnp.where(trailing(solved, a.ndim), a, b),
        (pooled._blocks, pooled._variety),
        (near._blocks, near._variety),
    )
    return pooled._replace(_blocks=blocks, _variety=variety)
