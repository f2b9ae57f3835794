"""`models.svr` as a scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from expfam_jax._core.errors import warn
from expfam_jax.estimators._base import (
    KernelEstimator,
    precision_of,
    require_paired,
    sample_weights,
    to_numpy,
)
from expfam_jax.kernels import Linear
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._svm.fit import costs, svm_failure
from expfam_jax.models._svm.regression import SVRFit, fit_svr


class SVR(RegressorMixin, KernelEstimator):
    """Support vector regression, with the arguments and attributes of `sklearn.svm.SVR`.

    `kernel`, `cache_size`, `max_iter` and `shrinking` are as for `SVC`.
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.C = C
        self.epsilon = epsilon
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit, with a `ConvergenceWarning` if it did not converge."""
        require_paired(X, y, sample_weight)
        x, y = self._fit_input(X, y, y_numeric=True)
        cost = costs(self.C, sample_weights(sample_weight, x), np.ones(len(x)), x.dtype)
        limit = None if self.max_iter == -1 else self.max_iter
        with precision_of(x):
            kernel = self._resolve_kernel(x)
            options = self.epsilon, self.tol, limit, self.cache_size, bool(self.verbose)
            model = fit_svr(prepare(kernel, x)[0], x, y, cost, *options)
        self._model = model._replace(
            kernel=to_numpy(self.kernel if callable(self.kernel) else kernel)
        )
        used = model.coefficients != 0
        self.support_, self.support_vectors_ = model.support[used], model.support_vectors[used]
        self.dual_coef_, self.intercept_ = model.coefficients[None, used], model.intercept[None]
        self.n_support_, self.n_iter_ = np.array([used.sum()], np.int32), int(model.steps)
        self.fit_status_, self.shape_fit_ = int(not model.ok), x.shape
        if not model.ok:
            warn(svm_failure(model, "max_iter"), ConvergenceWarning)
        return self

    @property
    def coef_(self) -> np.ndarray:
        """With a linear kernel, the weights on the features."""
        if not isinstance(self._model.kernel, Linear):
            raise AttributeError("`coef_` exists only with a linear kernel.")
        return self.dual_coef_ @ self.support_vectors_

    def predict(self, X: Any) -> np.ndarray:
        """The fitted function at each row of `X`."""
        return self._apply(SVRFit.predict, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R²."""
        require_paired(X, y, sample_weight)
        return super().score(X, y, sample_weight)
