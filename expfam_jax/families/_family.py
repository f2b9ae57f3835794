"""A family as users see it: methods that check their arguments, and take any batch axes."""

import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import (
    as_counts,
    as_numbers,
    as_weights,
    is_traced,
    require,
    require_finite,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import Status, nan_unless
from expfam_jax._core.labels import columns_by_name, columns_of, require_same_rows
from expfam_jax._core.meshes import on_any_mesh
from expfam_jax._core.names import stored_as
from expfam_jax._core.padding import PASSES, padded, size_for, with_weights
from expfam_jax._core.pytree import brief
from expfam_jax._core.rounding import keeps_float64, prefers_float64
from expfam_jax.families._base import Definition, spoil_unless
from expfam_jax.families._base.introspection import Function, accepts
from expfam_jax.families._base.parameters import has_no_precision, stored
from expfam_jax.families._base.rows import over_rows
from expfam_jax.families._base.support import counted_range
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._fitting import (
    FitResult,
    Summary,
    blockwise,
    finish,
    require_rows,
    require_supported,
)
from expfam_jax.families._fitting.inverse import found, require_solved, solve_for_natural
from expfam_jax.families._fitting.summary import _solve, fit, summarize
from expfam_jax.families._scalar import censored, methods, numerical


class Family(Definition):
    """The densities h(x) exp(ηᵀφ(x) − A(η)), for natural parameters η with k entries.

    The functions that define it take one point and must be traceable. The methods take any batch
    axes before the last. Arrays bound with `jax.tree_util.Partial` are leaves of the family: they
    can be traced, and are not compiled in. If anything else that a function reads changes, build
    the family again.

    An η outside the domain raises ValueError, or gives NaN under a transform.

    Args:
        log_partition: A(η), a scalar.
        statistic: φ(x), with k entries. Integer points reach it as floats, unless it can only be
            traced with integers, as when they are indices.
        init: Any η in the domain. The inverse map starts there.
        log_base: log h(x); zero by default.
        sampler: `sampler(key, eta)` draws one x.
        support: Whether x can occur. By default, wherever φ and log h are finite.
        domain: Whether η is allowed. By default, wherever A is finite.
        expected_log_base: E[log h(x)] as a function of η, for the entropy where h varies.
        statistic_sampler: `statistic_sampler(key, eta)` draws one φ(x), for `check_moments` where
            x itself underflows.
        inverse: A closed form for η given the mean of φ, in place of the solver.
        event_shape: The shape of one x. Only needed if `statistic` and `sampler` leave it open.
        discrete: Whether x is one whole number, for `cdf` and the like. It is found out from A,
            unless the family's arrays are traced.
    """

    _form: ClassVar[str | None] = None
    """The `_kept_form` of the member that gave this family. It is no field."""
    _fits_known: ClassVar[bool] = False
    """Whether its known parameters are only placeholders, which a fit replaces."""

    def __init__(
        self,
        *,
        log_partition: Function,
        statistic: Function,
        init: Any,
        log_base: Function | None = None,
        sampler: Function | None = None,
        support: Function | None = None,
        domain: Function | None = None,
        expected_log_base: Function | None = None,
        statistic_sampler: Function | None = None,
        inverse: Function | None = None,
        event_shape: Shape | None = None,
        discrete: bool | None = None,
    ) -> None:
        init = as_numbers("init", init)
        if init.ndim > 1 or init.size == 0:
            raise ValueError(f"`init` must be one flat vector η, but has shape {init.shape}.")
        require_finite("init", init)
        self._store(
            NaturalMember,
            init,
            None if event_shape is None else tuple(event_shape),
            log_partition=log_partition,
            statistic=statistic,
            log_base=log_base,
            sampler=sampler,
            support=support,
            domain=domain,
            expected_log_base=expected_log_base,
            statistic_sampler=statistic_sampler,
            inverse=inverse,
        )
        self._trace_functions()
        require("init", _start_is_inside(self), "lie in the domain, where A is finite")
        self._set(_counted=counted_range(self), _discrete=discrete)

    @prefers_float64
    def log_partition(self, eta: Any) -> Array:
        """A(η), of shape (...)."""
        return self._derivative(eta, 0)

    @prefers_float64
    def mean_parameters(self, eta: Any) -> Array:
        """E[φ(x)], which is `jax.grad` of A, of shape (..., k)."""
        return self._derivative(eta, 1)

    @prefers_float64
    def fisher(self, eta: Any) -> Array:
        """Cov[φ(x)], which is `jax.hessian` of A, of shape (..., k, k)."""
        return self._derivative(eta, 2)

    @prefers_float64
    def statistic(self, x: Any) -> Array:
        """φ(x), of shape (..., k). Outside the support: ValueError, or NaN under a transform."""
        dtype = self._dtype(x)
        x = self._as_points(x, dtype)
        value, supported = self._at_points(_statistic, x, dtype)
        require_supported(x, supported)
        return value

    @prefers_float64
    def log_base(self, x: Any) -> Array:
        """log h(x), and −inf outside the support."""
        dtype = self._dtype(x)
        return self._at_points(_log_base, self._as_points(x, dtype), dtype)

    @prefers_float64
    def from_natural(self, eta: Any) -> Distribution:
        """The member, or batch of members, with natural parameters η."""
        array = self._as_vectors("eta", eta)
        weak = has_no_precision(eta, *self._arrays())
        member, inside = self._by_rows(
            partial(_from_natural, self), stored(array, array.shape, weak=weak), 1
        )
        _require_inside(self, array, inside)
        member = member._attach(self)
        return member._in_form(self._form) if self._form and is_traced(array) else member

    @prefers_float64
    def natural_parameters(self, mu: Any) -> Array:
        """The η whose mean parameters are μ; differentiable. Failure is NaN under a transform.

        Raises:
            InfeasibleError: μ is outside the family's means, or within rounding of their boundary.
            ConvergenceError: The solver stopped without finding η.
        """
        mu = self._as_vectors("mu", mu)
        eta, status = self._by_rows(partial(_natural_parameters, self), mu, 1, costly=True)
        reason = "They lie outside the family's means, or within rounding of their boundary."
        require_solved(self, eta.dtype, status, "No member has the mean parameters `mu{}`", reason)
        return eta

    @on_any_mesh
    @prefers_float64
    def fit(
        self,
        x: Any,
        weights: Any = None,
        *,
        left_censored: Any = None,
        right_censored: Any = None,
        progress: bool = False,
    ) -> Distribution:
        """The maximum-likelihood member; differentiable. Failure is NaN under a transform.

        Args:
            x: Observations along the first axis, then batch axes, then those of one point.
            weights: One non-negative number per observation; only their ratios matter.
            left_censored: True for each row whose value is known only to be at most its x.
            right_censored: True for each row whose value is known only to be above its x.
            progress: Report on stderr. Large NumPy arrays and memory maps are read in blocks.

        Raises:
            ValueError: The data are empty, not finite or outside the support.
            InfeasibleError: The likelihood has no maximum, as when all values are equal.
            ConvergenceError: The solver stopped without finding one.
        """
        masks = {"left_censored": left_censored, "right_censored": right_censored}
        require_same_rows(x=x, weights=weights, **masks)
        if self._has_summary(masks):
            return finish(self, *self._fit(x, weights, progress))._named(columns_of(x))
        found = self._fit_rows(x, weights, masks, progress, errors=False)
        claim = "The likelihood of `x{}` has no maximum"
        reason = censored.why_no_maximum(masks, self._fits_known)
        require_solved(self, found.member._dtype(), found.status, claim, reason, rows=True)
        return found.member

    def _has_summary(self, masks: dict[str, Any]) -> bool:
        """Whether sufficient statistics determine the fit."""
        return not self._fits_known and all(mask is None for mask in masks.values())

    def _fit_rows(
        self, x: Any, weights: Any, masks: dict[str, Any], progress: bool, *, errors: bool
    ) -> FitResult[Distribution]:
        """From the fit that takes every row as exact. Only `errors` need the weights' scale."""
        start, verdict = self._fit(x, weights, progress)
        start, labels = methods.require_scalar(start._attach(self)), columns_of(x)
        masks = {name: columns_by_name(name, mask, labels) for name, mask in masks.items()}
        dtype, read = self._dtype(x, weights), as_counts if errors else as_weights
        x = self._as_rows(x, dtype)
        weights = read("weights", np.ones(len(x)) if weights is None else weights, dtype, len(x))
        sides, size = (
            censored.read_sides(x.shape, **masks),
            size_for(x, start, weights, masks, width=PASSES),
        )
        rows = padded(x, size), padded(sides, size), padded(weights, size, 0)
        if start._is_discrete() and (is_traced(verdict) or np.any(np.asarray(verdict))):
            start = censored.next_counts(self, start, verdict, *rows)._attach(start._own_family())
        found = start._censored_fit(self)(start, verdict, *rows, errors=errors)
        return found._replace(member=found.member._attach(self)._named(labels))

    def _fit(self, x: Any, weights: Any, progress: bool) -> tuple[Distribution, Array]:
        if blockwise.applies(self, x, weights, progress):
            return _solve(blockwise.summarize(self, x, weights, progress, relative=True))
        dtype = self._dtype(x, weights)
        x = self._as_rows(x, dtype, to_pad=True)
        if weights is not None:
            weights = as_weights("weights", weights, dtype, len(x))
        member, status, supported = fit(self, *with_weights(x, weights, self), dtype)
        require_rows(x, supported)
        return member, status

    @on_any_mesh
    @prefers_float64
    def fit_with_errors(
        self, x: Any, weights: Any = None, *, left_censored: Any = None, right_censored: Any = None
    ) -> FitResult[Distribution]:
        """As `fit`, with standard errors, and with a status in place of an exception.

        The errors come from the observed information, which without censoring is the Fisher
        matrix. They take each weight as a number of observations. Bad data still raise ValueError.
        """
        masks = {"left_censored": left_censored, "right_censored": right_censored}
        if self._has_summary(masks):
            return self._summary(x, weights, False, evidence=False).fit_with_errors()
        require_same_rows(x=x, weights=weights, **masks)
        return self._fit_rows(x, weights, masks, False, errors=True)

    @on_any_mesh
    @keeps_float64
    def summarize(
        self, x: Any, weights: Any = None, *, progress: bool = False
    ) -> Summary[Distribution]:
        """The sufficient statistics of one chunk of rows, to `merge` with others and then `fit`.

        The arguments are those of `fit`. The weights of all chunks must be on one scale.
        """
        return self._summary(x, weights, progress, evidence=True)

    def _summary(self, x: Any, weights: Any, progress: bool, *, evidence: bool) -> Summary:
        require_same_rows(x=x, weights=weights)
        return self._unnamed_summary(x, weights, progress, evidence)._replace(_labels=columns_of(x))

    def _unnamed_summary(self, x: Any, weights: Any, progress: bool, evidence: bool) -> Summary:
        if blockwise.applies(self, x, weights, progress):
            return blockwise.summarize(self, x, weights, progress, evidence=evidence)
        dtype = self._dtype(x, weights)
        x = self._as_rows(x, dtype, to_pad=True)
        if weights is not None:
            weights = as_counts("weights", weights, dtype, len(x))
        summary, supported = summarize(self, *with_weights(x, weights, self), dtype, evidence)
        require_rows(x, supported)
        return summary._counting(len(x) if weights is None else weights)._replace(family=self)

    @property
    def _user_defined(self) -> bool:
        return self._member._user_defined

    def __reduce__(self) -> Any:
        if self._recipe is None:
            return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]
        return _rebuild, (self._member, self._recipe, self._known)

    def __repr__(self) -> str:
        name = "" if self._member._user_defined else f"{self._member.__name__}, "
        known = "".join(f", {key}={brief(value)}" for key, value in self._known.items())
        return f"Family({name}k={self._size}{known})"

    @classmethod
    def _of(
        cls,
        member: type | None = None,
        *,
        init: Any,
        event_shape: Shape = (),
        **functions: Function,
    ) -> Self:
        """One of ours, which needs no tracing. In the catalogue `_sized_family` sets `member`."""
        family = cls._unchecked()
        family._store(member or NaturalMember, np.asarray(init), event_shape, **functions)
        return family

    def _at_points(self, core: Callable[..., Any], x: Array, dtype: np.dtype) -> Any:
        return self._by_rows(lambda x: core(self, x, dtype), x, self._event_ndim(x.shape))

    def _by_rows(
        self, core: Callable[[Array], Any], values: Array, ndim: int, costly: bool = False
    ) -> Any:
        """Padded, unless known parameters have batch axes of their own."""
        if any(value.ndim for value in self._known.values()):
            return core(values)
        return over_rows(core, (values, ndim), costly=costly)

    def _derivative(self, eta: Any, order: int) -> Array:
        eta = self._as_vectors("eta", eta)
        if order == 2:
            self._require_room(eta.shape[:-1])
        value, inside = self._by_rows(lambda eta: _derivative(self, eta, order), eta, 1)
        _require_inside(self, eta, inside)
        return value

    def _solve_fisher(self, eta: Array, vector: Array) -> Array:
        return self._member._solve_fisher(self, eta, vector).astype(eta.dtype)

    def _invert(self, mu: Array, rounding: Array) -> tuple[Array, Array]:
        if "inverse" not in self._functions:
            self._require_room()
            return solve_for_natural(self, mu, rounding)
        eta = self._call("inverse", mu).reshape(self._size).astype(mu.dtype)
        return eta, found(self._in_domain(eta))


