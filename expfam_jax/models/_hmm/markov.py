"""The E step of a hidden Markov model, which is the gradient of a chain's A."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.xla import stored
from expfam_jax.families import Distribution, Family, Summary
from expfam_jax.families._structured import pieces, recursion
from expfam_jax.models._mixture.em import Latent, Problem
from expfam_jax.models._mixture.passes import Rows, gather, row_scorer
from expfam_jax.optimize._drivers import Traced

# A block of at least so many rows is cut into so many pieces of the chain.
_LEAST_BLOCK, _PIECES = 4096, 32
# Joining them takes the cube of the states, and beyond this may cost more than it saves.
_MOST_STATES = 10


class Shares(NamedTuple):
    initial: Array
    transitions: Array
    occupancy: Array


class Given(NamedTuple):
    first: Any
    """In the shape of the rows' weights. Each row of padding is a sequence of its own."""
    initial: Array | None
    transitions: Array | None
    steps: Any = None
    """Which rows are no padding, if some of those have no weight since they were not observed."""


class Markov(Latent):
    """Components that follow one another in a Markov chain."""

    @staticmethod
    def clusters(
        family: Family, problem: Problem, components: int, key: Array, lane: Array
    ) -> Summary:
        """Every fourth start cuts time into stretches, to find regimes that k-means cannot see."""
        rows = problem.rows

        def weigh(block: Rows, stretch: Array) -> tuple[Array, None]:
            return (stretch == jnp.arange(components)[:, None]) * block.weights, None

        def by_time() -> Summary:
            place = (jnp.cumsum(rows.weights > 0) - 1).reshape(rows.weights.shape)
            stretch = place / jnp.count_nonzero(rows.weights) * components // 1
            return gather(family, (rows, stretch), weigh)[0]

        by_value = partial(Latent.clusters, family, problem, components, key, lane)
        return jax.lax.cond(lane % 4 == 3, by_time, by_value)

    @staticmethod
    def start(problem: Problem, counts: Array, key: Array) -> Shares:
        """States start out persistent, and a little unequal, so that two alike can part."""
        initial, transitions = problem.given.initial, problem.given.transitions
        shares, states = Latent.start(problem, counts, key), len(counts)
        if transitions is None:
            moves = shares * jax.random.uniform(key, (states, states), shares.dtype, 1, 2)
            transitions = (jnp.eye(states, dtype=shares.dtype) + moves / moves.sum(1)[:, None]) / 2
        return Shares(shares if initial is None else initial, transitions, shares)

    @staticmethod
    def expect(
        family: Family, problem: Problem, member: Distribution, shares: Shares, costs: Any
    ) -> tuple[Summary, Shares, Array]:
        data = problem.rows, problem.given.first, problem.given.steps
        step = _Expectation(
            family, member, problem.pooled, shares, row_scorer(family, member, costs)
        )
        scalable = recursion.is_scalable(jnp.log(shares.transitions))
        if problem.rows.weights.shape[1] >= _LEAST_BLOCK and len(shares.initial) <= _MOST_STATES:
            # Outside the branch, the compiler can do this once for all steps.
            crosswise = jax.tree.map(_crosswise, data)
            ways = partial(step.in_pieces, crosswise), partial(step.serially, data, False)
            summary, (starts, pairs, *sums) = jax.lax.cond(scalable, *ways)
        else:
            summary, (starts, pairs, *sums) = step.serially(data, scalable)
        leaving = pairs.sum(axis=1, keepdims=True)
        following = Shares(
            starts / starts.sum(),
            jnp.where(leaving > 0, pairs / leaving, shares.transitions),
            summary.count / summary.count.sum(),
        )
        return summary, following, jnp.stack(sums) / problem.rows.weights.sum()

    @staticmethod
    def occupancy(shares: Shares) -> Array:
        return shares.occupancy

    @staticmethod
    def sort(problem: Problem, shares: Shares) -> tuple[Array, Shares]:
        order = jnp.argsort(-shares.occupancy)
        if problem.given.initial is not None or problem.given.transitions is not None:
            order = jnp.sort(order)
        initial, transitions, occupancy = (each[order] for each in shares)
        return order, Shares(initial, transitions[:, order], occupancy)


