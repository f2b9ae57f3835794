"""Whitening that counts rounding as noise, in as few passes as the conditioning allows.

A covariance matrix resolves only half the digits of its data. Where that is too few, the basis W
is found in rounds: form (F − mean)·W, take its covariance, and whiten that. Each column's rounding
is added as a variance of its own. That keeps the sum positive definite, and the directions in
which it dominates, where the rows do not really vary, are left out as null.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Flag, dot
from expfam_jax._core.pytree import Pytree
from expfam_jax._rows import rounding
from expfam_jax._rows.fold import Rows
from expfam_jax._rows.losses import DIAGONAL, GRAM, Squares, sums_of
from expfam_jax._rows.passes import extent_of, total_of
from expfam_jax._rows.sources import Joined, Source
from expfam_jax._rows.streamed import Streamed
from expfam_jax.optimize._factor import inverse_factor

_MAX_ROUNDS = 5


class Roles(NamedTuple):
    """What each column is to the problem."""

    active: Array
    loose: Array
    """An interval need not agree with the other columns, so no direction with one is null."""
    softness: Array
    """A spread to add, such as a target's standard error. It has the same effect."""
    single: Array
    """Whether its rounding counts as that of float32."""
    centred: Flag | bool = True
    """Whether moments are about the mean, or else about zero."""

    @classmethod
    def of(cls, active: Array, softness: Array) -> "Roles":
        return cls(active, active & False, softness, active & False)


class BlockDiagonal(Pytree):
    """A basis for many columns: the dense ones are whitened together, and the others scaled."""

    diagonal: Array
    """Zero at the `places` of the dense columns."""
    places: Array
    matrix: Array

    dtype: ClassVar = np.dtype(np.float64)

    @property
    def T(self) -> "BlockDiagonal":
        return self._replace(matrix=self.matrix.T)

    def __abs__(self) -> "BlockDiagonal":
        return self._replace(matrix=abs(self.matrix))

    def __matmul__(self, v: Array) -> Array:
        if not len(self.places):
            return self.diagonal * v
        index = np.arange(len(v))
        position = self.places.searchsorted(index).clip(max=len(self.places) - 1)
        dense = dot(self.matrix, v[self.places])[position] * (self.places[position] == index)
        return self.diagonal * v + dense


class Frame(NamedTuple):
    """Coordinates in which the features have unit covariance. Columns to spare are zero."""

    basis: Any
    null: Any
    """The directions in which the rows do not vary; None if there are too many columns to seek."""
    size: Array
    """Each column's root mean square."""
    spread: Array
    """Each column's standard deviation."""
    mean: Array
    """Of the rows that were looked at, which may be a sample."""
    gain: Array | np.floating
    """The most that a whitened coordinate magnifies the rounding of sums over the raw columns."""
    noise: Array
    """The rounding of each whitened mean, after a zero for the intercept."""

    @classmethod
    def of(cls, basis: Array, null: Array, size: Array, *rest: Array) -> "Frame":
        noise = jnp.pad(dot(rounding.allowance(size), abs(basis)), (1, 0))
        return cls(basis, null, size, *rest, noise=noise)  # type: ignore[misc]

    @property
    def scale(self) -> Array:
        return rounding.scale(self.size, self.spread)

    @classmethod
    @functools.lru_cache(maxsize=16)
    def blank(cls, k: int, dtype: np.dtype) -> "Frame":
        shapes = (k, k), (k, k), k, k, k, (), k + 1
        return cls(*(np.broadcast_to(np.zeros((), dtype), shape) for shape in shapes))


def gain_limit(dtype: np.dtype) -> float:
    """Up to this gain, one Gram matrix whitens, and the basis may be applied after the sums."""
    return 0.1 * float(np.finfo(dtype).eps) ** -0.375


