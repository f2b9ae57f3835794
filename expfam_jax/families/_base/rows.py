"""Padding the first batch axis of members and points, for work that treats each entry alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax._core.padding import can_pad, padded, padded_size, unpadded
from expfam_jax.families._base.batching import batch_leaves, batch_of

# Copying a JAX array with more entries takes about as long as a simple formula on it.
_COPIED = 2**18
# An entry that needs a quadrature costs as much as so many others.
_NUMERICAL = 256


def over_rows(core: Callable[..., Any], *operands: Any, costly: bool = False) -> Any:
    """`core` of members, and of arrays given as (array, axes in one point).

    Their batches must broadcast. Each array in the result must have the whole batch as its first
    axes, or else no axis.
    """
    values = [a[0] if isinstance(a, tuple) else a for a in operands]
    batches = [batch_of(*a) if isinstance(a, tuple) else a.batch_shape for a in operands]
    ndim = max(map(len, batches))
    long = [i for i, batch in enumerate(batches) if len(batch) == ndim > 0 and batch[0] > 1]
    rows = size = batches[long[0]][0] if long else 1
    if long and can_pad(values):
        numerical = any(getattr(value, "_numerical", False) for value in values)
        leaves = [leaf for i in long for leaf in _leaves(values[i])]
        if all(_is_worth_copying(leaf, costly or numerical) for leaf in leaves):
            entries = max(*map(math.prod, batches), *(leaf.size for leaf in leaves))
            size = padded_size(rows, entries / rows * (_NUMERICAL if numerical else 1))
    for i, value in enumerate(values):
        if _is_member(value) and value._labels is not None:  # or each naming would compile anew
            values[i] = value = value._replace(_labels=None)
        if isinstance(value, np.ndarray | jax.Array):
            values[i] = padded(value, size if i in long else len(value)) if value.ndim else value
        elif i in long and size > rows:
            values[i] = value._map(lambda leaf: padded(leaf, size))
    result = core(*values)
    if size == rows:
        return result

    def cut(part: Any) -> Any:
        if _is_member(part):  # which may hold a family's arrays too
            return part._map(cut)
        return unpadded(part, rows) if part.ndim else part

    return jax.tree.map(cut, result, is_leaf=_is_member)


def _is_member(value: Any) -> bool:
    return hasattr(value, "_map")


def _leaves(value: Any) -> list[Any]:
    return batch_leaves(value) if _is_member(value) else [value]


def _is_worth_copying(leaf: Any, costly: bool) -> bool:
    """A copy of a weakly typed array would have a precision of its own."""
    if not isinstance(leaf, jax.Array):
        return True
    return not leaf.weak_type and (costly or leaf.size <= _COPIED)
