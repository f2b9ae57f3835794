"""The Dirichlet family."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers
from expfam_jax._core.errors import Status
from expfam_jax._special import gamma_entropy, log_ratio, samplers, sum_rows
from expfam_jax._special.functions import beta
from expfam_jax._special.functions.beta_inverse import (
    from_jensen_gaps,
    from_mean_logs,
    solve_hessian,
    unit_errors,
)
from expfam_jax._special.functions.logistic import largest, log_softmax, pick, total
from expfam_jax.families._catalogue import POSITIVE, Definition, Distribution, Family, Shape
from expfam_jax.families._fitting import Information, found, log_divergence


class Dirichlet(Distribution):
    """The distribution of positive shares with density proportional to Π xᵢ^(concentrationᵢ − 1).

    η = concentration, φ = log x, h = 1/Π xᵢ and A = Σ log Γ(ηᵢ) − log Γ(Σ ηᵢ). With the −1 in h
    and not in η, a small concentration keeps its digits.

    `concentration` and x have at least 2 entries along their last axis. Those of x must sum to 1
    within 1e-4, and are read as shares of their sum. `variance` is that of each entry. An entry
    of a draw that would underflow is raised to the smallest normal number, to stay in the support.
    """

    concentration: Array
    _event_ndim: ClassVar = 1
    _constraints: ClassVar = {"concentration": POSITIVE._replace(ndim=1)}
    _unit_power: ClassVar = 1

    def __init__(self, concentration: Any) -> None:
        if as_numbers("concentration", concentration).shape[-1:] == (1,):
            raise ValueError(_too_short("concentration"))
        self._assign(concentration=concentration)

    @classmethod
    def _shared_family(cls, size: int) -> Family:
        if size < 2:
            raise ValueError(_too_short("x"))
        return Family._of(
            log_partition=lambda eta: beta.log_beta(*_split(_top(eta), eta)),
            statistic=jnp.log,
            init=np.ones(size),
            log_base=lambda x: -jnp.sum(jnp.log(x)),
            support=lambda x: jnp.all(x > 0) & (abs(jnp.sum(x) - 1) <= 1e-4),
            domain=lambda eta: jnp.all(eta > 0),
            inverse=lambda mu: _join(_top(mu), *from_mean_logs(*_split(_top(mu), mu))),
            event_shape=(size,),
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(concentration=eta)

    def _natural(self) -> Array:
        return self.concentration

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        top = _top(eta)
        return _join(top, *solve_hessian(_split(top, eta), _split(top, vector)))

    def _mean(self) -> Array:
        return self.concentration / total(self.concentration)

    def _variance(self) -> Array:
        a = self.concentration
        top, whole = largest(a), total(a)
        others = jnp.where(top, pick(~top, a), whole - a)
        return self._mean() * (others / whole) / (whole + 1)

    def _likeliest(self) -> Array:
        excess = self.concentration - 1
        peaked = jnp.all(excess >= 0, axis=-1, keepdims=True)
        return jnp.where(peaked, excess / excess.sum(axis=-1, keepdims=True), jnp.nan)

    def _base_slopes(self) -> Any:
        return -1

    def _sample(self, key: Array, shape: Shape) -> Array:
        draws, boosts = samplers.gamma_factors(key, self.concentration, shape + self.event_shape)
        peak = jax.lax.stop_gradient(jnp.max(boosts, axis=-1, keepdims=True))
        weights = draws * jnp.exp(boosts - peak)
        x = jnp.clip(weights / total(weights), jnp.finfo(draws.dtype).tiny, None)
        return samplers.with_log_slope(x, _log_shares(draws, boosts))

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        shape += self.event_shape
        return _log_shares(*samplers.gamma_factors(key, self.concentration, shape))

    def _safe_point(self, x: Array) -> float:
        return 1 / self.event_shape[0]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        a, x = (jnp.moveaxis(v, -1, 0) for v in jnp.broadcast_arrays(self.concentration, x))
        whole = sum_rows(x)
        value = beta.dirichlet_log_density([a], [x], [0.0], jax.lax.stop_gradient(whole))
        return value + _off_simplex(sum_rows(a) + beta.shift(a), whole)

    def _entropy(self) -> Array:
        a = jnp.moveaxis(self.concentration, -1, 0)
        return beta.dirichlet_entropy(sum_rows(gamma_entropy(a)), sum_rows(a), len(a))

    def _kl(self, other: Self) -> Array:
        a, c = jnp.broadcast_arrays(self.concentration, other.concentration)
        return beta.dirichlet_kl(*_split(_top(a), a), *_split(_top(a), c))

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        return (Information.of(weights, x / total(x), log_divergence),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        means, gaps = blocks[0].mean.value, blocks[0].value
        top = _top(means)
        solution = from_jensen_gaps(_split(top, means)[1], *_split(top, gaps))
        return cls._unchecked(concentration=_join(top, *solution)), fit_status(varies, solution[0])

    def _unit_errors(self) -> dict[str, Array]:
        top = _top(self.concentration)
        return {"concentration": _join(top, *unit_errors(*_split(top, self.concentration)))}


def fit_status(varies: Array, solution: Array) -> Array:
    """A maximum exists whenever the rows differ, so NaN means that the steps did not reach it."""
    unreached = varies & jnp.isnan(solution)
    return jnp.where(unreached, Status.MAX_STEPS, found(varies)).astype(jnp.int32)


@jax.custom_jvp
def _off_simplex(slope: Array, whole: Array) -> Array:
    """Zero, with the slope across the simplex that makes the gradient in x the usual (a − 1)/x."""
    return jnp.zeros_like(whole)


_off_simplex.defjvps(None, lambda t, _, slope, whole: t * slope)


def _log_shares(draws: Array, boosts: Array) -> Array:
    return log_softmax(log_ratio(draws, jnp.max(draws, axis=-1, keepdims=True)) + boosts)


def _top(values: Array) -> Array:
    """A mask of the first largest entry, with the components on the first axis. argmax is slow."""
    values = jnp.moveaxis(values, -1, 0)
    index = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
    tied = values == jnp.max(values, axis=0)
    return index == jnp.min(jnp.where(tied, index, len(values)), axis=0)


def _split(top: Array, values: Array) -> tuple[Array, Array]:
    """The top entry, and the others along the first axis with the last in the top's place."""
    values = jnp.moveaxis(values, -1, 0)
    return sum_rows(jnp.where(top, values, 0)), jnp.where(top[:-1], values[-1], values[:-1])


def _join(top: Array, largest: Array, rest: Array) -> Array:
    last = jnp.sum(jnp.where(top[:-1], rest, 0), axis=0, keepdims=True)
    return jnp.moveaxis(jnp.where(top, largest, jnp.concatenate([rest, last])), 0, -1)


def _too_short(name: str) -> str:
    return f"`{name}` must have at least 2 entries along its last axis. For one share, use Beta."
