"""What a hidden Markov model expects some steps ahead: a mixture of its states' members."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, dot, is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_shape
from expfam_jax._core.padding import unpadded
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Distribution
from expfam_jax.families._base import require_key
from expfam_jax.families._base.batching import broadcast_batches
from expfam_jax.models._mixture.parts import with_trials
from expfam_jax.models._mixture.result import Components, draws, log_densities


class Forecast(Components):
    """The law of a future state and observation, or a batch of them, from `HMMFit.forecast`.

    `total_count` holds the future trials. It is needed if those varied by row in the fit.

    Attributes:
        components: The states' members, as in the fit.
        weights: Each state's chance, of shape batch + (states,).
    """

    weights: Array

    @computes_as_given
    def log_prob(self, x: Any, *, missing: str | None = None, total_count: Any = None) -> Array:
        """The predictive log density or mass. Axes before a row broadcast with the batch."""
        rows, batch = self._rows(x, missing, total_count)
        broadcast_batches(forecast=self.weights.shape[:-1], x=batch)
        scores = unpadded(compiled(log_densities)(self.components, rows), math.prod(batch), batch)
        return _log_prob(scores, self.weights)

    @computes_as_given
    def mean(self, *, total_count: Any = None) -> Array:
        """Of shape batch + the shape of a row."""
        return _moments(*self._given(total_count), False)

    @computes_as_given
    def variance(self, *, total_count: Any = None) -> Array:
        """Of each entry of a row, within the states and between them."""
        return _moments(*self._given(total_count), True)

    @computes_as_given
    def cdf(self, x: Any, *, total_count: Any = None) -> Array:
        """P(X ≤ x) for each column, if the family is one of single numbers."""
        components, weights, trials = self._given(total_count)
        batch = weights.shape[:-1] + self._row_shape
        broadcast_batches(forecast=batch, x=as_numbers("x", x).shape)
        chances = [with_trials(member, trials).cdf(x) for member in components]
        return _weighted(chances, weights, len(self._row_shape))

    def sample(self, key: Array, shape: int | Shape = (), *, total_count: Any = None) -> Array:
        """Draws, shaped `shape` + batch + the shape of a row. Each is independent of the others."""
        self._require_one()
        require_key(key)
        trials = self._trials(total_count, as_shape(shape) + self.weights.shape[:-1])[0]
        return draws(self.components, self.weights, key, as_shape(shape), trials)

    def _given(self, total_count: Any) -> tuple[Distribution, Array, Any]:
        self._require_one()
        return self.components, self.weights, self._trials(total_count, self.weights.shape[:-1])[0]

    def _shares(self) -> tuple[Array, ...]:
        return (self.weights,)

    def _require_one(self) -> None:
        columns = len(self._row_shape) - self.components._own_family()._event_ndim(self._row_shape)
        if len(self.components.batch_shape) != 1 + columns:
            raise ValueError(
                "These are forecasts of many fits. Call their methods inside `jax.vmap`."
            )


def as_horizons(steps: Any) -> np.ndarray:
    if is_traced(steps):
        raise TypeError("`steps` cannot be traced. Pass a number or a NumPy array.")
    given = np.asarray(as_numbers("steps", steps))
    whole = (given >= 1) & (given < 2**31) & (given == np.round(given * 1))
    require("steps", whole, "be a whole number from 1 to 2³¹ − 1", given)
    return given.astype(np.int32)


@compiled
def ahead(chances: Array, transitions: Array, steps: Array) -> Array:
    """Of shape (sequences, ..., steps, ..., states), by repeated squaring."""

    def double(state: Any, bit: Array) -> Any:
        chances, power = state
        chances = jnp.where((steps[..., None] >> bit) & 1 == 1, dot(chances, power), chances)
        power = dot(power, power)
        return (chances, power / power.sum(axis=1, keepdims=True)), None  # or rounding compounds

    batch, states = chances.shape[:-1], chances.shape[-1:]
    start = jnp.broadcast_to(
        chances.reshape(batch + (1,) * steps.ndim + states), batch + steps.shape + states
    )
    transitions = transitions.astype(start.dtype)
    return jax.lax.scan(double, (start, transitions), jnp.arange(31, dtype=np.int32))[0][0]  # type: ignore[no-any-return]


@compiled
def _log_prob(scores: Array, weights: Array) -> Array:
    return jax.nn.logsumexp(scores + log_or_minus_inf(weights), axis=-1)


@compiled(static_argnums=2)
def _weighted(values: list[Array], weights: Array, ndim: int) -> Array:
    """The mean over the states of values whose last `ndim` axes are those of a row."""
    shares = jnp.unstack(weights.reshape(*weights.shape[:-1], *[1] * ndim, -1), axis=-1)
    return sum(jnp.where(w > 0, w * v, 0) for w, v in zip(shares, values, strict=True))  # type: ignore[return-value]


@compiled(static_argnums=3)
def _moments(components: Distribution, weights: Array, trials: Any, central: bool) -> Array:
    members = [with_trials(member, trials) for member in components]
    means = [member.mean() for member in members]
    ndim = means[0].ndim - (0 if trials is None else weights.ndim - 1)
    # About the least mean, since an offset would magnify the rounding of the weights' sum.
    origin = jax.lax.stop_gradient(jnp.nan_to_num(jnp.stack(means), posinf=0, neginf=0)).min(axis=0)
    means = [mean - origin for mean in means]
    mean = _weighted(means, weights, ndim)
    if not central:
        return origin + mean
    spreads = [d.variance() + (m - mean) ** 2 for d, m in zip(members, means, strict=True)]
    return _weighted(spreads, weights, ndim)
