"""Batches of members as points. They become rows here, so that all else sees only arrays."""

from typing import Any

import jax
from jax import Array

from expfam_jax.families._distribution import Distribution
from expfam_jax.kernels._algebra import Binary, Constant, Power
from expfam_jax.kernels._catalogue.bhattacharyya import Bhattacharyya
from expfam_jax.kernels._kernel import Kernel


def reads_members(kernel: Kernel, x: Any) -> bool:
    """Whether x holds members, or has to because the kernel was fitted on some."""
    return isinstance(x, Distribution) or _is_tied(kernel)


def read_members(kernel: Kernel, x: Any, y: Any) -> tuple[Kernel, Any, Any]:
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


def read_member_pair(kernel: Kernel, x: Any, y: Any) -> tuple[Kernel, Any, Any]:
    """As `read_members`, for two single points."""
    if any(isinstance(point, Distribution) and point.batch_shape for point in (x, y)):
        raise ValueError("`x` and `y` must be single members. For batches, use `gram(k, x, y)`.")
    batches = (point[None] if isinstance(point, Distribution) else point for point in (x, y))
    kernel, a, b = read_members(kernel, *batches)
    return kernel, a if a is x else a[0], b if b is y else b[0]


def _parts(kernel: Kernel) -> list[Bhattacharyya]:
    nodes = jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, Bhattacharyya))
    return [node for node in nodes if isinstance(node, Bhattacharyya)]


def _is_tied(kernel: Kernel) -> bool:
    return any(part._like is not None for part in _parts(kernel))


def _read(kernel: Kernel, name: str, members: Distribution) -> tuple[Kernel, Array]:
    rows = []
    refusal = TypeError(
        f"`{name}` holds members of a family, which {kernel!r} cannot compare. Use "
        f"`Bhattacharyya()`, or its multiples, sums and powers; or pass `{name}.natural`."
    )

    def tie(part: Kernel) -> Kernel:
        if isinstance(part, Bhattacharyya):
            part, own = part._read(name, members)
            rows.append(own)
            return part
        if isinstance(part, Binary):
            return part._replace(left=tie(part.left), right=tie(part.right))
        if isinstance(part, Power):
            return part._replace(kernel=tie(part.kernel))
        if isinstance(part, Constant):
            return part
        raise refusal

    # Parts with a family and parts without one would want different rows.
    if len({part.family is None for part in _parts(kernel)}) != 1:
        raise refusal
    return tie(kernel), rows[0]
