"""A NumPyro distribution that hands its work to a member."""

import copy
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.kl import kl_divergence

from expfam_jax import families
from expfam_jax._core.arrays import is_traced
from expfam_jax._core.names import stored_as
from expfam_jax._core.pickling import versioned
from expfam_jax.families._base.batching import batch_leaves
from expfam_jax.families._custom.interval import _IntervalMember
from expfam_jax.families._custom.table import TableMember
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._family import NaturalMember
from expfam_jax.families._scalar import numerical

_VECTOR = constraints.real_vector
_SUPPORTS = {
    "Normal Laplace": constraints.real,
    "Gamma InverseGamma ChiSquare Chi Exponential LogNormal InverseGaussian": constraints.positive,
    "Weibull Rayleigh GeneralizedInverseGaussian": constraints.positive,
    "Beta ContinuousBernoulli": constraints.unit_interval,
    "VonMises": constraints.circular,
    "VonMisesFisher": constraints.sphere,
    "Dirichlet": constraints.simplex,
    "MultivariateNormal MultivariateNormalDiag MultivariateNormalIsotropic": _VECTOR,
    "Wishart InverseWishart": constraints.positive_definite,
    "Bernoulli": constraints.boolean,
    "Poisson Geometric NegativeBinomial ConwayMaxwellPoisson": constraints.nonnegative_integer,
    "Logarithmic": constraints.positive_integer,
}
_BY_CLASS = {getattr(families, n): own for names, own in _SUPPORTS.items() for n in names.split()}


def to_numpyro(d: Distribution, *, support: Any = None) -> distributions.Distribution:
    """The member as a NumPyro distribution, for a prior, a likelihood or a guide.

    Its `log_prob` and `sample` are the member's own. NUTS needs the support of a variable that is
    not observed. That is known for the catalogue, but for `NormalGamma`, `NormalWishart` and
    `Product`, and is found for a family of your own of one number. For the rest, pass a NumPyro
    constraint as `support`.

    `has_rsample` is True if the draws are known to have the right derivatives: for continuous
    members, but for a family of your own only if x is one number.
    """
    require_member("d", d)
    d = d._classified()
    if support is None and isinstance(own := getattr(d, "base", d), NaturalMember):
        found = _found_support(own)
        return Member(d, found) if own is d else Member(d, None, found)
    return Member(d, support)


@stored_as("NumPyroMember")
@versioned
class Member(distributions.Distribution):
    """NumPyro's `scan` gives every leaf more axes. So a support is made when it is asked for, or
    is static if it can be, and the axes that a family's own arrays gain are mapped over."""

    _fixed_support = _base_support = None
    _batch_ndim: Any = np.inf
    pytree_data_fields: ClassVar = ("member", "_support")
    pytree_aux_fields: ClassVar = ("_fixed_support", "_base_support", "_batch_ndim")
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, member: Distribution, support: Any, base_support: Any = None) -> None:
        self.member, self._batch_ndim = member, len(member.batch_shape)
        self._fixed_support, self._base_support = _frozen(support), _frozen(base_support)
        self._support = None if self._fixed_support else support
        super().__init__(member.batch_shape, () if member._is_scalar() else member.event_shape)

    @property
    def support(self) -> Any:
        given = _thawed(self._fixed_support) or self._support
        return given or _support(self.member, _thawed(self._base_support))

    @property
    def has_rsample(self) -> bool:
        return _is_pathwise(self.member) or _moves_as_quantile(self.member)

    @property
    def has_enumerate_support(self) -> bool:
        return isinstance(self.member, families.Bernoulli | families.Categorical)

    def enumerate_support(self, expand: bool = True) -> Array:
        count = self.member.logits.shape[-1] if isinstance(self.member, families.Categorical) else 2
        values = jnp.arange(count).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(values, (count, *self.batch_shape)) if expand else values

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        d = self.member
        if _moves_as_quantile(d):
            return numerical.with_slopes(d, jax.lax.stop_gradient(d).sample(key, sample_shape))
        x, support = d.sample(key, sample_shape), self.support
        whole = support.is_discrete and not constraints.is_dependent(support)
        return x.astype(int) if whole else x

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self._at("log_prob", value)

    def cdf(self, value: Any) -> Array:
        return self._at("cdf", value)

    def icdf(self, q: Any) -> Array:
        return self._at("quantile", q)

    def entropy(self) -> Array:
        return self.member.entropy()

    @property
    def mean(self) -> Array:
        return self.member.mean()

    @property
    def variance(self) -> Array:
        return self.member.variance()

    def _at(self, method: str, x: Any) -> Array:
        def call(d: Distribution, x: Any) -> Array:
            batch = d.batch_shape
            if len(batch) <= self._batch_ndim or len(batch_leaves(d)) == len(jax.tree.leaves(d)):
                return getattr(d, method)(x)
            if batch[0] == 1:
                return call(jax.tree.map(lambda leaf: leaf[0], d), x)
            axis = jnp.ndim(x) - self.event_dim - len(batch)
            return jax.vmap(call, (0, axis), axis)(d, x)

        if len(self.member.batch_shape) > self._batch_ndim:
            shape = jnp.broadcast_shapes(jnp.shape(x), self.member.batch_shape + self.event_shape)
            x = jnp.broadcast_to(x, shape) if shape != jnp.shape(x) else x
        return call(self.member, x)


