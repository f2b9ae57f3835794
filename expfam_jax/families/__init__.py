"""Exponential families: p(x) = h(x) exp(ηᵀφ(x) − A(η)), with everything else derived from A."""

from expfam_jax._core.public import publish as _publish
from expfam_jax.families._catalogue.beta import Beta
from expfam_jax.families._catalogue.binomial import Bernoulli, Binomial
from expfam_jax.families._catalogue.chi_square import Chi, ChiSquare
from expfam_jax.families._catalogue.continuous_bernoulli import ContinuousBernoulli
from expfam_jax.families._catalogue.conway_maxwell_poisson import ConwayMaxwellPoisson
from expfam_jax.families._catalogue.diagonal_normal import (
    MultivariateNormalDiag,
    MultivariateNormalIsotropic,
)
from expfam_jax.families._catalogue.dirichlet import Dirichlet
from expfam_jax.families._catalogue.exponential import Exponential
from expfam_jax.families._catalogue.gamma import Gamma, InverseGamma
from expfam_jax.families._catalogue.generalized_inverse_gaussian import GeneralizedInverseGaussian
from expfam_jax.families._catalogue.inverse_gaussian import InverseGaussian
from expfam_jax.families._catalogue.laplace import Laplace
from expfam_jax.families._catalogue.logarithmic import Logarithmic
from expfam_jax.families._catalogue.multinomial import Categorical, Multinomial
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.negative_binomial import Geometric, NegativeBinomial
from expfam_jax.families._catalogue.normal import LogNormal, Normal
from expfam_jax.families._catalogue.normal_gamma import NormalGamma
from expfam_jax.families._catalogue.normal_wishart import NormalWishart
from expfam_jax.families._catalogue.pareto import Pareto
from expfam_jax.families._catalogue.poisson import Poisson
from expfam_jax.families._catalogue.spherical import VonMises, VonMisesFisher
from expfam_jax.families._catalogue.weibull import Rayleigh, Weibull
from expfam_jax.families._catalogue.wishart import InverseWishart, Wishart
from expfam_jax.families._check import MomentReport, check_moments
from expfam_jax.families._conjugacy.exact import Conjugate
from expfam_jax.families._conjugacy.general import ConjugatePrior
from expfam_jax.families._custom.interval import on_interval
from expfam_jax.families._custom.product import Product
from expfam_jax.families._custom.table import on_points
from expfam_jax.families._custom.truncated import Truncated, truncate
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._divergences.kl import kl
from expfam_jax.families._divergences.renyi import bhattacharyya, hellinger, jeffreys, renyi
from expfam_jax.families._family import Family
from expfam_jax.families._fitting.summary import FitResult, Summary
from expfam_jax.families._products import divide, multiply, power
from expfam_jax.families._structured.chain import Chain
from expfam_jax.families._structured.gibbs import GibbsDraws
from expfam_jax.families._structured.spins import Ising, Potts

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Chain",
    "Chi",
    "ChiSquare",
    "Conjugate",
    "ConjugatePrior",
    "ContinuousBernoulli",
    "ConwayMaxwellPoisson",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Family",
    "FitResult",
    "Gamma",
    "GeneralizedInverseGaussian",
    "Geometric",
    "GibbsDraws",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
    "Ising",
    "Laplace",
    "LogNormal",
    "Logarithmic",
    "MomentReport",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateNormalDiag",
    "MultivariateNormalIsotropic",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalWishart",
    "Pareto",
    "Poisson",
    "Potts",
    "Product",
    "Rayleigh",
    "Summary",
    "Truncated",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "Wishart",
    "bhattacharyya",
    "check_moments",
    "divide",
    "hellinger",
    "jeffreys",
    "kl",
    "multiply",
    "on_interval",
    "on_points",
    "power",
    "renyi",
    "truncate",
]
_publish(globals())
