"""A fitted hidden Markov model: the likelihood of a sequence, and the states behind it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import Labels
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Chain, Distribution
from expfam_jax.families._base import require_key
from expfam_jax.families._structured import recursion
from expfam_jax.models._mixture.result import emit, log_densities
from expfam_jax.models._shared.sequences import as_lengths, first_steps


class HMMFit(Pytree):
    """A Markov chain of hidden states, each of which emits from its own member.

    The methods take one sequence, or several end to end with their `lengths`. A sequence that
    cannot occur has a `log_prob` of −inf, and is an error in the other methods.

    Attributes:
        components: A member whose first batch axis runs over the states: the most visited first,
            or in the order of `init`, `initial` and `transitions`.
        initial: The chance of each state at a sequence's first step.
        transitions: Row i holds the chance of each state after state i.
        log_likelihood: Of the training sequences.
        history: That at the start and after each step, as in `MixtureFit`.
        bic: −2 `log_likelihood` + the number of parameters times the log of the number of rows.
        steps: The EM steps taken.
        collapsed: Which states have collapsed or hold no row.
        status: As in `MixtureFit`.
    """

    components: Distribution
    initial: Array
    transitions: Array
    log_likelihood: Array
    history: Array
    bic: Array
    steps: Array
    collapsed: Array
    status: Array
    _row_shape: Shape = static()
    _columns: Labels = static(default=None)

    @property
    def ok(self) -> Array:
        """Whether EM converged, with no state collapsed."""
        return self.status == Status.OK

    @computes_as_given
    def log_prob(self, x: Any, *, lengths: Any = None) -> Array:
        """The log density of the sequence, or with `lengths` that of each."""
        unary, pairwise, first = self._potentials(x, lengths)
        sums = _log_probs(unary, pairwise, first, int(first.sum()))
        return sums[0] if lengths is None else sums

    @computes_as_given
    def responsibilities(self, x: Any, *, lengths: Any = None) -> Array:
        """Each state's chance at each step, given its whole sequence: shape (rows, states)."""
        value, chances = _marginals(*self._potentials(x, lengths))
        require("x", value > -np.inf, _POSSIBLE, cure=_CURE)
        return jnp.where(value > -np.inf, chances, jnp.nan)

    @computes_as_given
    def predict(self, x: Any, *, lengths: Any = None) -> Array:
        """The likeliest path of states, by Viterbi's algorithm."""
        path = _best_path(*self._potentials(x, lengths))
        require("x", path[0] >= 0, _POSSIBLE, cure=_CURE)
        return path

    @computes_as_given
    def posterior(self, x: Any) -> Chain:
        """The law of one sequence's states, with exact draws, entropy and pair marginals."""
        return Chain(*self._potentials(x, None)[:2])

    def sample(self, key: Array, steps: int) -> tuple[Array, Array]:
        """A sequence of so many steps, and the states that emitted it."""
        self._require_one()
        require_key(key)
        return _sample(self, key, as_count("steps", steps))

    def _potentials(self, x: Any, lengths: Any) -> tuple[Array, Array, np.ndarray]:
        self._require_one()
        scores = log_densities(self, x)
        if scores.ndim != 2:
            raise ValueError(
                f"`x` must have one row of shape {self._row_shape} for each step, but has shape "
                f"{np.shape(x)}. Put several sequences end to end, and pass their `lengths`."
            )
        first = first_steps(as_lengths(lengths, len(scores)))
        unary = scores + jnp.where(first[:, None], log_or_minus_inf(self.initial), 0)
        return unary, log_or_minus_inf(self.transitions), first

    def _require_one(self) -> None:
        if self.initial.ndim != 1:
            raise ValueError("This is a batch of fits. Call its methods inside `jax.vmap`.")


_POSSIBLE = "be possible under the model"
_CURE = "Look for NaN, a row outside the support, or a transition that the fit rules out."
_marginals = compiled(lambda *chain: jax.value_and_grad(recursion.log_partition)(*chain))
_best_path = compiled(recursion.best_path)


@compiled(static_argnums=3)
def _log_probs(unary: Array, pairwise: Array, first: Array, count: int) -> Array:
    def join(a: Any, b: Any) -> Any:
        return jnp.where(b[1], b[0], a[0] + b[0]), a[1] | b[1]

    # Summed in a tree, so that float32 does not drift.
    sums = jax.lax.associative_scan(join, (recursion.messages(unary, pairwise, first)[1], first))[0]
    return sums[jnp.flatnonzero(jnp.roll(first, -1), size=count)]


@compiled(static_argnums=2)
def _sample(fit: HMMFit, key: Array, steps: int) -> tuple[Array, Array]:
    unary = jnp.zeros_like(fit.initial, shape=(steps, len(fit.initial)))
    chain = Chain(unary.at[0].set(jnp.log(fit.initial)), jnp.log(fit.transitions))
    path_key, key = jax.random.split(key)
    path = chain.sample(path_key)
    return emit(fit.components, path, key), path
