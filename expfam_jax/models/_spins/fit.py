"""`ising` and `potts`: the checks, the choice of a method, and the verdict."""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, is_traced, require, require_weights
from expfam_jax._core.counts import as_count, as_limits
from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._core.labels import columns_of, require_same_rows
from expfam_jax._core.memory import require_room
from expfam_jax._core.outcome import FAILURES, Outcome, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._tables.tables import near_match
from expfam_jax.families import Ising, Potts
from expfam_jax.families._base import require_key
from expfam_jax.families._structured import boundary, gibbs
from expfam_jax.families._structured.enumeration import Space
from expfam_jax.models._spins import exact, moments, pseudolikelihood
from expfam_jax.models._spins.data import Data
from expfam_jax.optimize._drivers import OnStep

_METHODS = "exact", "pseudolikelihood", "moments"
# Up to these counts of states and of parameters, the exact fit is quick.
_EXACT_STATES, _EXACT_SIZE = 2**20, 1000


class SpinFit(Pytree, Outcome):
    """What `ising` and `potts` return.

    Attributes:
        member: The fitted `Ising` or `Potts`.
        method: "exact", "pseudolikelihood" or "moments".
        status: STALLED if Gibbs chains have not mixed, and MAX_STEPS if the steps ran out.
            `member` is then the last iterate. It is NaN if the status is INFEASIBLE.
        error: For "moments", the largest gap in a mean or a covariance between data and draws.
        r_hat: For "moments", each spin's R̂ in those draws.
        steps: Those of the solver; for "moments", of both its stages.
    """

    member: Any
    method: str = static()
    status: Status
    error: float | None = None
    r_hat: np.ndarray | None = None
    steps: int = 0


def ising(
    spins: Any,
    *,
    method: str | None = None,
    weights: Any = None,
    alpha: float = 0.0,
    key: Array | None = None,
    draws: int | None = None,
    tolerance: float = 1e-8,
    max_steps: int = 100,
    progress: ProgressOption = False,
    throw: bool = True,
) -> SpinFit:
    """Fit an Ising model with any number of spins, in float64.

    Args:
        spins: An array or a table of −1 and 1, with a row for each sample.
        method: "exact" maximises the likelihood, and is the default up to 20 spins.
            "pseudolikelihood", the default beyond, regresses each spin on the rest. "moments"
            goes on from there towards the maximum of the likelihood, by Gibbs draws.
        weights: How much each row counts.
        alpha: Adds alpha/2 times the sum of the squared couplings to the mean loss of a row.
        key: Seeds the draws of "moments".
        draws: How many each step of "moments" takes. The default is ten for each row and twenty
            for each parameter, with 131,072 at least and a million at most.
        tolerance: On the whitened gradient of the pseudo-likelihood. "exact" goes on to rounding.
        max_steps: Of "pseudolikelihood" and of "moments".
        progress: Report their steps on stderr, or to a function of the step's number and error.
        throw: If False, a failure gives a result that is not `ok`, and no error.

    Raises:
        InfeasibleError: A field or a coupling would be infinite. The message names the spins.
        ConvergenceError: The steps ran out, or the chains have not mixed on the spins it names.
    """
    options = method, alpha, key, draws, tolerance, max_steps, progress, throw
    return _fit(_read(spins, weights, None, signed=True), *options)


def potts(
    spins: Any,
    *,
    num_values: int | None = None,
    method: str | None = None,
    weights: Any = None,
    alpha: float = 0.0,
    key: Array | None = None,
    draws: int | None = None,
    tolerance: float = 1e-8,
    max_steps: int = 100,
    progress: ProgressOption = False,
    throw: bool = True,
) -> SpinFit:
    """The same as `ising`, for spins with the values 0 to `num_values` − 1.

    "exact" is the default up to 2²⁰ states and 1,000 parameters. The fields sum to zero over a
    spin's values, and so do the rows and columns of each pair's table of couplings. `alpha`
    penalises the mean square of that table.
    """
    options = method, alpha, key, draws, tolerance, max_steps, progress, throw
    return _fit(_read(spins, weights, num_values, signed=False), *options)


