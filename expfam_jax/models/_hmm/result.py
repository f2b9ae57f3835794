"""A fitted hidden Markov model: the likelihood of a sequence, and the states behind it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_jax, require
from expfam_jax._core.casts import spoil_if
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.padding import can_pad, own_rows, padded, unpadded
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Chain, Distribution
from expfam_jax.families._base import require_key
from expfam_jax.families._structured import recursion
from expfam_jax.models._mixture.result import LatentFit, emit, log_densities
from expfam_jax.models._shared.sequences import as_lengths, first_steps


class HMMFit(LatentFit):
    """A Markov chain of hidden states, each of which emits from its own member.

    The methods take one sequence, or several end to end with their `lengths`. A sequence that
    cannot occur has a `log_prob` of −inf, and is an error in the other methods.

    Attributes:
        components: A member whose first batch axis runs over the states: the most visited first,
            or in the order of `init`, `initial` and `transitions`.
        initial: The chance of each state at a sequence's first step.
        transitions: Row i holds the chance of each state after state i.

    `log_likelihood`, `history`, `bic`, `steps`, `collapsed` and `status` are as in `MixtureFit`.
    """

    initial: Array
    transitions: Array
    log_likelihood: Array
    history: Array
    bic: Array
    steps: Array
    collapsed: Array
    status: Array

    @computes_as_given
    def log_prob(self, x: Any, *, lengths: Any = None) -> Array:
        """The log density of the sequence, or with `lengths` that of each."""
        steps, first = self._steps(x, lengths)
        ends, sums = np.flatnonzero(np.roll(first, -1)), _running_sums(steps)
        sums = (np.asarray(sums) if can_pad(sums) else sums)[ends[0] if lengths is None else ends]
        return as_jax(sums)

    @computes_as_given
    def responsibilities(self, x: Any, *, lengths: Any = None) -> Array:
        """Each state's chance at each step, given its whole sequence: shape (rows, states)."""
        steps, first = self._steps(x, lengths)
        chances, possible = _marginals(steps)
        require("x", possible, _POSSIBLE, cure=_CURE)
        return unpadded(chances, len(first))

    @computes_as_given
    def predict(self, x: Any, *, lengths: Any = None) -> Array:
        """The likeliest path of states, by Viterbi's algorithm."""
        steps, first = self._steps(x, lengths)
        path, possible = _best_path(steps)
        require("x", possible, _POSSIBLE, cure=_CURE)
        return unpadded(path, len(first))

    @computes_as_given
    def posterior(self, x: Any) -> Chain:
        """The law of one sequence's states, with exact draws, entropy and pair marginals."""
        steps, first = self._steps(x, None)
        unary, pairwise, _ = _potentials(steps)
        return Chain(unpadded(unary, len(first)), pairwise)

    def sample(self, key: Array, steps: int) -> tuple[Array, Array]:
        """A sequence of so many steps, and the states that emitted it."""
        self._require_one()
        require_key(key)
        return _sample(self, key, as_count("steps", steps))

    def _steps(self, x: Any, lengths: Any) -> tuple["_Steps", np.ndarray]:
        """Also a mark on the first step of each sequence."""
        rows, batch, moved = self._rows(x)
        if len(batch) != 1:
            raise ValueError(
                f"`x` must have one row of shape {self._row_shape} for each step, but has shape "
                f"{np.shape(x)}. Put several sequences end to end, and pass their `lengths`."
            )
        first = first_steps(as_lengths(lengths, batch[0]))
        model = self.components, self.initial, self.transitions
        return _Steps(
            *model, rows, padded(first, len(rows), True), np.int32(len(first)), moved
        ), first

    def _shares(self) -> tuple[Array, ...]:
        return self.initial, self.transitions


_POSSIBLE = "be possible under the model"
_CURE = "Look for NaN, a row outside the support, or a transition that the fit rules out."


class _Steps(NamedTuple):
    """A model and its padded rows. Each row after `count` is an idle sequence of its own."""

    components: Distribution
    initial: Array
    transitions: Array
    x: Array
    first: Any
    count: Any
    moved: Any


@compiled
def _potentials(steps: _Steps) -> tuple[Array, Array, Array]:
    scores = spoil_if(steps.moved, log_densities(steps.components, steps.x))
    unary = scores + jnp.where(steps.first[:, None], log_or_minus_inf(steps.initial), 0)
    own = own_rows(len(unary), steps.count)[:, None]
    unary = jnp.where(own, unary, recursion.idle(len(steps.initial), unary.dtype))
    return unary, log_or_minus_inf(steps.transitions), steps.first


@compiled
def _marginals(steps: _Steps) -> tuple[Array, Array]:
    value, chances = jax.value_and_grad(recursion.log_partition)(*_potentials(steps))
    return jnp.where(value > -np.inf, chances, jnp.nan), value > -np.inf


@compiled
def _best_path(steps: _Steps) -> tuple[Array, Array]:
    path = recursion.best_path(*_potentials(steps))
    return path, path[0] >= 0


@compiled
def _running_sums(steps: _Steps) -> Array:
    """The log density of each sequence up to each step. In a tree, float32 does not drift."""

    def join(a: Any, b: Any) -> Any:
        return jnp.where(b[1], b[0], a[0] + b[0]), a[1] | b[1]

    added = recursion.messages(*_potentials(steps))[1]
    return jax.lax.associative_scan(join, (added, steps.first))[0]


@compiled(static_argnums=2)
def _sample(fit: HMMFit, key: Array, steps: int) -> tuple[Array, Array]:
    unary = jnp.zeros_like(fit.initial, shape=(steps, len(fit.initial)))
    chain = Chain(unary.at[0].set(jnp.log(fit.initial)), jnp.log(fit.transitions))
    path_key, key = jax.random.split(key)
    path = chain.sample(path_key)
    return emit(fit.components, path, key), path
