"""Objects whose values are weighted sums of a kernel at stored points."""

from typing import Any

import numpy as np

from expfam_jax._core.pytree import Pytree
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._matrices.matvec import padded_matvec
from expfam_jax.kernels._points import keeps_points

TOLERATED = 2.5e-4
"""The share of its largest value by which float32 may change such a sum."""
_PROBES = 32


class Expanded(Pytree):
    """Float32 holds it if rounding neither moves its points nor shows in terms that cancel."""

    def _terms(self) -> tuple[Kernel, Any, Any]:
        """The kernel, the points, and their coefficients."""
        raise NotImplementedError

    def _is_held(self) -> bool:
        kernel, *arrays = self._terms()
        points, coefficients = (np.asarray(array, np.float64) for array in arrays)
        if not keeps_points(points, kernel):
            return False
        if not coefficients.size:
            return True
        probes = points[:: -(-len(points) // _PROBES)]

        def sums(dtype: Any) -> np.ndarray:
            new, vectors, old = (array.astype(dtype) for array in (probes, coefficients, points))
            prepared = kernel._prepared(points.shape[1:], dtype)
            return np.asarray(padded_matvec(prepared, new, vectors, old))[: len(probes)]

        try:
            with np.errstate(over="ignore"):
                exact, rounded = sums(np.float64), sums(np.float32)
        except ValueError:  # a hyperparameter is out of float32's range
            return False
        failed = not np.isfinite(exact).all()  # it is NaN in any precision
        return failed or bool(np.all(abs(rounded - exact) <= TOLERATED * self._size_of(exact)))

    def _size_of(self, sums: np.ndarray) -> Any:
        """Each column has units of its own."""
        return abs(sums).max(axis=0)
