"""Gradient descent in the Fisher metric of a family, with steps that stay in its domain."""

from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from expfam_jax._core.arrays import as_numbers, require
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.namespace import dot
from expfam_jax.optimize._factor import inverse_factor


@runtime_checkable
class Geometry(Protocol):
    """What is needed of a `Family`: a pytree whose traced methods give NaN outside the domain."""

    def log_partition(self, eta: Any) -> Array: ...

    def fisher(self, eta: Any) -> Array: ...


def natural_gradient(
    family: Any, learning_rate: optax.ScalarOrSchedule = 1.0
) -> optax.GradientTransformation:
    """The update −learning_rate · F(η)⁻¹ · gradient, where F is the Hessian of A.

    The parameters are natural parameters η of shape (..., k), or a pytree of them, and `update`
    needs them. A step that would leave the domain is cut to between a quarter and a half of the
    way to its edge, for each member of a batch on its own. **Put it last in a chain**, after any
    clipping or momentum: whatever lengthens or turns the step later is not checked.

    A member whose gradient is not finite gets an update of NaN. An η outside the domain raises
    ValueError, or gives NaN under a transform.

    Args:
        family: A `Family`, or a pytree of them laid out as the parameters are. Each stands for all
            the arrays at or below its place.
        learning_rate: A number or an optax schedule. On the negative evidence lower bound of a
            conjugate model, a step of one lands on the posterior.
    """
    places, _ = jax.tree.flatten_with_path(family, is_leaf=lambda node: isinstance(node, Geometry))
    if not places or not all(isinstance(found, Geometry) for _, found in places):
        raise TypeError(
            f"`family` must be a Family or a pytree of them, but it is {family!r}. For a member "
            "`d`, pass `d.family`."
        )
    if not callable(learning_rate):
        rate = as_numbers("learning_rate", learning_rate)
        require("learning_rate", rate.ndim == 0, "be one number or a schedule")
        require("learning_rate", (rate >= 0) & (rate < jnp.inf), "be finite and not negative", rate)
    scale = optax.scale_by_learning_rate(learning_rate)

    def checked_family(path: KeyPath, eta: Any) -> Geometry:
        # By path and not by structure, since `optax.multi_transform` blanks out other leaves.
        name = f"params{keystr(path)}"
        for place, found in places:
            if path[: len(place)] == place:
                _require_natural(name, found, eta)
                return found
        raise ValueError(
            f"`family` has no entry for `{name}`. Give each η an array and a family, and send "
            "other parameters to another optimiser with `optax.multi_transform`."
        )

    def init(params: Any) -> optax.OptState:
        jax.tree.map_with_path(checked_family, params)
        return scale.init(params)

    def update(updates: Any, state: optax.OptState, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("`natural_gradient` needs η: call `update(gradient, state, params)`.")

        def one(path: KeyPath, eta: Array, descent: Array) -> Array:
            if jnp.shape(descent) != jnp.shape(eta):
                raise ValueError(
                    f"The gradient of `params{keystr(path)}` must have its shape, "
                    f"{jnp.shape(eta)}, but has shape {jnp.shape(descent)}."
                )
            return _step(checked_family(path, eta), eta, descent)

        descent, state = scale.update(updates, state)
        return jax.tree.map_with_path(one, params, descent), state

    return optax.GradientTransformation(init, update)


def _require_natural(name: str, family: Geometry, eta: Any) -> None:
    if jnp.ndim(eta) == 0 or not jnp.issubdtype(eta.dtype, jnp.floating):
        raise TypeError(
            f"`{name}` must be a floating array of shape (..., k), such as `member.natural`, but "
            f"it is {eta!r}."
        )
    try:
        batch = family.log_partition(eta).shape
    except ValueError as error:
        raise ValueError(f"`{name}` is not a natural parameter of {family!r}: {error}") from None
    if batch != eta.shape[:-1]:
        raise ValueError(
            f"`{name}` must have one η for each of its family's known parameters, a batch of shape "
            f"{batch}, but has shape {eta.shape}."
        )


@jax.jit
def _step(family: Geometry, eta: Array, descent: Array) -> Array:
    solve = jnp.vectorize(_solve, signature="(k,k),(k)->(k)")
    step = solve(family.fisher(eta).astype(eta.dtype), descent.astype(eta.dtype))
    finite = jnp.isfinite(step).all(axis=-1, keepdims=True)
    share = _share(family, *lax.stop_gradient((eta, step)), finite)
    return nan_unless(finite, share * step)


def _solve(fisher: Array, vector: Array) -> Array:
    factor = inverse_factor(lax.stop_gradient(fisher))
    return lax.custom_linear_solve(
        lambda v: dot(fisher, v), vector, lambda _, v: dot(factor, dot(v, factor)), symmetric=True
    )


def _share(family: Geometry, eta: Array, step: Array, finite: Array) -> Array:
    """How much of each step to take: a power of two, so that the point tested is the one reached.

    A shortened step must leave room for as much again, or it could end a rounding from the edge.
    """

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        share, pending, had_room = carry
        inside = jnp.isfinite(family.log_partition(eta + share * step))[..., None]
        pending &= ~(inside & had_room) & (share > 0)
        return jnp.where(pending, share / 2, share), pending, inside

    start = jnp.ones(finite.shape, eta.dtype), finite, finite
    return lax.while_loop(lambda carry: carry[1].any(), halve, start)[0]
