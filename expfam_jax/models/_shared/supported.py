"""What the results of `svm`, `svr` and `perceptron` share."""

from typing import Any

import jax
from jax import Array

from expfam_jax._core.arrays import as_jax
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import Labels, columns_by_name, columns_of
from expfam_jax._core.outcome import Outcome, error_of, fail
from expfam_jax._core.pytree import static
from expfam_jax._core.rounding import computes_as_given
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._expanded import Expanded
from expfam_jax.models._shared.checks import repeat_in_float64
from expfam_jax.models._shared.expansion import expansion, labels_at


class Supported(Expanded, Outcome):
    """A model that also has the fields `support_vectors`, `coefficients` and `intercept`."""

    kernel: Kernel
    _columns: Labels = static(default=None, kw_only=True)

    def _terms(self: Any) -> tuple[Kernel, Any, Any]:
        return self.kernel, self.support_vectors, self.coefficients

    def _sums(self: Any, x: Any) -> Any:
        x, terms = columns_by_name("x", x, self._columns), (self.coefficients, self.intercept)
        return expansion(self.kernel, x, self.support_vectors, *terms, sparse=True)

    def _concluded(self: Any, x: Any, failure: str, throw: bool | None) -> Any:
        """As the caller gets it, who fitted it to `x`. `failure` is the message if not `ok`."""
        if self.status == Status.STALLED:
            cause = "Rounding moves the scores by more than the tolerance"
            repeat_in_float64(self.support_vectors.dtype, cause)
        if not self.ok:
            fail(error_of(self.status, self.steps, failure), throw, usable=True)
        return jax.device_put(self._replace(_columns=columns_of(x)))


class Classifier(Supported):
    """Two-class machines, each with a column of `coefficients`."""

    classes: Any
    support: Any
    support_vectors: Any
    coefficients: Any
    intercept: Any

    @computes_as_given
    def decision_function(self, x: Any) -> Array:
        """The scores, of shape (n, machines); for two classes (n,), positive for the second."""
        return as_jax(self._scores(x))

    @computes_as_given
    def predict(self, x: Any) -> Array:
        """The class that the machines favour; the first of them in a tie."""
        sums = self._sums(x)
        return labels_at(self.classes, self._winners(sums), sums)

    def _scores(self, x: Any) -> Any:
        sums = self._sums(x)
        return sums[:, 0] if len(self.classes) == 2 else sums

    def _winners(self, sums: Any) -> Any:
        """Each row's class, as its position in `classes`."""
        raise NotImplementedError