def whiten(
    rows: Rows, weights: Array, roles: Roles, *, sample: Any = None, exact: bool = False
) -> Frame:
    """Whiten the active columns under the weights.

    A `sample` is some of the rows with their index, and will do if it has full rank. With `exact`,
    the null directions are accurate to rounding, and not only their number.
    """
    if isinstance(rows, Streamed) and rows.wide:
        return _by_diagonal(rows, weights, roles)
    if rows.whole:
        return _in_rounds(rows, weights, roles)

    def from_all() -> Frame:
        frame, sound = rows.stage(_by_gram, weights, roles)[0][:2]
        flat = roles.active & (frame.spread == 0)
        sound = rows.branch(sound & flat.any(), lambda: constant(flat), lambda: sound)
        sound = rows.branch(
            sound & (frame.null != 0).any(),
            lambda: np.False_ if exact else _is_null(rows, weights, frame, roles),
            lambda: sound,
        )
        return rows.branch(sound, lambda: frame, lambda: _in_rounds(rows, weights, roles))

    def constant(columns: Array) -> Flag:
        """A column that shows no spread may only be too narrow or too small for its squares."""
        low, high = extent_of(rows, weights)
        visible = (high == 0) | (abs(high) > np.finfo(rows.dtype).tiny ** 0.25)
        return (~columns | ((low == high) & visible)).all()

    if sample is None:
        return from_all()
    some, index = sample
    frame, sound, mass = some.stage(_by_gram, weights[index], roles)[0]
    fair = abs(mass / weights.sum() * (rows.count / some.count) - 1) < 0.5
    full_rank = (frame.null == 0).all() & (~roles.active | (frame.spread > 0)).all()
    return rows.branch(sound & fair & full_rank, lambda: frame, from_all)


def whiten_source(source: Source, weights: Array, active: Array, *, exact: bool = False) -> Frame:
    """The same for features on the host with few columns, as matrices with none to spare."""
    rows, k = Streamed.near_zero(source), source.shape[1]
    with np.errstate(all="ignore"):
        frame = whiten(
            rows, weights, Roles.of(rows.pad(active), rows.pad(np.zeros(k))), exact=exact
        )
    basis, null = (matrix[:k, matrix.any(axis=0)] for matrix in frame[:2])
    return frame._replace(basis=basis, null=null, size=frame.size[:k], spread=frame.spread[:k])


def _moments(rows: Rows, weights: Array) -> tuple[Array, Array, Array]:
    zero = np.zeros((), rows.dtype), np.zeros(rows.columns, rows.dtype)
    return sums_of(rows, Squares(), (weights, rows.full(0)), zero, GRAM)[0].second


def _by_gram(rows: Rows, weights: Array, roles: Roles) -> tuple[tuple[Frame, Array, Array], None]:
    moments = _moments(rows, weights)
    return (*rows.run(_from_gram, moments, rows.origin, roles), moments[0]), None


def _added(roles: Roles, size: jax.Array, spread: jax.Array) -> jax.Array:
    return jnp.hypot(roles.softness, roles.loose * rounding.scale(size, spread))


def _noise(roles: Roles, size: jax.Array) -> jax.Array:
    return jnp.where(roles.single, 8 * np.finfo(np.float32).eps * size, rounding.noise(size))


def _from_gram(moments: Any, origin: jax.Array, roles: Roles) -> tuple[Frame, jax.Array]:
    """A frame, and whether it is sound. What it calls null may only be too narrow to resolve."""
    mass, mean, gram = moments
    mean, gram, limits = mean / mass, gram / mass, jnp.finfo(mean.dtype)
    limit = gain_limit(mean.dtype)
    covariance = gram - roles.centred * jnp.outer(mean, mean)
    square, variance = jnp.diagonal(gram), jnp.diagonal(covariance)
    zero = square < limits.tiny**0.75
    local = jnp.sqrt(jnp.where(zero, 1, square))
    flat = zero | (variance < (local / limit / 10) ** 2)
    size, spread = local + abs(origin), jnp.sqrt(jnp.where(flat, 0, variance))

    extra = (local / limit / 10) ** 2 + _added(roles, size, spread) ** 2
    basis = inverse_factor(covariance * roles.active * roles.active[:, None], extra) * roles.active
    gains = jnp.linalg.norm(local[:, None] * basis, axis=0)
    real = gains < limit
    null = basis * ~real / jnp.maximum(gains, 1)
    gain = jnp.max(gains * real, initial=0)
    frame = Frame.of(basis * real, null, size, spread, mean + origin, gain)
    resolved = jnp.max(_noise(roles, size)[:, None] * abs(frame.basis), initial=0) < 0.01
    return frame, resolved & (jnp.sum(abs(gram)) < limits.max**0.75)


