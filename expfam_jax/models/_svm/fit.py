"""The support vector classifier: one two-class machine for each pair of classes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, require, require_weights
from expfam_jax._core.devices import in_threads
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import (
    require_same_rows,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.rounding import fits_as_given
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._shared.checks import (
    encode,
    require_concrete,
    require_positive,
)
from expfam_jax.models._shared.supported import Classifier
from expfam_jax.models._svm.pairs import Pairs
from expfam_jax.models._svm.smo import Dual, solve_dual


class SVMFit(Classifier):
    """A fitted support vector classifier.

    The pairs of classes run (0, 1), (0, 2), ..., (1, 2), ... As in scikit-learn, a positive score
    favours a pair's first class, but the second if there are only two classes. The class that wins
    the most pairs is predicted.

    Attributes:
        kernel: The kernel.
        classes: The labels, sorted.
        support: The rows of the training points that are support vectors, class by class.
        support_vectors: Those points.
        coefficients: yα, of shape (support vectors, pairs).
        intercept: Each pair's bias.
        duality_gap: Each pair's primal objective less its dual, which bounds the error of both.
        steps: Each pair's number of SMO steps.
        status: `Status.OK` if every pair converged, else `MAX_STEPS` or `STALLED`.
    """

    duality_gap: Any
    steps: Any
    status: Any

    def _winners(self, sums: Any) -> Any:
        return self._votes(sums).argmax(axis=1)

    def _votes(self, scores: Any) -> Any:
        first_wins = scores < 0 if len(self.classes) == 2 else scores > 0
        first, second = np.eye(len(self.classes), dtype=np.int32)[self._pairs()]
        return first_wins @ first + ~first_wins @ second

    def _pairs(self) -> np.ndarray:
        return np.array(np.triu_indices(len(self.classes), 1))


@fits_as_given
def svm(
    k: Callable[[Array, Array], Any],
    x: Any,
    y: Any,
    *,
    C: float = 1.0,
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | str | None = None,
    tol: float = 1e-3,
    max_steps: int | None = None,
    cache_size: float = 200,
    progress: ProgressOption = False,
    throw: bool | None = None,
) -> SVMFit:
    """Fit a soft-margin support vector classifier with a bias, one against one.

    It warns, and `ok` is False, if a pair of classes did not converge. The fit cannot be traced,
    but the result's methods can.

    Args:
        k: A kernel, or a symmetric function of two points.
        x: Points, of shape (n, d) or (n,).
        y: Their labels, as whole numbers.
        C: The cost of a unit of hinge loss.
        sample_weight: A factor on `C` for each point. Zero leaves the point out.
        class_weight: A factor on `C` by label, 1 for those not named; or "balanced", for factors
            inverse to the classes' total weights.
        tol: The largest violation of the optimality conditions, in units of the margin.
        max_steps: The limit on SMO steps for each pair; by default a million, or 200 a point if
            that is more.
        cache_size: The largest Gram matrix to store, in MiB. A larger one is never formed.
        progress: Report each step on stderr, or to a function of the step's number and error.
        throw: True makes every failure an error. With False none is, and none warns.

    Raises:
        ValueError: An argument is outside its domain, fewer than two classes have any weight, or
            the kernel is not finite on the points.
    """
    require_concrete("svm", k, x, y, C, sample_weight, tol)
    require_same_rows(x=x, y=y, sample_weight=sample_weight)
    kernel, points, _ = prepare(k, x)
    classes, codes = encode(y, len(points))
    factors = _class_factors(class_weight, classes, codes, sample_weight)
    cost = costs(C, sample_weight, factors[codes], points.dtype)
    model = fit_svm(
        kernel, np.asarray(points), classes, codes, cost, tol, max_steps, cache_size, progress
    )
    return model._concluded(x, svm_failure(model, "max_steps"), throw)


def _class_factors(
    class_weight: Any, classes: np.ndarray, codes: np.ndarray, sample_weight: Any
) -> np.ndarray:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return balanced(codes, sample_weight)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'`class_weight` must be a dict by label, "balanced" or None, not {class_weight!r}.'
        )
    labels = classes.tolist()
    if unknown := [label for label in class_weight if label not in labels]:
        raise ValueError(f"`class_weight` names {unknown}, but the classes of `y` are {labels}.")
    return np.array([class_weight.get(label, 1) for label in labels], np.float64)


def balanced(codes: np.ndarray, sample_weight: Any) -> np.ndarray:
    """The factors that give the classes equal totals, with weights counted as repeated rows."""
    weights = None
    if sample_weight is not None:
        weights = np.asarray(as_numbers("sample_weight", sample_weight), np.float64)
        require_weights("sample_weight", weights, len(codes))
    totals = np.bincount(codes, weights)
    return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf))


def costs(C: Any, sample_weight: Any, factors: np.ndarray, dtype: Any) -> np.ndarray:
    """Each point's bound on α."""
    require_positive("C", C)
    if not np.all(np.isfinite(factors) & (factors >= 0)):
        raise ValueError(f"`class_weight` must be finite and not negative: {np.unique(factors)}.")
    cost = float(C) * factors
    if sample_weight is not None:
        weights = as_numbers("sample_weight", sample_weight)
        require_weights("sample_weight", weights, len(cost))
        cost = cost * np.asarray(weights)
    least = float(np.finfo(dtype).tiny / np.finfo(dtype).eps)
    within = (cost.max() == 0) | (least < cost.max() < 1 / least)
    require("C", within, f"suit {np.dtype(dtype)} when weighted", cost.max(), "Rescale it.")
    # XLA would flush such a bound to zero; the point's α could not have mattered.
    return np.where(cost < np.finfo(dtype).tiny, 0, cost)


