"""Mixtures of any family."""

from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.progress import ProgressOption
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.families import Distribution, Family, Summary
from expfam_jax.models._mixture.driver import Job
from expfam_jax.models._mixture.em import Latent
from expfam_jax.models._mixture.result import MixtureFit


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
    prior: str | float | Summary | None = "auto",
    missing: str = "raise",
    tolerance: float | None = None,
    max_steps: int = 1000,
    progress: ProgressOption = False,
    throw: bool | None = None,
    **known: Any,
) -> MixtureFit:
    """Fit a mixture by expectation–maximisation, under which its objective never falls.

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
            components that collapse or rest on the prior is returned.
        init: The one start: a member with a batch entry for each component, which get equal
            shares, or an earlier fit. Chances of zero stay zero.
        prior: "auto" gives a weak conjugate prior to those components whose likelihood has no
            maximum, and None gives none. A number is that prior's strength, for all components: a
            normal's variances grow by this share of their columns'. A `Summary` holds imagined
            rows, which each component is fitted to beside its own.
        missing: "omit" reads NaN as an entry that was not observed, and "raise" refuses it.
        tolerance: Stop when a step adds no more than this to the mean log-likelihood of a row.
            By default 1e-10, or 1e-7 in float32. Where rounding could hide such a gain, it is
            the last third of the steps that must add no more.
        max_steps: The limit on the steps of each run.
        progress: Report an eager fit on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.
        **known: What the class's `fit` takes, such as `parts` or `total_count`. The latter may
            have an axis for the rows, and for a multinomial it defaults to each row's sum.

    Raises:
        ValueError: An argument is outside its domain, or a row outside the support.
        InfeasibleError: Not even one member can be fitted, as when a column is constant and
            `prior` is None.
        ConvergenceError: The likelihood is not finite at the start.
    """
    job = Job("mixture", family, x, weights, components, init, known, throw, missing, prior)
    k = job.components
    shares = init.weights if isinstance(init, MixtureFit) else np.full(k, 1 / k)
    found = job.run(Latent, shares, k - 1, key, restarts, tolerance, max_steps, progress)
    return MixtureFit(weights=found.pop("shares"), **found)
