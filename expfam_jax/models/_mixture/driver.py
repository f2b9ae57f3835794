"""The checks before EM, and the verdict after it, for mixtures and hidden Markov models."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_counts, as_float, is_traced, require, require_weights
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless
from expfam_jax._core.labels import columns_of, common_labels, require_same_rows
from expfam_jax._core.outcome import FAILURES, error_of, fail
from expfam_jax._core.padding import PASSES, padded, size_for
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.pytree import Pytree
from expfam_jax.families import Distribution, Family
from expfam_jax.families._base import require_key, same_definition, same_values
from expfam_jax.families._fitting import finish, require_rows
from expfam_jax.models._mixture.em import Latent, Plan, Run, best_run, prepare
from expfam_jax.models._mixture.passes import attached, detached
from expfam_jax.models._mixture.start import Sample
from expfam_jax.models._shared.checks import repeat_in_float64

_RESTARTS = 4
_TOLERANCE = {"float32": 1e-7, "float64": 1e-10}


class Job:
    """The checked data of one call to the function `name`."""

    def __init__(
        self,
        name: str,
        family: Any,
        x: Any,
        weights: Any,
        components: Any,
        init: Any,
        known: Any,
        throw: bool | None,
    ) -> None:
        require_same_rows(x=x, weights=weights)
        self.name, self.parts = name, "components" if name == "mixture" else "states"
        self.throw = throw
        self.init = getattr(init, "components", init) if isinstance(init, Pytree) else init
        started = getattr(init, "_columns", None) or getattr(self.init, "_labels", None)
        self.columns = common_labels(("x", columns_of(x)), ("init", started))
        self.family = family = _as_family(name, family, x, known)
        self.components = as_count(self.parts, components, 1)
        self.dtype = family._dtype(x, weights)
        x = family._as_rows(x, self.dtype, to_pad=True)
        if self.components > len(x):
            raise ValueError(f"`{self.parts}` is {components}, but `x` has only {len(x)} rows.")
        if weights is None:
            weights = np.ones(len(x), self.dtype)
        else:
            weights = as_counts("weights", weights, self.dtype, len(x))
            require_weights("weights", weights, len(x))
        size = size_for(x, family, weights, width=self.components * PASSES)
        self.weights, self.shape = padded(weights, size, 0), x.shape
        given = padded(x, size), self.weights, Sample.of(x.shape, self.components, self.dtype)
        self.problem, supported = prepare(family, *given, self.components)
        require_rows(x, supported)
        try:
            finish(family, attached(self.problem.member, family), self.problem.status)
        except FAILURES as error:
            fail(error, throw)  # or go on as under a transform, to a result of NaN

    def run(
        self,
        latent: type[Latent],
        shares: Any,
        parameters: Any,
        key: Any,
        restarts: Any,
        tolerance: Any,
        max_steps: Any,
        progress: ProgressOption,
        usable: Any = (),
    ) -> dict[str, Any]:
        """The fields of the result. `shares` go with `init`, and have so many `parameters`.

        `usable` holds the outcomes of checks on values that may be traced.
        """
        family, problem, dtype = self.family, self.problem, self.dtype
        max_steps = as_count("max_steps", max_steps, 1)
        tolerance = _TOLERANCE[dtype.name] if tolerance is None else tolerance
        limit = as_float("tolerance", tolerance, dtype)
        if limit.ndim:
            raise ValueError(f"`tolerance` must be one number, but has shape {limit.shape}.")
        if not is_traced(limit):
            must = "be finite and at least 0"
            require("tolerance", np.bool_(0 <= float(limit) < np.inf), must, limit)
        origin, usable = key, [*usable]
        if self.init is None:
            require_key(key)
            restarts = as_count("restarts", _RESTARTS if restarts is None else restarts, 1)
        elif restarts not in (None, 1):
            raise ValueError("`init` is the one start, so there can be no `restarts`. Drop either.")
        else:
            origin, valid = self._start(shares)
            restarts, usable = None, usable + valid
        with Progress(self.name, progress) as line:
            report = line.step if progress and not is_traced(problem, origin, limit) else None
            plan = Plan(latent, self.components, max_steps)
            run = best_run(plan, family, problem, limit, origin, restarts, report)
        parameters += self.components * family._size * problem.status.size
        found = _result(run, problem.status, usable, limit, self.weights, parameters)
        if not is_traced(found):
            self._report(found)
        components = attached(found["components"], family)._named(self.columns)
        return found | {
            "components": components,
            "_row_shape": self.shape[1:],
            "_columns": self.columns,
        }

    def _start(self, shares: Any) -> tuple[Any, list[Array]]:
        """The member of `init` with its shares, and the outcomes of its checks."""
        member, family = self.init, self.family
        if not isinstance(member, Distribution):
            raise TypeError(
                "`init` must be a batch of members or an earlier fit, but it is "
                f"{type(member).__name__}."
            )
        theirs = member._own_family()
        if not same_definition(theirs, family):
            raise TypeError(f"`init` must be from {family}, but is from another, {member.family}.")
        batch = (self.components, *self.problem.status.shape)
        if member.batch_shape != batch:
            raise ValueError(
                f"`init` must have batch shape {batch}, an entry for each {self.parts[:-1]}, but "
                f"has {member.batch_shape}."
            )
        origin, same, inside = _as_start(family, member, self.problem.member, self.dtype, shares)
        require("init", same, "be from a family with the same known parameters and arrays")
        require("init", inside, "have finite natural parameters", cure="Move it off the boundary.")
        return origin, [same, inside]

    def _report(self, found: dict[str, Any]) -> None:
        status, steps, parts = Status(int(found["status"])), int(found["steps"]), self.parts
        model = self.name.replace("hmm", "hidden Markov model")
        precision = "Subtract any offset from `x` and rescale it, or use float64."
        if status == Status.STALLED:
            repeat_in_float64(self.dtype, f"Rounding spoils a step of the {model}")
        if math.isnan(found["log_likelihood"]):
            message = (
                "The likelihood is not finite at the start: some row of `x` is impossible under "
                f"every {parts[:-1]}, or overflows. Give an `init` that covers all rows. Or: "
                f"{precision}"
            )
            fail(ConvergenceError(message), self.throw)
            return
        messages = {
            Status.MAX_STEPS: (
                f"The {model} did not converge in {steps:,} steps. Pass this fit as `init` to go "
                f"on, raise `max_steps` or `tolerance`, or fit fewer {parts}."
            ),
            Status.INFEASIBLE: (
                f"{parts.title()} {np.flatnonzero(found['collapsed']).tolist()} of the {model} "
                "collapsed, onto too few distinct rows or none, and were held at their last "
                f"values. The likelihood and BIC mean little. Fit fewer {parts}, raise "
                "`restarts`, or look for outliers, repeated rows and collinear columns."
            ),
            Status.STALLED: (
                f"The {model} stopped after {steps:,} steps, short of convergence, as rounding "
                f"made the next one lower the likelihood. {precision}"
            ),
        }
        if status != Status.OK:
            fail(error_of(status, steps, messages[status]), self.throw, usable=True)


def _as_family(name: str, family: Any, x: Any, known: dict[str, Any]) -> Family:
    if isinstance(family, type) and issubclass(family, Distribution):
        return family._family_for(x, **known)
    if not isinstance(family, Family):
        raise TypeError(
            "`family` must be a class of the catalogue, such as families.Normal, or a Family, "
            f"such as a member's `family`, but it is {type(family).__name__}."
        )
    if known:
        raise TypeError(
            f"`{name}` has no option `{next(iter(known))}`, and a Family holds its own known "
            "parameters."
        )
    return family


@compiled(static_argnums=3)
def _as_start(
    family: Family, member: Distribution, like: Distribution, dtype: np.dtype, shares: Any
) -> Any:
    """In the form that a fit has; whether it is of that family; and where it is in the domain."""
    same = jnp.all(same_values(member._own_family(), family))
    form: Any = jax.tree.structure(like)
    if form != jax.tree.structure(detached(member)):
        member = family._member._from_natural(
            family._spread(member.batch_shape, dtype), member.natural
        )
    shares = jax.tree.map(lambda a: jnp.asarray(a, dtype), shares)
    return (detached(member)._cast(dtype), shares), same, member._valid()


@compiled
def _result(
    run: Run, pooled: Array, checks: list[Array], tolerance: Array, weights: Array, parameters: Any
) -> Any:
    usable = jnp.stack([tolerance >= 0, *map(jnp.all, checks)]).all()
    refusal = jnp.where(usable, pooled.max(), Status.INVALID_INPUT)
    exists, count = (refusal == Status.OK) & jnp.isfinite(run.value), weights.sum()
    member, shares, value, history = jax.tree.map(
        lambda leaf: nan_unless(exists, leaf), (run.member, run.shares, run.value, run.history)
    )
    return {
        "components": member,
        "shares": shares,
        "log_likelihood": count * value,
        "history": count * history,
        "bic": jnp.asarray(parameters, count.dtype) * jnp.log(count) - 2 * count * value,
        "steps": run.steps,
        "collapsed": run.collapsed,
        "status": jnp.where(refusal == Status.OK, run.status, refusal).astype(jnp.int32),
    }
