"""The posterior's mean, variance, covariance and draws. All of it runs with x64 on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import can_pad, first_rows, own_rows, padded, padded_size, size_for
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import corner, in_identity
from expfam_jax.kernels._matrices.tiles import _gram
from expfam_jax.models._gaussian_process import matrix_free
from expfam_jax.models._gaussian_process.draws import normals, prior_draw
from expfam_jax.models._inducing.moments import JITTER
from expfam_jax.models._shared.expansion import expansion, is_staged

_AT_ONCE, _BY_CG = 1024, 64


class Process(NamedTuple):
    """A Gaussian process given its data, in float64."""

    kernel: Kernel
    noise: Array
    mean: Array
    x: Array
    """The training points, or the centres."""
    coefficients: Array
    factor: Any
    remainder: Any
    """These two are as in `Posterior`."""
    count: Any
    """The number of points in use, unless all are."""

    def predict(self, x: Any) -> Any:
        return expansion(self.kernel, x, self.x, self.coefficients, self.mean)

    def variance(self, x: Any) -> Any:
        kernel, new, points = prepare(self.kernel, x, self.x)
        size, explain = self._explainer(kernel, points, new)
        if not can_pad(self, new):
            return jnp.concatenate(
                [explain(new[i : i + size], _variances) for i in range(0, len(new), size)]
            )
        rows, size = np.asarray(new), min(size, padded_size(len(new), len(self.x) / 8))
        parts = (
            explain(padded(rows[i : i + size], size), _variances) for i in range(0, len(new), size)
        )
        return np.concatenate(list(parts))[: len(new)]

    def covariance(self, x: Any) -> Any:
        kernel, new, points = prepare(self.kernel, x, self.x)
        count, size = len(new), size_for(new, self, degree=2)
        require_room("The covariance", (size, size + len(self.x)), new.dtype, "Use `variance`.", 8)
        matrix = self._explainer(kernel, points, new)[1](padded(new, size), _covariances)
        return matrix if size == count else corner(matrix, count, count)

    def sample(self, x: Any, seed: Array, size: int) -> Any:
        """Matheron's rule: a draw from the prior, less the posterior mean that it would lead to."""
        kernel, new, _ = prepare(self.kernel, x, self.x)
        held, noise = self._padded(self.x), self.noise
        origin, rows = first_rows(self.x, 1), padded(new, size_for(new, self, seed, width=size))
        prior, seen = (prior_draw(kernel, each, origin, seed, size) for each in (rows, held.points))
        if noise.ndim and self.remainder is None:
            noise = padded(noise, len(seen))
        weights = first_rows(_corrections(kernel, held, noise, seen, seed), len(self.x))
        parts: Any = first_rows(prior, len(new)), weights
        prior, weights = map(np.asarray, parts) if can_pad(parts) else parts
        return prior + self._replace(coefficients=self.coefficients - weights).predict(x)

    def _padded(self, points: Any) -> "_Held":
        count, size = len(points), size_for(points, self, degree=3)
        factors = (
            a if a is None or size == count else in_identity(a, size)
            for a in (self.factor, self.remainder)
        )
        return _Held(
            padded(points, size), np.int32(count) if self.count is None else self.count, *factors
        )

    def _explainer(self, kernel: Kernel, points: Any, new: Any) -> tuple[int, Callable[..., Array]]:
        """For so many new points at a time, a function of them and of `_variances` or the like."""
        if self.factor is None and is_staged(kernel, points, new, self.noise):
            return _AT_ONCE, lambda new, fn: matrix_free.explain(
                kernel, points, self.noise, new, fn
            )
        if self.factor is None:
            return _BY_CG, matrix_free.Operator(kernel, points, self.noise).explain
        held = self._padded(points)
        return _AT_ONCE, lambda new, fn: _by_factor(kernel, held, new, fn)


class _Held(NamedTuple):
    """The points and the factors of a `Process`, with padding."""

    points: Array
    count: Any
    factor: Any
    remainder: Any


def _variances(kernel: Kernel, new: Array, a: Array, b: Array) -> Array:
    """aᵀb is the covariance that the data explain."""
    return jnp.maximum(checked_diagonal(kernel, new) - jnp.sum(a * b, axis=0), 0)


def _covariances(kernel: Kernel, new: Array, a: Array, b: Array) -> Array:
    explained = dot(a.T, b)
    return _gram(kernel, new, None) - (explained + explained.T) / 2


@compiled(static_argnums=3)
def _by_factor(kernel: Kernel, held: _Held, new: Array, fn: Any) -> Array:
    points, count, factor, remainder = held
    cross = jnp.where(own_rows(len(points), count)[:, None], _gram(kernel, points, new), 0)
    whitened = jax.scipy.linalg.solve_triangular(factor, cross, lower=True)
    if remainder is None:
        return fn(kernel, new, whitened, whitened)
    left = jax.scipy.linalg.solve_triangular(remainder, cross, lower=True)
    return fn(kernel, new, jnp.vstack([whitened, left]), jnp.vstack([whitened, -left]))


@compiled
def _corrections(kernel: Kernel, held: _Held, noise: Array, seen: Array, seed: Array) -> Array:
    """The coefficients that a draw takes from the posterior mean's, if its prior is `seen`."""
    (points, _, factor, remainder), used = held, own_rows(len(seen), held.count)
    first, second = jnp.where(used, normals(seed, len(seen)), 0)
    noise = (
        noise
        if remainder is None
        else jnp.sqrt(JITTER * lax.stop_gradient(kernel._diagonal(points)))
    )
    seen = jnp.where(used, seen + noise * first, 0)
    if factor is None:
        return matrix_free.solve_traced(kernel, points, noise, seen, used)
    weights = jax.scipy.linalg.cho_solve((factor, True), seen)
    if remainder is None:
        return weights
    return weights + jax.scipy.linalg.solve_triangular(remainder, second, lower=True, trans=1)
