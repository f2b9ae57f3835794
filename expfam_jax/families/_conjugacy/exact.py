"""A likelihood with its conjugate prior from the catalogue."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, require
from expfam_jax._core.casts import require_resolved, spoil_if
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.labels import common_labels, require_same_rows
from expfam_jax._core.padding import padded, with_weights
from expfam_jax._core.pytree import brief, static
from expfam_jax._core.rounding import Unrounded, keeps_arguments, prefers_float64
from expfam_jax.families._base import batch_of, broadcast_batches, spoil_unless, trailing
from expfam_jax.families._base.batching import batch_leaves, broadcasts_to, over_batch, with_leaves
from expfam_jax.families._base.parameters import as_parameters, point_labels
from expfam_jax.families._base.rows import over_rows
from expfam_jax.families._catalogue.matrix import MatrixMember, require_length, require_square
from expfam_jax.families._catalogue.multivariate_normal import MultivariateNormal
from expfam_jax.families._catalogue.normal import Normal
from expfam_jax.families._conjugacy.data import (
    as_rows,
    as_weight_columns,
    cast,
    in_order,
    labels_after,
    require_held,
    require_summary,
)
from expfam_jax.families._conjugacy.pairs import PAIRS, Pair, family_under
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._family import Family
from expfam_jax.families._fitting.summary import Summary, require_rows, shares

Step = Callable[[Pair, Distribution, Array, Any, Array], tuple[Any, Array]]


class Conjugate(Unrounded):
    """A likelihood with a conjugate prior on its parameters. All results are exact.

    | Likelihood | Prior | On |
    |---|---|---|
    | Bernoulli, Binomial, Geometric, NegativeBinomial | Beta | `probs` |
    | Categorical, Multinomial | Dirichlet | `probs` |
    | Poisson, Exponential | Gamma | `rate` |
    | Normal, with a known `scale=` | Normal | `loc` |
    | Normal, with a known `loc=` | Gamma, InverseGamma | The precision, the variance |
    | Normal | NormalGamma | The mean and the precision |
    | MultivariateNormal, with a known matrix | MultivariateNormal | `loc` |
    | MultivariateNormal, with a known `loc=` | Wishart, InverseWishart | Σ⁻¹, Σ |
    | MultivariateNormal | NormalWishart | The mean and the precision matrix |

    The data `x` are rows as for `Family.fit`, or a `Summary` of them. A weight is the number of
    times that its row was seen. The batch axes of the prior, the data and the weights broadcast,
    so weights of shape (rows, K) give K results. Bad data raise ValueError, or give NaN under a
    transform.

    Args:
        likelihood: A class of the catalogue, or the family of one of its members.
        prior: A member, or a batch of them.
        **known: `total_count`, `scale`, `loc`, or one of `MultivariateNormal`'s matrices. They
            broadcast to the points of `x` as in `log_prob`, so they may vary by row. Each method
            takes them too, in place of those given here.

    Raises:
        TypeError: The two are not a pair in the table. `ConjugatePrior` serves any family.
    """

    prior: Distribution
    _known: dict[str, Array]
    _likelihood: type[Distribution] = static()

    @keeps_arguments
    def __init__(
        self, likelihood: type[Distribution] | Family, prior: Distribution, **known: Any
    ) -> None:
        require_member("prior", prior)
        cls = likelihood._member if isinstance(likelihood, Family) else likelihood
        if not (isinstance(cls, type) and issubclass(cls, Distribution)):
            raise TypeError(
                f"`likelihood` must be a class such as Poisson, or a Family, not {likelihood!r}."
            )
        if (cls, type(prior)) not in PAIRS:
            listed = ", ".join(f"{a.__name__} with {b.__name__}" for a, b in PAIRS)
            name = likelihood if isinstance(likelihood, Family) else cls.__name__
            raise TypeError(
                f"There is no closed form for {name} with the prior {prior}. The pairs of "
                f"likelihood and prior are {listed}. For any other family, use ConjugatePrior."
            )
        self._set(prior=prior, _known={}, _likelihood=cls)
        self._set(_labels=prior._labels if self._shares_axis else None)
        if isinstance(likelihood, Family):
            if likelihood._size != self._family._size:
                raise ValueError(
                    f"`prior` is for data of {self._family}, but `likelihood` is {likelihood}. "
                    "Give them the same number of classes or dimensions."
                )
            known = likelihood._known | known
        self._set(**vars(self._knowing(known)))

    @prefers_float64
    def posterior(self, x: Any, weights: Any = None, **known: Any) -> Distribution:
        """The distribution of the parameters given the data: a member of the prior's class."""
        member = self._infer(_posterior, x, weights, known)
        return member._named(labels_after(self._knowing(known), x) if self._shares_axis else None)

    @prefers_float64
    def update(self, x: Any, weights: Any = None, **known: Any) -> Self:
        """This model with the posterior as its prior, to predict or to take more data."""
        posterior = self.posterior(x, weights, **known)
        return self._replace(prior=posterior, _labels=labels_after(self._knowing(known), x))

    @prefers_float64
    def log_marginal_likelihood(self, x: Any, weights: Any = None, **known: Any) -> Array:
        """log ∫ Π p(xᵢ | θ)^weightᵢ prior(θ) dθ, the evidence of all rows together."""
        return self._infer(_evidence, x, weights, known)

    @prefers_float64
    def log_predictive(self, x: Any, **known: Any) -> Array:
        """log ∫ p(x | θ) prior(θ) dθ for each point by itself, and −inf outside the support.

        For the posterior predictive, `update` first.
        """
        return self._at_points(x, known, expected=False)

    @prefers_float64
    def expected_log_likelihood(self, x: Any, **known: Any) -> Array:
        """∫ log p(x | θ) prior(θ) dθ for each point by itself, and −inf outside the support.

        Points broadcast with the prior's batch, so `x[:, None]` gives a column for each of K
        priors. For the expectation under the posterior, `update` first.
        """
        return self._at_points(x, known, expected=True)

    def _at_points(self, x: Any, known: dict[str, Any], *, expected: bool) -> Array:
        model = self._knowing(known)
        x = in_order(model, x, known)
        model._require_known()
        family, dtype = model._family, model._dtype(x)
        points = family._as_points(x, dtype)
        ndim, batches = family._event_ndim(points.shape), model._known_batches
        broadcast_batches(prior=self.prior.batch_shape, x=batch_of(points, ndim), **batches)
        moved = model._check_cast(x, dtype)
        if model.prior.batch_shape or any(batches.values()):
            value, held = _of_points(model, points, expected)
        else:
            value, held = over_rows(lambda x: _of_points(model, x, expected), (points, ndim))
        require_held(held, dtype)
        return spoil_if(moved, value)

    def __repr__(self) -> str:
        known = "".join(f", {name}={brief(value)}" for name, value in self._known.items())
        return f"Conjugate({self._likelihood.__name__}, {self.prior!r}{known})"

    @property
    def _pair(self) -> Pair:
        return PAIRS[self._likelihood, type(self.prior)]

    @property
    def _family(self) -> Family:
        """Without its known parameters."""
        return family_under(self._likelihood, self.prior)

    @property
    def _informed(self) -> Family:
        return self._family._replace(_known=self._known)

    @property
    def _known_batches(self) -> dict[str, Shape]:
        constraints = self._likelihood._constraints
        return {name: batch_of(v, constraints[name].ndim) for name, v in self._known.items()}

    @property
    def _shares_axis(self) -> bool:
        """Whether the last axis of the data is that of the prior's points too."""
        return bool(self._likelihood._event_ndim) == bool(self.prior._event_ndim)

    @property
    def _name(self) -> str:
        return f"{self._likelihood.__name__} with a {type(self.prior).__name__} prior"

    @property
    def _takes(self) -> str:
        return " or ".join(f"`{name}=`" for name in self._pair.known)

    def _is_held(self) -> bool:
        return self._informed._is_held()

    def _dtype(self, *values: Any) -> np.dtype:
        return self.prior._dtype(*values, *self._known.values())

    def _knowing(self, known: dict[str, Any]) -> Self:
        for name in known.keys() - self._pair.known:
            takes = self._takes or "no known parameter"
            raise TypeError(f"{self._name} takes {takes}, but was given `{name}`.")
        if not known:
            return self
        if len(known) > 1:
            raise TypeError(f"{self._name} takes only one of {self._takes}.")
        ((name, value),), constraints, labels = known.items(), self._likelihood._constraints, None
        if ndim := constraints[name].ndim:
            if ndim == 2:
                require_square(name, value, symmetric=name != "scale_tril")
            require_length(name, value, self.prior.event_shape[-1], "prior")
            labels = point_labels(constraints, known, 1)
        labels = common_labels(("prior", self._labels), (name, labels))
        return self._replace(_known=as_parameters(constraints, known), _labels=labels)

    def _require_known(self) -> None:
        if self._pair.known and not self._known:
            joint = {Normal: "NormalGamma", MultivariateNormal: "NormalWishart"}
            prior = joint.get(self._likelihood)
            other = f" If it is not known, use a {prior} prior." if prior else ""
            raise TypeError(
                f"{self._name} needs {self._takes}, in Conjugate or in this call.{other}"
            )

    def _check_cast(self, x: Any, dtype: np.dtype) -> Any:
        if "scale" in self._known:
            return require_resolved("x", x, dtype, "the scale", self._known["scale"])
        for form in self._known.keys() & MultivariateNormal._forms:
            member = MultivariateNormal._unchecked(_matrix=self._known[form], _form=form)
            return member._check_cast("x", x, dtype)
        return None

    def _require_shapes(self, points: Shape, batch: Shape, what: str) -> None:
        self._require_known()
        for name, shape in self._known_batches.items():
            if not broadcasts_to(shape, points):
                raise ValueError(
                    f"`{name}` must broadcast to {what}, shape {points}, but has shape "
                    f"{shape}. Pass one that does as `{name}=` in this call."
                )
        broadcast_batches(prior=self.prior.batch_shape, x=batch)

    def _infer(self, step: Step, x: Any, weights: Any, known: dict[str, Any]) -> Any:
        require_same_rows(x=x, weights=weights)
        model = self._knowing(known)
        return model._apply(step, in_order(model, x, known), weights)

    def _apply(self, step: Step, x: Any, weights: Any) -> Any:
        family = self._family
        if isinstance(x, Summary):
            require_summary(family, x, weights)
            model = self._replace(_known=x.family._known | self._known)
            batch, dtype = x._usable.shape, model._dtype(x._weight)
            model._require_shapes(batch, batch, "the batch entries of the summary `x`")
            result, held, same = _from_summary(step, model, x, dtype)
            for name in x.family._known:
                require(name, same, "be the same as in the summary `x`")
        else:
            dtype = self._dtype(x, weights)
            columns = () if weights is None else as_numbers("weights", weights).shape[1:]
            rows, counts = as_rows(family, x, None if columns else weights, dtype)
            points = batch_of(rows, family._event_ndim(rows.shape[1:]))
            if columns:
                counts = as_weight_columns(weights, dtype, len(rows))
                batch = broadcast_batches(x=points[1:], weights=columns)
                broadcast_batches(prior=self.prior.batch_shape, weights=columns)
                # Where `x` has an axis for the columns, a known parameter may vary along it.
                points = points[0], *batch[len(batch) + 1 - len(points) :]
            self._require_shapes(points, points[1:], "the points of `x`")
            moved, core = self._check_cast(x, dtype), _from_columns if columns else _from_rows
            result, held, supported = core(step, *self._padded(rows, counts, len(points)))
            result = jax.tree.map(lambda leaf: spoil_if(moved, leaf), result)
            require_rows(rows, supported)
        require_held(held, dtype)
        return result

    def _padded(self, rows: Array, weights: Any, ndim: int) -> tuple[Self, Array, Any]:
        """A known parameter may have a value for each row."""
        rows, weights = with_weights(rows, weights, self)
        known = {
            name: padded(self._known[name], len(rows))
            for name, shape in self._known_batches.items()
            if len(shape) == ndim and shape[0] > 1
        }
        return self._replace(_known=self._known | known), rows, weights

    def _supports(self, x: Array) -> Array:
        family = self._family._replace(_known={n: self._known[n] for n in self._likelihood._known})
        ndim = family._event_ndim(x.shape)
        return family._over(lambda f, x: f._in_support(x, x.dtype), (x, ndim))

    def _known_valid(self, shape: Shape) -> Array:
        valid = jnp.ones(shape, bool)
        for name, batch in self._known_batches.items():
            holds = self._likelihood._constraints[name].holds(self._known[name])
            valid &= jnp.all(holds, axis=range(len(batch), holds.ndim))
        return valid


