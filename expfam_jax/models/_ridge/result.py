"""A fitted kernel ridge regression, and what is said when it has failed."""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_jax,
    is_staging,
    is_traced,
)
from expfam_jax._core.devices import has_x64, host_float64
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import (
    Labels,
    columns_by_name,
)
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.outcome import Outcome, error_of, fail
from expfam_jax._core.pytree import holds_float64, static
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._core.split import is_floating
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._expanded import Expanded
from expfam_jax.models._shared.expansion import expansion
from expfam_jax.models._shared.wide import traced_at


class RidgeFit(Expanded, Outcome):
    """The function f(z) = Σᵢ k(z, x[i]) · coefficients[i] + intercept.

    Attributes:
        kernel: The kernel.
        x: The training points, or with `inducing` the centres.
        coefficients: A row for each of those, and a column for each that `y` has.
        status: A `Status`; STALLED if the system is singular or indefinite.
        steps: The steps of conjugate gradients; 0 for Cholesky.
        solver: "cholesky" or "cg", whichever gave the result.
        intercept: One for each output, or 0 if none was fitted.
    """

    kernel: Kernel
    x: Array
    coefficients: Array
    status: Array
    steps: Array
    solver: str = static()
    _columns: Labels = static(default=None)
    _intercept: Any = None
    _error: Any = None

    @property
    def error(self) -> Any:
        """How far "cg" may have left a prediction from the exact solution's, for each output.

        It is a bound, but with `inducing` an estimate of the root mean square over the rows. It is
        0 for Cholesky, and leaves out rounding and the intercept's own error.
        """
        return np.nan if self._error is None else self._error

    @property
    def intercept(self) -> Any:
        return 0.0 if self._intercept is None else self._intercept

    def predict(self, x: Any) -> Array:
        """f at each row of `x`, in memory linear in the points."""
        x = columns_by_name("x", x, self._columns)
        whole = not has_x64() and holds_float64((self.x, self.coefficients)) and not is_traced(self)
        if whole and (is_traced(x) or is_staging()) and self._needs_float64():
            return traced_at(self, lambda: self, RidgeFit._predict, x)
        return self._predict(x)

    @computes_as_given
    @on_any_mesh
    def _predict(self, x: Any) -> Array:
        return as_jax(expansion(self.kernel, x, self.x, self.coefficients, self.intercept))

    def _terms(self) -> tuple[Kernel, Any, Any]:
        return self.kernel, self.x, self.coefficients

    def _in_dtype(self, dtype: Any) -> "RidgeFit":
        """A fit from `in_float64` is rounded, unless its terms cancel too far."""
        with host_float64():
            if dtype == np.float32 and not self._is_held():
                return self._replace(_unheld=True)
        fit = jax.tree.map(lambda a: a.astype(dtype) if is_floating(a) else a, self)
        return jax.device_put(fit._replace(kernel=self.kernel._prepared(self.x.shape[1:], dtype)))


def report_failure(
    fit: RidgeFit, throw: bool | None, category: type[Warning] = RuntimeWarning
) -> None:
    if (status := int(fit.status)) == Status.OK:
        return
    usable = status == Status.MAX_STEPS or bool(np.isfinite(fit.coefficients).all())
    message = (
        "K + alpha·I is singular or indefinite. Raise `alpha`, or test the kernel with `check_psd`."
    )
    if status == Status.MAX_STEPS:
        message = (
            f"Conjugate gradients did not converge in {fit.steps} steps. Raise `alpha`, `rank` or "
            'the step limit, or pass solver="cholesky".'
        )
    elif fit.solver == "cg":
        message = f"Conjugate gradients broke down: K is not finite, or {message}"
    elif throw is None and usable:
        message += " This is the least-squares solution."
    fail(error_of(status, fit.steps, message), throw, usable=usable, category=category)
