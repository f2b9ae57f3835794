"""The table of likelihoods and their conjugate priors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from expfam_jax.families._catalogue.beta import Beta
from expfam_jax.families._catalogue.binomial import Bernoulli, Binomial
from expfam_jax.families._catalogue.dirichlet import Dirichlet
from expfam_jax.families._catalogue.exponential import Exponential
from expfam_jax.families._catalogue.gamma import Gamma, InverseGamma
from expfam_jax.families._catalogue.multinomial import Categorical, Multinomial
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.negative_binomial import Geometric, NegativeBinomial
from expfam_jax.families._catalogue.normal import Normal
from expfam_jax.families._catalogue.normal_gamma import NormalGamma
from expfam_jax.families._catalogue.normal_wishart import NormalWishart
from expfam_jax.families._catalogue.poisson import Poisson
from expfam_jax.families._catalogue.wishart import InverseWishart, Wishart
from expfam_jax.families._conjugacy import continuous, counts, expected, half_known
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import Summary


def _fitting_block(family: Family, x: Array, weights: Array) -> Any:
    return family._member._summarize(family, x, weights)[0]


def _stored_block(summary: Summary) -> Any:
    return summary._blocks[0]


def _tally(family: Family, x: Array, weights: Array) -> Any:
    return family._member._tally(family, x, weights)


def _stored_tally(summary: Summary, **known: Array) -> Any:
    return summary._evidence[2]


class Pair(NamedTuple):
    posterior: Callable[..., dict[str, Array]]
    """`(prior, n, data)` gives the posterior's arguments after n rows."""
    evidence: Callable[..., Array]
    """`(prior, n, data)`."""
    expected: Callable[..., Array]
    """`(family, prior, x)` gives the mean log-likelihood of each point."""
    gather: Callable[..., Any] = _fitting_block
    """`(family, x, weights)` gives `data`, for weights that sum to one."""
    read: Callable[..., Any] = _stored_block
    """`(summary, **known)` gives `data`."""
    known: tuple[str, ...] = ()
    """The forms of the one parameter that is known, if there is one."""
    predictive: Callable[..., Array] | None = None
    """`(prior, x, **known)`, where that is cheaper than the evidence of one row."""


_BETA = Pair(
    counts.beta_posterior, counts.dirichlet_evidence, expected.trials, _tally, _stored_tally
)
_DIRICHLET = _BETA._replace(posterior=counts.dirichlet_posterior)
_SPREAD = Pair(
    half_known.spread_posterior,
    half_known.spread_evidence,
    expected.spread,
    half_known.mean_square,
    half_known.summarised_mean_square,
    known=("loc",),
)
_MATRIX = Pair(
    half_known.matrix_posterior,
    half_known.matrix_evidence,
    expected.matrix,
    half_known.residuals,
    half_known.summarised_residuals,
    known=("loc",),
    predictive=half_known.matrix_predictive,
)

PAIRS: dict[tuple[type[Distribution], type[Distribution]], Pair] = {
    (Bernoulli, Beta): _BETA,
    (Binomial, Beta): _BETA._replace(known=("total_count",)),
    (Geometric, Beta): _BETA,
    (NegativeBinomial, Beta): _BETA._replace(known=("total_count",)),
    (Categorical, Dirichlet): _DIRICHLET._replace(
        expected=expected.classes, predictive=counts.categorical_predictive
    ),
    (Multinomial, Dirichlet): _DIRICHLET._replace(known=("total_count",)),
    (Poisson, Gamma): Pair(
        counts.gamma_posterior, counts.gamma_evidence, expected.events, _tally, _stored_tally
    ),
    (Exponential, Gamma): Pair(
        continuous.waiting_posterior, continuous.waiting_evidence, expected.events
    ),
    (Normal, Normal): Pair(
        continuous.location_posterior,
        continuous.location_evidence,
        expected.location,
        continuous.measurements,
        continuous.summarised_measurements,
        known=("scale",),
    ),
    (Normal, Gamma): _SPREAD,
    (Normal, InverseGamma): _SPREAD,
    (Normal, NormalGamma): Pair(
        continuous.normal_gamma_posterior, continuous.normal_gamma_evidence, expected.normal_gamma
    ),
    (MultivariateNormal, MultivariateNormal): Pair(
        half_known.mean_posterior,
        half_known.mean_evidence,
        expected.mean,
        half_known.vectors,
        half_known.summarised_vectors,
        known=MultivariateNormal._forms,
        predictive=half_known.mean_predictive,
    ),
    (MultivariateNormal, Wishart): _MATRIX,
    (MultivariateNormal, InverseWishart): _MATRIX,
    (MultivariateNormal, NormalWishart): Pair(
        continuous.normal_wishart_posterior,
        continuous.normal_wishart_evidence,
        expected.normal_wishart,
        predictive=continuous.normal_wishart_predictive,
    ),
}


def family_under(likelihood: type[Distribution], prior: Distribution) -> Family:
    """The family of the data, of the size that the prior implies."""
    sized = isinstance(prior, Dirichlet) or likelihood is MultivariateNormal
    return likelihood._sized_family(*prior.event_shape[-1:] * sized)
