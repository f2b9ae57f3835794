"""`hmm`: what a hidden Markov model is given beyond a mixture's arguments."""

import math
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, is_traced, require
from expfam_jax._core.counts import Shape
from expfam_jax._core.labels import columns_of
from expfam_jax._core.memory import require_room
from expfam_jax._core.progress import ProgressOption
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.families import Distribution, Family, Summary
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
    columns: bool = False,
    restarts: int | None = None,
    init: Distribution | MixtureFit | HMMFit | None = None,
    initial: Any = None,
    transitions: Any = None,
    prior: str | float | Summary | None = "auto",
    missing: str = "raise",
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
        columns: Says that the axes of `x` after the first are columns, and not the steps of a
            batch of sequences. Column names, `lengths`, a vector family or the batch shape of
            `init` say so too.
        restarts: The number of starts, 4 by default. The likeliest run is returned.
        init: The one start: a member with a batch entry for each state, or an earlier fit.
            Chances of zero stay zero.
        initial: The starting value of the first state's chances. Zeros stay zero.
        transitions: The starting value of the matrix whose row i holds the chances of the states
            after state i. Zeros stay zero, and so forbid a transition. With a member as `init`,
            both default to equal chances.
        prior: On what the states emit, as in `mixture`.
        missing: "omit" reads NaN as a step or entry that was not observed, and "raise" refuses it.
        tolerance: On the gain in the mean log-likelihood of a row, as in `mixture`.
        max_steps: The limit on the steps of each run.
        progress: Report an eager fit on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.
        **known: What the class's `fit` takes, such as `total_count`, as in `mixture`.

    Raises:
        ValueError: An argument is outside its domain, or a row outside the support.
        InfeasibleError: Not even one member can be fitted, as when a column is constant and
            `prior` is None.
        ConvergenceError: The likelihood is not finite at the start.
    """
    if not isinstance(columns, bool | np.bool_):
        raise TypeError(f"`columns` must be True or False, but it is {columns!r}.")
    names = columns_of(x)
    named = names is not None and names != tuple(range(len(names)))

    def require_layout(family: Family, shape: Shape) -> None:
        batch = shape[1 : len(shape) - family._event_ndim(shape[1:])]
        started = getattr(getattr(init, "components", init), "batch_shape", ())[1:]
        if math.prod(batch) > 1 and not (
            columns or named or lengths is not None or started == batch
        ):
            raise ValueError(
                f"`x` has shape {shape}, which could be {shape[0]:,} sequences of {shape[1]:,} "
                f"steps, or one sequence with {shape[1]:,} columns. For sequences, put them end to "
                f"end with `np.concatenate(x)` and pass `lengths=[{shape[1]}] * {shape[0]}`. For "
                "columns, pass `columns=True`."
            )

    job = Job("hmm", family, x, None, states, init, known, throw, missing, prior, require_layout)
    rows, k, blocks = job.shape[0], job.components, job.problem.rows.weights
    require_room("The states' chances", (rows + k, k), job.dtype, "Fit fewer states.", copies=8)
    first = first_steps(as_lengths(lengths, rows))
    if first.all():
        raise ValueError("Every sequence has one step, so there are no transitions. Fit a mixture.")
    first = np.pad(first, (0, blocks.size - rows), constant_values=True).reshape(blocks.shape)

    initial, usable = _as_chances("initial", initial, (k,), job.dtype)
    transitions, valid = _as_chances("transitions", transitions, (k, k), job.dtype)
    steps = np.arange(blocks.size).reshape(blocks.shape) < rows if job.has_gaps else None
    job.problem = job.problem._replace(given=Given(first, initial, transitions, steps))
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
