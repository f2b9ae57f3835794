"""A member cut to an interval: the same φ and h there, and A plus the logarithm of the mass."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import as_float, is_traced, readable, require
from expfam_jax._core.casts import VISIBLE, as_read, narrowed_by, require_resolved, spoil_if
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.names import stored_as
from expfam_jax._core.pytree import Pytree, brief, static
from expfam_jax._core.rounding import keeps_float64
from expfam_jax._special import log1p, samplers
from expfam_jax.families._base import Definition, broadcast_batches, spoil_unless
from expfam_jax.families._base.batching import broadcast_member
from expfam_jax.families._base.evaluation import evaluate
from expfam_jax.families._base.parameters import has_no_precision, stored
from expfam_jax.families._catalogue.exponential import Exponential
from expfam_jax.families._catalogue.negative_binomial import Geometric
from expfam_jax.families._catalogue.normal import LogNormal, Normal
from expfam_jax.families._custom.table import TableMember
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._family import Family
from expfam_jax.families._fitting import Deviation, found
from expfam_jax.families._scalar import cut_moments, methods, numerical
from expfam_jax.families._scalar.charts import Chart, clipped
from expfam_jax.families._scalar.cut import cut, ends_of
from expfam_jax.families._scalar.tails import Tails


@keeps_float64
def truncate(d: Distribution, lower: Any = None, upper: Any = None) -> "Truncated":
    """The distribution of x given that lower ≤ x ≤ upper, for a member of one number.

    The bounds broadcast against its batch. To fit truncated data, call the result's `family.fit`.

    Raises:
        ValueError: The interval has no mass.
    """
    require_member("d", d)
    if type(d) is TableMember:
        raise TypeError("To truncate a member of `on_points`, build its family on fewer points.")
    d = methods.require_scalar(d)
    given = {
        "lower": -np.inf if lower is None else lower,
        "upper": np.inf if upper is None else upper,
    }
    given = {name: d._by_name(value) for name, value in given.items()}
    dtype, weak = d._dtype(*given.values()), has_no_precision(*given.values())
    bounds = {name: as_float(name, value, dtype, advice=None) for name, value in given.items()}
    for name, bound in bounds.items():
        if not is_traced(bound):
            require(name, ~np.isnan(bound), "not be NaN", bound, "Pass None for no bound.")
    batch = broadcast_batches(d=d.batch_shape, **{name: b.shape for name, b in bounds.items()})
    low, high = (stored(bound, batch, weak=weak) for bound in bounds.values())
    ends = tuple(not is_traced(v) and bool(np.isinf(v).all()) for v in given.values())
    if isinstance(d, Truncated):
        ends = ends[0] and d._open[0], ends[1] and d._open[1]
        low, high, d = jnp.maximum(low, d.lower), jnp.minimum(high, d.upper), d.base
    member = Truncated._unchecked(
        base=broadcast_member(d, batch), lower=low, upper=high, _open=ends, _labels=d._labels
    )
    member = member._with_checked_bounds(given, dtype)
    if not is_traced(member) and not is_traced(mass := evaluate(member, "_room")):
        require("lower", readable(low) <= readable(high), "be at most `upper`", low)
        methods.resolved(d, mass)
        require("lower", readable(mass) > -np.inf, "leave some mass between it and `upper`", low)
    return member


class Truncated(Distribution):
    """What `truncate` returns. Its mean, variance, mode and entropy come from quadrature.

    Attributes:
        base: The member before it was cut.
        lower: The least x, or −inf.
        upper: The greatest x, or inf.
    """

    base: Distribution
    lower: Array
    upper: Array
    _open: tuple[bool, bool] = static(default=(False, False))
    """Which of the bounds were left out."""
    _known: ClassVar = ("lower", "upper")
    _numerical: ClassVar = True
    _never_redundant: ClassVar = True
    _exact_domain: ClassVar = False
    _domain_cure: ClassVar = (
        "A truncated family has only the members that exist without the bounds."
    )

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def family(self) -> Any:
        """The member's `Family`, which keeps its bounds."""
        family = super().family
        if is_traced(family) or not isinstance(self._stored()["lower"], np.ndarray):
            return family
        # With x64 off, a float32 start would ask for a fit in float32.
        start = np.asarray(family._traced_init, self._stored()["lower"].dtype)
        return family._replace(_traced_init=start)

    @classmethod
    def _family_for(cls, x: Any, **known: Any) -> Family:
        raise TypeError(
            "To fit truncated data, call `truncate(guess, lower, upper).family.fit(x)`."
        )

    def _own_family(self) -> Family:
        inner = self.base._own_family()
        bare = inner._replace(_known={})
        functions: dict[str, Any] = {
            "log_partition": _a,
            "statistic": _phi,
            "support": _support,
            "domain": _domain,
        }
        functions |= {"log_base": _log_h} if "log_base" in inner._functions else {}
        # The member is a better start for a fit than the family's own, which may be far outside.
        start = _first_natural(self.base)
        functions = {name: Partial(fn, bare) for name, fn in functions.items()}
        family = Family._of(Truncated, init=[0.0], **functions)
        known = inner._known | {"lower": self.lower, "upper": self.upper}
        return family._replace(
            _known=known,
            _data=(bare, _Open(self._open)),
            _size=inner._size,
            _init=None,
            _traced_init=start,
        )

    @classmethod
    def _from_natural(cls, family: Definition, eta: Array) -> Self:
        known = {n: jnp.broadcast_to(v, eta.shape[:-1]) for n, v in family._known.items()}
        return cls._unchecked(**_parts(family._data[0], eta, **known), _open=family._data[1].ends)

    def _arguments(self) -> dict[str, Array]:
        return self.base._arguments() | {"lower": self.lower, "upper": self.upper}

    def __repr__(self) -> str:
        return f"truncate({self.base!r}, lower={brief(self.lower)}, upper={brief(self.upper)})"

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        bare = family._data[0]
        if bare._member in (Normal, LogNormal):
            return bare._member._summarize(bare, x, weights)
        return super()._summarize(family, x, weights)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        """Where the family allows it, x is measured from the data, as an offset would swamp φ."""
        (bare, ends), lower, upper = family._data, family._known["lower"], family._known["upper"]
        if isinstance(blocks[0], Deviation):
            mean, unit = blocks[0].mean, jnp.where(varies, blocks[0].scale, 1)
            start = _standard(bare._member, lower, upper, lambda x: mean.offset(x) / unit)
            standard, mu = start._own_family(), np.array([0, 1], unit.dtype)
            eta, status = _invert(standard, mu, np.ones_like(mu))
            fit = Normal._from_natural(standard, eta)
            base = bare._member._unchecked(loc=mean.value + unit * fit.loc, scale=unit * fit.scale)
            member = cls._unchecked(base=base, lower=lower, upper=upper, _open=ends.ends)
            return member, jnp.where(varies, status, found(varies))
        solved, (mu, size) = family, (block.value for block in blocks)
        if bare._member in (Exponential, Geometric):  # which have no memory
            origin = jnp.maximum(jnp.ceil(lower) if bare._member._discrete else lower, 0)
            solved = family._replace(_known={"lower": lower - origin, "upper": upper - origin})
            mu = size = -blocks[0].offset(origin[..., None])
        eta, status = _invert(solved, mu, size)
        return cls._from_natural(family, eta), status

    def _unit_errors(self) -> dict[str, Array]:
        base = self.base
        if not isinstance(base, Normal | LogNormal):
            return {n: v for n, v in super()._unit_errors().items() if n not in base._known}
        own = _standard(type(base), self.lower, self.upper, lambda x: (x - base.loc) / base.scale)
        own = own._shifted(-jax.lax.stop_gradient(clipped(0, own.lower, own.upper)))
        return {n: base.scale * v for n, v in Distribution._unit_errors(own).items()}

    def _map(self, fn: Any) -> Self:
        return self._replace(base=self.base._map(fn), lower=fn(self.lower), upper=fn(self.upper))

    def _attach(self, family: Definition | None) -> Self:
        return self._replace(base=self.base._attach(family and family._data[0]))

    def _perturbed(self) -> Self:
        return self._replace(base=self.base._perturbed())

    def _valid(self) -> Array:
        return self.base._valid() & (self.lower <= self.upper)

    def _natural(self) -> Array:
        return self.base._natural()

    def _is_discrete(self) -> bool:
        return self.base._is_discrete()

    def _landmarks(self) -> Any:
        return jnp.append(
            jnp.stack([self.lower, self.upper]),
            jnp.asarray(self.base._landmarks(), self.lower.dtype),
        )

    def _base_slopes(self) -> Any:
        return self.base._base_slopes()

    def _safe_point(self, x: Array) -> Any:
        return self.base._safe_point(x)

    def _check_cast(self, name: str, points: Any, dtype: np.dtype) -> Any:
        moved, exact = self.base._check_cast(name, points, dtype), narrowed_by(name, points, dtype)
        if exact is None or np.array_equal(as_read(exact), exact):
            return moved
        unit = self._resolution(as_read(exact))
        own = require_resolved(name, points, dtype, "the spread within the bounds", unit)
        return own if moved is None else moved if own is None else moved | own

    def _is_held(self) -> bool:
        if np.shape(self.lower) != self.batch_shape:  # a tree map may have put anything there
            return True
        bounds = np.stack([self.lower, self.upper])
        with np.errstate(invalid="ignore"):
            moves = abs(as_read(bounds) - bounds)
            if not (moves > 0).any():
                return True
            return not (moves > VISIBLE * self._bound_unit(bounds)).any()

    def _with_checked_bounds(self, given: dict[str, Any], dtype: np.dtype) -> Self:
        """Refuse a cast of the bounds that would show, or give NaN if that depends on a tracer."""
        checked = {}
        for name, value in given.items():
            exact = narrowed_by(name, value, dtype)
            if exact is not None and not np.array_equal(as_read(exact), exact):
                unit = self._bound_unit(exact)
                moved = require_resolved(name, value, dtype, "the spread within the bounds", unit)
                checked[name] = spoil_if(moved, getattr(self, name))
        return self._replace(**checked)

    def _bound_unit(self, bound: np.ndarray) -> Any:
        """A change in a bound that would show. For counts, only one that passes a count does."""
        if self._is_discrete():
            rounded = as_read(bound)
            passes = (np.floor(rounded) != np.floor(bound)) | (np.ceil(rounded) != np.ceil(bound))
            return np.where(passes, np.finfo(np.float32).tiny, np.inf)
        spread, ends = self._resolution(bound), (self.lower, self.upper)
        xp: Any = jnp if is_traced(spread, ends) else np
        return xp.fmin(spread, xp.asarray(ends[1]) - xp.asarray(ends[0]))

    def _resolution(self, x: np.ndarray) -> Any:
        """A change in x that would show: the spread at the peak, or the distance from there."""
        peak, spread = _peak_and_spread(self)
        if is_traced(peak):
            return jnp.fmax(spread, abs(x - peak))
        return np.fmax(np.asarray(spread), abs(x - np.asarray(peak)))

    @property
    def _centred_to_fit(self) -> bool:  # type: ignore[override]
        return self.base._centred_to_fit

    def _shifted(self, step: Array) -> Self:
        base = self.base._shifted(step)
        return self._replace(base=base, lower=self.lower + step, upper=self.upper + step)

    def _kept_form(self) -> str | None:
        return self.base._kept_form()

    def _in_form(self, form: str) -> Self:
        return self._replace(base=self.base._in_form(form))

    def _mixed(self, other: Self, weight: Array) -> tuple[Self, Array]:
        """Outside the base's domain the integral may well be finite, so it is not known."""
        base, outside = self.base._mixed(other.base, weight)
        base = base._map(lambda leaf: spoil_unless(~outside, leaf))
        return self._replace(base=base), jnp.zeros_like(outside)

    def _room(self) -> Array:
        """−inf if the interval has no mass. A formula's support has no gaps, so its ends tell."""
        chart = self.base._chart()
        if chart is None or chart.classes:
            return self._log_mass()
        low, high = ends_of(self, self.base._tails())
        return jnp.where(low <= high if self._is_discrete() else low < high, 0.0, -np.inf)

    def _log_mass(self) -> Array:
        own = cut(self)
        return own.mass + own.level

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return cut(self).log_prob(x, supported)

    def _density(self) -> Callable[[Array], Array]:
        """The mass may itself take a quadrature, so it is found once for all calls."""
        base, mass = self.base._density(), self._log_mass()

        def at(x: Array) -> Array:
            point = jnp.round(x) if self._is_discrete() else x
            inside = (point >= self.lower) & (point <= self.upper)
            value = base(jnp.where(inside, x, self._safe_point(x))) - mass
            return jnp.where(inside & (value < np.inf), value, -np.inf)

        return at

    def _mean(self) -> Array:
        if self.base._chart():
            return cut_moments.mean(self)
        return cut_moments.by_density(self, lambda _, x: x)

    def _variance(self) -> Array:
        if self.base._chart():
            return cut_moments.variance(self)
        return numerical.each(_variance_by_density, self)

    def _entropy(self) -> Array:
        if self.base._chart():
            return cut_moments.entropy(self)
        inner = cut_moments.by_density(self, lambda one, x: one.base._log_prob(x, x == x))
        return self._log_mass() - inner

    def _kl(self, other: Self) -> Array:
        if not self.base._chart():
            return super()._kl(other)
        batch = jnp.broadcast_shapes(self.batch_shape, other.batch_shape)
        return cut_moments.kl(*(broadcast_member(d, batch) for d in (self, other)))

    def _likeliest(self) -> Array:
        chart = self.base._chart()
        if chart is None:
            x = numerical.mode(self)
            for bound in (self.lower, self.upper):
                x = jnp.where(abs(x - bound) <= 4 * jnp.finfo(x.dtype).eps * abs(x), bound, x)
            return x
        low, high = ends_of(self, self.base._tails())
        if chart.ends == Chart.ends:
            return nan_unless(low <= high, chart.peak(low, high))
        # A density without a peak is greatest at an end, and infinite at one of its own.
        density, mode = numerical.log_density(self.base), self.base._likeliest()
        first, last = (jnp.nan_to_num(density(end), neginf=np.inf) for end in (low, high))
        mode = jnp.where(mode == mode, mode, jnp.where(first >= last, -np.inf, np.inf))
        return nan_unless(low < high, clipped(mode, low, high))

    def _tails(self) -> Tails:
        return cut(self).own_tails()

    def _draws_by_row(self) -> bool:
        return False

    def _sample(self, key: Array, shape: Shape) -> Array:
        side, u = samplers.uniform(key, (2, *shape), self.lower.dtype)
        small, large = jnp.log(u / 2), log1p(-u / 2)
        return (
            cut(self, to_draw=True)
            .own_tails()
            .quantile(jnp.where(side < 0.5, small, large), jnp.where(side < 0.5, large, small))
        )


