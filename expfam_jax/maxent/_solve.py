"""`solve`: maximum entropy on arrays, for use under jit, vmap and grad."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from expfam_jax._core.arrays import (
    as_float,
    float_dtype,
    is_staging,
    is_traced,
)
from expfam_jax._core.devices import is_on_host
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax._core.lanes import in_groups
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.sums import pad_rows
from expfam_jax.maxent import _device, _fused, _targets, _whiten
from expfam_jax.maxent._arrays import FLOAT64_DOOR, read_rows, require_same_order, shares_of
from expfam_jax.maxent._dual import BoundedLink, Link, entropy
from expfam_jax.maxent._failure import Naming, not_converged, require_reachable
from expfam_jax.maxent._features import Dense, sum_rows
from expfam_jax.maxent._penalty import Bounds
from expfam_jax.maxent._problem import Settings
from expfam_jax.maxent._solution import Solution, assemble
from expfam_jax.maxent._weighting import weigh_rows

_HOST_ENTRIES = 2_000_000


@on_any_mesh
def solve(
    features: Any,
    targets: Any,
    *,
    prior: Any = None,
    ratio_bounds: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    tolerance: float = 1e-9,
    max_steps: int | None = None,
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
        ratio_bounds: (lower, upper) for each weight's ratio to its share of the prior.
        optimizer: Any optax optimiser; it sees whitened coordinates. Build it once, since each
            new one compiles anew. The default is `optimize.newton`.
        tolerance: On the moments' error after whitening. In float32, rounding comes first.
        max_steps: By default 500, or 20,000 for an optimiser of your own.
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
    require_same_order(features, targets)
    dtype = float_dtype(features, *jax.tree.leaves(targets), prior)
    features, prior = read_rows(features, prior, dtype)

    def convert(name: str, value: Any) -> jax.Array:
        advice = FLOAT64_DOOR if name == "targets.rows" else None
        return as_float(name, value, dtype, advice=advice)

    bounds = _targets.array_bounds(targets, features.shape[1], convert)
    limits = None if ratio_bounds is None else _targets.ratio_limits(ratio_bounds, convert)
    eager = not is_traced(bounds, prior, limits, tolerance, max_steps) and is_on_host(features)
    if eager and optimizer is None and features.size >= _HOST_ENTRIES and not is_staging():
        solution = _by_blocks(features, bounds, prior, limits, settings)
        if solution is not None:
            return solution
    solution = _solve(
        features, bounds, prior, limits, tolerance, settings.max_steps,
        plain=_targets.is_plain(targets), optimizer=optimizer,
    )  # fmt: skip
    # Under grad alone the status is concrete, but the weights are not.
    if not throw or is_traced(solution) or solution.status.item() == Status.OK:
        return solution
    if not features.is_fully_addressable:
        raise _unexplained(Status(solution.status.item()), solution.steps.item())
    on_host = jax.tree.map(lambda a: np.asarray(a, np.float64), (features, bounds, prior, limits))
    raise _diagnose(solution, *on_host)


def _by_blocks(features: jax.Array, *rest: Any) -> Solution | None:
    """Large data on a CPU are read several times faster by `calibrate`'s loop, and need no copies.

    Whatever is not plain sailing is left to the compiled solver, so that both fail alike.
    """
    *arrays, settings = rest
    bounds, prior, limits = jax.tree.map(lambda a: np.asarray(a, np.float64), arrays)
    rows, naming = Dense(np.asarray(features)), Naming.by_index(features.shape[1])
    try:
        if limits is not None:
            require_reachable(*limits)
        found = weigh_rows(rows, bounds, prior, limits, settings, naming)
    except (ValueError, ConvergenceError):
        return None
    fit, weights = found.fit, found.weights
    multipliers = fit.multipliers * fit.binding
    # In float64, the rounding of float32 columns can pass for something to fit.
    if found.faces or np.finfo(features.dtype).eps * (abs(multipliers) @ fit.size) > 1e-4:
        return None
    fields = weights, multipliers, fit.centre @ multipliers - fit.intercept, entropy(weights)
    host = [np.asarray(field, features.dtype) for field in (*fields, found.divergence())]
    return Solution(*jax.device_put((*host, np.int32(Status.OK), np.int32(fit.steps))))


def _unexplained(status: Status, steps: int) -> Exception:
    """Rows on other hosts cannot be searched for a proof."""
    cure = "To learn which targets conflict, pass a sample of the rows to maxent.calibrate."
    if status == Status.INFEASIBLE:
        return InfeasibleError(f"No weights meet the targets. {cure}")
    return not_converged(status, steps, cure)


def _diagnose(
    solution: Solution, features: np.ndarray, bounds: Bounds, prior: np.ndarray | None, limits: Any
) -> Exception:
    """Solve again on the host, where a proof of infeasibility can be sought."""
    status, naming = Status(solution.status.item()), Naming.by_index(features.shape[1])
    if limits is not None:
        require_reachable(*limits)
    try:
        weigh_rows(Dense(features), bounds, prior, limits, Settings(), naming)
    except InfeasibleError as error:
        # In float64, float32 shares that add up to one may conflict by their rounding alone.
        miss = np.abs(bounds.nearest(error.nearest) - error.nearest)[error.constraints]
        size = np.abs(error.nearest[error.constraints]).astype(solution.weights.dtype)
        if status == Status.INFEASIBLE or np.any(miss > 16 * _whiten.leeway(size)):
            return error
    cure = "maxent.calibrate, in float64 with the default optimiser, goes further."
    return not_converged(status, solution.steps.item(), cure)


@jax.jit(static_argnames=("plain", "optimizer"))
def _solve(
    features: jax.Array, *rest: Any, plain: bool, optimizer: optax.GradientTransformation | None
) -> Solution:
    quick, full = (
        partial(_solve_one, plain=plain, optimizer=optimizer, differentiable=flag)
        for flag in (False, True)
    )
    # The user's optimiser may close over a mapped value, which a custom rule cannot see.
    return (full if optimizer else in_groups(quick, full, features.size))(features, *rest)


def _solve_one(
    features: jax.Array,
    bounds: Bounds,
    prior: jax.Array | None,
    limits: tuple[jax.Array, jax.Array] | None,
    tolerance: jax.Array,
    max_steps: jax.Array,
    *,
    plain: bool,
    optimizer: optax.GradientTransformation | None,
    differentiable: bool,
) -> Solution:
    stop, dtype, (rows, columns) = jax.lax.stop_gradient, features.dtype, features.shape
    if columns == 0:  # a column of zeros constrains nothing either
        features, bounds = jnp.zeros((rows, 1), dtype), Bounds(*jnp.zeros((3, 1), dtype))
    tolerance = jnp.asarray(tolerance, dtype)
    shares = shares_of(prior, features)
    valid = _is_valid(features, bounds, prior, limits)
    padding = {"run": _fused.LANES} if _fused.applies(features) else {}
    features, shares = pad_rows(features, shares, **padding)
    allowed = (shares > 0)[:, None]

    low = jnp.min(stop(features), axis=0, where=allowed, initial=jnp.inf)
    high = jnp.max(stop(features), axis=0, where=allowed, initial=-jnp.inf)
    largest = jnp.maximum(jnp.abs(low), jnp.abs(high))
    unit = _device.power_of_two(largest)
    features, low, high = features / unit, low / unit, high / unit
    bounds = Bounds(*(part / unit for part in bounds))
    centre = stop(bounds.lower if plain else bounds.nearest(sum_rows(shares, features * allowed)))
    centred = jnp.where(allowed, features - centre, jnp.clip(features - centre, -1e9, 1e9))

    outside = jnp.maximum(bounds.lower - high, low - bounds.upper)
    outside = outside > _whiten.slack(largest / unit, high - low, tolerance)
    hopeless = jnp.any(outside & (bounds.standard_error == 0))
    link = Link()
    if limits is not None:
        hopeless |= (limits[0] > 1) | (limits[1] < 1)
        lower, upper = limits
        log_lower = jnp.where(lower > 0, jnp.log(jnp.where(lower > 0, lower, 1)), -jnp.inf)
        link = BoundedLink(log_lower, jnp.log(upper))

    end = _device.run(
        *stop((centred * allowed, centre, jnp.log(shares), None if plain else bounds, link)),
        optimizer,
        tolerance,
        jnp.where(valid & ~hopeless, max_steps, 1),  # a lost lane must not hold up the others
    )
    status = jnp.where(hopeless, Status.INFEASIBLE, end.status)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    solution = assemble(
        end._replace(status=status),
        centred,
        centre,
        unit,
        shares,
        bounds,
        link,
        differentiable=differentiable,
    )
    return solution._replace(
        weights=solution.weights[:rows], multipliers=solution.multipliers[:columns]
    )


def _is_valid(
    features: jax.Array,
    bounds: Bounds,
    prior: jax.Array | None,
    limits: tuple[jax.Array, jax.Array] | None,
) -> jax.Array:
    """The checks that an eager call makes before it starts."""
    lower, upper, error = bounds
    valid = jnp.all(jnp.isfinite(features))
    valid &= jnp.all((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf))
    valid &= jnp.all((error >= 0) & (error < jnp.inf))
    if prior is not None:
        valid &= jnp.all((prior >= 0) & (prior < jnp.inf)) & jnp.any(prior > 0)
    if limits is not None:
        valid &= (limits[0] >= 0) & (limits[0] <= limits[1])
    return valid
