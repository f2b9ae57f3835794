"""Posteriors and evidence for normal data whose mean, or whose covariance matrix, is known."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import HALF_LOG_TWO_PI, Definite
from expfam_jax._special.functions import matrices
from expfam_jax._special.functions.rises import log_gamma_moment
from expfam_jax.families._base import average, spoil_unless
from expfam_jax.families._catalogue.gamma import Gamma, InverseGamma
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.scatter import Location, Scatter
from expfam_jax.families._catalogue.wishart import WishartKind
from expfam_jax.families._conjugacy.continuous import wishart_evidence
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import Mean, Summary


def mean_square(family: Family, x: Array, weights: Array) -> Array:
    return average(weights, (x - family._known["loc"]) ** 2)


def summarised_mean_square(summary: Summary, loc: Array) -> Array:
    spread = summary._blocks[0]
    return spread.scale**2 + spread.mean.offset(loc) ** 2


def precision_rate(prior: Gamma | InverseGamma) -> Array:
    return prior.rate if isinstance(prior, Gamma) else prior.scale


def spread_posterior(prior: Gamma | InverseGamma, n: Array, square: Array) -> dict[str, Array]:
    values = prior.concentration + n / 2, precision_rate(prior) + n / 2 * square
    return dict(zip(prior._constraints, values, strict=True))


def spread_evidence(prior: Gamma | InverseGamma, n: Array, square: Array) -> Array:
    moment = log_gamma_moment(prior.concentration, precision_rate(prior), n / 2, n / 2 * square)
    return moment - n * HALF_LOG_TWO_PI


def residuals(family: Family, x: Array, weights: Array) -> Scatter:
    return Scatter.of(weights, x - family._known["loc"])


def summarised_residuals(summary: Summary, loc: Array) -> Scatter:
    scatter = summary._blocks[0]
    return Scatter(Mean.plain(-scatter.mean.offset(loc)), scatter.value)


def matrix_posterior(prior: WishartKind, n: Array, data: Scatter) -> dict[str, Array]:
    added = data.value + matrices.outer(data.mean.value, data.mean.value)
    squares = prior._wishart_scale().inverse().dense() + n * added
    member = prior._replace(
        concentration=jnp.broadcast_to(prior.concentration + n, squares.shape[:-2]),
        _matrix=_resolved(squares),
        _form="scale_matrix" if prior._inverted else "rate_matrix",
    )
    return member._in_form(prior._form)._arguments()


def matrix_evidence(prior: WishartKind, n: Array, data: Scatter) -> Array:
    root = prior._wishart_scale().root()
    return wishart_evidence(root, prior.concentration, n, data.value, n, data.mean.value)


def matrix_predictive(prior: WishartKind, x: Array, loc: Array) -> Array:
    """All points share a scatter of zero, and so one factorisation."""
    point = Scatter(Mean.plain(x - loc), jnp.zeros(2 * x.shape[-1:], x.dtype))
    return matrix_evidence(prior, jnp.ones((), x.dtype), point)


class Vectors(NamedTuple):
    """Rows with known covariances."""

    location: Location
    log_det: Array
    """The mean over the rows, of their covariances."""


def covariance_of(known: dict[str, Array]) -> Definite:
    ((form, matrix),) = known.items()
    return MultivariateNormal._unchecked(_matrix=matrix, _form=form)._scale()


def vectors(family: Family, x: Array, weights: Array) -> Vectors:
    covariance = covariance_of(family._known)
    if covariance.given.ndim <= x.ndim:
        return _sharing(Scatter.of(weights, x), covariance)
    precisions = jnp.broadcast_to(covariance.inverse().dense(), x.shape + x.shape[-1:])
    return Vectors(Location.of(weights, x, precisions), average(weights, covariance.log_det()))


def summarised_vectors(summary: Summary, **known: Array) -> Vectors:
    return _sharing(summary._blocks[0], covariance_of(known))


def mean_posterior(prior: MultivariateNormal, n: Array, data: Vectors) -> dict[str, Array]:
    ours, theirs, mean = prior._dense_inverse(), n * data.location.precision, data.location.mean
    precision, step = _resolved(ours + theirs), mean.offset(prior.loc)
    covariance = matrices.invert(precision)
    to_data, to_prior = (
        matrices.apply(covariance, matrices.apply(p, step)) for p in (theirs, ours)
    )
    # Starting from the nearer side, it cannot cancel.
    nearer = abs(to_prior) < abs(to_data)
    loc = jnp.where(nearer, mean.high + (mean.low + to_prior), prior.loc - to_data)
    precision = jnp.broadcast_to(precision, loc.shape + loc.shape[-1:])
    member = prior._replace(loc=loc, _matrix=precision, _form="precision_matrix")
    return member._in_form(prior._form)._arguments()


def mean_evidence(prior: MultivariateNormal, n: Array, data: Vectors) -> Array:
    """In coordinates where the covariance of a row is I."""
    whitener = matrices.cholesky(data.location.precision).mT
    added = n * matrices.gram(matrices.product(whitener, prior._scale().root()))
    both = Definite(added + matrices.identity(added))
    misfit = n * both.distance(matrices.apply(whitener, data.location.mean.offset(prior.loc)))
    row = both.size * HALF_LOG_TWO_PI + 0.5 * (data.log_det + data.location.value)
    return -n * row - 0.5 * (both.log_det() + misfit)


def mean_predictive(prior: MultivariateNormal, x: Array, **known: Array) -> Array:
    member = MultivariateNormal._of(prior.loc, prior._dense() + covariance_of(known).dense())
    return member._log_prob(x, jnp.ones(x.shape[:-1], bool))


def _sharing(scatter: Scatter, covariance: Definite) -> Vectors:
    precision = covariance.inverse().dense()
    misfit = matrices.total(matrices.total(precision * scatter.value))
    return Vectors(Location(precision, scatter.mean, misfit), covariance.log_det())


def _resolved(matrix: Array) -> Array:
    return spoil_unless(matrices.is_resolved(matrix, matrices.diagonal(matrix)), matrix)
