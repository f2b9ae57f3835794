"""Choosing a kernel's hyperparameters and the noise by the marginal likelihood."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_threads
from expfam_jax._core.errors import Status, nan_unless
from expfam_jax._core.public import Late
from expfam_jax._core.pytree import Pytree, static
from expfam_jax.kernels import Constant, Kernel
from expfam_jax.kernels._matrices.padded import diagonal
from expfam_jax.models._gaussian_process import exact, matrix_free
from expfam_jax.models._gaussian_process.inputs import Inputs
from expfam_jax.models._gaussian_process.posterior import method_for
from expfam_jax.models._gaussian_process.units import in_units_of
from expfam_jax.optimize._drivers import OnStep

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")

# A fitted noise stays above these shares of the spread of y and of the prior's standard deviation,
# so that the factor exists.
_OF_SPREAD, _OF_PRIOR = 1e-4, 2e-6
_SCANNED, _SAMPLED = 500, 2000
_MEMORY = 20

Found = tuple[Any, Status, int]
"""The logarithms of the hyperparameters, the status and the steps."""
Refine = Callable[["Unpack", Any, Inputs, tuple[float, int], OnStep], Found]
"""Goes on from a sample's logarithms, on all the rows."""


class Unpack(Pytree):
    """From a vector of logarithms to the kernel and the noise. Zeros give those that it holds."""

    kernel: Kernel
    noise: Array
    floor: Array | None
    """That of a fitted noise, and else None."""
    peak: Array
    """The point of the largest prior variance, as a row."""
    optimize: bool = static()

    @classmethod
    def of(cls, kernel: Kernel, x: Array, spread: Any, noise: Any, optimize: bool) -> "Unpack":
        variances = diagonal(kernel, x)
        peak = np.asarray(x)[None, int(np.argmax(variances))]
        if optimize:
            size = abs(float(variances.mean()))
            kernel = (Constant(spread**2 / (size or 1)) * kernel)._prepared(x.shape[1:], x.dtype)
        if noise is None:
            noise, floor = np.array([spread / 3, _OF_SPREAD * spread])
            return cls(kernel, noise, floor, peak, optimize)  # type: ignore[arg-type]
        return cls(kernel, noise, None, peak, optimize)  # type: ignore[arg-type]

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
        floor = self.floor**2 + _OF_PRIOR**2 * abs(kernel._diagonal(self.peak)[0])
        return kernel, jnp.sqrt((self.noise * next(entries)) ** 2 + floor)

    def logarithms(self, other: "Unpack") -> np.ndarray:
        """The vector that gives the kernel of another, which differs only in its values."""
        ours, theirs = (np.concatenate(_values(each.kernel)) for each in (self, other))
        ratios = np.divide(theirs, ours, out=np.ones_like(ours), where=ours != 0)
        return np.append(np.log(ratios), [0.0] * (self.floor is not None))


def _mapped(kernel: Kernel, fn: Callable[[str, Array], Array]) -> Kernel:
    """Apply `fn` to each hyperparameter of the library's kernels, however they are joined."""
    own = {d.name: fn(d.name, getattr(kernel, d.name)) for d in kernel._domains}
    parts = {n: _mapped(v, fn) for n, v in sorted(vars(kernel).items()) if isinstance(v, Kernel)}
    return kernel._replace(**own, **parts)


def _values(kernel: Kernel) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    _mapped(kernel, lambda _, value: found.append(np.ravel(value)) or value)  # type: ignore[func-returns-value]
    return found


def choose(
    inputs: Inputs,
    optimize: bool,
    refine: Refine | None,
    limits: tuple[float, int],
    on_step: OnStep,
) -> tuple[Kernel, Array, Status, int]:
    """The kernel, the noise, the status and the steps. With `refine`, a sample goes first."""
    kernel, x, y, noise, mean = inputs[:5]
    values = np.asarray(y)
    residuals = values - (values[0] if mean is None else float(mean))
    if not residuals.any():  # the likelihood would rise without end as the amplitude shrank
        prior = abs(float(diagonal(kernel, x).max())) ** 0.5 or 1.0
        kernel = Constant(1.0) * kernel if optimize else kernel
        return kernel, np.asarray(_OF_SPREAD * prior) if noise is None else noise, Status.OK, 0
    spread = float(residuals.std() if mean is None else np.mean(residuals**2) ** 0.5)
    own = Unpack.of(kernel, x, spread, noise, optimize)
    unpack = Unpack.of(in_units_of(kernel, x), x, spread, noise, True) if optimize else own
    given = unpack.logarithms(own) if optimize else None
    u, status, steps = _search(
        unpack, given, inputs, _SAMPLED if refine else len(y), limits, on_step
    )
    if refine is not None:
        u, ended, more = refine(unpack, u, inputs, limits, on_step)
        status, steps = ended if more else status, steps + more
    kernel, noise = unpack(u)
    return kernel, noise, status, steps