def fit_svm(
    kernel: Kernel,
    x: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    cost: np.ndarray,
    tol: float,
    max_steps: int | None,
    cache_size: float,
    progress: ProgressOption,
) -> SVMFit:
    """`svm` for checked data, with NumPy arrays in the result and no warning."""
    require_positive("tol", tol)
    require_positive("cache_size", cache_size)
    max_steps = max(10**6, 200 * len(x)) if max_steps is None else max_steps
    require_positive("max_steps", max_steps, whole=True)
    order = np.argsort(codes, kind="stable")
    order = order[cost[order] > 0]
    x, codes, cost = x[order], codes[order], cost[order]
    if len(np.unique(codes)) < 2:
        raise ValueError(
            "At most one class has any weight. Give points of at least two classes a positive "
            "`sample_weight` and `class_weight`."
        )
    pairs = len(classes) * (len(classes) - 1) // 2
    with Progress("SVM", progress) as line:
        problems = Pairs(kernel, x, np.bincount(codes, minlength=len(classes)), cache_size)

        def solve(pair: int) -> tuple[np.ndarray, Dual]:
            rows, y, gram, diagonal = problems.problem(*problems.spans[pair])
            y = -y if pairs == 1 else y
            if gram is None:  # a class without weight loses outright
                dual = Dual(np.zeros(len(y)), y[0] if len(y) else 0.0, 0.0, 0, Status.OK)
            else:
                tell = functools.partial(line.step, note=f"pair {pair + 1} of {pairs}")
                dual = solve_dual(gram, y, cost[rows], diagonal, float(tol), max_steps, tell)
            return rows[dual.beta != 0], dual._replace(beta=dual.beta[dual.beta != 0])

        # With a stored matrix each pair is quick, and SMO keeps only one core busy.
        together = problems.shared is not None and pairs > 2 and progress is False
        solved = list((in_threads if together else map)(solve, range(pairs)))

    used = np.zeros(len(x), bool)
    used[np.concatenate([rows for rows, _ in solved])] = True
    used[0] |= not used.any()  # with a huge `tol` nothing moves, and a model needs a point
    shape = int(used.sum()), pairs
    require_room("The SVM's coefficients", shape, x.dtype, "Use fewer classes.", 2)
    coefficients, position = np.zeros(shape, x.dtype), np.cumsum(used) - 1
    for pair, (rows, dual) in enumerate(solved):
        coefficients[position[rows], pair] = dual.beta
    _, bias, gap, steps, status = zip(*(dual for _, dual in solved), strict=True)
    return SVMFit(
        kernel=kernel,
        classes=classes,
        support=order[used].astype(np.int32),
        support_vectors=x[used],
        coefficients=coefficients,
        intercept=np.array(bias, x.dtype),
        duality_gap=np.array(gap, x.dtype),
        steps=np.array(steps, np.int32),
        status=np.int32(max(status)),
    )


def svm_failure(model: Any, limit_name: str) -> str:
    if model.status == Status.MAX_STEPS:
        cause = f"in {model.steps.max():,} steps. Standardise the features, lower `C`"
        return f"The SVM did not converge {cause} or raise `{limit_name}`."
    dtype = model.support_vectors.dtype
    wider = "use float64, " if dtype == np.float32 else ""
    return (
        f"The SVM did not converge: rounding in {dtype} moves its scores by more than `tol`. "
        f"Standardise the features, {wider}lower `C` or raise `tol`."
    )
