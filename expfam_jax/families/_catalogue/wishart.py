"""The Wishart and inverse Wishart families, and what the normal-Wishart shares with them."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced, require
from expfam_jax._core.errors import Status
from expfam_jax._special import Definite, samplers
from expfam_jax._special.functions import matrices, multigamma
from expfam_jax.families._catalogue import POSITIVE, Definition, Family, Shape
from expfam_jax.families._catalogue.matrix import DEFINITE, TRIANGULAR, MatrixMember, entry_errors
from expfam_jax.families._catalogue.scatter import Harmonic, log_det_information
from expfam_jax.families._fitting import found


class WishartKind(MatrixMember):
    """A distribution of matrices X, such that W = X or W = X⁻¹ is Wishart."""

    concentration: Array
    _event_ndim: ClassVar = 2
    _forms: ClassVar = ("scale_matrix", "rate_matrix", "scale_tril")
    _constraints: ClassVar = {
        "concentration": POSITIVE,
        "scale_matrix": DEFINITE,
        "rate_matrix": DEFINITE,
        "scale_tril": TRIANGULAR,
    }
    _inverted: ClassVar[bool]

    @property
    def scale_matrix(self) -> Array:
        return self._as_form(0, "_dense")

    @property
    def rate_matrix(self) -> Array:
        return self._as_form(1, "_dense_inverse")

    def _assign_matrix(self, forms: tuple[Any, Any, Any], **others: Any) -> None:
        super()._assign_matrix(forms, **others)
        require_freedom(self.concentration, self._matrix.shape[-1])

    def _valid(self) -> Array:
        return super()._valid() & (self.concentration > self._matrix.shape[-1] - 1)

    @classmethod
    def _of(cls, concentration: Array, scale: Array) -> Self:
        return cls._unchecked(concentration=concentration, _matrix=scale, _form="scale_matrix")

    @classmethod
    def _shared_family(cls, d: int, columns: int) -> Family:
        if d != columns:
            raise ValueError(f"`x` must hold square matrices, but they have shape {d, columns}.")

        def statistic(x: Array) -> Array:
            w = Definite(x, cls._inverted)
            return jnp.concatenate([w.log_det()[None], matrices.triangle(w.dense())])

        return Family._of(
            log_partition=log_partition,
            statistic=statistic,
            init=start(d),
            log_base=lambda x: -(d + 1) / 2 * Definite(x).log_det(),
            support=matrices.is_definite,
            domain=in_domain,
            inverse=inverse,
            event_shape=(d, d),
        )

    def _wishart_scale(self) -> Definite:
        """The scale V of W."""
        return self._scale().inverse() if self._inverted else self._scale()

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        rate = matrices.from_coefficients(eta[..., 1:])
        return cls._of(2 * eta[..., 0], rate if cls._inverted else matrices.invert(rate))

    def _natural(self) -> Array:
        rate = self._wishart_scale().inverse().dense()
        return jnp.concatenate(
            [self.concentration[..., None] / 2, matrices.coefficients(rate)], axis=-1
        )

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        a, rate = eta[..., 0], matrices.from_coefficients(eta[..., 1:])
        change = matrices.from_triangle(vector[..., 1:]) / (2 * a[..., None, None])
        # The gap log det E[W] − E[log det W] fixes a, and then E[W] fixes the rate.
        gap = matrices.total(matrices.total(rate * change)) - vector[..., 0]
        growth = -gap * a / multigamma.scaled_curvature(a, rate.shape[-1])
        at_fixed_a = matrices.coefficients(-matrices.sandwich(rate, change))
        return growth[..., None] * eta + jnp.concatenate([0 * eta[..., :1], at_fixed_a], axis=-1)

    def _bartlett(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        """A lower T such that TTᵀ is a draw of W at the identity scale, and log det TTᵀ."""
        d, n = self._matrix.shape[-1], self.concentration
        gamma_key, key = jax.random.split(key)
        a = jnp.broadcast_to(n[..., None] / 2 - multigamma.halves(d, n), (*shape, d))
        draw, boost = samplers.gamma_factors(gamma_key, a)
        least = math.sqrt(jnp.finfo(n.dtype).tiny)
        pivots = jnp.maximum(jnp.sqrt(2 * draw) * jnp.exp(boost / 2), least)
        below = jnp.tril(
            matrices.from_triangle(samplers.normal(key, (*shape, d * (d + 1) // 2), n.dtype))
        )
        log_det = matrices.total(jnp.log(2 * draw) + boost)
        return jnp.where(matrices.identity(a) == 1, pivots[..., None], below), log_det

    def _sample_root(self, key: Array, shape: Shape) -> tuple[Array, Array]:
        """An F such that FFᵀ is a draw of W, and its log det, which survives underflow."""
        scale, (lower, log_det) = self._wishart_scale(), self._bartlett(key, shape)
        return matrices.product(scale.root(), lower), scale.log_det() + log_det

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        root, log_det = self._sample_root(key, shape)
        return jnp.concatenate(
            [log_det[..., None], matrices.triangle(matrices.gram(root))], axis=-1
        )

    def _safe_point(self, x: Array) -> Any:
        return matrices.identity(x)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        n, point, d = self.concentration, Definite(x), x.shape[-1]
        w = point.inverse() if self._inverted else point
        misfit = matrices.burg(w, self._wishart_scale(), (jnp.ones_like(n), n))
        return (
            -n / 2 * misfit
            - (d + 1) / 2 * point.log_det()
            - multigamma.multigamma_remainder(n / 2, d)
        )

    def _expected_log_det(self) -> Array:
        """E[log det W]."""
        n, scale = self.concentration, self._wishart_scale()
        return scale.log_det() + scale.size * jnp.log(n) - multigamma.log_det_gap(n / 2, scale.size)

    def _entropy(self) -> Array:
        a, d = self.concentration / 2, self._matrix.shape[-1]
        volume = (-1 if self._inverted else 1) * (d + 1) / 2 * self._expected_log_det()
        return a * multigamma.log_det_gap(a, d) + multigamma.multigamma_remainder(a, d) + volume

    def _kl(self, other: Self) -> Array:
        a, c, d = self.concentration / 2, other.concentration / 2, self._matrix.shape[-1]
        # The concentration and the mean of W are orthogonal, so each adds a term of its own.
        means = matrices.burg(self._wishart_scale(), other._wishart_scale(), (a, c))
        return multigamma.multigamma_divergence(c, a, d) + c * means

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        mean, gap = blocks[0].mean.value, blocks[0].value
        n = 2 * multigamma.inverse_log_det_gap(gap, mean.shape[-1])
        scale = mean * n[..., None, None] if cls._inverted else mean / n[..., None, None]
        status = jnp.where(jnp.isnan(n), Status.MAX_STEPS, Status.OK)
        exists = varies & (gap > 0)
        return cls._of(n, scale), jnp.where(exists, status, found(exists)).astype(jnp.int32)

    def _unit_errors(self) -> dict[str, Array]:
        n, scale = self.concentration, self._dense()
        relative = multigamma.scaled_curvature(n / 2, scale.shape[-1]) ** -0.5
        at_known_n = entry_errors(scale) / jnp.sqrt(n)[..., None, None]
        return {
            "concentration": n * relative,
            "scale_matrix": jnp.hypot(at_known_n, scale * relative[..., None, None]),
        }


class Wishart(WishartKind):
    """The distribution of a d × d scatter matrix with `concentration` degrees of freedom.

    That number n exceeds d − 1, and the mean is nV. Give V as `scale_matrix`, its inverse as
    `rate_matrix`, or its lower Cholesky factor as `scale_tril`; all three are attributes.

    η = (n/2, −½ tri₂ V⁻¹), φ = (log det X, tri X), h = (det X)^(−(d + 1)/2) and
    A = log Γ_d(n/2) + (n/2) log det 2V. Here tri lists the lower triangle by rows, and tri₂ doubles
    the entries off the diagonal.

    `variance()` is that of each entry. A draw has its diagonal raised by a few roundings, so that
    it is positive definite as stored.
    """

    _inverted: ClassVar = False
    _block: ClassVar = log_det_information

    def __init__(
        self,
        concentration: Any,
        scale_matrix: Any = None,
        rate_matrix: Any = None,
        scale_tril: Any = None,
    ) -> None:
        self._assign_matrix((scale_matrix, rate_matrix, scale_tril), concentration=concentration)

    def _mean(self) -> Array:
        return self.concentration[..., None, None] * self._dense()

    def _variance(self) -> Array:
        scale = self._dense()
        spread = matrices.outer(matrices.diagonal(scale), matrices.diagonal(scale)) + scale**2
        return self.concentration[..., None, None] * spread

    def _likeliest(self) -> Array:
        excess = self.concentration - self.event_shape[0] - 1
        return (
            self._mean()
            * jnp.where(excess >= 0, excess / self.concentration, jnp.nan)[..., None, None]
        )

    def _base_slopes(self) -> Any:
        return np.eye(1, self._own_family()._size)[0] * -(self.event_shape[0] + 1) / 2

    def _sample(self, key: Array, shape: Shape) -> Array:
        return definite_gram(self._sample_root(key, shape)[0])


def require_freedom(concentration: Array, d: int) -> None:
    if not is_traced(concentration):
        n = np.asarray(concentration)
        cure = "It counts degrees of freedom, and with fewer the matrix is singular."
        require("concentration", n > d - 1, f"exceed d − 1 = {d - 1}", n, cure)


def definite_gram(root: Array) -> Array:
    """root rootᵀ, with enough added to its diagonal that rounding cannot make it singular."""
    x, info = matrices.gram(root), jnp.finfo(root.dtype)
    margin = (2 + 2 * math.sqrt(x.shape[-1])) * float(info.eps)
    return jnp.where(matrices.identity(x) == 1, x + jnp.maximum(margin * x, 2 * info.tiny), x)


def start(d: int) -> np.ndarray:
    return np.append(d, -0.5 * np.eye(d)[np.tril_indices(d)])


def log_partition(eta: Array) -> Array:
    half_rate = Definite(matrices.from_coefficients(eta[1:]) / 2)
    return multigamma.log_multigamma(eta[0], half_rate.size) - eta[0] * half_rate.log_det()


def in_domain(eta: Array) -> Array:
    rate = matrices.from_coefficients(eta[1:])
    return (2 * eta[0] > len(rate) - 1) & matrices.is_definite(rate)


def inverse(mu: Array) -> Array:
    mean = Definite(matrices.from_triangle(mu[1:]))
    precision, gap = mean.inverse().dense(), mean.log_det() - mu[0]
    rounding = jnp.finfo(mu.dtype).eps * (abs(mu[0]) + jnp.sum(abs(precision * mean.given)))
    a = multigamma.inverse_log_det_gap(jnp.where(gap > 4 * rounding, gap, jnp.nan), mean.size)
    return jnp.concatenate([a[None], matrices.coefficients(2 * a * precision)])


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
    _block: ClassVar = Harmonic.of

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
        missing = jnp.where(matrices.identity(scale) == 1, jnp.inf, jnp.nan)
        return jnp.where(excess > 0, scale / jnp.where(excess > 0, excess, 1), missing)

    def _variance(self) -> Array:
        finite = self._excess() > 2
        excess = jnp.where(finite, self._excess(), 3)
        mean = self._dense() / excess
        spread = (excess + 2) * mean**2 + excess * matrices.outer(
            matrices.diagonal(mean), matrices.diagonal(mean)
        )
        return jnp.where(finite, spread / (excess + 1) / (excess - 2), jnp.inf)

    def _likeliest(self) -> Array:
        return self._dense() / (self.concentration + self.event_shape[0] + 1)[..., None, None]

    def _base_slopes(self) -> Any:
        return np.eye(1, self._own_family()._size)[0] * (self.event_shape[0] + 1) / 2

    def _sample(self, key: Array, shape: Shape) -> Array:
        root = matrices.product(
            self._scale().root(), matrices.invert_lower(self._bartlett(key, shape)[0]).mT
        )
        limit = math.sqrt(jnp.finfo(root.dtype).max / (4 * root.shape[-1]))
        size = jax.lax.stop_gradient(jnp.max(abs(root), axis=(-2, -1), keepdims=True))
        return definite_gram(root * jnp.minimum(1, limit / size))
