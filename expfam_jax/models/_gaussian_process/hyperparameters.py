"""Choosing a kernel's hyperparameters and the noise by the marginal likelihood."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_threads
from expfam_jax._core.errors import Status
from expfam_jax._core.public import Late
from expfam_jax._core.pytree import Pytree, static
from expfam_jax.kernels import Constant, Kernel
from expfam_jax.kernels._matrices.padded import diagonal
from expfam_jax.models._gaussian_process import exact, matrix_free

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")

# A fitted noise stays above this share of the spread of y, so that the factor exists.
_LEAST_NOISE = 1e-4
_SCANNED, _SAMPLED = 500, 2000
_MEMORY = 20


class Unpack(Pytree):
    """From a vector of logarithms to the kernel and the noise. Zeros give those that it holds."""

    kernel: Kernel
    noise: Array
    floor: Array
    """That of a fitted noise, and else None."""
    optimize: bool = static()

    @classmethod
    def of(cls, kernel: Kernel, x: Array, spread: Any, noise: Any, optimize: bool) -> "Unpack":
        if optimize:
            size = float(diagonal(kernel, x).mean())
            kernel = (Constant(spread**2 / (size or 1)) * kernel)._prepared(x.shape[1:], x.dtype)
        if noise is None:
            return cls(kernel, *np.array([spread / 3, _LEAST_NOISE * spread]), optimize)  # type: ignore[call-arg]
        return cls(kernel, noise, None, optimize)  # type: ignore[arg-type]

    def names(self) -> list[str]:
        """That of each entry of the vector."""
        found: list[str] = []
        if self.optimize:
            _mapped(self.kernel, lambda name, value: found.extend([name] * value.size) or value)  # type: ignore[func-returns-value]
        return found + ["noise"] * (self.floor is not None)

    @compiled
    def __call__(self, u: Array) -> tuple[Kernel, Array]:
        entries: Iterator[Array] = iter(jnp.exp(u))

        def scaled(_: str, value: Array) -> Array:
            return value * jnp.stack([next(entries) for _ in range(value.size)]).reshape(
                value.shape
            )

        kernel = _mapped(self.kernel, scaled) if self.optimize else self.kernel
        if self.floor is None:
            return kernel, self.noise
        return kernel, jnp.hypot(self.noise * next(entries), self.floor)


def _mapped(kernel: Kernel, fn: Callable[[str, Array], Array]) -> Kernel:
    """Apply `fn` to each hyperparameter of the library's kernels, however they are joined."""
    own = {d.name: fn(d.name, getattr(kernel, d.name)) for d in kernel._domains}
    parts = {n: _mapped(v, fn) for n, v in sorted(vars(kernel).items()) if isinstance(v, Kernel)}
    return kernel._replace(**own, **parts)


def choose(
    unpack: Unpack,
    x: Array,
    y: Array,
    mean: Any,
    direct: bool,
    limits: tuple[float, int],
    on_step: Any,
) -> tuple[Array, Status, int]:
    """The logarithms, the status and the steps. Without a factor, a sample goes first."""
    u = _best_start(*_sample(unpack, x, y, _SCANNED), mean)
    sample = _sample(unpack, x, y, len(y) if direct else _SAMPLED)
    u, status, steps = _ascend(*sample, mean, u, limits, on_step)
    if direct:
        return u, status, steps
    for more in range(1, limits[1] + 1):
        step, length = matrix_free.scoring_step(unpack, u, x, y, mean)
        u = u + step
        if on_step is not None:
            on_step(length)
        if length**2 < 0.1 + 6 * len(u) / matrix_free.PROBES:  # the probes' own noise
            return u, Status.OK, steps + more
    return u, Status.MAX_STEPS, steps + limits[1]


def _sample(unpack: Unpack, x: Any, y: Any, size: int) -> tuple[Unpack, exact.Data]:
    rows: Any = (
        np.random.default_rng(0).choice(len(y), size, replace=False) if size < len(y) else ...
    )
    data, noise = exact.Data.of(np.asarray(x)[rows], np.asarray(y)[rows]), np.asarray(unpack.noise)
    return unpack._replace(noise=data.along(noise[rows]) if noise.ndim else noise), data


def _best_start(unpack: Unpack, data: exact.Data, mean: Any) -> Any:
    """Far from the data's own scale the likelihood is level, so try lengthscales far and wide."""
    lengths, noise = (np.array(unpack.names()) == name for name in ("lengthscale", "noise"))
    powers = sorted(range(-12, 17), key=abs) if lengths.any() else [0]
    starts = np.array([a * lengths + b * noise for a in powers for b in (0.0, -2.0)])
    losses = list(map(float, in_threads(lambda u: _loss(u, unpack, data, mean), list(starts))))
    return starts[np.argmin(np.nan_to_num(losses, nan=np.inf))]


def _ascend(
    unpack: Unpack, data: exact.Data, mean: Any, u: Any, limits: tuple[float, int], on_step: Any
) -> tuple[Array, Status, int]:
    state, last = _first_state(u), np.inf
    for steps in range(1, limits[1] + 1):
        following, state, *found = _step(u, state, unpack, data, mean)
        value, grad = map(np.asarray, found)
        if not np.isfinite(value):
            return u, Status.STALLED, steps
        u, slope = np.asarray(following), abs(grad).max()
        if on_step is not None:
            on_step(slope)
        if slope <= limits[0] or last - value <= 1e-12:
            # With next to no noise, rounding ends the search before the slope is level.
            return u, Status.OK if slope <= limits[0] ** 0.5 else Status.STALLED, steps
        last = float(value)
    return u, Status.MAX_STEPS, limits[1]


@compiled
def _loss(u: Array, unpack: Unpack, data: exact.Data, mean: Any) -> Array:
    kernel, noise = unpack(u)
    return -exact.condition(kernel, data, noise, mean, slope_only=True).log_likelihood / data.count


@compiled
def _first_state(u: Array) -> list[Array]:
    """Between steps the state is only its arrays, so that optax need not be imported."""
    return _arrays(optax.lbfgs(memory_size=_MEMORY).init(u))


@compiled
def _step(u: Array, arrays: list[Array], *given: Any) -> tuple[Array, list[Array], Array, Array]:
    """The next point and state, and the loss and its gradient there."""

    def loss(u: Array) -> Array:
        return _loss(u, *given)

    optimizer = optax.lbfgs(memory_size=_MEMORY)
    state = jax.tree.unflatten(jax.tree.structure(optimizer.init(u)), arrays)
    value, grad = optax.value_and_grad_from_state(loss)(u, state=state)
    updates, state = optimizer.update(grad, state, u, value=value, grad=grad, value_fn=loss)
    found = (optax.tree.get(state, name) for name in ("value", "grad"))
    return optax.apply_updates(u, updates), _arrays(state), *found  # type: ignore[return-value]


def _arrays(state: Any) -> list[Array]:
    """None is weakly typed, or the second step would compile again."""
    return [jax.lax.convert_element_type(leaf, leaf.dtype) for leaf in jax.tree.leaves(state)]
