"""Maximum likelihood: data become a summary, summaries merge, and a summary gives a member."""

from typing import Any, Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_ok, is_traced, readable, require
from expfam_jax._core.casts import VISIBLE, as_read
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import common_labels
from expfam_jax._core.padding import can_pad, first_rows, own_rows
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.rounding import Unrounded, in_float64, prefers_float64
from expfam_jax._core.xla import opaque
from expfam_jax._special import exact_difference
from expfam_jax.families._base import batch_of, spoil_unless, trailing
from expfam_jax.families._base.definition import Definition, same_definition, same_values
from expfam_jax.families._fitting.fisher import with_verdict
from expfam_jax.families._fitting.inverse import found, require_solved
from expfam_jax.families._fitting.moments import Block, Variety


class Fitted(Protocol):
    def _arguments(self) -> dict[str, Array]: ...


Member = TypeVar("Member", bound=Fitted)


class FitResult(Pytree, Generic[Member]):
    """A maximum-likelihood member, with how the fit ended and how certain it is.

    Attributes:
        member: The fitted member; NaN where the fit failed.
        status: A `Status` for each member. INFEASIBLE means that the likelihood has no maximum,
            and STALLED beside a finite member that its standard errors are not finite.
        standard_errors: For each fitted argument of the member, by name, an array of its shape.
            A family of your own has the one entry "natural". They are inf if the Fisher matrix
            is too nearly singular for the dtype.
        count: The total weight, which the standard errors take as the number of observations.
    """

    member: Member
    status: Array
    standard_errors: dict[str, Array]
    count: Array

    @property
    def ok(self) -> Array:
        return is_ok(self.status)

    def __repr__(self) -> str:
        if not isinstance(self.status, jax.Array) or is_traced(self):
            return super().__repr__()
        values = self.member._arguments()
        codes, counts = np.unique(self.status, return_counts=True)
        tally = zip(counts, map(Status, codes), strict=True)
        status = ", ".join(f"{f'{n:,} ' * bool(self.status.ndim)}{code.name}" for n, code in tally)
        lines = [f"{type(self.member).__name__} fitted to {self.count:,g} observations: {status}"]
        for name, error in self.standard_errors.items():
            value, error_text = (np.array2string(np.asarray(a)) for a in (values[name], error))
            lines.append(f"  {name} = {value} ± {error_text}")
        return "\n".join(lines)


