"""The derivatives of a traced fit in its inputs.

Those of the coefficients and the factor cancel to far below float32's digits, so they must not pass
through the fit's leaves. The inputs' own do, and each use of the fit works out the rest.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import is_traced
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.split import is_floating
from expfam_jax.kernels import Kernel
from expfam_jax.models._gaussian_process import exact
from expfam_jax.models._gaussian_process.process import Process


class Inputs(NamedTuple):
    kernel: Kernel
    x: Array
    y: Array
    noise: Array
    mean: Any
    """None if it is fitted."""


class Slopes(NamedTuple):
    """Zeros that carry derivatives. An eager fit has them too, so that both are of one type."""

    inputs: tuple[Array, ...]
    """For the floating leaves of `Inputs`."""
    likelihood: Array
    traced: Any

    @classmethod
    def of(cls, inputs: Inputs, likelihood: Any, dtype: Any) -> Self:
        def slope(value: Any) -> Any:
            if not is_traced(value):
                return np.zeros(np.shape(value), dtype)
            return (value - lax.stop_gradient(value)).astype(dtype)

        leaves = filter(is_floating, jax.tree.leaves(inputs))
        return cls(tuple(map(slope, leaves)), slope(likelihood), np.array(is_traced(likelihood)))

    def added(self, slope: Array, value: Any) -> Array:
        return value + jnp.where(self.traced, slope - lax.stop_gradient(slope), 0)

    def attach(self, process: Process, y: Array, fits_mean: bool) -> Process:
        """The same process, as a function of its inputs."""
        kernel, noise, mean, x, coefficients, factor = process
        inputs = Inputs(kernel, x, y, noise, None if fits_mean else mean)
        moved = self._moved(inputs)
        if _captures_tracer(kernel, x):  # which a custom derivative would not see
            solved = _solved(moved)
            solved = jax.tree.map(lambda a: nan_unless(jnp.isfinite(mean), a), solved)
        else:
            solved = _as_solved(
                self._moved(lax.stop_gradient(inputs)), (mean, coefficients, factor)
            )
        return Process(moved.kernel, moved.noise, solved[0], moved.x, *solved[1:])

    def _moved(self, inputs: Inputs) -> Inputs:
        slopes = iter(self.inputs)
        return jax.tree.map(lambda a: self.added(next(slopes), a) if is_floating(a) else a, inputs)


def _captures_tracer(kernel: Kernel, x: Array) -> bool:
    return is_traced(jax.make_jaxpr(lambda k, point: k._diagonal(point))(kernel, x[:1]).consts)


def _solved(inputs: Inputs) -> tuple[Any, ...]:
    """The mean, the coefficients and the factor."""
    kernel, x, y, noise, mean = inputs
    found = exact.condition(kernel, exact.Data(x, y, np.int32(len(y))), noise, mean)
    return found.mean, found.coefficients, found.factor


@jax.custom_jvp
def _as_solved(inputs: Inputs, solved: tuple[Any, ...]) -> tuple[Any, ...]:
    """`solved`, differentiated as `_solved(inputs)`."""
    return solved


@_as_solved.defjvp
def _as_solved_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    slopes = jax.jvp(jax.jit(_solved), primals[:1], tangents[:1])[1]
    total = tuple(
        own if own is None else own + a for own, a in zip(tangents[1], slopes, strict=True)
    )
    return _as_solved(*primals), total
