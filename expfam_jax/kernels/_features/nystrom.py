"""The Nyström feature map, with landmarks chosen by randomly pivoted Cholesky."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from expfam_jax._core.arrays import dot, is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.devices import mesh_of
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.labels import (
    columns_of,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import can_pad, first_rows, own_rows, padded, size_for, unpadded
from expfam_jax._core.rounding import fits_as_given
from expfam_jax.kernels._features.maps import ExpandedMap
from expfam_jax.kernels._kernel import Kernel, checked_diagonal
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.padded import corner, in_identity, pair_sizes
from expfam_jax.kernels._matrices.tiles import _gram

# A round draws this many proposals, and accepts at most a block of them.
_PROPOSALS, _BLOCK = 128, 64
# A residual below this many eps of its diagonal entry is rounding, and makes no pivot.
_FLOOR = 64
# One that has lost half its digits waits until it is this share of the largest, in which its
# rounding would otherwise grow without limit.
_SHARE = 0.1


class Nystrom(ExpandedMap):
    """The map φ(z) = L⁻¹ k(landmarks, z), where L Lᵀ is the landmarks' Gram matrix.

    Attributes:
        kernel: The kernel.
        landmarks: The chosen points, one for each feature.
        indices: Their rows in `x`; −1 for a slot that a traced call did not need.
        error: The share of the Gram matrix's trace that the features miss.
    """

    kernel: Kernel
    landmarks: Array
    indices: Array
    error: Array
    _lower: Array

    def _transform(self, x: Any) -> Array:
        kernel, x, _ = prepare(self.kernel, x, self.landmarks)
        cure, landmarks = "Map the points in batches.", self.landmarks.astype(x.dtype)
        require_room("The features", (len(x), len(self.indices)), x.dtype, cure, copies=2)
        if not can_pad(self, x):
            return _features(kernel, x, landmarks, self._lower, self.indices)
        rank, (height, width) = len(self.indices), pair_sizes(len(x), len(self.indices))
        given = (
            padded(landmarks, width),
            in_identity(self._lower, width),
            padded(self.indices, width, -1),
        )
        return jax.device_put(corner(_features(kernel, padded(x, height), *given), len(x), rank))

    def _terms(self) -> tuple[Kernel, Any, Any]:
        import scipy.linalg  # late, since it is slow to import

        used = np.diag(np.asarray(self.indices) >= 0).astype(float)
        inverse = scipy.linalg.solve_triangular(self._lower, used, lower=True, check_finite=False)
        return self.kernel, self.landmarks, inverse.T

    def _trimmed(self) -> Self:
        """Without the unused slots, which are kept so that a new rank does not compile anew."""
        used = max(1, int(np.count_nonzero(np.asarray(self.indices) >= 0)))
        return self._replace(
            landmarks=unpadded(self.landmarks, used),
            indices=unpadded(self.indices, used),
            _lower=jax.device_put(corner(self._lower, used, used)),
        )


@fits_as_given
def nystrom(k: Callable[[Array, Array], Any], x: Any, key: Array, *, rank: int = 256) -> Nystrom:
    """Return a map φ of at most `rank` features with φ(a)ᵀφ(b) ≈ k(a, b) near the points `x`.

    Each landmark is drawn in proportion to what the earlier ones leave of the diagonal. It takes
    O(n · rank²) time and O(n · rank) memory. Once only rounding is left, it stops with fewer
    features; a traced call fills the rest with zeros.

    Raises:
        ValueError: As for `gram`, `rank` is not positive, or the kernel overflows or proves
            indefinite. Traced, a bad value gives NaN features.
    """
    columns, (kernel, x, _) = columns_of(x), prepare(k, x)
    rank = as_count("rank", rank)
    size = size_for(x, kernel, key, width=rank)
    rank = min(rank, size)
    require_room("The Nyström factor", (rank, len(x)), x.dtype, "Lower `rank`.", copies=2)
    result, left, valid = _nystrom(kernel, padded(x, size), np.int32(len(x)), key, rank)
    result = result._replace(_columns=columns)
    if is_traced(result):
        return result
    cure = "The kernel is indefinite or not finite on these points; see `check_psd`."
    must = "not be negative on the Gram matrix's diagonal"
    require("residual", first_rows(valid, len(x)), must, left, cure)
    return result._trimmed()


class Partial(NamedTuple):
    """A partial Cholesky factorisation: the matrix is about `factor.T @ factor`."""

    factor: Array
    pivots: Array
    residual: Array
    diagonal: Array


def pivoted_cholesky(
    kernel: Kernel, x: Array, scale: Array, key: Array, rank: Any, room: int
) -> Partial:
    """Factor the matrix scale[i] · k(x[i], x[j]) · scale[j], up to a `rank` that may be traced.

    The factor has `room` rows. Unused ones are 0, with pivot −1.

    Rejection thins a batch of proposals to just the pivots that drawing one at a time would give,
    so the work on all n points is matrix products.
    """
    n, block = len(x), min(_BLOCK, room)
    diagonal = checked_diagonal(kernel, x) * scale**2
    eps, size = jnp.finfo(x.dtype).eps, jnp.abs(diagonal)

    def least_pivots(residual: Array) -> Array:
        largest = jnp.max(residual / jnp.where(size > 0, size, 1))
        return jnp.clip(_SHARE * largest, _FLOOR * eps, eps**0.5) * size

    def unfinished(state: Any) -> Array:
        _, _, residual, count, rounds = state
        return (count < rank) & jnp.any(residual > least_pivots(residual)) & (rounds < 2 * rank + 8)

    def extend(state: Any) -> Any:
        factor, pivots, residual, count, rounds = state
        draw, thin = jax.random.split(jax.random.fold_in(key, rounds))
        floor = least_pivots(residual)
        odds = jnp.where(residual > floor, residual / jnp.max(residual), 0)
        proposed = jax.random.choice(draw, n, (_PROPOSALS,), p=odds).astype(np.int32)
        points, known, scales = x[proposed], factor[:, proposed], scale[proposed]
        core = _gram(kernel, points, points) * scales[:, None] * scales - dot(known.T, known)
        thresholds = jax.random.uniform(thin, proposed.shape, x.dtype) * residual[proposed]
        most = jnp.minimum(block, rank - count)
        lower, accepted = _thin(core, jnp.maximum(thresholds, floor[proposed]), most)
        residual = residual.at[proposed].min(jnp.diag(core))

        order = jnp.argsort(~accepted, stable=True)[:block]
        live, chosen = accepted[order], proposed[order]
        lower = jnp.where(live[:, None] & live, lower[order][:, order], jnp.eye(block, dtype=bool))
        rows = _on_own_points(lambda a, b: _gram(*a, b), (kernel, x[chosen]), x, axis=0)
        rows = rows * scale[chosen, None] * scale
        rows = jnp.where(live[:, None], rows - dot(known[:, order].T, factor), 0)
        rows = _on_own_points(
            functools.partial(jax.scipy.linalg.solve_triangular, lower=True), lower, rows, axis=1
        )
        residual = (residual - jnp.sum(rows**2, axis=0)).at[jnp.where(live, chosen, n)].set(0)
        factor = lax.dynamic_update_slice_in_dim(factor, rows, count, 0)
        pivots = lax.dynamic_update_slice_in_dim(pivots, jnp.where(live, chosen, -1), count, 0)
        return factor, pivots, residual, count + live.sum(dtype=np.int32), rounds + 1

    empty = jnp.zeros((room + block, n), x.dtype), jnp.full(room + block, -1, np.int32)
    start = *empty, diagonal, np.int32(0), np.int32(0)
    factor, pivots, residual, _, _ = lax.while_loop(unfinished, extend, start)
    return Partial(factor[:room], pivots[:room], residual, diagonal)


def _on_own_points(fn: Callable[..., Array], shared: Any, points: Array, axis: int) -> Array:
    """`fn(shared, points)`, with a column per point. Each device of a mesh makes only its own."""
    mesh = mesh_of(points)
    if mesh is None or points.shape[axis] % mesh.size:
        return fn(shared, points)
    specs: Any = {
        "in_specs": (PartitionSpec(), PartitionSpec(*[None] * axis, mesh.axis_names)),
        "out_specs": PartitionSpec(None, mesh.axis_names),
    }
    return jax.shard_map(fn, mesh=mesh, check_vma=False, **specs)(shared, points)


def _thin(core: Array, thresholds: Array, room: Array) -> tuple[Array, Array]:
    """Eliminate in turn each proposal whose residual still exceeds its threshold."""

    def consider(state: Any, j: Array) -> Any:
        core, room = state
        accept = (core[j, j] > thresholds[j]) & (room > 0)
        column = jnp.where(accept, core[j] * lax.rsqrt(core[j, j]), 0)
        return (core - column[:, None] * column, room - accept), (column, accept)

    columns, accepted = lax.scan(consider, (core, room), jnp.arange(len(core)))[1]
    return jnp.tril(columns.T), accepted


@compiled(static_argnames="rank")
def _nystrom(
    kernel: Kernel, x: Array, count: Array, key: Array, rank: int
) -> tuple[Nystrom, Array, Array]:
    """Of the first `count` points."""
    factor, pivots, residual, diagonal = pivoted_cholesky(
        *lax.stop_gradient((kernel, x)), own_rows(len(x), count).astype(x.dtype), key, rank, rank
    )
    landmarks, live = x[pivots], (pivots >= 0)[:, None] & (pivots >= 0)
    lower = jnp.where(live, jnp.tril(factor[:, pivots].T), jnp.eye(rank, dtype=bool))
    lower = _as_cholesky(jnp.where(live, _gram(kernel, landmarks, None), 0), lower)
    valid = residual >= -30 * jnp.finfo(x.dtype).eps ** 0.5 * jnp.max(jnp.abs(diagonal))
    valid &= jnp.isfinite(residual)
    error = jnp.maximum(residual, 0).sum() / jnp.where(diagonal.any(), diagonal.sum(), 1)
    error, lower = (nan_unless(valid.all(), part) for part in (error, lower))
    return Nystrom(kernel, landmarks, pivots, error, lower), residual, valid


@jax.custom_jvp
def _as_cholesky(matrix: Array, lower: Array) -> Array:
    """`lower`, differentiated as the factor of `matrix`. Factoring anew could fail by rounding."""
    return lower


@_as_cholesky.defjvp
def _as_cholesky_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = _as_cholesky(*primals)
    inner = jax.scipy.linalg.solve_triangular(
        lower, jax.scipy.linalg.solve_triangular(lower, tangents[0], lower=True).T, lower=True
    )
    return lower, dot(lower, (jnp.tril(inner) + jnp.tril(inner, -1)) / 2)


@compiled
def _features(kernel: Kernel, x: Array, landmarks: Array, lower: Array, indices: Array) -> Array:
    cross = _gram(kernel, landmarks, x) * (indices >= 0)[:, None]
    return jax.scipy.linalg.solve_triangular(lower.astype(x.dtype), cross, lower=True).T
