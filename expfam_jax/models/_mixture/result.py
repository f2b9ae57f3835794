"""A fitted mixture, as a density and as a clustering."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, require
from expfam_jax._core.casts import as_read, narrowed_by, spoil_if
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_shape
from expfam_jax._core.labels import (
    Labels,
    by_name,
    columns_of,
    require_same_rows,
)
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.padding import first_rows, padded, reshaped, size_for, unpadded
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Categorical, Distribution, Family, Multinomial
from expfam_jax.families._base import require_key, trailing
from expfam_jax.models._mixture import data
from expfam_jax.models._mixture.gaps import seen_log_prob
from expfam_jax.models._mixture.parts import with_trials
from expfam_jax.models._mixture.passes import Rows, in_blocks, rows_at_once


class Points(NamedTuple):
    """Padded rows along one axis, as in `Rows`, and a mask for `spoil_if`."""

    x: Array
    seen: Any
    trials: Any
    moved: Any


class Components(Pytree):
    """Components, and the chances with which a row is drawn from each."""

    components: Distribution
    _row_shape: Shape = static(kw_only=True)
    _columns: Labels = static(default=None, kw_only=True)
    _missing: str = static(default="raise", kw_only=True)
    _by_row: bool = static(default=False, kw_only=True)
    """Whether trials vary by row. Each component then holds the law of one trial."""
    _shape_cure: ClassVar[str] = ""

    def _shares(self) -> tuple[Array, ...]:
        """The fields that hold those chances."""
        raise NotImplementedError

    def _is_held(self) -> bool:
        """Whether float32 rounds no chance to zero, which would rule out what is only unlikely."""
        return not any(((a > 0) & (as_read(a) == 0)).any() for a in map(np.asarray, self._shares()))

    def _require_one(self) -> None:
        if self._shares()[0].ndim != 1:
            raise ValueError("This is a batch of fits. Call its methods inside `jax.vmap`.")

    def _rows(self, x: Any, missing: str | None, total_count: Any) -> tuple[Points, Shape]:
        """The rows, and their batch shape."""
        self._require_one()
        require_same_rows(x=x, total_count=total_count)
        x, row = by_name("x", x, self._columns) if self._row_shape else x, self._row_shape
        total_count = (
            by_name("total_count", total_count, self._columns)
            if columns_of(total_count)
            else total_count
        )
        x, seen = data.as_seen(x, self._missing if missing is None else data.as_missing(missing))
        dtype, family = self.components._dtype(x), cast(Family, self.components._own_family())
        if seen is not None and family._counted:  # zero may lie outside its support
            x = x + ~seen * x.dtype.type(family._counted[0])
        points = family._as_points(x, dtype)
        batch = points.shape[: max(points.ndim - len(row), 0)]
        if points.shape != batch + row:
            raise ValueError(
                f"`x` must end in axes {row}, as in training, but has shape {points.shape}."
                f"{self._shape_cure}"
            )
        moved = trials = None
        if seen is not None:
            data.require_whole(family, seen, row)
        if self._takes_trials(total_count, needed=family._member is not Multinomial):
            trials = data.as_trials(family._member, total_count, x, seen, dtype)
        if narrowed_by("x", x, dtype) is not None:
            each = np.expand_dims(np.asarray(x), len(batch))  # against every component
            moved = self.components._check_cast("x", each, dtype)
        rows: Any = points, seen, trials
        if len(batch) != 1:
            rows = jax.tree.map(lambda a: reshaped(a, (-1, *a.shape[len(batch) :])), rows)
        size = size_for(rows[0], self, rows[1:], width=self.components.batch_shape[0])
        points, seen, trials = jax.tree.map(lambda a: padded(a, size), rows)
        return Points(points, seen, trials, moved), batch

    def _takes_trials(self, total_count: Any, *, needed: bool = True) -> bool:
        if total_count is not None and not isinstance(self.components, data.TRIALS):
            raise TypeError("`total_count` is only for Binomial and Multinomial components.")
        if total_count is None and self._by_row and needed:
            raise TypeError("The trials of this fit vary by row, so pass their `total_count`.")
        return self._by_row or total_count is not None

    def _trials(self, total_count: Any, shape: Shape, *, grows: bool = False) -> tuple[Any, Shape]:
        """For draws of this shape. If it `grows`, an empty one is that of the rows of trials."""
        if not self._takes_trials(total_count):
            return None, shape
        columns, given = self.components.batch_shape[1:], as_numbers("total_count", total_count)
        if grows and not shape:
            shape = given.shape[: max(given.ndim - len(columns), 0)]
        return data.checked_trials(given, shape + columns, self.components._dtype()), shape


class MixtureFit(Components, Outcome):
    """The weighted sum of its components. Its methods take any batch axes before a row.

    They treat NaN as the fit did, unless they are given `missing`. `total_count` holds the trials
    of binomial or multinomial rows. It is needed if those varied in the fit, except where a
    multinomial row gives it by its sum.

    Attributes:
        components: A member whose first batch axis runs over the components: the heaviest first,
            or in the order of `init`.
        weights: Their shares, which sum to one.
        log_likelihood: The sum over the training rows of their weight times log p.
        history: That at the start and after each step, with `max_steps` + 1 entries. Those after
            `steps` repeat the last. Under a prior, it holds the objective that EM maximises.
        bic: −2 `log_likelihood` + the number of parameters times the log of the total weight.
        steps: The EM steps taken.
        collapsed: Which components have collapsed or hold no row.
        on_prior: Which components rest on the prior, as their rows hardly vary in some direction.
        status: `Status.OK`; `MAX_STEPS`; `INFEASIBLE` if a component has collapsed; `STALLED` if
            rounding spoiled a step; or, under a transform, `INVALID_INPUT`.
    """

    weights: Array
    log_likelihood: Array
    history: Array
    bic: Array
    steps: Array
    collapsed: Array
    status: Array
    on_prior: Array | None = None

    @computes_as_given
    def log_prob(self, x: Any, *, missing: str | None = None, total_count: Any = None) -> Array:
        """The log density or mass: −inf outside the support."""
        return self._at(x, missing, total_count, _log_prob, any_row=True)

    @computes_as_given
    def responsibilities(
        self, x: Any, *, missing: str | None = None, total_count: Any = None
    ) -> Array:
        """Each component's chance of having drawn x, of shape (..., components).

        Where x has no density: ValueError, or NaN under a transform.
        """
        return self._at(x, missing, total_count, _chances)

    @computes_as_given
    def predict(self, x: Any, *, missing: str | None = None, total_count: Any = None) -> Array:
        """The likeliest component. Where x has no density: ValueError, or −1 under a transform."""
        return self._at(x, missing, total_count, _likeliest)

    def sample(self, key: Array, shape: int | Shape = (), *, total_count: Any = None) -> Array:
        """Draws, shaped `shape` + the shape of a row. By default, one for each row of trials."""
        self._require_one()
        require_key(key)
        trials, shape = self._trials(total_count, as_shape(shape), grows=True)
        return draws(self.components, self.weights, key, shape, trials)

    def _at(
        self,
        x: Any,
        missing: Any,
        total_count: Any,
        fn: Callable[[Array], Array],
        *,
        any_row: bool = False,
    ) -> Array:
        """`fn` of the log of each component's share times its density, along a last axis."""
        rows, batch = self._rows(x, missing, total_count)
        value, possible = _of_joint(fn, self.components, self.weights, rows)
        count = math.prod(batch)
        if not any_row:
            possible = first_rows(possible, count).reshape(batch)
            require("x", possible, "be possible under some component", cure="Drop such rows.")
        return unpadded(value, count, batch)

    def _shares(self) -> tuple[Array, ...]:
        return (self.weights,)


