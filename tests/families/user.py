"""Families as a user would write them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax import families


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
