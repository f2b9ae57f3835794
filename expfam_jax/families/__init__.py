"""Exponential families: p(x) = h(x) exp(ηᵀφ(x) − A(η)), with everything else derived from A."""

from expfam_jax.families._bernoulli import Bernoulli
from expfam_jax.families._categorical import Categorical
from expfam_jax.families._check import check_moments
from expfam_jax.families._distribution import Distribution, kl
from expfam_jax.families._exponential import Exponential
from expfam_jax.families._family import Family
from expfam_jax.families._gamma import Gamma
from expfam_jax.families._normal import Normal
from expfam_jax.families._poisson import Poisson
from expfam_jax.families._report import MomentReport

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Exponential",
    "Family",
    "Gamma",
    "MomentReport",
    "Normal",
    "Poisson",
    "check_moments",
    "kl",
]
