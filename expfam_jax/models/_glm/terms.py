"""A response's terms for all rows at once, compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from expfam_jax._core.namespace import Array
from expfam_jax.families._base.batching import trailing
from expfam_jax.models._glm.response import Response


class Cases(NamedTuple):
    """All that a row has besides its columns."""

    y: Array
    shares: Array
    """The weights, as shares of their total."""
    offset: Array
    """Of shape (rows, k), or None."""
    known: dict[str, Array]
    """The family's known parameters that differ from row to row."""


class Survey(NamedTuple):
    """Weighted means, from which the solver takes its start and its scale."""

    unsupported: Array
    statistic: Array
    square: Array
    offset: Array
    known: dict[str, Array]


def over_rows(fn: Callable[..., Any], response: Response, cases: Cases, eta: Any = None) -> Any:
    """Map `fn(response, eta, y)`, with the offset added and the row's known parameters set."""
    if eta is not None and cases.offset is not None:
        eta = eta + cases.offset
    return jax.vmap(lambda known, *row: fn(response.knowing(known), *row))(
        cases.known, eta, cases.y
    )


def _weighted(shares: Array, values: Array) -> Array:
    """A row without weight may lie outside the domain."""
    shares = trailing(shares, values.ndim)
    return shares * jnp.where((shares == 0) & ~jnp.isfinite(values), 0, values)


def _total(shares: Array, values: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.sum(_weighted(shares, leaf), axis=0), values)


@jax.jit
def unsupported(response: Response, cases: Cases) -> Array:
    return ~over_rows(lambda r, _, y: r.family._in_support(y, cases.shares.dtype), response, cases)


@jax.jit
def survey(response: Response, cases: Cases) -> Survey:
    phi = over_rows(lambda r, _, y: r.core._phi(y, cases.shares.dtype), response, cases)
    offset = jnp.zeros_like(phi) if cases.offset is None else cases.offset
    values = phi, phi[:, :, None] * phi[:, None, :], offset, cases.known
    return Survey(jnp.any(unsupported(response, cases)), *_total(cases.shares, values))


@jax.jit
def slopes(response: Response, cases: Cases, eta: Array) -> tuple[Array, Array, Array]:
    """The mean loss, its slope in the intercept, and each row's part in that slope."""

    def one(response: Response, eta: Array, y: Array) -> tuple[Array, Array]:
        loss = response.loss(eta, y)
        if "domain" in response.core._functions:  # otherwise the loss itself shows it
            loss = jnp.where(response.core._in_domain(eta), loss, jnp.inf)
        return loss, response.slope(eta, y)

    loss, each = over_rows(one, response, cases, eta)
    each = _weighted(cases.shares, each)
    loss = _total(cases.shares, loss)
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf), each.sum(axis=0), each


@jax.jit
def curvatures(response: Response, cases: Cases, eta: Array) -> Array:
    each = over_rows(lambda r, eta, _: r.curvature(eta), response, cases, eta)
    return _weighted(cases.shares, jnp.maximum(each, 0) if eta.shape[1] == 1 else each)


@jax.jit
def misfit(response: Response, cases: Cases, eta: Array) -> Array:
    """The means of the deviance, of Pearson's statistic if dispersed, and else of log p(y)."""

    def one(response: Response, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        deviance, zero = 2 * response.half_deviance(eta, y), jnp.zeros((), eta.dtype)
        if response.dispersed:
            return deviance, response.slope(eta, y)[0] ** 2 / response.curvature(eta)[0, 0], zero
        return deviance, zero, response.member(eta, zero + 1)._log_prob(y, jnp.array(True))

    return jnp.stack(_total(cases.shares, over_rows(one, response, cases, eta)))


@jax.jit
def peak(response: Response, cases: Cases, dispersion: Array) -> Array:
    """The mean of log p(y) if each row's mean were its y."""

    def one(response: Response, _: None, y: Array) -> Array:
        eta = response.core._call("inverse", response.core._phi(y, y.dtype))
        return response.member(eta, dispersion)._log_prob(y, jnp.array(True))

    return _total(cases.shares, over_rows(one, response, cases))


@jax.jit
def means(response: Response, cases: Cases, eta: Array) -> tuple[Array, Array]:
    """Each row's prediction, and whether its η lies in the domain."""
    return over_rows(lambda r, eta, _: (r.mean(eta), r.core._in_domain(eta)), response, cases, eta)