@promote_batch_shape.register
def _promoted(d: Member) -> Member:
    """After a `scan` has stacked the leaves."""
    promoted = copy.copy(d)
    promoted._batch_shape = d.member.batch_shape
    return promoted


@kl_divergence.register(Member, Member)
def _kl(p: Member, q: Member) -> Array:
    try:
        return families.kl(p.member, q.member)
    except TypeError as error:  # NumPyro then estimates it from draws
        raise NotImplementedError(str(error)) from error


def _is_pathwise(d: Distribution) -> bool:
    """Whether the member's own draws are known to have the right derivatives."""
    if isinstance(d, families.Product):
        return all(map(_is_pathwise, d.members))
    if isinstance(d, families.Chain | families.Ising | families.Potts) or d._is_discrete():
        return False
    return isinstance(d, _IntervalMember) or not isinstance(d, NaturalMember)


def _moves_as_quantile(d: Distribution) -> bool:
    """A user's sampler may reject, which hides part of the derivative. The `cdf` gives it all."""
    if not isinstance(d, NaturalMember) or isinstance(d, TableMember):
        return False
    draws = "sampler" in d._family._functions or type(d)._sample is not Distribution._sample
    return draws and d._is_scalar() and not d._is_discrete()


def _frozen(support: Any) -> Any:
    """A hashable form of a constraint whose bounds are single, concrete numbers."""
    leaves, structure = jax.tree.flatten(support)
    if support is None or is_traced(leaves) or any(map(np.ndim, leaves)):
        return None
    return structure, tuple(np.asarray(leaf).item() for leaf in leaves)


def _thawed(frozen: Any) -> Any:
    return frozen and jax.tree.unflatten(*frozen)


def _found_support(d: NaturalMember) -> Any:
    if not d._is_scalar() or is_traced(d._family):
        return _unknown(d)
    if type(d) is TableMember and np.any(np.asarray(d._table.points) % 1):
        return _unknown(d)
    ends = d._support_ends()
    return _between(ends[0], ends[1], np.isinf(ends), d._is_discrete())


def _unknown(d: Distribution) -> Any:
    parts = d._independent_parts()
    return constraints.dependent(
        is_discrete=all(part._is_discrete() for part in parts),
        event_dim=0 if d._is_scalar() else len(d.event_shape),
    )


def _support(d: Any, of_base: Any = None) -> Any:
    if type(d) in _BY_CLASS:
        return _BY_CLASS[type(d)]
    if isinstance(d, families.Pareto):
        return constraints.greater_than(d.scale)
    if isinstance(d, families.Binomial):
        return constraints.integer_interval(0, d.total_count)
    if isinstance(d, families.Categorical):
        return constraints.integer_interval(0, d.logits.shape[-1] - 1)
    if isinstance(d, families.Multinomial):
        return constraints.multinomial(d.total_count)
    if isinstance(d, families.Chain | families.Ising | families.Potts):
        return constraints.independent(constraints.integer_interval(-1, np.inf), 1)
    if isinstance(d, families.Truncated):
        base = of_base or _support(d.base)
        low = jnp.maximum(d.lower, getattr(base, "lower_bound", -np.inf))
        high = jnp.minimum(d.upper, getattr(base, "upper_bound", np.inf))
        open_ends = (
            o and not hasattr(base, n)
            for o, n in zip(d._open, ("lower_bound", "upper_bound"), strict=True)
        )
        return _between(low, high, open_ends, base.is_discrete)
    return _unknown(d)


def _between(low: Any, high: Any, open_ends: Any, discrete: bool) -> Any:
    no_low, no_high = open_ends
    if discrete:
        return constraints.integer_interval(low, high)
    if no_low:
        return constraints.real if no_high else constraints.less_than(high)
    return constraints.greater_than(low) if no_high else constraints.interval(low, high)
