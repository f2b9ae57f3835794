"""A user's functions. The stored pickles name them, so they must stay here."""

import jax
import jax.numpy as jnp


def log_partition(eta):
    return -jnp.log(-2 * eta[0])


def square(x):
    return jnp.array([x**2])


def sampler(key, eta):
    return jnp.sqrt(jax.random.exponential(key, (), eta.dtype) / -eta[0])


def powers(x):
    return jnp.stack([x, x**2])


def identity(x):
    return x


def decaying(rate, a, b):
    return jnp.exp(-rate * jnp.abs(a - b).sum())


def cauchy(a, b):
    return 1 / (1 + jnp.sum((a - b) ** 2))


def log(x):
    return jnp.log(x)
