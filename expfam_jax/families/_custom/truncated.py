"""A member cut to an interval: the same φ and h there, and A plus the logarithm of the mass."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.arrays import as_float, is_traced, readable, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import prefers_float64
from expfam_jax._special import log1p, samplers
from expfam_jax._special.functions.normal_tails import Pair, both_tails, log_complement
from expfam_jax.families._base import Definition, broadcast_batches
from expfam_jax.families._base.batching import broadcast_member
from expfam_jax.families._base.evaluation import evaluate
from expfam_jax.families._base.parameters import has_no_precision, stored
from expfam_jax.families._custom.table import TableMember
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._family import Family
from expfam_jax.families._scalar import methods, numerical
from expfam_jax.families._scalar.tails import Tails


@prefers_float64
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
    if not is_traced(member) and not is_traced(mass := evaluate(member, "_log_mass")):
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
        return f"truncate({self.base!r}, lower={self.lower}, upper={self.upper})"

    def _unit_errors(self) -> dict[str, Array]:
        return {n: v for n, v in super()._unit_errors().items() if n not in self.base._known}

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

    def _log_mass(self) -> Array:
        return _Cut(self).mass

    def _log_prob(self, x: Array, supported: Array) -> Array:
        return self.base._log_prob(x, supported) - self._log_mass()

    def _mean(self) -> Array:
        return numerical.mean(self)

    def _entropy(self) -> Array:
        return numerical.expectation(self, lambda one, x: -one._log_prob(x, x == x))

    def _tails(self) -> Tails:
        cut = _Cut(self)
        return Tails(cut.inner, cut.inverse, cut.low, cut.high, self._is_discrete())

    def _draws_by_row(self) -> bool:
        return False

    def _sample(self, key: Array, shape: Shape) -> Array:
        side, u = samplers.uniform(key, (2, *shape), self.lower.dtype)
        small, large = jnp.log(u / 2), log1p(-u / 2)
        return self._tails().quantile(
            jnp.where(side < 0.5, small, large), jnp.where(side < 0.5, large, small)
        )


class _Open(Pytree):
    ends: tuple[bool, bool] = static()


class _Cut:
    """The base's tails at the two bounds, and masses between points."""

    def __init__(self, member: Truncated) -> None:
        self.tails, self.density = member.base._tails(), numerical.log_density(member.base)
        low, high = member.lower, member.upper
        if self.tails.discrete:
            low, high = jnp.ceil(low), jnp.floor(high)
        self.low, self.high = jnp.maximum(low, self.tails.low), jnp.minimum(high, self.tails.high)
        before = self.low - self.tails.discrete
        ends = self.tails.at(jnp.stack([before, self.high]))
        self.first, self.last = (before, *(e[0] for e in ends)), (self.high, *(e[1] for e in ends))
        self.mass = self._between(self.first, self.last)

    def inner(self, x: Array) -> Pair:
        here = x, *self.tails.at(x)
        lower, upper = self._between(self.first, here), self._between(here, self.last)
        return both_tails(jnp.where(lower < upper, lower, upper) - self.mass, lower < upper)

    def inverse(self, lower: Array, upper: Array) -> Array:
        lower, upper = lower + self.mass, upper + self.mass
        x = self.tails.inverse(_plus(self.first[1], lower), _plus(self.last[2], upper))
        if self.tails.discrete:
            return x
        # Next to a bound, the base's tail has lost the digits of what is added to it.
        for (end, *beyond), mass, sign in ((self.first, lower, 1), (self.last, upper, -1)):
            near = mass < jnp.minimum(*beyond) + np.log(_narrow(x))
            start, mass = jnp.where(near, end, x), jnp.where(near, mass, -np.inf)
            at_end = self.density(start)
            step = sign * jnp.exp(mass - jnp.where(near, at_end, 0))
            midway = self.density(start + step / 2)
            near &= abs(midway - at_end) < _narrow(x)
            x = jnp.where(near, start + sign * jnp.exp(mass - jnp.where(near, midway, 0)), x)
        return x

    def _between(self, a: Any, b: Any) -> Array:
        """The log mass between two points, each given with its two tails."""
        left = b[1] < a[2]
        large, small = jnp.where(left, b[1], a[2]), jnp.where(left, a[1], b[2])
        share = jnp.where(small > -np.inf, small - jnp.where(small > -np.inf, large, 0), -np.inf)
        if self.tails.discrete:
            return large + log_complement(share)
        # Where the two tails nearly cancel, Gauss's rule integrates a density that is nearly level.
        close = (share > -_narrow(share)) & (b[0] > a[0])
        width = jnp.where(close, b[0] - a[0], 0)
        one, two = (
            self.density(jnp.where(close, a[0], 1) + width * u)
            for u in (0.5 - 12**-0.5, 0.5 + 12**-0.5)
        )
        close &= abs(one - two) < 10 * _narrow(share)
        one, two = jnp.where(close, one, 0), jnp.where(close, two, 0)
        direct = jnp.logaddexp(one, two) + jnp.log(jnp.where(close, width, 2) / 2)
        return jnp.where(close, direct, large + log_complement(jnp.where(close, -1, share)))


def _narrow(like: Array) -> float:
    return 1e-5 if like.dtype == np.float64 else 1e-2


def _plus(a: Array, b: Array) -> Array:
    return jnp.where(a > -np.inf, jnp.logaddexp(jnp.where(a > -np.inf, a, b), b), b)


def _parts(bare: Any, eta: Array, lower: Array, upper: Array, **known: Array) -> dict[str, Any]:
    base = bare._member._from_natural(bare._replace(_known=known), eta)
    return {
        "base": base,
        "lower": jnp.asarray(lower, eta.dtype),
        "upper": jnp.asarray(upper, eta.dtype),
    }


def _base(bare: Any, known: dict[str, Array]) -> Any:
    return bare._replace(_known={n: v for n, v in known.items() if n not in Truncated._known})


def _a(bare: Any, eta: Array, **known: Array) -> Array:
    return (
        _base(bare, known)._a(eta) + Truncated._unchecked(**_parts(bare, eta, **known))._log_mass()
    )


def _domain(bare: Any, eta: Array, **known: Array) -> Array:
    return _base(bare, known)._in_domain(eta)


def _phi(bare: Any, x: Array, **known: Array) -> Array:
    return _base(bare, known)._phi(x, x.dtype)


def _log_h(bare: Any, x: Array, **known: Array) -> Array:
    return _base(bare, known)._log_h(x, x.dtype)


def _support(bare: Any, x: Array, **known: Array) -> Array:
    inside = (x >= known["lower"]) & (x <= known["upper"])
    return inside & _base(bare, known)._in_support(x, x.dtype)


@compiled
def _first_natural(base: Distribution) -> Array:
    eta = jax.lax.stop_gradient(base._natural())
    return eta.reshape(-1, eta.shape[-1])[0]
