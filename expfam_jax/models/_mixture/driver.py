"""The checks before EM, and the verdict after it, for mixtures and hidden Markov models."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_counts,
    as_float,
    as_numbers,
    is_traced,
    require,
    require_weights,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.labels import columns_of, common_labels, require_same_rows
from expfam_jax._core.outcome import FAILURES, error_of, fail
from expfam_jax._core.padding import PASSES, padded, size_for
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.pytree import Pytree
from expfam_jax.families import (
    Categorical,
    Distribution,
    Family,
    MultivariateNormal,
    Summary,
)
from expfam_jax.families._base import require_key, same_definition, same_values
from expfam_jax.families._fitting import finish, require_rows
from expfam_jax.models._mixture import data
from expfam_jax.models._mixture.em import Latent, Plan, Problem, Run, best_run, prepare, unpenalized
from expfam_jax.models._mixture.parts import (
    attached,
    detached,
    each_part,
    joined,
)
from expfam_jax.models._mixture.passes import Rows
from expfam_jax.models._mixture.prior import (
    Prior,
    as_prior,
    default_share,
    prior_of_rows,
    weak_prior,
)
from expfam_jax.models._mixture.start import Sample
from expfam_jax.models._mixture.zeros import CHANCES, as_logits, pinned, ruled_out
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
        missing: Any,
        prior: Any,
        require_layout: Callable[[Family, tuple[int, ...]], None] | None = None,
    ) -> None:
        require_same_rows(x=x, weights=weights)
        self.name, self.parts = name, "components" if name == "mixture" else "states"
        self.throw, self.missing, self.prior = throw, data.as_missing(missing), as_prior(prior)
        self.init = getattr(init, "components", init) if isinstance(init, Pytree) else init
        self.continues = self.init is not init
        started = getattr(init, "_columns", None) or getattr(self.init, "_labels", None)
        imagined = getattr(prior, "_labels", None)
        self.columns = common_labels(("x", columns_of(x)), ("init", started), ("prior", imagined))
        self.components = as_count(self.parts, components, 1)
        rows = self._read(family, x, weights, dict(known), require_layout)
        family, x = self.family, rows.x
        if self.components > len(x):
            raise ValueError(f"`{self.parts}` is {components}, but `x` has only {len(x)} rows.")
        size = size_for(x, family, rows[1:], width=self.components * PASSES)
        self.weights, self.shape = padded(rows.weights, size, 0), x.shape
        rows = jax.tree.map(lambda a: padded(a, size), rows._replace(weights=self.weights))
        sample = Sample.of(x.shape, self.components, self.dtype)
        self.problem, supported, self.collinear = prepare(family, rows, sample, self.components)
        require_rows(x, supported)
        status = self.problem.status
        if self.prior is not None and (
            self.prior != "auto" or is_traced(status) or np.asarray(status).any()
        ):
            self._add_prior()
        try:
            finish(family, attached(self.problem.member, family), self.problem.status)
        except FAILURES as error:
            fail(error, throw)  # or go on as under a transform, to a result of NaN

    def _read(self, family: Any, x: Any, weights: Any, known: Any, require_layout: Any) -> Rows:
        """Settle the family, and give the rows along one axis. One not observed has no weight."""
        table, (x, seen) = x, data.as_seen(x, self.missing)
        if family is Categorical and isinstance(self.init, Categorical):
            known.setdefault("num_classes", self.init._classes)  # some may never occur
        family, total_count, self.by_row = data.with_one_trial(self.name, family, x, known)
        self.family, self.dtype, self.checks = family, family._dtype(x, weights), []
        shape = as_numbers("x", x).shape
        if require_layout is not None:
            require_layout(family, shape)
        if weights is None or not shape:
            weights = np.ones(shape[:1], self.dtype)
        else:
            weights = as_counts("weights", weights, self.dtype, shape[0])
            require_weights("weights", weights, shape[0])
        trials = None
        if self.by_row:
            require_same_rows(x=table, total_count=total_count)
            trials = data.as_trials(family._member, total_count, x, seen, self.dtype)
        self.has_gaps = seen is not None
        if seen is not None and shape:
            family._event_ndim(shape[1:])
            whole = data.require_whole(family, seen, shape[1:])
            typical, covered = data.filled(family, x, seen, weights)
            x, self.checks = x if self.by_row else typical, [whole, covered]
            marks = seen.reshape(len(seen), -1)
            weights = (weights if is_traced(weights) else np.asarray(weights)) * marks.any(axis=1)
            if marks.shape[1] == 1 or (not is_traced(seen) and (marks == marks[:, :1]).all()):
                seen = None
        return Rows(family._as_rows(x, self.dtype, to_pad=True), weights, seen, trials)

    def _add_prior(self) -> None:
        """It also gives a point of reference where the data alone do not."""
        family, problem, given = self.family, self.problem, self.prior
        widens = not (has_x64() or is_transforming())
        share = given if isinstance(given, float) else default_share(family, self.dtype, widens)
        prior, status = _weak(family, problem, np.asarray(share, self.dtype), share is not given)
        problem = problem._replace(pooled=prior.summary, member=prior.member, status=status)
        if isinstance(given, Summary):
            prior = self._prior_of_rows(given, problem)
        self.problem = problem._replace(prior=prior)

    def _prior_of_rows(self, given: Summary, problem: Problem) -> Prior:
        if not same_definition(given.family, self.family):
            raise TypeError(f"`prior` must be from {self.family}, but is from {given.family}.")
        if (row := given._variety.example.shape) != self.shape[1:]:
            raise ValueError(
                f"`prior` must summarise rows of shape {self.shape[1:]}, as in `x`, not {row}."
            )
        if problem.rows.seen is not None:
            raise ValueError(
                "A Summary cannot be the `prior` of rows that are partly missing. Give a number."
            )
        prior, same, solved = prior_of_rows(self.family, given._replace(_labels=None), self.weights)
        same = same if not self.by_row else np.True_
        require("prior", same, "be from a family with the same known parameters and arrays")
        cure = "Summarise rows that differ in every column, with weights above zero."
        require("prior", solved, "summarise rows that some member fits best", cure=cure)
        self.checks += [same, solved]
        return prior  # type: ignore[no-any-return]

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
        family, dtype = self.family, self.dtype
        max_steps = as_count("max_steps", max_steps, 1)
        tolerance = _TOLERANCE[dtype.name] if tolerance is None else tolerance
        limit = as_float("tolerance", tolerance, dtype)
        if limit.ndim:
            raise ValueError(f"`tolerance` must be one number, but has shape {limit.shape}.")
        if not is_traced(limit):
            must = "be finite and at least 0"
            require("tolerance", np.bool_(0 <= float(limit) < np.inf), must, limit)
        origin, usable = key, [*usable, *self.checks]
        if self.init is None:
            require_key(key)
            restarts = as_count("restarts", _RESTARTS if restarts is None else restarts, 1)
        elif restarts not in (None, 1):
            raise ValueError("`init` is the one start, so there can be no `restarts`. Drop either.")
        else:
            origin, valid = self._start(shares)
            restarts, usable = None, usable + valid
        traced = is_traced(self.problem, origin, limit)
        plan = Plan(latent, self.components, max_steps)
        with Progress(self.name, progress) as line:
            report = line.step if progress and not traced else None
            run = self._best(
                lambda p: best_run(plan, family, p, limit, origin, restarts, report), traced
            )
        problem = self.problem
        plain = None if problem.prior is None else unpenalized(plan, family, problem, run)
        parameters += self.components * family._size * problem.status.size
        if not self.continues:
            parameters -= sum(mask.sum() for mask in problem.zeros or () if mask is not None)
        found = _result(run, plain, problem.status, usable, limit, self.weights, parameters)
        if not is_traced(found):
            self._report(found)
        components = attached(found["components"], family)._named(self.columns)
        return found | {
            "components": components,
            "_row_shape": self.shape[1:],
            "_columns": self.columns,
            "_missing": self.missing,
            "_by_row": self.by_row,
        }

    def _best(self, search: Callable[[Problem], Run], traced: bool) -> Run:
        """An eager fit first tries without the default prior, which is quicker to compile."""
        if self.prior is None:
            return search(self.problem)
        parts = (part for (part,) in each_part(self.family) if part._member is MultivariateNormal)
        widest = max((math.prod(part._event_shape) for part in parts), default=0)
        singular = not traced and (self.collinear or self.shape[0] <= self.components * widest)
        if self.problem.prior is None and not (traced or singular):
            run, singular = search(self.problem), widest > 0
            if int(run.status) not in (Status.INFEASIBLE, *[Status.STALLED] * singular):
                return run
        cause = "A covariance that rests on the prior cannot be factored"
        if singular:
            repeat_in_float64(self.dtype, cause)
        if self.problem.prior is None:
            self._add_prior()
        run = search(self.problem)
        if widest and not is_traced(run) and np.any(np.asarray([run.resting, run.collapsed])):
            repeat_in_float64(self.dtype, cause)
        return run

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
        if self.by_row:
            member = member._replace(total_count=np.ones(batch, self.dtype))
        zeros = ruled_out(family, member)
        if zeros is not None and self.prior not in (None, "auto"):
            if not is_traced(zeros):
                raise ValueError(
                    "`init` has chances of zero, which `prior` would move off zero. Drop either."
                )
            zeros = None
        self.problem = self.problem._replace(zeros=zeros)
        like = self.problem.member
        origin, same, inside = _as_start(family, member, like, self.dtype, shares, zeros)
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
                "`restarts` or `prior`, or look for outliers, repeated rows and collinear columns."
            ),
            Status.STALLED: (
                f"The {model} stopped after {steps:,} steps, short of convergence, as rounding "
                f"made the next one lower the likelihood. {precision}"
            ),
        }
        if status != Status.OK:
            fail(error_of(status, steps, messages[status]), self.throw, usable=True)


@compiled(static_argnums=3)
def _weak(family: Family, problem: Problem, share: Array, rescues: bool) -> tuple[Prior, Array]:
    prior, status = weak_prior(family, problem.pooled, problem.rows.x[0, 0], share, rescues)
    return prior, jnp.where(problem.status == Status.INVALID_INPUT, problem.status, status)


@compiled(static_argnums=3)
def _as_start(
    family: Family,
    member: Distribution,
    like: Distribution,
    dtype: np.dtype,
    shares: Any,
    zeros: Any,
) -> Any:
    """In the form that a fit has; whether it is of that family; and where it is in the domain."""
    same, given = jnp.all(same_values(member._own_family(), family)), member
    parts = []
    for part, own, usual in each_part(family, as_logits(family, member), like):
        form: Any = jax.tree.structure(usual)
        if form != jax.tree.structure(detached(own)):
            own = own._replace(_labels=None)
            if part._member not in CHANCES:
                spread = part._spread(own.batch_shape, dtype)
                own = part._member._from_natural(spread, own.natural)
        parts.append(own)
    member = joined(family, like, parts)
    member = member if zeros is None else pinned(family, member._cast(dtype), given, zeros)
    shares = jax.tree.map(lambda a: jnp.asarray(a, dtype), shares)
    return (detached(member)._cast(dtype), shares), same, member._valid()


@compiled
def _result(
    run: Run,
    plain: Any,
    pooled: Array,
    checks: list[Array],
    tolerance: Array,
    weights: Array,
    parameters: Any,
) -> Any:
    """`plain` is what `unpenalized` gives, if there is a prior."""
    value, on_prior = (run.value, jnp.zeros_like(run.collapsed)) if plain is None else plain
    usable = jnp.stack([tolerance >= 0, *map(jnp.all, checks)]).all()
    refusal = jnp.where(usable, pooled.max(), Status.INVALID_INPUT)
    exists, count = (refusal == Status.OK) & jnp.isfinite(run.value), weights.sum()
    member, shares, value, history = jax.tree.map(
        lambda leaf: nan_unless(exists, leaf), (run.member, run.shares, value, run.history)
    )
    return {
        "components": member,
        "shares": shares,
        "log_likelihood": count * value,
        "history": count * history,
        "bic": jnp.asarray(parameters, count.dtype) * jnp.log(count) - 2 * count * value,
        "steps": run.steps,
        "collapsed": run.collapsed,
        "on_prior": on_prior,
        "status": jnp.where(refusal == Status.OK, run.status, refusal).astype(jnp.int32),
    }