@stored_as("OpenEnds")
class _Open(Pytree):
    ends: tuple[bool, bool] = static()


def _standard(kind: type, lower: Array, upper: Array, scores: Any) -> Truncated:
    """The standard normal between the `scores` of the bounds, or of their logarithms."""

    def scored(bound: Array) -> Array:
        finite = (bound > (0 if kind is LogNormal else -np.inf)) & (bound < np.inf)
        x = jnp.where(finite, bound, 1)
        z = scores(jnp.log(x) if kind is LogNormal else x)
        return jnp.where(finite, z, jnp.where(bound > 0, np.inf, -np.inf))

    lower, upper = scored(lower), scored(upper)
    base = Normal._unchecked(loc=jnp.zeros_like(lower), scale=jnp.ones_like(lower))
    return Truncated._unchecked(base=base, lower=lower, upper=upper)


def _invert(family: Any, mu: Any, size: Any) -> tuple[Array, Array]:
    """From the fit that ignores the bounds if that has a formula, as the guess may be far off."""

    def one(own: Any, mu: Array, size: Array) -> tuple[Array, Array]:
        base, rounding = _base(own._data[0], own._known), jnp.finfo(mu.dtype).eps * size
        if "inverse" in base._functions:
            eta = jax.lax.stop_gradient(base)._invert(jax.lax.stop_gradient(mu), rounding)[0]
            start = jnp.where(base._in_domain(eta), eta, own._start(mu.dtype))
            own = own._replace(_traced_init=start)
        return own._invert(mu, rounding)

    return family._over(one, (jnp.asarray(mu), 1), (jnp.asarray(size), 1))