class NaturalMember(Distribution):
    """A member of a user's family, known by its natural parameters."""

    _family: Family
    _eta: Array
    _user_defined: ClassVar = True
    _numerical: ClassVar = True

    @property
    def batch_shape(self) -> Shape:
        return self._eta.shape[:-1]

    @property
    def event_shape(self) -> Shape:
        if self._family._event_shape is None:
            raise ValueError("The shape of a point is not known. Give the family `event_shape=`.")
        return self._family._event_shape

    def __repr__(self) -> str:
        return f"Distribution({self._family!r}, natural={self._eta})"

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        return cls._unchecked(_family=family, _eta=eta)

    def _own_family(self) -> Family:
        return self._family

    def _is_scalar(self) -> bool:
        family = self._family
        if family._event_shape is not None:
            return not family._event_shape
        return accepts(family._functions["statistic"], family._size, (), self._dtype())

    def _is_discrete(self) -> bool:
        return bool(self._family._discrete)

    def _support_ends(self) -> np.ndarray:
        """Of a scalar member whose family is not traced, though its η may be."""
        with jax.core.eval_context():
            start = self._replace(_eta=self._family._start(self._family._dtype()))
            return np.asarray(start.quantile(np.array([0, 1])))

    def _classified(self) -> Self:
        family = self._family
        if not self._is_scalar():
            return self
        discrete = numerical.is_discrete(family) if family._discrete is None else family._discrete
        return self._attach(family._replace(_discrete=discrete, _event_shape=()))

    def _arguments(self) -> dict[str, Array]:
        return {"natural": self._eta}

    def _natural(self) -> Array:
        return self._eta

    def _valid(self) -> Array:
        return self._family._over(lambda f, eta: f._in_domain(eta), (self._eta, 1))

    def _dtype(self, *values: Any) -> np.dtype:
        return self._family._dtype(self._eta, *values)

    def _map(self, fn: Callable[[Array], Array]) -> Self:
        return self._replace(_eta=fn(self._eta))

    def _attach(self, family: Definition | None) -> Self:
        return self._replace(_family=family)


