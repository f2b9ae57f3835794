"""Exponential families: p(x) = h(x) exp(ηᵀφ(x) − A(η)), with everything else derived from A."""

from expfam_jax.families._bernoulli import Bernoulli
from expfam_jax.families._binomial import Binomial
from expfam_jax.families._categorical import Categorical
from expfam_jax.families._check import check_moments
from expfam_jax.families._chi import Chi
from expfam_jax.families._chi_square import ChiSquare
from expfam_jax.families._distribution import Distribution, kl
from expfam_jax.families._exponential import Exponential
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import FitResult, Summary
from expfam_jax.families._gamma import Gamma
from expfam_jax.families._geometric import Geometric
from expfam_jax.families._inverse_gamma import InverseGamma
from expfam_jax.families._inverse_gaussian import InverseGaussian
from expfam_jax.families._laplace import Laplace
from expfam_jax.families._log_normal import LogNormal
from expfam_jax.families._logarithmic import Logarithmic
from expfam_jax.families._multinomial import Multinomial
from expfam_jax.families._normal import Normal
from expfam_jax.families._pareto import Pareto
from expfam_jax.families._poisson import Poisson
from expfam_jax.families._rayleigh import Rayleigh
from expfam_jax.families._report import MomentReport
from expfam_jax.families._weibull import Weibull

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Chi",
    "ChiSquare",
    "Distribution",
    "Exponential",
    "Family",
    "FitResult",
    "Gamma",
    "Geometric",
    "InverseGamma",
    "InverseGaussian",
    "Laplace",
    "LogNormal",
    "Logarithmic",
    "MomentReport",
    "Multinomial",
    "Normal",
    "Pareto",
    "Poisson",
    "Rayleigh",
    "Summary",
    "Weibull",
    "check_moments",
    "kl",
]
