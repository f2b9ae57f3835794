"""The Bhattacharyya kernel between members of one family."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import nan_unless
from expfam_jax._special.functions.matrices import most_at_once
from expfam_jax.families import Distribution
from expfam_jax.families._base import same_definition, same_values
from expfam_jax.families._base.batching import batch_leaves, spoil_unless, with_leaves
from expfam_jax.families._catalogue.multinomial import ClassOdds
from expfam_jax.families._divergences.kl import require_one_family, require_same_values
from expfam_jax.families._divergences.renyi import log_overlap
from expfam_jax.families._family import Family, _from_natural
from expfam_jax.kernels._kernel import Kernel
from expfam_jax.kernels._members import OnMembers

# Points must be finite, so in a row this stands for the logit of a class that cannot occur.
_NEVER = float(np.finfo(np.float32).min)
# A limit on pairs times the entries of a family's table, which A runs over for each pair.
_TABLE_ELEMENTS = 2**22
# By the bytes of a float, the size of A's terms up to which their rounding may stand in the kernel.
_PLAIN = {4: 32, 8: 1024}


class Bhattacharyya(Kernel, OnMembers):
    """k(p, q) = ∫ √(pq) = exp(A((η + η′)/2) − A(η)/2 − A(η′)/2), for members of one family.

    Wherever points go, give it a member with one batch axis.

    Args:
        family: Makes the points rows of natural parameters, as scikit-learn needs. Members of this
            family are still accepted, and are turned into such rows.
    """

    def __init__(self, family: Family | None = None) -> None:
        if family is not None and not isinstance(family, Family):
            raise TypeError(
                f"`family` must be a Family, such as Normal(0.0, 1.0).family, but it is {family!r}."
            )
        for name, value in family._known.items() if family else ():
            if np.ndim(value):
                raise ValueError(
                    f"`family` must have one `{name}`, but it has shape {value.shape}. Members "
                    "that differ in it are not of one family."
                )
        self._set(family=family, _like=None)

    def _read(self, name: str, members: Distribution) -> tuple[Self, Array]:
        if self.family is not None:
            _require_of_family(name, members, self.family)
            rows, same = _natural_rows(self.family, members)
            require_same_values(same, members, name, "k")
            return self, rows
        like, other = (members[0], f"{name}[0]") if self._like is None else (self._like, "k")
        require_one_family(**{other: like, name: members})
        if list(like._arguments()) != list(members._arguments()):
            raise TypeError(
                f"The members must all be given in one form, but `{name}` has "
                f"{list(members._arguments())} and the others have {list(like._arguments())}. "
                "Build them from the same arguments."
            )
        rows, same = _argument_rows(like, members)
        require_same_values(same, members, name, other)
        return self._replace(_like=like), rows

    def _member(self, point: Array) -> Distribution:
        """The member that a row stands for, which is NaN if the row is outside the domain."""
        if self.family is not None:
            member = _from_natural(self.family, point.reshape(-1))[0]._attach(self.family)
            return member._cast(point.dtype)
        assert self._like is not None
        shapes = [leaf.shape for leaf in batch_leaves(self._like)]
        parts = jnp.split(point, list(itertools.accumulate(map(math.prod, shapes[:-1]))))
        leaves = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        member = with_leaves(self._like._cast(point.dtype), leaves)
        return _with_logits(member, lambda v: jnp.where(v <= _NEVER, -jnp.inf, v))

    def _pair(self, x: Array, y: Array) -> Array:
        p, q = self._member(x), self._member(y)
        return nan_unless(p._valid() & q._valid(), jnp.exp(log_overlap(p, q)))

    def _block(self, x: Array, y: Array) -> Array:
        def by(pair: Callable[[Array, Array], Array]) -> Array:
            if len(x) * len(y) <= (limit := self._limit(x)):
                return jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(x, y)
            values = _in_turns(
                lambda i: jax.vmap(pair)(x[i // len(y)], y[i % len(y)]), len(x) * len(y), limit
            )
            return values.reshape(len(x), len(y))

        # The KL divergences are worth their cost only where the values of A would cancel.
        sizes = self._each(self._size_of_terms, jax.lax.stop_gradient(jnp.concatenate([x, y])))
        plain = jnp.all(sizes <= _PLAIN[x.dtype.itemsize])
        return jax.lax.cond(plain, lambda: by(self._plain_pair), lambda: by(self._pair))

    def _diagonal(self, x: Array) -> Array:
        return nan_unless(self._each(lambda row: self._member(row)._valid(), x), x.dtype.type(1))

    def _plain_pair(self, x: Array, y: Array) -> Array:
        """The definition as it stands."""
        p, q = self._member(x), self._member(y)
        a, ours, theirs = p._own_family()._a, p._natural(), q._natural()
        return jnp.exp(a(ours / 2 + theirs / 2) - (a(ours) + a(theirs)) / 2)

    def _size_of_terms(self, point: Array) -> Array:
        """The rounding of A(η) in units of eps, or NaN outside the domain."""
        member = self._member(point)
        eta = member._natural()
        value, mean = jax.value_and_grad(member._own_family()._a)(eta)
        return nan_unless(member._valid(), abs(value) + jnp.sum(abs(mean * eta)))

    def _each(self, fn: Callable[[Array], Array], x: Array) -> Array:
        if len(x) <= (limit := self._limit(x)):
            return jax.vmap(fn)(x)
        return _in_turns(lambda i: jax.vmap(fn)(x[i]), len(x), limit)

    def _limit(self, x: Array) -> int:
        """How many members, or pairs, to take at once."""
        table = max((np.size(leaf) for leaf in jax.tree.leaves(self)), default=1)
        leaves = batch_leaves(self._member(x[0]))  # `vmap` hides the batch from the factorisations
        size = max((len(leaf) for leaf in leaves if leaf.ndim == 2), default=0)
        return most_at_once(size) or max(1, _TABLE_ELEMENTS // table)

    def _prepared(self, shape: Shape, dtype: Any) -> Self:
        if self.family is None and self._like is None:
            raise TypeError(
                "`Bhattacharyya()` takes a batch of members, such as Normal(locs, scales), not an "
                "array. For rows of natural parameters, use `Bhattacharyya(family)`."
            )
        if self.family is not None and (features := math.prod(shape)) != self.family._size:
            raise ValueError(
                f"A point must hold the {self.family._size} natural parameters of {self.family}, "
                f"but the points have {features} features."
            )
        return self

    def _check_cast(self, name: str, points: Any, dtype: Any) -> None:
        if self.family is not None and not is_traced(as_numbers(name, points)):
            eta = as_float(name, points, dtype, advice=None)
            inside = _from_natural(self.family, eta.reshape(len(eta), -1))[1]
            must = "hold natural parameters in the family's domain"
            require(name, inside, must, eta, self.family._member._domain_cure)


def _in_turns(fn: Callable[[Array], Any], count: int, limit: int) -> Any:
    """`fn(arange(count))`, for results along their first axis, at most `limit` indices a turn."""
    turns = -(-count // limit)
    size = -(-count // turns)
    indices = jnp.minimum(jnp.arange(turns * size), count - 1).reshape(turns, size)
    results = jax.lax.map(jax.checkpoint(fn), indices)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], results)


def _require_of_family(name: str, members: Distribution, family: Family) -> None:
    if type(members) is not family._member or not same_definition(members._own_family(), family):
        raise TypeError(
            f"`{name}` must hold members of the kernel's family, {family}, but they are from "
            f"another, {members.family}."
        )


def _with_logits(member: Distribution, fn: Any) -> Distribution:
    """Apply `fn` to the logits of classes, in any factor."""

    def one(node: Any) -> Any:
        if isinstance(node, ClassOdds) and node._logits is not None:
            return node._replace(_logits=fn(node._logits))
        return node

    return jax.tree.map(one, member, is_leaf=lambda node: isinstance(node, ClassOdds))


@compiled
def _natural_rows(family: Family, members: Distribution) -> tuple[Array, Array]:
    same = same_values(members._own_family(), family)
    return spoil_unless(same, members.natural), same


@compiled
def _argument_rows(like: Distribution, members: Distribution) -> tuple[Array, Array]:
    same = same_values(members._own_family(), like._own_family())
    members = _with_logits(members._cast(members._dtype()), lambda v: jnp.maximum(v, _NEVER))
    rows = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in batch_leaves(members)], axis=1)
    return spoil_unless(same, rows), same
