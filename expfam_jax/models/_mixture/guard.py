"""A mixture's M step, and what it does where a component's likelihood has no maximum.

That happens when its mean statistic μ is on the boundary, and there are two cases. The likelihood
may be bounded, as for a Poisson component of zeros: then the nearest member that exists is as good
as a maximum. Or it may grow without limit, as for a normal on one point: that is a collapse, and
the component stays as it was. Neither lowers the likelihood by more than the family can resolve.

A tells them apart. Move μ a share s of the way to the mean of all the data. As s goes to zero,
KL(μₛ ‖ μ₂ₛ) vanishes like s in the first case, and tends to a constant in the second.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.errors import Status
from expfam_jax.families import Distribution, Family, MultivariateNormal
from expfam_jax.families._base import trailing
from expfam_jax.families._fitting.summary import Summary, _solve, combine
from expfam_jax.models._mixture.parts import NORMALS, attached, counted, each_part, joined
from expfam_jax.models._mixture.passes import WIDE

# Between the ratios of successive divergences: ½ if the likelihood is bounded, and 1 if not.
_BOUNDED = 0.75
# EM is slow to leave a boundary, so a start keeps this far from it.
_START_SHARE = 1 / 16


def maximize(
    family: Family, summary: Summary, pooled: Summary, old: Distribution, starting: Array
) -> tuple[Distribution, Array]:
    """One component's next member, and whether it has collapsed or is empty."""
    steps = [
        _maximize(part, ours, whole, before, starting)
        for part, ours, whole, before in each_part(family, summary, pooled, old)
    ]
    members, collapsed = zip(*steps, strict=True)
    return joined(family, old, members), jnp.any(jnp.stack(collapsed))


def _maximize(
    family: Family, summary: Summary, pooled: Summary, old: Distribution, starting: Array
) -> tuple[Distribution, Array]:
    def towards_pooled(share: Array) -> tuple[Distribution, Array]:
        blend = combine(counted(summary, 1 - share), counted(pooled, share))
        member, status = _solve(blend._replace(family=family))
        return member, status == Status.OK

    dtype = summary.count.dtype
    eps = float(jnp.finfo(dtype).eps)
    s = eps ** (1 / 3)
    # A normal's likelihood is never bounded, which saves six factorisations.
    small = [] if family._member in NORMALS else [eps**2, eps**0.75, eps**0.5, s, 2 * s, 4 * s]
    shares = np.array([0, *small, _START_SHARE], dtype)
    each = partial(jax.vmap(towards_pooled), jnp.asarray(shares))
    if family._member is MultivariateNormal and old.event_shape[0] > WIDE:

        def unmoved() -> Any:  # only a start needs the second
            return jax.tree.map(lambda a: jnp.stack([a, a]), towards_pooled(shares[0]))

        each = partial(jax.lax.cond, starting, each, unmoved)
    trials, solved = each()

    def trial(index: int | slice) -> Distribution:
        return attached(jax.tree.map(lambda leaf: leaf[index], trials), family)

    held, inside = ~solved[0], solved[0] & (summary.count > 0)
    if small:
        near, far = trial(slice(4, 6))._kl(trial(slice(5, 7)))
        held &= ~(near <= _BOUNDED * far)
        # A categorical member exists on the boundary too.
        inside &= jnp.all(jnp.isfinite(trial(0)._natural()), axis=-1)
    held |= summary.count == 0
    choice = jnp.where(starting, jnp.where(inside, 0, len(shares) - 1), jnp.argmax(solved, axis=0))
    held = jnp.where(starting, ~inside & ~solved[-1], held)

    def pick(tried: Array, before: Array) -> Array:
        after = jnp.take_along_axis(tried, trailing(choice[None], tried.ndim), axis=0)[0]
        return jnp.where(trailing(held, before.ndim), before, after)

    return jax.tree.map(pick, trials, old), jnp.any(held)
