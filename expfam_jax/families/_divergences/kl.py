"""The KL divergence, and what it takes for two members to be of one family."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.labels import common_labels
from expfam_jax._core.rounding import prefers_float64
from expfam_jax.families._base import broadcast_batches
from expfam_jax.families._base.definition import same_arrays, same_definition
from expfam_jax.families._base.rows import over_rows
from expfam_jax.families._distribution import Distribution, require_member


@prefers_float64
def kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) for members of one family, whose batches broadcast.

    It is never negative, and keeps its relative accuracy when p and q are close.

    Raises:
        TypeError: They are not members of the same family.
        ValueError: Their families differ in an array or in a known parameter, such as a count.
            Under a transform the result is NaN.
    """
    p, q = in_one_family(p, q)
    broadcast_batches(p=p.batch_shape, q=q.batch_shape)
    value, same = over_rows(_kl, p, q)
    require_same_values(same, p)
    return value


def in_one_family(p: Distribution, q: Distribution) -> tuple[Distribution, Distribution]:
    """The two in the narrowest family that holds both, as the full normals hold the diagonal."""
    require_member("p", p)
    require_member("q", q)
    if not _alike(p, q):
        pairs = itertools.product(_ever_wider(p), _ever_wider(q))
        p, q = next((pair for pair in pairs if _alike(*pair)), (p, q))
    require_one_family(p=p, q=q)
    return p, q


def _alike(p: Distribution, q: Distribution) -> bool:
    return type(p) is type(q) and same_definition(p._own_family(), q._own_family())


def _ever_wider(member: Distribution) -> list[Distribution]:
    wider = member._generalised()
    return [member] if wider is None else [member, *_ever_wider(wider._named(member._labels))]


def require_one_family(**pair: Distribution) -> None:
    """Refuse two members, given by name, unless their families have one definition."""
    for name, member in pair.items():
        require_member(name, member)
    (first, p), (second, q) = pair.items()
    common_labels((first, p._labels), (second, q._labels))
    if not _alike(p, q):
        raise TypeError(
            f"`{first}` and `{second}` must be members of one family, but {first} is from "
            f"{p.family} and {second} from another, {q.family}."
        )


def require_same_values(
    same: Array | None, p: Distribution, name: str = "q", other: str = "p"
) -> None:
    """Refuse members whose family's arrays or known parameters are not the `same` as p's."""
    if same is not None:
        what = " and ".join(f"`{known}`" for known in p._own_family()._known) or "arrays"
        cure = "Members that differ in that are from different exponential families."
        must = f"be from a family that holds the same {what} as that of `{other}`"
        require(name, same, must, cure=cure)


@compiled
def _kl(p: Distribution, q: Distribution) -> tuple[Array, Array | None]:
    """The divergence, and where the families agree, or None if they cannot differ."""
    dtype = p._dtype(*jax.tree.leaves(q))
    p, q = p._cast(dtype), q._cast(dtype)
    ours, theirs = p._own_family(), q._own_family()
    same = same_arrays(ours, theirs) & (p._kl_across_known or ours._knows_as(theirs))
    checked = ours._arrays() and not p._kl_across_known
    valid = p._valid() & q._valid() & same
    same = jnp.broadcast_to(same, valid.shape) if same.ndim else same
    return nan_unless(valid, p._kl(q)), same if checked else None
