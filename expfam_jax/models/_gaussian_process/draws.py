"""A function drawn from the prior: a sum of many random functions with the kernel as covariance."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax.kernels import RBF, Constant, Kernel, Laplacian, Linear, Periodic, Polynomial
from expfam_jax.kernels._catalogue.stationary import Stationary
from expfam_jax.kernels._features.maps import spectrum
from expfam_jax.kernels._kernel import Binary, Power, Unary
from expfam_jax.models._inducing.centres import key_of

Terms = Callable[[Array], Array]
"""From a point to the values of independent functions with a mean of zero."""


@compiled(static_argnums=4)
def prior_draw(kernel: Kernel, x: Array, origin: Array, seed: Array, size: int) -> Array:
    """Phases count from the one row of `origin`, so that an offset costs no digits."""
    shape, height = jax.random.split(jax.random.fold_in(key_of(seed), 0))
    terms, weights = _terms(kernel, origin[0], shape, size), jax.random.normal(height, (size,))
    return jax.lax.map(lambda point: terms(point) @ weights, x, batch_size=256) / math.sqrt(size)


def normals(seed: Array, count: int) -> Array:
    """Two rows of them, whose first entries are the same for any `count`."""
    key = jax.random.fold_in(key_of(seed), 1)
    draw = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), (2,)), out_axes=1)
    return draw(jnp.arange(count, dtype=np.uint32))


def _terms(kernel: Any, origin: Array, key: Array, size: int) -> Terms:
    """Independent functions add and multiply as their covariances do."""
    first, second = jax.random.split(key)
    if isinstance(kernel, Binary):
        left, right = (
            _terms(k, origin, own, size)
            for k, own in zip(kernel._parts(), (first, second), strict=True)
        )
        return lambda x: kernel._join(left(x), right(x))
    if isinstance(kernel, Power):
        factors = [
            _terms(kernel.kernel, origin, k, size) for k in jax.random.split(key, kernel.exponent)
        ]
        return lambda x: functools.reduce(operator.mul, (factor(x) for factor in factors))
    if isinstance(kernel, Unary) and type(kernel)._after is Unary._after:
        inner = _terms(kernel.kernel, kernel._before(origin), key, size)
        return lambda x: inner(kernel._before(x))
    if isinstance(kernel, Constant):
        return lambda x: jnp.sqrt(kernel.value) * jax.random.rademacher(key, (size,), np.float64)
    if isinstance(kernel, Linear):
        return lambda x: jax.random.rademacher(key, (size, x.size), np.float64) @ x.ravel()
    if isinstance(kernel, Polynomial):
        return _terms((kernel.scale * Linear() + kernel.offset) ** kernel.degree, origin, key, size)
    if isinstance(kernel, Periodic):  # an RBF on a circle for each column

        def circle(x: Array) -> Array:
            angles = 2 * math.pi * (x - origin).ravel() / kernel.period
            return (jnp.stack([jnp.cos(angles), jnp.sin(angles)]) / kernel.lengthscale).ravel()

        waves = _terms(RBF(), circle(origin), key, size)
        return lambda x: waves(circle(x))
    if isinstance(kernel, Stationary | Laplacian):
        frequencies = spectrum(kernel, first, (size, origin.size), np.float64)
        phases = 2 * math.pi * jax.random.uniform(second, (size,))
        return lambda x: math.sqrt(2) * jnp.cos(frequencies @ (x - origin).ravel() + phases)
    raise TypeError(
        f"`sample` cannot draw a function from {kernel!r}. For values at given points, draw from a "
        "normal with the mean `predict(x)` and the matrix `covariance(x)`."
    )
