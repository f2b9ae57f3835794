"""`models.perceptron` as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from expfam_jax._core.errors import warn
from expfam_jax.estimators._base import KernelClassifier, precision_of
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._perceptron.fit import PerceptronFit, fit_perceptron, perceptron_failure
from expfam_jax.models._shared.checks import require_positive


class KernelPerceptron(KernelClassifier):
    """A perceptron in a kernel's feature space; with more than two classes, one against the rest.

    Args:
        kernel: A kernel, a function of two points, or a name that goes with `degree`, `gamma`
            and `coef0`, as for `SVC`.
        fit_intercept: Learn a bias.
        max_iter: The limit on passes over the data.
        shuffle: Visit the points in one random order, drawn from `random_state`.
        cache_size: The largest Gram matrix to store, in MiB. A larger one is never formed.
        verbose: Report on stderr.

    Attributes:
        support_: The rows on which a machine ever erred; `support_vectors_` holds them.
        dual_coef_: Their signed counts of mistakes, of shape (machines, support vectors).
        intercept_: Each machine's bias.
        n_iter_: The passes over the data.
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        shuffle: bool = True,
        random_state: Any = 0,
        cache_size: float = 200,
        verbose: bool = False,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.random_state = random_state
        self.cache_size = cache_size
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Fit, with a `ConvergenceWarning` if the classes were not separated."""
        require_positive("max_iter", self.max_iter, whole=True)
        x, codes = self._labelled_input(X, y)
        order = np.arange(len(x))
        if self.shuffle:
            check_random_state(self.random_state).shuffle(order)
        with precision_of(x):
            kernel = self._resolve_kernel(x)
            cast, classes = prepare(kernel, x)[0], np.arange(len(self.classes_))
            options = self.fit_intercept, self.max_iter, self.cache_size, bool(self.verbose)
            model = fit_perceptron(cast, x[order], classes, codes[order], *options)
        self._keep(model, kernel)
        self.support_, self.support_vectors_ = order[model.support], model.support_vectors
        self.dual_coef_, self.intercept_ = model.coefficients.T, model.intercept
        self.n_iter_ = int(model.epochs)
        if not model.ok:
            warn(perceptron_failure(model, "max_iter"), ConvergenceWarning)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores, of shape (n, classes); for two classes (n,), positive for the second."""
        return self._apply(PerceptronFit._scores, X)

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        winners = self._apply(lambda model, x: model._winners(model._sums(x)), X)
        return self.classes_[winners]
