"""Margins alone, by proportional fitting: block coordinate descent on the dual.

Each sweep minimises the dual exactly in one factor after another, and needs no Hessian. It starts
from the best mix of the last few results (Anderson's acceleration). Where the error falls slowly
even so, Newton's method takes over from the multipliers reached.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64, sent
from expfam_jax._core.errors import Status
from expfam_jax._core.memory import aligned
from expfam_jax._core.padding import PASSES, padded, padded_size
from expfam_jax._core.xla import stored
from expfam_jax._rows.sources import Coded
from expfam_jax.maxent._dual.cells import are_margins, grouped
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.problem import Problem
from expfam_jax.optimize._anderson import MIXED, is_slow, to_mix
from expfam_jax.optimize._stopping import RUNNING

# A call reads about so many codes, and then gives Ctrl-C its chance.
_CODES_PER_CALL = 2**29
_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _Margins(NamedTuple):
    """Neighbouring factors form a group, so that a sweep reads each row once for them all."""

    cells: Array
    """Of shape (groups, rows): each row's cell in the table of a group's factors."""
    columns: Array
    """Of shape (factors, cells): the column of each cell's level."""
    group: Array
    """That of each factor."""
    factor: Array
    """That of each column."""
    targets: Array
    scale: Array

    @classmethod
    def of(cls, features: Coded, targets: np.ndarray, scale: np.ndarray) -> "_Margins":
        (count, k), levels = features.shape, [factor.levels for factor in features.factors]
        joint, shapes = grouped(features)
        size, width = padded_size(count, PASSES * len(shapes)), padded_size(k, PASSES)
        table = padded_size(max(map(math.prod, shapes)), PASSES)
        own = [padded(c.ravel(), table, 0) for shape in shapes for c in np.indices(shape)]
        cells = aligned((len(joint), size), np.uint16 if table < 2**16 else np.int32)
        for row, codes in zip(cells, joint, strict=True):
            row[:count], row[count:] = codes, 0
        return cls(
            cells=cells,
            columns=np.array(own + np.cumsum([0, *levels[:-1]])[:, None], np.int32),
            group=np.arange(len(shapes)).repeat([len(shape) for shape in shapes]),
            factor=padded(np.arange(len(levels)).repeat(levels), width, -1),
            targets=padded(targets, width, 0),
            scale=padded(scale, width, 1),
        )

    def table(self, group: jax.Array, weights: Array) -> jax.Array:
        return _sums(weights, self.cells[group], self.columns.shape[1])


class _State(NamedTuple):
    """The first two have a row for each recent sweep, the latest first."""

    multipliers: Array
    """Those after the sweep."""
    misses: Array
    """Of the margins, as the sweep found them. Their length is its error."""
    weights: Array
    steps: Array | np.int64


def sweep(problem: Problem, settings: Settings) -> Fit[np.ndarray] | None:
    """None if this way does not apply. Unless the fit is OK, it is only a start."""
    features, (targets, upper, error) = problem.features, problem.bounds
    plain = (
        problem.link.normalised
        and problem.log_prior is None
        and (targets == upper).all()
        and not error.any()
    )
    if not (plain and isinstance(features, Coded) and are_margins(features)):
        return None
    count, k = features.shape
    scale = np.sqrt(np.where((targets > 0) & (targets < 1), targets - targets**2, 1))
    status: int | np.ndarray
    margins, status = sent(_Margins.of(features, targets, scale)), RUNNING
    blank = np.zeros((MIXED, len(margins.targets)))
    state = _State(blank, blank, padded(problem.shares, margins.cells.shape[1], 0), np.int64(0))
    turn = 1 if settings.on_step else _CODES_PER_CALL // margins.cells.size + 1
    with in_float64():
        while status == RUNNING:
            limits = settings.tolerance / 2, settings.max_steps, turn
            state, found = _sweeps(margins, state, *limits)
            multipliers, mass, moments, status, error = map(np.asarray, found)
            if settings.on_step is not None:
                settings.on_step(error)
    if not np.isfinite(error + multipliers.sum()):
        return None
    return Fit(
        status=Status(int(status)),
        steps=int(np.asarray(state.steps)),
        weights=np.asarray(state.weights)[:count] / mass,
        multipliers=multipliers[:k].copy(),
        intercept=float(targets @ multipliers[:k] - np.log(mass)),
        centre=targets,
        moments=moments[:k].copy(),
        binding=np.ones(k, bool),
        size=np.sqrt(np.where(targets > 0, targets, 1)),
        scale=scale,
        distorted=False,
    )


