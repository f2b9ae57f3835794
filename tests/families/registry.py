"""Every family under test. A new one needs only an entry here to go through all shared tests."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from scipy import special, stats

from expfam_jax import families

BATCH = 3
"""All tests use one batch shape, so that they share compiled code."""


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    build: Callable
    """Makes a batch of members from its arguments."""
    arguments: Callable
    """Maps numbers in [-1, 1], of shape (BATCH, 4), to ordinary arguments."""
    scipy: Callable
    points: tuple
    """BATCH points of the support."""
    outside: float | None = None
    discrete: bool = False
    catalogued: bool = True

    def draw_arguments(self, seed=0):
        return self.arguments(np.random.default_rng(seed).uniform(-1, 1, (BATCH, 4)))

    def member(self, dtype, seed=0):
        return self.build(*(a.astype(dtype) for a in self.draw_arguments(seed)))

    def references(self, arguments):
        return [self.scipy(*(a[i] for a in arguments)) for i in range(BATCH)]


@functools.cache
def rayleigh():
    """A user's family, with nothing but A, φ, h and a sampler."""
    return families.Family(
        log_partition=lambda eta: -jnp.log(-2 * eta[0]),
        statistic=lambda x: jnp.array([x**2]),
        init=[-1.0],
        log_base=jnp.log,
        sampler=lambda key, eta: jnp.sqrt(jax.random.exponential(key, (), eta.dtype) / -eta[0]),
    )


@functools.cache
def normal():
    """A user's family with two parameters, a constant h and no sampler."""
    return families.Family(
        log_partition=lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - 0.5 * jnp.log(-2 * eta[1]),
        statistic=lambda x: jnp.array([x, x**2]),
        init=[0.0, -0.5],
        log_base=lambda x: -0.5 * np.log(2 * np.pi),
    )


ENTRIES = [
    Entry(
        "Normal",
        families.Normal,
        lambda u: (3 * u[:, 0], np.exp(u[:, 1])),
        stats.norm,
        points=(-1.5, 0.25, 2.0),
    ),
    Entry(
        "Bernoulli",
        families.Bernoulli,
        lambda u: (3 * u[:, 0],),
        lambda logits: stats.bernoulli(special.expit(logits)),
        points=(0, 1, 1),
        outside=0.5,
        discrete=True,
    ),
    Entry(
        "Categorical",
        families.Categorical,
        lambda u: (1.5 * u,),
        lambda logits: stats.rv_discrete(values=(range(4), special.softmax(logits))),
        points=(0, 3, 2),
        outside=4,
        discrete=True,
    ),
    Entry(
        "Poisson",
        families.Poisson,
        lambda u: (5 * np.exp(2.5 * u[:, 0]),),
        stats.poisson,
        points=(0, 2, 13),
        outside=2.5,
        discrete=True,
    ),
    Entry(
        "Exponential",
        families.Exponential,
        lambda u: (np.exp(2 * u[:, 0]),),
        lambda rate: stats.expon(scale=1 / rate),
        points=(0.0, 0.5, 3.0),
        outside=-1.0,
    ),
    Entry(
        "Gamma",
        families.Gamma,
        lambda u: (3 * np.exp(1.7 * u[:, 0]), np.exp(2 * u[:, 1])),
        lambda a, rate: stats.gamma(a, scale=1 / rate),
        points=(0.125, 1.0, 6.0),
        outside=-1.0,
    ),
    Entry(
        "UserRayleigh",
        lambda scale: rayleigh().from_natural(-0.5 / scale[..., None] ** 2),
        lambda u: (np.exp(2 * u[:, 0]),),
        lambda scale: stats.rayleigh(scale=scale),
        points=(0.125, 1.0, 3.0),
        outside=-1.0,
        catalogued=False,
    ),
]

QUICK = {"Normal", "UserRayleigh"}


def each(where=lambda entry: True, *, quick=False):
    """Parametrise a test's `entry`."""
    marks = {name: [pytest.mark.quick] if quick else [] for name in QUICK}
    chosen = [pytest.param(e, id=e.name, marks=marks.get(e.name, [])) for e in ENTRIES if where(e)]
    return pytest.mark.parametrize("entry", chosen)


units = strategies.lists(
    strategies.floats(-1, 1, width=32), min_size=4 * BATCH, max_size=4 * BATCH
).map(lambda values: np.reshape(values, (BATCH, 4)))
