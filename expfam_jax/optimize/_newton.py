"""Damped Newton steps that recycle their Hessian, as an optax transformation."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from expfam_jax._core.arrays import Array, Flag, Scalar, dot
from expfam_jax._core.pickling import versioned
from expfam_jax._core.public import Late
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._objective import Evaluation, Solved
from expfam_jax.optimize._search import Search, narrow

if TYPE_CHECKING:
    import optax
else:
    optax = Late("optax")

# Where the curvature vanishes, a coordinate's first trial moves by about this times 1 + |x|.
_REACH = 30.0
# The quadratic model is trusted for this many standard deviations, in the Hessian's metric, or
# until some coordinate has changed by half, whichever is further.
_TRUST = 4.0


class Metric(NamedTuple):
    """The local geometry: `whitener` S has SSᵀ ≈ H⁻¹, and `scale` is the root of H's diagonal.

    Where H is never formed, S is diagonal, and held as a vector.
    """

    whitener: Array
    scale: Array

    def white(self, grad: Array) -> Array:
        return grad * self.whitener if self.whitener.ndim == 1 else dot(grad, self.whitener)


@versioned
class NewtonState(NamedTuple):
    """The last point accepted, and the search for the next along `direction`."""

    x: Array
    value: Array | np.floating
    grad: Array
    metric: Metric
    direction: Array
    white_direction: Array
    search: Search
    """With no trials, the point to evaluate next is x itself."""
    refresh: Flag
    """Whether the next evaluation must bring the Hessian."""
    accepted: Flag
    """Whether the last evaluation was accepted."""

    @property
    def trial(self) -> Array:
        return self.x + self.search.length * self.direction

    def at(self, x: Array) -> "NewtonState":
        """Ask for the Hessian at x, and move there whatever its value."""
        search = jax.tree.map(jnp.zeros_like, self.search)
        direction = jnp.zeros_like(x)
        return self._replace(x=x, direction=direction, search=search, refresh=jnp.array(True))


def damping(x: Array, grad: Array) -> Array:
    """What is added to the Hessian's diagonal. It fades, so convergence stays quadratic."""
    return abs(grad) / (_REACH * (1 + abs(x)))


def measure(hessian: jax.Array, x: Array, grad: Array) -> Metric:
    return Metric(inverse_factor(hessian, damping(x, grad)), jnp.sqrt(abs(jnp.diagonal(hessian))))


def first_state(x: Array, matrix_free: bool = False) -> NewtonState:
    """In NumPy, so that a loop in Python need not compile for it."""
    zero, zeros, ones = np.zeros((), x.dtype), np.zeros(x.size, x.dtype), np.ones(x.size, x.dtype)
    metric = Metric(ones if matrix_free else np.diag(ones), ones)
    search = Search(zero, zero, zero, np.int32(0))
    return NewtonState(x, zero, zeros, metric, zeros, zeros, search, np.True_, np.False_)


def _consider(
    state: NewtonState, x: Array, found: Evaluation, reuse: Scalar, value_noise: Scalar
) -> NewtonState:
    """Accept the trial x and aim at the next, or else backtrack."""
    value, grad, hessian, _ = found
    noise = value_noise + 8 * jnp.finfo(x.dtype).eps * (1 + abs(state.value))
    slopes = dot(grad, state.direction), dot(state.grad, state.direction)
    passed, search = narrow(state.search, value - state.value, *slopes, noise)
    here = state._replace(x=x, value=value, grad=grad, accepted=jnp.array(True))

    def accept() -> NewtonState:
        if hessian is None:
            return _without_hessian(here, state.grad, reuse)
        if isinstance(reuse, int | float) and reuse == 0 and not isinstance(hessian, Solved):
            return _with_hessian(here, hessian)
        return jax.lax.cond(
            state.refresh,
            lambda: _with_hessian(here, hessian)._replace(refresh=jnp.array(False)),
            lambda: _without_hessian(here, state.grad, reuse),
        )

    def backtrack() -> NewtonState:
        return state._replace(search=search, accepted=jnp.array(False))

    return jax.lax.cond(passed | (state.search.trials == 0), accept, backtrack)


def _with_hessian(state: NewtonState, hessian: Any) -> NewtonState:
    if isinstance(hessian, Solved):
        direction, length, diagonal = hessian
        unit = jax.lax.rsqrt(diagonal + damping(state.x, state.grad) + jnp.finfo(length.dtype).tiny)
        # The diagonal understates the error where constraints are related; the step shows how far.
        understated = length / jnp.linalg.norm(state.grad * unit)
        metric = Metric(unit * jnp.fmax(understated, 1), jnp.sqrt(diagonal))
        return _aim(state._replace(metric=metric), state.grad, direction, length)
    metric = measure(hessian, state.x, state.grad)
    white = metric.white(state.grad)
    direction = dot(metric.whitener, white)
    length = jnp.sqrt(abs(dot(direction, dot(hessian, direction))))
    return _aim(state._replace(metric=metric), white, direction, length)


def _without_hessian(state: NewtonState, last_grad: Array, reuse: Scalar) -> NewtonState:
    """Go on by BFGS if the last step did well, and else ask for the Hessian here."""
    whitener, scale = state.metric
    if whitener.ndim == 1:
        return state.at(state.x)
    before, after, length = dot(last_grad, whitener), dot(state.grad, whitener), state.search.length
    shrunk = (jnp.linalg.norm(after) < reuse * jnp.linalg.norm(before)) & (length == 1)
    whitener = _bfgs(whitener, length * state.white_direction, after - before)
    state, white = state._replace(metric=Metric(whitener, scale)), dot(state.grad, whitener)
    return jax.lax.cond(
        shrunk,
        lambda: _aim(state, white, dot(whitener, white), jnp.linalg.norm(white)),
        lambda: state.at(state.x),
    )


