"""What the classifiers share: labels of any type, and a fitted model kept in NumPy."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from expfam_jax.estimators._base import KernelEstimator, to_numpy
from expfam_jax.kernels._kernel import Kernel


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """The base of the classifiers, whose `fit` sets `_model`."""

    def _labelled_input(self, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """The points and each one's position in `classes_`, which this sets."""
        self.__dict__.pop("_model", None)  # a failed fit must not pair old scores with new classes
        x, y = self._fit_input(x, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("`y` holds only one class. Give points of at least two classes.")
        return x, codes

    def _keep(self, model: Any, kernel: Kernel) -> None:
        """Store the model with its kernel as given: not cast, nor wrapped, so that it pickles."""
        given = self.kernel if callable(self.kernel) else kernel
        self._model = model._replace(kernel=to_numpy(given))
