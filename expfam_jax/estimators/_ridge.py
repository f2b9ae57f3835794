"""Kernel ridge regression for scikit-learn."""

from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from expfam_jax.estimators._base import (
    KernelEstimator,
    precision_of,
    require_paired,
    sample_weights,
    to_numpy,
)
from expfam_jax.models._ridge.fit import fit_ridge
from expfam_jax.models._ridge.result import RidgeFit, report_failure


class KernelRidge(MultiOutputMixin, RegressorMixin, KernelEstimator):
    """`models.kernel_ridge`, with the arguments of scikit-learn's `KernelRidge`.

    `kernel` may also be a kernel or a JAX function of two points. `inducing`, `solver`, `tol`,
    `max_iter` and `rank` are as for `models.kernel_ridge`. `verbose` reports progress on stderr.

    Attributes:
        dual_coef_: The coefficients, with a row for each of `X_fit_`.
        intercept_: The constant that `fit_intercept` adds, without a penalty; or 0.
        X_fit_: The training points, or with `inducing` the centres.
        kernel_: The kernel that was used.
        n_iter_: The steps of conjugate gradients; 1 for Cholesky.
    """

    inducing: Any = None  # which an older pickle lacks

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: int = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = False,
        inducing: Any = None,
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 1000,
        rank: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.inducing = inducing
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.rank = rank
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `y`, of shape (n,) or (n, outputs), in the dtype of `X`."""
        require_paired(X, y, sample_weight)
        x, y = self._fit_input(X, y, multi_output=True, y_numeric=True)
        options = self.solver, self.tol, self.max_iter, self.rank, bool(self.verbose)
        with precision_of(x):
            kernel, weights = self._resolve_kernel(x), sample_weights(sample_weight, x)
            model = self.alpha, weights, self.fit_intercept, self.inducing, None
            fit = fit_ridge(kernel, x, y, *model, *options)
            report_failure(fit, None, ConvergenceWarning)
            self._model = fit = to_numpy(fit)
        self.kernel_, self.X_fit_, self.dual_coef_ = fit.kernel, fit.x, fit.coefficients
        self.intercept_ = fit.intercept
        self.n_iter_ = max(1, int(fit.steps))
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R²."""
        require_paired(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The fitted function at each row of `X`."""
        return self._apply(RidgeFit.predict, X)
