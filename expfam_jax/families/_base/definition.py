"""What defines a family: its functions A, φ and h of one point, and its known parameters."""

import itertools
from collections.abc import Callable
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import (
    X64_ADVICE,
    as_float,
    as_numbers,
    float_dtype,
    is_traced,
    readable,
    require,
    require_finite,
)
from expfam_jax._core.casts import VISIBLE, require_clear_of, rounding_of
from expfam_jax._core.counts import Shape
from expfam_jax._core.memory import require_room
from expfam_jax._core.pytree import static
from expfam_jax._core.rounding import Unrounded
from expfam_jax._core.xla import is_finite
from expfam_jax.families._base import batching, introspection
from expfam_jax.families._base.parameters import of_unit_size

_OF_POINTS = {"statistic", "log_base", "support"}


class Definition(Unrounded):
    """The part of `Family` that the package computes with, on arrays that are checked already."""

    _functions: dict[str, introspection.Function]
    _known: dict[str, Array]
    """Parameters outside η, such as a binomial's count. Each function gets them as keywords."""
    # A concrete init is static, so that it does not get in the way of mapping over members.
    _traced_init: Array | None
    _init: tuple[float, ...] | None = static()
    _size: int = static()
    _ranks: tuple[int, ...] = static()
    _event_shape: Shape | None = static()
    _indexed: bool = static()
    _member: Any = static()
    """The subclass of `Distribution` that its members have."""
    _recipe: Shape | None = static()
    """What the member's `_shared_family` was given, by which a family of lambdas is pickled."""
    _data: Any = None
    """What its members compute with beside the functions, such as a table of points."""
    _counted: tuple[int, int] | None = static(default=None)
    """For a family without `support`: the ends of a run of integers that holds all its mass."""

    _discrete: bool | None = static(default=None)
    """For a user's family of one number: whether that is whole, once it is known."""

    def _store(self, member: type, init: Any, event_shape: Shape | None, **given: Any) -> None:
        functions = {name: as_function(name, fn) for name, fn in given.items() if fn is not None}
        traced = is_traced(init)
        self._set(
            _functions=functions,
            _known={},
            _recipe=None,
            _traced_init=init.reshape(-1) if traced else None,
            _init=None if traced else tuple(np.asarray(init, float).reshape(-1).tolist()),
            _size=init.size,
            _ranks=_ranks(functions),
            _event_shape=event_shape,
            _indexed=False,
            _member=member,
        )

    def _is_held(self) -> bool:
        """Without a member there is no spread to judge by, but for the width between bounds.

        Otherwise a known parameter must keep its whole part.
        """
        known = {name: np.asarray(value) for name, value in self._known.items()}
        with np.errstate(invalid="ignore"):
            width = known.get("upper", np.inf) - known.get("lower", -np.inf)
            allowed = {"lower": VISIBLE * width, "upper": VISIBLE * width}
            moves = ((rounding_of(v), np.fmin(allowed.get(n, 1), 0.5)) for n, v in known.items())
            return not any((move > limit).any() for move, limit in moves)

    def _trace_functions(self) -> None:
        """Trace a user's functions, which settles the shape of a point and whether it is an index.

        The shape stays None if `statistic` and `sampler` leave it open.
        """
        dtype, size = self._dtype(), self._size
        self._trace(self._functions.keys() - _OF_POINTS, (((size,), dtype),))
        shape = introspection.output_shape(self._functions["log_partition"], (size,), dtype)
        if shape not in ((), (1,)):
            raise ValueError(
                f"`log_partition` must return a scalar, but returns shape {shape} at `init`."
            )
        event = self._event_shape
        if event is None and "sampler" in self._functions:
            event = introspection.output_shape(
                Partial(introspection.draw_one, self._functions["sampler"]), (size,), dtype
            )
        shapes: list[Shape] = [(), (size,), (size // 2,)] if event is None else [event]
        points = tuple(itertools.product(shapes, (dtype, np.dtype(np.int32))))
        self._trace(self._functions.keys() & _OF_POINTS, points)
        probe, phi = shapes[0], self._functions["statistic"]
        indexed = not introspection.accepts(phi, size, probe, dtype) and introspection.accepts(
            phi, size, probe, np.int32
        )
        if event is not None and not indexed and not introspection.accepts(phi, size, event, dtype):
            raise ValueError(
                f"`statistic` must return {size} entries, as `init` has, but returns shape "
                f"{introspection.output_shape(phi, event, dtype)} for a point of shape {event}."
            )
        self._set(_event_shape=probe if indexed else event, _indexed=indexed)

    def _trace(self, names: set[str], probes: introspection.Probes) -> None:
        for name in names:
            draws = name.endswith("sampler")
            self._functions[name] = introspection.UserFunction.of(
                self._functions[name], probes, draws
            )

    def _event_ndim(self, shape: Shape) -> int:
        """How many of the last axes of data with this shape make up one point."""
        event = self._event_shape
        if event is not None:
            if shape[len(shape) - len(event) :] != event:
                raise ValueError(
                    f"`x` must end in axes {event}, but its points have shape {shape}."
                )
            return len(event)
        phi, dtype = self._functions["statistic"], self._dtype()
        ends = [shape[start:] for start in range(len(shape), -1, -1)]
        fitting = [end for end in ends if introspection.accepts(phi, self._size, end, dtype)]
        if not fitting:
            introspection.raise_own_error(phi, ends, dtype)
            raise ValueError(
                f"`statistic` must return {self._size} entries, as `init` has, but does so for no "
                f"point of shape {' or '.join(map(str, ends))}. Check it against the shape of `x`."
            )
        if len({np.prod(end) for end in fitting}) > 1:
            raise ValueError(
                f"One point of `x` could have shape {' or '.join(map(str, fitting))}. Say which "
                "with Family(..., event_shape=...)."
            )
        return len(fitting[0])

    def _as_vectors(self, name: str, value: Any) -> Array:
        shape = as_numbers(name, value).shape
        if shape[-1:] != (self._size,) or 0 in shape:
            raise ValueError(
                f"`{name}` must be non-empty with shape (..., {self._size}), but has shape {shape}."
            )
        array = as_float(name, value, self._dtype(value), advice=None)
        require_finite(name, array)
        batching.broadcast_batches(
            **{name: shape[:-1]}, **{n: v.shape for n, v in self._known.items()}
        )
        return array

    def _as_points(
        self,
        x: Any,
        dtype: np.dtype,
        *,
        rows: bool = False,
        first_row: int | None = None,
        to_pad: bool = False,
    ) -> Array:
        array = as_numbers("x", x)
        if array.size == 0 or (rows and array.ndim == 0):
            along = " along its first axis" if rows else ""
            raise ValueError(
                f"`x` must hold at least one point{along}, but has shape {array.shape}."
            )
        if rows:
            require_finite("x", array, first_row)
        elif not is_traced(array):
            host = readable(array)
            require("x", host == host, "not be NaN", host, "Drop or fill such entries first.")
        if self._counted and not is_traced(array):
            must = "be a whole number from {} to {}, where all the mass is".format(*self._counted)
            cure = "Build the family with `support=` to say which points can occur."
            host = readable(array)
            require("x", self._is_counted(host * 1), must, host, cure, first_row)
        if self._indexed and jnp.issubdtype(array.dtype, jnp.integer):
            if isinstance(array, np.ndarray):  # JAX would wrap a large one round to a valid index
                small = abs(array.astype(float)) < 2**31
                require("x", small, "be an index below 2³¹", array, first_row=first_row)
                return jax.device_put(np.array(array))
            return array
        if rows and ("support" in self._functions or self._member._user_defined):
            require_clear_of("x", array, dtype, 0)
        if self._member._unit_power:
            array = of_unit_size(array, self._member._unit_power)
        advice = X64_ADVICE if rows else None
        return as_float("x", array, dtype, advice=advice, first_row=first_row, to_pad=to_pad)

    def _as_rows(
        self, x: Any, dtype: np.dtype, first_row: int | None = None, *, to_pad: bool = False
    ) -> Array:
        x = self._as_points(x, dtype, rows=True, first_row=first_row, to_pad=to_pad)
        batch = batching.batch_of(x, self._event_ndim(x.shape[1:]))[1:]
        for name, value in self._known.items():
            if not batching.broadcasts_to(value.shape, batch):
                raise ValueError(
                    f"`{name}` must be one value for all rows of `x`, or one for each of its batch "
                    f"entries, shape {batch}, but has shape {value.shape}."
                )
        return x

    def _require_room(self, batch: Shape = (), copies: int = 4) -> None:
        """Refuse a Fisher matrix that cannot fit, with the copies that its making needs."""
        cure = "Use fewer parameters, or multiply by it with `jax.jvp` of `mean_parameters`."
        shape = (*batch, self._size, self._size)
        require_room("The Fisher matrix", shape, self._dtype(), cure, copies)

    def _dtype(self, *values: Any) -> np.dtype:
        return float_dtype(*values, *self._arrays())

    def _arrays(self) -> list[Array]:
        return jax.tree.leaves((self._functions, self._known))

    def _over(self, fn: Callable[..., Any], *arguments: tuple[Array, int]) -> Any:
        """`over_batch` of `fn(family, ...)`, in which the known parameters have batch axes too."""
        names = tuple(self._known)

        def one(*values: Array) -> Any:
            known = dict(zip(names, values, strict=False))
            return fn(self._replace(_known=known), *values[len(names) :])

        return batching.over_batch(one, *((value, 0) for value in self._known.values()), *arguments)

    def _spread(self, batch: Shape, dtype: Any) -> Self:
        """With known parameters as the leaves of a member with this batch shape would be."""
        known = {n: jnp.broadcast_to(jnp.asarray(v, dtype), batch) for n, v in self._known.items()}
        return self._replace(_known=known)

    def _knows_as(self, other: "Definition") -> Array:
        """Where the known parameters are equal."""
        same = jnp.array(True)
        for name, value in self._known.items():
            same &= value == other._known[name]
        return same

    def _call(self, name: str, *arguments: Any) -> Array:
        if _ranks(self._functions) != self._ranks:
            raise ValueError(
                "The arrays in this family have gained or lost axes, as when it is returned from "
                "`jax.vmap`. Use it inside `jax.vmap`."
            )
        return jnp.asarray(self._functions[name](*arguments, **self._known))

    def _start(self, dtype: Any) -> Array:
        init = jnp.asarray(self._traced_init if self._init is None else self._init, dtype)
        return jnp.broadcast_to(init, self._size)  # one number may stand for millions

    def _a(self, eta: Array) -> Array:
        return self._call("log_partition", eta).reshape(()).astype(eta.dtype)

    def _in_domain(self, eta: Array) -> Array:
        finite = jnp.all(jnp.isfinite(eta))
        if "domain" in self._functions:
            return finite & jnp.all(self._call("domain", eta))
        return finite & jnp.isfinite(self._a(eta))

    def _phi(self, x: Array, dtype: Any) -> Array:
        return self._call("statistic", self._point(x)).reshape(self._size).astype(dtype)

    def _log_h(self, x: Array, dtype: Any) -> Array:
        if "log_base" not in self._functions:
            return jnp.zeros((), dtype)
        return self._call("log_base", self._point(x)).reshape(()).astype(dtype)

    def _terms(self, x: Array, dtype: Any, ndim: int) -> tuple[Array, Array]:
        """φ and log h of a batch of points, which have `ndim` axes each."""
        return self._over(lambda f, x: (f._phi(x, dtype), f._log_h(x, dtype)), (x, ndim))

    def _in_support(self, x: Array, dtype: Any) -> Array:
        inside = jnp.all(is_finite(x) & (self._point(x) == x))
        if "support" in self._functions:
            inside &= jnp.all(self._call("support", self._point(x)))
        if self._counted:
            inside &= jnp.all(self._is_counted(x))
        if self._member._user_defined:
            inside &= jnp.all(jnp.isfinite(self._phi(x, dtype)))
            inside &= self._log_h(x, dtype) > -jnp.inf
        return inside

    def _is_counted(self, x: Any) -> Any:
        first, last = cast(tuple[int, int], self._counted)
        return (x >= first) & (x <= last) & (x == x.round())

    def _point(self, x: Array) -> Array:
        return x.astype(int) if self._indexed else x


def same_values(a: Definition, b: Definition) -> Array:
    """Where two families with the same definition have the same h, φ and A."""
    return same_arrays(a, b) & a._knows_as(b)


def _measure(family: Definition) -> list[Any]:
    """The functions that make two families the same one."""
    return [family._functions.get(name) for name in ("log_partition", "statistic", "log_base")]


def same_definition(a: Definition, b: Definition) -> bool:
    def signature(family: Definition) -> Any:
        leaves, structure = jax.tree.flatten(introspection.without_traces(_measure(family)))
        return family._size, structure, [np.shape(leaf) for leaf in leaves]

    return bool(signature(a) == signature(b))


def same_arrays(a: Definition, b: Definition) -> Array:
    """For two families with the same definition."""
    same = jnp.array(True)
    for ours, theirs in zip(*(jax.tree.leaves(_measure(f)) for f in (a, b)), strict=True):
        same &= jnp.array_equal(ours, theirs)
    return same


def as_function(name: str, fn: Any) -> introspection.Function:
    if not callable(fn):
        raise TypeError(f"`{name}` must be a function, but it is {type(fn).__name__}.")
    return fn if isinstance(fn, Partial) else Partial(fn)


def _ranks(functions: dict[str, introspection.Function]) -> tuple[int, ...]:
    return tuple(map(np.ndim, jax.tree.leaves(functions)))