def _is_null(rows: Rows, weights: Array, frame: Frame, roles: Roles) -> Flag:
    """Whether the rows are constant, up to rounding, along a random mix of the null directions."""
    probe = dot(frame.null, np.random.default_rng(0).uniform(1, 2, rows.columns).astype(rows.dtype))
    mean, mass = frame.mean - rows.origin, weights.sum()
    allowed = ((rounding.noise(frame.size) * probe) ** 2).sum()

    def look(state: tuple[Array, Flag, Array | np.int32]) -> Any:
        probe, _, tries = state
        along = -dot(mean, probe), probe
        value, (drift, sums), _ = sums_of(rows, Squares(), (weights, rows.full(0)), along)[0]
        # The probe leans on the other directions by the Gram matrix's error; take that part out.
        leaning = dot(sums - drift * mean, frame.basis) / mass
        variance = 2 * value / mass - (drift / mass) ** 2 - (leaning**2).sum()
        probe = probe - dot(frame.basis, leaning)
        added = roles.softness + roles.loose * frame.scale
        return probe, variance + ((added * probe) ** 2).sum() <= allowed, tries + 1

    return rows.loop(lambda s: ~s[1] & (s[2] < 3), look, (probe, np.False_, np.int32(0)))[1]


class _Rounds(NamedTuple):
    basis: Array
    centre: Array
    """Of the rows, less their origin."""
    unit: Array
    spread: Array
    size: Array
    noise: Array
    count: Array | np.int32  # type: ignore[assignment]
    final: Flag


def _in_rounds(rows: Rows, weights: Array, roles: Roles) -> Frame:
    mean = total_of(rows, weights / weights.sum())

    def sharpen(state: _Rounds) -> _Rounds:
        moments = _moments(rows.project(state.centre, state.basis), weights)
        return rows.run(_sharpen, state, moments, rows.origin, roles)

    start = rows.run(_first_round, mean, *extent_of(rows, weights), roles)
    end = rows.loop(lambda state: ~state.final & (state.count < _MAX_ROUNDS), sharpen, start)
    return rows.run(_part, end, mean + rows.origin)


def _first_round(mean: jax.Array, low: jax.Array, high: jax.Array, roles: Roles) -> _Rounds:
    """Start in units of each column's largest value, so that no square leaves the dtype's range."""
    unit = jnp.maximum(abs(low), abs(high))
    unit = jnp.where(unit == 0, 1, jnp.minimum(unit, jnp.finfo(unit.dtype).max / 8))
    unit = jnp.maximum(unit, roles.softness)
    centre = jnp.clip(mean, low, high) * roles.centred
    return _Rounds(jnp.diag(1 / unit), centre, unit, unit, unit, unit, np.int32(0), np.False_)


def _sharpen(state: _Rounds, moments: Any, origin: jax.Array, roles: Roles) -> _Rounds:
    """Whiten the covariance in the present basis, and see if it had the digits to be final."""
    mass, drift, gram = moments
    covariance = gram / mass - roles.centred * jnp.outer(drift / mass, drift / mass)
    spread = state.unit * jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 0))
    spread = jnp.where(state.count == 0, spread, state.spread)
    size = jnp.hypot(state.centre + origin, spread)
    size = jnp.where(size == 0, state.unit, size)
    # Noise never hides a column that varies.
    noise = _noise(roles, size)
    noise = jnp.where(spread > 3 / 8 * noise, jnp.minimum(noise, spread / 3), noise)

    added = jnp.hypot(noise, _added(roles, size, spread))[:, None] * state.basis
    total = (covariance + dot(added.T, added)) * roles.active * roles.active[:, None]
    factor = inverse_factor(total, ~roles.active) * roles.active
    final = ~rounding.distorted(jnp.sqrt(abs(jnp.diagonal(total)))[:, None] * factor)
    basis = dot(state.basis, factor)
    return _Rounds(basis, state.centre, state.unit, spread, size, noise, state.count + 1, final)


