"""Optax transformations: the optimiser behind every minimisation of A(η) − ηᵀμ, and steps on η."""

from expfam_jax._core.public import publish as _publish
from expfam_jax.optimize._natural import keep_in_domain, natural_gradient
from expfam_jax.optimize._newton import newton

__all__ = ["keep_in_domain", "natural_gradient", "newton"]
_publish(globals())
