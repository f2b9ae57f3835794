"""The dual of an allocation: A summed over the areas, less the multipliers times the targets.

Its Hessian has a block for each area, bordered by those of its ancestors. So Newton's direction
comes from solving the blocks of one level after another, and passing their Schur complements up.

Each exact target or interval also has two cells of its own, of prior exp(−wall), which can stand in
for a miss to either side. They stay empty unless targets conflict. Then a miss costs about `wall`
for each household, far more than any change of the weights, so the sum of the misses is least.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._core.errors import Status
from expfam_jax._core.xla import opaque
from expfam_jax.maxent._areas.tiles import Tile, Tiles
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.penalty import Proximal
from expfam_jax.optimize._drivers import Eager
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation, Solved
from expfam_jax.optimize._stopping import Stopping

WALL = 60.0
# A step moves a multiplier by about so much at most, where nothing else holds it back.
_REACH = 20.0
_CELLS = 512


class Dual(NamedTuple):
    """Vectors hold the first level's targets, area by area, and then the next level's."""

    tiles: Tiles
    parents: tuple[Array, ...]
    """For each level but the last, the area of the next that each of its own lies in."""
    shapes: tuple[Array, ...]
    """Empty arrays of shape (areas, targets, 0), one for each level."""
    targets: Proximal
    active: Array
    has_slack: Array
    sizes: Array
    """That of the area of each target, by which its miss is judged."""
    total: Any
    wall: Any = np.float64(WALL)

    def by_level(self, vector: Any) -> list[Any]:
        ends = np.cumsum([0, *(len(a) * a.shape[1] for a in self.shapes)])
        return [
            vector[ends[i] : ends[i + 1]].reshape(a.shape[:2]) for i, a in enumerate(self.shapes)
        ]

    def log_partition(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """And its gradient, which is the totals under the weights."""

        def own(tile: Tile, multipliers: jax.Array) -> tuple[jax.Array, jax.Array]:
            value, totals = jax.value_and_grad(lambda m: tile.log_partition(tile.scores(m)))(
                multipliers
            )
            return jnp.full(len(totals), value / len(totals)), totals

        joined, back = jax.vjp(lambda x: self.tiles.joined(self.by_level(x)), x)
        values, totals = self.tiles.map(own, joined)
        return values.sum(), back(totals)[0]

    def slack(self, x: jax.Array) -> jax.Array:
        """The weights of each target's own two cells."""
        return jnp.where(self.has_slack, jnp.exp(jnp.stack([x, -x]) - self.wall), 0)


class Solution(NamedTuple):
    dual: Dual
    x: np.ndarray
    totals: np.ndarray
    status: Status
    steps: int


def solve(dual: Dual, x: np.ndarray, settings: Settings) -> Solution:
    """Intervals take several rounds, as in `Proximal`."""
    driver, steps, tolerance = Eager(settings.on_step), 0, np.float64(settings.tolerance)
    has_room = np.any(dual.active & (dual.targets.bounds.lower < dual.targets.bounds.upper))

    def objective(x: np.ndarray, _: bool) -> Evaluation:
        value, grad, aux = driver.run(_evaluate, dual, x, tolerance)
        return Evaluation(value, grad, lambda: driver.run(_direction, dual, x, grad), aux)

    for _ in range(60):
        noise = 8 * np.finfo(float).eps * dual.sizes * dual.active / dual.total
        stopping = Stopping(0.0, gradient_noise=noise, max_steps=settings.max_steps - steps)
        found = minimize(driver, objective, x, stopping, matrix_free=True)
        x, steps, (totals, error) = found.x, steps + int(found.steps), found.aux
        status = Status.OK if error <= tolerance else Status(int(found.status) or Status.STALLED)
        if status != Status.OK or not has_room:
            break
        targets, slope = driver.run(_advance, dual, x)
        if slope <= tolerance:
            break
        dual, status = dual._replace(targets=targets), Status.STALLED
    return Solution(dual, x, totals, status, steps)


def _advance(dual: Dual, x: jax.Array) -> tuple[Proximal, Array]:
    return dual.targets.advance(x)


