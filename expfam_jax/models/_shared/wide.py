"""A model's methods in float64 under a transform, while x64 is off."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers, float_dtype, is_traced
from expfam_jax._core.devices import host_float64, mesh_of
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.split import in_float64_scope, is_floating, joined
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._resolution import may_be_rounded, resolves
from expfam_jax.models._shared.expansion import is_staged


def as_wide_points(x: Any) -> Any:
    """An array of any numbers, or a batch of members, in float64. x64 must be on."""
    if isinstance(x, Pytree):
        return joined(x)
    array = as_numbers("x", x)
    stays = is_traced(array) or mesh_of(array) is not None
    return array.astype(np.float64) if stays else np.asarray(array, np.float64)


def narrowed(fn: Callable[[], Any]) -> Any:
    """`fn()`, worked in float64 and then rounded to JAX's precision."""
    dtype = float_dtype()
    return in_float64_scope(
        lambda: jax.tree.map(lambda a: a.astype(dtype) if is_floating(a) else a, fn())
    )


def traced_at(
    fit: Any, widened: Callable[[], Any], method: Callable[..., Any], x: Any, axes: int = 1
) -> Any:
    """`method(widened(), x)`, whose first `axes` run over the new points.

    Where the transform's own rounding of `x` may show, it raises an error, or else gives NaN.
    """
    if (rounded := may_be_rounded(x)) and not is_traced(fit):
        with host_float64():
            fine = resolves(fit.kernel, fit.x)
        if not fine:
            raise ValueError(
                "A traced `x` is in float32, which is too coarse for points as far from the origin "
                "as this fit's. Subtract their offset before fitting, or turn on jax_enable_x64."
            )

    def evaluate() -> Any:
        model, points = widened(), as_wide_points(x)
        values = method(model, points)
        if rounded:
            kernel, new, old = prepare(model.kernel, points, model.x)
            fine = resolves(kernel, old, new)
            for axis in range(axes):
                values = nan_unless(fine.reshape(-1, *[1] * (values.ndim - 1 - axis)), values)
        return values

    return narrowed(evaluate)


def captures_tracer(k: Any, x: Any) -> bool:
    """Whether a user's function in the kernel closes over one."""
    if not is_transforming():
        return False
    with jax.enable_x64(True):
        return is_staged(*prepare(k, x)[:2])
