"""Batches of members as points. They become rows here, so that all else sees only arrays."""

from typing import Any, Self

import jax
from jax import Array

from expfam_jax._core.pytree import Pytree
from expfam_jax.families import Distribution, Family


class OnMembers(Pytree):
    """What a kernel needs to take members of a family as its points."""

    family: Family | None
    _like: Distribution | None
    """Without a family, the first member seen. A point is then a member's arguments in a row,
    which keep digits that η would lose."""

    def _read(self, name: str, members: Distribution) -> tuple[Self, Array]:
        """This kernel, now tied to the members' family, and one row for each member."""
        raise NotImplementedError


def reads_members(kernel: Any, x: Any) -> bool:
    """Whether x holds members, or has to because the kernel was fitted on some."""
    return isinstance(x, Distribution) or _is_tied(kernel)


def read_members(kernel: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
    """Turn members into rows, and tie the kernel to their family. Other points pass through.

    With a kernel that is tied already, `y` may be the rows that a model has stored.
    """
    tied = _is_tied(kernel)
    if not (tied or isinstance(x, Distribution) or isinstance(y, Distribution)):
        return kernel, x, y
    points = {"x": x, "y": y}
    arrays = [n for n, v in points.items() if v is not None and not isinstance(v, Distribution)]
    for name, members in points.items():
        if isinstance(members, Distribution):
            if len(members.batch_shape) != 1:
                raise ValueError(
                    f"`{name}` must be members with one batch axis, but its batch shape is "
                    f"{members.batch_shape}. A single member `p` is `p[None]`."
                )
            kernel, points[name] = _read(kernel, name, members)
    if arrays and _is_tied(kernel) and not (tied and arrays == ["y"]):
        raise TypeError(
            f"`{arrays[0]}` must be a batch of members, as the kernel's other points are. To use "
            "rows of natural parameters, build it as `Bhattacharyya(family)`."
        )
    return kernel, points["x"], points["y"]


def read_member_pair(kernel: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
    """As `read_members`, for two single points."""
    if any(isinstance(point, Distribution) and point.batch_shape for point in (x, y)):
        raise ValueError("`x` and `y` must be single members. For batches, use `gram(k, x, y)`.")
    batches = (point[None] if isinstance(point, Distribution) else point for point in (x, y))
    kernel, a, b = read_members(kernel, *batches)
    return kernel, a if a is x else a[0], b if b is y else b[0]


def _parts(kernel: Any) -> list[OnMembers]:
    nodes = jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, OnMembers))
    return [node for node in nodes if isinstance(node, OnMembers)]


def _is_tied(kernel: Any) -> bool:
    return any(part._like is not None for part in _parts(kernel))


def _read(kernel: Any, name: str, members: Distribution) -> tuple[Any, Array]:
    rows = []
    refusal = TypeError(
        f"`{name}` holds members of a family, which {kernel!r} cannot compare. Use "
        f"`Bhattacharyya()`, or its multiples, sums and powers; or pass `{name}.natural`."
    )

    def tie(part: Any) -> Any:
        if not isinstance(part, OnMembers):
            raise refusal
        part, own = part._read(name, members)
        rows.append(own)
        return part

    # Parts with a family and parts without one would want different rows.
    if len({part.family is None for part in _parts(kernel)}) != 1:
        raise refusal
    return kernel._map_terms(tie), rows[0]
