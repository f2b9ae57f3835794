"""Independent members of several families, as one member."""

import itertools
import math
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import as_numbers, float_dtype
from expfam_jax._core.casts import narrowed_by, spoil_if
from expfam_jax._core.counts import Shape
from expfam_jax._core.names import stored_as
from expfam_jax._core.rounding import fits_as_given
from expfam_jax.families._base import Definition
from expfam_jax.families._base.batching import broadcast_batches, broadcast_member
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._family import Family, as_family
from expfam_jax.families._fitting.moments import Variety

Parts = tuple[Family, ...]


class Product(Distribution):
    """Independent members side by side. Their η and φ are joined, and their A and log h added.

    A point is one row of floats: each member's point, flattened, in turn. `split` takes it apart.
    To fit, name the parts: `Product.fit(x, parts=[Normal, Poisson])`. A part that has a size or a
    known parameter is given as a family, such as `Binomial(10, 0.0).family`.
    """

    members: tuple[Distribution, ...]
    _event_ndim: ClassVar = 1

    def __init__(self, *members: Distribution) -> None:
        if not members:
            raise ValueError("`members` is empty. Give Product at least one member.")
        for i, member in enumerate(members):
            require_member(f"members[{i}]", member)
        batch = broadcast_batches(**{f"members[{i}]": m.batch_shape for i, m in enumerate(members)})
        self._set(members=tuple(broadcast_member(member, batch) for member in members))
        self._own_family()  # fails here if the shape of a part's point is unknown

    @property
    def batch_shape(self) -> Shape:
        return self.members[0].batch_shape

    @property
    def event_shape(self) -> Shape:
        return (sum(math.prod(member.event_shape) for member in self.members),)

    @fits_as_given
    def split(self, x: Any) -> list[Array]:
        """Each member's share of the points x, in its own shape."""
        family, points = self._own_family(), jnp.asarray(as_numbers("x", x))
        family._event_ndim(points.shape)
        moved = self._check_cast("x", x, float_dtype(points))
        return _points(parts_of(family), spoil_if(moved, points))

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.members))})"

    @classmethod
    def _family_for(cls, x: Any, **known: Any) -> Family:
        if set(known) != {"parts"} or not known["parts"]:
            raise TypeError("Fitting Product takes `parts=`, a list of classes or families.")
        return _join(tuple(as_family(f"parts[{i}]", part) for i, part in enumerate(known["parts"])))

    def _check_cast(self, name: str, points: Any, dtype: np.dtype) -> Any:
        if (exact := narrowed_by(name, points, dtype)) is None:
            return None
        pairs = zip(self.members, _points(parts_of(self._own_family()), exact), strict=True)
        masks = [member._check_cast(name, part, dtype) for member, part in pairs]
        traced = [mask for mask in masks if mask is not None]
        return jnp.stack(traced).any() if traced else None

    def _own_family(self) -> Family:
        return _join(cast(Parts, tuple(member._own_family() for member in self.members)))

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        parts = parts_of(family)
        pairs = zip(parts, _vectors(parts, eta), strict=True)
        return cls._unchecked(members=tuple(f._member._from_natural(f, part) for f, part in pairs))

    def _arguments(self) -> dict[str, Array]:
        return _numbered([member._arguments() for member in self.members])

    def _unit_errors(self) -> dict[str, Array]:
        return _numbered([member._unit_errors() for member in self.members])

    def _valid(self) -> Array:
        return jnp.all(jnp.stack([member._valid() for member in self.members]), axis=0)

    def _map(self, fn: Any) -> Self:
        return self._replace(members=tuple(member._map(fn) for member in self.members))

    def _natural(self) -> Array:
        return jnp.concatenate([member._natural() for member in self.members], axis=-1)

    def _mean(self) -> Array:
        return self._row([member._mean() for member in self.members], self.batch_shape)

    def _variance(self) -> Array:
        return self._row([member._variance() for member in self.members], self.batch_shape)

    def _likeliest(self) -> Array:
        return self._row([member._likeliest() for member in self.members], self.batch_shape)

    def _classified(self) -> Self:
        return self._replace(members=tuple(member._classified() for member in self.members))

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._row([member._sample(k, shape) for member, k in self._with_keys(key)], shape)

    def _draws_by_row(self) -> bool:
        return all(member._draws_by_row() for member in self.members)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        return self._row([m._sample_statistic(k, shape) for m, k in self._with_keys(key)], shape)

    def _safe_point(self, x: Array) -> Array:
        shape = jnp.broadcast_shapes(x.shape[:-1], self.batch_shape)
        pairs = zip(self.members, self.split(x), strict=True)
        safe = [jnp.broadcast_to(m._safe_point(part), shape + m.event_shape) for m, part in pairs]
        return self._row(safe, shape)

    def _log_prob(self, x: Array, supported: Array) -> Array:
        pairs = zip(self.members, self.split(x), strict=True)
        return _total([member._log_prob(part, supported) for member, part in pairs])

    def _entropy(self) -> Array:
        return _total([member._entropy() for member in self.members])

    def _kl(self, other: Self) -> Array:
        return _total([p._kl(q) for p, q in zip(self.members, other.members, strict=True)])

    @classmethod
    def _solve_fisher(cls, family: Definition, eta: Array, vector: Array) -> Array:
        parts = parts_of(family)
        moves = map(Family._solve_fisher, parts, _vectors(parts, eta), _vectors(parts, vector))
        return jnp.concatenate(list(moves), axis=-1)

    def _independent_parts(self) -> tuple[Distribution, ...]:
        return tuple(part for member in self.members for part in member._independent_parts())

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        parts = parts_of(family)
        return tuple(
            (f._member._summarize(f, rows, weights), Variety.of(weights, rows, len(_event(f))))
            for f, rows in zip(parts, _points(parts, x), strict=True)
        )

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        pairs = zip(parts_of(family), blocks, strict=True)
        fits = [f._member._from_summary(f, own, variety.varies) for f, (own, variety) in pairs]
        members, statuses = zip(*fits, strict=True)
        return cls._unchecked(members=members), jnp.max(jnp.stack(statuses), axis=0)

    def _with_keys(self, key: Array) -> Any:
        return zip(self.members, jax.random.split(key, len(self.members)), strict=True)

    def _row(self, values: list[Array], shape: Shape) -> Array:
        flat = [v.reshape(*shape, math.prod(v.shape[len(shape) :])) for v in values]
        return jnp.concatenate(flat, axis=-1, dtype=self._dtype())


