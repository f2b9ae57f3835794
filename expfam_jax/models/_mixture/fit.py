"""Mixtures of any family: the checks before EM, and the verdict after it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_counts, as_float, is_traced, require, require_weights
from expfam_jax._core.counts import Shape, as_count
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless, warn
from expfam_jax._core.labels import (
    columns_of,
    common_labels,
    require_same_rows,
)
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.progress import Progress
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.families import Distribution, Family
from expfam_jax.families._base import require_key, same_definition, same_values
from expfam_jax.families._fitting import finish, require_supported
from expfam_jax.models._mixture.em import Problem, Run, best_run, prepare
from expfam_jax.models._mixture.passes import attached, detached
from expfam_jax.models._mixture.result import MixtureFit

_RESTARTS = 4
_TOLERANCE = {"float32": 1e-7, "float64": 1e-10}


@on_any_mesh
@computes_as_given
def mixture(
    family: Family | type[Distribution],
    x: Any,
    components: int,
    *,
    key: Array | None = None,
    weights: Any = None,
    restarts: int | None = None,
    init: Distribution | MixtureFit | None = None,
    tolerance: float | None = None,
    max_steps: int = 1000,
    progress: bool = False,
    **known: Any,
) -> MixtureFit:
    """Fit a mixture by expectation–maximisation, under which the likelihood never falls.

    If EM runs out of steps, a component collapses, or rounding spoils a step, it warns, `ok` is
    False, and the result is the best iterate. It works under `jit` and `vmap`, but not `grad`.

    Args:
        family: A class of the catalogue, or any `Family`.
        x: Rows along the first axis. Axes between that and those of one point are columns, which
            are independent within a component.
        components: How many to fit.
        key: Seeds the starts. Needed unless there is an `init`.
        weights: How many observations each row counts as.
        restarts: The number of starts, 4 by default. The likeliest of the runs with the fewest
            collapsed components is returned.
        init: The one start: a member with a batch entry for each component, which get equal
            shares, or an earlier fit.
        tolerance: Stop when a step adds no more than this to the mean log-likelihood of a row.
            By default 1e-10, or 1e-7 in float32. Where rounding could hide such a gain, it is
            the last third of the steps that must add no more.
        max_steps: The limit on the steps of each run.
        progress: Report an eager fit on stderr.
        **known: What the class's `fit` takes, such as `total_count` or `parts`.

    Raises:
        ValueError: An argument is outside its domain, or a row outside the support.
        InfeasibleError: Not even one member can be fitted, as when a column is constant.
        ConvergenceError: The likelihood is not finite at the start.
    """
    require_same_rows(x=x, weights=weights)
    started = init._columns if isinstance(init, MixtureFit) else getattr(init, "_labels", None)
    columns = common_labels(("x", columns_of(x)), ("init", started))
    family = _as_family(family, x, known)
    components = as_count("components", components, 1)
    max_steps = as_count("max_steps", max_steps, 1)
    if init is None:
        require_key(key)
        restarts = as_count("restarts", _RESTARTS if restarts is None else restarts, 1)
    elif restarts not in (None, 1):
        raise ValueError("`init` is the one start, so there can be no `restarts`. Drop either.")
    dtype = family._dtype(x, weights)
    limit = as_float("tolerance", _TOLERANCE[dtype.name] if tolerance is None else tolerance, dtype)
    if limit.ndim:
        raise ValueError(f"`tolerance` must be one number, but has shape {limit.shape}.")
    require("tolerance", (limit >= 0) & (limit < np.inf), "be finite and at least 0", limit)
    x = family._as_rows(x, dtype)
    if components > len(x):
        raise ValueError(f"`components` is {components}, but `x` has only {len(x)} rows.")
    if weights is None:
        weights = jnp.ones(len(x), dtype)
    else:
        weights = as_counts("weights", weights, dtype, len(x))
        require_weights("weights", weights, len(x))

    problem, supported = prepare(family, x, weights, components)
    require_supported(x, supported)
    finish(family, attached(problem.member, family), problem.status)
    origin: Any = key
    usable = limit >= 0
    if init is not None:
        origin, valid = _as_start(init, family, problem, components, dtype)
        restarts, usable = None, usable & valid
    with Progress("mixture", progress) as line:

        def tell(step: Any, value: Any) -> None:
            line.update(f"step {int(step):,}, mean log-likelihood {float(value):.7g}")

        report = tell if progress and not is_traced(problem, origin, limit) else None
        run = best_run(family, problem, origin, limit, components, restarts, max_steps, report)
        if report:
            jax.effects_barrier()
    size = family._size * problem.status.size
    fit = _result(run, problem.status, usable, weights, components * (size + 1) - 1, x.shape[1:])
    if not is_traced(fit):
        _report(fit)
    return fit._replace(
        components=attached(fit.components, family)._named(columns), _columns=columns
    )


def _as_family(family: Any, x: Any, known: dict[str, Any]) -> Family:
    if isinstance(family, type) and issubclass(family, Distribution):
        return family._family_for(x, **known)
    if not isinstance(family, Family):
        raise TypeError(
            "`family` must be a class of the catalogue, such as families.Normal, or a Family, "
            f"such as a member's `family`, but it is {type(family).__name__}."
        )
    if known:
        raise TypeError(
            f"`mixture` has no option `{next(iter(known))}`, and a Family holds its own known "
            "parameters."
        )
    return family


def _as_start(
    init: Any, family: Family, problem: Problem, components: int, dtype: np.dtype
) -> tuple[tuple[Distribution, Array], Array]:
    """The member in the form that a fit has, its shares, and whether it can be used."""
    member = init.components if isinstance(init, MixtureFit) else init
    if not isinstance(member, Distribution):
        raise TypeError(
            f"`init` must be a batch of members or a MixtureFit, but it is {type(init).__name__}."
        )
    theirs = member._own_family()
    if not same_definition(theirs, family):
        raise TypeError(f"`init` must be from {family}, but is from another, {member.family}.")
    batch = (components, *problem.status.shape)
    if member.batch_shape != batch:
        raise ValueError(
            f"`init` must have batch shape {batch}, an entry for each component, but has "
            f"{member.batch_shape}."
        )
    same = jnp.all(same_values(theirs, family))
    require("init", same, "be from a family with the same known parameters and arrays")
    form: Any = jax.tree.structure(problem.member)
    if form != jax.tree.structure(detached(member)):
        member = family._member._from_natural(family._spread(batch, dtype), member.natural)
    inside = member._valid()
    require("init", inside, "have finite natural parameters", cure="Move it off the boundary.")
    shares = init.weights if isinstance(init, MixtureFit) else np.full(components, 1 / components)
    return (detached(member)._cast(dtype), jnp.asarray(shares, dtype)), same & inside.all()


@jax.jit(static_argnums=(4, 5))
def _result(
    run: Run, pooled: Array, usable: Array, weights: Array, parameters: int, row_shape: Shape
) -> MixtureFit:
    refusal = jnp.where(usable, pooled.max(), Status.INVALID_INPUT)
    exists, count = (refusal == Status.OK) & jnp.isfinite(run.value), weights.sum()
    member, shares, value, history = jax.tree.map(
        lambda leaf: nan_unless(exists, leaf), (run.member, run.shares, run.value, run.history)
    )
    return MixtureFit(
        components=member,
        weights=shares,
        log_likelihood=count * value,
        history=count * history,
        bic=parameters * jnp.log(count) - 2 * count * value,
        steps=run.steps,
        collapsed=run.collapsed,
        status=jnp.where(refusal == Status.OK, run.status, refusal).astype(jnp.int32),
        _row_shape=row_shape,
    )


def _report(fit: MixtureFit) -> None:
    status, steps = Status(int(fit.status)), int(fit.steps)
    precision = "Subtract any offset from `x` and rescale it, or use float64."
    if math.isnan(fit.log_likelihood):
        raise ConvergenceError(
            "The likelihood is not finite at the start: some row of `x` is impossible under every "
            f"component, or overflows. Give an `init` that covers all rows. Or: {precision}"
        )
    messages = {
        Status.MAX_STEPS: (
            f"The mixture did not converge in {steps:,} steps. Pass this fit as `init` to go on, "
            "raise `max_steps` or `tolerance`, or fit fewer components."
        ),
        Status.INFEASIBLE: (
            f"Components {np.flatnonzero(fit.collapsed).tolist()} of the mixture collapsed, onto "
            "too few distinct rows or none, and were held at their last values. The likelihood "
            "and BIC mean little. Fit fewer components, raise `restarts`, or look for outliers, "
            "repeated rows and collinear columns."
        ),
        Status.STALLED: (
            f"The mixture stopped after {steps:,} steps, short of convergence, as rounding made "
            f"the next one lower the likelihood. {precision}"
        ),
    }
    if status != Status.OK:
        warn(messages[status], RuntimeWarning)
