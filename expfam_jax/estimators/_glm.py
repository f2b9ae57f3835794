"""Generalised linear models for scikit-learn."""

from typing import Any, Self

import numpy as np
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from expfam_jax import families
from expfam_jax._core.counts import as_limits
from expfam_jax._glm.fit import fit_glm
from expfam_jax._glm.inputs import family_class, plain_name
from expfam_jax._glm.problem import Problem
from expfam_jax.estimators._base import (
    Estimator,
    require_finite_input,
    require_paired,
    sample_weights,
)

_POSITIVE = (families.Poisson, families.Gamma, families.InverseGaussian, families.Exponential)


class GLM(Estimator):
    """`models.glm`, always in float64, with the arguments of scikit-learn's `PoissonRegressor`.

    With `family="categorical"` it is a classifier of any labels, two or more, and with
    "bernoulli" of two. With any other family it is a regressor that predicts the mean.
    `weight_kind` says what `sample_weight` stands for, which the standard errors need.

    Attributes:
        coef_: Of shape (features,), or (k, features) where η has k > 1 entries. "categorical" has
            one row of log odds against the first class for each other class.
        intercept_: A number, or k of them.
        standard_errors_: Of `coef_`.
        result_: The `models.GLMFit`, which has the other figures and prints as a summary. For
            "categorical", the first class comes last in it.
        classes_: The classifier's labels.
        n_iter_: The solver's steps.
    """

    def __init__(
        self,
        family: Any = "normal",
        *,
        link: str | None = None,
        power: float | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        errors: str | None = None,
        weight_kind: str | None = None,
        fit_intercept: bool = True,
        tol: float = 1e-9,
        max_iter: int = 200,
    ) -> None:
        self.family = family
        self.link = link
        self.power = power
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.errors = errors
        self.weight_kind = weight_kind
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        cluster: Any = None,
        total_count: Any = None,
        **known: Any,
    ) -> Self:
        """The keywords, and any other known parameters, are as in `models.glm`."""
        self.__dict__.pop("result_", None)  # a failed fit must not pair it with new classes
        rows = {"offset": offset, "exposure": exposure, "cluster": cluster}
        known |= _given(total_count=total_count, power=self.power)
        require_paired(X, y, sample_weight, **rows, **known)
        kind, classifies = family_class(self.family), self._classifies()
        event = self.family._event_shape if isinstance(self.family, families.Family) else ()
        several = bool(event != () or (kind and kind._event_ndim))
        x, y = self._fit_input(
            X, y, scan=False, y_numeric=not classifies, multi_output=several, accept_sparse="csr"
        )
        if classifies:
            check_classification_targets(y)
            self.classes_, y = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError(
                    f"`y` must hold two classes or more, but has one class: {self.classes_}."
                )
            if kind is families.Categorical:
                y = (y - 1) % len(self.classes_)  # the family's odds are against its last class
            elif len(self.classes_) > 2:
                raise ValueError(
                    "Only binary classification is supported by 'bernoulli', but `y` has "
                    f"{len(self.classes_)} classes. Use 'categorical'."
                )
        if sample_weight is None and self.weight_kind is not None:
            sample_weight = 1.0
        options: dict[str, Any] = {
            "link": self.link,
            "errors": self.errors,
            "intercept": self.fit_intercept,
            "weights": sample_weights(sample_weight, np.empty((len(y), 0))),
            "weight_kind": self.weight_kind,
            "names": getattr(self, "feature_names_in_", None),
        }
        try:
            problem = Problem(self.family, x, y, known, **rows, **options)
            fit = fit_glm(problem, as_limits(self.tol, self.max_iter), self.alpha, self.l1_ratio)
        except ValueError:
            require_finite_input(x)  # the fit's first pass finds NaN, so none is spent beforehand
            raise
        by_class = kind is families.Categorical
        shape = (len(self.classes_) - 1, -1) if by_class else fit.coefficients.T.shape
        self.result_, self.coef_ = fit, fit.coefficients.T.reshape(shape)
        self.intercept_ = np.atleast_1d(fit.intercept) if by_class else fit.intercept
        self.n_iter_ = int(fit.steps)
        return self

    @property
    def standard_errors_(self) -> np.ndarray:
        check_is_fitted(self)
        return self.result_.standard_errors.T.reshape(self.coef_.shape)

    def predict(
        self,
        X: Any,
        *,
        offset: Any = None,
        exposure: Any = None,
        total_count: Any = None,
        **known: Any,
    ) -> np.ndarray:
        """The mean response, or a classifier's likeliest label."""
        known |= _given(total_count=total_count)
        mean = self._mean(X, offset=offset, exposure=exposure, **known)
        return self.classes_[mean.argmax(axis=1)] if self._classifies() else mean

    @available_if(lambda self: self._classifies())
    def predict_proba(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """The chance of each class."""
        return self._mean(X, offset=offset, exposure=exposure)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        total_count: Any = None,
        **known: Any,
    ) -> float:
        """R² (where `PoissonRegressor` gives D²), or a classifier's accuracy."""
        known |= {"offset": offset, "exposure": exposure, "total_count": total_count}
        require_paired(X, y, sample_weight, **known)
        metric = accuracy_score if self._classifies() else r2_score
        return float(metric(y, self.predict(X, **known), sample_weight=sample_weight))

    def _mean(self, X: Any, **rows: Any) -> np.ndarray:
        require_paired(X, None, **rows)
        x = self._new_input(X, accept_sparse="csr")
        mean: Any = self.result_.predict(x, **rows)
        if family_class(self.family) is families.Bernoulli:
            return np.column_stack([1 - mean, mean])
        return np.roll(mean, 1, axis=1) if self._classifies() else mean

    def _classifies(self) -> bool:
        return family_class(self.family) in (families.Categorical, families.Bernoulli)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        if self._classifies():
            several = family_class(self.family) is families.Categorical
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_class=several)
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
            tags.target_tags.positive_only = family_class(self.family) in _POSITIVE or (
                plain_name(self.family) in ("quasipoisson", "tweedie") and self.power != 0
            )
        return tags


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
