"""`glm_path`: a GLM under the lasso or the elastic net, at one penalty after another."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_numbers, require
from expfam_jax._core.counts import as_count, as_limits
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._core.pytree import Pytree
from expfam_jax._glm import host, inputs
from expfam_jax._glm.fit import finish
from expfam_jax._glm.problem import Problem
from expfam_jax._glm.result import GLMFit


class GLMPath(Pytree):
    """What `glm_path` returns. `path[i]` is the `GLMFit` at `alphas[i]`.

    Attributes:
        alphas: The penalties.
        coefficients: Of shape (alphas, terms).
        intercepts: One for each penalty.
        deviances: Likewise, as are `ok`, `status` and `steps`.
    """

    alphas: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray
    deviances: np.ndarray
    _fits: tuple[GLMFit, ...]

    ok = property(lambda self: np.array([fit.ok for fit in self._fits]))
    status = property(lambda self: np.array([fit.status for fit in self._fits]))
    steps = property(lambda self: np.array([fit.steps for fit in self._fits]))

    def __getitem__(self, index: int) -> GLMFit:
        return self._fits[index]

    def __len__(self) -> int:
        return len(self._fits)


def glm_path(
    family: Any,
    x: Any,
    y: Any,
    *,
    alphas: Any = 100,
    l1_ratio: float = 1.0,
    link: str | None = None,
    predictors: Any = None,
    interactions: Any = (),
    weights: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    exposure: Any = None,
    intercept: bool = True,
    tolerance: float = 1e-5,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool = True,
    **known: Any,
) -> GLMPath:
    """Fit `glm` at many penalties, each from the answer to the last. It cannot be traced.

    `alphas` lists them, or counts them. They then fall in equal ratios, from the least that makes
    every coefficient zero to a thousandth of it, or a hundredth if there are more columns than
    rows. The other arguments are those of `glm`.
    """
    limits, l1_ratio = as_limits(tolerance, max_steps), inputs.read_ratio(l1_ratio)
    cure = "For a ridge, call `glm`."
    require("l1_ratio", np.bool_(l1_ratio > 0), "be above 0", np.float64(l1_ratio), cure)
    problem = Problem(
        family, x, y, known, link=link, interactions=interactions, weights=weights,
        weight_kind=weight_kind, offset=offset, exposure=exposure, intercept=intercept, throw=throw,
        predictors=predictors,
    )  # fmt: skip
    problem.require_host("`glm_path`", alphas)
    if problem.fits_count:
        raise TypeError("A path needs the negative binomial's `total_count`. Take it from a `glm`.")
    lasso = host.lasso_of(problem, l1_ratio)
    if np.ndim(alphas):
        alphas = np.array(as_numbers("alphas", alphas), float)
        if alphas.ndim > 1 or not alphas.size:
            raise ValueError(f"`alphas` must be a count or a list, but has shape {alphas.shape}.")
        require("alphas", (alphas > 0) & (alphas < np.inf), "be positive and finite", alphas)
    else:
        rows, columns = problem.predictors.values.shape
        falling = np.geomspace(1, 1e-3 if rows > columns else 1e-2, as_count("alphas", alphas))
        y = np.asarray(problem.cases.y)
        if np.all(y == y[0]) and problem.cases.offset is None and problem.intercept:
            raise ValueError("`y` is constant, so every penalty gives the same fit.")
        alphas = lasso.greatest_alpha(limits) * falling
    order = np.argsort(-alphas, kind="stable")
    with reporting(progress) as on_step:
        found = [finish(problem, each) for each in lasso.path(alphas[order], limits, on_step)]
    fits = tuple(found[i] for i in np.argsort(order))
    figures = [(fit.coefficients, fit.intercept, fit.deviance) for fit in fits]
    coefficients, intercepts, deviances = map(np.array, zip(*figures, strict=True))
    return GLMPath(alphas, coefficients, intercepts, deviances, fits)