def as_family(name: str, part: Any) -> Family:
    """The family that a class of the catalogue stands for, where that needs no data."""
    if isinstance(part, Family):
        return part
    if not (isinstance(part, type) and issubclass(part, Distribution)):
        raise TypeError(f"`{name}` must be a class of the catalogue or a Family, not {part!r}.")
    if not part._known and not part._event_ndim:
        try:
            return part._sized_family()
        except TypeError:
            pass
    raise TypeError(
        f"`{name}` is {part.__name__}, which has a size or a known parameter. Pass the family "
        f"of any such member: {part.__name__}(...).family."
    )


@stored_as("rebuild")
def _rebuild(member: type[Distribution], sizes: Shape, known: dict[str, Array]) -> Family:
    return member._sized_family(*sizes)._replace(_known=known)


@compiled
def _start_is_inside(family: Family) -> Array:
    eta = family._start(family._dtype())
    return family._in_domain(eta) & jnp.isfinite(family._a(eta))


@compiled(static_argnums=2)
def _derivative(family: Family, eta: Array, order: int) -> tuple[Array, Array]:
    fn = (Family._a, jax.grad(Family._a, 1), jax.hessian(Family._a, 1))[order]
    inside = family._over(Family._in_domain, (eta, 1))
    return spoil_unless(inside, family._over(fn, (eta, 1))), inside


