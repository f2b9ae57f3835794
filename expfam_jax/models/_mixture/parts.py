"""The independent parts of a row: a `Product`'s families, members, summaries and points, flat."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax import families
from expfam_jax.families import Distribution, Family, Product, Summary
from expfam_jax.families._base.batching import broadcast_member
from expfam_jax.families._custom.product import _points, parts_of

DIAGONAL = families.MultivariateNormalDiag, families.MultivariateNormalIsotropic
NORMALS = families.Normal, families.LogNormal, families.MultivariateNormal, *DIAGONAL


def each_part(family: Family, *values: Any) -> Iterator[tuple[Any, ...]]:
    """Each part's family, with its share of each of these members, summaries or arrays of rows."""
    if family._member is not Product:
        yield family, *values
        return
    parts = parts_of(family)
    for own in zip(parts, *(_divided(parts, value) for value in values), strict=True):
        yield from each_part(*own)


def joined(family: Family, like: Any, parts: Iterable[Any]) -> Any:
    """The member or summary `like`, with these in place of what `each_part` gives."""
    parts = iter(parts)
    if family._member is not Product:
        return next(parts)
    inner = parts_of(family)
    own = [joined(f, v, parts) for f, v in zip(inner, _divided(inner, like), strict=True)]
    if isinstance(like, Summary):
        return like._replace(_blocks=tuple((part._blocks, part._variety) for part in own))
    return like._replace(members=tuple(own))


def has_matrix(family: Family) -> bool:
    """Whether some part is a normal with a full covariance."""
    return any(part._member is families.MultivariateNormal for (part,) in each_part(family))


def detached(member: Distribution) -> Distribution:
    """Without any user's family, so that every leaf has the batch axes."""
    if isinstance(member, Product):
        return member._replace(members=tuple(map(detached, member.members)))
    return member._attach(None)


def attached(member: Distribution, family: Family) -> Distribution:
    if isinstance(member, Product):
        return member._replace(members=tuple(map(attached, member.members, parts_of(family))))
    return member._attach(family)


def with_trials(member: Distribution, trials: Array | None) -> Distribution:
    """A binomial or multinomial member for each of these numbers of trials, if there are any."""
    if trials is None:
        return member
    return broadcast_member(member, trials.shape)._replace(total_count=trials)


def counted(summary: Summary, count: Array) -> Summary:
    return summary._replace(_count=(count, jnp.zeros_like(count)))


def _divided(parts: tuple[Family, ...], value: Any) -> Any:
    if isinstance(value, Summary):
        return [value._replace(_blocks=own, _variety=variety) for own, variety in value._blocks]
    if isinstance(value, Product):
        return value.members
    return [None] * len(parts) if value is None else _points(parts, value)
