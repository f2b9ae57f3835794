"""A Gaussian process given its data."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jax import Array

from expfam_jax._core.arrays import float_dtype, is_staging, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_count
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import Labels, columns_by_name, require_same_rows
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.promotion import standard_promotion
from expfam_jax._core.pytree import Pytree, brief, static
from expfam_jax._core.rounding import in_float64
from expfam_jax._core.split import in_float64_scope, joined, split
from expfam_jax.families._base import require_key
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._resolution import may_be_rounded
from expfam_jax.models._gaussian_process import posterior
from expfam_jax.models._gaussian_process.exact import Posterior
from expfam_jax.models._gaussian_process.inputs import Inputs, checked
from expfam_jax.models._gaussian_process.process import Process
from expfam_jax.models._gaussian_process.slopes import Slopes
from expfam_jax.models._inducing.centres import Centres, as_seed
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
    "_factor": "_factor",
    "_remainder": "_remainder",
    "_mean_error": "_mean_error",
    "_centres": "_centres",
}


class GaussianProcessFit(Pytree, Outcome):
    """The posterior of the function. It computes in float64, under any transform and with x64 off.

    Its arrays and results are NumPy's, in float64. Traced, they are rounded to JAX's precision.

    Attributes:
        status: How the search for the hyperparameters ended.
        steps: Of that search.
        solver: "cholesky", "cg" or "inducing".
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
    _remainder: Any = None
    _mean_error: Any = None
    _centres: Any = None
    _count: Any = None
    """How many of the centres are in use, or else of the rows if there is spare room."""

    @classmethod
    def _of(cls, inputs: Inputs, found: Posterior, status: Any, steps: Any, dtype: Any) -> Self:
        """From float64. `dtype` is that of JAX where the fit was asked for."""
        kernel, x, y, noise, given, count, centres = inputs
        mean, coefficients, likelihood, error, factor, *rest = found
        points, count = centres or (None, count)
        parts = kernel, noise, mean, x, coefficients, likelihood, error, y, factor, *rest, points
        return cls._unchecked(
            **dict(zip(_STORED.values(), split(parts), strict=True)),
            status=status,
            steps=steps,
            solver="inducing" if centres else "cg" if factor is None else "cholesky",
            _slopes=None if factor is None else Slopes.of(inputs, likelihood, dtype),
            _fits_mean=given is None,
            _count=count,
        )

    @staticmethod
    @compiled(static_argnums=(1, 2))
    def _traced(inputs: Inputs, rounded: tuple[bool, ...], dtype: Any) -> "GaussianProcessFit":
        found, status = posterior.traced(inputs, rounded)
        return GaussianProcessFit._of(inputs, found, status, np.int32(0), dtype)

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
        if self._centres is None:
            return self._in_use(self._read("x"))
        return narrowed(lambda: self._inputs().x) if is_traced(self) else joined(self._x)

    @property
    def inducing(self) -> Array | None:
        """The centres, if the fit has any."""
        return None if self._centres is None else self._in_use(self._read("x"))

    @property
    def coefficients(self) -> Array:
        """The posterior mean is `mean` + Σᵢ kernel(z, x[i]) · coefficients[i].

        Any `inducing` points take the place of `x`.
        """
        return self._in_use(self._read("coefficients"))

    @property
    def log_marginal_likelihood(self) -> Array:
        """The log density of y; with inducing points, a lower bound on it."""
        value, slopes = _whole(self._likelihood), self._slopes
        return slopes.added(slopes.likelihood, value) if slopes and is_traced(slopes) else value

    @property
    def likelihood_error(self) -> Array:
        """Its standard error under "cg", the most that it falls short under "inducing", or 0."""
        return _whole(self._error)

    @property
    def error(self) -> Array:
        """A bound on how far `predict` is from the exact posterior mean, in the units of y.

        It is for the root mean square over the training points, with this kernel, noise and mean.
        """
        return np.zeros(()) if self._mean_error is None else _whole(self._mean_error)  # type: ignore[return-value]

    def predict(self, x: Any) -> Array:
        """The function's posterior mean at each row of `x`."""
        return self._without_factors()._at(x, Process.predict)

    def variance(self, x: Any) -> Array:
        """The function's posterior variance at each row. For that of a new y, add `noise`²."""
        return self._at(x, Process.variance)

    def covariance(self, x: Any) -> Array:
        """The function's posterior covariance between the rows of `x`."""
        return self._at(x, Process.covariance, axes=2)

    def sample(self, key: Array, x: Any, *, features: int = 1024) -> Array:
        """The values at `x` of a function drawn from the posterior.

        The same key gives the same function at any `x`, so you can differentiate and maximise it.

        Args:
            key: A JAX random key.
            x: Points, with the columns of the training points.
            features: How many random functions make up its prior. Over keys, the draws have the
                posterior's mean and covariance for any number, and more make them nearer normal.

        Raises:
            TypeError: The kernel is your own function, or another with no such random functions.
        """
        require_key(key)
        seed, size = as_seed(key), as_count("features", features)
        return self._at(x, lambda process, x: process.sample(x, seed, size), others=seed)

    def update(self, x: Any, y: Any, *, noise: Any = None) -> "GaussianProcessFit":
        """The posterior given these points too, with the same kernel, noise and centres.

        It is what a fit to all the points with `optimize=False` would give, and takes as long.
        A traced call that goes beyond the fit's `capacity` gives NaN, and an eager one doubles it.

        Args:
            x: New points, with the columns of the training points.
            y: One number for each.
            noise: Their standard deviation, or one for each. By default it is the fit's, if that
                is one number.
        """
        require_same_rows(x=x, y=y, noise=noise)
        x, dtype = columns_by_name("x", x, self._columns), float_dtype()

        def extended(x: Any, y: Any, noise: Any) -> Inputs:
            old = self._inputs()
            require_columns(old.kernel, x, self._in_use(old.x) if old.centres is None else old.x)
            if noise is None and old.noise.ndim:
                raise ValueError(
                    "The fit has a noise for each point, so the new ones need a `noise`."
                )
            if noise is not None and self.solver == "cg":
                raise ValueError('A fit by "cg" has one noise for all its points. Drop `noise`.')
            return old.extended(checked(old.kernel, x, y, noise, None))

        def eager(*given: Any) -> GaussianProcessFit:
            inputs = extended(*given)
            if self.solver == "cholesky":
                posterior.require_gram_room(len(inputs.y), 4)
            found = posterior.eager(inputs, self.solver == "cg")
            return self._of(
                inputs, found, np.asarray(Status.OK, np.int32), np.zeros((), np.int32), dtype
            )

        @standard_promotion()
        def traced() -> GaussianProcessFit:
            return self._traced(extended(x, y, noise), rounded, dtype)

        if not (is_traced(self, x, y, noise) or is_staging()):
            return in_float64(eager, x, y, noise)._replace(_columns=self._columns)
        if self.solver == "cg":
            raise TypeError('The `update` of a fit by "cg" cannot be traced. Call it eagerly.')
        rounded = may_be_rounded(x), may_be_rounded(y), False
        return (traced() if has_x64() else in_float64_scope(traced))._replace(
            _columns=self._columns
        )

    def _in_use(self, rows: Any) -> Any:
        """Under a transform, the spare rows stay. Their coefficients are zero."""
        return rows if self._count is None or is_traced(self._count) else rows[: int(self._count)]

    def _without_factors(self) -> Self:
        return self._replace(_factor=None, _remainder=None)

    def _read(self, name: str) -> Any:
        """A field of the `Process`."""
        if not is_traced(self):
            sparse = name == "x" and self._centres is not None
            return joined(self._centres if sparse else getattr(self, _STORED[name]))
        return narrowed(lambda: getattr(self._without_factors()._process(), name))

    def _process(self) -> Process:
        points = self._x if self._centres is None else self._centres
        fields = self._kernel, self._noise, self._mean, points, self._coefficients
        process = Process._make((*joined((*fields, self._factor, self._remainder)), self._count))
        if self._slopes is None or not is_traced(self._slopes):
            return process
        return self._slopes.attach(process, self._held_inputs())

    def _held_inputs(self) -> Inputs:
        mean = None if self._fits_mean else self._mean
        given = Inputs(*joined((self._kernel, self._x, self._y, self._noise, mean)))
        if self._centres is None:
            return given._replace(count=self._count)
        return given._replace(centres=Centres(joined(self._centres), self._count))

    def _inputs(self) -> Inputs:
        """With their derivatives."""
        inputs = self._held_inputs()
        if inputs.y is None:  # which an older pickle lacks
            process = self._process()
            return inputs._replace(
                y=process.predict(inputs.x) + inputs.noise**2 * process.coefficients
            )
        return self._slopes.moved(inputs) if self._slopes and is_traced(self._slopes) else inputs

    def _at(
        self, x: Any, method: Callable[[Process, Any], Any], axes: int = 1, others: Any = None
    ) -> Any:
        def call(process: Process, x: Any) -> Any:
            require_columns(process.kernel, x, process.x)
            return method(process, x)

        x = columns_by_name("x", x, self._columns)
        if is_traced(self, x, others) or is_staging():
            return traced_at(self, self._process, call, x, axes)
        return in_float64(lambda x: call(self._process(), as_wide_points(x)), x)

    def __repr__(self) -> str:
        names = [
            name for name in (*_STORED, "error", "status", "steps", "solver") if name[0] != "_"
        ]
        try:
            shown = ", ".join(f"{name}={brief(getattr(self, name))}" for name in names)
        except (TypeError, ValueError):  # a tree map may have put anything in the leaves
            shown = "..."
        return f"GaussianProcessFit({shown})"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_slopes": None, "_count": self._count}
        whole = {name: joined(state.pop(field, None)) for name, field in _STORED.items()}
        return state | whole

    def __setstate__(self, state: dict[str, Any]) -> None:
        whole = {name: state.pop(name, None) for name in _STORED}
        self._set(**state, **{_STORED[name]: split(value) for name, value in whole.items()})
        if self._factor is not None and self._y is not None:
            likelihood = whole["log_marginal_likelihood"]
            self._set(_slopes=Slopes.of(self._held_inputs(), likelihood, float_dtype()))


def _whole(field: Any) -> Any:
    return narrowed(lambda: joined(field)) if is_traced(field) else joined(field)
