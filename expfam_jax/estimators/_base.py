"""What the estimators share: parameters that reach into a kernel, precision and input checks."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from expfam_jax._core.arrays import as_numbers, require_finite, require_weights
from expfam_jax._core.labels import Labels, columns_by_name, columns_of, require_same_rows
from expfam_jax._core.memory import require_room
from expfam_jax._core.pickling import versioned
from expfam_jax.estimators._kernel_params import (
    kernel_params,
    named_kernel,
    precomputed,
    with_params,
)
from expfam_jax.kernels._kernel import Kernel, as_kernel

_FLOATS = [np.float64, np.float32]


@versioned
class Estimator(BaseEstimator):
    _columns: Labels = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An argument that was added after the pickle was written gets its default."""
        arguments = inspect.signature(type(self)).parameters.values()
        super().__setstate__({argument.name: argument.default for argument in arguments} | state)

    def _fit_input(
        self, x: Any, y: Any = "no_validation", scan: bool = True, **options: Any
    ) -> Any:
        """Return `x`, or `x` and `y` if that is given. float32 stays; the rest becomes float64."""
        self._columns = columns_of(x)
        checked = validate_data(
            self, as_table(x), y, dtype=_FLOATS, ensure_all_finite=False, **options
        )
        if scan:
            require_finite_input(checked[0] if isinstance(checked, tuple) else checked)
        return checked

    def _new_input(self, x: Any, dtype: Any = None, **options: Any) -> Any:
        """Check points to predict at. They are widened to `dtype` if that is wider."""
        check_is_fitted(self)
        x = as_table(x)
        if not hasattr(self, "feature_names_in_"):  # scikit-learn checks only names that are text
            x = columns_by_name("X", x, self._columns)
        x = validate_data(self, x, dtype=_FLOATS, ensure_all_finite=False, reset=False, **options)
        require_finite_input(x)
        return x if dtype is None else x.astype(np.promote_types(x.dtype, dtype), copy=False)


class KernelEstimator(Estimator):
    """The base of the kernel estimators, whose constructors all set the first four attributes."""

    kernel: Any
    gamma: Any
    degree: Any
    coef0: Any
    kernel_params: Any = None
    _model: Any
    _lookup: Kernel | None = None
    """The kernel of a fit to a precomputed Gram matrix."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters; if `deep`, the kernel's fields too, as in `kernel__lengthscale`."""
        params = super().get_params(deep)
        if deep:
            params |= dict(kernel_params(self.kernel, "kernel"))
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A name such as `kernel__lengthscale` swaps in a changed kernel."""
        nested = {name: params.pop(name) for name in list(params) if name.startswith("kernel__")}
        if nested:
            params["kernel"] = with_params(params.get("kernel", self.kernel), "kernel", nested)
        return super().set_params(**params)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self._is_precomputed
        return tags

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _fit_input(
        self, x: Any, y: Any = "no_validation", scan: bool = True, **options: Any
    ) -> Any:
        checked, self._lookup = super()._fit_input(_dense(x), y, scan, **options), None
        if not self._is_precomputed:
            return checked
        matrix = checked[0] if isinstance(checked, tuple) else checked
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"A precomputed `X` must be square, but has shape {matrix.shape}.")
        self._lookup, rows = precomputed(matrix)
        return (rows, checked[1]) if isinstance(checked, tuple) else rows

    def _apply(self, method: Callable[[Any, np.ndarray], Any], x: Any) -> np.ndarray:
        """A method of the fitted model on new points, in the wider of their dtype and the fit's."""
        check_is_fitted(self)
        model = self._model
        points = model.x if hasattr(model, "x") else model.support_vectors
        x = self._new_input(_dense(x), points.dtype)
        if self._lookup is not None:
            kernel, x = precomputed(x)
            model = model._replace(kernel=kernel)
        with precision_of(x):
            return np.array(method(model, x))

    def _resolve_kernel(self, x: np.ndarray) -> Kernel:
        """The kernel that `kernel`, `gamma`, `degree` and `coef0` stand for on these points."""
        if self.kernel_params and isinstance(self.kernel, str | Kernel):
            raise ValueError(
                "`kernel_params` applies only to a plain function. Set `gamma`, `degree` and "
                "`coef0` for a kernel given by name, and the fields of any other."
            )
        if self._lookup is not None:
            return self._lookup
        if isinstance(self.kernel, str):
            return named_kernel(self.kernel, self.gamma, self.degree, self.coef0, x)
        if isinstance(self.kernel, type) or not callable(self.kernel):
            raise TypeError(
                "`kernel` must be a name such as 'rbf', a kernel such as `kernels.RBF(1.0)` or a "
                f"function of two points, but it is {self.kernel!r}."
            )
        signature = inspect.signature(type(self)).parameters
        for name in {"gamma", "degree", "coef0"} & set(signature):
            if (value := getattr(self, name)) != signature[name].default:
                raise ValueError(
                    f"`{name}={value!r}` applies only to a kernel given by name, but `kernel` is "
                    f"{self.kernel!r}. Drop `{name}` and set the kernel's own parameters, as in "
                    "`kernel__lengthscale`."
                )
        if self.kernel_params:
            return as_kernel(functools.partial(self.kernel, **self.kernel_params))
        return as_kernel(self.kernel)


def require_paired(X: Any, y: Any, sample_weight: Any = None, **others: Any) -> None:
    """A step of a pipeline may number its rows afresh, so that alone is no fault."""
    require_same_rows(renumbered=True, X=X, y=y, sample_weight=sample_weight, **others)


def as_table(x: Any) -> Any:
    """scikit-learn reads the names of an Arrow table, but not those of a record batch."""
    arrow = sys.modules.get("pyarrow")
    return arrow.table(x) if arrow and isinstance(x, arrow.RecordBatch) else x


def _dense(x: Any) -> Any:
    if not sparse.issparse(x):
        return x
    require_room(
        "The dense copy of `X`", x.shape, np.float64, "Use fewer columns.", copies=2, host=True
    )
    return x.toarray()


@contextlib.contextmanager
def precision_of(x: np.ndarray) -> Iterator[None]:
    """Have JAX compute in the dtype of `x`, in this thread and for this block only."""
    with jax.enable_x64(x.dtype == np.float64):
        yield


def to_numpy(tree: Any) -> Any:
    """Swap JAX's arrays for NumPy's, which keep float64 outside `precision_of` and in a pickle."""
    return jax.tree.map(lambda a: np.array(a) if isinstance(a, jax.Array) else a, tree)


def sample_weights(sample_weight: Any, x: np.ndarray) -> np.ndarray | None:
    """One checked weight per row of `x`, in its dtype, from a vector or a single number."""
    if sample_weight is None:
        return None
    weights = np.asarray(as_numbers("sample_weight", sample_weight))
    weights = np.array(weights if weights.ndim else np.full(len(x), weights), x.dtype)
    require_weights("sample_weight", weights, len(x))
    return weights


def require_finite_input(x: Any) -> None:
    try:
        require_finite("X.data" if sparse.issparse(x) else "X", x.data if sparse.issparse(x) else x)
    except ValueError as error:
        raise ValueError(f"Input X contains NaN or infinity. {error}") from None


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """The base of the classifiers, whose `fit` sets `_model`."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        require_paired(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def _labelled_input(
        self, x: Any, y: Any, sample_weight: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The points and each one's position in `classes_`, which this sets."""
        self.__dict__.pop("_model", None)  # a failed fit must not pair old scores with new classes
        require_paired(x, y, sample_weight)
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
