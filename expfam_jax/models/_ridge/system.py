"""The system (S K S + alpha) z = b of kernel ridge regression, and how to tell that it failed."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._matrices.matvec import _matvec

# A solution that leaves this share of y as its true residual is mostly rounding.
_LOST = 1e-2


class System(NamedTuple):
    """S is the diagonal matrix of `scale`, the weights' roots. `alpha` has one entry per output."""

    kernel: Kernel
    x: Array
    scale: Array
    alpha: Array


@jax.jit
def apply(system: System, v: Array) -> Array:
    """(S K S + alpha) v."""
    scale = system.scale[:, None]
    scaled = scale * v
    product = _matvec(system.kernel, system.x, scaled[:, 0] if v.shape[1] == 1 else scaled, None)
    return scale * product.reshape(v.shape) + system.alpha * v


def is_lost(residual: Any, b: Any, xp: Any) -> Any:
    unit = xp.where(b.any(axis=0), abs(b).max(axis=0), 1)
    left, whole = (xp.linalg.norm(part / unit, axis=0) for part in (residual, b))
    return ~xp.all(left <= _LOST * whole)


def singular(dtype: Any) -> str:
    wider = ", use float64" if dtype == np.float32 else ""
    return (
        f"K + alpha·I is singular or indefinite in {dtype}. Raise `alpha`{wider}, or test the "
        "kernel with `check_psd`."
    )
