"""Explicit maps φ with φ(x)ᵀφ(y) equal or close to k(x, y)."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import HIGHEST, as_numbers, is_traced, require
from expfam_jax._core.casts import require_resolved, require_spread
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.labels import (
    Labels,
    by_name,
    columns_by_name,
    columns_of,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import padded, reshaped, size_for, unpadded
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given, fits_as_given
from expfam_jax.kernels._catalogue import stationary
from expfam_jax.kernels._catalogue.dot_product import Polynomial
from expfam_jax.kernels._catalogue.featurewise import Laplacian
from expfam_jax.kernels._expanded import TOLERATED, Expanded
from expfam_jax.kernels._kernel import Constant, Kernel, Product
from expfam_jax.kernels._matrices.gram import gram, prepare
from expfam_jax.kernels._matrices.padded import padded_gram
from expfam_jax.kernels._points import as_point_sets, centre_of

_SMOOTHNESS: dict[type, float] = {
    stationary.Matern12: 0.5,
    stationary.Matern32: 1.5,
    stationary.Matern52: 2.5,
}
_TOO_LARGE = "Map fewer rows at a time, or use the kernel itself with `matvec`."


class FeatureMap(Pytree):
    """A map φ. Call it on one point, or use `transform` on rows of points."""

    _columns: Labels = static(default=None, kw_only=True)

    def __call__(self, point: Any) -> Array:
        """φ(point), for a number or a vector."""
        array = as_numbers("point", by_name("point", point, self._columns))
        if array.ndim > 1:
            raise ValueError(
                f"`point` must be a number or a vector, but has shape {array.shape}. For rows of "
                "points, use `transform`."
            )
        return self.transform(array[None])[0]

    @computes_as_given
    def transform(self, x: Any) -> Array:
        """One row φ(x[i]) for each point, in the points' dtype."""
        return self._transform(columns_by_name("x", x, self._columns))

    def _transform(self, x: Any) -> Array:
        raise NotImplementedError


class PolynomialFeatures(FeatureMap):
    kernel: Polynomial

    def _transform(self, x: Any) -> Array:
        kernel, x, _ = prepare(self.kernel, x)
        x, degree = reshaped(x, (len(x), -1)), self.kernel.degree
        size = math.comb(x.shape[1] + degree, degree)
        require_room("The table of monomials", (size, degree), np.int32, "Use the kernel.", 4)
        require_room("The feature matrix", (len(x), size), x.dtype, _TOO_LARGE, copies=2)
        return unpadded(_monomials(kernel, padded(x, size_for(x, kernel, width=size))), len(x))


def polynomial_features(k: Polynomial) -> FeatureMap:
    """The exact map of a `Polynomial`: C(d + degree, degree) weighted monomials, by rising degree.

    The order is that of scikit-learn's `PolynomialFeatures`. With a zero offset, those below the
    top degree are zero.
    """
    if not isinstance(k, Polynomial):
        raise TypeError(
            f"`k` must be a `Polynomial`, but it is {k!r}. `sample_features` takes any kernel."
        )
    return PolynomialFeatures(k)


@compiled
def _monomials(kernel: Polynomial, x: Array) -> Array:
    """Expand (aᵀb)^degree by the multinomial theorem, where a = (√offset, √scale · x)."""
    choices = itertools.combinations_with_replacement(range(x.shape[1] + 1), kernel.degree)
    table = np.fromiter(itertools.chain.from_iterable(choices), np.int32).reshape(-1, kernel.degree)
    a = jnp.column_stack([jnp.full(len(x), jnp.sqrt(kernel.offset)), jnp.sqrt(kernel.scale) * x])
    result, repeats = a[:, table[:, 0]], np.ones(len(table))
    for j in range(1, kernel.degree):
        repeats = np.where(table[:, j] == table[:, j - 1], repeats + 1, 1)
        result *= a[:, table[:, j]] * np.sqrt((j + 1) / repeats).astype(x.dtype)
    return nan_unless(jnp.isfinite(x).all(axis=1, keepdims=True) & kernel._in_domain(), result)


