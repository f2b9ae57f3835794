"""The normal-Wishart family, of a mean vector and a precision matrix."""

import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, float_dtype, is_traced, readable, require
from expfam_jax._core.casts import require_resolved
from expfam_jax._core.counts import Shape
from expfam_jax._core.rounding import fits_as_given
from expfam_jax._special import HALF_LOG_TWO_PI, Definite, itakura_saito, samplers
from expfam_jax._special.functions import matrices
from expfam_jax.families._base import batch_of, broadcast_batches
from expfam_jax.families._base.resolution import conditional_deviations
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, wishart
from expfam_jax.families._catalogue.matrix import DEFINITE, VECTOR, require_length, require_square
from expfam_jax.families._catalogue.scatter import Location, log_det_information
from expfam_jax.families._catalogue.wishart import Wishart


class NormalWishart(Distribution):
    """The joint distribution of a mean μ and a precision Λ, conjugate to `MultivariateNormal`.

    Λ is Wishart with n = `concentration` and V = `scale_matrix`. Given Λ, μ is normal with mean
    m = `loc` and precision λΛ, where λ = `precision_scale`. A point has shape (d + 1, d): the row
    μ above Λ. `split` and `join` convert, and `split` also serves `mean()` and `variance()`.

    η = (n/2, −½ tri₂(V⁻¹ + λmmᵀ), λm, −λ/2), φ = (log det Λ, tri Λ, Λμ, μᵀΛμ), h = (det Λ)^(−d/2)
    and A = log Γ_d(n/2) + (n/2) log det 2V + (d/2) log(2π/λ), with tri and tri₂ as for `Wishart`.

    The mean of μ is NaN for n ≤ d, and its variance is inf for n ≤ d + 1.
    """

    loc: Array
    precision_scale: Array
    concentration: Array
    scale_matrix: Array
    _event_ndim: ClassVar = 2
    _located: ClassVar = True
    _constraints: ClassVar = {
        "loc": VECTOR,
        "precision_scale": POSITIVE,
        "concentration": POSITIVE,
        "scale_matrix": DEFINITE,
    }

    def __init__(
        self, loc: Any, precision_scale: Any, concentration: Any, scale_matrix: Any
    ) -> None:
        d = require_square("scale_matrix", scale_matrix)
        require_length("loc", loc, d, "scale_matrix")
        self._assign(
            loc=loc,
            precision_scale=precision_scale,
            concentration=concentration,
            scale_matrix=scale_matrix,
        )
        wishart.require_freedom(self.concentration, d)

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1] + 1, self.loc.shape[-1]

    @staticmethod
    @fits_as_given
    def split(x: Any) -> tuple[Array, Array]:
        """The means, of shape (..., d), and the precisions, (..., d, d), of the points x."""
        given = as_numbers("x", x)
        _require_point(given.shape)
        x = as_float("x", given, float_dtype(x), advice=None)
        require_pair(given[..., 0, :], matrices.diagonal(x[..., 1:, :]))
        return x[..., 0, :], x[..., 1:, :]

    @staticmethod
    @fits_as_given
    def join(mean: Any, precision: Any) -> Array:
        """The points with these means and precisions, whose batches broadcast."""
        d = require_square("precision", precision, symmetric=False)
        require_length("mean", mean, d, "precision")
        dtype = float_dtype(mean, precision)
        given, mean = mean, as_float("mean", mean, dtype, advice=None)
        precision = as_float("precision", precision, dtype, advice=None)
        batch = broadcast_batches(mean=batch_of(mean, 1), precision=batch_of(precision, 2))
        require_pair(given, matrices.diagonal(precision))
        parts = mean[..., None, :], precision
        return jnp.concatenate([jnp.broadcast_to(p, batch + p.shape[-2:]) for p in parts], axis=-2)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        count = given["concentration"] * given["precision_scale"]
        precision = count[..., None, None] * given["scale_matrix"]
        return {"loc": conditional_deviations("precision_matrix", precision)}

    @classmethod
    def _shared_family(cls, rows: int, d: int) -> Family:
        _require_point((rows, d))

        def log_partition(eta: Array) -> Array:
            normal = d * (HALF_LOG_TWO_PI - 0.5 * jnp.log(-2 * eta[-1]))
            return wishart.log_partition(_marginal(eta, d)) + normal

        def statistic(x: Array) -> Array:
            precision = matrices.symmetric(x[1:])
            pulled, log_det = matrices.apply(precision, x[0]), Definite(x[1:]).log_det()
            return _packed(
                log_det, matrices.triangle(precision), pulled, matrices.total(x[0] * pulled)
            )

        return Family._of(
            log_partition=log_partition,
            statistic=statistic,
            init=np.concatenate([wishart.start(d), np.zeros(d), [-0.5]]),
            log_base=lambda x: -d / 2 * Definite(x[1:]).log_det(),
            support=lambda x: matrices.is_definite(x[1:]),
            domain=lambda eta: (eta[-1] < 0) & wishart.in_domain(_marginal(eta, d)),
            inverse=functools.partial(inverse, d=d),
            event_shape=(rows, d),
        )

    def _precision(self) -> Wishart:
        return Wishart._of(self.concentration, self.scale_matrix)

    def _valid(self) -> Array:
        return super()._valid() & (self.concentration > self.loc.shape[-1] - 1)

    @classmethod
    def _of(cls, loc: Array, precision_scale: Array, precision: Wishart) -> Self:
        return cls._unchecked(loc=loc, precision_scale=precision_scale, **precision._arguments())

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        d = math.isqrt(2 * eta.shape[-1] - 2) - 1  # η has d(d + 3)/2 + 2 entries
        weight = -2 * eta[..., -1]
        precision = Wishart._from_natural(family, _marginal(eta, d))
        return cls._of(eta[..., -d - 1 : -1] / weight[..., None], weight, precision)

    def _natural(self) -> Array:
        return _joint(self._precision()._natural(), self.loc, self.precision_scale)

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        _, d = family._recipe or ()
        marginal, weight = _marginal(eta, d), -2 * eta[..., -1]
        loc, pulled = eta[..., -d - 1 : -1] / weight[..., None], vector[..., -d - 1 : -1]
        rest = pulled - matrices.apply(matrices.from_triangle(vector[..., 1 : -d - 1]), loc)
        shift = matrices.apply(matrices.from_coefficients(marginal[..., 1:]), rest)
        spread = vector[..., -1] - matrices.total(loc * (pulled + rest))
        moves = (
            Wishart._solve_fisher(family, marginal, vector[..., : -d - 1]),
            shift / (2 * marginal[..., :1]),
            -weight * (weight * spread) / d,
        )
        return jax.jvp(_joint, (marginal, loc, weight), moves)[1]

    def _mean(self) -> Array:
        exists = self.concentration[..., None] > self.loc.shape[-1]
        return self.join(jnp.where(exists, self.loc, jnp.nan), self._precision()._mean())

    def _variance(self) -> Array:
        excess = self.concentration[..., None] - (self.loc.shape[-1] + 1)
        spread = self._spread() / jnp.where(excess > 0, excess, 1)
        return self.join(jnp.where(excess > 0, spread, jnp.inf), self._precision()._variance())

    def _base_slopes(self) -> Any:
        return np.eye(1, self._own_family()._size)[0] * -self.event_shape[1] / 2

    def _spread(self) -> Array:
        return (
            matrices.diagonal(matrices.invert(self.scale_matrix)) / self.precision_scale[..., None]
        )

    def _noise(self, key: Array, shape: Shape) -> Array:
        noise = samplers.normal(key, shape + self.loc.shape[-1:], self.loc.dtype)
        return noise / jnp.sqrt(self.precision_scale)[..., None]

    def _sample(self, key: Array, shape: Shape) -> Array:
        key, mean_key = jax.random.split(key)
        precision = self._precision()._sample(key, shape)
        root = Definite(precision, inverted=True).root()
        return self.join(self.loc + matrices.apply(root, self._noise(mean_key, shape)), precision)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        key, mean_key = jax.random.split(key)
        root, log_det = self._precision()._sample_root(key, shape)
        white = matrices.apply(root.mT, self.loc) + self._noise(mean_key, shape)
        return _packed(
            log_det,
            matrices.triangle(matrices.gram(root)),
            matrices.apply(root, white),
            matrices.total(white**2),
        )

    def _safe_point(self, x: Array) -> Any:
        return np.eye(x.shape[-2], x.shape[-1], -1, dtype=x.dtype)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        (mean, precision), weight = self.split(x), self.precision_scale
        spread = Definite(precision, inverted=True)
        misfit = weight * spread.distance(mean - self.loc) + spread.log_det()
        normal = spread.size * (0.5 * jnp.log(weight) - HALF_LOG_TWO_PI) - 0.5 * misfit
        return self._precision()._log_prob(precision, supported) + normal

    def _entropy(self) -> Array:
        precision = self._precision()
        normal = self.loc.shape[-1] * (HALF_LOG_TWO_PI + 0.5 - 0.5 * jnp.log(self.precision_scale))
        return precision._entropy() + normal - 0.5 * precision._expected_log_det()

    def _kl(self, other: Self) -> Array:
        root = jnp.sqrt(other.precision_scale) * jnp.sqrt(self.concentration)
        step = root[..., None] * (self.loc - other.loc)
        shift = Definite(self.scale_matrix, inverted=True).distance(step)
        shift = jnp.where(shift == shift, shift, jnp.inf)  # overflows of both signs
        stretch = self.loc.shape[-1] * itakura_saito(other.precision_scale, self.precision_scale)
        return self._precision()._kl(other._precision()) + 0.5 * (shift + stretch)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        mean, precision = cls.split(x)
        precision = matrices.symmetric(precision)
        return log_det_information(weights, precision), Location.of(weights, mean, precision)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        precision, status = Wishart._from_summary(family, blocks, varies)
        loc = blocks[1].mean.value
        # Equal means give an infinite precision scale, which is reported as no maximum.
        return cls._of(loc, loc.shape[-1] / blocks[1].value, precision), status

    def _unit_errors(self) -> dict[str, Array]:
        return {
            "loc": jnp.sqrt(self._spread() / self.concentration[..., None]),
            "precision_scale": self.precision_scale * math.sqrt(2 / self.loc.shape[-1]),
            **self._precision()._unit_errors(),
        }


