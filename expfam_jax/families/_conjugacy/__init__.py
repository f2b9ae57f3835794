"""Conjugate priors: exact for the classic pairs, and by Laplace's method for any family."""

from expfam_jax.families._conjugacy.exact import Conjugate
from expfam_jax.families._conjugacy.general import ConjugatePrior

__all__ = ["Conjugate", "ConjugatePrior"]
