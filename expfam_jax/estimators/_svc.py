"""`models.svm` as a scikit-learn classifier."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from expfam_jax._core.errors import warn
from expfam_jax.estimators._base import KernelClassifier, as_table, precision_of, sample_weights
from expfam_jax.kernels import Linear
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._shared.checks import require_choice, require_positive
from expfam_jax.models._svm.fit import SVMFit, balanced, costs, fit_svm, svm_failure


def _has_probabilities(svc: "SVC") -> bool:
    return not isinstance(svc.probability, str) and bool(svc.probability)


def _folds(codes: np.ndarray, weights: np.ndarray | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Up to five, of which each trains on every class. So a class's only row is never held out."""
    used = np.ones(len(codes), bool) if weights is None else weights > 0
    counts, fold = np.bincount(codes, used), np.zeros(len(codes), int)
    if (splits := int(min(5, counts.max()))) > 1:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a small class
            parts = list(StratifiedKFold(splits).split(codes[used], codes[used]))
        for i, (_, test) in enumerate(parts):
            fold[np.flatnonzero(used)[test]] = i
    kept = counts[codes] <= 1
    return [(np.flatnonzero((fold != i) | kept), np.flatnonzero(fold == i)) for i in range(splits)]


class SVC(KernelClassifier):
    """A support vector classifier, with the arguments and attributes of `sklearn.svm.SVC`.

    Args:
        kernel: A kernel, a function of two points, or a name that goes with `degree`, `gamma`
            and `coef0`.
        cache_size: The largest Gram matrix to store, in MiB. A larger one is never formed.
        max_iter: The limit on SMO steps for each pair of classes. -1 is `models.svm`'s default,
            which is finite.
        shrinking: Without effect; the working sets do its job.
        probability: Also fit `CalibratedClassifierCV(..., ensemble=False)`, for `predict_proba`.
        random_state: Without effect; the fit is deterministic.

    Attributes:
        duality_gap_: For each pair of classes, the primal objective less the dual.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit, with a `ConvergenceWarning` if a pair of classes did not converge."""
        self._check_shape()
        limit = None if self.max_iter == -1 else self.max_iter
        if limit is not None:
            require_positive("max_iter", limit, whole=True)
        x, codes = self._labelled_input(X, y, sample_weight)
        weights, labels = sample_weights(sample_weight, x), self.classes_[codes]
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            self.class_weight_ = balanced(codes, weights)
        else:
            self.class_weight_ = compute_class_weight(
                self.class_weight, classes=self.classes_, y=labels
            )
        cost = costs(self.C, weights, self.class_weight_[codes], x.dtype)
        count = len(self.classes_)
        with precision_of(x):
            kernel = self._resolve_kernel(x)
            options = self.tol, limit, self.cache_size, bool(self.verbose)
            model = fit_svm(prepare(kernel, x)[0], x, np.arange(count), codes, cost, *options)
        self._keep(model, kernel)

        own = codes[model.support]
        self.support_, self.support_vectors_ = model.support, model.support_vectors
        self.n_support_ = np.bincount(own, minlength=count).astype(np.int32)
        # LIBSVM's layout: a support vector's column runs over the classes other than its own.
        self.dual_coef_ = np.zeros((count - 1, len(own)), x.dtype)
        for column, a, b in zip(model.coefficients.T, *model._pairs(), strict=True):
            self.dual_coef_[b - 1, own == a] = column[own == a]
            self.dual_coef_[a, own == b] = column[own == b]
        self.intercept_, self.duality_gap_ = model.intercept, model.duality_gap
        self.n_iter_, self.fit_status_, self.shape_fit_ = model.steps, int(not model.ok), x.shape
        if not model.ok:
            warn(svm_failure(model, "max_iter"), ConvergenceWarning)
        if _has_probabilities(self):
            plain = clone(self).set_params(probability=False)
            platt = CalibratedClassifierCV(plain, cv=_folds(codes, weights), ensemble=False)
            with config_context(enable_metadata_routing=False):  # the weights have arrived
                self._calibrated = platt.fit(as_table(X), labels, weights)
        return self

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """With `probability=True`, each class's probability by Platt's scaling."""
        check_is_fitted(self, "_calibrated")
        return self._calibrated.predict_proba(as_table(X))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    @property
    def coef_(self) -> np.ndarray:
        """With a linear kernel, each pair's weights on the features."""
        if not isinstance(self._model.kernel, Linear):
            raise AttributeError("`coef_` exists only with a linear kernel.")
        return self._model.coefficients.T @ self.support_vectors_

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores: (n,) for two classes, else (n, pairs) for "ovo" or (n, classes) for "ovr"."""
        self._check_shape()
        scores = self._apply(SVMFit._scores, X)
        if len(self.classes_) == 2 or self.decision_function_shape == "ovo":
            return scores
        # A class's votes, plus its summed scores squeezed into ±1/3, which only break ties.
        first, second = np.eye(len(self.classes_), dtype=scores.dtype)[self._model._pairs()]
        total = scores @ (first - second)
        return (scores >= 0) @ first + (scores < 0) @ second + total / (3 * (np.abs(total) + 1))

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the most pairs."""
        scores = self.decision_function(X) if self.break_ties else None
        if scores is None or scores.ndim == 1:
            scores = self._apply(lambda model, x: model._votes(model._sums(x)), X)
        return self.classes_[scores.argmax(axis=1)]

    def _check_shape(self) -> None:
        shape = self.decision_function_shape
        require_choice("decision_function_shape", shape, ("ovr", "ovo"))
        if self.break_ties and shape == "ovo":
            raise ValueError('`break_ties` must be False when `decision_function_shape` is "ovo".')