def _posterior(
    pair: Pair, prior: Distribution, n: Array, data: Any, ok: Array
) -> tuple[Distribution, Array]:
    """The result, which is NaN unless `ok`, and whether the dtype held it."""
    arguments = pair.posterior(prior, n, data)
    for name, value in arguments.items():
        core = value.shape[value.ndim - prior._constraints[name].ndim :]
        arguments[name] = jnp.broadcast_to(value, ok.shape + core)
    if isinstance(prior, MatrixMember):
        arguments["_matrix"] = arguments.pop(prior._form)
    member = prior._replace(**arguments)
    held = member._valid()
    return member._map(lambda leaf: spoil_unless(ok & held, leaf)), held | ~ok


def _evidence(
    pair: Pair, prior: Distribution, n: Array, data: Any, ok: Array
) -> tuple[Array, Array]:
    value = pair.evidence(prior, n, data)
    held = jnp.isfinite(value)
    return nan_unless(ok & held, value), held | ~ok


@compiled(static_argnums=0)
def _from_rows(
    step: Step, model: Conjugate, x: Array, weights: Array | None
) -> tuple[Any, Array, Array]:
    model = cast(model, x.dtype)
    weights, n, usable = shares(weights, len(x), x.dtype)
    supported = model._supports(x)
    usable &= jnp.all(supported & model._known_valid(supported.shape), axis=0)
    data = model._pair.gather(model._informed, x, weights)
    return *step(model._pair, model.prior, n, data, usable & model.prior._valid()), supported


