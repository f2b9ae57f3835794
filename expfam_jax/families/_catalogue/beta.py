"""The beta family."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from expfam_jax._core.casts import require_clear_of
from expfam_jax._special import gamma_entropy, log1p, log_ratio, samplers, softplus
from expfam_jax._special.functions.beta import (
    beta_log_density,
    dirichlet_entropy,
    dirichlet_kl,
    log_beta,
)
from expfam_jax._special.functions.beta_inverse import from_jensen_gaps, from_mean_logs, unit_errors
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._catalogue.dirichlet import fit_status
from expfam_jax.families._fitting import Information, log_divergence
from expfam_jax.families._scalar import charts, formulas
from expfam_jax.families._scalar.tails import Tails


class Beta(Distribution):
    """The distribution on 0 < x < 1 with density proportional to x^(alpha − 1) (1 − x)^(beta − 1).

    η = (alpha, beta), φ = (log x, log(1 − x)), h = 1/(x (1 − x)) and
    A = log Γ(η₁) + log Γ(η₂) − log Γ(η₁ + η₂). With the −1 in h and not in η, a small
    concentration keeps its digits.

    A draw that would round to 0 or 1 is moved to the nearest normal number in the support.
    """

    alpha: Array
    beta: Array
    _constraints: ClassVar = {"alpha": POSITIVE, "beta": POSITIVE}
    _multiples: ClassVar = {"alpha": 1, "beta": 1}

    def __init__(self, alpha: Any, beta: Any) -> None:
        self._assign(alpha=alpha, beta=beta)

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        for edge in (0, 1):
            require_clear_of(name, points, dtype, edge, 100)

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: log_beta(*_split(eta[0] >= eta[1], eta[0], eta[1])),
            statistic=lambda x: jnp.stack([jnp.log(x), log1p(-x)]),
            init=[1.0, 1.0],
            log_base=lambda x: -jnp.log(x) - log1p(-x),
            support=lambda x: (x > 0) & (x < 1),
            domain=lambda eta: (eta[0] > 0) & (eta[1] > 0),
            inverse=_inverse,
        )

    def _mean(self) -> Array:
        return 1 / (1 + self.beta / self.alpha)

    def _variance(self) -> Array:
        total = self.alpha + self.beta
        return self._mean() * (self.beta / total) / (total + 1)

    def _likeliest(self) -> Array:
        a, b = self.alpha - 1, self.beta - 1
        inside = (a > 0) & (b > 0)
        end = jnp.where((a == b) | (jnp.maximum(a, b) < 0), jnp.nan, a > b)
        return jnp.where(inside, a / jnp.where(inside, a + b, 1), end)

    def _tails(self) -> Tails:
        return formulas.beta(self.alpha, self.beta)

    def _base_slopes(self) -> Any:
        return -1

    def _chart(self) -> charts.Chart:
        return charts.BetaChart(self.alpha, self.beta)

    def _sample(self, key: Array, shape: Shape) -> Array:
        first, second, boost = self._factors(key, shape)
        logit = log_ratio(first, second) + boost
        fall = jnp.exp(jnp.where(boost > 0, -boost, boost))
        first *= jnp.where(boost > 0, 1, fall)
        second *= jnp.where(boost > 0, fall, 1)
        share, limits = jnp.where(first < second, first, second) / (first + second), jnp.finfo(fall)
        low = first < second
        share = jnp.maximum(share, jnp.where(low, limits.tiny, limits.epsneg))
        share = samplers.with_log_slope(share, -softplus(jnp.where(low, -logit, logit)))
        return jnp.where(low, share, 1 - share)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        first, second, boost = self._factors(key, shape)
        logit = log_ratio(first, second) + boost
        return -jnp.stack([softplus(-logit), softplus(logit)], axis=-1)

    def _factors(self, key: Array, shape: Shape) -> tuple[Array, Array, Array]:
        """(f, g, b) such that the odds of a draw are f exp(b) / g."""
        both = jnp.stack([self.alpha, self.beta])
        both = jnp.expand_dims(both, range(1, 1 + len(shape) - self.alpha.ndim))
        first, second = samplers.raised_gamma(key, both, (2, *shape), paired=True)
        boost = samplers.gamma_boost(key, self.alpha, shape)
        return first, second, boost - samplers.gamma_boost(key, self.beta, shape, 1)

    def _safe_point(self, x: Array) -> float:
        return 0.5

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return beta_log_density(self.alpha, self.beta, x)

    def _entropy(self) -> Array:
        a, b = self.alpha, self.beta
        return dirichlet_entropy(gamma_entropy(a) + gamma_entropy(b), a + b, 2)

    def _kl(self, other: Self) -> Array:
        a, b, c, d = jnp.broadcast_arrays(self.alpha, self.beta, other.alpha, other.beta)
        return dirichlet_kl(*_split(a >= b, a, b), *_split(a >= b, c, d))

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        x = x.astype(weights.dtype)
        return tuple(Information.of(weights, side, log_divergence) for side in (x, 1 - x))

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        means, gaps = [block.mean.value for block in blocks], [block.value for block in blocks]
        first = means[0] >= means[1]
        solution = from_jensen_gaps(_split(first, *means)[1], *_split(first, *gaps))
        alpha, beta = _join(first, *solution)
        return cls._unchecked(alpha=alpha, beta=beta), fit_status(varies, solution[0])

    def _unit_errors(self) -> dict[str, Array]:
        first = self.alpha >= self.beta
        alpha, beta = _join(first, *unit_errors(*_split(first, self.alpha, self.beta)))
        return {"alpha": alpha, "beta": beta}


def _split(first: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The top component, which is a where `first`, and the other as a group of one."""
    return jnp.where(first, a, b), jnp.where(first, b, a)[None]


def _join(first: Array, top: Array, rest: Array) -> tuple[Array, Array]:
    return jnp.where(first, top, rest[0]), jnp.where(first, rest[0], top)


def _inverse(mu: Array) -> Array:
    first = mu[0] >= mu[1]
    return jnp.stack(_join(first, *from_mean_logs(*_split(first, mu[0], mu[1]))))