def _variance_by_density(member: Truncated) -> Array:
    mean = member._mean()
    return cut_moments.by_density(member, lambda _, x: (x - mean) ** 2)


def _parts(bare: Any, eta: Array, lower: Array, upper: Array, **known: Array) -> dict[str, Any]:
    base = bare._member._from_natural(bare._replace(_known=known), eta)
    return {
        "base": base,
        "lower": jnp.asarray(lower, eta.dtype),
        "upper": jnp.asarray(upper, eta.dtype),
    }


def _base(bare: Any, known: dict[str, Array]) -> Any:
    return bare._replace(_known={n: v for n, v in known.items() if n not in Truncated._known})


@stored_as("truncated_log_partition")
@compiled
def _a(bare: Any, eta: Array, **known: Array) -> Array:
    family, own = _base(bare, known), cut(Truncated._unchecked(**_parts(bare, eta, **known)))
    # Far from the base's peak, its A and the log mass would cancel.
    phi, log_h = family._terms(own.anchor, eta.dtype, 0)
    at_anchor = jnp.sum(eta * jnp.where(own.hard, phi, 0)) + log_h + own.stretch(own.anchor)
    return own.mass + jnp.where(own.hard, at_anchor, family._a(eta))


@stored_as("truncated_domain")
def _domain(bare: Any, eta: Array, **known: Array) -> Array:
    return _base(bare, known)._in_domain(eta)


