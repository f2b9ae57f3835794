"""A fitted kernel density as a member of an ordinary `Family`."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.names import stored_as
from expfam_jax.families import Family
from expfam_jax.families._family import NaturalMember
from expfam_jax.models._kernel_family.nodes import Rule, Space


def family_of(space: Space, cube: Array, key: Array, tolerance: Array) -> Family:
    """Its domain is the η that the nodes can normalise, so that no member is wrong in silence."""
    rule, log_base = _rule(space, cube, key)
    family = Family._of(
        KernelMember,
        log_partition=Partial(Rule.log_partition, rule),
        statistic=Partial(_statistic, space),
        init=np.zeros(rule.features.shape[-1]),
        log_base=Partial(_log_base, space),
        domain=Partial(_is_resolved, rule, tolerance),
        expected_log_base=Partial(_expected_log_base, rule, log_base),
        event_shape=space.event_shape,
    )
    return family._replace(_data=(space, rule))


class KernelMember(NaturalMember):
    """Draws many points at once, since they share their proposals."""

    _exact_domain: ClassVar = False
    _domain_cure: ClassVar = (
        "Here that is where the nodes can normalise the density. Fit with more `nodes`."
    )

    def _sample(self, key: Array, shape: Shape) -> Array:
        space, rule = self._family._data
        count = math.prod(shape[: len(shape) - len(self.batch_shape)])
        eta = jnp.where(self._valid()[..., None], self._eta, jnp.nan)  # which ends the loop at once
        eta = lax.stop_gradient(eta.reshape(-1, eta.shape[-1])).astype(space.loc.dtype)

        def draw(pair: tuple[Array, Array]) -> Array:
            return space.draw(pair[0], rule.log_ceiling(pair[0]), pair[1], count)

        draws = lax.map(draw, (eta, jax.random.split(key, len(eta))))
        return draws.swapaxes(0, 1).reshape(shape + self.event_shape).astype(self._eta.dtype)


@compiled
def _rule(space: Space, cube: Array, key: Array) -> tuple[Rule, Array]:
    nodes = space.nodes(cube, key)
    return space.rule(nodes), space.base.log_prob(nodes[0]).astype(nodes.dtype)


@stored_as("kernel_statistic")
def _statistic(space: Space, x: Array) -> Array:
    return space.evaluate(x[None])[0][0]


@stored_as("kernel_log_base")
def _log_base(space: Space, x: Array) -> Array:
    return space.base.log_prob(x)


@stored_as("kernel_is_resolved")
def _is_resolved(rule: Rule, tolerance: Array, eta: Array) -> Array:
    return rule.error(eta) <= tolerance


@stored_as("kernel_expected_log_base")
def _expected_log_base(rule: Rule, log_base: Array, eta: Array) -> Array:
    return dot(rule.weights(eta), jnp.where(log_base > -jnp.inf, log_base, 0))