class _Expectation(NamedTuple):
    """Two ways through the blocks (rows, first, steps).

    Each gives the summaries; and the expected starts and transitions, A, and the size of its terms.
    """

    family: Family
    member: Distribution
    pooled: Summary
    shares: Shares
    score: Callable[[Rows], Array]

    def serially(self, data: Any, scalable: Any) -> tuple[Summary, Any]:
        unary, sizes = jax.lax.map(self._potentials, data)
        _, states, size = unary.shape
        given = (
            unary.mT.reshape(-1, states, 1),
            jnp.log(self.shares.transitions),
            data[1].reshape(-1, 1),
        )
        found = Traced().branch(
            scalable, partial(recursion.in_chances, *given), partial(recursion.expected, *given)
        )
        blocks = *data, found.unary.reshape(-1, size, states).mT
        summary, starts = gather(self.family, blocks, _weigh, self.member, self.pooled)
        return summary, (starts.sum(axis=0), found.pairwise, found.value, sizes.sum())

    def in_pieces(self, data: Any) -> tuple[Summary, Any]:
        """For `_crosswise` blocks, each of which goes from its scores to its summary in cache."""
        pairwise = jnp.log(self.shares.transitions)

        def messages(backward: bool) -> Array:
            def product(block: Any) -> Array:
                by_step = jax.tree.map(lambda a: a.reshape(-1, _PIECES, *a.shape[1:]), block)
                return pieces.product(of_steps, by_step, pairwise, backward=backward)

            return pieces.messages(jax.lax.map(product, data), backward=backward)

        def of_steps(steps: Any) -> tuple[Array, Array]:
            block = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), steps)
            return _by_step(self._potentials(block)[0]), steps[1]

        def weigh(rows: Rows, first: Array, steps: Any, *ends: Array) -> tuple[Array, Any]:
            unary, size = self._potentials((rows, first, steps))
            found = recursion.in_chances(
                _by_step(unary), pairwise, first.reshape(-1, _PIECES), *ends
            )
            kept, starts = _weigh(
                rows, first, steps, found.unary.swapaxes(0, 1).reshape(unary.shape)
            )
            return kept, (starts, found.pairwise, found.value, size)

        blocks = *data, messages(False), messages(True)
        summary, sums = gather(self.family, blocks, weigh, self.member, self.pooled)
        return summary, jax.tree.map(lambda a: a.sum(axis=0), sums)

    def _potentials(self, block: Any) -> tuple[Array, Array]:
        """With the axes (states, rows); and the size of their sum."""
        rows, first, steps = stored(block)
        own, observed = self.score(rows), rows.weights > 0
        own, steps = (own, observed) if steps is None else (jnp.where(observed, own, 0), steps)
        own += jnp.where(first, jnp.log(self.shares.initial)[:, None], 0)
        own = stored(jnp.where(steps, own, recursion.idle(len(own), own.dtype)[:, None]))
        return own, abs(own.max(axis=0)).sum()


def _weigh(rows: Rows, first: Array, steps: Any, chances: Array) -> tuple[Array, Array]:
    # As in a mixture, so that a collapse is exact before it overflows.
    own = jnp.where(jnp.finfo(chances.dtype).eps / 2 > chances, 0, chances)
    kept = stored(own * rows.weights)
    return kept, dot(kept if steps is None else own * steps, first.astype(own.dtype))


def _crosswise(blocks: Array) -> Array:
    """Each block's rows in a new order: the first of every piece, then the second, and so on."""
    return (
        blocks.reshape(len(blocks), _PIECES, -1, *blocks.shape[2:])
        .swapaxes(1, 2)
        .reshape(blocks.shape)
    )


def _by_step(unary: Array) -> Array:
    return unary.reshape(len(unary), -1, _PIECES).swapaxes(0, 1)
