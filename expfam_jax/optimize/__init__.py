"""Optax transformations: the optimiser behind every minimisation of A(η) − ηᵀμ, and steps on η."""

import typing as _typing

from expfam_jax._core.public import publish_late as _publish_late

if _typing.TYPE_CHECKING:
    from expfam_jax.optimize._natural import keep_in_domain, natural_gradient
    from expfam_jax.optimize._newton import newton

__all__ = ["keep_in_domain", "natural_gradient", "newton"]

__getattr__, __dir__ = _publish_late(
    __name__,
    {
        "_natural": "keep_in_domain natural_gradient",
        "_newton": "newton",
    },
)
