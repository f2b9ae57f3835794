"""Weighted sums over one block of rows, the same for NumPy's blocks and for a whole JAX array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.namespace import Array, dot, host_float64, namespace
from expfam_jax._core.sums import weighted_sum
from expfam_jax.families._batching import trailing
from expfam_jax.maxent._features import Dense
from expfam_jax.models._glm.response import Response

_LEAST_ROWS = 1024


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


def survey(response: Response, cases: Cases) -> Survey:
    return _run(_survey, response, cases)


def gradient(
    response: Response, cases: Cases, x: Array, coefficients: Array
) -> tuple[Array, Array]:
    """The loss and its gradient in `coefficients`, whose first row is the intercept."""
    loss, total, slopes = _run(_slopes, response, cases, predictor(x, coefficients))
    if namespace(x) is np:
        products = slopes[: len(x)].T @ x
    else:
        products = jax.vmap(weighted_sum, (1, None))(slopes, x)
    return loss, namespace(x).concatenate([total[None], products.T])


def hessian(response: Response, cases: Cases, x: Array, coefficients: Array) -> Array:
    """Of shape (k, k, 1 + columns, 1 + columns)."""
    xp, k = namespace(x), coefficients.shape[1]
    curvature = _run(_curvatures, response, cases, predictor(x, coefficients))[: len(x)]

    def moments(weights: Array) -> Array:
        halved = k == 1 and xp is np  # only then are the weights never negative
        second = Dense(x).gram(weights) if halved else dot(x.T * weights, x)
        first = Dense(x).rmatvec(weights)[None]
        return xp.block([[weights.sum().reshape(1, 1), first], [first.T, second]])

    rows, columns = np.triu_indices(k)
    pairs = curvature[:, rows, columns].T
    upper = np.stack(list(map(moments, pairs))) if xp is np else jax.lax.map(moments, pairs)
    place = np.zeros((k, k), np.int32)
    place[rows, columns] = place[columns, rows] = range(len(rows))
    return upper[place]


def misfit(response: Response, cases: Cases, x: Array, coefficients: Array) -> Array:
    """The deviance, Pearson's statistic, and the log-likelihood less any part in the dispersion."""
    return _run(_misfit, response, cases, predictor(x, coefficients))


def dispersed_likelihood(response: Response, cases: Cases, dispersion: Array) -> Array:
    """The log-likelihood if each row's mean were its y."""
    return _run(_peak, response, cases, shared=(dispersion,))


def unsupported(response: Response, cases: Cases) -> Array:
    return _run(_unsupported, response, cases)[: len(cases.y)]


def means(response: Response, cases: Cases, eta: Array) -> tuple[Array, Array]:
    """Each row's prediction, and whether its η lies in the domain."""
    mean, inside = _run(_means, response, cases, eta)
    return mean[: len(eta)], inside[: len(eta)]


def predictor(x: Array, coefficients: Array) -> Array:
    return dot(x, coefficients[1:]) + coefficients[0]


def over_rows(fn: Callable[..., Any], response: Response, cases: Cases, eta: Any = None) -> Any:
    """Map `fn(response, eta, y)`, with the offset added and the row's known parameters set."""
    if eta is not None and cases.offset is not None:
        eta = eta + cases.offset
    return jax.vmap(lambda known, *row: fn(response.knowing(known), *row))(
        cases.known, eta, cases.y
    )


def _run(
    kernel: Callable[..., Any], response: Response, *rows: Any, shared: tuple[Any, ...] = ()
) -> Any:
    """Host blocks are padded to a power of two, so that a new row count seldom compiles."""
    count = len(rows[0].shares)
    if namespace(rows[0].shares) is not np:
        return kernel(response, *rows, *shared)
    size = max(_LEAST_ROWS, 1 << (count - 1).bit_length())
    if size > count:
        index = np.minimum(np.arange(size), count - 1)
        cases, *rest = jax.tree.map(lambda leaf: leaf[index], rows)
        cases.shares[count:] = 0
        rows = cases, *rest
    with host_float64():
        return jax.tree.map(np.asarray, kernel(response, *rows, *shared))


def _weighted(shares: Array, values: Array) -> Array:
    """A row without weight may lie outside the domain."""
    shares = trailing(shares, values.ndim)
    return shares * jnp.where((shares == 0) & ~jnp.isfinite(values), 0, values)


def _total(shares: Array, values: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.sum(_weighted(shares, leaf), axis=0), values)


@jax.jit
def _unsupported(response: Response, cases: Cases) -> Array:
    return ~over_rows(lambda r, _, y: r.family._in_support(y, cases.shares.dtype), response, cases)


@jax.jit
def _survey(response: Response, cases: Cases) -> Survey:
    phi = over_rows(lambda r, _, y: r.core._phi(y, cases.shares.dtype), response, cases)
    offset = jnp.zeros_like(phi) if cases.offset is None else cases.offset
    values = phi, phi[:, :, None] * phi[:, None, :], offset, cases.known
    return Survey(jnp.any(_unsupported(response, cases)), *_total(cases.shares, values))


@jax.jit
def _slopes(response: Response, cases: Cases, eta: Array) -> tuple[Array, Array, Array]:
    def one(response: Response, eta: Array, y: Array) -> tuple[Array, Array]:
        loss = response.loss(eta, y)
        if "domain" in response.core._functions:  # otherwise the loss itself shows it
            loss = jnp.where(response.core._in_domain(eta), loss, jnp.inf)
        return loss, response.slope(eta, y)

    loss, slopes = over_rows(one, response, cases, eta)
    slopes = _weighted(cases.shares, slopes)
    loss = _total(cases.shares, loss)
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf), slopes.sum(axis=0), slopes


@jax.jit
def _curvatures(response: Response, cases: Cases, eta: Array) -> Array:
    curvatures = over_rows(lambda r, eta, _: r.curvature(eta), response, cases, eta)
    return _weighted(cases.shares, jnp.maximum(curvatures, 0) if eta.shape[1] == 1 else curvatures)


@jax.jit
def _misfit(response: Response, cases: Cases, eta: Array) -> Array:
    def one(response: Response, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        deviance, zero = 2 * response.half_deviance(eta, y), jnp.zeros((), eta.dtype)
        if response.dispersed:
            return deviance, response.slope(eta, y)[0] ** 2 / response.curvature(eta)[0, 0], zero
        return deviance, zero, response.member(eta, zero + 1)._log_prob(y, jnp.array(True))

    return jnp.stack(_total(cases.shares, over_rows(one, response, cases, eta)))


@jax.jit
def _peak(response: Response, cases: Cases, dispersion: Array) -> Array:
    def one(response: Response, _: None, y: Array) -> Array:
        eta = response.core._call("inverse", response.core._phi(y, y.dtype))
        return response.member(eta, dispersion)._log_prob(y, jnp.array(True))

    return _total(cases.shares, over_rows(one, response, cases))


@jax.jit
def _means(response: Response, cases: Cases, eta: Array) -> tuple[Array, Array]:
    return over_rows(lambda r, eta, _: (r.mean(eta), r.core._in_domain(eta)), response, cases, eta)