class ExpandedMap(FeatureMap, Expanded):
    def _size_of(self, sums: np.ndarray) -> Any:
        """The features share their units, and the last ones are next to nothing."""
        return abs(sums).max()


class SampleFeatures(ExpandedMap):
    kernel: Kernel
    points: Array
    projection: Array

    def _terms(self) -> tuple[Kernel, Any, Any]:
        return self.kernel, self.points, self.projection

    def _transform(self, x: Any) -> Array:
        given, x = x, _like(x, self.points.shape[1:])
        for name, points in (("x", given), ("the sample", self.points)):
            require_spread(name, points, x.dtype)
            self.kernel._check_cast(name, points, x.dtype)
        matrix = gram(self.kernel, x, self.points.astype(x.dtype))
        size = size_for(matrix, self)
        return unpadded(_projected(padded(matrix, size), self.projection), len(x))


@compiled
def _projected(matrix: Array, projection: Array) -> Array:
    return jnp.matmul(matrix, projection.astype(matrix.dtype), precision=HIGHEST)


@fits_as_given
def sample_features(k: Callable[[Array, Array], Any], x: Any) -> FeatureMap:
    """The exact map of a finite sample: φ(a) = Λ^(−1/2) Uᵀ k(x, a), where gram(k, x) = UΛUᵀ.

    φ(a)ᵀφ(b) = k(a, b) if both points are in `x`. A new point is projected on the span of their
    images. There is one feature for each eigenvalue above rounding, the largest first.

    Raises:
        ValueError: As for `gram`, or the matrix is not symmetric and positive semidefinite.
        TypeError: An argument is traced. The number of features depends on the values.
    """
    columns, (kernel, x, _) = columns_of(x), prepare(k, x)
    cure = "Use a subset of the points, or `random_fourier_features`."
    require_room("The eigendecomposition", (len(x), len(x)), np.float64, cure, copies=5, host=True)
    computed = padded_gram(kernel, x, None)
    if is_traced(computed):
        raise TypeError(
            "`sample_features` cannot be traced, since the rank decides its shape. Build the map "
            "outside `jit`, `vmap` and `grad`, and apply it inside."
        )
    matrix, name = np.asarray(computed, np.float64), "gram(k, x)"
    require(name, np.isfinite(matrix), "be finite", matrix, "Rescale the points.")
    error = 1e-12 if x.dtype == np.float64 else 1e-5
    symmetric = abs(matrix - matrix.T) <= 2 * error * abs(matrix).max()
    require(name, symmetric, "equal its transpose", matrix, "A kernel needs k(x, y) = k(y, x).")
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -error * abs(values).sum():
        raise ValueError(
            f"`k` is indefinite on `x`, with an eigenvalue of {values[0]:.3g} against a largest of "
            f"{values[-1]:.3g}, so it has no real feature map. Use a positive semidefinite kernel."
        )
    noise = max(4 * float(np.finfo(x.dtype).eps) * values[-1], -2 * values[0])
    kept = np.flatnonzero(values > noise)[::-1]
    vectors = vectors[:, kept]
    signs = np.sign(vectors[abs(vectors).argmax(axis=0), np.arange(len(kept))])
    projection = vectors * (signs / np.sqrt(values[kept]))
    return SampleFeatures(kernel, x, jax.device_put(projection.astype(x.dtype)), _columns=columns)


class FourierFeatures(FeatureMap):
    frequencies: Array
    origin: Array
    amplitude: Array

    def _is_held(self) -> bool:
        """The error of a typical phase, for a point beside the origin."""
        rounding = np.abs(np.ravel(self.origin)) * np.finfo(np.float32).eps / 2
        return not np.median(rounding @ np.abs(np.asarray(self.frequencies))) > 4 * TOLERATED

    def _transform(self, x: Any) -> Array:
        given, x = x, _like(x, self.origin.shape)
        if not is_traced(self):
            unit = 1 / np.median(np.abs(np.asarray(self.frequencies)), axis=1)
            for name, points in (("x", given), ("origin", self.origin)):
                require_resolved(name, points, x.dtype, "the lengthscale", unit)
        shape = (len(x), 2 * self.frequencies.shape[1])
        require_room("The feature matrix", shape, x.dtype, _TOO_LARGE, copies=2)
        return unpadded(_waves(self, padded(x, size_for(x, self, width=shape[1]))), len(x))


