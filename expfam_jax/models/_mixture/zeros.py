"""Chances of zero in `init`, which EM keeps at zero."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import is_traced
from expfam_jax.families import Bernoulli, Binomial, Categorical, Distribution, Family, Multinomial
from expfam_jax.models._mixture.parts import each_part, joined

CHANCES = Bernoulli, Binomial, Categorical, Multinomial


def ruled_out(family: Family, init: Distribution) -> list[Any] | None:
    """For each part, a mask of its chances that are fixed, or None. None if no part has any."""
    masks = []
    for part, own in each_part(family, init):
        mask = None
        if part._member in CHANCES:
            given = own._logits if own._probs is None else own._probs
            given = given if is_traced(given) else np.asarray(given)
            if part._member in (Categorical, Multinomial):
                mask = given == (-np.inf if own._probs is None else 0)
            elif own._probs is not None:
                mask = (given == 0) | (given == 1)
        masks.append(mask if mask is not None and (is_traced(mask) or mask.any()) else None)
    return None if all(mask is None for mask in masks) else masks


def as_logits(family: Family, member: Distribution) -> Distribution:
    """In the form that the M step gives."""
    parts = (
        own._replace(_logits=own.logits, _probs=None) if part._member in CHANCES else own
        for part, own in each_part(family, member)
    )
    return joined(family, member, parts)  # type: ignore[no-any-return]


def pinned(family: Family, member: Distribution, old: Distribution, masks: Any) -> Distribution:
    """With the `old` chances under the masks. Only `probs` can say that a trial is certain."""
    parts = []
    for (part, own, before), mask in zip(each_part(family, member, old), masks, strict=True):
        if mask is not None and part._member in (Categorical, Multinomial):
            own = own._replace(_logits=jnp.where(mask, -jnp.inf, own.logits))
        elif mask is not None:
            limits = jnp.finfo(own.probs.dtype)
            free = jnp.clip(own.probs, limits.tiny, 1 - limits.epsneg)
            own = own._replace(_logits=None, _probs=jnp.where(mask, before.probs, free))
        parts.append(own)
    return joined(family, member, parts)  # type: ignore[no-any-return]