@compiled(static_argnums=2)
def _statistic(family: Family, x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    def one(family: Family, x: Array) -> tuple[Array, Array]:
        supported = family._in_support(x, dtype)
        return nan_unless(supported, family._phi(x, dtype)), supported

    return family._over(one, (x, family._event_ndim(x.shape)))


@compiled(static_argnums=2)
def _log_base(family: Family, x: Array, dtype: np.dtype) -> Array:
    def one(family: Family, x: Array) -> Array:
        value = jnp.where(family._in_support(x, dtype), family._log_h(x, dtype), -jnp.inf)
        return nan_unless(jnp.all(x == x), value)

    return family._over(one, (x, family._event_ndim(x.shape)))


@compiled
def _from_natural(family: Family, eta: Array) -> tuple[Distribution, Array]:
    inside = family._over(Family._in_domain, (eta, 1))
    if family._known:
        eta = jnp.broadcast_to(eta, (*inside.shape, family._size))
    member = family._member._from_natural(family._spread(inside.shape, eta.dtype), eta)
    inside &= member._valid()
    return member._map(lambda leaf: spoil_unless(inside, leaf))._attach(None), inside


@compiled
def _natural_parameters(family: Family, mu: Array) -> tuple[Array, Array]:
    eta, status = family._over(Family._invert, (mu, 1), (jnp.finfo(mu.dtype).eps * abs(mu), 1))
    return spoil_unless(status == Status.OK, eta), status


def _require_inside(family: Family, eta: Array, inside: Array) -> None:
    shown = eta if eta.shape[:-1] == inside.shape else None
    require("eta", inside, "lie in the family's domain", shown, family._member._domain_cure)
