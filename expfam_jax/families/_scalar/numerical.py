"""A member's tails, mode and moments from its density alone, by `panels` or by `sums`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.memory import require_room
from expfam_jax.families._base import Definition, evaluation
from expfam_jax.families._base.batching import batch_leaves, with_leaves
from expfam_jax.families._scalar import panels, sums
from expfam_jax.families._scalar.panels import LogDensity
from expfam_jax.families._scalar.tails import Tails

_AT_ONCE = 32


def tails(member: Any) -> Tails:
    if member._is_discrete():
        return sums.tails(member._density(), _each(member, lambda _, __, bulk: bulk))
    require_room(
        "The panels", (*member.batch_shape, 1600), member._dtype(), "Use fewer members.", 4
    )
    return panels.tails(member._density(), _each(member, lambda _, __, found: found))


def mode(member: Any) -> Array:
    if member._is_discrete():
        return _each(member, lambda _, __, bulk: bulk.mode)
    return _each(member, lambda _, density, found: panels.mode(density, found))


def mean(member: Any) -> Array:
    return expectation(member, lambda _, x: x)


def variance(member: Any) -> Array:
    def about_mean(one: Any, density: LogDensity, found: Any) -> Array:
        centre = _expect(one)(density, found, lambda x: x)
        return _expect(one)(density, found, lambda x: (x - centre) ** 2)

    return _each(member, about_mean)


def expectation(member: Any, fn: Callable[[Any, Array], Array]) -> Array:
    """Of `fn(one member, x)`, which may be asked between whole numbers."""
    return _each(member, lambda one, *found: _expect(one)(*found, lambda x: fn(one, x)))


@jax.custom_jvp
def with_slopes(member: Any, draws: Array) -> Array:
    """Draws of a continuous member, which move with it as the quantiles that they are."""
    return draws


@with_slopes.defjvp
def _as_quantiles(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def quantiles(member: Any) -> Array:
        own = member._tails()
        return own.quantile(*jax.lax.stop_gradient(own.at(primals[1])))

    return with_slopes(*primals), jax.jvp(quantiles, primals[:1], tangents[:1])[1]


def log_density(member: Any) -> LogDensity:
    """Where it overflows, as far from all mass, it counts as outside the support."""

    def at(x: Array) -> Array:
        value = evaluation.log_prob(member, x, member._dtype())
        return jnp.where(value < np.inf, value, -np.inf)

    return at


def is_discrete(family: Definition) -> bool:
    """Whether, at some η, the masses at whole numbers sum to one, and those between them do not.

    For a density, the two sums miss one by about as much.
    """
    if family._indexed or family._counted:
        return True
    if is_traced(family):
        raise TypeError(
            "The arrays of this family are traced, so there is no telling whether it is one of "
            "whole numbers. Build it with `discrete=True` or `discrete=False`."
        )
    with jax.core.eval_context():
        (whole, between), size = map(np.asarray, _misses(family))
    tolerance = 100 * np.finfo(whole.dtype).eps * (1 + size)
    return bool(np.any((whole < tolerance) & (between > 30 * tolerance)))


@compiled
def _misses(family: Definition) -> tuple[Array, Array]:
    dtype = family._dtype()
    start, steps = family._start(dtype), np.array([0, -0.3, 0.3, -3, 3], dtype)[:, None]
    etas = jnp.concatenate([start + steps, start * 3 ** steps[1:]])
    x = (np.arange(-4096, 4096) + np.array([[0], [0.5]])).astype(dtype)
    phi, log_h = family._terms(x, dtype, 0)
    possible = family._over(lambda f, x: f._in_support(x, dtype), (x, 0))[..., None]
    partitions = jnp.where(jax.vmap(family._in_domain)(etas), jax.vmap(family._a)(etas), np.nan)
    logs = jnp.where(possible, dot(phi, etas.T) + log_h[..., None], -np.inf) - partitions
    return abs(jnp.exp(logs).sum(axis=1) - 1), abs(partitions)


def log_mass(member: Any) -> LogDensity:
    """Of a discrete member, and smooth between the whole numbers."""

    def at(x: Array) -> Array:
        family, whole = member._own_family(), jnp.round(x)
        possible = family._over(lambda f, k: f._in_support(k, x.dtype), (whole, 0))
        value = member._log_prob(jnp.where(possible, x, member._safe_point(x)), possible)
        return jnp.where(possible & (value < np.inf), value, -np.inf)

    return at


def _expect(member: Any) -> Callable[..., Array]:
    return sums.expect if member._is_discrete() else panels.expect


def _each(member: Any, fn: Callable[..., Any]) -> Any:
    """Of one member, its log density, and its bulk or its panels."""

    def one(own: Any) -> Any:
        density, hints = own._density(), jnp.asarray(own._landmarks(), own._dtype())
        if own._is_discrete():
            return fn(own, density, sums.find(density, jnp.round(hints)))
        return fn(own, density, panels.build(density, hints))

    return each(one, member)


def each(fn: Callable[..., Any], *members: Any) -> Any:
    """Map a function of single members over the batch that they share, a few at a time."""
    batch = members[0].batch_shape
    if not batch:
        return fn(*members)
    flat = [[a.reshape(-1, *a.shape[len(batch) :]) for a in batch_leaves(m)] for m in members]
    found = jax.lax.map(
        lambda leaves: fn(*map(with_leaves, members, leaves)),
        flat,
        batch_size=min(_AT_ONCE, math.prod(batch)),
    )
    return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), found)
