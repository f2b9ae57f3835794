"""Positive definite matrices over batch axes, known by their entries, inverse or factor.

Small matrices are written out entry by entry: a library call for each costs more than its work.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import HIGHEST
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_accelerated, mesh_of
from expfam_jax._special.functions.differences import product_difference, ratio_gap, unit_of

_SMALL = 4
# Matrices times the cube of their size, well below where jaxlib shares a batch among threads.
_INLINE_WORK = 2**14
# The same in both precisions, so that a matrix inverted in float32 can be used in float64.
_ASYMMETRY = 1e-4


def diagonal(a: Array) -> Array:
    if a.shape[-1] > _SMALL:
        return jnp.diagonal(a, axis1=-2, axis2=-1)
    return jnp.stack([a[..., i, i] for i in range(a.shape[-1])], axis=-1)


def identity(like: Array) -> np.ndarray:
    return np.eye(like.shape[-1], dtype=like.dtype)


def symmetric(a: Array) -> Array:
    return 0.5 * a + 0.5 * a.mT


def outer(u: Array, v: Array) -> Array:
    return u[..., :, None] * v[..., None, :]


def total(v: Array) -> Array:
    """The sum over the last axis."""
    return jnp.sum(v, axis=-1) if v.shape[-1] > _SMALL else _add(jnp.unstack(v, axis=-1))


@compiled
def product(a: Array, b: Array) -> Array:
    if a.shape[-1] > _SMALL:
        return jnp.einsum("...ij,...jk->...ik", a, b, precision=HIGHEST)
    return _add(outer(a[..., :, k], b[..., k, :]) for k in range(a.shape[-1]))


def apply(a: Array, v: Array) -> Array:
    if a.shape[-1] > _SMALL:
        return jnp.einsum("...j,...ij->...i", v, a, precision=HIGHEST)
    return _add(a[..., :, k] * v[..., k, None] for k in range(a.shape[-1]))


def sandwich(a: Array, b: Array) -> Array:
    """aba, for symmetric matrices."""
    return symmetric(product(a, product(b, a)))


def gram(a: Array) -> Array:
    """aaᵀ, symmetric to the last bit."""
    full = product(a, a.mT)
    return jnp.where(np.tri(a.shape[-1], dtype=bool), full, full.mT)


@compiled
def cholesky(a: Array) -> Array:
    """The lower factor of the symmetric part. It holds NaN if there is none."""
    size, a = a.shape[-1], symmetric(a)
    if size > _SMALL:
        return _in_turns(functools.partial(jax.lax.linalg.cholesky, symmetrize_input=False), a)
    rows = [[jnp.zeros(a.shape[:-2], a.dtype)] * size for _ in range(size)]
    for i, j in zip(*map(np.ndarray.tolist, np.tril_indices(size)), strict=True):
        rest = a[..., i, j]
        for k in range(j):
            rest -= rows[i][k] * rows[j][k]
        rows[i][j] = jnp.sqrt(rest) if i == j else rest / rows[j][j]
    return jnp.stack([entry for row in rows for entry in row], axis=-1).reshape(a.shape)


@compiled
def _solve_lower(lower: Array, b: Array) -> Array:
    """lower⁻¹ b. A matrix that serves many right-hand sides is inverted once."""
    size = lower.shape[-1]
    if size <= _SMALL:
        rows: list[Array] = []
        for i in range(size):
            rest = b[..., i, :]
            for k, row in enumerate(rows):
                rest -= lower[..., i, k, None] * row
            rows.append(rest / lower[..., i, i, None])
        return jnp.stack(rows, axis=-2)
    if np.broadcast_shapes(lower.shape[:-2], b.shape[:-2]) != lower.shape[:-2]:
        return product(invert_lower(lower), b)
    b = jnp.broadcast_to(b, lower.shape[:-2] + b.shape[-2:])
    solve = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)
    return _in_turns(solve, lower, b)


def most_at_once(size: int) -> int | None:
    """How many matrices of this size may be factorised in one call, if there is a limit.

    On a CPU, a LAPACK call on a large batch holds one of XLA's threads while it waits for the
    others. As many such calls as there are threads wait for ever.
    """
    return None if size <= _SMALL or is_accelerated() else max(1, _INLINE_WORK // size**3)


def _in_turns(fn: Callable[..., Array], *matrices: Array) -> Array:
    """`fn` of matrices with one batch shape; its result has the shape of the last."""
    shape = matrices[-1].shape
    limit = most_at_once(max(shape[-2:]))
    if limit is None or math.prod(shape[:-2]) <= limit or mesh_of(*matrices) is not None:
        return fn(*matrices)
    flat = [a.reshape(-1, *a.shape[-2:]) for a in matrices]
    return jax.lax.map(lambda each: fn(*each), flat, batch_size=limit).reshape(shape)


@jax.custom_batching.custom_vmap
def _factor_in_turns(a: Array) -> Array:
    """`cholesky`, which under `jax.vmap` gets the mapped axis too, for `_in_turns` to count."""
    return cholesky(a)


_factor_in_turns.def_vmap(lambda size, mapped, a: (_factor_in_turns(a), True))


def invert_lower(lower: Array) -> Array:
    return _solve_lower(lower, jnp.asarray(identity(lower)))


def invert(a: Array) -> Array:
    return Definite(a, inverted=True).dense()


def mirrors(a: Any) -> Any:
    """Whether each entry equals its mirror image within rounding, for NumPy and JAX alike."""
    root = abs(a.diagonal(axis1=-2, axis2=-1)) ** 0.5
    return abs(a - a.swapaxes(-1, -2)) <= _ASYMMETRY * outer(root, root)


@compiled
def is_definite(a: Array) -> Array:
    """Whether each matrix is symmetric, with every pivot positive beyond its rounding."""
    a = jax.lax.stop_gradient(a)
    factor = cholesky(a) if most_at_once(a.shape[-1]) is None else _factor_in_turns(a)
    pivots, info = diagonal(factor) ** 2, jnp.finfo(a.dtype)
    positive = (pivots > info.eps * diagonal(a)) & (pivots >= info.tiny)
    return jnp.all(mirrors(a) & positive[..., None], axis=(-2, -1))


def is_resolved(a: Array, noise: Array) -> Array:
    """Whether a is definite though each aᵢⱼ is uncertain by a few roundings of √(noiseᵢ noiseⱼ)."""
    a, noise = jax.lax.stop_gradient((a, noise))
    whitened = invert_lower(cholesky(a)) * jnp.sqrt(noise)[..., None, :]
    return total(total(whitened**2)) * (4 * math.sqrt(a.shape[-1]) * jnp.finfo(a.dtype).eps) < 1


def triangle(a: Array) -> Array:
    """The lower triangle, row by row."""
    return jnp.concatenate([a[..., i, : i + 1] for i in range(a.shape[-1])], axis=-1)


def from_triangle(flat: Array) -> Array:
    """The symmetric matrix with this lower triangle."""
    index = np.arange(math.isqrt(2 * flat.shape[-1]))
    row, column = np.maximum.outer(index, index), np.minimum.outer(index, index)
    return flat[..., row * (row + 1) // 2 + column]


def coefficients(a: Array) -> Array:
    """The c with c · triangle(x) = −½ tr(ax) for symmetric x."""
    return triangle(a * (0.5 * identity(a) - 1))


def from_coefficients(flat: Array) -> Array:
    a = from_triangle(flat)
    return a * (-1 - identity(a))


@dataclasses.dataclass(frozen=True)
class Definite:
    """A matrix S. `given` is S, or its inverse if `inverted`; or the lower factor of that."""

    given: Array
    inverted: bool = False
    factored: bool = False

    @property
    def size(self) -> int:
        return self.given.shape[-1]

    @functools.cached_property
    def factor(self) -> Array:
        """The lower factor of S, or of its inverse if `inverted`."""
        return jnp.tril(self.given) if self.factored else cholesky(self.given)

    def inverse(self) -> "Definite":
        return dataclasses.replace(self, inverted=not self.inverted)

    def dense(self) -> Array:
        return gram(self.root()) if self.inverted or self.factored else symmetric(self.given)

    def root(self) -> Array:
        """A triangular R with RRᵀ = S."""
        return invert_lower(self.factor).mT if self.inverted else self.factor

    def lower(self) -> Array:
        """The lower factor of S."""
        if not self.inverted:
            return self.factor
        # Factoring from the last row up avoids forming S, which would square the error.
        backwards = cholesky(self.inverse().dense()[..., ::-1, ::-1])
        return invert_lower(backwards[..., ::-1, ::-1].mT)

    def log_det(self) -> Array:
        return (-2 if self.inverted else 2) * total(jnp.log(diagonal(self.factor)))

    def distance(self, v: Array) -> Array:
        """vᵀS⁻¹v."""
        lower = self.factor
        if self.inverted:
            return total(apply(lower.mT, v) ** 2)
        if self.size > _SMALL and v.shape[:-1] != lower.shape[:-2]:
            return total(apply(invert_lower(lower), v) ** 2)
        return total(_solve_lower(lower, v[..., None])[..., 0] ** 2)


def burg(
    a: Definite, b: Definite, scales: tuple[Array, Array] | None = None, step: Array | None = None
) -> Array:
    """tr M − log det M − d at M = (tB)⁻¹(sA), for `scales` (s, t): the divergence of −log det.

    It is a sum of terms that are never negative, and keeps its relative accuracy for close
    matrices held in the same form. `step` is A − B, where the caller knows it better.
    """
    if a.inverted and b.inverted:
        return burg(b.inverse(), a.inverse(), scales, step)
    a, b = (Definite(m.lower(), factored=True) if m.inverted else m for m in (a, b))
    eye, ratio = identity(a.given), diagonal(a.factor) / diagonal(b.factor)
    # M is similar to (I + e)(I + e)ᵀ, with e lower triangular.
    e = _solve_lower(b.factor, a.factor - b.factor)
    if scales is not None:
        s, t = (scale[..., None, None] for scale in scales)
        root = jnp.sqrt(s / t)
        ratio, grown = ratio * root[..., 0], (s - t) / t / (1 + root)
        close = abs(grown) < 0.5
        e = jnp.where(close, root * e + grown * eye, e * root)
        e = jnp.where(close | (eye == 0), e, ratio[..., None] - 1)
    if not (a.factored or b.factored):
        if step is None and scales is None:
            step = a.given - b.given
        elif step is None:
            s, t = s * unit_of(t), t * unit_of(t)
            step = product_difference(*jnp.broadcast_arrays(s, a.given, t, b.given)) / t
        e = _refine(e, b.factor, symmetric(step))
    shift = diagonal(e)
    stretch = ratio_gap(shift * (2 + shift), 2 * jnp.log(ratio))
    return total(stretch + total(jnp.tril(e, -1) ** 2))


@compiled
def _refine(e: Array, lower: Array, step: Array) -> Array:
    """Rid a small e of the rounding of the two factors, by e + eᵀ + eeᵀ = lower⁻¹ step lower⁻ᵀ."""
    near = (total(total(e * e)) < 0.25)[..., None, None]
    whitened = _solve_lower(lower, _solve_lower(lower, step).mT)
    better = (whitened - product(e, e.mT)) * (np.tri(e.shape[-1], dtype=e.dtype) - identity(e) / 2)
    better = jnp.where(total(total(abs(step)))[..., None, None] == 0, 0, better)
    # The derivatives of e itself do not cancel, and make the smaller graph.
    return jax.lax.stop_gradient(jnp.where(near, better, e)) + (e - jax.lax.stop_gradient(e))


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