@compiled(static_argnums=0)
def _from_columns(
    step: Step, model: Conjugate, x: Array, weights: Array
) -> tuple[Any, Array, Array]:
    """`_from_rows` for each entry of the batch by itself, since each has its own total weight."""
    ndim, prior = model._family._event_ndim(x.shape[1:]), model.prior
    rank, leaves = x.ndim - ndim, batch_leaves(prior)

    def rows_last(array: Array, core: int) -> tuple[Array, int]:
        return jnp.moveaxis(array, 0, -1 - core), 1 + core

    def by_row(value: Array, batch: Shape) -> tuple[Array, int]:
        core = value.ndim - len(batch)
        return rows_last(value, core) if len(batch) == rank else (value, core)

    def one(x: Array, weights: Array, *rest: Array) -> tuple[Any, Array]:
        known = dict(zip(model._known, rest[len(leaves) :], strict=True))
        own = model._replace(prior=with_leaves(prior, rest), _known=known)
        return _from_rows(step, own, x, weights)[:2]

    result, held = over_batch(
        one,
        rows_last(x, ndim),
        rows_last(weights, 0),
        *((leaf, leaf.ndim - len(prior.batch_shape)) for leaf in leaves),
        *(by_row(model._known[name], batch) for name, batch in model._known_batches.items()),
    )
    return result, held, cast(model, x.dtype)._supports(x)