@compiled(static_argnums=0)
def _of_joint(
    fn: Callable[[Array], Array], components: Distribution, weights: Array, x: Points
) -> tuple[Array, Array]:
    joint = log_densities(components, x) + log_or_minus_inf(weights)
    return fn(joint), joint.max(axis=-1) != -np.inf


def _log_prob(joint: Array) -> Array:
    return jax.nn.logsumexp(joint, axis=-1)


def _chances(joint: Array) -> Array:
    return jax.nn.softmax(joint, axis=-1)


def _likeliest(joint: Array) -> Array:
    return jnp.where(joint.max(axis=-1) > -jnp.inf, joint.argmax(axis=-1), -1)


def _component(components: Distribution, index: Array) -> Distribution:
    return components._map(lambda leaf: leaf[index])


def log_densities(components: Distribution, points: Points) -> Array:
    """Of shape (rows, components)."""
    count, family = components.batch_shape[0], cast(Family, components._own_family())

    def block(rows: Rows) -> Array:
        def one(k: Array) -> Array:
            member = with_trials(_component(components, k), rows.trials)
            if rows.seen is None:
                return member.log_prob(rows.x).reshape(len(rows.x), -1).sum(axis=-1)
            return seen_log_prob(family, member, rows.x, rows.seen, lambda d, x: d.log_prob(x))

        each = jnp.arange(count)
        return (jax.vmap(one)(each) if rows.seen is None else jax.lax.map(one, each)).T

    rows = Rows(points.x, None, points.seen, points.trials)  # type: ignore[arg-type]
    most = rows_at_once(family, rows, count, components._dtype())
    scores = jax.lax.map(block, jax.tree.map(lambda a: in_blocks(a, most, a[0]), rows))
    return spoil_if(points.moved, scores.reshape(-1, count)[: len(points.x)])  # type: ignore[no-any-return]


@compiled(static_argnums=3)
def draws(components: Distribution, weights: Array, key: Array, shape: Shape, trials: Any) -> Array:
    """Any batch axes of the weights follow `shape`."""
    label_key, key = jax.random.split(key)
    probs = jnp.concatenate([weights, jnp.zeros_like(weights[..., :1])], axis=-1)
    return emit(components, Categorical(probs=probs).sample(label_key, shape), key, trials)


def emit(components: Distribution, labels: Array, key: Array, trials: Array | None) -> Array:
    """A component at a time, since a member for each draw could be far larger than the draws."""

    def draw(k: Array) -> Array:
        member = with_trials(_component(components, k), trials)
        return member.sample(jax.random.fold_in(key, k), labels.shape if trials is None else ())

    def add(k: Array, x: Array) -> Array:
        # The first fills every place, so that a failed fit gives its NaN.
        return jnp.where(trailing((labels == k) | (k == 0), x.ndim), draw(k), x)

    zeros = jnp.zeros_like(jax.eval_shape(draw, 0))
    return jax.lax.fori_loop(0, components.batch_shape[0], add, zeros)
