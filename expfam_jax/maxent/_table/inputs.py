"""From a user's seed and dict of margins to arrays of one rank."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require
from expfam_jax._core.labels import Labels, columns_of, common_labels, index_of
from expfam_jax._tables.tables import some


class Given(NamedTuple):
    """The arrays are in their own dtypes, and may be the caller's. The largest margin is first."""

    seed: Any
    margins: tuple[Any, ...]
    keys: tuple[Any, ...]
    axes: tuple[tuple[int, ...], ...]
    labels: tuple[Labels, ...]
    """Those of each axis of the seed."""

    @property
    def eps(self) -> float:
        """The rounding of the coarsest margin."""
        dtypes = [m.dtype for m in self.margins if jnp.issubdtype(m.dtype, jnp.floating)]
        return max(float(jnp.finfo(dtype).eps) for dtype in [np.float64, *dtypes])


def read(seed: Any, margins: Any) -> Given:
    if not isinstance(margins, Mapping):
        raise TypeError(
            "`margins` must be a dict from axes to totals, like {0: rows, 1: columns}, but it is "
            f"{type(margins).__name__}."
        )
    if not margins:
        raise ValueError("`margins` is empty. Give at least one, like {0: rows}.")
    cells = _amounts("seed", seed)
    if not cells.size:
        raise ValueError(f"`seed` must have cells, but has shape {cells.shape}.")
    labels, found = _labels(seed, cells.ndim), []
    seen: list[list[tuple[str, Labels]]] = [[] for _ in labels]
    for key, value in margins.items():
        name, axes = f"margins[{key!r}]", _axes(key, cells.ndim)
        totals, shape = _amounts(name, value), tuple(cells.shape[axis] for axis in axes)
        if totals.ndim == len(axes):
            for at, (axis, own) in enumerate(zip(axes, _labels(value, len(axes)), strict=True)):
                if own is None or (wanted := labels[axis]) is None:
                    seen[axis].append((name, own))
                elif own != wanted:
                    totals = totals.take(_positions(name, own, wanted, axis), at)
        if totals.shape != shape:
            raise ValueError(
                f"`{name}` must have shape {shape}, that of the seed's axes {axes} in this order, "
                f"but has shape {totals.shape}. A key names the axes that its margin keeps."
            )
        full = [length if axis in axes else 1 for axis, length in enumerate(cells.shape)]
        found.append(
            (
                totals.transpose(sorted(range(len(axes)), key=axes.__getitem__)).reshape(full),
                key,
                axes,
            )
        )
    labels = tuple(own or common_labels(*named) for own, named in zip(labels, seen, strict=True))
    found.sort(key=lambda margin: (-margin[0].size, sorted(margin[2])))
    arrays, keys, kept = zip(*found, strict=True)
    return Given(cells, arrays, keys, kept, labels)


def _amounts(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        raise TypeError(f"`{name}` must be an array, or a pandas Series or DataFrame with labels.")
    array = as_numbers(name, value)
    if not is_traced(array) and array.size:
        host = np.asarray(array)
        if not (host.min() >= 0 and host.max() < np.inf):
            require(name, np.isfinite(host), "be finite", host, "Fill such entries first.")
            require(name, host >= 0, "not be negative", host, "Only amounts can be scaled.")
        return host
    return array


def _axes(key: Any, rank: int) -> tuple[int, ...]:
    axes = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(axis, int | np.integer) and not isinstance(axis, bool) for axis in axes):
        raise TypeError(
            f"A key of `margins` must be an axis or a tuple of axes, but one is {key!r}."
        )
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"`margins` has the key {key!r}, but `seed` has only {rank} axes, from 0.")
    axes = tuple(int(axis) % rank for axis in axes)
    if len(set(axes)) < len(axes):
        raise ValueError(f"`margins` has the key {key!r}, which names an axis twice.")
    return axes


def _labels(value: Any, rank: int) -> tuple[Labels, ...]:
    index = index_of(value)
    rows = None if index is None else tuple(index.tolist())
    return (rows, columns_of(value), *[None] * rank)[:rank]


def _positions(name: str, own: Any, wanted: Any, axis: int) -> list[int]:
    """Unlike `by_name`, this does not let pandas' own numbering stand for names."""
    position = {label: i for i, label in enumerate(own)}
    if absent := [label for label in wanted if label not in position]:
        fault = f"it lacks {some(absent)}, and has {some(list(own), 3)}"
    elif extra := sorted(position.keys() - set(wanted), key=position.__getitem__):
        fault = f"it also has {some(extra)}"
    elif not len(position) == len(own) == len(wanted):
        fault = "a label is repeated"
    else:
        return [position[label] for label in wanted]
    raise ValueError(
        f"`{name}` must have the labels of the seed's axis {axis}, in any order, but {fault}. "
        "Rename them, or pass `.to_numpy()` to go by position."
    )