@compiled
def _sweeps(
    margins: _Margins, state: _State, tolerance: jax.Array, max_steps: jax.Array, turn: jax.Array
) -> tuple[_State, tuple[jax.Array, ...]]:
    """Up to so many in one `turn`, and then the dual's gradient as a check."""
    first = state.steps

    def ended(state: _State) -> jax.Array:
        errors = jnp.linalg.norm(state.misses, axis=1)
        slow = is_slow(state.misses, state.steps)
        return slow | ~jnp.isfinite(errors[0]) | (state.steps >= max_steps)

    def going(state: _State) -> jax.Array:
        last, before = jnp.linalg.norm(state.misses[:2], axis=1)
        expected = last * jnp.fmin(2 * last / before, 1)  # the sweep has since mended those misses
        more = (expected > tolerance) & ~ended(state) & (state.steps < first + turn)
        return more | (state.steps == first)

    state = jax.lax.while_loop(going, lambda state: _sweep(margins, state), state)
    tables = jax.lax.map(lambda g: margins.table(g, state.weights), jnp.arange(len(margins.cells)))
    sums = _sums(tables[margins.group], margins.columns, len(margins.targets))
    mass = sums.sum() / len(margins.columns)
    error = jnp.linalg.norm((sums / mass - margins.targets) / margins.scale)
    status = jnp.where(ended(state), Status.MAX_STEPS, RUNNING)
    status = jnp.where(error <= tolerance, Status.OK, status)
    return state, (state.multipliers[0], mass, sums / mass, status, error)


def _sweep(margins: _Margins, state: _State) -> _State:
    def fit_factor(
        f: jax.Array, carry: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        table, ratios, moves = carry
        sums = _sums(table * ratios, margins.columns[f], len(moves))
        off = (margins.factor == f) & (sums != margins.targets)
        move = jnp.where(off, jnp.log(margins.targets / sums), 0)
        return table, ratios * _picked(jnp.exp(move), margins.columns[f]), moves + move

    def fit_group(g: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (weights, moves), table = carry, margins.table(g, carry[0])
        factors = jnp.sum(margins.group < g), jnp.sum(margins.group <= g)
        _, ratios, moves = jax.lax.fori_loop(*factors, fit_factor, (table, 1 + 0 * table, moves))
        return weights * _picked(ratios, margins.cells[g]), moves

    jump, groups = to_mix(state.multipliers, state.misses), len(margins.cells)
    ratios = jnp.exp(jax.ops.segment_sum(jump[margins.columns], margins.group, groups))
    weights = math.prod(map(_picked, ratios, margins.cells), start=state.weights)
    weights, moves = jax.lax.fori_loop(0, groups, fit_group, (weights, 0 * jump))
    return _State(
        multipliers=jnp.vstack([state.multipliers[0] + jump + moves, state.multipliers[:-1]]),
        misses=jnp.vstack([moves * margins.targets / margins.scale, state.misses[:-1]]),
        weights=weights,
        steps=state.steps + 1,
    )


def _sums(values: Array, codes: Array, size: int) -> jax.Array:
    return jnp.zeros(size).at[codes].add(values, **_UNCHECKED)


def _picked(values: jax.Array, codes: Array) -> jax.Array:
    return stored(values).at[codes].get(**_UNCHECKED)
