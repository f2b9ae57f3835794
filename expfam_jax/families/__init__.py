"""Exponential families: p(x) = h(x) exp(ηᵀφ(x) − A(η)), with everything else derived from A."""

import typing as _typing

from expfam_jax._core.public import publish_late as _publish_late

if _typing.TYPE_CHECKING:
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
    from expfam_jax.families._catalogue.generalized_inverse_gaussian import (
        GeneralizedInverseGaussian,
    )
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

__getattr__, __dir__ = _publish_late(
    __name__,
    {
        "_catalogue.beta": "Beta",
        "_catalogue.binomial": "Bernoulli Binomial",
        "_catalogue.chi_square": "Chi ChiSquare",
        "_catalogue.continuous_bernoulli": "ContinuousBernoulli",
        "_catalogue.conway_maxwell_poisson": "ConwayMaxwellPoisson",
        "_catalogue.diagonal_normal": "MultivariateNormalDiag MultivariateNormalIsotropic",
        "_catalogue.dirichlet": "Dirichlet",
        "_catalogue.exponential": "Exponential",
        "_catalogue.gamma": "Gamma InverseGamma",
        "_catalogue.generalized_inverse_gaussian": "GeneralizedInverseGaussian",
        "_catalogue.inverse_gaussian": "InverseGaussian",
        "_catalogue.laplace": "Laplace",
        "_catalogue.logarithmic": "Logarithmic",
        "_catalogue.multinomial": "Categorical Multinomial",
        "_catalogue.multivariate_normal": "MultivariateNormal",
        "_catalogue.negative_binomial": "Geometric NegativeBinomial",
        "_catalogue.normal": "LogNormal Normal",
        "_catalogue.normal_gamma": "NormalGamma",
        "_catalogue.normal_wishart": "NormalWishart",
        "_catalogue.pareto": "Pareto",
        "_catalogue.poisson": "Poisson",
        "_catalogue.spherical": "VonMises VonMisesFisher",
        "_catalogue.weibull": "Rayleigh Weibull",
        "_catalogue.wishart": "InverseWishart Wishart",
        "_check": "MomentReport check_moments",
        "_conjugacy.exact": "Conjugate",
        "_conjugacy.general": "ConjugatePrior",
        "_custom.interval": "on_interval",
        "_custom.product": "Product",
        "_custom.table": "on_points",
        "_custom.truncated": "Truncated truncate",
        "_distribution": "Distribution",
        "_divergences.kl": "kl",
        "_divergences.renyi": "bhattacharyya hellinger jeffreys renyi",
        "_family": "Family",
        "_fitting.summary": "FitResult Summary",
        "_products": "divide multiply power",
        "_structured.chain": "Chain",
        "_structured.gibbs": "GibbsDraws",
        "_structured.spins": "Ising Potts",
    },
)