@fits_as_given
def random_fourier_features(k: Kernel, x: Any, key: Array, *, size: int = 1024) -> FeatureMap:
    """A random map with E[φ(a)ᵀφ(b)] = k(a, b), and a standard error of at most k(a, a) / √size.

    Args:
        k: `RBF`, a Matérn kernel, `RationalQuadratic` or `Laplacian`, times a number or not.
        x: Points like those to be mapped. They set the columns, the dtype, and the origin of the
            phases, so that an offset in the data costs no digits.
        key: A JAX random key.
        size: The number of features. It is even: a cosine and a sine for each frequency.

    Raises:
        TypeError: `k` is some other kernel.
    """
    if (size := as_count("size", size)) % 2:
        raise ValueError(f"`size` must be even, for cosines and sines in pairs, but it is {size}.")
    columns, (kernel, x, _) = columns_of(x), prepare(k, x)
    origin = centre_of(x)
    return _draw_map(kernel, key, origin, size)._replace(_columns=columns)


@compiled(static_argnames="size")
def _draw_map(kernel: Kernel, key: Array, origin: Array, size: int) -> FourierFeatures:
    ok, variance = kernel._in_domain(), jnp.ones((), origin.dtype)
    while isinstance(kernel, Product):
        if isinstance(kernel.left, Constant):
            variance, kernel = variance * kernel.left.value, kernel.right
        elif isinstance(kernel.right, Constant):
            variance, kernel = variance * kernel.right.value, kernel.left
        else:
            break
    frequencies = spectrum(kernel, key, (size // 2, origin.size), origin.dtype).T
    return FourierFeatures(frequencies, origin, nan_unless(ok, jnp.sqrt(2 * variance / size)))


def spectrum(kernel: Any, key: Array, shape: tuple[int, int], dtype: Any) -> Array:
    """Draw from the kernel's Fourier transform. All but the Laplacian's are mixtures of normals."""
    if isinstance(kernel, Laplacian):
        return jax.random.cauchy(key, shape, dtype) / kernel.lengthscale
    normal_key, mixing_key = jax.random.split(key)

    def root_of_gamma(mean: Any) -> Array:
        logs = jax.random.loggamma(mixing_key, mean, (shape[0], 1), dtype)
        return jnp.exp(logs / 2) / mean**0.5

    if isinstance(kernel, stationary.RBF):
        spread: Any = 1
    elif isinstance(kernel, stationary.RationalQuadratic):
        spread = root_of_gamma(kernel.alpha)
    elif type(kernel) in _SMOOTHNESS:
        spread = 1 / root_of_gamma(_SMOOTHNESS[type(kernel)])
    else:
        raise TypeError(
            "`k` must be `RBF`, a Matérn kernel, `RationalQuadratic` or `Laplacian`, times a "
            f"number or not, but it has a {type(kernel).__name__}. Try `nystrom`."
        )
    return jax.random.normal(normal_key, shape, dtype) * spread / kernel.lengthscale


@compiled
def _waves(phi: FourierFeatures, x: Array) -> Array:
    phi = jax.tree.map(lambda leaf: leaf.astype(x.dtype), phi)
    phases = jnp.matmul((x - phi.origin).reshape(len(x), -1), phi.frequencies, precision=HIGHEST)
    return phi.amplitude * jnp.hstack([jnp.cos(phases), jnp.sin(phases)])


def _like(x: Any, shape: tuple[int, ...]) -> Array:
    points = as_point_sets(x, None)[0]
    if points.shape[1:] != shape:
        raise ValueError(
            f"`x` must hold points of shape {shape}, as when the map was built, but has shape "
            f"{points.shape}. Give one row per point, with the same columns."
        )
    return points