class Summary(Unrounded, Generic[Member]):
    """The sufficient statistics of some rows, made by `summarize`. Its size does not grow.

    They are kept as means and spreads about those means, so `a.merge(b)` loses no digits.
    """

    family: Any
    """The `Family` that summarised the rows."""
    _blocks: Any
    _evidence: Any
    """Blocks that only a marginal likelihood needs. The first two are the means of φ and log h."""
    _count: tuple[Array, Array]
    """The total weight and its rounding error."""
    _variety: Variety
    _usable: Array

    @property
    def count(self) -> Any:
        """The total weight: without weights, the number of rows. It is float64 unless traced."""
        if is_traced(self._count):
            return self._weight
        high, low = (np.asarray(part, np.float64) for part in self._count)
        return high + low

    @property
    def _weight(self) -> Array:
        return self._count[0]

    def _counting(self, weights: Any) -> Self:
        """With what the sum of these weights lost to rounding."""
        if is_traced(self._count) or self._weight.dtype == np.float64 or not can_pad(weights):
            return self
        lost = np.sum(np.asarray(weights), dtype=np.float64) - np.float64(self._weight)
        return self._replace(_count=(self._weight, jax.device_put(np.float32(lost))))

    @prefers_float64
    def merge(self, other: Self) -> Self:
        """The summary of both sets of rows, in any order and grouping."""
        if not isinstance(other, Summary):
            raise TypeError(f"`other` must be a Summary, but it is {type(other).__name__}.")
        if not same_definition(self.family, other.family):
            raise TypeError(
                f"Cannot merge summaries of {self.family} and another, {other.family}. Summarise "
                "all chunks by one family, with one `num_classes=` if it takes that."
            )
        ours, theirs = self._variety.example.shape, other._variety.example.shape
        if ours != theirs:
            raise ValueError(
                f"`other` must summarise rows of shape {ours}, but its rows have shape {theirs}."
            )
        labels = common_labels(("this summary", self._labels), ("other", other._labels))
        merged, same = _merge(self._replace(_labels=None), other._replace(_labels=None))
        require("other", same, "be from a family with the same known parameters and arrays")
        return merged._replace(family=self.family, _labels=labels)

    @prefers_float64
    def fit(self) -> Member:
        """The maximum-likelihood member. It fails as `Family.fit` does."""
        self._require_weight()
        return finish(self.family, *_solve(self._replace(_labels=None)))._named(self._labels)

    @prefers_float64
    def fit_with_errors(self) -> FitResult[Member]:
        """As `Family.fit_with_errors`."""
        self._require_weight()
        member, status, errors = _solve_with_errors(self._replace(_labels=None))
        member = member._attach(self.family)._named(self._labels)
        if not is_traced(errors) and member._dtype() == np.float32 and _in_doubt(member, errors):
            root = np.where(np.asarray(status) == Status.OK, np.sqrt(self.count), np.nan)
            errors = {
                name: jax.device_put(np.float32(wide / trailing(root, wide.ndim)))
                for name, wide in in_float64(_unit_errors, member).items()
            }
        return FitResult(member, with_verdict(status, errors), errors, self.count)

    def __repr__(self) -> str:
        return f"Summary({self.family!r}, count={self.count})"

    def _is_held(self) -> bool:
        """As its fit is. Equal rows have no spread to judge by, so there the unit is 1."""
        if self.family is None or np.ndim(self._weight) or self._usable.dtype != bool:
            return True  # after a tree map, which has judged the original
        member, status = _solve(self._replace(_labels=None))
        example = np.asarray(self._variety.example)[np.asarray(status) != Status.OK]
        parts = member._attach(self.family)._independent_parts()
        held = all(part._is_held() for part in parts)
        return held and not (abs(as_read(example) - example) > VISIBLE).any()

    def _require_weight(self) -> None:
        if not is_traced(self.count):
            must = "be positive in at least one summarised row"
            require("weights", readable(self.count) != 0, must)


def _in_doubt(member: Any, errors: dict[str, Array]) -> bool:
    """Nearly collinear statistics leave a Fisher matrix that only float64 can invert."""
    own = any(part._user_defined for part in member._independent_parts())
    return own or any(np.isinf(readable(error)).any() for error in errors.values())


def require_supported(x: Array, supported: Array, first_row: int | None = None) -> None:
    cure = "Drop such points, or choose another family."
    if x.dtype == np.float32:
        cure += " If it is the cast to float32 that rounds them there, turn on jax_enable_x64."
    shown = x if x.shape[: supported.ndim] == supported.shape else None
    require("x", supported, "lie in the family's support", shown, cure, first_row)


def require_rows(x: Array, supported: Array, first_row: int | None = None) -> None:
    """`require_supported`, given the verdict on the padded rows."""
    require_supported(x, first_rows(supported, len(x)), first_row)


def finish(family: Definition, member: Any, status: Array) -> Any:
    member = member._attach(family)
    claim = "The likelihood of `x{}` has no maximum"
    reason = (
        "The data lie, within rounding, on the boundary of what the family can fit, as when all "
        "values are equal or all zero, or vectors are collinear or too few. Add data that differ."
    )
    require_solved(family, member._dtype(), status, claim, reason, rows=True)
    return member


def shares(weights: Array | None, rows: int, dtype: np.dtype) -> tuple[Array, Array, Array]:
    """Weights that sum to one, the sum that they had, and whether they are allowed.

    One number stands for so many rows of equal weight, which the padding follows.
    """
    if weights is None:
        # As a constant, the compiler would spend half a minute on the argmax of a million.
        count = opaque(jnp.asarray(float(rows), dtype))
        return jnp.full(rows, 1 / count), count, jnp.array(True)
    if not weights.ndim:
        count = weights.astype(dtype)
        return jnp.where(own_rows(rows, weights), 1 / count, 0), count, jnp.array(True)
    largest = jax.lax.stop_gradient(jnp.max(weights))
    usable = jnp.all(weights >= 0) & (largest < jnp.inf)
    count = jnp.sum(weights)
    # Scaled first, so that the sum cannot overflow. Rows without any weight count for nothing in
    # a merge, but must give finite statistics.
    weights = jnp.where(largest > 0, weights / jnp.where(largest > 0, largest, 1), 1)
    return weights / jnp.sum(weights), count, usable