@compiled(static_argnums=(0, 3))
def _from_summary(
    step: Step, model: Conjugate, summary: Summary, dtype: np.dtype
) -> tuple[Any, Array, Array]:
    model = cast(model, dtype)
    same = summary.family._knows_as(model._informed)
    n, data = cast((summary._weight, model._pair.read(summary, **model._known)), dtype)
    ok = summary._usable & same & model._known_valid(()) & model.prior._valid()
    return *step(model._pair, model.prior, n, data, ok), same


@compiled(static_argnums=2)
def _of_points(model: Conjugate, x: Array, expected: bool) -> tuple[Array, Array]:
    model, pair = cast(model, x.dtype), model._pair
    ndim, supported = model._family._event_ndim(x.shape), model._supports(x)
    numbers = jnp.all(x == x, axis=range(x.ndim - ndim, x.ndim))
    valid = model._known_valid(supported.shape)
    x = jnp.where(trailing(supported & valid, valid.ndim + ndim), x, 0)
    if expected:
        value = pair.expected(model._informed, model.prior, x)
    elif pair.predictive is None:
        one = jnp.ones(1, x.dtype)
        data = pair.gather(model._informed, x[None], one)
        value = pair.evidence(model.prior, one[0], data)
    else:
        value = pair.predictive(model.prior, x, **model._known)
    ok = model.prior._valid() & valid & numbers
    held = jnp.isfinite(value) | ~supported
    return nan_unless(ok & held, jnp.where(supported, value, -jnp.inf)), held | ~ok