def _search(
    unpack: Unpack,
    given: Any,
    inputs: Inputs,
    size: int,
    limits: tuple[float, int],
    on_step: OnStep,
) -> Found:
    """By the exact likelihood of so many rows.

    The start depends on no units. The user's own, `given`, is used if it beats where that leads.
    """
    x, y, mean = inputs.x, inputs.y, inputs.mean
    few = *_sample(unpack, x, y, _SCANNED), mean
    sample = *_sample(unpack, x, y, size), mean
    start = _best_start(np.zeros(len(unpack.names())), range(-12, 5), *few)[0]
    u, status, steps, loss = ascend(*sample, start, limits, on_step)
    if given is not None:
        start, least = _best_start(given, range(-1, 2), *few)
        if least < np.nan_to_num(float(loss_at(u, *few)), nan=np.inf):
            second = ascend(*sample, start, limits, on_step)
            u, status, _, _ = second if second[3] < loss else (u, status, steps, loss)
            steps += second[2]
    return u, status, steps


def by_scoring(
    unpack: Unpack, u: Any, inputs: Inputs, limits: tuple[float, int], on_step: OnStep
) -> Found:
    """A `Refine` by the likelihood's estimate from conjugate gradients."""
    for more in range(1, limits[1] + 1):
        step, length = matrix_free.scoring_step(unpack, u, inputs.x, inputs.y, inputs.mean)
        u = u + step
        if on_step is not None:
            on_step(length)
        if length**2 < 0.1 + 6 * len(u) / matrix_free.PROBES:  # the probes' own noise
            return u, Status.OK, more
    return u, Status.MAX_STEPS, limits[1]


def _sample(unpack: Unpack, x: Any, y: Any, size: int) -> tuple[Unpack, exact.Data]:
    rows: Any = (
        np.random.default_rng(0).choice(len(y), size, replace=False) if size < len(y) else ...
    )
    data, noise = exact.Data.of(np.asarray(x)[rows], np.asarray(y)[rows]), np.asarray(unpack.noise)
    return unpack._replace(noise=data.along(noise[rows]) if noise.ndim else noise), data


def _best_start(
    origin: np.ndarray, powers: range, unpack: Unpack, data: exact.Data, mean: Any
) -> tuple[np.ndarray, float]:
    """Far from the data's own scale the likelihood is level, so try these powers of e as factors
    on the lengthscales. Returns the best, and its loss."""
    lengths, noise = (np.array(unpack.names()) == name for name in ("lengthscale", "noise"))
    tried = sorted(powers, key=abs) if lengths.any() else [0]
    starts = np.array([origin + a * lengths + b * noise for a in tried for b in (0.0, -2.0)])
    found = map(float, in_threads(lambda u: loss_at(u, unpack, data, mean), list(starts)))
    losses = np.nan_to_num(list(found), nan=np.inf)
    return starts[np.argmin(losses)], losses.min()


def ascend(
    unpack: Unpack,
    data: exact.Data,
    mean: Any,
    u: Any,
    limits: tuple[float, int],
    on_step: OnStep,
    least_gain: float = 1e-12,
) -> tuple[Array, Status, int, float]:
    """The logarithms, the status, the steps and the loss, which is for each row."""
    state, last = _first_state(u), np.inf
    for steps in range(1, limits[1] + 1):
        following, state, *found = _step(u, state, unpack, data, mean)
        value, grad = map(np.asarray, found)
        if not np.isfinite(value):
            return u, Status.STALLED, steps, last
        u, slope = np.asarray(following), abs(grad).max()
        if on_step is not None:
            on_step(slope)
        if slope <= limits[0] or last - value <= least_gain:
            # With next to no noise, rounding ends the search before the slope is level.
            level = slope**2 <= limits[0] or slope**2 <= float(_hidden_gain(u, unpack))
            return u, Status.OK if level else Status.STALLED, steps, float(value)
        last = float(value)
    return u, Status.MAX_STEPS, limits[1], last


@compiled
def loss_at(u: Array, unpack: Unpack, data: exact.Data, mean: Any) -> Array:
    kernel, noise = unpack(u)
    found = method_for(data).condition(kernel, data, noise, mean, slope_only=True)
    return nan_unless(method_for(data).is_solved(found, data), -found.log_likelihood / data.count)


@compiled
def _hidden_gain(u: Array, unpack: Unpack) -> Array:
    """A bound on the loss's rounding, which is that of the prior variance beside the noise's."""
    kernel, noise = unpack(u)
    share = noise.min() ** 2 / abs(kernel._diagonal(unpack.peak)[0])
    return 16 * jnp.finfo(u.dtype).eps / jnp.maximum(share, _OF_PRIOR**2)


@compiled
def _first_state(u: Array) -> list[Array]:
    """Between steps the state is only its arrays, so that optax need not be imported."""
    return _arrays(optax.lbfgs(memory_size=_MEMORY).init(u))


@compiled
def _step(u: Array, arrays: list[Array], *given: Any) -> tuple[Array, list[Array], Array, Array]:
    """The next point and state, and the loss and its gradient there."""

    def loss(u: Array) -> Array:
        return loss_at(u, *given)

    optimizer = optax.lbfgs(memory_size=_MEMORY)
    state = jax.tree.unflatten(jax.tree.structure(optimizer.init(u)), arrays)
    value, grad = optax.value_and_grad_from_state(loss)(u, state=state)
    updates, state = optimizer.update(grad, state, u, value=value, grad=grad, value_fn=loss)
    found = (optax.tree.get(state, name) for name in ("value", "grad"))
    return optax.apply_updates(u, updates), _arrays(state), *found  # type: ignore[return-value]


def _arrays(state: Any) -> list[Array]:
    """None is weakly typed, or the second step would compile again."""
    return [jax.lax.convert_element_type(leaf, leaf.dtype) for leaf in jax.tree.leaves(state)]
