"""The member that a NumPyro distribution stands for."""

from collections.abc import Callable
from typing import Any

from numpyro import distributions

from expfam_jax import families
from expfam_jax.families import Distribution
from expfam_jax.families._base.batching import broadcast_member
from expfam_jax.interop._to_numpyro import Member

# By the name of NumPyro's class: ours, and the attributes that are its arguments.
_SAME = {
    "Normal": "Normal loc scale",
    "LogNormal": "LogNormal loc scale",
    "Laplace": "Laplace loc scale",
    "Gamma": "Gamma concentration rate",
    "InverseGamma": "InverseGamma concentration scale=rate",
    "Chi2": "ChiSquare df",
    "Exponential": "Exponential rate",
    "Beta": "Beta alpha=concentration1 beta=concentration0",
    "BetaProportion": "Beta alpha=concentration1 beta=concentration0",
    "Dirichlet": "Dirichlet concentration",
    "Pareto": "Pareto scale alpha",
    "Weibull": "Weibull scale concentration",
    "VonMises": "VonMises loc concentration",
    "Poisson": "Poisson rate",
    "MultivariateNormal": "MultivariateNormal loc scale_tril",
    "Wishart": "Wishart concentration scale_tril",
    "InverseWishart": "InverseWishart concentration scale_tril",
} | {
    f"{name}{form.title()}": f"{name} {form}" + " total_count" * ("nomial" in name)
    for name in (
        "Bernoulli",
        "Binomial",
        "Categorical",
        "Multinomial",
        "Geometric",
        "NegativeBinomial",
    )
    for form in ("logits", "probs")
}
_DERIVED: dict[str, Callable[[Any], Distribution]] = {
    "HalfNormal": lambda d: families.truncate(families.Normal(0 * d.scale, d.scale), 0.0),
    "GammaPoisson": lambda d: families.NegativeBinomial(d.concentration, probs=1 / (1 + d.rate)),
    "NegativeBinomial2": lambda d: _DERIVED["GammaPoisson"](d),
    "LeftTruncatedDistribution": lambda d: families.truncate(from_numpyro(d.base_dist), d.low),
    "RightTruncatedDistribution": lambda d: families.truncate(
        from_numpyro(d.base_dist), None, d.high
    ),
    "TwoSidedTruncatedDistribution": lambda d: families.truncate(
        from_numpyro(d.base_dist), d.low, d.high
    ),
    "ExpandedDistribution": lambda d: broadcast_member(from_numpyro(d.base_dist), d.batch_shape),
}


def from_numpyro(d: distributions.Distribution) -> Distribution:
    """The member with the same distribution, also for a result of `to_numpyro`.

    Raises:
        TypeError: The catalogue has no such family.
    """
    if isinstance(d, Member):
        return d.member
    name = type(d).__name__ if type(d).__module__.startswith("numpyro.") else None
    if name in _DERIVED:
        return _DERIVED[name](d)
    if name in _SAME:
        kind, *arguments = _SAME[name].split()
        given = {a.partition("=")[0]: getattr(d, a.rpartition("=")[2]) for a in arguments}
        return getattr(families, kind)(**given)
    if name == "Independent" and d.reinterpreted_batch_ndims == 1:
        base: Any = from_numpyro(d.base_dist)
        if isinstance(base, families.Normal):
            return families.MultivariateNormalDiag(base.loc, base.scale)
        return families.Product(*(base[..., i] for i in range(base.batch_shape[-1])))
    raise TypeError(
        f"`d` must be a NumPyro distribution that the catalogue has too, but it is "
        f"{type(d).__name__}. If it is an exponential family, build it with families.Family."
    )
