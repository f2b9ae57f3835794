"""Posteriors and evidence for normal and exponential data, from means and spreads about them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.errors import nan_unless
from expfam_jax._special import HALF_LOG_TWO_PI, Definite, log1p, log_ratio
from expfam_jax._special.functions import matrices
from expfam_jax._special.functions.multigamma import halves
from expfam_jax._special.functions.rises import log_gamma_moment, log_growth, scaled_rise
from expfam_jax.families._base import average, spoil_unless, trailing
from expfam_jax.families._catalogue.gamma import Gamma
from expfam_jax.families._catalogue.normal import Normal
from expfam_jax.families._catalogue.normal_gamma import NormalGamma
from expfam_jax.families._catalogue.normal_wishart import NormalWishart
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import Deviation, Mean, Summary


def waiting_posterior(prior: Gamma, n: Array, data: Mean) -> dict[str, Array]:
    return {"concentration": prior.concentration + n, "rate": prior.rate + n * data.value[..., 0]}


def waiting_evidence(prior: Gamma, n: Array, data: Mean) -> Array:
    return log_gamma_moment(prior.concentration, prior.rate, n, n * data.value[..., 0])


class Measurements(NamedTuple):
    """Rows with known standard deviations σ."""

    spread: Deviation
    """With each row weighted by 1/σ²."""
    scale: Array
    """The one σ that would make the mean as certain."""
    log_scale: Array
    """The mean of log σ."""


def measurements(family: Family, x: Array, weights: Array) -> Measurements:
    scale, weights = jnp.broadcast_to(family._known["scale"], x.shape), trailing(weights, x.ndim)
    least = jax.lax.stop_gradient(jnp.min(jnp.where(weights > 0, scale, jnp.inf), axis=0))
    far = jnp.finfo(x.dtype).max ** 0.5 / 2  # only a row with no weight can be so much more precise
    precisions = weights * jnp.minimum(least / scale, far) ** 2
    precision = jnp.sum(precisions, axis=0)
    spread = Deviation.of(precisions / precision, x)
    return Measurements(spread, least / jnp.sqrt(precision), average(weights, jnp.log(scale)))


def summarised_measurements(summary: Summary, scale: Array) -> Measurements:
    return Measurements(summary._blocks[0], scale, jnp.log(scale))


def location_posterior(prior: Normal, n: Array, data: Measurements) -> dict[str, Array]:
    ours, theirs, unit = _precisions(prior, n, data)
    loc = _pooled(prior.loc, ours, data.spread.mean, theirs)
    return {"loc": loc, "scale": prior.scale * (data.scale / unit) / jnp.sqrt(ours + theirs)}


def location_evidence(prior: Normal, n: Array, data: Measurements) -> Array:
    ours, theirs, unit = _precisions(prior, n, data)
    misfit = n * (data.spread.mean.offset(prior.loc) / unit) ** 2 / (ours + theirs)
    weak = theirs > ours  # where `ours` may have underflowed
    growth = jnp.where(
        weak,
        2 * log_ratio(unit * jnp.sqrt(ours + theirs), data.scale),
        log1p(theirs / jnp.where(weak, 1, ours)),
    )
    row = data.log_scale + HALF_LOG_TWO_PI + 0.5 * (data.spread.scale / data.scale) ** 2
    return -n * row - 0.5 * (growth + misfit)


def normal_gamma_posterior(prior: NormalGamma, n: Array, data: Deviation) -> dict[str, Array]:
    return {
        "loc": _pooled(prior.loc, prior.precision_scale, data.mean, n),
        "precision_scale": prior.precision_scale + n,
        "concentration": prior.concentration + n / 2,
        "rate": prior.rate + _squares(prior, n, data) / 2,
    }


def normal_gamma_evidence(prior: NormalGamma, n: Array, data: Deviation) -> Array:
    moment = log_gamma_moment(prior.concentration, prior.rate, n / 2, _squares(prior, n, data) / 2)
    return moment - 0.5 * log_growth(prior.precision_scale, n) - n * HALF_LOG_TWO_PI


def normal_wishart_posterior(prior: NormalWishart, n: Array, data: Scatter) -> dict[str, Array]:
    step = data.mean.offset(prior.loc)
    pull = _in_series(prior.precision_scale, n)[..., None] * step
    squares = matrices.invert(prior.scale_matrix) + n * data.value + matrices.outer(pull, step)
    return {
        "loc": _pooled(prior.loc, prior.precision_scale[..., None], data.mean, n),
        "precision_scale": prior.precision_scale + n,
        "concentration": prior.concentration + n,
        "scale_matrix": spoil_unless(
            matrices.is_resolved(squares, matrices.diagonal(squares)), matrices.invert(squares)
        ),
    }


def normal_wishart_evidence(prior: NormalWishart, n: Array, data: Scatter) -> Array:
    root, weight = matrices.cholesky(prior.scale_matrix), prior.precision_scale
    shift = _in_series(weight, n), data.mean.offset(prior.loc)
    value = wishart_evidence(root, prior.concentration, n, data.value, *shift)
    return value - 0.5 * root.shape[-1] * log_growth(weight, n)


def wishart_evidence(
    root: Array, freedom: Array, n: Array, scatter: Array, weight: Array, step: Array
) -> Array:
    """Of n centred rows whose squares sum to n · scatter + weight · step stepᵀ.

    It works in coordinates where the prior's scale matrix, root rootᵀ, is I. The step stays out of
    the matrix, which it could swamp.
    """
    added = n * matrices.product(root.mT, matrices.product(scatter, root))
    both = Definite(added + matrices.identity(added))
    excess = matrices.diagonal(added) - matrices.total(
        jnp.tril(both.factor, -1) ** 2
    )  # of each pivot over 1
    distance = weight * both.distance(matrices.apply(root.mT, step))
    a = freedom[..., None] / 2 - halves(both.size, n)
    logs = log_ratio(
        matrices.diagonal(root) * jnp.sqrt((a + n / 2) / math.pi), matrices.diagonal(both.factor)
    )
    spread = matrices.total(scaled_rise(a, n / 2) + n * logs) - 0.5 * freedom * matrices.total(
        log1p(excess)
    )
    shift = (freedom + n) * log1p(distance)
    return nan_unless(
        matrices.is_resolved(both.given, matrices.diagonal(both.given)), spread - 0.5 * shift
    )


def normal_wishart_predictive(prior: NormalWishart, x: Array) -> Array:
    """All points share a scatter of zero, and so one factorisation."""
    point = Scatter(Mean.plain(x), jnp.zeros(2 * x.shape[-1:], x.dtype))
    return normal_wishart_evidence(prior, jnp.ones((), x.dtype), point)


def _precisions(prior: Normal, n: Array, data: Measurements) -> tuple[Array, Array, Array]:
    """Those of the prior and of the data's mean, scaled so as not to overflow, and the unit."""
    unit = jax.lax.stop_gradient(jnp.where(n > 0, jnp.maximum(prior.scale, data.scale), data.scale))
    return (data.scale / unit) ** 2, n * (prior.scale / unit) * (prior.scale / unit), unit


def _squares(prior: NormalGamma, n: Array, data: Deviation) -> Array:
    step = data.mean.offset(prior.loc)
    return n * data.scale * data.scale + _in_series(prior.precision_scale, n) * step * step


def _in_series(a: Array, b: Array) -> Array:
    """1 / (1/a + 1/b), for a > 0 and b ≥ 0."""
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return small / (1 + small / large)


def _pooled(loc: Array, ours: Array, mean: Mean, theirs: Array) -> Array:
    """The weighted mean. Starting from the heavier side, it cannot cancel."""
    step, both = mean.offset(loc), ours + theirs
    from_data = mean.high + (mean.low + step * (ours / both))
    return jnp.where(theirs > ours, from_data, loc - step * (theirs / both))
