"""A Gaussian process given its data."""

from collections.abc import Callable
from typing import Any, Self

from jax import Array

from expfam_jax._core.arrays import float_dtype, is_staging, is_traced
from expfam_jax._core.labels import Labels, columns_by_name
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.pytree import Pytree, brief, static
from expfam_jax._core.rounding import in_float64
from expfam_jax._core.split import joined, split
from expfam_jax.kernels import Kernel
from expfam_jax.models._gaussian_process.exact import Posterior
from expfam_jax.models._gaussian_process.process import Process
from expfam_jax.models._gaussian_process.slopes import Inputs, Slopes
from expfam_jax.models._shared.expansion import require_columns
from expfam_jax.models._shared.wide import as_wide_points, narrowed, traced_at

# The names in a pickle, where the arrays are whole, of the fields that are split.
_STORED = {
    "kernel": "_kernel",
    "noise": "_noise",
    "mean": "_mean",
    "x": "_x",
    "coefficients": "_coefficients",
    "log_marginal_likelihood": "_likelihood",
    "likelihood_error": "_error",
    "_y": "_y",
}


class GaussianProcessFit(Pytree, Outcome):
    """The posterior of the function. It computes in float64, under any transform and with x64 off.

    Its arrays and results are NumPy's, in float64. Traced, they are rounded to JAX's precision.

    Attributes:
        status: How the search for the hyperparameters ended.
        steps: Of that search.
        solver: "cholesky" or "cg".
    """

    _kernel: Any
    _noise: Any
    _mean: Any
    _x: Any
    _coefficients: Any
    _likelihood: Any
    _error: Any
    status: Array
    steps: Array
    _factor: Any
    solver: str = static()
    _columns: Labels = static(default=None)
    _y: Any = None
    _slopes: Slopes | None = None
    _fits_mean: bool = static(default=True)

    @classmethod
    def _of(cls, inputs: Inputs, found: Posterior, status: Any, steps: Any, dtype: Any) -> Self:
        """From float64. `dtype` is that of JAX where the fit was asked for."""
        kernel, x, y, noise, given = inputs
        mean, coefficients, likelihood, error, factor = found
        parts = split((kernel, noise, mean, x, coefficients, likelihood, error, y))
        return cls._unchecked(
            **dict(zip(_STORED.values(), parts, strict=True)),
            status=status,
            steps=steps,
            _factor=split(factor),
            solver="cg" if factor is None else "cholesky",
            _slopes=None if factor is None else Slopes.of(inputs, likelihood, dtype),
            _fits_mean=given is None,
        )

    @property
    def kernel(self) -> Kernel:
        """The prior covariance, with its fitted hyperparameters."""
        return self._read("kernel")

    @property
    def noise(self) -> Array:
        """The standard deviation of y about the function."""
        return self._read("noise")

    @property
    def mean(self) -> Array:
        """The prior mean, a constant."""
        return self._read("mean")

    @property
    def x(self) -> Array:
        """The training points."""
        return self._read("x")

    @property
    def coefficients(self) -> Array:
        """The posterior mean is `mean` + Σᵢ kernel(z, x[i]) · coefficients[i]."""
        return self._read("coefficients")

    @property
    def log_marginal_likelihood(self) -> Array:
        """The log density of y."""
        value, slopes = _whole(self._likelihood), self._slopes
        return slopes.added(slopes.likelihood, value) if slopes and is_traced(slopes) else value

    @property
    def likelihood_error(self) -> Array:
        """The standard error of that under "cg", where it is an estimate; else 0."""
        return _whole(self._error)

    def predict(self, x: Any) -> Array:
        """The function's posterior mean at each row of `x`."""
        return self._replace(_factor=None)._at(x, Process.predict)

    def variance(self, x: Any) -> Array:
        """The function's posterior variance at each row. For that of a new y, add `noise`²."""
        return self._at(x, Process.variance)

    def covariance(self, x: Any) -> Array:
        """The function's posterior covariance between the rows of `x`."""
        return self._at(x, Process.covariance, axes=2)

    def _read(self, name: str) -> Any:
        if not is_traced(self):
            return joined(getattr(self, _STORED[name]))
        return narrowed(lambda: getattr(self._replace(_factor=None)._process(), name))

    def _process(self) -> Process:
        fields = self._kernel, self._noise, self._mean, self._x, self._coefficients, self._factor
        process = Process(*joined(fields))
        if self._slopes is None or not is_traced(self._slopes):
            return process
        return self._slopes.attach(process, joined(self._y), self._fits_mean)

    def _at(self, x: Any, method: Callable[[Process, Any], Any], axes: int = 1) -> Any:
        def checked(process: Process, x: Any) -> Any:
            require_columns(process.kernel, x, process.x)
            return method(process, x)

        x = columns_by_name("x", x, self._columns)
        if is_traced(self, x) or is_staging():
            return traced_at(self, self._process, checked, x, axes)
        return in_float64(lambda x: checked(self._process(), as_wide_points(x)), x)

    def __repr__(self) -> str:
        names = [name for name in (*_STORED, "status", "steps", "solver") if name[0] != "_"]
        try:
            shown = ", ".join(f"{name}={brief(getattr(self, name))}" for name in names)
        except (TypeError, ValueError):  # a tree map may have put anything in the leaves
            shown = "..."
        return f"GaussianProcessFit({shown})"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_factor": joined(self._factor), "_slopes": None}
        whole = {name: joined(state.pop(field, None)) for name, field in _STORED.items()}
        return state | whole

    def __setstate__(self, state: dict[str, Any]) -> None:
        whole = {name: state.pop(name, None) for name in _STORED}
        self._set(**state, **{_STORED[name]: split(value) for name, value in whole.items()})
        self._set(_factor=split(self._factor))
        if self._factor is not None and whole["_y"] is not None:
            given = (whole[name] for name in ("kernel", "x", "_y", "noise"))
            inputs = Inputs._make([*given, None if self._fits_mean else whole["mean"]])
            self._set(_slopes=Slopes.of(inputs, whole["log_marginal_likelihood"], float_dtype()))


def _whole(field: Any) -> Any:
    return narrowed(lambda: joined(field)) if is_traced(field) else joined(field)
