"""The multivariate normal family with a full covariance matrix."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.casts import require_resolved, spoil_if
from expfam_jax._core.rounding import prefers_float64
from expfam_jax._special import HALF_LOG_TWO_PI, Definite, samplers
from expfam_jax._special.functions import matrices
from expfam_jax.families._base import evaluate
from expfam_jax.families._base.resolution import conditional_deviations
from expfam_jax.families._catalogue import Definition, Family, Shape
from expfam_jax.families._catalogue.matrix import (
    DEFINITE,
    TRIANGULAR,
    VECTOR,
    MatrixMember,
    entry_errors,
)
from expfam_jax.families._catalogue.scatter import Scatter
from expfam_jax.families._fitting import Mean, found


class MultivariateNormal(MatrixMember):
    """The normal distribution of a vector, with mean `loc` and one of three matrices.

    They are the covariance Σ, the precision P = Σ⁻¹, and the lower triangular L with LLᵀ = Σ. All
    three are attributes. Σ and P lose digits in proportion to the condition number of their
    correlation matrix, and L only to its square root.

    η = (Pμ, −½ tri₂ P), φ = (x, tri xxᵀ), h = 1 and A = ½ μᵀPμ − ½ log det(P/2π). Here tri lists
    the lower triangle by rows, and tri₂ doubles the entries off the diagonal.

    `variance()` is that of each entry. The likelihood has no maximum if the data lie in a plane.
    """

    loc: Array
    _event_ndim: ClassVar = 1
    _forms: ClassVar = ("covariance_matrix", "precision_matrix", "scale_tril")
    _located: ClassVar = True
    _constraints: ClassVar = {
        "loc": VECTOR,
        "covariance_matrix": DEFINITE,
        "precision_matrix": DEFINITE,
        "scale_tril": TRIANGULAR,
    }
    _block: ClassVar = Scatter.of

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
    ) -> None:
        self._assign_matrix((covariance_matrix, precision_matrix, scale_tril), loc=loc)
        self._set(loc=spoil_if(self._check_cast("loc", loc, self.loc.dtype), self.loc))

    @property
    def covariance_matrix(self) -> Array:
        return self._as_form(0, "_dense")

    @property
    def precision_matrix(self) -> Array:
        return self._as_form(1, "_dense_inverse")

    @prefers_float64
    def covariance(self) -> Array:
        """The covariance of x, of shape batch + (d, d)."""
        return evaluate(self, "_dense")

    def _check_cast(self, name: str, points: Any, dtype: Any) -> Any:
        if isinstance(points, Array):
            return None
        power = (0.5, -0.5, 1)[self._forms.index(self._form)]
        matrix = self._matrix if is_traced(self._matrix) else np.asarray(self._matrix)
        unit = matrix.diagonal(axis1=-2, axis2=-1) ** power
        return require_resolved(name, points, dtype, "the scale", unit)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        (form,) = given.keys() - {"loc"}
        return {"loc": conditional_deviations(form, given[form])}

    @classmethod
    def _shared_family(cls, d: int) -> Family:
        return Family._of(
            log_partition=lambda eta: _log_partition(eta[:d], matrices.from_coefficients(eta[d:])),
            statistic=lambda x: jnp.concatenate([x, matrices.triangle(matrices.outer(x, x))]),
            init=np.append(np.zeros(d), -0.5 * np.eye(d)[np.tril_indices(d)]),
            domain=lambda eta: matrices.is_definite(matrices.from_coefficients(eta[d:])),
            inverse=lambda mu: _inverse(mu[:d], matrices.from_triangle(mu[d:])),
            event_shape=(d,),
        )

    @classmethod
    def _of(cls, loc: Array, covariance: Array) -> Self:
        return cls._unchecked(loc=loc, _matrix=covariance, _form="covariance_matrix")

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        d = math.isqrt(2 * eta.shape[-1] + 2) - 1  # η has d(d + 3)/2 entries
        covariance = matrices.invert(matrices.from_coefficients(eta[..., d:]))
        return cls._of(matrices.apply(covariance, eta[..., :d]), covariance)

    def _natural(self) -> Array:
        precision = self._dense_inverse()
        return jnp.concatenate(
            [matrices.apply(precision, self.loc), matrices.coefficients(precision)], axis=-1
        )

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        (d,) = family._recipe or ()
        precision, shift = matrices.from_coefficients(eta[..., d:]), vector[..., :d]
        loc = matrices.apply(matrices.invert(precision), eta[..., :d])
        spread = matrices.from_triangle(vector[..., d:])
        spread -= 2 * matrices.symmetric(matrices.outer(shift, loc))
        change = -matrices.sandwich(precision, spread)
        linear = matrices.apply(precision, shift) + matrices.apply(change, loc)
        return jnp.concatenate([linear, matrices.coefficients(change)], axis=-1)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return matrices.diagonal(self._dense())

    def _likeliest(self) -> Array:
        return self.loc

    def _sample(self, key: Array, shape: Shape) -> Array:
        noise = samplers.normal(key, shape + self.event_shape, self.loc.dtype)
        return self.loc + matrices.apply(self._scale().root(), noise)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        scale = self._scale()
        misfit = scale.distance(x - self.loc) + scale.log_det()
        return -0.5 * misfit - scale.size * HALF_LOG_TWO_PI

    def _entropy(self) -> Array:
        scale = self._scale()
        return 0.5 * scale.log_det() + scale.size * (HALF_LOG_TWO_PI + 0.5)

    def _kl(self, other: Self) -> Array:
        theirs = other._scale()
        return 0.5 * (matrices.burg(self._scale(), theirs) + theirs.distance(self.loc - other.loc))

    @classmethod
    def _evidence_blocks(cls, family: Definition, x: Array, weights: Array) -> Any:
        """The fit's matrix product holds the mean of xxᵀ, so it need not be formed for each row."""
        scatter = Scatter.of(weights, x)
        loc = scatter.mean.value
        phi = jnp.concatenate(
            [loc, matrices.triangle(scatter.value + matrices.outer(loc, loc))], axis=-1
        )
        return Mean.plain(phi), Mean.plain(jnp.zeros_like(loc[..., 0]))

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        loc, covariance = blocks[0].mean.value, blocks[0].value
        return cls._of(loc, covariance), found(
            matrices.is_resolved(covariance, matrices.diagonal(covariance))
        )

    def _unit_errors(self) -> dict[str, Array]:
        return {"loc": jnp.sqrt(self._variance()), "covariance_matrix": entry_errors(self._dense())}


def _log_partition(linear: Array, precision: Array) -> Array:
    matrix = Definite(precision)
    return 0.5 * (matrix.distance(linear) - matrix.log_det() + matrix.size * math.log(2 * math.pi))


def _inverse(loc: Array, second: Array) -> Array:
    covariance = second - matrices.outer(loc, loc)
    eta = MultivariateNormal._of(loc, covariance)._natural()
    return jnp.where(matrices.is_resolved(covariance, matrices.diagonal(second)), eta, jnp.nan)
