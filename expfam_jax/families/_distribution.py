"""A member of a family. Its public methods check and dispatch; its hooks hold the mathematics."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_numbers, float_dtype, is_traced
from expfam_jax._core.casts import require_clear_of, spoil_if
from expfam_jax._core.counts import Shape, as_count, as_shape
from expfam_jax._core.labels import Labels, by_name, common_labels, rows_of
from expfam_jax._core.pytree import brief
from expfam_jax._core.rounding import (
    Unrounded,
    computes_as_given,
    in_float32,
    keeps_arguments,
    keeps_float64,
    prefers_float64,
)
from expfam_jax._special import across
from expfam_jax.families._base import Definition, evaluation, resolution
from expfam_jax.families._base.batching import (
    as_index,
    average,
    batch_of,
    broadcast_batches,
    spoil_unless,
)
from expfam_jax.families._base.bregman import bregman, mix
from expfam_jax.families._base.evaluation import Estimate, evaluate, plan_blocks
from expfam_jax.families._base.introspection import ignores_argument
from expfam_jax.families._base.parameters import (
    Constraint,
    as_parameters,
    point_labels,
    require_key,
)
from expfam_jax.families._base.rows import over_rows
from expfam_jax.families._fitting import FitResult, Mean, Summary, Tally
from expfam_jax.families._fitting.fisher import covariance_factor, delta_errors
from expfam_jax.families._scalar import censored, methods, numerical
from expfam_jax.families._scalar.charts import Chart
from expfam_jax.families._scalar.tails import Tails
from expfam_jax.optimize._factor import solve_definite


class Distribution(Unrounded):
    """A member of an exponential family, or a batch of them, as a pytree of its arguments.

    Make one with a class of the catalogue, `Family.from_natural` or `Family.fit`. An argument
    outside its domain raises ValueError; if it is traced, every result is NaN instead.
    """

    _constraints: ClassVar[dict[str, Constraint]]
    _known: ClassVar[tuple[str, ...]] = ()
    """The arguments that are not part of η, such as a binomial's count."""
    _multiples: ClassVar[dict[str, float]]
    """Where each entry of η is a multiple of one argument: those multiples, in order."""
    _block: ClassVar[Any] = None
    """`(weights, x)` gives the one block that a fit needs, if that is not the mean of φ."""
    _kl_across_known: ClassVar[bool] = False
    _located: ClassVar[bool] = False
    """Whether adding one amount to the `loc` of two members leaves their divergences alone."""
    _event_ndim: ClassVar[int] = 0
    _unit_power: ClassVar[int | None] = None
    """The power of a point's entries whose sum is 1, if there is one."""
    _user_defined: ClassVar[bool] = False
    _domain_cure: ClassVar[str] = ""
    _exact_domain: ClassVar[bool] = True
    """False where the domain is only what a quadrature resolves, so A may be finite outside it."""
    _never_redundant: ClassVar[bool] = False
    """Whether a flat direction of A can only be rounding, and not a repeated entry of φ."""
    _centred_to_fit: ClassVar[bool] = False
    """Whether a fit in η must first take `loc` from the data, to keep its digits."""
    _discrete: ClassVar[bool] = False
    _numerical: ClassVar[bool] = False
    """Whether some of its results come from a quadrature, which may fail."""

    def __init_subclass__(cls, **options: Any) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = keeps_arguments(cls.__init__)  # type: ignore[method-assign]
        super().__init_subclass__(**options)

    @property
    def family(self) -> Any:
        """The member's `Family`. A known parameter that varies over the batch keeps its axes."""
        family = self._own_family()
        kept = family._known | {name: self._stored()[name] for name in self._known}
        known = {name: _collapsed(value) for name, value in kept.items()}
        family = family._replace(_known=known) if known else family
        # A family has no spread by which to judge the rounding of a location, but a member has.
        if "loc" in known and self._needs_float64():
            family = family._replace(_unheld=True)
        return family._replace(_form=form) if (form := self._kept_form()) else family

    @property
    @prefers_float64
    def natural(self) -> Array:
        """η, of shape batch + (k,)."""
        return evaluate(self, "_natural")

    @property
    def batch_shape(self) -> Shape:
        name, value = next(iter(self._arguments().items()))
        return batch_of(value, self._constraints[name].ndim)

    @property
    def event_shape(self) -> Shape:
        """The shape of one x."""
        return next(iter(self._arguments().values())).shape[-1:] if self._event_ndim else ()

    @classmethod
    @prefers_float64
    def fit(
        cls,
        x: Any,
        weights: Any = None,
        *,
        left_censored: Any = None,
        right_censored: Any = None,
        progress: bool = False,
        **known: Any,
    ) -> Self:
        """The maximum-likelihood member, over the first axis of x. See `Family.fit`.

        Known parameters are keywords, as in `Binomial.fit(x, total_count=10)`. `Weibull`
        fits its `concentration` too, unless that is given.
        """
        masks = {"left_censored": left_censored, "right_censored": right_censored}
        return cls._family_to_fit(x, known).fit(x, weights, **masks, progress=progress)

    @classmethod
    @prefers_float64
    def fit_with_errors(
        cls,
        x: Any,
        weights: Any = None,
        *,
        left_censored: Any = None,
        right_censored: Any = None,
        **known: Any,
    ) -> FitResult[Self]:
        """As `fit`, with a status and standard errors. See `Family.fit_with_errors`."""
        masks = {"left_censored": left_censored, "right_censored": right_censored}
        return cls._family_to_fit(x, known).fit_with_errors(x, weights, **masks)

    @classmethod
    @keeps_float64
    def summarize(
        cls, x: Any, weights: Any = None, *, progress: bool = False, **known: Any
    ) -> Summary[Self]:
        """The sufficient statistics of one chunk of rows. See `Family.summarize`."""
        return cls._family_for(x, **known).summarize(x, weights, progress=progress)

    @prefers_float64
    def log_prob(self, x: Any) -> Array:
        """The log density or mass: −inf outside the support, and ValueError if x is NaN."""
        x = self._by_name(x)
        dtype, family = self._dtype(x), self._own_family()
        points = family._as_points(x, dtype, to_pad=True)
        given = self, (points, family._event_ndim(points.shape))
        broadcast_batches(member=self.batch_shape, x=batch_of(*given[1]))
        value = over_rows(lambda member, x: evaluation.log_prob(member, x, dtype), *given)
        return spoil_if(self._check_cast("x", x, dtype), value)

    @prefers_float64
    def mean(self) -> Array:
        """The mean of x. That of φ(x) is `family.mean_parameters`."""
        return methods.resolved(self, evaluate(self._classified(), "_mean"))

    @prefers_float64
    def variance(self) -> Array:
        """The variance of x. The covariance of φ(x) is `family.fisher`."""
        return methods.resolved(self, evaluate(self._classified(), "_variance"))

    @prefers_float64
    def std(self) -> Array:
        """The standard deviation of x, or of each of its entries."""
        return methods.resolved(self, evaluate(self._classified(), "_std"))

    @prefers_float64
    def mode(self) -> Array:
        """The most likely x, which may be an end of the support.

        Of two counts that tie it is either one. A density with no single peak gives NaN.
        """
        return methods.resolved(self, evaluate(self._classified(), "_likeliest"))

    @prefers_float64
    def cdf(self, x: Any) -> Array:
        """P(X ≤ x), for a distribution of one number."""
        return methods.tail(self, x, upper=False, log=False)

    @prefers_float64
    def survival(self, x: Any) -> Array:
        """P(X > x). It keeps its digits where 1 − cdf(x) would be zero."""
        return methods.tail(self, x, upper=True, log=False)

    @prefers_float64
    def log_cdf(self, x: Any) -> Array:
        """log P(X ≤ x), also where the chance underflows."""
        return methods.tail(self, x, upper=False, log=True)

    @prefers_float64
    def log_survival(self, x: Any) -> Array:
        """log P(X > x), also where the chance underflows."""
        return methods.tail(self, x, upper=True, log=True)

    @prefers_float64
    def quantile(self, p: Any, *, upper: bool = False) -> Array:
        """The least x with cdf(x) ≥ p, or if `upper` with survival(x) ≤ p.

        0 and 1 give the ends of the support.
        """
        return methods.quantile(self, p, upper)

    @prefers_float64
    def entropy(self) -> Array:
        """The exact entropy, in nats.

        Raises:
            NotImplementedError: h varies and the family has no `expected_log_base`.
        """
        return evaluate(self, "_entropy")

    @computes_as_given
    def estimate_entropy(self, key: Array, *, num_samples: int = 100_000) -> Estimate:
        """The Monte Carlo mean of −log p(x) and its standard error, for when `entropy` is unknown.

        It is not meant to be differentiated: `jax.grad` of it raises.
        """
        require_key(key)
        num_samples = as_count("num_samples", num_samples, 2)
        counts, block = plan_blocks(num_samples, math.prod(self.batch_shape) * self.family._size)
        return evaluation.estimate_entropy(self, key, counts, block)

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws, shaped `shape` + batch + event. An invalid member gives NaN, or −1 as an int."""
        require_key(key)
        return evaluation.sample(in_float32(self), key, as_shape(shape))

    @prefers_float64
    def __getitem__(self, index: Any) -> Self:
        """The members at an index into the batch axes, as NumPy would take it."""
        index = as_index(index, self.batch_shape)
        ndim = len(self.batch_shape)
        return self._map(lambda leaf: leaf[index + (slice(None),) * (leaf.ndim - ndim)])

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError("One member has no batch axis to iterate over.")
        return (self[i] for i in range(self.batch_shape[0]))

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={brief(value)}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({shown})"

    # A class in the catalogue supplies `_constraints`, `_shared_family`, `_mean`, `_variance`,
    # `_sample`, and `_multiples` or else `_natural` and `_from_natural`. It overrides what follows
    # from A where that would lose digits. Hooks see arguments of one dtype and one batch shape.

    @classmethod
    def _shared_family(cls, *args: Any, **kwargs: Any) -> Any:
        """The family for points with these sizes, without its known parameters."""
        raise NotImplementedError(f"{cls.__name__} stands for no one family. Use `Family.fit`.")

    @classmethod
    @functools.cache
    def _sized_family(cls, *sizes: int) -> Any:
        """One object for each size, since `jit` knows its functions by their identity."""
        return cls._shared_family(*sizes)._replace(_member=cls, _recipe=sizes)

    @classmethod
    def _family_for(cls, x: Any, **known: Any) -> Any:
        """The family in which to fit the rows of x."""
        if set(known) != set(cls._known):
            needed = ", ".join(f"`{name}=`" for name in cls._known) or "no other keyword"
            given = ", ".join(f"`{name}`" for name in known) or "none"
            raise TypeError(f"Fitting {cls.__name__} takes {needed}, but was given {given}.")
        shape = as_numbers("x", x).shape if cls._event_ndim else ()
        if cls._event_ndim and len(shape) <= cls._event_ndim:
            raise ValueError(
                f"`x` must have shape (rows, ..., {'d, ' * (cls._event_ndim - 1)}d), with one "
                f"point in each row, but has shape {shape}."
            )
        family = cls._sized_family(*shape[len(shape) - cls._event_ndim :])
        return family._replace(_known=as_parameters(cls._constraints, known)) if known else family

    @classmethod
    def _family_to_fit(cls, x: Any, known: dict[str, Any]) -> Any:
        """For a fit that has all the rows at hand, and so may need fewer `known` parameters."""
        return cls._family_for(x, **known)

    @classmethod
    def _censored_fit(cls, family: Any) -> Callable[..., Any]:
        """A function like `censored.fit`."""
        return censored.fit

    def _own_family(self) -> Definition:
        family = self._sized_family(*self.event_shape)
        return family._replace(_known={name: getattr(self, name) for name in self._known})

    def _arguments(self) -> dict[str, Array]:
        """What the user gave, by name."""
        return {name: getattr(self, name) for name in self._constraints}

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        pairs = zip(cls._multiples.items(), jnp.unstack(eta, axis=-1), strict=True)
        return cls._unchecked(**family._known, **{name: v * (1 / c) for (name, c), v in pairs})

    def _natural(self) -> Array:
        return jnp.stack([c * getattr(self, name) for name, c in self._multiples.items()], axis=-1)

    def _mean(self) -> Array:
        self._require_scalar_for("mean")
        return numerical.mean(self)

    def _variance(self) -> Array:
        self._require_scalar_for("variance")
        return numerical.variance(self)

    def _std(self) -> Array:
        return jnp.sqrt(self._variance())

    def _likeliest(self) -> Array:
        self._require_scalar_for("mode")
        return numerical.mode(self)

    def _tails(self) -> Tails:
        return numerical.tails(self)

    def _density(self) -> Callable[[Array], Array]:
        """The log density of a scalar member, as a quadrature asks for it."""
        return (numerical.log_mass if self._is_discrete() else numerical.log_density)(self)

    def _chart(self) -> Chart | None:
        """For a scalar member that is truncated, if the density has a formula."""
        return None

    def _shifted(self, step: Array) -> Self:
        """The distribution of x + step, for a member that is `_centred_to_fit`."""
        return self._replace(loc=self._arguments()["loc"] + step)

    def _landmarks(self) -> Any:
        """Points that a quadrature should know of: ends, kinks and narrow peaks."""
        return []

    def _is_scalar(self) -> bool:
        return not self.event_shape

    def _is_discrete(self) -> bool:
        return self._discrete

    def _classified(self) -> Self:
        """The same member, for which `_is_discrete` can be asked under a trace."""
        return self

    def _require_scalar_for(self, what: str) -> None:
        if not self._is_scalar():
            raise NotImplementedError(
                f"There is no formula for the {what} of x, and quadrature is only for one number. "
                "A gives the moments of φ(x): use `family.mean_parameters(d.natural)` and "
                "`family.fisher(d.natural)`. Or draw a sample."
            )

    def _base_slopes(self) -> Any:
        """c, if log h = cᵀφ plus a constant, so that products stay in the family. Else None."""
        family, dtype = self._own_family(), self._dtype()
        log_base = family._functions.get("log_base")
        point = family._event_shape or (), np.dtype(int if family._indexed else dtype)
        return (
            0
            if log_base is None or (not family._known and ignores_argument(log_base, *point))
            else None
        )

    def _sample(self, key: Array, shape: Shape) -> Array:
        """`shape` includes the batch axes."""
        return self._draw("sampler", key, shape)

    def _draws_by_row(self) -> bool:
        """Whether more rows leave the draws of the first as they are, which allows padding."""
        return not self._user_defined

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        family, dtype = self._own_family(), self._dtype()
        if "statistic_sampler" in family._functions:
            phi = self._draw("statistic_sampler", key, shape)
            return phi.reshape(*shape, family._size).astype(dtype)
        x = self._sample(key, shape)
        x = x if family._indexed else x.astype(dtype)
        return family._over(lambda f, x: f._phi(x, dtype), (x, x.ndim - len(shape)))

    def _safe_point(self, x: Array) -> Any:
        """What stands in for a point outside the support, to keep NaN out of the gradient."""
        return 1

    def _log_prob(self, x: Array, supported: Array) -> Array:
        """Where x is not `supported` the value is ignored, but its gradient must be finite."""
        family, eta = self._own_family(), self._natural()
        phi, log_h = family._terms(x, eta.dtype, x.ndim - supported.ndim)
        inner = jnp.sum(eta * jnp.where(supported[..., None], phi, 0), axis=-1)
        return inner - family._over(lambda f, eta: f._a(eta), (eta, 1)) + log_h

    def _entropy(self) -> Array:
        def one(family: Definition, eta: Array) -> Array:
            value, mu = jax.value_and_grad(family._a)(eta)
            return value - jnp.sum(eta * mu) - _expected_log_base(family, eta)

        return self._own_family()._over(one, (self._natural(), 1))

    def _kl(self, other: Self) -> Array:
        etas = (self._natural(), 1), (other._natural(), 1)
        return self._own_family()._over(lambda f, p, q: bregman(f._a, q, p), *etas)

    @classmethod
    def _solve_fisher(cls, family: Any, eta: Array, vector: Array) -> Array:
        """F(η)⁻¹ vector, over batch axes: how η moves when the mean of φ moves by `vector`."""
        solve = jnp.vectorize(solve_definite, signature="(k,k),(k)->(k)")
        return solve(family.fisher(eta).astype(eta.dtype), vector)

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        """The member at weight · η + (1 − weight) · η of `other`, and where that leaves the domain.

        There any member stands in. One that exists, but is beyond the dtype, is NaN.
        """
        family, ours, theirs = self._own_family(), self._natural(), other._natural()
        eta = mix(weight[..., None], ours, theirs)
        *ends, inside = (family._over(Definition._in_domain, (v, 1)) for v in (ours, theirs, eta))
        # The domain is convex, so only a weight above 1 can leave it.
        held = (ends[0] | ends[1]) & jnp.all(jnp.isfinite(eta), axis=-1)
        outside = ~inside & (weight > 1) & held & self._exact_domain
        member = self._from_natural(family, jnp.where(outside[..., None], ours, eta))
        valid = (inside | outside) & member._valid()
        return member._map(lambda leaf: spoil_unless(valid, leaf)), outside

    def _perturbed(self) -> Self:
        """This member with each argument that is not known moved by a few roundings."""
        numbers = itertools.count()
        moved = self._map(
            lambda leaf: leaf * (1 - roundings(leaf, self.batch_shape, next(numbers)))
        )
        return moved._replace(**{name: getattr(self, name) for name in self._known})

    def _kept_form(self) -> str | None:
        """The argument by which this member is stored, if `_from_natural` may choose another.

        That is part of the tree's structure, which the carry of a loop has to keep.
        """
        return None

    def _in_form(self, form: str) -> Self:
        return self

    def _generalised(self) -> "Distribution | None":
        """The same distribution in the next wider family, if there is one."""
        return None

    def _independent_parts(self) -> tuple["Distribution", ...]:
        """Independent parts, over which divergences add."""
        return (self,)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        """A tuple of blocks from `_moments`, for weights that sum to one."""
        if cls._block is not None:
            return (cls._block(weights, x),)
        ndim = family._event_ndim(x.shape[1:])
        phi = family._over(lambda f, x: f._phi(x, weights.dtype), (x, ndim))
        return Mean.of(weights, phi), Mean.of(weights, abs(phi))

    @classmethod
    def _tally(cls, family: Definition, x: Array, weights: Array) -> Tally | None:
        """The rows as counts, for a class whose conjugate prior is on chances or a rate."""
        return None

    @classmethod
    def _evidence_blocks(cls, family: Definition, x: Array, weights: Array) -> Any:
        """The means of φ and log h, and any tally. One pass will do: η·φ − A rounds as much."""
        terms = family._terms(x, weights.dtype, family._event_ndim(x.shape[1:]))
        phi, log_h = (Mean.plain(average(weights, term)) for term in terms)
        if (tally := cls._tally(family, x, weights)) is None:
            return phi, log_h
        if family._known:  # h counts the orders of the trials, which the tally has already paid for
            log_h = Mean.plain(tally.best - Tally.of_sequence(tally.counts).best)
        return phi, log_h, tally

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        """The member and a status. `varies` says whether the rows hold more than one value."""
        mu, size = (block.value for block in blocks)
        rounding = jnp.finfo(mu.dtype).eps * size
        eta, status = family._over(lambda f, *a: f._invert(*a), (mu, 1), (rounding, 1))
        return cls._from_natural(family, eta), status

    def _unit_errors(self) -> dict[str, Array]:
        """The fitted arguments' standard errors for one observation, by the delta method."""

        def one(family: Definition, eta: Array) -> dict[str, Array]:
            def arguments(eta: Array) -> dict[str, Array]:
                given = self._from_natural(family, eta)._arguments()
                return {name: value for name, value in given.items() if name not in self._known}

            return delta_errors(arguments, eta, *covariance_factor(family._a, eta))

        return self._own_family()._over(one, (self._natural(), 1))

    def _check_cast(self, name: str, points: Any, dtype: np.dtype) -> Any:
        """Refuse to cast the user's points to `dtype` if that loses what this member resolves.

        The result is that of `require_resolved`.
        """
        if self._user_defined or "support" in self._own_family()._functions:
            require_clear_of(name, points, dtype, 0)

    def _after_float64(self) -> Self:
        if self._user_defined:  # which only a cast that would show takes to float64
            return self._replace(_unheld=True)
        if hasattr(self, "_constraints"):
            resolution.require_range(self._constraints, self._exact_arguments())
        return self

    def _is_held(self) -> bool:
        if not hasattr(self, "_constraints"):
            return True
        return resolution.is_held(self._constraints, self._exact_arguments(), self._spreads)

    def _exact_arguments(self) -> dict[str, np.ndarray]:
        with jax.enable_x64(True):
            return {name: np.asarray(value) for name, value in self._arguments().items()}

    @classmethod
    def _spreads(cls, **arguments: np.ndarray) -> dict[str, Any]:
        """By argument, a change that moves a member by about its own spread.

        It is for those that `resolution.usual_spreads` would misjudge. Unless one is a matrix, the
        arguments may be NumPy arrays or tracers.
        """
        return {}

    def _by_name(self, x: Any) -> Any:
        if self._event_ndim == 2:
            common_labels(("the member", self._labels), ("x.index", rows_of(x)))
        return by_name("x", x, self._labels)

    def _named(self, labels: Labels) -> Self:
        return self if labels is None else self._replace(_labels=labels)

    def _read(self, arguments: dict[str, Any]) -> dict[str, Array]:
        """The checked arguments, whose labels this member keeps; for constructors."""
        if labels := point_labels(self._constraints, arguments, self._event_ndim):
            self._set(_labels=labels)
        return as_parameters(self._constraints, arguments)

    def _assign(self, **arguments: Any) -> None:
        arrays = self._read(arguments)
        if all(constraint.ndim < 2 for constraint in self._constraints.values()):
            arrays = resolution.checked_casts(arguments, arrays, self._spreads)
        self._set(**arrays)

    def _valid(self) -> Array:
        valid = jnp.ones(self.batch_shape, bool)
        for name, value in self._arguments().items():
            holds = self._constraints[name].holds(value)
            if holds.ndim > valid.ndim:
                holds = across(jnp.logical_and, holds)
            valid &= jnp.all(holds, axis=range(valid.ndim, holds.ndim))
        return valid

    def _dtype(self, *values: Any) -> np.dtype:
        return float_dtype(*values, *jax.tree.leaves(self))

    def _cast(self, dtype: np.dtype) -> Self:
        return self._map(lambda leaf: jnp.asarray(leaf, dtype))

    def _map(self, fn: Callable[[Array], Array]) -> Self:
        """Apply `fn` to the leaves that have batch axes."""
        return jax.tree.map(fn, self)

    def _attach(self, family: Definition | None) -> Self:
        """Set a user's family, which is taken off in jitted cores: returning it would copy it."""
        return self

    def _draw(self, name: str, key: Array, shape: Shape) -> Array:
        family = self._own_family()
        if name not in family._functions:
            raise NotImplementedError("This family cannot draw. Build it with `sampler=`.")
        # A user's rejection loop might never end on an η outside the domain.
        eta = self._natural()
        eta = jnp.where(self._valid()[..., None], eta, family._start(eta.dtype))
        keys = jax.random.split(key, shape)
        x = family._over(lambda f, *a: f._call(name, *a), (keys, keys.ndim - len(shape)), (eta, 1))
        return x.astype(eta.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


def require_member(name: str, member: Any) -> None:
    if not isinstance(member, Distribution):
        raise TypeError(
            f"`{name}` must be a member of a family, such as Normal(0.0, 1.0) or "
            f"family.from_natural(eta), but it is {type(member).__name__}."
        )


def roundings(leaf: Array, batch: Shape, number: int) -> np.ndarray:
    """A few eps for each entry of one member's leaf. They differ, as equal ones might cancel."""
    shape = leaf.shape[len(batch) :]
    counts = np.array([4, 1, 6, 2, 5])[(number + np.arange(math.prod(shape))) % 5]
    return (counts * np.finfo(leaf.dtype).eps).astype(leaf.dtype).reshape(shape)


def _collapsed(value: Array) -> Array:
    """One number for an array that repeats it."""
    if is_traced(value) or value.ndim == 0 or np.ptp(np.asarray(value)) != 0:
        return value
    with jax.ensure_compile_time_eval():
        return value[(0,) * value.ndim]


def _expected_log_base(family: Definition, eta: Array) -> Array:
    if "expected_log_base" in family._functions:
        return family._call("expected_log_base", eta).reshape(()).astype(eta.dtype)
    point = jnp.zeros(family._event_shape or (), int if family._indexed else eta.dtype)
    log_base = family._functions.get("log_base")
    if log_base is None or ignores_argument(log_base, point.shape, point.dtype):
        return family._log_h(point, eta.dtype)
    raise NotImplementedError(
        "The entropy needs E[log h(x)], which does not follow from A when h varies. Build the "
        "family with `expected_log_base=`, or call `estimate_entropy(key)`."
    )
