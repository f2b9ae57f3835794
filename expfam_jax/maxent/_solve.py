"""`solve`: maximum entropy on arrays, for use under jit, vmap and grad."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import (
    as_float,
    as_numbers,
    float_dtype,
    is_traced,
    require_finite,
    require_weights,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_on_host
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax._core.lanes import in_groups
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.padding import can_pad, padded, unpadded, with_weights
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.public import Late
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._core.sums import pad_rows
from expfam_jax._rows import rounding
from expfam_jax._rows.passes import extent_of, total_of
from expfam_jax._rows.resident import Resident
from expfam_jax._rows.sources import Dense
from expfam_jax.maxent import _log_prior, _targets
from expfam_jax.maxent._arrays import (
    FLOAT64_DOOR,
    log_shares_of,
    read_log_prior,
    read_rows,
    require_same_order,
    shares_of,
)
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.links import BoundedLink, Link, entropy
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._dual.solver import Solver
from expfam_jax.maxent._dual.tempering import temper
from expfam_jax.maxent._feasibility.failure import Naming, explain, not_converged, require_reachable
from expfam_jax.maxent._solution import Solution, assemble
from expfam_jax.maxent._weighting import pose, weigh_rows

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")

_COPIED = 2**21


@on_any_mesh
@computes_as_given
def solve(
    features: Any,
    targets: Any,
    *,
    prior: Any = None,
    log_prior: Any = None,
    ratio_bounds: Any = None,
    optimizer: "optax.GradientTransformation | None" = None,
    tolerance: float = 1e-9,
    max_steps: int | None = None,
    progress: ProgressOption = False,
    throw: bool = True,
) -> Solution:
    """Find the weights closest to the prior under which the features have the target means.

    Works in the dtype of its inputs, under jit and vmap, and has first and second derivatives in
    the features, the targets and the prior.

    Args:
        features: Shape (rows, columns), or (rows,) for one column. With no columns, the answer is
            the prior.
        targets: One mean per column, or a `Sample` to take them from. An `Interval`, a `Within`
            or a `Soft` may stand for all columns, or for one in a list.
        prior: A non-negative weight per row, with any total. Uniform by default.
        log_prior: Its logarithm instead, with -inf for a row of no weight. The values may span any
            range: a row whose prior would underflow can still be given weight.
        ratio_bounds: (lower, upper) for each weight's ratio to its share of the prior.
        optimizer: Any optax optimiser; it sees whitened coordinates. Build it once, since each
            new one compiles anew. The default is `optimize.newton`.
        tolerance: On the moments' error after whitening. In float32, rounding comes first.
        max_steps: By default 500, or 20,000 for an optimiser of your own.
        progress: True shows each step on stderr; a function is called with (step, error). Only an
            eager call with the default optimiser can, and it then works in float64.
        throw: If False, or under a transform, failure gives a `status` and NaN, and no error.

    Raises:
        InfeasibleError: No weights meet the targets.
        ConvergenceError: The optimiser stopped short of them.
        ValueError: An argument is malformed, whatever `throw` says.
    """
    if max_steps is None:
        max_steps = Settings.max_steps if optimizer is None else 20_000
    settings = Settings.checked(tolerance, max_steps)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"`optimizer` must be an optax optimiser like optax.lbfgs(), but it is {optimizer!r}."
        )
    _log_prior.require_one(prior, log_prior)
    require_same_order(features, targets, prior, log_prior)
    dtype = float_dtype(features, *jax.tree.leaves(targets), prior, log_prior)
    given = features, targets, prior, log_prior, ratio_bounds
    with reporting(progress) as on_step:
        if on_step and optimizer is not None:
            raise ValueError("`progress` cannot follow an `optimizer`. Leave one of them out.")
        soft = optimizer is None and _has_soft(targets) and is_on_host(features)
        if (on_step or soft) and not is_traced(given):
            return _as_calibrate(*given, replace(settings, on_step=on_step), dtype, throw)
    features, prior = read_rows(features, prior, dtype, to_pad=True)
    logs = None if log_prior is None else read_log_prior(log_prior, len(features), dtype)

    def convert(name: str, value: Any) -> Any:
        advice = FLOAT64_DOOR if name == "targets.rows" else None
        array = as_float(name, value, dtype, advice=advice)
        return np.asarray(array) if can_pad(array) else array  # NumPy's checks compile nothing

    bounds = _targets.array_bounds(targets, features.shape[1], convert)
    limits = None if ratio_bounds is None else _targets.ratio_limits(ratio_bounds, convert)
    # A second copy of many rows would take more memory than all the rest.
    large = isinstance(features, jax.Array) and features.size > _COPIED
    rows = (features, prior) if large else with_weights(features, prior, logs, bounds, limits)
    solution, fit = _solve(
        rows[0], bounds, rows[1] if logs is None else None,
        None if logs is None else padded(logs, len(rows[0]), -np.inf),
        limits, tolerance, settings.max_steps,
        plain=_targets.is_plain(targets), optimizer=optimizer,
    )  # fmt: skip
    solution = solution._with_rows(lambda values: unpadded(values, len(features)))
    # Under grad alone the status is concrete, but the weights are not.
    if not throw or is_traced(solution) or solution.status.item() == Status.OK:
        return solution
    if not getattr(features, "is_fully_addressable", True):
        raise _unexplained(Status(solution.status.item()), solution.steps.item())
    raise _explained(solution, np.asarray(features), (fit, bounds, prior, logs, limits))


def _has_soft(targets: Any) -> bool:
    entries = targets if isinstance(targets, list | tuple) else [targets]
    return any(isinstance(entry, _targets.Soft) for entry in entries)


def _as_calibrate(
    features: Any,
    targets: Any,
    prior: Any,
    logs: Any,
    limits: Any,
    settings: Settings,
    dtype: np.dtype,
    throw: bool,
) -> Solution:
    """For `progress`, and for a far soft target, which needs a path that only Python drives."""
    features = _targets.as_matrix("features", np.asarray(as_numbers("features", features)))
    require_finite("features", features)
    count, columns = features.shape
    bounds = _targets.array_bounds(targets, columns, _targets.as_float64)
    if prior is not None:
        prior = _targets.as_float64("prior", prior)
        require_weights("prior", prior, count)
    if logs is not None:
        logs = np.asarray(_log_prior.checked(logs, count), np.float64)
    limits = None if limits is None else _targets.ratio_limits(limits, _targets.as_float64)
    try:
        if limits is not None:
            require_reachable(*limits)
        naming = Naming.by_index(columns)
        found = weigh_rows(Dense(features), bounds, prior, limits, settings, naming, log_prior=logs)
    except (InfeasibleError, ConvergenceError) as error:
        if throw:
            raise
        status, steps = error.status, error.steps
        fields = [np.full(shape, np.nan) for shape in (count, columns, (), (), ())]
        log_weights = fields[0]
    else:
        fit, status, steps = found.fit, Status.OK, found.fit.steps
        multipliers = fit.multipliers * fit.binding
        fields = [found.weights, multipliers, fit.centre @ multipliers - fit.intercept]
        fields += [entropy(found.weights), np.asarray(found.divergence())]
        log_weights = found.weights if logs is None else found.log_weights()
    arrays = *(np.asarray(field, dtype) for field in fields), np.int32(status), np.int32(steps)
    with np.errstate(over="ignore"):
        kept = None if logs is None else log_weights.astype(dtype)
    return Solution(*jax.device_put((*arrays, kept)))


def _unexplained(status: Status, steps: int) -> Exception:
    """Rows on other hosts cannot be searched for a proof."""
    cure = "To learn which targets conflict, pass a sample of the rows to maxent.calibrate."
    if status == Status.INFEASIBLE:
        return InfeasibleError(f"No weights meet the targets. {cure}")
    return not_converged(status, steps, cure)


def _explained(solution: Solution, features: np.ndarray, rest: Any) -> Exception:
    """Seek a proof of infeasibility on the host, starting from where the solver stopped."""
    fit, bounds, prior, logs, limits = jax.tree.map(lambda a: np.asarray(a, np.float64), rest)
    status, steps = Status(solution.status.item()), solution.steps.item()
    if limits is not None:
        require_reachable(*limits)
    *_, problem = pose(Dense(features), bounds, prior, limits, log_prior=logs)
    naming = Naming.by_index(len(bounds.lower))
    error = explain(problem, fit._replace(status=status, steps=steps), Settings(), naming)
    if isinstance(error, InfeasibleError):
        # In float64, float32 shares that add up to one may conflict by their rounding alone.
        miss = np.abs(bounds.nearest(error.nearest) - error.nearest)[error.constraints]
        size = np.abs(error.nearest[error.constraints]).astype(features.dtype)
        if status == Status.INFEASIBLE or np.any(miss > 16 * rounding.allowance(size)):
            return error
    cure = "maxent.calibrate, in float64 with the default optimiser, goes further."
    return not_converged(status, steps, cure)


@compiled(static_argnames=("plain", "optimizer"), effort="by size")
def _solve(
    features: jax.Array, *rest: Any, plain: bool, optimizer: "optax.GradientTransformation | None"
) -> tuple[Solution, Fit[jax.Array]]:
    quick, full = (
        partial(_solve_one, plain=plain, optimizer=optimizer, differentiable=flag)
        for flag in (False, True)
    )
    # The user's optimiser may close over a mapped value, which a custom rule cannot see.
    return (full if optimizer else in_groups(quick, full, features.size))(features, *rest)


@standard_promotion()
def _solve_one(
    features: jax.Array,
    bounds: Bounds[jax.Array],
    prior: jax.Array | None,
    logs: jax.Array | None,
    limits: tuple[jax.Array, jax.Array] | None,
    tolerance: jax.Array,
    max_steps: jax.Array,
    *,
    plain: bool,
    optimizer: "optax.GradientTransformation | None",
    differentiable: bool,
) -> tuple[Solution, Fit[jax.Array]]:
    """The solution, and the fit less its weights, from which a failure can be explained."""
    stop, dtype, (count, columns) = jax.lax.stop_gradient, features.dtype, features.shape
    if columns == 0:  # a column of zeros constrains nothing either
        features, bounds = jnp.zeros((count, 1), dtype), Bounds(*jnp.zeros((3, 1), dtype))
    tolerance, shares = jnp.asarray(tolerance, dtype), shares_of(prior, features)
    if Resident(features).whole:
        features, shares = pad_rows(features, shares)
    uniform = prior is None and len(shares) == count
    if logs is None:
        log_shares, allowed = jnp.log(stop(shares)), None if uniform else shares > 0
    else:
        log_shares = jnp.pad(log_shares_of(logs), (0, len(shares) - count), constant_values=-np.inf)
        shares, allowed = jnp.exp(log_shares), log_shares > -np.inf
    rows = Resident(stop(features), allowed)
    fixed, link = stop(bounds), Link() if limits is None else _bounded(*limits)

    def screen() -> jax.Array:
        return _screen(rows, fixed, *stop((prior, logs, limits, tolerance)))

    # Many rows are screened only after a failure. Few are screened first, so that under vmap a
    # lane which cannot succeed does not hold up the others.
    flaw = screen() if rows.whole else np.int32(Status.OK)
    solver = Solver(
        rows,
        stop(log_shares),
        fixed,
        (fixed.lower > -jnp.inf) | (fixed.upper < jnp.inf),
        fixed.lower if plain else fixed.nearest(total_of(rows, stop(shares))),
        stop(link),
        relaxed=not plain,
        uniform=logs is None and (prior is None or not prior.ndim),
        settings=Settings(stop(tolerance), jnp.where(flaw, 1, max_steps)),
        optimizer=optimizer,
    )
    if logs is None:
        end, sharp = solver.run(solver.start()), None
    else:
        end, tilt = temper(solver, solver.start())
        sharp = log_shares, tilt
    fit = solver.fit(end)
    if not rows.whole:
        sound = (fit.status == Status.OK) & _is_valid(fixed, *stop((prior, logs, limits)))
        flaw = jax.lax.cond(sound, lambda: np.int32(Status.OK), screen)
    fit = fit._replace(status=jnp.where(flaw, flaw, fit.status), weights=None)
    solution = assemble(solver, end, fit, features, shares, bounds, link, differentiable, sharp)
    solution = solution._with_rows(lambda values: values[:count])
    return solution._replace(multipliers=solution.multipliers[:columns]), fit


def _bounded(lower: jax.Array, upper: jax.Array) -> BoundedLink:
    log_lower = jnp.where(lower > 0, jnp.log(jnp.where(lower > 0, lower, 1)), -jnp.inf)
    return BoundedLink(log_lower, jnp.log(upper))


def _screen(
    rows: Resident, bounds: Bounds[jax.Array], prior: Any, logs: Any, limits: Any, tolerance: Any
) -> jax.Array:
    """A status that is plain without solving, or else OK."""
    low, high = extent_of(rows, rows.full(1))
    outside = jnp.maximum(bounds.lower - high, low - bounds.upper)
    outside = outside > rounding.largest_miss(jnp.maximum(-low, high), high - low, tolerance)
    impossible = jnp.any(outside & (bounds.standard_error == 0))
    if limits is not None:
        impossible |= (limits[0] > 1) | (limits[1] < 1)
    valid = (
        _is_valid(bounds, prior, logs, limits) & jnp.isfinite(total_of(rows, rows.full(0))).all()
    )
    status = jnp.where(impossible, Status.INFEASIBLE, Status.OK)
    return jnp.where(valid, status, Status.INVALID_INPUT).astype(np.int32)


def _is_valid(
    bounds: Bounds[jax.Array], prior: jax.Array | None, logs: Any, limits: Any
) -> jax.Array:
    """The checks that an eager call makes before it starts, but for those of the features."""
    lower, upper, error = bounds
    valid = jnp.all((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf))
    valid &= jnp.all((error >= 0) & (error < jnp.inf))
    if prior is not None:
        valid &= jnp.all((prior >= 0) & (prior < jnp.inf)) & jnp.any(prior > 0)
    if logs is not None:
        valid &= jnp.all(logs < jnp.inf) & jnp.any(logs > -jnp.inf)
    if limits is not None:
        valid &= (limits[0] >= 0) & (limits[0] <= limits[1])
    return valid
