"""From checked inputs to the posterior, by the solver that they call for. x64 is on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless
from expfam_jax._core.memory import require_room
from expfam_jax._core.padding import first_rows, padded, size_for
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._resolution import keeps_spread, resolves
from expfam_jax.models._gaussian_process import exact, sparse
from expfam_jax.models._gaussian_process.exact import Data, Posterior
from expfam_jax.models._gaussian_process.inputs import Inputs
from expfam_jax.models._gaussian_process.matrix_free import Operator


def method_for(data: Data) -> Any:
    """The module whose `condition` and `is_solved` apply."""
    return exact if data.centres is None else sparse


def padded_data(inputs: Inputs) -> Data:
    if inputs.count is not None:
        return inputs.data()
    size = size_for(inputs.x, inputs, degree=3 if inputs.centres is None else 1)
    return inputs.data()._replace(x=padded(inputs.x, size), y=padded(inputs.y, size, 0))


def eager(inputs: Inputs, matrix_free: bool) -> Posterior:
    kernel, x, y, noise, mean, _, centres = inputs
    if matrix_free:
        found = Operator(kernel, x, noise).condition(y, mean)[0]
        solved = np.isfinite(float(found.log_likelihood))
    else:
        n, data = len(x), padded_data(inputs)
        found, solved = _condition(kernel, data, data.along(noise), mean)
        if centres is None:
            factor = np.asarray(found.factor)[:n, :n]
            found = found._replace(coefficients=first_rows(found.coefficients, n), factor=factor)
    if not solved:
        raise ConvergenceError(
            "The covariance of `y` is singular or indefinite, as with repeated points and no "
            "noise. Raise `noise`, or test the kernel with `check_psd`."
        )
    return found


def failed(inputs: Inputs, matrix_free: bool) -> Posterior:
    """NaN throughout."""
    nan: Any = np.array(np.nan)
    n = len(inputs.x if inputs.centres is None else inputs.centres.points)
    factor = None if matrix_free else np.full((n, n), np.nan)
    return Posterior(nan, nan.repeat(n), nan, nan, factor, inputs.centres and factor, nan)


def require_gram_room(n: int, copies: int) -> None:
    cure = 'Pass solver="cg" or `inducing`.'
    require_room("The Gram matrix", (n, n), np.float64, cure, copies)


@compiled(static_argnums=1)
def traced(inputs: Inputs, rounded: tuple[bool, ...]) -> tuple[Posterior, Array]:
    """Also the status. `rounded` says whether the transform may have rounded x, y and the mean."""
    kernel, x, y, noise, mean, _, centres = inputs
    if centres is None:
        require_gram_room(len(x), 4)
    valid = kernel._in_domain() & jnp.all(noise >= 0 if centres is None else noise > 0)
    for array in jax.tree.leaves((x, y, noise, mean, centres)):
        valid &= jnp.isfinite(array).all()
    valid &= resolves(kernel, x) if rounded[0] else True
    unit = jnp.maximum(jnp.std(y - y[0]), noise.min())
    valid &= keeps_spread(y, unit) if rounded[1] else True
    valid &= keeps_spread(mean[None], unit) if rounded[2] else True
    found, solved = _condition(kernel, inputs.data(), noise, mean, valid)
    status = jnp.where(valid, jnp.where(solved, Status.OK, Status.STALLED), Status.INVALID_INPUT)
    return found, status.astype(np.int32)


@compiled
def _condition(
    kernel: Kernel, data: Data, noise: Array, mean: Any, valid: Any = True
) -> tuple[Posterior, Array]:
    """The posterior, which is NaN unless it could be solved for, and whether it could."""
    found = method_for(data).condition(kernel, data, noise, mean)
    solved = valid & method_for(data).is_solved(found, data)
    spoiled = jax.tree.map(lambda each: nan_unless(solved, each), found)
    return spoiled._replace(error=found.error), solved
