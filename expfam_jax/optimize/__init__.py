"""The optimiser behind every minimisation of A(η) − ηᵀμ, as an optax transformation."""

from expfam_jax.optimize._newton import newton

__all__ = ["newton"]