def _read(spins: Any, weights: Any, num_values: Any, *, signed: bool) -> Data:
    if is_traced(spins, weights):
        raise TypeError("`spins` and `weights` cannot be traced. The family's own `fit` can be.")
    require_same_rows(spins=spins, weights=weights)
    x, labels = np.asarray(as_numbers("spins", spins)), columns_of(spins)
    if x.ndim != 2 or min(x.shape) < 2:
        raise ValueError(
            f"`spins` must have shape (rows, spins), with two or more of each, but has {x.shape}."
        )
    good = (x == 1) | (x == -1) if signed else (x >= 0) & (x < 2**15) & (x == np.round(x * 1))
    if num_values is not None:
        good &= x < as_count("num_values", num_values, 2)
    if not good.all():
        where = f"That is the column {labels[good.argmin() % len(labels)]!r}. " if labels else ""
        must = "hold −1 and 1" if signed else "hold whole numbers from 0 to `num_values` − 1"
        cure = "For zeros and ones, pass 2 * spins - 1." if signed else "Number each spin's values."
        require("spins", good, must, x, where + cure)
    space = Space(x.shape[1], 2 if signed else int(num_values or max(x.max() + 1, 2)), signed)
    require_room(
        "The couplings", (space.spins * space.values,) * 2, float, "Use fewer spins.", 16, host=True
    )
    weights = (
        np.ones(len(x)) if weights is None else np.array(as_numbers("weights", weights), float)
    )
    require_weights("weights", weights, len(x))
    weights /= weights.max()
    codes = (x > 0 if signed else x).astype(np.int8 if space.values < 128 else np.int16, order="C")
    return Data(space, codes, weights / weights.sum(), labels or range(space.spins))


def _fit(
    data: Data,
    method: Any,
    alpha: Any,
    key: Any,
    draws: Any,
    tolerance: Any,
    max_steps: Any,
    progress: ProgressOption,
    throw: bool,
) -> SpinFit:
    space, (tolerance, max_steps) = data.space, as_limits(tolerance, max_steps)
    if method is None:
        few = space.values**space.spins <= _EXACT_STATES and space.size <= _EXACT_SIZE
        method = "exact" if few else "pseudolikelihood"
    if method not in _METHODS:
        raise ValueError(f"`method` cannot be {method!r}. {near_match(method, _METHODS)}")
    if as_numbers("alpha", alpha).ndim or not 0 <= alpha < np.inf:
        raise ValueError(f"`alpha` must be one number of at least 0, but it is {alpha}.")
    if method == "moments":
        require_key(key)
        usual = np.clip(max(10 * len(data.codes), 20 * space.size), 2**17, 10**6)
        draws = as_count("draws", usual if draws is None else draws, 2 * space.size)
        require_room("The draws", (draws, space.spins), np.int16, "Lower `draws`.", 8)
    elif draws is not None:
        raise ValueError(f'`draws` applies only to method="moments", but the method is "{method}".')
    try:
        with reporting(progress) as on_step:
            result = _solve(data, method, float(alpha), key, draws, tolerance, max_steps, on_step)
    except FAILURES as error:
        fail(error, throw)
        size = data.mean.size
        flat = _member(data, data.basis, np.zeros(size), np.zeros((size, size)))
        return SpinFit(jax.tree.map(lambda leaf: leaf * np.nan, flat), method, error.status)
    if result.r_hat is not None and result.status == Status.STALLED:
        cure = 'Raise `alpha` or `draws`, or use method="pseudolikelihood".'
        fail(gibbs.not_mixed(result.r_hat, data.names, cure), throw)
    elif not result.ok:
        message = (
            f'The method "{method}" stopped short of its goal ({result.status.name}). Raise '
            "`max_steps` or `alpha`."
        )
        fail(ConvergenceError(message, status=result.status, steps=result.steps), throw)
    return result


def _solve(
    data: Data,
    method: str,
    alpha: float,
    key: Any,
    draws: Any,
    tolerance: float,
    max_steps: int,
    on_step: OnStep,
) -> SpinFit:
    values = [-1, 1] if data.space.signed else range(data.space.values)
    (boundary.require_every_value if alpha else boundary.require_every_pair)(
        data.shares, data.names, values
    )
    if method == "exact":
        fields, couplings, status, steps = exact.fit(data, alpha)
        member = _member(data, data.space.basis, fields, couplings)
        return SpinFit(member, method, status, steps=steps)
    fields, couplings, found = pseudolikelihood.fit(data, alpha, tolerance, max_steps, on_step)
    status, steps, error, r_hat = Status(int(found.status)), int(found.steps), None, None
    if method == "moments":
        fields, couplings, status, error, r_hat, more = moments.fit(
            data, fields, couplings, alpha, key, draws, max_steps, on_step
        )
        steps += more
    return SpinFit(
        _member(data, data.basis, fields, couplings), method, status, error, r_hat, steps
    )


def _member(data: Data, basis: np.ndarray, fields: np.ndarray, couplings: np.ndarray) -> Any:
    labels = None if isinstance(data.names, range) else data.names
    if data.space.signed:
        return Ising(fields, couplings)._named(labels)
    centre, shape = basis.mean(axis=0), (data.space.spins, -1)
    fields = (fields + couplings @ np.tile(centre, shape[0])).reshape(shape)
    basis, couplings = basis - centre, couplings.reshape(fields.shape * 2)
    couplings = np.einsum("iajb,va,wb->ijvw", couplings, basis, basis, optimize=True)
    return Potts(fields @ basis.T, (couplings + couplings.transpose(1, 0, 3, 2)) / 2)._named(labels)
