"""Exponential families: p(x) = h(x) exp(ηᵀφ(x) − A(η)), with everything else derived from A."""

from expfam_jax.families._bernoulli import Bernoulli
from expfam_jax.families._beta import Beta
from expfam_jax.families._binomial import Binomial
from expfam_jax.families._categorical import Categorical
from expfam_jax.families._check import check_moments
from expfam_jax.families._chi import Chi
from expfam_jax.families._chi_square import ChiSquare
from expfam_jax.families._continuous_bernoulli import ContinuousBernoulli
from expfam_jax.families._diagonal_normal import MultivariateNormalDiag, MultivariateNormalIsotropic
from expfam_jax.families._dirichlet import Dirichlet
from expfam_jax.families._distribution import Distribution, kl
from expfam_jax.families._exponential import Exponential
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import FitResult, Summary
from expfam_jax.families._gamma import Gamma
from expfam_jax.families._geometric import Geometric
from expfam_jax.families._interval import on_interval
from expfam_jax.families._inverse_gamma import InverseGamma
from expfam_jax.families._inverse_gaussian import InverseGaussian
from expfam_jax.families._inverse_wishart import InverseWishart
from expfam_jax.families._laplace import Laplace
from expfam_jax.families._log_normal import LogNormal
from expfam_jax.families._logarithmic import Logarithmic
from expfam_jax.families._multinomial import Multinomial
from expfam_jax.families._multivariate_normal import MultivariateNormal
from expfam_jax.families._negative_binomial import NegativeBinomial
from expfam_jax.families._normal import Normal
from expfam_jax.families._normal_gamma import NormalGamma
from expfam_jax.families._normal_wishart import NormalWishart
from expfam_jax.families._pareto import Pareto
from expfam_jax.families._poisson import Poisson
from expfam_jax.families._product import Product
from expfam_jax.families._rayleigh import Rayleigh
from expfam_jax.families._report import MomentReport
from expfam_jax.families._table import on_points
from expfam_jax.families._von_mises import VonMises
from expfam_jax.families._von_mises_fisher import VonMisesFisher
from expfam_jax.families._weibull import Weibull
from expfam_jax.families._wishart import Wishart

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Chi",
    "ChiSquare",
    "ContinuousBernoulli",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Family",
    "FitResult",
    "Gamma",
    "Geometric",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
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
    "Product",
    "Rayleigh",
    "Summary",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "Wishart",
    "check_moments",
    "kl",
    "on_interval",
    "on_points",
]
