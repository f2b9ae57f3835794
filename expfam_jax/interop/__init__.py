"""Members as NumPyro distributions, and back. It needs NumPyro."""

from expfam_jax._core.public import publish as _publish
from expfam_jax.interop._from_numpyro import from_numpyro
from expfam_jax.interop._to_numpyro import to_numpyro

__all__ = ["from_numpyro", "to_numpyro"]
_publish(globals())