@compiled(static_argnums=(3, 4))
def summarize(
    family: Definition, x: Array, weights: Array | None, dtype: np.dtype, evidence: bool = True
) -> tuple[Summary, Array]:
    """The summary without its family, whose arrays jit would copy, and which points can occur."""
    equal = weights is None or not weights.ndim
    weights, count, usable = shares(weights, len(x), dtype)
    ndim = family._event_ndim(x.shape[1:])
    family = family._spread(batch_of(x[0], ndim), dtype)
    supported = family._over(lambda f, x: f._in_support(x, dtype), (x, ndim))
    summary: Summary = Summary._unchecked(
        family=None,
        _blocks=family._member._summarize(family, x, weights),
        _evidence=family._member._evidence_blocks(family, x, weights) if evidence else (),
        _count=(count, jnp.zeros_like(count)),
        _variety=Variety.of(weights[:1] if equal else weights, x, ndim),
        _usable=usable & jnp.all(supported, axis=0),
    )
    return summary, supported


@compiled(static_argnums=3, effort="by size")
def fit(
    family: Definition, x: Array, weights: Array | None, dtype: np.dtype
) -> tuple[Any, Array, Array]:
    summary, supported = summarize(family, x, weights, dtype, False)
    return *_solve(summary._replace(family=family)), supported


@compiled
def _merge(a: Summary, b: Summary) -> tuple[Summary, Array]:
    same = jnp.all(same_values(a.family, b.family))
    merged = combine(a._replace(family=None), b._replace(family=None))
    return merged._replace(_usable=merged._usable & same), same


@compiled
def combine(a: Summary, b: Summary) -> Summary:
    """Merge two summaries of one family, which they do not hold."""
    # Starting from the heavier one, a mean moves at most half way, which cannot cancel.
    heavy = jax.tree.map(lambda u, v: jnp.where(a._weight >= b._weight, u, v), a, b)
    light = jax.tree.map(lambda u, v: jnp.where(a._weight >= b._weight, v, u), a, b)
    count = exact_difference(heavy._weight, -(light._weight + (heavy._count[1] + light._count[1])))
    share = light._weight / jnp.where(count[0] > 0, count[0], 1)
    blocks, evidence = jax.tree.map(
        lambda u, v: u.merge(v, share),
        (heavy._blocks, heavy._evidence),
        (light._blocks, light._evidence),
        is_leaf=lambda node: isinstance(node, Block),
    )
    return heavy._replace(
        _blocks=blocks,
        _evidence=evidence,
        _count=count,
        _variety=heavy._variety.merge(light._variety, share),
        _usable=a._usable & b._usable,
    )


@compiled
def _solve(summary: Summary) -> tuple[Any, Array]:
    varies = summary._variety.varies
    family = summary.family._spread(varies.shape, summary._weight.dtype)
    member, status = family._member._from_summary(family, summary._blocks, varies)
    status = jnp.where(status == Status.OK, found(member._valid()), status)
    status = jnp.where(summary._usable & (summary._weight > 0), status, Status.INVALID_INPUT)
    return member._map(lambda leaf: spoil_unless(status == Status.OK, leaf))._attach(None), status


@compiled
def _solve_with_errors(summary: Summary) -> tuple[Any, Array, dict[str, Array]]:
    member, status = _solve(summary)
    errors = {
        name: spoil_unless(status == Status.OK, error / jnp.sqrt(summary._weight))
        for name, error in member._attach(summary.family)._unit_errors().items()
    }
    return member, status, errors


@compiled
def _unit_errors(member: Any) -> dict[str, Array]:
    return dict(member._unit_errors())
