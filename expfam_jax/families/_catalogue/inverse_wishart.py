"""The inverse Wishart family."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.counts import Shape
from expfam_jax._special.functions.matrices import diagonal, identity, invert_lower, outer, product
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._catalogue.scatter import Harmonic
from expfam_jax.families._catalogue.wishart import WishartKind, definite_gram


class InverseWishart(WishartKind):
    """The distribution of a d × d matrix X whose inverse is Wishart(concentration, Ψ⁻¹).

    The degrees of freedom n exceed d − 1. Give Ψ as `scale_matrix`, its inverse as `rate_matrix`,
    or its lower Cholesky factor as `scale_tril`; all three are attributes.

    η = (n/2, −½ tri₂ Ψ), φ = (−log det X, tri X⁻¹), h = (det X)^(−(d + 1)/2) and
    A = log Γ_d(n/2) − (n/2) log det(Ψ/2), with tri and tri₂ as for `Wishart`.

    The mean is Ψ/(n − d − 1) for n > d + 1; below that it is inf on the diagonal and NaN off it.
    `variance()` is that of each entry, and inf for n ≤ d + 3. A draw has its diagonal raised by a
    few roundings, and is scaled down if it would overflow, to stay in the support.
    """

    _inverted: ClassVar = True

    def __init__(
        self,
        concentration: Any,
        scale_matrix: Any = None,
        rate_matrix: Any = None,
        scale_tril: Any = None,
    ) -> None:
        self._assign_matrix((scale_matrix, rate_matrix, scale_tril), concentration=concentration)

    def _excess(self) -> Array:
        return self.concentration[..., None, None] - (self._matrix.shape[-1] + 1)

    def _mean(self) -> Array:
        excess, scale = self._excess(), self._dense()
        missing = jnp.where(identity(scale) == 1, jnp.inf, jnp.nan)
        return jnp.where(excess > 0, scale / jnp.where(excess > 0, excess, 1), missing)

    def _variance(self) -> Array:
        finite = self._excess() > 2
        excess = jnp.where(finite, self._excess(), 3)
        mean = self._dense() / excess
        spread = (excess + 2) * mean**2 + excess * outer(diagonal(mean), diagonal(mean))
        return jnp.where(finite, spread / (excess + 1) / (excess - 2), jnp.inf)

    def _sample(self, key: Array, shape: Shape) -> Array:
        root = product(self._scale().root(), invert_lower(self._bartlett(key, shape)[0]).mT)
        limit = math.sqrt(jnp.finfo(root.dtype).max / (4 * root.shape[-1]))
        size = jax.lax.stop_gradient(jnp.max(abs(root), axis=(-2, -1), keepdims=True))
        return definite_gram(root * jnp.minimum(1, limit / size))

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return (Harmonic.of(weights, x),)