def _aim(state: NewtonState, white: Array, direction: Array, length: Scalar) -> NewtonState:
    """Start a search against `direction`, which is `length` standard deviations long."""
    ratios = jnp.where(direction == 0, jnp.inf, abs(state.x / direction))
    share = jnp.minimum(1, jnp.maximum(_TRUST / length, jnp.min(ratios, initial=jnp.inf) / 2))
    number = np.dtype(direction.dtype).type
    search = Search(number(1), number(0), number(np.inf), np.int32(1))
    return state._replace(
        direction=-share * direction, white_direction=-share * white, search=search
    )


def _bfgs(whitener: Array, move: Array, change: Array) -> Array:
    """BFGS in product form, from a move and the gradient's change, both in whitened terms."""
    length = jnp.linalg.norm(move)
    unit, change = move / length, change / length
    curvature = dot(unit, change)
    updated = whitener + jnp.outer(
        dot(whitener, unit), unit / jnp.sqrt(curvature) - change / curvature
    )
    # A pair that disagrees this much with the metric is rounding noise, or a zero step.
    return jnp.where((curvature > 0.02) & (curvature < 50), updated, whitener)


def newton(*, reuse: float | jax.Array = 0.0) -> "optax.GradientTransformationExtraArgs":
    """A Newton-type optimiser for smooth convex functions, with a line search.

    The gradient is preconditioned by the inverse Hessian, damped where that is singular.
    `update(grad, state, params, value=..., value_fn=...)` takes the extra arguments of
    `optax.lbfgs`, and optionally `hessian_fn`, which maps `params` to a matrix over the flattened
    parameters and defaults to `jax.hessian(value_fn)`. Outside its domain, `value_fn` may return
    NaN or infinity. Further keywords go to those of the two functions that take them.

    With `hessian=` in the place of both functions, the optimiser calls nothing. Each update is then
    one trial of the line search, and may lead back. The matrix is read only if `state.refresh`.

    Args:
        reuse: While each step shrinks the whitened gradient below this share of what it was, the
            last Hessian is kept up to date by BFGS and none is computed. Zero is Newton's method;
            about 0.5 suits a Hessian that costs many gradients.
    """
    if isinstance(reuse, int | float) and not 0 <= reuse < 1:
        raise ValueError(f"`reuse` must be at least 0 and below 1, but it is {reuse}.")

    def init(params: Any) -> NewtonState:
        # `optax.value_and_grad_from_state` reads `grad`, and takes an infinite value for unknown.
        state = jax.tree.map(jnp.asarray, first_state(ravel_pytree(params)[0]))
        zeros = jax.tree.map(jnp.zeros_like, params)
        return state._replace(value=state.value + jnp.inf, grad=zeros)

    def update(
        updates: Any,
        state: NewtonState,
        params: Any,
        *,
        value: jax.Array,
        value_fn: Callable[[Any], jax.Array] | None = None,
        hessian_fn: Callable[[Any], jax.Array] | None = None,
        hessian: Any = None,
        value_noise: Scalar = 0.0,
        **extra: Any,
    ) -> tuple[Any, NewtonState]:
        (x, unravel), (grad, _) = ravel_pytree(params), ravel_pytree(updates)
        if value_fn is None:
            if hessian is None:
                raise TypeError("`newton` needs `value_fn`, or else `hessian`, in each update.")
            state = state._replace(grad=ravel_pytree(state.grad)[0])
            state = _consider(state, x, Evaluation(value, grad, hessian), reuse, value_noise)
            return unravel(state.trial - x), state._replace(grad=unravel(state.grad))  # type: ignore[arg-type]

        def flat_fn(x: jax.Array) -> jax.Array:
            return value_fn(unravel(x), **_taken_by(value_fn, extra)).astype(x.dtype)

        def fresh() -> NewtonState:
            if hessian_fn is None:
                return _with_hessian(here, jax.hessian(flat_fn)(x))
            return _with_hessian(here, hessian_fn(params, **_taken_by(hessian_fn, extra)))

        def kept() -> NewtonState:  # a chain may have changed the last step, so aim from here
            white = here.metric.white(grad)
            return _aim(here, white, dot(here.metric.whitener, white), jnp.linalg.norm(white))

        def try_next(state: NewtonState) -> NewtonState:
            found = Evaluation(*jax.value_and_grad(flat_fn)(state.trial))
            return _consider(state, state.trial, found, reuse, value_noise)

        here = state._replace(x=x, value=jnp.asarray(value, x.dtype), grad=grad)
        aimed = jax.lax.cond(state.refresh, fresh, kept)
        aimed = aimed._replace(refresh=jnp.array(False), accepted=jnp.array(False))
        state = jax.lax.while_loop(lambda state: ~state.accepted, try_next, aimed)
        return unravel(state.x - x), state._replace(grad=unravel(state.grad))  # type: ignore[arg-type]

    return optax.GradientTransformationExtraArgs(init, update)


def _taken_by(fn: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    """A chain hands every keyword to all its members, so some are meant for others."""
    _, *parameters = inspect.signature(fn).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return {name: value for name, value in extra.items() if name != "grad"}
    return {p.name: extra[p.name] for p in parameters if p.name in extra}