def _part(state: _Rounds, mean: jax.Array) -> Frame:
    """Rotate the basis to part signal from noise."""

    def rotate(carry: tuple[Array, jax.Array, jax.Array]) -> tuple[Array, jax.Array, jax.Array]:
        added = state.noise[:, None] * carry[0]  # from the carry, or XLA hoists it out of the loop
        # The columns to spare get a share of their own, which keeps them apart.
        share, vectors = jnp.linalg.eigh(dot(added.T, added) - jnp.diag(spare))
        return dot(state.basis, vectors) * (share > -0.5), share < 0.5, jnp.zeros((), bool)

    # Mostly the noise is negligible everywhere. Unlike a branch, a loop is skipped under vmap.
    spare = jnp.all(state.basis == 0, axis=0).astype(mean.dtype)
    noisy = jnp.sum((state.noise[:, None] * state.basis) ** 2) > 1e-3
    start = state.basis, jnp.ones(len(mean), bool), noisy
    basis, real, _ = jax.lax.while_loop(lambda carry: carry[2], rotate, start)
    gain = jnp.max(jnp.linalg.norm(state.size[:, None] * basis, axis=0) * real, initial=0)
    # Products of entries this small or large would leave the dtype's range.
    extreme = jnp.any(abs(jnp.log(state.size)) > np.log(jnp.finfo(mean.dtype).max) / 3)
    gain = jnp.where(extreme, jnp.inf, gain)
    return Frame.of(basis * real, basis * ~real, state.size, state.spread, mean, gain)


def _by_diagonal(rows: Streamed, weights: Array, roles: Roles) -> Frame:
    """Only scale the levels and sparse columns. Conjugate gradients see to the rest."""
    zero, mass = (np.zeros(()), np.zeros(rows.columns)), weights.sum()
    sums = sums_of(rows, Squares(), (weights, rows.full(-1)), zero, DIAGONAL)[0]
    mean, square = sums.grad[1] / mass, sums.second[1] / mass
    spread = np.sqrt(np.where(square - mean**2 > 1e-11 * square, square - mean**2, 0))
    size = np.maximum(np.sqrt(square), abs(mean))
    size = np.where(size == 0, 1, size) + abs(rows.origin)
    if not isinstance(rows.source, Joined):
        return _scaling(size, spread, mean, roles)
    places = np.flatnonzero(rows.source.is_dense)
    numeric = Streamed(rows.source.dense, padded=False)
    numeric.origin = np.broadcast_to(rows.origin, rows.columns)[places]
    part = whiten(numeric, weights, jax.tree.map(lambda r: r[places] if np.ndim(r) else r, roles))
    size[places], spread[places] = part.size, part.spread
    return _scaling(size, spread, mean + rows.origin, roles, (places, part.basis))


def _scaling(size: Array, spread: Array, mean: Array, roles: Roles, dense: Any = None) -> Frame:
    """The frame that only scales each column, but for the places and the basis of `dense` ones."""
    places, matrix = dense or (np.zeros(0, int), np.zeros((0, 0)))
    unit = np.hypot(np.hypot(spread, roles.softness), roles.loose * rounding.scale(size, spread))
    diagonal = (roles.active & (unit > 0)) / np.where(unit > 0, unit, 1)
    diagonal[places] = 0
    basis = BlockDiagonal(diagonal, places, matrix)
    noise = np.append(0, abs(basis).T @ rounding.allowance(size))
    return Frame(basis, None, size, spread, mean, np.float64(0), noise)
