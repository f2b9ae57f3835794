"""Gradient descent in the Fisher metric of a family, with steps that stay in its domain."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from expfam_jax._core.arrays import as_numbers, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import nan_unless


@runtime_checkable
class Geometry(Protocol):
    """What is needed of a `Family`: a pytree whose traced methods give NaN outside the domain."""

    def log_partition(self, eta: Any) -> Array: ...

    def _solve_fisher(self, eta: Array, vector: Array) -> Array: ...


def natural_gradient(
    family: Any, learning_rate: optax.ScalarOrSchedule = 1.0
) -> optax.GradientTransformation:
    """The update −learning_rate · F(η)⁻¹ · gradient, where F is the Hessian of A.

    The parameters are natural parameters η of shape (..., k), or a pytree of them, and `update`
    needs them. The step is shortened as by `keep_in_domain`. In a chain, put momentum and clipping
    after it, and end with `keep_in_domain`.

    A member whose gradient is not finite gets an update of NaN. An η outside the domain raises
    ValueError, or gives NaN under a transform.

    Args:
        family: A `Family`, or a pytree of them laid out as the parameters are. Each stands for all
            the arrays at or below its place.
        learning_rate: A number or an optax schedule. On the negative evidence lower bound of a
            conjugate model, a step of one lands on the posterior.
    """
    if not callable(learning_rate):
        rate = as_numbers("learning_rate", learning_rate)
        require("learning_rate", rate.ndim == 0, "be one number or a schedule")
        require("learning_rate", (rate >= 0) & (rate < jnp.inf), "be finite and not negative", rate)
    return optax.chain(optax.scale_by_learning_rate(learning_rate), _for_each(family, _step))


def keep_in_domain(family: Any) -> optax.GradientTransformation:
    """Shorten any update that would take η out of its domain. It must stand last in a chain.

    Such an update is cut to between a quarter and a half of the way to the edge, for each member
    of a batch on its own. One that is not finite becomes NaN; the others pass unchanged.

    Args:
        family: As for `natural_gradient`.
    """
    return _for_each(family, _shorten)


def _for_each(
    family: Any, rule: Callable[[Geometry, Array, Array], Array]
) -> optax.GradientTransformation:
    """Apply `rule(family, eta, update)` to each array of the parameters."""
    places, _ = jax.tree.flatten_with_path(family, is_leaf=lambda node: isinstance(node, Geometry))
    if not places or not all(isinstance(found, Geometry) for _, found in places):
        raise TypeError(
            f"`family` must be a Family or a pytree of them, but it is {family!r}. For a member "
            "`d`, pass `d.family`."
        )

    def checked_family(path: KeyPath, eta: Any) -> Geometry:
        # By path and not by structure, since `optax.multi_transform` blanks out other leaves.
        name = f"params{keystr(path)}"
        for place, found in places:
            if path[: len(place)] == place:
                _require_natural(name, found, eta)
                return found
        raise ValueError(
            f"`family` has no entry for `{name}`. Give each η a family, and send other parameters "
            "to another optimiser with `optax.multi_transform`."
        )

    def one(path: KeyPath, eta: Array, update: Array) -> Array:
        if jnp.shape(update) != jnp.shape(eta):
            raise ValueError(
                f"The gradient of `params{keystr(path)}` must have its shape, {jnp.shape(eta)}, "
                f"but has shape {jnp.shape(update)}."
            )
        return rule(checked_family(path, eta), eta, update)

    def init(params: Any) -> optax.EmptyState:
        jax.tree.map_with_path(checked_family, params)
        return optax.EmptyState()

    def update(updates: Any, state: optax.OptState, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("This optimiser needs η: call `update(gradient, state, params)`.")
        return jax.tree.map_with_path(one, params, updates), state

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


@compiled
def _step(family: Geometry, eta: Array, descent: Array) -> Array:
    return _shorten(family, eta, family._solve_fisher(eta, descent.astype(eta.dtype)))


@compiled
def _shorten(family: Geometry, eta: Array, step: Array) -> Array:
    step = step.astype(eta.dtype)
    sound = (jnp.isfinite(step).all(axis=-1) & jnp.isfinite(family.log_partition(eta)))[..., None]
    return nan_unless(sound, step * _share(family, *lax.stop_gradient((eta, step)), sound))


def _share(family: Geometry, eta: Array, step: Array, sound: Array) -> Array:
    """How much of each step to take: a power of two, so that the point tested is the one reached.

    A shortened step must leave room for as much again, or it could end a rounding from the edge.
    """

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        share, pending, had_room = carry
        inside = jnp.isfinite(family.log_partition(eta + share * step))[..., None]
        pending &= ~(inside & had_room) & (share > 0)
        return jnp.where(pending, share / 2, share), pending, inside

    start = jnp.ones(sound.shape, eta.dtype), sound, sound
    return lax.while_loop(lambda carry: carry[1].any(), halve, start)[0]
