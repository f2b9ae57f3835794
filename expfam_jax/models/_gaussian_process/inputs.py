"""What a Gaussian process is conditioned on, once it is checked."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, is_traced, require, require_finite
from expfam_jax._core.errors import nan_unless
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.models._gaussian_process.exact import Data
from expfam_jax.models._inducing.centres import Centres
from expfam_jax.models._shared.wide import as_wide_points


class Inputs(NamedTuple):
    kernel: Kernel
    x: Array
    y: Array
    noise: Array
    mean: Any
    """None if it is fitted."""
    count: Any = None
    """If there is spare room, the number of rows in use. The others are copies."""
    centres: Centres | None = None

    def data(self) -> Data:
        """With no more padding than it has."""
        count = np.int32(len(self.y)) if self.count is None else self.count
        return Data(self.x, self.y, count, self.centres)

    def with_room(self, capacity: int) -> "Inputs":
        count = len(self.y)
        index = np.minimum(np.arange(max(capacity, count)), count - 1)
        return self._rows(lambda a: _module(a).asarray(a)[index])._replace(count=np.int32(count))

    def extended(self, new: "Inputs") -> "Inputs":
        """With the rows of `new` too. A traced call that runs out of room makes y NaN."""
        xp = _module(self, new)
        if self.noise.ndim or new.noise is not None:
            self, new = (
                a._replace(
                    noise=xp.broadcast_to(self.noise if a.noise is None else a.noise, a.y.shape)
                )
                for a in (self, new)
            )
        if self.count is None:
            return self._rows(lambda a, b: xp.concatenate([xp.asarray(a), xp.asarray(b)]), new)
        size, count = len(self.y), self.count + np.int32(len(new.y))
        if xp is np and count > size:
            return self.with_room(max(2 * size, count))._replace(count=self.count).extended(new)
        place = xp.arange(size)
        index = xp.where(place < self.count, place, size + (place - self.count) % len(new.y))
        found = self._rows(lambda a, b: xp.concatenate([xp.asarray(a), xp.asarray(b)])[index], new)
        y = found.y if xp is np else nan_unless(count <= size, found.y)
        return found._replace(y=y, count=xp.minimum(count, np.int32(size)))

    def _rows(self, fn: Any, *others: "Inputs") -> "Inputs":
        names = ["x", "y"] + ["noise"] * (self.noise is not None and self.noise.ndim)
        return self._replace(**{n: fn(*(getattr(a, n) for a in (self, *others))) for n in names})


def _module(*trees: Any) -> Any:
    return jnp if is_traced(trees) else np


def checked(k: Any, x: Any, y: Any, noise: Any, mean: Any) -> Inputs:
    kernel, x, _ = prepare(k, as_wide_points(x))
    n, found = len(x), []
    for name, value, shapes in (
        ("y", y, [(n,)]),
        ("noise", noise, [(), (n,)]),
        ("mean", mean, [()]),
    ):
        if value is not None or name == "y":
            value = as_float(name, value, x.dtype, advice=None)
            if value.shape not in shapes:
                raise ValueError(
                    f"`{name}` must have shape {' or '.join(map(str, shapes))}, not {value.shape}."
                )
            require_finite(name, value)
        found.append(value)
    if noise is not None and not is_traced(found[1]):
        require("noise", np.asarray(found[1]) >= 0, "not be negative", found[1])
    return Inputs(kernel, x, *found)
