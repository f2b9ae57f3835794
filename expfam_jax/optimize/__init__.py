"""Optax transformations: the optimiser behind every minimisation of A(η) − ηᵀμ, and one on η."""

from expfam_jax.optimize._natural import natural_gradient
from expfam_jax.optimize._newton import newton

__all__ = ["natural_gradient", "newton"]
