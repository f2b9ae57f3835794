"""Gibbs sampling of spins: draws with a check that they have mixed, and an estimate of A."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import ConvergenceError
from expfam_jax._core.pytree import Pytree
from expfam_jax._special import samplers
from expfam_jax._tables.tables import some
from expfam_jax.families._base.evaluation import Estimate
from expfam_jax.families._structured.recursion import pick

MIXED = 1.05
"""The largest R̂ at which chains count as mixed."""

LEAST_SWEEPS = 200
"""With fewer draws from each chain, R̂ could not tell."""

_BLOCK = 12


class GibbsDraws(Pytree):
    """What `gibbs` returns.

    Attributes:
        draws: Of shape (draws, spins). Those of one chain are correlated.
        r_hat: For each spin, Gelman and Rubin's split R̂, which is near 1 if the chains agree.
    """

    draws: Array
    r_hat: Array

    @property
    def ok(self) -> Array:
        """Whether every R̂ is at most 1.05."""
        return jnp.all(self.r_hat <= MIXED)


class Energy(NamedTuple):
    """hᵀz + zᵀJz/2, where z joins the rows of `basis` that the spins' values pick."""

    basis: Array | np.ndarray
    fields: Array | np.ndarray
    couplings: Array | np.ndarray

    def features(self, codes: Array) -> Array:
        """Spins and features run along the first axis, and chains along the second."""
        return self.basis[codes].mT.reshape(-1, codes.shape[1])

    def sweep(self, codes: Array, key: Array, coupling: Any = 1.0) -> Array:
        """Draw each spin in turn given the rest, with the couplings scaled by `coupling`."""
        (spins, chains), d = codes.shape, self.basis.shape[1]
        # One matrix product gives a block of spins the field of all the others.
        count = -(-spins * d // max(_BLOCK, d))
        size = -(-spins // count)
        spare, width = count * size - spins, size * d
        fields = jnp.pad(self.fields, (0, spare * d)).reshape(count, width, 1)
        rows = jnp.pad(coupling * self.couplings, (0, spare * d)).reshape(count, width, -1)

        def spin(change: Array, given: Any) -> tuple[Array, Array]:
            i, field, row, old, uniform = given
            local = field + jnp.sum(row[..., None] * change.reshape(width, chains), axis=1)
            value = pick(jnp.sum(self.basis[..., None] * local, axis=1), uniform)
            return change.at[i].set(self.basis[value].T - old), value.astype(codes.dtype)

        def block(z: Array, given: Any) -> tuple[Array, Array]:
            b, field, row, uniforms = given
            local = field + dot(row, z.reshape(-1, chains))
            within = row.reshape(size, d, count, width)[:, :, b]
            each = jnp.arange(size), local.reshape(size, d, chains), within, z[b], uniforms
            values = lax.scan(spin, jnp.zeros_like(z[b]), each)[1]
            return z.at[b].set(self.basis[values].mT), values

        z = self.basis[jnp.pad(codes, ((0, spare), (0, 0)))].mT.reshape(count, size, d, chains)
        uniforms = samplers.uniform(key, (count, size, chains), fields.dtype)
        found = lax.scan(block, z, (jnp.arange(count), fields, rows, uniforms))[1]
        return found.reshape(-1, chains)[:spins]


def scattered(key: Array, spins: int, values: int, chains: int) -> Array:
    """Starts far apart: half of them random, and half with all spins alike."""
    lane = jnp.arange(chains)
    codes = jnp.where(lane % 2, jax.random.randint(key, (spins, chains), 0, values), lane // 2)
    return (codes % values).astype(np.int16)


@compiled(static_argnums=3)
def run(
    energy: Energy, codes: Array, key: Array, kept: int, burn_in: Any, thin: Any
) -> tuple[Array, Array]:
    """Draws of shape (kept, spins, chains), and each spin's R̂."""

    def advance(codes: Array, key: Array, sweeps: Any) -> Array:
        return lax.fori_loop(
            0, sweeps, lambda i, c: energy.sweep(c, jax.random.fold_in(key, i)), codes
        )

    def step(codes: Array, given: Any) -> tuple[Array, Array]:
        codes = advance(codes, *given)
        return codes, codes

    sweeps = thin + burn_in * (np.arange(kept) == 0)
    draws = lax.scan(step, codes, (jax.random.split(key, kept), sweeps))[1]
    halves = draws[kept % 2 :].reshape(2, kept // 2, *codes.shape)

    def variances(value: Array) -> tuple[Array, Array]:
        shares = jnp.mean(halves == value, axis=1, dtype=energy.fields.dtype)
        pooled = shares.mean(axis=(0, 2))
        return pooled * (1 - pooled), jnp.mean(shares * (1 - shares), axis=(0, 2))

    total, within = lax.map(variances, jnp.arange(len(energy.basis)))
    return draws, jnp.sqrt(jnp.max(jnp.where(total > 0, total / within, 1), axis=0))


def not_mixed(r_hat: Any, labels: Any, cure: str) -> ConvergenceError:
    r_hat = np.asarray(r_hat)
    worst = [i for i in np.argsort(-r_hat).tolist() if not r_hat[i] <= MIXED]
    return ConvergenceError(
        f"The Gibbs chains have not mixed: they disagree on the spins "
        f"{some([labels[i] if labels else i for i in worst])}, with R̂ up to {r_hat.max():.3g} "
        f"against a limit of {MIXED}. {cure}"
    )


@compiled(static_argnums=2)
def anneal(energy: Energy, key: Array, chains: int, steps: Any) -> tuple[Estimate, Array, Array]:
    """Neal's annealed importance sampling from independent spins.

    Also its effective sample size, and whether it has missed a phase. For that, other chains go the
    opposite way from states with all spins alike. Each such start bounds A from below, as it gives
    the part of A that lies about it.
    """
    (values, d), dtype = energy.basis.shape, energy.fields.dtype
    spins, back = len(energy.fields) // d, max(chains // (2 * values), 8)
    # About the mean feature, the couplings favour no value of a spin.
    centre = jnp.tile(energy.basis.mean(axis=0), spins)
    fields = energy.fields + dot(energy.couplings, centre)
    constant = dot(centre, energy.fields + fields) / 2
    energy = Energy(energy.basis - centre[:d], fields, energy.couplings)
    alone = constant + jax.nn.logsumexp(dot(fields.reshape(-1, d), energy.basis.T), axis=1).sum()

    def logs_from(codes: Array, key: Array, first: Any, coupling_at: Any) -> Array:
        def step(t: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            own = jax.random.fold_in(key, t - first)
            codes = energy.sweep(state[0], own, coupling_at(t).astype(dtype))
            z = energy.features(codes)
            rise = jnp.sum(z * dot(energy.couplings, z), axis=0) / (2 * steps)
            return codes, state[1] + (t >= 0) * rise

        return lax.fori_loop(first, steps, step, (codes, jnp.zeros(codes.shape[1], dtype)))[1]

    def log_mean(logs: Array) -> tuple[Array, Array, Array]:
        weights = jnp.exp(logs - logs.max())
        error = weights.std(ddof=1) / weights.mean() / len(logs) ** 0.5
        size = weights.sum() ** 2 / jnp.sum(weights**2)
        return logs.max() + jnp.log(weights.mean()), error, size

    forth_key, back_key = jax.random.split(key)
    start = jnp.zeros((spins, chains), np.int16)
    value, error, size = log_mean(logs_from(start, forth_key, 0, lambda t: t / steps))
    start = jnp.tile(jnp.arange(values, dtype=np.int16).repeat(back), (spins, 1))
    logs = logs_from(start, back_key, -steps // 4, lambda t: jnp.minimum(1 - t / steps, 1))
    parts, errors, _ = jax.vmap(log_mean)(-logs.reshape(values, back))
    missed = jnp.any(-parts > value + 6 * jnp.hypot(error, errors) + 0.02)
    return Estimate(alone + value, error), size, missed
