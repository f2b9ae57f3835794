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
from expfam_jax.models._gaussian_process.inputs import Inputs
from expfam_jax.models._gaussian_process.posterior import method_for
from expfam_jax.models._gaussian_process.process import Process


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

    def attach(self, process: Process, inputs: Inputs) -> Process:
        """The same process, as a function of its inputs."""
        moved = self.moved(inputs)
        if _captures_tracer(inputs.kernel, inputs.x):  # which a custom derivative would not see
            solved = _solved(moved)
            solved = jax.tree.map(lambda a: nan_unless(jnp.isfinite(process.mean), a), solved)
        else:
            held = process.mean, process.coefficients, process.factor, process.remainder
            solved = _as_solved(self.moved(lax.stop_gradient(inputs)), held)
        points = moved.x if moved.centres is None else moved.centres.points
        mean, *rest = solved
        return Process._make((moved.kernel, moved.noise, mean, points, *rest, process.count))

    def moved(self, inputs: Inputs) -> Inputs:
        slopes = iter(self.inputs)
        return jax.tree.map(lambda a: self.added(next(slopes), a) if is_floating(a) else a, inputs)


def _captures_tracer(kernel: Kernel, x: Array) -> bool:
    return is_traced(jax.make_jaxpr(lambda k, point: k._diagonal(point))(kernel, x[:1]).consts)


def _solved(inputs: Inputs) -> tuple[Any, ...]:
    """The mean, the coefficients and the two factors."""
    data = inputs.data()
    found = method_for(data).condition(inputs.kernel, data, inputs.noise, inputs.mean)
    return found.mean, found.coefficients, found.factor, found.remainder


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
