"""A fitted hidden Markov model: the likelihood of a sequence, and the states behind it."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_jax, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.padding import can_pad, first_rows, own_rows, padded, unpadded
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Chain, Distribution
from expfam_jax.families._base import require_key
from expfam_jax.families._structured import recursion
from expfam_jax.models._hmm.forecast import Forecast, ahead, as_horizons
from expfam_jax.models._mixture.result import Components, Points, emit, log_densities
from expfam_jax.models._shared.sequences import as_lengths, first_steps


class HMMFit(Components, Outcome):
    """A Markov chain of hidden states, each of which emits from its own member.

    The methods take one sequence, or several end to end with their `lengths`. A sequence that
    cannot occur has a `log_prob` of −inf, and is an error in the other methods. `missing` and
    `total_count` are as in `MixtureFit`.

    Attributes:
        components: A member whose first batch axis runs over the states: the most visited first,
            or in the order of `init`, `initial` and `transitions`.
        initial: The chance of each state at a sequence's first step.
        transitions: Row i holds the chance of each state after state i.

    `log_likelihood`, `history`, `bic`, `steps`, `collapsed`, `on_prior` and `status` are as in
    `MixtureFit`.
    """

    initial: Array
    transitions: Array
    log_likelihood: Array
    history: Array
    bic: Array
    steps: Array
    collapsed: Array
    status: Array
    on_prior: Array | None = None
    _shape_cure: ClassVar[str] = (
        " Put several sequences end to end, and pass their `lengths`. If those are columns, fit a"
        " model that has them, with `columns=True`."
    )

    @computes_as_given
    def log_prob(
        self, x: Any, *, lengths: Any = None, missing: str | None = None, total_count: Any = None
    ) -> Array:
        """The log density of the sequence, or with `lengths` that of each."""
        steps, first = self._steps(x, lengths, missing, total_count)
        ends, sums = np.flatnonzero(np.roll(first, -1)), _running_sums(steps)
        sums = (np.asarray(sums) if can_pad(sums) else sums)[ends[0] if lengths is None else ends]
        return as_jax(sums)

    @computes_as_given
    def responsibilities(
        self, x: Any, *, lengths: Any = None, missing: str | None = None, total_count: Any = None
    ) -> Array:
        """Each state's chance at each step, given its whole sequence: shape (rows, states)."""
        steps, first = self._steps(x, lengths, missing, total_count)
        chances, possible = _marginals(steps)
        require("x", possible, _POSSIBLE, cure=_CURE)
        return unpadded(chances, len(first))

    @computes_as_given
    def predict(
        self, x: Any, *, lengths: Any = None, missing: str | None = None, total_count: Any = None
    ) -> Array:
        """The likeliest path of states, by Viterbi's algorithm."""
        steps, first = self._steps(x, lengths, missing, total_count)
        path, possible = _best_path(steps)
        require("x", possible, _POSSIBLE, cure=_CURE)
        return unpadded(path, len(first))

    @computes_as_given
    def posterior(self, x: Any, *, missing: str | None = None, total_count: Any = None) -> Chain:
        """The law of one sequence's states, with exact draws, entropy and pair marginals."""
        steps, first = self._steps(x, None, missing, total_count)
        unary, pairwise, _ = _potentials(steps)
        return Chain(unpadded(unary, len(first)), pairwise)

    @computes_as_given
    def filter(
        self, x: Any, *, lengths: Any = None, missing: str | None = None, total_count: Any = None
    ) -> Array:
        """Each state's chance at each step, given the steps up to it: shape (rows, states)."""
        steps, first = self._steps(x, lengths, missing, total_count)
        chances, possible = _filtered(steps)
        require("x", first_rows(possible, len(first)), _POSSIBLE, cure=_CURE)
        return unpadded(chances, len(first))

    @computes_as_given
    def forecast(
        self,
        x: Any,
        steps: Any = 1,
        *,
        lengths: Any = None,
        missing: str | None = None,
        total_count: Any = None,
    ) -> Forecast:
        """The law of the state and the observation so many `steps` after the last row of `x`.

        `steps` may be an array. With `lengths`, an axis for the sequences comes before its axes.
        """
        horizons = as_horizons(steps)
        chances = self.filter(x, lengths=lengths, missing=missing, total_count=total_count)
        ends = as_lengths(lengths, len(chances)).cumsum() - 1
        last = (np.asarray(chances) if can_pad(chances) else chances)[
            ends[0] if lengths is None else ends
        ]
        weights = ahead(last, self.transitions, horizons)
        layout = {
            name: getattr(self, name) for name in ("_row_shape", "_columns", "_missing", "_by_row")
        }
        return Forecast(self.components, weights, **layout)

    def sample(self, key: Array, steps: int, *, total_count: Any = None) -> tuple[Array, Array]:
        """A sequence of so many steps, and the states that emitted it."""
        self._require_one()
        require_key(key)
        steps = as_count("steps", steps)
        return _sample(self, key, steps, self._trials(total_count, (steps,))[0])

    def _steps(
        self, x: Any, lengths: Any, missing: Any, total_count: Any
    ) -> tuple["_Steps", np.ndarray]:
        """Also a mark on the first step of each sequence."""
        rows, batch = self._rows(x, missing, total_count)
        if len(batch) != 1:
            raise ValueError(
                f"`x` must have one row of shape {self._row_shape} for each step, but has shape "
                f"{np.shape(x)}.{self._shape_cure}"
            )
        first = first_steps(as_lengths(lengths, batch[0]))
        model = self.components, self.initial, self.transitions
        return _Steps(*model, rows, padded(first, len(rows.x), True), np.int32(len(first))), first

    def _shares(self) -> tuple[Array, ...]:
        return self.initial, self.transitions


_POSSIBLE = "be possible under the model"
_CURE = "Look for a row outside the support, or an emission or transition that the fit rules out."


class _Steps(NamedTuple):
    """A model and its padded rows. Each row after `count` is an idle sequence of its own."""

    components: Distribution
    initial: Array
    transitions: Array
    x: Points
    first: Any
    count: Any


@compiled
def _potentials(steps: _Steps) -> tuple[Array, Array, Array]:
    scores = log_densities(steps.components, steps.x)
    unary = scores + jnp.where(steps.first[:, None], log_or_minus_inf(steps.initial), 0)
    own = own_rows(len(unary), steps.count)[:, None]
    unary = jnp.where(own, unary, recursion.idle(len(steps.initial), unary.dtype))
    return unary, log_or_minus_inf(steps.transitions), steps.first


@compiled
def _marginals(steps: _Steps) -> tuple[Array, Array]:
    value, chances = jax.value_and_grad(recursion.log_partition)(*_potentials(steps))
    return jnp.where(value > -np.inf, chances, jnp.nan), value > -np.inf


@compiled
def _filtered(steps: _Steps) -> tuple[Array, Array]:
    found = recursion.messages(*_potentials(steps))[0]
    possible = found.max(axis=1) > -np.inf
    return jax.nn.softmax(found, axis=1), possible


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
def _sample(fit: HMMFit, key: Array, steps: int, trials: Any) -> tuple[Array, Array]:
    unary = jnp.zeros_like(fit.initial, shape=(steps, len(fit.initial)))
    chain = Chain(unary.at[0].set(jnp.log(fit.initial)), jnp.log(fit.transitions))
    path_key, key = jax.random.split(key)
    path = chain.sample(path_key)
    return emit(fit.components, path, key, trials), path
