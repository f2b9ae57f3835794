"""Matching the means and correlations by Newton steps, with A's derivatives from Gibbs draws."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64
from expfam_jax._core.errors import Status
from expfam_jax._core.xla import opaque
from expfam_jax.families._structured import gibbs, spins
from expfam_jax.models._spins.data import Data, features
from expfam_jax.optimize._cg import Diagonal, System, conjugate_gradients
from expfam_jax.optimize._drivers import Eager, OnStep

CHAINS = 256
_BURN_IN, _MOST_THINNING = 200, 32


class Matched(NamedTuple):
    fields: np.ndarray
    couplings: np.ndarray
    status: Status
    error: float
    r_hat: np.ndarray
    steps: int


def fit(
    data: Data,
    fields: np.ndarray,
    couplings: np.ndarray,
    alpha: float,
    key: Array,
    draws: int,
    max_steps: int,
    on_step: OnStep,
) -> Matched:
    """Step from a good start, until fresh draws match the data within their own noise.

    Here φ is the centred features and their products, whose parameters are nearly uncorrelated.
    """
    space, width, thin, steps = data.space, data.space.width, 1, 0
    target = np.append(np.zeros(width), data.covariance[space.pairs])
    ridge = alpha * (np.arange(space.size) >= width)
    eta = np.append(fields + data.mean @ couplings, couplings[space.pairs])
    kept = max(-(-draws // CHAINS), gibbs.LEAST_SWEEPS)
    with in_float64():
        while True:
            fields, couplings = map(np.array, spins.unpack(space, eta))
            fields -= data.mean @ couplings
            key, start, own = _scatter(space, key)
            energy = gibbs.Energy(data.basis, fields, couplings)
            codes, r_hat = gibbs.run(energy, start, own, kept, _BURN_IN * thin, thin)
            r_hat = np.array(r_hat)
            # About so many draws of a chain are worth one independent draw.
            lag = (r_hat.max() ** 2 - 1) * (kept // 2)
            if not lag < 4 and thin < _MOST_THINNING:
                thin = min(thin * int(np.clip(np.nan_to_num(lag / 2, nan=8), 2, 8)), _MOST_THINNING)
                continue
            sample = (
                space,
                jax.device_put(np.asarray(codes).transpose(2, 0, 1)),
                data.basis,
                data.mean,
            )
            mean, noise, variance = map(np.asarray, _moments(*sample))
            grad = mean - target + ridge * eta
            error, mixed = float(abs(grad).max()), r_hat.max() <= gibbs.MIXED
            if steps and on_step is not None:
                on_step(error)
            # The last step brought in as much noise as these draws have. One step is always taken.
            scores = grad**2 / (2 * noise + 1e-300)
            spare = 1.25 + 4 * np.sqrt(2 / width), 2 * np.log(space.size) + 12
            matched = steps > 0 and scores.mean() <= spare[0] and scores.max() <= spare[1]
            if matched or not mixed or steps == max_steps:
                status = Status.OK if matched else Status.MAX_STEPS
                status = status if mixed else Status.STALLED
                return Matched(fields, couplings, status, error, r_hat, steps)
            eta, steps = eta - _step(sample, grad, mean, variance, ridge), steps + 1


@compiled(static_argnums=0)
def _scatter(space: Any, key: Array) -> tuple[Array, Array, Array]:
    """The next key, the chains' first states, and their key."""
    key, start_key, own = jax.random.split(key, 3)
    return key, gibbs.scattered(start_key, space.spins, space.values, CHAINS), own


def _step(sample: Any, grad: Any, mean: Any, variance: Any, ridge: Any) -> Array:
    """Newton's, cut short where it changes the energy by more than the draws can foresee."""
    # A product that no draw has shown still has a chance of about one in their number.
    ridge = ridge + 1 / (sample[1].shape[0] * sample[1].shape[1])

    def product(v: Array) -> np.ndarray:
        return np.asarray(_covariance_product(*sample, v, mean @ v))

    unit = (variance + ridge) ** -0.5
    system = System(
        grad, 0.02 * np.linalg.norm(grad * unit), Diagonal(variance + ridge), ridge, unit
    )
    step = conjugate_gradients(Eager(), product, system).x
    return step / max(1.0, np.sqrt(step @ grad))


def _weighted_mean(space: Any, z: Array, weights: Array) -> Array:
    return space.pack(dot(weights, z), dot(opaque(z.T * weights), z)) / len(z)


def _over_chains(fn: Any, codes: Array, basis: Array, centre: Array) -> Any:
    def one(chain: Array) -> Any:
        return fn(features(basis, chain) - centre)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, codes[0]))
    total = jax.lax.scan(lambda s, c: (jax.tree.map(jnp.add, s, one(c)), None), zeros, codes)[0]
    return jax.tree.map(lambda a: a / len(codes), total)


@compiled(static_argnums=0)
def _moments(space: Any, codes: Array, basis: Array, centre: Array) -> tuple[Array, Array, Array]:
    """The mean of φ, that mean's variance by the spread between chains, and the variance of φ."""

    def sums(z: Array) -> Any:
        mean = _weighted_mean(space, z, jnp.ones(len(z)))
        return mean, mean**2, _weighted_mean(space, z**2, jnp.ones(len(z)))

    mean, between, squares = _over_chains(sums, codes, basis, centre)
    return mean, (between - mean**2).clip(0) / (len(codes) - 1), (squares - mean**2).clip(0)


@compiled(static_argnums=0)
def _covariance_product(
    space: Any, codes: Array, basis: Array, centre: Array, v: Array, mean: Array
) -> Array:
    fields, couplings = space.unpack(v)

    def sums(z: Array) -> Array:
        return _weighted_mean(
            space, z, jnp.sum(z * (fields + dot(z, couplings) / 2), axis=1) - mean
        )

    return _over_chains(sums, codes, basis, centre)
