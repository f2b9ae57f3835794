"""E[log p(x | θ)] under a conjugate prior, as `(family, prior, x)` for each pair.

Each is the log-likelihood at the mean of θ, less Jensen's gaps. Those are small where the prior is
sharp, so nothing large cancels.
"""

import jax.numpy as jnp
from jax import Array

from expfam_jax._special import HALF_LOG_TWO_PI, log_ratio
from expfam_jax._special.functions import matrices
from expfam_jax._special.functions.gamma import log_minus_digamma
from expfam_jax._special.functions.logistic import entries, total
from expfam_jax.families._catalogue.beta import Beta
from expfam_jax.families._catalogue.dirichlet import Dirichlet
from expfam_jax.families._catalogue.gamma import Gamma, InverseGamma
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.normal import Normal
from expfam_jax.families._catalogue.normal_gamma import NormalGamma
from expfam_jax.families._catalogue.normal_wishart import NormalWishart
from expfam_jax.families._catalogue.wishart import WishartKind
from expfam_jax.families._conjugacy.counts import categorical_predictive
from expfam_jax.families._conjugacy.half_known import covariance_of, precision_rate
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family


def trials(family: Family, prior: Beta | Dirichlet, x: Array) -> Array:
    a = prior._natural()
    if isinstance(prior, Beta):
        logits = log_ratio(prior.alpha, prior.beta)
    else:
        logits = log_ratio(a, jnp.max(a, axis=-1, keepdims=True))
    counts = family._member._tally(family, x[None], jnp.ones(1, x.dtype)).counts.value
    member = family._member._from_logits(logits, **family._known)
    return _at(member, x) - jnp.sum(counts * _gaps(a), axis=-1)


def classes(family: Family, prior: Dirichlet, x: Array) -> Array:
    ndim = max(x.ndim, len(prior.batch_shape)) + 1
    gaps = jnp.array(_gaps(prior.concentration), ndmin=ndim)
    gap = entries(gaps, jnp.array(x[..., None], int, ndmin=ndim))[..., 0]
    return categorical_predictive(prior, x) - gap


def events(family: Family, prior: Gamma, x: Array) -> Array:
    member = family._member._unchecked(rate=prior._mean())
    return _at(member, x) - (x if member._discrete else 1) * log_minus_digamma(prior.concentration)


def location(family: Family, prior: Normal, x: Array) -> Array:
    scale = family._known["scale"]
    return _at(prior._replace(scale=scale), x) - 0.5 * (prior.scale / scale) ** 2


def spread(family: Family, prior: Gamma | InverseGamma, x: Array) -> Array:
    return _under_gamma(prior.concentration, precision_rate(prior), family._known["loc"], x)


def normal_gamma(family: Family, prior: NormalGamma, x: Array) -> Array:
    return _under_gamma(prior.concentration, prior.rate, prior.loc, x) - 0.5 / prior.precision_scale


def mean(family: Family, prior: MultivariateNormal, x: Array) -> Array:
    covariance = covariance_of(family._known)
    trace = matrices.total(matrices.total(covariance.inverse().dense() * prior._dense()))
    misfit = covariance.distance(x - prior.loc) + trace + covariance.log_det()
    return -0.5 * misfit - covariance.size * HALF_LOG_TWO_PI


def matrix(family: Family, prior: WishartKind, x: Array) -> Array:
    return _under_wishart(prior, x - family._known["loc"])


def normal_wishart(family: Family, prior: NormalWishart, x: Array) -> Array:
    value = _under_wishart(prior._precision(), x - prior.loc)
    return value - 0.5 * x.shape[-1] / prior.precision_scale


def _at(member: Distribution, x: Array) -> Array:
    return member._log_prob(x, jnp.ones(x.shape[: x.ndim - member._event_ndim], bool))


def _gaps(concentration: Array) -> Array:
    """log E[p] − E[log p], for each class."""
    return log_minus_digamma(concentration) - log_minus_digamma(total(concentration))


def _under_gamma(shape: Array, rate: Array, loc: Array, x: Array) -> Array:
    member = Normal._unchecked(loc=loc, scale=jnp.sqrt(rate) / jnp.sqrt(shape))
    return _at(member, x) - 0.5 * log_minus_digamma(shape)


def _under_wishart(prior: WishartKind, residual: Array) -> Array:
    misfit = prior.concentration * prior._wishart_scale().inverse().distance(residual)
    return 0.5 * (prior._expected_log_det() - misfit) - residual.shape[-1] * HALF_LOG_TWO_PI
