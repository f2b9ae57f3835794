"""Kernel principal component analysis for scikit-learn."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import check_is_fitted

from expfam_jax._core.errors import warn
from expfam_jax._core.labels import by_name, columns_of
from expfam_jax.estimators._base import KernelEstimator, precision_of, to_numpy
from expfam_jax.estimators._ridge import KernelRidge
from expfam_jax.models._pca.fit import PCAFit, fit_pca
from expfam_jax.models._shared.checks import require_choice, require_positive
from expfam_jax.models._shared.shifted import is_affine

_SOLVERS = {"auto": "auto", "dense": "dense"} | dict.fromkeys(
    ("lanczos", "arpack", "randomized"), "lanczos"
)


class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """`models.kernel_pca`, with the arguments of scikit-learn's `KernelPCA`.

    `kernel` may also be a kernel or a JAX function of two points. The solvers "arpack" and
    "randomized" both mean "lanczos", `tol=0` means its default, and every fit gives the same
    result whatever `random_state`, `iterated_power`, `copy_X` and `n_jobs` are. `verbose`
    reports progress on stderr.

    Attributes:
        eigenvalues_: Of the centred Gram matrix, falling.
        eigenvectors_: Their unit vectors, as columns.
        X_fit_: The training points.
        kernel_: The kernel that was used.
        n_iter_: The steps of "lanczos"; 1 for "dense".
    """

    _mean: Any = 0

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: int = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | str = "auto",
        remove_zero_eig: bool = False,
        random_state: Any = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state
        self.copy_X = copy_X
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`, in its dtype. `y` is ignored."""
        if self.fit_inverse_transform and self._is_precomputed:
            raise ValueError("A precomputed kernel has no points for `fit_inverse_transform`.")
        x, count = self._fit_input(X), self.n_components
        require_positive("n_components", 1 if count is None else count, whole=True)
        require_choice("eigen_solver", self.eigen_solver, _SOLVERS)
        solver = "dense" if count is None else _SOLVERS[self.eigen_solver]
        steps = 200 if self.max_iter is None else self.max_iter
        options = solver, self.tol or None, steps, bool(self.verbose)
        with precision_of(x):
            kernel = self._resolve_kernel(x)
            fit, warning = fit_pca(kernel, x, count and min(count, len(x)), *options)
            self._model = fit = to_numpy(fit)
        width = np.count_nonzero(fit.eigenvalues) if self.remove_zero_eig else len(fit.eigenvalues)
        self.eigenvalues_, self.eigenvectors_ = fit.eigenvalues[:width], fit.eigenvectors[:, :width]
        self.kernel_, self.X_fit_, self._n_features_out = fit.kernel, fit.x, width
        self.n_iter_ = max(1, int(fit.steps))
        if warning:
            warn(warning, ConvergenceWarning if fit.status else RuntimeWarning)
        self._inverse = None
        if self.fit_inverse_transform:
            inverse = KernelRidge(self.alpha, kernel=fit.kernel, verbose=self.verbose)
            # Centred scores give a linear kernel no way to express the mean.
            self._mean = x.mean(axis=0) if is_affine(fit.kernel) else 0
            self._inverse = inverse.fit(fit.scores[:, :width], x - self._mean)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the coordinates of `X` at no further cost."""
        return np.array(self.fit(X)._model.scores[:, : self._n_features_out])

    def transform(self, X: Any) -> np.ndarray:
        """The coordinates of each row of `X`."""
        return self._apply(PCAFit.transform, X)[:, : self._n_features_out]

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Approximate points with these coordinates, by kernel ridge with the penalty `alpha`."""
        check_is_fitted(self)
        if self._inverse is None:
            raise NotFittedError("There is no inverse. Fit with `fit_inverse_transform=True`.")
        if set(columns_of(X) or ()) == set(names := tuple(self.get_feature_names_out())):
            X = by_name("X", X, names)
        return self._inverse.predict(np.asarray(X)) + self._mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
