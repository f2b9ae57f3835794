"""Linear kernels about a new origin, for statistics that do not depend on where it lies."""

from typing import Any, Self

from jax import Array

from expfam_jax._core.arrays import as_float
from expfam_jax._core.counts import Shape
from expfam_jax.kernels import Constant, Kernel, Linear, Polynomial
from expfam_jax.kernels._kernel import Columns, Product, Sum, Unary


class Shifted(Unary):
    """k(x − origin, y − origin)."""

    origin: Any

    def _before(self, point: Array) -> Array:
        return point - self.origin

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        origin = as_float("origin", self.origin, dtype, advice=None)
        return super()._prepared(shape, dtype)._replace(origin=origin)


def is_affine(kernel: Kernel) -> bool:
    """Whether φ is affine, so that shifting the points shifts all their images alike."""
    if isinstance(kernel, Sum | Product):
        parts = kernel._parts()
        scaled = any(isinstance(part, Constant) for part in parts)
        return (isinstance(kernel, Sum) or scaled) and all(map(is_affine, parts))
    if isinstance(kernel, Columns):
        return is_affine(kernel.kernel)
    return (
        kernel.degree == 1 if isinstance(kernel, Polynomial) else type(kernel) in (Linear, Constant)
    )