def _evaluate(dual: Dual, x: jax.Array, tolerance: jax.Array) -> Any:
    """Once every target is met to the tolerance, the gradient counts as zero."""
    value, totals = dual.log_partition(x)
    rest, pull = jax.value_and_grad(lambda x: dual.targets(x) + dual.slack(x).sum())(x)
    grad = jnp.where(dual.active, totals + pull, 0)
    error = jnp.max(abs(grad) / dual.sizes)
    return (value + rest) / dual.total, grad * ~(error <= tolerance) / dual.total, (totals, error)


def _direction(dual: Dual, x: jax.Array, grad: jax.Array) -> Solved:
    grad = grad * dual.total
    error = jnp.concatenate([_by_block(each) for each in dual.by_level(grad)])
    reach = jnp.clip(dual.wall + jnp.log1p(error) - abs(x), 1, _REACH * dual.wall / WALL)
    own = dual.targets.root_curvature(x, error / dual.targets.spread) ** 2 + dual.slack(x).sum(
        axis=0
    )
    added = dual.by_level(own + error / reach + 1e-13 * dual.sizes)
    rights, active = dual.by_level(grad), dual.by_level(dual.active)

    def first(tile: Tile, multipliers: jax.Array, *level: jax.Array) -> Any:
        return _eliminated(_hessians(tile, multipliers), *level)

    joined = dual.tiles.joined(dual.by_level(x))
    solved, rest = dual.tiles.map(first, joined, added[0], rights[0], active[0])
    each = [solved]
    for parents, *level in zip(dual.parents, added[1:], rights[1:], active[1:], strict=True):
        summed = jax.ops.segment_sum(rest, parents, len(level[0]))
        solved, rest = _eliminated(summed, *level)
        each.append(solved)

    moves, above = [], jnp.zeros((len(each[-1]), 0))
    for solved, codes in zip(each[::-1], (slice(None), *dual.parents[::-1]), strict=True):
        above = above[codes]
        moves.append(solved[..., -1] - jnp.sum(solved[..., :-1] * above[:, None], axis=-1))
        above = jnp.hstack([moves[-1], above])
    direction = jnp.concatenate([move.ravel() for move in moves[::-1]])
    length = jnp.sqrt(abs(dot(grad, direction)) / dual.total)
    return Solved(direction, length, dual.sizes / dual.total)


def _by_block(values: jax.Array) -> jax.Array:
    return jnp.repeat(jnp.max(abs(values), axis=1, initial=0), values.shape[1])


def _hessians(tile: Tile, multipliers: jax.Array) -> jax.Array:
    """Of each area, with a last column of zeros, from one product with the cells' squares."""
    curvatures, k = tile.curvatures(multipliers), multipliers.shape[1]
    (a, b), place = np.triu_indices(k), np.zeros((k, k), np.int32)
    place[a, b] = place[b, a] = range(len(a))
    size = (
        int(np.gcd(len(tile.features), _CELLS))
        if len(tile.features) > 2 * _CELLS
        else len(tile.features)
    )

    def add(i: jax.Array, upper: jax.Array) -> jax.Array:
        features = opaque(jax.lax.dynamic_slice_in_dim(tile.features, i * size, size).T)
        own = jax.lax.dynamic_slice_in_dim(curvatures, i * size, size, axis=1)
        return upper + dot(own, (features[a] * features[b]).T)

    upper = jax.lax.fori_loop(
        0, len(tile.features) // size, add, jnp.zeros((len(multipliers), len(a)))
    )
    hessians = upper[:, place]
    if tile.link.normalised:
        totals = dot(curvatures, tile.features)
        means = totals / jnp.where(tile.sizes > 0, tile.sizes, 1)[:, None]
        hessians -= totals[:, :, None] * means[:, None]
    return jnp.pad(hessians, ((0, 0), (0, 0), (0, 1)))


@jax.vmap
def _eliminated(system: jax.Array, added: jax.Array, right: jax.Array, active: jax.Array) -> Any:
    """One area's own unknowns in terms of its ancestors', and the system that is left for those.

    The last column of a system is its right-hand side.
    """
    k = len(added)
    system = system.at[:k, -1].add(right)
    own, border = system[:k, :k] * (active & active[:, None]), system[:k, k:] * active[:, None]
    factor = inverse_factor(own, jnp.where(active, added, 1))
    half = dot(factor.T, border)
    return dot(factor, half), system[k:, k:] - dot(half[:, :-1].T, half)
