"""A NumPyro distribution that hands its work to a member."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from numpyro.distributions import constraints
from numpyro.distributions.kl import kl_divergence

from expfam_jax import families
from expfam_jax._core.arrays import is_traced
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._family import NaturalMember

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
    """
    require_member("d", d)
    d = d._classified()
    return Member(d, _support(d) if support is None else support)


class Member(distributions.Distribution):
    pytree_data_fields: ClassVar = ("member", "_support")
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, member: Distribution, support: Any) -> None:
        self.member, self._support = member, support
        super().__init__(member.batch_shape, () if member._is_scalar() else member.event_shape)

    @property
    def support(self) -> Any:
        return self._support

    @property
    def has_rsample(self) -> bool:
        return not self.support.is_discrete

    @property
    def has_enumerate_support(self) -> bool:
        return isinstance(self.member, families.Bernoulli | families.Categorical)

    def enumerate_support(self, expand: bool = True) -> Array:
        count = self.member.logits.shape[-1] if isinstance(self.member, families.Categorical) else 2
        values = jnp.arange(count).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(values, (count, *self.batch_shape)) if expand else values

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        x = self.member.sample(key, sample_shape)
        return x.astype(int) if self.support.is_discrete else x

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.member.log_prob(value)

    def cdf(self, value: Any) -> Array:
        return self.member.cdf(value)

    def icdf(self, q: Any) -> Array:
        return self.member.quantile(q)

    def entropy(self) -> Array:
        return self.member.entropy()

    @property
    def mean(self) -> Array:
        return self.member.mean()

    @property
    def variance(self) -> Array:
        return self.member.variance()


@kl_divergence.register(Member, Member)
def _kl(p: Member, q: Member) -> Array:
    try:
        return families.kl(p.member, q.member)
    except TypeError as error:  # NumPyro then estimates it from draws
        raise NotImplementedError(str(error)) from error


def _support(d: Any) -> Any:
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
        base = _support(d.base)
        low = jnp.maximum(d.lower, getattr(base, "lower_bound", -np.inf))
        high = jnp.minimum(d.upper, getattr(base, "upper_bound", np.inf))
        open_ends = (
            o and not hasattr(base, n)
            for o, n in zip(d._open, ("lower_bound", "upper_bound"), strict=True)
        )
        return _between(low, high, open_ends, base.is_discrete)
    if isinstance(d, NaturalMember) and d._is_scalar() and not is_traced(d._family):
        return _between((ends := d._support_ends())[0], ends[1], np.isinf(ends), d._is_discrete())
    return constraints.dependent(
        is_discrete=False, event_dim=0 if d._is_scalar() else len(d.event_shape)
    )


def _between(low: Any, high: Any, open_ends: Any, discrete: bool) -> Any:
    no_low, no_high = open_ends
    if discrete:
        return constraints.integer_interval(low, high)
    if no_low:
        return constraints.real if no_high else constraints.less_than(high)
    return constraints.greater_than(low) if no_high else constraints.interval(low, high)