@stored_as("truncated_statistic")
def _phi(bare: Any, x: Array, **known: Array) -> Array:
    return _base(bare, known)._phi(x, x.dtype)


@stored_as("truncated_log_base")
def _log_h(bare: Any, x: Array, **known: Array) -> Array:
    return _base(bare, known)._log_h(x, x.dtype)


@stored_as("truncated_support")
def _support(bare: Any, x: Array, **known: Array) -> Array:
    inside = (x >= known["lower"]) & (x <= known["upper"])
    return inside & _base(bare, known)._in_support(x, x.dtype)


@compiled
def _peak_and_spread(member: Truncated) -> tuple[Array, Array]:
    """Roughly. Far outside the base's bulk, the spread is much less than the base's own."""
    member = jax.lax.stop_gradient(member._cast(member._dtype()))
    chart, zero = member.base._chart(), jnp.zeros_like(member.lower)
    if chart is None or chart.classes:
        return zero, zero + np.inf
    peak = chart.peak(member.lower, member.upper)

    def slope(t: Array) -> Array:
        return jax.jvp(lambda t: chart.rise(peak, t), (t,), (zero + 1,))[1]

    first, second = jax.jvp(slope, (zero,), (zero + 1,))
    return peak, jnp.exp(chart.stretch(peak, zero)) / (abs(first) + jnp.sqrt(abs(second)))


@compiled
def _first_natural(base: Distribution) -> Array:
    eta = jax.lax.stop_gradient(base._natural())
    return eta.reshape(-1, eta.shape[-1])[0]
