"""A member of a family. Its public methods check and dispatch; its hooks hold the mathematics."""

import math
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import float_dtype, require
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.pytree import Pytree
from expfam_jax.families._batching import (
    Shape,
    average,
    batch_of,
    broadcast_batches,
    over_batch,
    spoil_unless,
    trailing,
)
from expfam_jax.families._bregman import bregman
from expfam_jax.families._introspection import ignores_argument
from expfam_jax.families._parameters import Constraint, as_count, as_parameters, require_key
from expfam_jax.families._streaming import plan_blocks, stream_mean

if TYPE_CHECKING:
    from expfam_jax.families._family import Family


class Estimate(NamedTuple):
    estimate: Array
    standard_error: Array


class Distribution(Pytree):
    """A member of an exponential family, or a batch of them, as a pytree of its arguments.

    Make one with a class of the catalogue, `Family.from_natural` or `Family.fit`. An argument
    outside its domain raises ValueError; if it is traced, every result is NaN instead.
    """

    _constraints: ClassVar[dict[str, Constraint]]

    @property
    def family(self) -> "Family":
        return self._shared_family()

    @property
    def natural(self) -> Array:
        """η, of shape batch + (k,)."""
        return _evaluate(self, "_natural")

    @property
    def batch_shape(self) -> Shape:
        name, constraint = next(iter(self._constraints.items()))
        return batch_of(getattr(self, name), constraint.ndim)

    @classmethod
    def fit(cls, x: Any, weights: Any = None) -> Self:
        """The maximum-likelihood member, over the first axis of x. See `Family.fit`."""
        return cast(Self, cls._shared_family().fit(x, weights))

    def log_prob(self, x: Any) -> Array:
        """The log density or mass: −inf outside the support, and ValueError if x is NaN."""
        dtype = self._dtype(x)
        value = _log_prob(self, self.family._as_points(x, dtype), dtype)
        self._check_cast("x", x, dtype)
        return value

    def mean(self) -> Array:
        """The mean of x. That of φ(x) is `family.mean_parameters`."""
        return _evaluate(self, "_mean")

    def variance(self) -> Array:
        """The variance of x. The covariance of φ(x) is `family.fisher`."""
        return _evaluate(self, "_variance")

    def entropy(self) -> Array:
        """The exact entropy, in nats.

        Raises:
            NotImplementedError: h varies and the family has no `expected_log_base`.
        """
        return _evaluate(self, "_entropy")

    def estimate_entropy(self, key: Array, *, num_samples: int = 100_000) -> Estimate:
        """The Monte Carlo mean of −log p(x) and its standard error, for when `entropy` is unknown.

        It is not meant to be differentiated: `jax.grad` of it raises.
        """
        require_key(key)
        num_samples = as_count("num_samples", num_samples, 2)
        counts, block = plan_blocks(num_samples, math.prod(self.batch_shape) * self.family._size)
        return _estimate_entropy(self, key, counts, block)

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws, shaped `shape` + batch + event. An invalid member gives NaN, or −1 as an int."""
        require_key(key)
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        return _sample(self, key, tuple(as_count("shape", size, 0) for size in sizes))

    # A class in the catalogue supplies `_constraints`, `_shared_family`, `_natural`,
    # `_from_natural`, `_mean`, `_variance` and `_sample`. It overrides the forms that follow from
    # A where they would lose digits. Hooks see arguments of one dtype and one batch shape.

    @classmethod
    def _shared_family(cls) -> "Family":
        raise NotImplementedError(f"{cls.__name__} stands for no one family. Use `Family.fit`.")

    @classmethod
    def _from_natural(cls, family: "Family", eta: Array) -> Self:
        raise NotImplementedError

    def _natural(self) -> Array:
        raise NotImplementedError

    def _mean(self) -> Array:
        raise NotImplementedError(
            "A gives the moments of φ(x), not of x. Use `family.mean_parameters(d.natural)` and "
            "`family.fisher(d.natural)`, or draw a sample."
        )

    def _variance(self) -> Array:
        return Distribution._mean(self)

    def _sample(self, key: Array, shape: Shape) -> Array:
        """`shape` includes the batch axes."""
        return self._draw("sampler", key, shape)

    def _sample_statistic(self, key: Array, shape: Shape) -> Array:
        family, dtype = self.family, self._dtype()
        if "statistic_sampler" in family._functions:
            phi = self._draw("statistic_sampler", key, shape)
            return phi.reshape(*shape, family._size).astype(dtype)
        x = self._sample(key, shape)
        x = x if family._indexed else x.astype(dtype)
        return over_batch(lambda x: family._phi(x, dtype), (x, x.ndim - len(shape)))

    def _log_prob(self, x: Array, supported: Array) -> Array:
        """Where x is not `supported` the value is ignored, but its gradient must be finite."""
        family, eta = self.family, self._natural()
        ndim = x.ndim - supported.ndim
        phi, log_h = over_batch(
            lambda x: (family._phi(x, eta.dtype), family._log_h(x, eta.dtype)), (x, ndim)
        )
        inner = jnp.sum(eta * jnp.where(supported[..., None], phi, 0), axis=-1)
        return inner - over_batch(family._a, (eta, 1)) + log_h

    def _entropy(self) -> Array:
        family = self.family

        def one(eta: Array) -> Array:
            value, mu = jax.value_and_grad(family._a)(eta)
            return value - jnp.sum(eta * mu) - _expected_log_base(family, eta)

        return over_batch(one, (self._natural(), 1))

    def _kl(self, other: Self) -> Array:
        a = self.family._a
        return over_batch(
            lambda p, q: bregman(a, q, p), (self._natural(), 1), (other._natural(), 1)
        )

    @classmethod
    def _fit(cls, family: "Family", x: Array, weights: Array) -> tuple[Self, Array]:
        """Return the member and a status, for weights that sum to one."""
        ndim = family._event_ndim(x.shape[1:])
        phi = over_batch(lambda x: family._phi(x, weights.dtype), (x, ndim))
        mu = average(weights, phi)
        mu += average(weights, phi - mu)  # removes the rounding of the first sum
        rounding = jnp.finfo(mu.dtype).eps * average(weights, abs(phi))
        eta, status = over_batch(family._invert, (mu, 1), (rounding, 1))
        return cls._from_natural(family, eta), status

    def _check_cast(self, name: str, points: Any, dtype: np.dtype) -> None:
        """Warn if casting the user's points to `dtype` loses what this member resolves."""

    def _assign(self, **arguments: Any) -> None:
        self._set(**as_parameters(self._constraints, arguments))

    def _valid(self) -> Array:
        valid = jnp.ones(self.batch_shape, bool)
        for name, constraint in self._constraints.items():
            holds = constraint.holds(getattr(self, name))
            valid &= jnp.all(holds, axis=range(valid.ndim, holds.ndim))
        return valid

    def _dtype(self, *values: Any) -> np.dtype:
        return float_dtype(*values, *jax.tree.leaves(self))

    def _cast(self, dtype: np.dtype) -> Self:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)

    def _draw(self, name: str, key: Array, shape: Shape) -> Array:
        family = self.family
        if name not in family._functions:
            raise NotImplementedError("This family cannot draw. Build it with `sampler=`.")
        # A user's rejection loop might never end on an η outside the domain.
        eta = self._natural()
        eta = jnp.where(self._valid()[..., None], eta, family._start(eta.dtype))
        keys = jax.random.split(key, shape)
        x = over_batch(
            lambda key, eta: family._call(name, key, eta), (keys, keys.ndim - len(shape)), (eta, 1)
        )
        return x.astype(eta.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


class NaturalMember(Distribution):
    """A member of a user's family, known by its natural parameters."""

    _family: "Family"
    _eta: Array

    @property
    def family(self) -> "Family":
        return self._family

    @property
    def batch_shape(self) -> Shape:
        return self._eta.shape[:-1]

    def __repr__(self) -> str:
        return f"Distribution({self._family!r}, natural={self._eta})"

    @classmethod
    def _from_natural(cls, family: "Family", eta: Array) -> Self:
        return cls._unchecked(_family=family, _eta=eta)

    def _natural(self) -> Array:
        return self._eta

    def _valid(self) -> Array:
        return over_batch(self._family._in_domain, (self._eta, 1))

    def _dtype(self, *values: Any) -> np.dtype:
        return self._family._dtype(self._eta, *values)

    def _cast(self, dtype: np.dtype) -> Self:
        return self._replace(_eta=jnp.asarray(self._eta, dtype))


def kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) for members of one family, whose batches broadcast.

    It is never negative, and keeps its relative accuracy when p and q are close.

    Raises:
        TypeError: They are not members of the same family.
        ValueError: Their families hold different arrays. Under a transform the result is NaN.
    """
    for name, member in (("p", p), ("q", q)):
        require_member(name, member)
    if type(p) is not type(q) or _signature(p.family) != _signature(q.family):
        raise TypeError(
            f"`p` and `q` must be members of one family, but p is from {p.family} and q from "
            f"another, {q.family}."
        )
    broadcast_batches(p=p.batch_shape, q=q.batch_shape)
    value, same = _kl(p, q)
    if isinstance(p, NaturalMember):
        require("q", same, "be from a family that holds the same arrays as that of `p`")
    return value


def require_member(name: str, member: Any) -> None:
    if not isinstance(member, Distribution):
        raise TypeError(
            f"`{name}` must be a member of a family, such as Normal(0.0, 1.0) or "
            f"family.from_natural(eta), but it is {type(member).__name__}."
        )


def _measure(family: "Family") -> list[Any]:
    """The functions that make two families the same one."""
    return [family._functions.get(name) for name in ("log_partition", "statistic", "log_base")]


def _signature(family: "Family") -> Any:
    leaves, structure = jax.tree.flatten(_measure(family))
    return family._size, structure, [np.shape(leaf) for leaf in leaves]


def _expected_log_base(family: "Family", eta: Array) -> Array:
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


@jax.jit(static_argnums=1)
def _evaluate(member: Distribution, hook: str) -> Array:
    member = member._cast(member._dtype())
    return spoil_unless(member._valid(), getattr(member, hook)())


@jax.jit(static_argnums=2)
def _log_prob(member: Distribution, x: Array, dtype: np.dtype) -> Array:
    member, family = member._cast(dtype), member.family
    ndim = family._event_ndim(x.shape)
    broadcast_batches(member=member.batch_shape, x=batch_of(x, ndim))
    supported, known = over_batch(
        lambda x: (family._in_support(x, dtype), jnp.all(x == x)), (x, ndim)
    )
    # One is in the support of most families, and so keeps NaN out of the gradient.
    x = jnp.where(trailing(supported, x.ndim), x, 1)
    value = jnp.where(supported, member._log_prob(x, supported), -jnp.inf)
    return nan_unless(member._valid() & known, value)


@jax.jit(static_argnums=2)
def _sample(member: Distribution, key: Array, shape: Shape) -> Array:
    member, shape = member._cast(member._dtype()), shape + member.batch_shape
    x, valid = member._sample(key, shape), jnp.broadcast_to(member._valid(), shape)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return spoil_unless(valid, x)
    x = x if jnp.issubdtype(x.dtype, jnp.signedinteger) else x.astype(int)
    return jnp.where(trailing(valid, x.ndim), x, -1)


@jax.jit
def _kl(p: Distribution, q: Distribution) -> tuple[Array, Array]:
    dtype = p._dtype(*jax.tree.leaves(q))
    p, q, same = p._cast(dtype), q._cast(dtype), jnp.array(True)
    for ours, theirs in zip(*(jax.tree.leaves(_measure(d.family)) for d in (p, q)), strict=True):
        same &= jnp.array_equal(ours, theirs)
    return nan_unless(p._valid() & q._valid() & same, p._kl(q)), same


@jax.jit(static_argnums=3)
def _estimate_entropy(member: Distribution, key: Array, counts: Array, block: int) -> Estimate:
    member = member._cast(member._dtype())
    dtype = member._dtype()

    def surprise(key: Array) -> Array:
        x = _sample(member, key, (block,))
        return -_log_prob(member, x if member.family._indexed else x.astype(dtype), dtype)

    pilot_key, key = jax.random.split(key)
    centre = jnp.mean(surprise(pilot_key), axis=0)

    def powers(key: Array) -> Array:
        centred = surprise(key) - centre
        return jnp.stack([centred, centred**2], axis=-1)

    first, second = jnp.unstack(stream_mean(powers, key, counts), axis=-1)
    total = counts[0].astype(dtype) * block + counts[1].astype(dtype)
    return Estimate(centre + first, jnp.sqrt(jnp.maximum(second - first**2, 0) / (total - 1)))
