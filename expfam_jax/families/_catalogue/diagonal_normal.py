"""The multivariate normal families whose entries are independent."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers
from expfam_jax._core.casts import require_resolved
from expfam_jax._core.rounding import prefers_float64
from expfam_jax._special import HALF_LOG_TWO_PI, itakura_saito, samplers
from expfam_jax._special.functions.matrices import identity, total
from expfam_jax.families._base import evaluate, mix, mix_scales
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._catalogue.matrix import VECTOR, require_length
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.scatter import deviations
from expfam_jax.families._fitting import found


class _Independent(Distribution):
    """Independent normal entries, in groups that share a scale: d groups of one, or one of d."""

    loc: Array
    _event_ndim: ClassVar = 1
    _located: ClassVar = True
    _block: ClassVar = deviations

    @prefers_float64
    def covariance(self) -> Array:
        """The covariance of x, of shape batch + (d, d)."""
        return evaluate(self, "_covariance")

    def _scales(self) -> Array:
        """One for each group, along the last axis."""
        raise NotImplementedError

    def _over_entries(self, groups: Array) -> Array:
        return total(groups) * (self.loc.shape[-1] // groups.shape[-1])

    @classmethod
    def _grouped_family(cls, d: int, groups: int) -> Family:
        def pooled(entries: Array) -> Array:
            return entries.reshape(groups, -1).sum(axis=1)

        def log_partition(eta: Array) -> Array:
            spread = d / groups * jnp.sum(math.log(math.pi) - jnp.log(-eta[d:]))
            return 0.5 * (jnp.sum(eta[:d] * (eta[:d] * (-0.5 / eta[d:]))) + spread)

        def inverse(mu: Array) -> Array:
            spread = mu[d:] - pooled(mu[:d] ** 2)
            resolved = spread > 4 * jnp.finfo(mu.dtype).eps * mu[d:]
            precision = d / groups / jnp.where(resolved, spread, jnp.nan)
            return jnp.concatenate([mu[:d] * precision, -0.5 * precision])

        return Family._of(
            log_partition=log_partition,
            statistic=lambda x: jnp.concatenate([x, pooled(x * x)]),
            init=np.repeat([0, -0.5], [d, groups]),
            domain=lambda eta: eta[d:] < 0,
            inverse=inverse,
            event_shape=(d,),
        )

    def _natural(self) -> Array:
        variance = self._scales() ** 2
        return jnp.concatenate([self.loc / variance, -0.5 / variance], axis=-1)

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        (d,) = family._recipe or ()
        square, groups = eta[..., d:], eta.shape[-1] - d
        loc, shift = eta[..., :d] * (-0.5 / square), vector[..., :d]
        pooled = (loc * shift).reshape(*loc.shape[:-1], groups, -1).sum(axis=-1)
        change = 2 * square * (square * (vector[..., d:] - 2 * pooled)) * (groups / d)
        return jnp.concatenate([-2 * (square * shift + loc * change), change], axis=-1)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return jnp.broadcast_to(self._scales() ** 2, self.loc.shape)

    def _likeliest(self) -> Array:
        return self.loc

    def _covariance(self) -> Array:
        return jnp.where(identity(self.loc) == 1, self._variance()[..., None], 0)

    def _sample(self, key: Array, shape: Shape) -> Array:
        noise = samplers.normal(key, shape + self.event_shape, self.loc.dtype)
        return self.loc + self._scales() * noise

    def _log_prob(self, x: Array, supported: Array) -> Array:
        scales = self._scales()
        distance = total(((x - self.loc) / scales) ** 2)
        return -0.5 * distance - self._over_entries(jnp.log(scales) + HALF_LOG_TWO_PI)

    def _entropy(self) -> Array:
        return self._over_entries(jnp.log(self._scales()) + (HALF_LOG_TWO_PI + 0.5))

    def _kl(self, other: Self) -> Array:
        ours, theirs = self._scales(), other._scales()
        stretch = 0.5 * ((ours - theirs) / theirs) ** 2 + itakura_saito(ours, theirs)
        return 0.5 * total(((self.loc - other.loc) / theirs) ** 2) + self._over_entries(stretch)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        scales, share, outside = mix_scales(weight[..., None], self._scales(), other._scales(), 2)
        _, name = self._constraints
        spread = {name: scales.reshape(getattr(self, name).shape)}
        member = self._replace(loc=mix(1 - share, self.loc, other.loc), **spread)
        return member, jnp.any(outside, axis=-1)


class MultivariateNormalDiag(_Independent):
    """A vector of independent normals, with means `loc` and standard deviations `scale_diag`.

    η = (μ/σ², −1/(2σ²)) and φ = (x, x²), entry by entry; h = 1 and A = Σ (μ²/σ² + log 2πσ²)/2.

    `variance()` is that of each entry. The likelihood has no maximum if any entry is constant.
    """

    scale_diag: Array
    _constraints: ClassVar = {"loc": VECTOR, "scale_diag": POSITIVE._replace(ndim=1)}

    def __init__(self, loc: Any, scale_diag: Any) -> None:
        for size in as_numbers("loc", loc).shape[-1:]:
            require_length("scale_diag", scale_diag, size, "loc")
        self._assign(loc=loc, scale_diag=scale_diag)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> Any:
        return require_resolved(name, points, dtype, "the scale", self.scale_diag)

    def _scales(self) -> Array:
        return self.scale_diag

    def _generalised(self) -> Distribution:
        lower = self.scale_diag[..., None] * identity(self.loc)
        return MultivariateNormal._unchecked(loc=self.loc, _matrix=lower, _form="scale_tril")

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"loc": given["scale_diag"]}

    @classmethod
    def _shared_family(cls, d: int) -> Family:
        return cls._grouped_family(d, d)

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        linear, square = jnp.split(eta, 2, axis=-1)
        return cls._unchecked(loc=linear * (-0.5 / square), scale_diag=jnp.sqrt(-0.5 / square))

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        member = cls._unchecked(loc=blocks[0].mean.value, scale_diag=blocks[0].scale)
        return member, found(jnp.all(member.scale_diag > 0, axis=-1))

    def _unit_errors(self) -> dict[str, Array]:
        return {"loc": self.scale_diag, "scale_diag": self.scale_diag / math.sqrt(2)}


class MultivariateNormalIsotropic(_Independent):
    """A vector of d independent normals, with means `loc` and the one standard deviation `scale`.

    η = (μ/σ², −1/(2σ²)), φ = (x, |x|²), h = 1 and A = (|μ|²/σ² + d log 2πσ²)/2.

    `variance()` is that of each entry.
    """

    scale: Array
    _constraints: ClassVar = {"loc": VECTOR, "scale": POSITIVE}

    def __init__(self, loc: Any, scale: Any) -> None:
        self._assign(loc=loc, scale=scale)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> Any:
        if isinstance(points, Array):
            return None
        return require_resolved(name, points, dtype, "the scale", self._scales())

    def _scales(self) -> Array:
        return self.scale[..., None]

    def _generalised(self) -> Distribution:
        scales = jnp.broadcast_to(self._scales(), self.loc.shape)
        return MultivariateNormalDiag._unchecked(loc=self.loc, scale_diag=scales)

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        return {"loc": given["scale"][..., None]}

    @classmethod
    def _shared_family(cls, d: int) -> Family:
        return cls._grouped_family(d, 1)

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        variance = -0.5 / eta[..., -1]
        return cls._unchecked(loc=eta[..., :-1] * variance[..., None], scale=jnp.sqrt(variance))

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        scales = blocks[0].scale
        unit = jax.lax.stop_gradient(jnp.max(scales, axis=-1))  # keeps the squares in range
        scale = unit * jnp.sqrt(jnp.mean((scales / unit[..., None]) ** 2, axis=-1))
        return cls._unchecked(loc=blocks[0].mean.value, scale=scale), found(varies)

    def _unit_errors(self) -> dict[str, Array]:
        loc = jnp.broadcast_to(self._scales(), self.loc.shape)
        return {"loc": loc, "scale": self.scale / math.sqrt(2 * self.loc.shape[-1])}