class _ProductFamily(Family):
    def _start(self, dtype: Any) -> Array:
        return jnp.concatenate([part._start(dtype) for part in parts_of(self)])

    def _invert(self, mu: Array, rounding: Array) -> tuple[Array, Array]:
        parts = parts_of(self)
        pieces = zip(parts, _vectors(parts, mu), _vectors(parts, rounding), strict=True)
        solved = [part._invert(*arguments) for part, *arguments in pieces]
        etas, statuses = zip(*solved, strict=True)
        return jnp.concatenate(etas), jnp.max(jnp.stack(statuses))


def _join(parts: Parts) -> Family:
    """The parts' known parameters move up to the product, which maps over their batch axes."""
    bare = tuple(part._replace(_known={}) for part in parts)
    functions = (_log_partition, _statistic, _log_base, _support, _domain)
    family = _ProductFamily._of(
        Product,
        init=[0.0] * sum(part._size for part in parts),
        event_shape=(sum(math.prod(_event(part)) for part in parts),),
        **{fn.__name__[1:]: Partial(fn, bare) for fn in functions},
    )
    return family._replace(_data=bare, _known=_numbered([part._known for part in parts]))


def _numbered(groups: list[dict[str, Array]]) -> dict[str, Array]:
    return {f"{i}.{name}": v for i, group in enumerate(groups) for name, v in group.items()}


def parts_of(family: Definition) -> Parts:
    return _informed(family._data, family._known)


def _informed(parts: Parts, known: dict[str, Array]) -> Parts:
    keys = [name.partition(".") for name in known]
    return tuple(
        part._replace(_known={k[2]: known["".join(k)] for k in keys if k[0] == str(i)})
        for i, part in enumerate(parts)
    )


def _event(part: Family) -> Shape:
    if part._event_shape is None:
        raise ValueError(f"A product needs the shape of a point of {part}. Give it `event_shape=`.")
    return part._event_shape


def _cut(array: Array, sizes: list[int]) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [array[..., start:stop] for start, stop in ends]


def _vectors(parts: Parts, eta: Array) -> list[Array]:
    return _cut(eta, [part._size for part in parts])


def _points(parts: Parts, x: Any) -> list[Array]:
    pieces = _cut(x, [math.prod(_event(part)) for part in parts])
    return [p.reshape(x.shape[:-1] + _event(f)) for f, p in zip(parts, pieces, strict=True)]


def _total(values: list[Array]) -> Array:
    return sum(values[1:], start=values[0])


@stored_as("product_log_partition")
def _log_partition(parts: Parts, eta: Array, **known: Array) -> Array:
    return _total(list(map(Family._a, _informed(parts, known), _vectors(parts, eta))))


@stored_as("product_domain")
def _domain(parts: Parts, eta: Array, **known: Array) -> Array:
    return jnp.stack(list(map(Family._in_domain, _informed(parts, known), _vectors(parts, eta))))


def _at_points(fn: Any, parts: Parts, x: Array, known: dict[str, Array]) -> list[Array]:
    pairs = zip(_informed(parts, known), _points(parts, x), strict=True)
    return [fn(part, point, x.dtype) for part, point in pairs]


@stored_as("product_statistic")
def _statistic(parts: Parts, x: Array, **known: Array) -> Array:
    return jnp.concatenate(_at_points(Family._phi, parts, x, known))


@stored_as("product_log_base")
def _log_base(parts: Parts, x: Array, **known: Array) -> Array:
    return _total(_at_points(Family._log_h, parts, x, known))


@stored_as("product_support")
def _support(parts: Parts, x: Array, **known: Array) -> Array:
    return jnp.stack(_at_points(Family._in_support, parts, x, known))
