"""`hmm`: what a hidden Markov model is given beyond a mixture's arguments."""

from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, is_traced, require
from expfam_jax._core.memory import require_room
from expfam_jax._core.progress import ProgressOption
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.families import Distribution, Family
from expfam_jax.models._hmm.markov import Given, Markov, Shares
from expfam_jax.models._hmm.result import HMMFit
from expfam_jax.models._mixture.driver import Job
from expfam_jax.models._mixture.result import MixtureFit
from expfam_jax.models._shared.sequences import as_lengths, first_steps


@computes_as_given
def hmm(
    family: Family | type[Distribution],
    x: Any,
    states: int,
    *,
    key: Array | None = None,
    lengths: Any = None,
    restarts: int | None = None,
    init: Distribution | MixtureFit | HMMFit | None = None,
    initial: Any = None,
    transitions: Any = None,
    tolerance: float | None = None,
    max_steps: int = 1000,
    progress: ProgressOption = False,
    throw: bool | None = None,
    **known: Any,
) -> HMMFit:
    """Fit a hidden Markov model by expectation–maximisation.

    It stops, warns and fails as `mixture` does, and works under `jit` and `vmap`.

    Args:
        family: Of what each state emits: a class of the catalogue, or any `Family`.
        x: One row for each step. Columns are independent given the state, as in a mixture.
        states: How many to fit.
        key: Seeds the starts. Needed unless there is an `init`.
        lengths: Those of several sequences that lie end to end in `x`.
        restarts: The number of starts, 4 by default. The likeliest run is returned.
        init: The one start: a member with a batch entry for each state, or an earlier fit.
        initial: The starting value of the first state's chances. Zeros stay zero.
        transitions: The starting value of the matrix whose row i holds the chances of the states
            after state i. Zeros stay zero, and so forbid a transition. With a member as `init`,
            both default to equal chances.
        tolerance: On the gain in the mean log-likelihood of a row, as in `mixture`.
        max_steps: The limit on the steps of each run.
        progress: Report an eager fit on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.
        **known: What the class's `fit` takes, such as `total_count`.

    Raises:
        ValueError: An argument is outside its domain, or a row outside the support.
        InfeasibleError: Not even one member can be fitted, as when a column is constant.
        ConvergenceError: The likelihood is not finite at the start.
    """
    job = Job("hmm", family, x, None, states, init, known, throw)
    rows, k, blocks = job.shape[0], job.components, job.problem.rows.weights
    require_room("The states' chances", (rows + k, k), job.dtype, "Fit fewer states.", copies=8)
    first = first_steps(as_lengths(lengths, rows))
    if first.all():
        raise ValueError("Every sequence has one step, so there are no transitions. Fit a mixture.")
    first = np.pad(first, (0, blocks.size - rows), constant_values=True).reshape(blocks.shape)

    initial, usable = _as_chances("initial", initial, (k,), job.dtype)
    transitions, valid = _as_chances("transitions", transitions, (k, k), job.dtype)
    job.problem = job.problem._replace(given=Given(first, initial, transitions))
    free = (k - 1) * (k + 1) - sum((a == 0).sum() for a in (initial, transitions) if a is not None)
    even: Any = np.full(k, 1 / k)
    usual = (
        (init.initial, init.transitions)
        if isinstance(init, HMMFit)
        else (even, even * even[:, None] * k)
    )
    shares = Shares(
        usual[0] if initial is None else initial,
        usual[1] if transitions is None else transitions,
        even,
    )
    options = key, restarts, tolerance, max_steps, progress
    found = job.run(Markov, shares, free, *options, (usable, valid))
    shares = found.pop("shares")
    return HMMFit(initial=shares.initial, transitions=shares.transitions, **found)


def _as_chances(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Any, Any]:
    if value is None:
        return None, True
    chances: Any = as_float(name, value, dtype, advice=None)
    if chances.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, but has shape {chances.shape}.")
    chances = chances if is_traced(chances) else np.asarray(chances)
    require(name, chances >= 0, "hold chances", chances)
    totals = chances.sum(axis=-1)
    whole = abs(totals - 1) < 1e-5
    require(name, whole, "sum to 1" + " in each row" * (len(shape) > 1), totals)
    return chances / totals[..., None], (chances >= 0).all() & whole.all()