def inverse(mu: Array, d: int) -> Array:
    marginal, pulled = mu[: -d - 1], mu[-d - 1 : -1]
    precision = matrices.from_triangle(marginal[1:])
    loc = matrices.apply(matrices.invert(precision), pulled)
    spread = mu[-1] - Definite(precision).distance(pulled)
    rounding = jnp.finfo(mu.dtype).eps * jnp.sum(abs(precision * matrices.outer(loc, loc)))
    weight = d / jnp.where(spread > 8 * rounding, spread, jnp.nan)
    return _joint(wishart.inverse(marginal), loc, weight)


def require_pair(mean: Any, precision: Array) -> None:
    """Refuse NaN, and a mean that loses, in the precision's dtype, what that precision resolves."""
    for name, value in {"mean": as_numbers("mean", mean), "precision": precision}.items():
        if not is_traced(value):
            host = readable(value)
            require(name, host == host, "not be NaN", host, "Drop or fill such entries first.")
    if not is_traced(precision):
        with np.errstate(divide="ignore", invalid="ignore"):
            unit = np.asarray(precision) ** -0.5
        require_resolved("mean", mean, precision.dtype, "the standard deviation", unit)


def _require_point(shape: Shape) -> None:
    if len(shape) < 2 or shape[-2] != shape[-1] + 1:
        raise ValueError(
            f"A point of `x` must have shape (d + 1, d), not {shape[-2:]}. Make it with "
            "NormalWishart.join(mean, precision)."
        )


def _packed(first: Array, matrix: Array, vector: Array, last: Array) -> Array:
    return jnp.concatenate([first[..., None], matrix, vector, last[..., None]], axis=-1)


def _joint(marginal: Array, loc: Array, weight: Array) -> Array:
    """η, given that of the precision alone."""
    linear = weight[..., None] * loc
    matrix = marginal[..., 1:] + matrices.coefficients(matrices.outer(linear, loc))
    return _packed(marginal[..., 0], matrix, linear, -weight / 2)


def _marginal(eta: Array, d: int) -> Array:
    """The η of the precision alone."""
    linear = eta[..., -d - 1 : -1]
    matrix = eta[..., 1 : -d - 1] - matrices.coefficients(
        matrices.outer(linear, linear / (-2 * eta[..., -1:]))
    )
    return jnp.concatenate([eta[..., :1], matrix], axis=-1)
