"""The E step of a hidden Markov model, which is the gradient of a chain's A."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.xla import stored
from expfam_jax.families import Distribution, Family, Summary
from expfam_jax.families._structured import recursion
from expfam_jax.models._mixture.em import Latent, Problem
from expfam_jax.models._mixture.passes import Rows, gather, row_scorer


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
        rows, first, steps = problem.rows, problem.given.first, problem.given.steps
        score, weights = row_scorer(family, member, costs), rows.weights
        states, dtype = len(shares.initial), weights.dtype

        def potentials(block: Any) -> tuple[Array, Array]:
            rows, first, steps = stored(block)
            own, observed = score(rows), rows.weights > 0
            own, steps = (own, observed) if steps is None else (jnp.where(observed, own, 0), steps)
            own += jnp.where(first, jnp.log(shares.initial)[:, None], 0)
            own = stored(jnp.where(steps, own, recursion.idle(states, dtype)[:, None]))
            return own.T, abs(own.max(axis=0)).sum()

        unary, sizes = jax.lax.map(potentials, (rows, first, steps))
        pairwise = jnp.log(shares.transitions)
        found = jax.lax.cond(
            recursion.is_scalable(pairwise),
            partial(recursion.expected, scaled=True),
            recursion.expected,
            unary.reshape(-1, states, 1),
            pairwise,
            first.reshape(-1, 1),
        )

        def weigh(rows: Rows, first: Array, steps: Any, chances: Array) -> tuple[Array, Array]:
            # As in a mixture, so that a collapse is exact before it overflows.
            own = jnp.where(jnp.finfo(dtype).eps / 2 > chances.T, 0, chances.T)
            kept = stored(own * rows.weights)
            return kept, jnp.sum((kept if steps is None else own * steps) * first, axis=1)

        blocks = rows, first, steps, found.unary.reshape(unary.shape)
        summary, starts = gather(family, blocks, weigh, member, problem.pooled)
        leaving = found.pairwise.sum(axis=1, keepdims=True)
        following = Shares(
            starts.sum(axis=0) / starts.sum(),
            jnp.where(leaving > 0, found.pairwise / leaving, shares.transitions),
            summary.count / summary.count.sum(),
        )
        return summary, following, jnp.stack([found.value, sizes.sum()]) / weights.sum()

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
